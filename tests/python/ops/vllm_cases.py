"""The cases of vLLM's operators."""

import torch

from kvferry.ops import vllm
from kvferry.ops.lmcache import TransferDirection
from ops.paged_cases import FP8, HALVES, finite
from ops.transfer_cases import DIRECT, KERNELS, case, either_way, exchange
from ops.twins import BUFFER, CACHE


def to_fp8(values, scales, dtype):
    largest = torch.finfo(dtype).max
    return (values.float() / scales).clamp(-largest, largest).to(dtype)


def by_tile(latent):
    """The e4m3 numbers and the scales of "fp8_ds_mla"."""
    tiles = latent.float().unflatten(1, (4, 128))
    largest = torch.where(tiles.isnan(), 0, tiles.abs()).amax(2, keepdim=True).double()
    scales = (largest / 448).clamp(min=1e-4).log2().ceil().exp2().float()
    return to_fp8(tiles, scales, torch.float8_e4m3fn).flatten(1), scales.flatten(1)


def storage(t, form):
    """The input's dtype, the FP8 type or None, the cache's dtype, and vLLM's name for it."""
    source = torch.bfloat16 if t.plain else t.pick(*HALVES, torch.float32)
    if form == "auto":
        return source, None, source, t.pick("auto", "bfloat16", "float16")
    fp8 = t.pick(*FP8)
    name = "fp8_e5m2" if fp8 == torch.float8_e5m2 else t.pick("fp8", "fp8_e4m3")
    return source, fp8, torch.uint8 if t.plain else t.pick(fp8, torch.uint8), name


def scales_of(t, count):
    values = torch.tensor([t.pick(0.03, 0.37, 1.0, 7.0) for _ in range(count)])
    return t.buffer(t.pick(CACHE, BUFFER), count, dtype=torch.float32, values=values)


def paged_slots(t):
    block_size = t.pick(1, 3, 16)
    blocks = t.tokens // block_size + 1
    return blocks, block_size, t.with_holes(t.distinct(blocks * block_size))


@case(KERNELS, ("auto",), ("fp8",), ("fp8_by_head",))
def vllm_flash(t, form):
    blocks, block_size, slots = paged_slots(t)
    heads, sizes = t.draw(1, 3), [t.head_size(), t.head_size()]
    source, fp8, stored, name = storage(t, form)
    # Slices of a fused projection, with padding behind the last token.
    fused = finite(t, BUFFER, source, t.tokens + t.pick(0, 3), heads * sum(sizes), largest=6e4)
    parts = fused.split([heads * size for size in sizes], 1)
    new = [part.unflatten(1, (heads, -1)) for part in parts]
    if t.plain or t.pick(True, False):
        caches = [t.buffer(CACHE, blocks, block_size, heads, n, dtype=stored) for n in sizes]
    else:
        packed = t.buffer(CACHE, blocks, heads, block_size, sum(sizes), dtype=stored)
        caches = packed.transpose(1, 2).split(sizes, 3)
    scales = [scales_of(t, heads if form == "fp8_by_head" else 1) for _ in "kv"]
    for values, cache, scale in zip(new, caches, scales, strict=True):
        rows = to_fp8(values, scale[:, None], fp8).view(stored) if fp8 else values
        exchange(TransferDirection.H2D, rows[: t.tokens].flatten(1), cache, slots)
    return vllm.reshape_and_cache_flash, *new, *caches, t.indices(slots), name, *scales


@case(KERNELS, ("auto",), ("fp8",), ("tiles",))
def vllm_mla(t, form):
    blocks, block_size, slots = paged_slots(t)
    source, fp8, stored, name = storage(t, form)
    widths = [t.pick(512, t.head_size()), t.pick(64, 0, t.head_size())]
    if form == "tiles":
        source, stored, name = t.pick(*HALVES), torch.uint8, "fp8_ds_mla"
        widths = [512, t.pick(64, 64, 0)]
    tokens, largest = t.tokens + t.pick(0, 3), t.pick(6e4, 1.0, 1e-3)
    new = [finite(t, BUFFER, source, tokens, width, largest=largest) for width in widths]
    scale, skip_scale = scales_of(t, 1), t.pick(False, False, True)
    rows = torch.cat(new, 1)
    if form == "fp8":
        rows = to_fp8(rows, 1.0 if skip_scale else scale, fp8).view(stored)
    elif form == "tiles":
        rest = new[1] if widths[1] else torch.zeros(tokens, t.pick(0, 128), dtype=stored)
        fields = [field for field in (*by_tile(new[0]), rest) if field.shape[1]]
        rows = torch.cat([field.view(stored) for field in fields], 1)
    cache = t.buffer(CACHE, blocks, block_size + t.pick(0, 1), rows.shape[1], dtype=stored)
    cache = cache[:, :block_size]
    exchange(TransferDirection.H2D, rows[: t.tokens], cache, slots)
    return vllm.concat_and_cache_mla, *new, cache, t.indices(slots), name, scale, skip_scale


@case(DIRECT, ("apart",), ("in_place",))
def vllm_swap_blocks(t, form):
    roles, size = either_way(t), t.draw(1, 3) * t.head_size()
    src = t.buffer(roles[0], 2, 5, size)
    block_bytes = src[0, 0].nbytes
    dst = src if form == "in_place" else t.buffer(roles[1], 50 * block_bytes, dtype=torch.uint8)
    sources, targets = (each.view(torch.uint8).view(-1, block_bytes) for each in (src, dst))
    pairs = list(zip(t.repeating(len(sources)), t.repeating(len(targets)), strict=True))
    for source, destination in pairs:
        targets[destination] = sources[source].clone()
    return vllm.swap_blocks, src, dst, block_bytes, t.indices(pairs)
