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


def test_of_two_tokens_with_one_slot_on_the_host_the_later_wins(device):
    rows = torch.arange(1.0, 4097, device=device)[:, None].repeat(1, 256)
    pool = torch.zeros(2, 256, device=device)
    cache = kf.KvCache(pool, axes="slot dim")
    kf.scatter(rows, cache, [0] * 4096)
    kf.copy(kf.KvCache(rows, axes="slot dim"), [*range(4095), -1], cache, [1] * 4096)
    assert [row.unique().tolist() for row in pool] == [[4096], [4095]]


def test_a_slot_that_is_being_received_is_not_written(pair):
    cache = pair.target.cache
    staging = numpy.zeros(1 << 20, numpy.uint8)
    incoming = pair.receiver.receive("r", [3, 4])
    with pytest.raises(ValueError, match="slot 4 is being written by a pending transfer"):
        kf.scatter(staging, cache, [5, 4])
    with pytest.raises(ValueError, match="slot 3 is being written by a pending transfer"):
        kf.copy(cache, [0], cache, [3])
    incoming.cancel(wait=True)


def test_a_destination_that_overlaps_itself_is_refused(device):
    memory, source = torch.zeros(64, device=device), torch.ones(2, 4, 8, device=device)
    for pool in (memory.as_strided((2, 4, 8), strides) for strides in [(32, 4, 1), (8, 8, 1)]):
        cache = kf.KvCache(pool, axes="layer slot dim")
        with pytest.raises(ValueError, match=r"cannot be written: .* overlap"):
            kf.scatter(source, cache, range(4))
        with pytest.raises(ValueError, match=r"cannot be written: .* overlap"):
            kf.copy(kf.KvCache(source, axes="layer slot dim"), [0], cache, [0])
    assert not memory.any()


def test_shared_layers_are_written_only_from_layers_that_are_shared(device):
    pool, source = torch.zeros(4, 8, device=device), torch.ones(2, 4, 8, device=device)
    cache = kf.KvCache([pool, pool], axes="slot dim")
    with pytest.raises(ValueError, match="some of its planes are one memory"):
        kf.scatter(source, cache, range(4))
    with pytest.raises(ValueError, match="layer 1 are one memory in dst, but not in src"):
        kf.copy(kf.KvCache(list(source), axes="slot dim"), [0], cache, [0])
    kf.copy(kf.KvCache([source[0]] * 2, axes="slot dim"), [0], cache, [1])
    kf.copy(cache, [1], cache, [3])
    assert pool[:, 0].tolist() == [0, 1, 0, 1]


def test_a_source_that_the_copy_would_overwrite_is_refused():
    memory = torch.arange(72.0)
    pool = memory[:64].view(2, 4, 8)
    cache, swapped, shifted = (
        kf.KvCache(layers, axes="slot dim")
        for layers in (list(pool), list(pool)[::-1], list(memory[4:68].view(2, 4, 8)))
    )
    for message, call in {
        "slot 0 is in both": lambda: kf.copy(cache, [0], swapped, [0]),
        "overlapping views": lambda: kf.copy(cache, [0, 1], shifted, [0, 1]),
        "out overlaps the cache": lambda: kf.gather(cache, [1, 0], memory[:32]),
        "staging overlaps the cache": lambda: kf.scatter(memory[:32], cache, [1, 0]),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert memory.tolist() == list(range(72))


def test_views_that_interleave_without_touching_are_copied():
    pool = torch.arange(8.0).view(2, 2, 2)
    src, dst = (kf.KvCache(half, axes="slot dim") for half in pool.unbind(1))
    kf.copy(src, [0, 1], dst, [0, 1])
    assert pool.flatten().tolist() == [0, 1, 0, 1, 4, 5, 4, 5]


def test_a_pool_that_torch_has_moved_is_refused():
    pool, staging = torch.zeros(4, 8), torch.ones(4, 8)
    moved, other = (kf.KvCache(tensor, axes="slot dim") for tensor in (pool, torch.ones(4, 8)))
    pool.share_memory_()
    for call in (
        lambda: kf.gather(moved, [0], staging),
        lambda: kf.scatter(staging, moved, [0]),
        lambda: kf.copy(moved, [0], other, [0]),
        lambda: kf.copy(other, [0], moved, [0]),
    ):
        with pytest.raises(ValueError, match="storage has moved"):
            call()


def test_gpu_memory_without_torch_needs_a_stream(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    on_gpu, on_host = kf.view(1 << 40, (4, 8), None, "float32", "cuda:0"), torch.zeros(4, 8)
    gpu_cache, host_cache = (kf.KvCache(pool, axes="slot dim") for pool in (on_gpu, on_host))
    for call in (
        lambda: kf.gather(gpu_cache, [], on_host),
        lambda: kf.scatter(on_gpu, host_cache, []),
        lambda: kf.copy(gpu_cache, [], host_cache, []),
        lambda: kf.copy(host_cache, [], gpu_cache, []),
    ):
        with pytest.raises(ValueError, match="stream is required"):
            call()
