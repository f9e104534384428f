"""Every operator against its reference, over whole buffers and bit for bit."""

import itertools
import os
import re

import pytest
import torch

from kvferry.ops import ArgumentError, flashinfer, lmcache, paged, sglang, vllm
from ops.cases import ALL, DIRECT, FP8, HALVES, KERNELS
from ops.twins import BUFFER, CACHE, Table, Twins, moved, places
from ops.vllm_cases import by_tile

ROUNDS = int(os.environ.get("KVFERRY_TEST_ROUNDS", "25"))


def agrees(case, place, seed, **options):
    twins = Twins(place, seed, **options)
    twins.call(*case(twins))
    try:
        twins.check()
    except AssertionError as error:
        raise AssertionError(f"seed {seed}: {error}") from None


@pytest.mark.parametrize("place", places("cpu", "cuda", "pinned", "host-indices", "all-pinned"))
@pytest.mark.parametrize("name", ALL)
def test_an_operator_does_what_its_reference_does(name, place):
    for seed in range(ROUNDS):
        agrees(ALL[name], place, seed)


@pytest.mark.gpu
@pytest.mark.parametrize("name", DIRECT)
def test_a_direct_copy_also_takes_pageable_memory(name):
    for seed in range(ROUNDS):
        agrees(DIRECT[name], "pageable", seed)


@pytest.mark.parametrize("place", places("cpu", "cuda"))
@pytest.mark.parametrize("name", ALL)
def test_empty_input_does_nothing(name, place):
    for seed in range(3):
        agrees(ALL[name], place, seed, tokens=0)


@pytest.mark.parametrize("place", places("cpu", "cuda"))
@pytest.mark.parametrize("tokens", [64, 65, 256, 513, 1024, 1025, 4000, 9000])
def test_the_move_is_safe_in_place_for_any_number_of_slots(tokens, place):
    for seed in range(3):
        agrees(KERNELS["move_in_place-func"], place, seed, tokens=tokens)


@pytest.mark.parametrize("place", places("cpu", "cuda"))
@pytest.mark.parametrize("tokens", [3000, 140_000])
@pytest.mark.parametrize("shared", [0, 1, 1500, 3000])
def test_a_long_move_reads_first_however_few_slots_are_also_written(shared, tokens, place):
    t = Twins(place, shared, plain=True)
    buffers = [t.buffer(CACHE, 2 * tokens, width, offset=0) for width in (24, 3)]
    slots = t.distinct(2 * tokens, 2 * tokens)
    targets, sources = slots[:tokens], slots[tokens - shared :][:tokens]
    t.random.shuffle(sources)
    for buffer in buffers:
        buffer[targets] = buffer[sources]
    lists = t.indices([48, 6]), t.indices(targets), t.indices(sources)
    t.call(sglang.copy_all_layer_kv_cache_tiled, Table(buffers), *lists, tokens)
    t.check()


@pytest.mark.parametrize("place", places("cpu", "cuda"))
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
@pytest.mark.parametrize(("tokens", "blocks"), [(10_000, 4), (10_000, 2000), (300_000, 20_000)])
def test_the_later_token_wins_however_far_apart(tokens, blocks, index_type, place):
    t = Twins(place, plain=True)
    slots = t.repeating(16 * blocks - 2, tokens)
    slots[0] = slots[-1] = 16 * blocks - 1
    # No slot, although its lower half is the one before it.
    slots[1:3] = 16 * blocks - 2, (16 * blocks - 2 - 2**32 if index_type == torch.int64 else -1)
    new = t.buffer(BUFFER, tokens, 1, 16, offset=0)
    cache = t.buffer(CACHE, 2, blocks, 1, 16, 16, offset=0)
    last = {slot: token for token, slot in enumerate(slots) if slot >= 0}
    cache.view(2, -1, 1, 16)[:, list(last)] = new[list(last.values())]
    t.call(paged.reshape_and_cache, new, new, cache[0], cache[1], t.indices(slots, index_type))
    t.check()


@pytest.mark.parametrize("place", places("cpu", "cuda"))
@pytest.mark.parametrize("name", [n for n in KERNELS if re.search("store|append|prefix|vllm", n)])
@pytest.mark.parametrize("tokens", [None, 700])
def test_a_store_of_aligned_rows_is_exact(name, tokens, place):
    for seed in range(3 if tokens else ROUNDS):
        agrees(KERNELS[name], place, seed, tokens=tokens, aligned=True)


@pytest.mark.gpu
def test_stores_in_a_graph_see_and_overwrite_what_the_one_before_wrote():
    """Each is set up while the one before is running."""
    rows = torch.randn(41, 64, 8, 128, device="cuda").bfloat16()
    slots, expected = torch.randperm(64, device="cuda"), rows[0].clone()
    shared = torch.zeros_like(expected)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for source, target in itertools.pairwise(rows):
            caches = target[:, None], shared[:, None]
            vllm.reshape_and_cache_flash(source, source, *caches, slots, "auto", 1.0, 1.0)
    graph.replay()
    for _ in range(40):
        expected[slots] = expected.clone()
    assert torch.equal(rows[-1], expected)
    assert torch.equal(shared, expected)


