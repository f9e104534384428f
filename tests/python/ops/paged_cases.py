"""The cases of the block operators, which also convert."""

import torch

from kvferry.ops import paged
from kvferry.ops.lmcache import TransferDirection
from ops.transfer_cases import DIRECT, KERNELS, case, either_way, exchange
from ops.twins import BUFFER, CACHE

HALVES = (torch.bfloat16, torch.float16)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def finite(t, role, dtype, *shape, largest=100.0):
    """Values of many magnitudes, down among each type's subnormals."""
    values = torch.rand(shape, generator=t.generator) * 2 - 1
    values *= largest * 2.0 ** -torch.randint(0, 30, shape, generator=t.generator)
    return t.buffer(role, *shape, dtype=dtype, values=values)


def head_major_cache(t, blocks, heads, block_size, size, dtype):
    if t.pick(True, False):
        return t.buffer(CACHE, blocks, heads, block_size, size, dtype=dtype)
    return t.buffer(CACHE, blocks, block_size, heads, size, dtype=dtype).transpose(1, 2)


@case(KERNELS, ("bits",), ("scaled",), ("converted",))
def paged_store(t, form):
    block_size, heads, size = t.pick(1, 3, 16), t.draw(1, 3), t.head_size()
    blocks = t.tokens // block_size + 1
    slots = t.with_holes(t.repeating(blocks * block_size))
    source = stored = t.dtype if form == "bits" else t.pick(*HALVES, torch.float32, torch.float64)
    if form == "converted" and not t.plain:
        stored = t.pick(*HALVES, *FP8, torch.float32, torch.uint8, torch.int16)
    scales = (1.0, 1.0) if form == "bits" else (t.pick(1.0, 0.3, -1.7), t.pick(0.1, 2.0))
    shape = t.tokens, heads, size
    new = [
        t.buffer(BUFFER, *shape) if form == "bits" else finite(t, BUFFER, source, *shape)
        for _ in "kv"
    ]
    caches = [head_major_cache(t, blocks, heads, block_size, size, stored) for _ in "kv"]
    for values, cache, scale in zip(new, caches, scales, strict=True):
        rows = values if form == "bits" else (values * scale).to(stored)
        for token, slot in enumerate(slots):
            if slot >= 0:
                cache[slot // block_size, :, slot % block_size] = rows[token]
    return paged.reshape_and_cache, *new, *caches, t.indices([*slots, 10**9]), "fp8", *scales


@case(KERNELS, ("pages",), ("tiles",))
def paged_store_fp8(t, form):
    block_size, heads, size = (
        t.pick(1, 3, 16),
        t.draw(1, 3),
        t.pick(16, 64, 3 * (form == "pages") or 32),
    )
    blocks = t.tokens // block_size + 1
    slots = t.with_holes(t.distinct(blocks * block_size))
    source, fp8 = t.pick(*HALVES, torch.float32), t.pick(*FP8)
    stored = torch.uint8 if t.plain else t.pick(fp8, torch.uint8)
    new = [finite(t, BUFFER, source, t.tokens, heads, size, largest=6e4) for _ in "kv"]
    scales = [t.pick(0.03, 1.0, 7.0) for _ in "kv"]
    if form == "pages":
        caches = [head_major_cache(t, blocks, heads, block_size, size, stored) for _ in "kv"]
        views = [cache.transpose(1, 2) for cache in caches]
    else:
        caches = [
            t.buffer(CACHE, blocks, heads, size // 16, block_size, 16, dtype=stored),
            t.buffer(CACHE, blocks, heads, size, block_size, dtype=stored),
        ]
        views = [cache.movedim(3, 1) for cache in caches]
    largest = torch.finfo(fp8).max
    for values, view, scale in zip(new, views, scales, strict=True):
        quotients = values.float() / torch.full(values.shape, scale)
        rows = quotients.clamp(-largest, largest).to(fp8).view(stored).flatten(1)
        exchange(TransferDirection.H2D, rows, view, slots)
    scales[0] = t.buffer(t.pick(CACHE, BUFFER), dtype=torch.float32, values=torch.tensor(scales[0]))
    name = "fp8_e5m2" if fp8 == torch.float8_e5m2 else t.pick("fp8", "fp8_e4m3")
    return paged.reshape_and_cache_fp8, *new, *caches, t.indices(slots), name, *scales


def block_pairs(t, sources, destinations):
    pairs = [[t.draw(-n, n - 1) for n in (sources, destinations)] for _ in range(t.tokens)]
    return pairs, t.indices(pairs)


@case(DIRECT)
def paged_copy_blocks(t):
    blocks, heads, size = t.pick(3, 200), t.draw(1, 3), t.head_size()
    layers = range(t.draw(1, 3))
    caches = [
        [head_major_cache(t, blocks + n, heads, 2, size, t.dtype) for n in layers] for _ in "kv"
    ]
    pairs, mapping = block_pairs(t, blocks, blocks)
    for cache in caches[0] + caches[1]:
        for source, destination in pairs:
            cache[destination] = cache[source].clone()
    return paged.copy_blocks, *caches, mapping


@case(DIRECT, ("bits",), ("converted",), ("strided",), ("overlapping",))
def paged_swap_blocks(t, form):
    shape, roles = (t.draw(1, 3), 4, t.head_size()), either_way(t)
    if form == "converted":
        src = finite(t, roles[0], t.pick(*HALVES, torch.float32, torch.int32), 9, *shape)
        dtypes = [*HALVES, torch.float64, torch.int64, *([] if t.plain else FP8)]
        dst = t.buffer(roles[1], 50, *shape, dtype=t.pick(*dtypes))
    elif form == "strided":
        src = t.buffer(roles[0], 9, *shape, 2)[..., 1]
        dst = t.buffer(roles[1], *reversed(shape), 50).permute(3, 2, 1, 0)
    elif form == "overlapping":
        both = t.buffer(CACHE, 20, *shape)
        src, dst = both[t.pick(0, 1) :], both[:15]
    else:
        src, dst = t.buffer(roles[0], 9, *shape), t.buffer(roles[1], 50, *shape)
    pairs, mapping = block_pairs(t, len(src), len(dst))
    for source, destination in pairs:
        dst[destination] = src[source].clone()
    return paged.swap_blocks, src, dst, mapping
