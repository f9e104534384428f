"""The caches that serving engines allocate.

A shape's `allocate(memory, place)` returns the tensors, under the names that its recipe uses, and
for the oracle each part's layers as [page, token, head, dim] views. The recipes themselves are read
from docs/layouts.md.
"""

import dataclasses
import functools
import pathlib
import re
import types
from collections.abc import Callable

import torch

import kvferry as kf
from oracle import Part

DOCS = pathlib.Path(__file__).parents[2] / "docs"
RECIPES = dict(
    re.findall(
        r"^\| (.+?) \| .+ \| `(kf\..+)` \|$", (DOCS / "layouts.md").read_text(), re.MULTILINE
    )
)

BF16, BYTE, FP32 = torch.bfloat16, torch.uint8, torch.float32


def mha(dtype=BF16, heads=8, dim=32, v_dim=None):
    return {"k": Part(dtype, dim, heads), "v": Part(dtype, v_dim or dim, heads)}


MHA = mha()
MLA = {"latent": Part(BF16, 576)}
MLA_FP8 = {"latent": Part(BYTE, 656)}
MLA_SPLIT = {"ckv": Part(BF16, 512), "kpe": Part(BF16, 64)}
INDEXER = {"index": Part(BYTE, 128), "index_scale": Part(BYTE, 4)}


@dataclasses.dataclass(frozen=True)
class Shape:
    parts: dict
    build: Callable
    row: str | None = None
    """Its row in docs/layouts.md. Without one, the shape is plain."""
    format: str = ""
    absent: tuple = ()
    """The (part, layer) pairs that the model lacks."""

    def allocate(self, memory, place):
        first = next(iter(self.parts.values()))
        sizes = {"L": len(place.layers), "B": place.pages, "P": place.page_size, "S": place.slots}
        sizes |= {"H": len(place.heads(first)), "D": first.dim}
        tensors, planes = self.build(self, memory, place, types.SimpleNamespace(**sizes))
        return sizes | tensors, planes

    def describe(self, tensors, place, **options):
        options |= {"tp_rank": place.tp_rank, "tp_size": place.tp_size}
        options |= {"layer_ids": place.layers, "total_layers": place.total_layers}
        if self.row is None:
            heads = {name: part.total_heads for name, part in self.parts.items()}
            options = {"total_heads": heads, "format": self.format} | options
            return kf.KvCache(tensors["parts"], "page token head dim", **options)
        placed = types.SimpleNamespace(
            KvCache=functools.partial(kf.KvCache, **options), view=kf.view
        )
        return eval(RECIPES[self.row], {"kf": placed, **tensors})

    def plain(self):
        """The same model as one dense tensor for each layer of each part."""
        return dataclasses.replace(self, build=_plain, row=None)


def plain(parts, **fields):
    return Shape(parts, _plain, **fields)


def _plain(shape, memory, place, n):
    planes = {
        name: [
            None
            if (name, layer) in shape.absent
            else memory([n.B, n.P, len(place.heads(part)), part.dim], part.dtype)
            for layer in place.layers
        ]
        for name, part in shape.parts.items()
    }
    return {"parts": planes}, planes


def _rearranged(tensor, axes, order):
    """`tensor`, whose dimensions are the letters of `axes`, with those of `order`."""
    for axis in order:
        if axis not in axes:
            tensor, axes = tensor.unsqueeze(0), axis + axes
    return tensor.permute([axes.index(axis) for axis in order])


def _paged(tensor, n):
    """[S, ...] as [B, P, ...]."""
    return tensor.unflatten(0, (n.B, n.P))


def dense(memory_order, shown=None, per_layer=False):
    """One dtype and width. Axes are the letters of the docs, and 2 for K and V."""

    def build(shape, memory, place, n):
        dtype = next(iter(shape.parts.values())).dtype
        sizes = [2 if axis == "2" else getattr(n, axis) for axis in memory_order]
        blocks = [memory(sizes, dtype) for _ in range(n.L if per_layer else 1)]
        given = [_rearranged(block, memory_order, shown or memory_order) for block in blocks]

        def layers_of(block, half):
            if "S" in memory_order:
                return [_paged(t, n) for t in _rearranged(block, memory_order, "2LSHD")[half]]
            return list(_rearranged(block, memory_order, "2LBPHD")[half])

        planes = {
            name: [layer for block in blocks for layer in layers_of(block, half)]
            for half, name in enumerate(shape.parts)
        }
        return {"layers": given, "pool": given[0]}, planes

    return build


def layered(memory_order, shown=None):
    return dense(memory_order, shown, per_layer=True)