@pytest.mark.parametrize("place", places("cpu", "cuda", "pinned"))
@pytest.mark.parametrize("row_bytes", [1, 2, 6, 66, 132, 576, 584, 656, 1152])
def test_odd_rows_at_odd_addresses_are_exact(row_bytes, place):
    t = Twins(place, tokens=37)
    for offset in (0, 1, 2, 4, 8):
        src = t.buffer(BUFFER, 48, row_bytes, dtype=torch.uint8, offset=offset)
        dst = t.buffer(CACHE, 48, row_bytes, dtype=torch.uint8, offset=8 - offset)
        read, written = t.distinct(48), t.distinct(48)
        lists = t.indices(read), t.indices(written)
        dst[written] = src[read]
        t.call(sglang.transfer_kv_per_layer_mla, src, dst, *lists, "kernel", 1, row_bytes)
        t.check()
        src[read] = src[written]
        strides = t.indices([row_bytes])
        t.call(sglang.copy_all_layer_kv_cache_tiled, Table([src]), strides, *lists, 37, 64, 128)
        t.check()


def same_numbers(actual, expected):
    """Bit for bit, except that any NaN is as good as another."""
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[expected.dtype.itemsize]
    actual = actual.cpu()
    both_nan = actual.float().isnan() & expected.float().isnan()
    return bool((both_nan | (actual.view(bits) == expected.view(bits))).all())


def every_value(dtype):
    if dtype in FP8:
        return torch.arange(256, dtype=torch.uint8).view(dtype).view(1, 1, -1)
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(1, 1, -1)


@pytest.mark.parametrize("source", HALVES + FP8)
@pytest.mark.parametrize("stored", [*HALVES, *FP8, torch.float32])
def test_every_small_float_converts_as_in_torch(source, stored, device):
    values = every_value(source)
    cache = torch.zeros(2, 1, 1, 1, values.numel(), dtype=stored, device=device)
    scale = 0.37 if source in HALVES else 1.0
    new = values.to(device)
    paged.reshape_and_cache(new, new, *cache, torch.tensor([0], device=device), "auto", 1.0, scale)
    for actual, expected in zip(
        cache, (values, values * scale if scale != 1 else values), strict=True
    ):
        # Torch's versions differ on whether e4m3 saturates.
        limit = 448 if stored == torch.float8_e4m3fn else torch.inf
        assert same_numbers(actual, expected.float().clamp(-limit, limit).to(stored))


@pytest.mark.parametrize("source", HALVES)
@pytest.mark.parametrize("stored", FP8)
@pytest.mark.parametrize("offset", [0, 1])
def test_every_half_is_divided_and_saturated(source, stored, offset, device):
    values = every_value(source)
    count, largest = values.numel(), torch.finfo(stored).max
    cache = torch.zeros(2, 1, 1, 1, count + 16, dtype=stored, device=device)
    cache = cache[..., offset : offset + count]
    new, slots = values.to(device), torch.tensor([0], device=device)
    paged.reshape_and_cache_fp8(new, new, *cache, slots, "fp8", 0.37, 1.0)
    for actual, scale in zip(cache, (0.37, 1.0), strict=True):
        quotients = values.float() / torch.full(values.shape, scale)
        assert same_numbers(actual, quotients.clamp(-largest, largest).to(stored))


@pytest.mark.parametrize("source", HALVES)
@pytest.mark.parametrize("stored", FP8)
def test_every_half_is_divided_exactly_by_each_heads_scale(source, stored, device):
    generator = torch.Generator().manual_seed(0)
    # Quotients close to a tie between two FP8 numbers, where a rounding shows.
    ties = torch.tensor([1.0625, 1.125, 1.1875, 1.375, 1.4375, 1.875, 1.9375]).repeat(6)
    near = (torch.rand(len(ties), generator=generator) + 1).to(source).float() / ties
    extreme = torch.tensor([0.0, -0.37, 1e-42, 1e-30, 1e-18, 1e18, 3e38, torch.inf, 2 - 2**-23])
    scales = torch.cat([near, near.nextafter(near * 2), near.nextafter(near / 2), extreme])
    values = every_value(source).expand(1, len(scales), -1)
    cache = torch.zeros(2, 1, *values.shape, dtype=stored, device=device)
    new, slots = values.to(device), torch.tensor([0], device=device)
    vllm.reshape_and_cache_flash(new, new, *cache, slots, "fp8", scales.to(device), 1.0)
    largest = torch.finfo(stored).max
    expected = (values.float() / scales[:, None]).clamp(-largest, largest).to(stored)
    assert same_numbers(cache[0, 0], expected)


@pytest.mark.parametrize("source", HALVES)
@pytest.mark.parametrize("offset", [0, 1])
def test_every_half_as_the_largest_of_a_tile_gives_vllms_scale(source, offset, device):
    latent = torch.zeros(2**14, 512, dtype=source)
    latent[:, 77::128] = every_value(source).view(-1, 4)
    cache = torch.zeros(len(latent), 1, 544, dtype=torch.uint8, device=device)
    cache = cache[..., offset : offset + 528]
    new, slots = latent.to(device), torch.arange(len(latent), device=device)
    vllm.concat_and_cache_mla(new, new[:, :0], cache, slots, "fp8_ds_mla", 1.0)
    quotients, scales = by_tile(latent)
    assert torch.equal(cache[:, 0, 512:].cpu().clone().view(torch.float32), scales)
    assert same_numbers(cache[:, 0, :512].view(quotients.dtype), quotients)


