"""kvferry.gather, scatter and copy."""

import numpy
import pytest
import torch

import kvferry as kf
from ops.twins import BUFFER, CACHE, Twins, places

EVERYWHERE = places("cpu", "cuda", "pinned", "host-indices", "pageable")
AXES = ["layer", "kv", "page", "token", "head"]


class Pool:
    """A cache in a random order of axes, and its twin as [layer, kv, page, token, head, dim]."""

    def __init__(self, t, role, layers, heads, size):
        self.page_size = t.pick(1, 3, 16)
        sizes = [layers, 2, t.tokens // self.page_size + 2, self.page_size, heads]
        order = t.random.sample(range(5), 5)
        tensor = t.buffer(role, *(sizes[axis] for axis in order), size)
        self.cache = kf.KvCache(t.actual(tensor), axes=" ".join([*(AXES[a] for a in order), "dim"]))
        self.tensor = tensor.permute(*(order.index(axis) for axis in range(5)), 5)
        self.capacity = sizes[2] * self.page_size

    def where(self, slots):
        slots = torch.tensor(slots, dtype=torch.int64)
        return slice(None), slice(None), slots // self.page_size, slots % self.page_size


def given(t, place, slots):
    if place == "pageable" or t.pick(True, False):
        return slots
    return t.actual(t.indices(slots))


@pytest.mark.parametrize("place", EVERYWHERE)
@pytest.mark.parametrize("gathers", [True, False])
def test_staging_is_dense_by_layer_part_token_and_head(gathers, place):
    for seed in range(40):
        t = Twins(place, seed, tokens=0 if seed == 0 else None)
        layers, heads, size = t.draw(1, 3), t.draw(1, 3), t.head_size()
        roles = (CACHE, BUFFER) if seed % 4 else (BUFFER, CACHE)
        pool = Pool(t, roles[0], layers, heads, size)
        staging = t.buffer(roles[1], layers, 2, t.tokens, heads, size)
        slots = t.with_holes(t.distinct(pool.capacity))
        tokens = [token for token, slot in enumerate(slots) if slot >= 0]
        where = pool.where([slots[token] for token in tokens])
        options = {"max_sms": t.pick(0, 2)}
        if gathers:
            staging[:, :, tokens] = pool.tensor[where]
            kf.gather(pool.cache, given(t, place, slots), t.actual(staging), **options)
        else:
            pool.tensor[where] = staging[:, :, tokens]
            kf.scatter(t.actual(staging), pool.cache, given(t, place, slots), **options)
        t.check()


@pytest.mark.parametrize("place", EVERYWHERE)
def test_any_layout_is_copied_to_any_other(place):
    for seed in range(40):
        t = Twins(place, seed)
        shape = t.draw(1, 3), t.draw(1, 3), t.head_size()
        src, dst = (Pool(t, role, *shape) for role in t.random.sample([CACHE, BUFFER], 2))
        read = t.with_holes(t.repeating(src.capacity))
        written = t.with_holes(t.distinct(dst.capacity))
        pairs = [pair for pair in zip(read, written, strict=True) if min(pair) >= 0]
        dst.tensor[dst.where([d for _, d in pairs])] = src.tensor[src.where([s for s, _ in pairs])]
        kf.copy(src.cache, given(t, place, read), dst.cache, given(t, place, written))
        t.check()


def test_parts_of_different_widths_follow_each_other_in_each_layer():
    latent = numpy.arange(12, dtype=numpy.uint8).reshape(2, 2, 3)
    scale = numpy.array([[50], [51]], dtype=numpy.uint8)
    cache = kf.KvCache({"latent": list(latent), "indexer": [scale, None]}, axes="slot dim")
    out = numpy.zeros(8, dtype=numpy.uint8)
    kf.gather(cache, [1], out)
    assert out.tolist() == [3, 4, 5, 51, 9, 10, 11, 0]


def test_one_cache_may_be_both_sides_unless_a_slot_is_read_and_written(device):
    pool = torch.arange(4.0, device=device)[:, None]
    cache = kf.KvCache(pool, axes="slot dim")
    kf.copy(cache, [0, 0], cache, [2, 3])
    with pytest.raises(ValueError, match="slot 1 is in both"):
        kf.copy(cache, [0, 1], cache, [1, 2])
    assert pool.flatten().tolist() == [0, 1, 0, 0]


def test_misuse_is_named_and_changes_nothing(device):
    pool, out = torch.ones(2, 4, 8, device=device), torch.zeros(2, 2, 8, device=device)
    cache = kf.KvCache(pool, axes="layer slot dim")

    def other(tensor, **options):
        return kf.KvCache(tensor, axes="layer slot dim", **options)

    for message, call in {
        "slot 4 is out of range": lambda: kf.gather(cache, [0, 4], out),
        "out has 128 bytes": lambda: kf.gather(cache, [0, 1, 2], out),
        "out must be contiguous": lambda: kf.gather(cache, [0], out.transpose(0, 1)),
        "staging is float16": lambda: kf.scatter(out.half(), cache, [0]),
        "cannot be written": lambda: kf.scatter(out, other(pool[:1].expand(2, 4, 8)), [0]),
        "dst_slots has 2": lambda: kf.copy(cache, [0], other(out), [0, 1]),
        "dtype of part": lambda: kf.copy(cache, [0], other(out.view(torch.int32)), [0]),
        "head_bytes of part": lambda: kf.copy(cache, [0], other(out[..., :4]), [0]),
        "src has layer 0": lambda: kf.copy(cache, [0], other(out, first_layer=1), [0]),
        "format differs": lambda: kf.copy(cache, [0], other(out, format="scaled"), [0]),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert pool.all()
    assert not out.any()


@pytest.mark.gpu
def test_a_slot_on_the_gpu_that_is_out_of_range_is_left_out_and_reported():
    pool = torch.zeros(6, 8, device="cuda")
    cache = kf.KvCache(pool[1:5], axes="slot dim")
    kf.scatter(torch.ones(3, 8, device="cuda"), cache, torch.tensor([4, 2, -1], device="cuda"))
    with pytest.raises(IndexError):
        kf.check_indices()
    kf.check_indices()
    assert pool[:, 0].tolist() == [0, 0, 0, 1, 0, 0]


@pytest.mark.gpu
def test_a_graph_of_gather_and_scatter_follows_new_slots_in_each_replay():
    src, dst = torch.randn(2, 4, 2, 256, 2, 64, device="cuda").bfloat16()
    caches = [kf.KvCache(pool, axes="layer kv slot head dim") for pool in (src, dst)]
    staging = torch.empty_like(src[:, :, :64])
    read, written = torch.zeros(2, 64, dtype=torch.int64, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kf.gather(caches[0], read, staging)
        kf.scatter(staging, caches[1], written)
        with pytest.raises(ValueError, match="graph"):
            kf.gather(caches[0], [0], staging)

    expected = dst.clone()
    for replay in range(100):
        count = replay % 65
        for slots in (read, written):
            slots.fill_(-1)[:count] = torch.randperm(256, device="cuda")[:count]
        graph.replay()
        expected[:, :, written[:count]] = src[:, :, read[:count]]
        assert torch.equal(dst, expected)


def test_overlapping_views_and_other_heads_are_refused():
    pool = torch.arange(2 * 8 * 4.0).reshape(2, 8, 1, 4)
    before = pool.clone()

    def cache(tensor, **place):
        return kf.KvCache({"k": tensor}, axes="layer slot head dim", **place)

    with pytest.raises(ValueError, match="overlapping views"):
        kf.copy(cache(pool[:, :7]), [0, 1], cache(pool[:, 1:]), [0, 1])
    with pytest.raises(ValueError, match="src's start at 0 of 2, dst's at 1 of 2"):
        kf.copy(cache(before, tp_size=2), [0], cache(pool, tp_rank=1, tp_size=2), [1])
    assert torch.equal(pool, before)
    kf.copy(cache(pool[:, :4]), [0], cache(pool[:, 4:]), [0])
    assert torch.equal(pool[:, 4], before[:, 0])
    kf.check_indices()
