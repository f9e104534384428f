"""Gather and scatter of whole requests, on the GPU."""

import argparse
import ctypes
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

import kvferry as kf
from kvferry.ops import sglang_hicache
from operator_sections.common import (
    REQUESTS,
    SHAPES,
    TOKENS,
    Shape,
    expect_equal,
    layers_of,
    queued_seconds,
    random_bits,
    row,
    shuffled_slots,
    table,
    table_of,
)


class Pool:
    """Ten requests' pages, in one tensor for each layer."""

    def __init__(self, shape: Shape, layers: list[Tensor], page_size: int, layout: str) -> None:
        self.shape, self.page_size = shape, page_size
        inner = (page_size, shape.heads) if layout == "NHD" else (shape.heads, page_size)
        views = [layer.view(shape.parts, -1, *inner, shape.head_size) for layer in layers]
        # [part, page, token, head, dim], whatever the order in memory.
        self.layers = [view if layout == "NHD" else view.transpose(2, 3) for view in views]
        parts = {str(part): [layer[part] for layer in self.layers] for part in range(shape.parts)}
        self.cache = kf.KvCache(parts, axes="page token head dim")
        self.slots = shuffled_slots(REQUESTS, TOKENS, page_size)

    def verify(self, staging: Tensor, slots: Tensor) -> None:
        pages, tokens = slots // self.page_size, slots % self.page_size
        for layer, rows in zip(self.layers, staging.cuda(), strict=True):
            expect_equal(rows, layer[:, pages, tokens])

    def rates(self, staging: Tensor, requests: int, max_sms: int = 0) -> tuple[float, float]:
        """Gather and scatter, in GB/s."""
        slots = self.slots[:requests]
        gather_s = queued_seconds(
            [partial(kf.gather, self.cache, s, staging, max_sms=max_sms) for s in slots]
        )
        self.verify(staging, slots[-1])
        staging.copy_(random_bits(*staging.shape))
        scatter_s = queued_seconds(
            [partial(kf.scatter, staging, self.cache, s, max_sms=max_sms) for s in slots]
        )
        self.verify(staging, slots[0])
        return staging.nbytes / gather_s / 1e9, staging.nbytes / scatter_s / 1e9

    def index_select_rate(self, staging: Tensor) -> float:
        """A call for each layer, which selects whole pages."""

        def gather(pages: Tensor) -> None:
            for layer, rows in zip(self.layers, staging, strict=True):
                torch.index_select(layer, 1, pages, out=rows.unflatten(1, (-1, self.page_size)))

        pages = self.slots[:3, :: self.page_size] // self.page_size
        seconds = queued_seconds([partial(gather, some) for some in pages])
        self.verify(staging, self.slots[2])
        return staging.nbytes / seconds / 1e9

    def cub_rate(self, staging: Tensor, library: ctypes.CDLL) -> float:
        """An entry for each contiguous piece. Making the entries is not timed."""
        plane, slots = self.layers[0][0], self.slots[0]
        if plane.is_contiguous():
            pages = slots[:: self.page_size] // self.page_size
            offsets, piece_bytes = pages * plane.stride(0), plane[0].nbytes
        else:
            rows = slots // self.page_size * plane.stride(0)
            rows += slots % self.page_size * plane.stride(1)
            heads = torch.arange(self.shape.heads, device="cuda") * plane.stride(2)
            offsets, piece_bytes = (rows[:, None] + heads).flatten(), 2 * self.shape.head_size
        starts = [part.data_ptr() for layer in self.layers for part in layer]
        sources = (torch.tensor(starts, device="cuda")[:, None] + 2 * offsets).flatten()
        count = len(sources)
        destinations = staging.data_ptr() + torch.arange(count, device="cuda") * piece_bytes
        sizes = torch.full((count,), piece_bytes, dtype=torch.int32, device="cuda")
        tables = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (sources, destinations, sizes)]
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        scratch_bytes = ctypes.c_size_t()

        def copy(scratch: int | None) -> None:
            arguments = ctypes.c_void_p(scratch), ctypes.byref(scratch_bytes), *tables, count
            if status := library.cub_batched_copy(*arguments, stream):
                raise SystemExit(f"CUB failed with CUDA error {status}")

        copy(None)
        scratch = torch.empty(scratch_bytes.value, dtype=torch.uint8, device="cuda")
        seconds = queued_seconds([partial(copy, scratch.data_ptr())] * 5)
        self.verify(staging, slots)
        return staging.nbytes / seconds / 1e9