def test_auto_stores_the_input_and_ignores_the_scales(device):
    new = torch.randn(1, 2, 8, device=device)
    cache = torch.zeros(2, 1, 2, 1, 8, device=device)
    paged.reshape_and_cache_fp8(new, new, *cache, torch.tensor([0], device=device), "auto", 2, 3)
    assert torch.equal(cache[:, 0, :, 0], new.expand(2, 2, 8))


def test_block_pairs_apply_in_order_under_both_names(device):
    for copy_blocks in (paged.copy_blocks, paged.copy_blocks_pytorch):
        keys, values = torch.arange(8.0, device=device).view(2, 4, 1)
        copy_blocks([keys], [values], [(0, 1), (1, 2)])
        assert keys.flatten().tolist() == [0, 0, 0, 3]
        assert values.flatten().tolist() == [4, 4, 4, 7]
    assert paged.swap_blocks_pytorch is paged.swap_blocks
    assert paged.reshape_and_cache_pytorch is paged.reshape_and_cache


def test_slots_of_any_integer_type_are_taken_where_upstream_takes_them(device):
    src, dst = torch.arange(4.0, device=device), torch.zeros(4, device=device)
    lists = torch.tensor([[3, 1], [0, 2]], dtype=torch.int16)
    sglang.transfer_kv_per_layer_mla(src, dst, *lists, "direct", 1, 1)
    assert dst.tolist() == [3, 0, 1, 0]


def test_pages_of_one_are_their_own_offsets(device):
    pages, starts, lengths = (
        torch.tensor(values, dtype=torch.int32, device=device) for values in ([5, 2], [0, 2], [2])
    )
    offsets = torch.zeros_like(pages)
    expand = flashinfer.block_sparse_indices_to_vector_sparse_offsets
    assert expand(pages, starts, offsets, starts, lengths, 1, 1, 1) is pages
    assert expand(pages, starts, offsets, starts, lengths, 3, 1, 1).tolist() == [15, 6]
    assert not offsets.any()
    assert expand(pages, starts, offsets, starts, lengths, 3, 1, 2) is offsets


@pytest.mark.gpu
@pytest.mark.parametrize("memory", ["cpu", "pinned"])
def test_a_large_swap_has_reached_the_host_when_it_returns(memory):
    src = torch.randint(256, (40, 2**20), dtype=torch.uint8, device="cuda")
    expected, order = src.cpu(), torch.randperm(40)
    dst = moved(torch.zeros_like(expected), memory)
    mapping = torch.stack([order, torch.arange(40)], dim=1)
    torch.cuda._sleep(20_000_000)
    paged.swap_blocks(src, dst, mapping)
    assert torch.equal(dst, expected[order])
    paged.swap_blocks(dst, src.zero_(), mapping.flip(1))
    assert torch.equal(src.cpu(), expected)


@pytest.mark.parametrize("block_stride", [0, 3 * 4 * 32])
@pytest.mark.parametrize("head_size", [4, 8, 16])
@pytest.mark.parametrize("number", [10, 11, 12, 13])
def test_lmcache_packed_formats_read_the_offsets_of_upstreams_kernel(
    number, head_size, block_stride, device
):
    """Each element of the pool holds its offset. Those expected are LMCache 0.5.7's."""
    blocks, block_size, row = 8, 4, 32
    pool = torch.arange(blocks * 3 * block_size * row, dtype=torch.int32, device=device)
    slots = torch.tensor([5, 6, 7, 12, 28])
    rows = torch.zeros(1, 1, len(slots), row, dtype=torch.int32, device=device)
    lmcache.multi_layer_kv_transfer(
        *(rows, torch.tensor([pool.data_ptr()]), slots, device, blocks * block_size),
        *(lmcache.TransferDirection.D2H, number, block_size, head_size, 0, block_stride),
    )
    piece = 2 * head_size if number in (10, 12) else row
    block, token, column = (
        slots[:, None] // block_size,
        slots[:, None] % block_size,
        torch.arange(row),
    )
    in_block = (column // piece * block_size + token) * piece + column % piece
    assert rows[0, 0].tolist() == (block * (block_stride or block_size * row) + in_block).tolist()


def test_lmcache_refuses_a_packed_head_that_does_not_divide_the_row():
    pool, rows = torch.zeros(4, 3, 4, 16), torch.ones(1, 1, 1, 3 * 16)
    table, slots = torch.tensor([pool.data_ptr()]), torch.tensor([1])
    with pytest.raises(ArgumentError, match=r"2 \* head_size = 32 does not divide"):
        lmcache.multi_layer_kv_transfer(rows, table, slots, "cpu", 16, 0, 12, 4, 16)
    assert not pool.any()