def packed(memory_order, padding=0):
    """vLLM's strided views into one buffer, with K and V side by side in a row."""

    def build(shape, memory, place, n):
        sizes = vars(n) | {"D": n.D + shape.parts["v"].dim, "P": n.P + padding}
        pool = memory([sizes[axis] for axis in memory_order], shape.parts["k"].dtype)
        rows = _rearranged(pool, memory_order, "LBPHD")[:, :, : n.P]
        planes = {"k": list(rows[..., : n.D]), "v": list(rows[..., n.D :])}
        return {"layers": list(rows.transpose(2, 3))}, planes

    return build


def _nvfp4(shape, memory, place, n):
    layers = [memory([n.B, 2 * n.H, n.P, n.D], BYTE) for _ in range(n.L)]
    return {"layers": layers}, {
        "k": [t[:, : n.H].transpose(1, 2) for t in layers],
        "v": [t[:, n.H :].transpose(1, 2) for t in layers],
    }


def _separate(shape, memory, place, n):
    """A tensor for each layer of each part, as SGLang and FlashInfer's MLA have."""
    _, planes = _plain(shape, memory, place, n)
    rows = {name: [t.flatten(0, 1) for t in layers] for name, layers in planes.items()}
    tensors = {name: [t[:, :, 0] for t in layers] for name, layers in planes.items()}
    if "k" in rows:
        tensors |= {"ks": rows["k"], "vs": rows["v"], "device": memory.device}
        tensors["pointers"] = [t.data_ptr() for t in rows["k"] + rows["v"]]
    if "k_scale" in rows:
        tensors |= {f"{x}_scales": [t.flatten(1) for t in rows[f"{x}_scale"]] for x in "kv"}
    return tensors, planes


def _two_views(shape, memory, place, n):
    layers = [memory([n.B, n.P, 576], BF16) for _ in range(n.L)]
    return {"layers": layers}, {
        "ckv": [t[:, :, None, :512] for t in layers],
        "kpe": [t[:, :, None, 512:] for t in layers],
    }


def _scaled(shape, memory, place, n):
    def both(part):
        return [memory([2, n.B, n.P, n.H, part.dim], part.dtype) for _ in range(n.L)]

    layers, scales = both(shape.parts["k"]), both(shape.parts["k_scale"])
    planes = {x: [t[i] for t in layers] for i, x in enumerate("kv")}
    planes |= {f"{x}_scale": [t[i] for t in scales] for i, x in enumerate("kv")}
    return {"layers": layers, "scales": scales}, planes


def _indexer(shape, memory, place, n):
    rows = [0 if ("index", layer) in shape.absent else n.B for layer in place.layers]
    layers = [memory([count, n.P * 132], BYTE) for count in rows]

    def section(t, start, width):
        strides = (n.P * 132, width, width, 1)
        return t.as_strided((n.B, n.P, 1, width), strides, t.storage_offset() + start)

    return {"layers": layers}, {
        "index": [section(t, 0, 128) if len(t) else None for t in layers],
        "index_scale": [section(t, n.P * 128, 4) if len(t) else None for t in layers],
    }


def mamba2(heads=8, groups=2, head_dim=6, state=5, taps=3):
    """The convolution's channels are x, B and C in a row, and each is sharded by itself."""
    parts = {
        "x": Part(BF16, head_dim * taps, heads),
        "b": Part(BF16, state * taps, groups),
        "c": Part(BF16, state * taps, groups),
        "ssm": Part(FP32, head_dim * state, heads),
    }

    def build(shape, memory, place, n):
        own_groups = len(place.heads(parts["b"]))
        widths = [n.H * head_dim, own_groups * state, own_groups * state]
        conv = memory([n.L, n.S, sum(widths), taps], BF16)
        ssm = memory([n.L, n.S, n.H, head_dim, state], FP32)
        sections = zip(parts.items(), [*conv.split(widths, dim=2), ssm], strict=True)
        planes = {name: list(t.view(n.L, n.B, n.P, -1, part.dim)) for (name, part), t in sections}
        sizes = {"X": widths[0], "G": own_groups, "N": state, "total_groups": groups}
        return {"conv": conv, "ssm": ssm, **sizes}, planes

    return Shape(parts, build, "Mamba2")


def tiles(sizes_of):
    """Pages that move whole: to the oracle each is one token. They hold 4 of the model's."""

    def build(shape, memory, place, n):
        dtype = next(iter(shape.parts.values())).dtype
        layers = [memory(sizes_of(n.S, n.H, 4), dtype) for _ in range(n.L)]
        planes = {
            name: [t.view(len(shape.parts), n.S, 1, n.H, n.D)[half] for t in layers]
            for half, name in enumerate(shape.parts)
        }
        return {"layers": layers, "P": 4}, planes

    return build