def plain_rate(destination: Tensor, source: Tensor, repeats: int) -> float:
    """One cudaMemcpyAsync, in GB/s."""
    call = partial(destination.copy_, source, non_blocking=True)
    return source.nbytes / queued_seconds([call] * repeats) / 1e9


def copies(options: argparse.Namespace) -> None:
    library = ctypes.CDLL(str(options.cub)) if options.cub.exists() else None
    table(
        "Gather / scatter. Fractions are of a cudaMemcpyAsync on that link; the rest is GB/s.",
        *("Shape", "Page", "Layout", "cudaMemcpyAsync", "Whole GPU", "2 blocks"),
        *("Pinned, 2 blocks", "Pinned, default", "index_select", "CUB"),
    )
    pinned_memory = torch.empty(TOKENS * SHAPES[0].token_bytes // 2, dtype=torch.int16).pin_memory()
    for shape in SHAPES:
        layers = layers_of(shape)
        staging = random_bits(shape.layers, shape.parts, TOKENS, shape.heads, shape.head_size)
        pinned = pinned_memory[: staging.numel()].view(staging.shape)
        link = plain_rate(pinned, staging, 3), plain_rate(staging, pinned, 3)
        for page_size in (shape.page_size, 1):
            for layout in ("NHD", "HND"):
                pool = Pool(shape, layers, page_size, layout)
                ceiling = plain_rate(staging, random_bits(*staging.shape), REQUESTS)
                row(
                    *(shape.name, page_size, layout, f"{ceiling:.0f}"),
                    ratios(pool.rates(staging, REQUESTS), (ceiling, ceiling)),
                    " / ".join(f"{rate:.0f}" for rate in pool.rates(staging, 3, max_sms=2)),
                    ratios(pool.rates(pinned, 1, max_sms=2), link),
                    ratios(pool.rates(pinned, 1), link),
                    f"{pool.index_select_rate(staging) / ceiling:.2f}",
                    f"{pool.cub_rate(staging, library) / ceiling:.2f}" if library else "not built",
                )
    print(f"\nThe copy engine gives {link[0]:.1f} GB/s to pinned memory and {link[1]:.1f} from it.")


def ratios(rates: Sequence[float], ceilings: Sequence[float]) -> str:
    return " / ".join(f"{a / b:.3f}" for a, b in zip(rates, ceilings, strict=True))


def transfers(_: argparse.Namespace) -> None:
    table(
        "SGLang's transfer_kv_all_layer_mla over all planes, pages to a dense buffer, in GB/s.",
        *("Shape", "Default quota", "Whole GPU", "Direct, to pinned memory"),
    )
    for shape in SHAPES:
        planes = [plane for layer in layers_of(shape) for plane in layer]
        staging = random_bits(len(planes), TOKENS, shape.row_bytes // 2)
        pinned = torch.empty(staging.shape, dtype=staging.dtype, pin_memory=True)
        requests = shuffled_slots(REQUESTS, TOKENS, shape.page_size)
        in_order = torch.arange(TOKENS, device="cuda")
        by_kernel = partial(
            sglang_hicache.transfer_kv_all_layer_mla, table_of(planes), table_of(list(staging))
        )
        sizes = shape.row_bytes, len(planes)
        seconds = []
        for quota, some in ((2, requests[:3]), (1000, requests)):
            seconds += [
                queued_seconds([partial(by_kernel, s, in_order, *sizes, quota) for s in some])
            ]
            expect_equal(staging, torch.stack([plane[some[-1]] for plane in planes]))
        lists = planes, list(pinned), requests[-1].cpu(), in_order.cpu()
        seconds += [queued_seconds([partial(sglang_hicache.transfer_kv_direct, *lists, 1)] * 3)]
        expect_equal(pinned, staging)
        row(shape.name, *(f"{staging.nbytes / each / 1e9:.0f}" for each in seconds))
