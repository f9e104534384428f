"""Offsets past 32 bits. On the CPU, only the pages that are touched take memory."""

import pytest
import torch

import kvferry as kf
from kvferry.ops import flashinfer, lmcache, paged, sglang, sglang_hicache

WIDTH, PAGE, SLOTS = 576, 64, 7_600_000
# Around the rows at 2**31, 2**32 and 2**33 bytes, and the last.
HIGH = [edge + step for edge in (1_864_135, 3_728_270, 7_456_540) for step in (-1, 0, 1)]
HIGH.append(SLOTS - 1)
COUNT = len(HIGH)


def table(pool):
    return torch.tensor([pool.data_ptr()], dtype=torch.uint64, device=pool.device)


def by_sglang(rows, pool, low, high):
    sglang.transfer_kv_per_layer_mla(rows, pool, low, high, "kernel", 1, WIDTH)


def by_sglang_direct(rows, pool, low, high):
    sglang.transfer_kv_per_layer_mla(rows, pool, low, high, "direct", 1, WIDTH)


def by_hicache(rows, pool, low, high):
    sglang_hicache.transfer_kv_all_layer_mla(table(rows), table(pool), low, high, 2 * WIDTH, 1)


def by_prefix(rows, pool, low, high):
    halves = *rows.chunk(2, dim=1), *pool.chunk(2, dim=1)
    lengths = high.new_tensor([COUNT])
    sglang.set_kv_buffer_prefix_valid_tiled(*halves, high, lengths, *[2 * WIDTH] * 4, COUNT, WIDTH)


def by_move(rows, pool, low, high):
    pool[:COUNT] = rows
    strides = high.new_tensor([2 * WIDTH])
    sglang.copy_all_layer_kv_cache_tiled(table(pool), strides, high, low, COUNT, 16, 128)


def by_lmcache(rows, pool, low, high):
    lmcache.multi_layer_kv_transfer(rows[None, None], table(pool), high, pool.device, SLOTS, 0, 3)


def by_flashinfer(rows, pool, low, high):
    new, caches = rows.split(512, dim=1), pool.view(-1, PAGE, WIDTH).split(512, dim=2)
    starts = high.new_tensor(range(COUNT + 1))
    flashinfer.append_paged_mla_kv_cache(*new, low, high % PAGE, *caches, high // PAGE, starts, low)


def by_store(rows, pool, low, high):
    caches = pool.view(-1, 1, PAGE, WIDTH).chunk(2, dim=3)
    paged.reshape_and_cache(*(rows / 2)[:, None].chunk(2, dim=2), *caches, high, "auto", 2, 2)


def by_scatter(rows, pool, low, high):
    kf.scatter(rows, kf.KvCache(pool, axes="slot dim"), high)


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
@pytest.mark.parametrize("write", [value for name, value in globals().items() if name[:3] == "by_"])
def test_high_slots_get_their_rows(write, index_type, device):
    pool = torch.empty(SLOTS, WIDTH, dtype=torch.bfloat16, device=device)
    rows = torch.randn(COUNT, WIDTH, device=device).bfloat16()
    low, high = (torch.tensor(s, dtype=index_type, device=device) for s in (range(COUNT), HIGH))
    pool[HIGH] = 0
    write(rows, pool, low, high)
    assert torch.equal(pool[HIGH], rows)

    back = torch.zeros_like(rows)
    sglang.transfer_kv_per_layer_mla(pool, back, high, low, "kernel", 1, WIDTH)
    assert torch.equal(back, rows)


@pytest.mark.gpu
def test_one_copy_moves_more_than_four_gibibytes():
    slots = torch.randperm(4_000_000, device="cuda")
    pool = torch.empty(len(slots), WIDTH // 4, dtype=torch.int64, device="cuda").random_()
    out = torch.empty_like(pool)
    kf.gather(kf.KvCache(pool, axes="slot dim"), slots, out)
    assert torch.equal(out, pool[slots])