def scaled(dtype, dim, scale_dtype, scale_dim):
    scales = {f"{name}_scale": part for name, part in mha(scale_dtype, dim=scale_dim).items()}
    return mha(dtype, dim=dim) | scales


_PACKED = "Packed K and V"
_VLLM_ORDERS = ["LBPHD", "LBHPD", "BLPHD", "BLHPD", "BHLPD", "LHBPD"]
_NO_INDEX = (("index", 1), ("index_scale", 1))

SHAPES = {
    **{f"vllm-{order}": Shape(MHA, packed(order), _PACKED) for order in _VLLM_ORDERS},
    "vllm-padded": Shape(MHA, packed("LBPHD", padding=3), _PACKED),
    "vllm-k192-v128": Shape(mha(dim=192, v_dim=128), packed("LBHPD"), _PACKED),
    "vllm-nvfp4": Shape(mha(BYTE, dim=72), _nvfp4, "NVFP4", "nvfp4"),
    "vllm-mla": Shape(MLA, layered("BHPD"), "MLA"),
    "vllm-mla-fp8": Shape(MLA_FP8, layered("BHPD"), "MLA, `fp8_ds_mla`", "fp8_ds_mla"),
    "flash-attention-nhd": Shape(MHA, layered("2BPHD"), "FlashAttention"),
    "flash-attention-hnd": Shape(MHA, layered("2BHPD", shown="2BPHD"), "FlashAttention"),
    "flashinfer-nhd": Shape(MHA, layered("B2PHD"), "FlashInfer, Triton"),
    "flashinfer-hnd": Shape(MHA, layered("B2HPD", shown="B2PHD"), "FlashInfer, Triton"),
    "mla": Shape(MLA, layered("BPD"), "MLA without a head axis"),
    "cross-layer-nhd": Shape(MHA, dense("BL2PHD"), "Cross-layer NHD"),
    "cross-layer-hnd": Shape(MHA, dense("BHL2PD"), "Cross-layer HND"),
    "cross-layer-mla": Shape(MLA, dense("BLPD"), "Cross-layer MLA"),
    "sglang": Shape(mha(dim=192, v_dim=128), _separate, "MHA"),
    "sglang-addresses": Shape(MHA, _separate, "MHA by address"),
    "sglang-fp4": Shape(scaled(BYTE, 32, BYTE, 4), _separate, "MHA, FP4", "fp4"),
    "sglang-mla": Shape(MLA, layered("SHD"), "MLA by slot"),
    "sglang-dsa": Shape(MLA_FP8, layered("SHD"), "DSA, FP8", "fp8_ds_mla"),
    "layer-first": Shape(MHA, dense("2LSHD"), "Host, `layer_first`"),
    "page-first": Shape(MHA, dense("2SLHD"), "Host, `page_first`"),
    "page-first-direct": Shape(MHA, dense("2BLPHD"), "Host, `page_first_direct`"),
    "page-head": Shape(MHA, dense("2BHPLD"), "Host, `page_head`"),
    "mla-layer-first": Shape(MLA, dense("LSHD"), "Host MLA, `layer_first`"),
    "mla-page-first": Shape(MLA, dense("SLHD"), "Host MLA, `page_first`"),
    "mla-page-first-direct": Shape(MLA, dense("BLPHD"), "Host MLA, `page_first_direct`"),
    "mla-two-tensors": Shape(MLA_SPLIT, _separate, "MLA as two tensors"),
    "mla-two-views": Shape(MLA_SPLIT, _two_views, "MLA as two views"),
    "fp8-scaled": Shape(
        scaled(torch.float8_e4m3fn, 32, FP32, 1), _scaled, "FP8 with scales", "scaled"
    ),
    "fp4-scaled": Shape(
        scaled(torch.float4_e2m1fn_x2, 16, torch.float8_e8m0fnu, 1),
        _scaled,
        "FP8 with scales",
        "scaled",
    ),
    "indexer": Shape(INDEXER, _indexer, "Sparse-attention indexer", "fp8-index", absent=_NO_INDEX),
    "mamba2": mamba2(),
    "vllm-cpu": Shape(
        {"kv": Part(BF16, 4 * 64, 8)},
        tiles(lambda b, h, p: [b, h, p, 64]),
        "vLLM CPU",
        "cpu-tiles/4",
    ),
    "earlier-vllm-cpu": Shape(
        mha(dim=4 * 32), tiles(lambda b, h, p: [2, b, h, p, 32]), "Earlier vLLM CPU", "cpu-tiles/4"
    ),
    "deepseek-v4": Shape(
        {"latent": Part(BYTE, 4 * 584)},
        tiles(lambda b, h, p: [b, p, 584]),
        "DeepSeek V4 MLA",
        "v4/4",
    ),
}
