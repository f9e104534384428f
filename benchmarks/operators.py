"""Times the cache operators beside their ceilings and peers, and checks what each one wrote.

cmake --build build/default --target all cub_copy
PYTHONPATH=build/default/python python benchmarks/operators.py [SECTION...]

The operators of FlashInfer, SGLang and vLLM are timed too, where those can be imported.
"""

import argparse
import ctypes
import dataclasses
import importlib
import math
import mmap
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import kvferry as kf
from kvferry.ops import flashinfer, paged, sglang, sglang_hicache, vllm

Call = Callable[[], object]
Operator = Callable[..., object]

TOKENS = 8192
REQUESTS = 10


@dataclasses.dataclass(frozen=True)
class Shape:
    name: str
    layers: int
    parts: int
    heads: int
    head_size: int
    page_size: int

    @property
    def row_bytes(self) -> int:
        return 2 * self.heads * self.head_size

    @property
    def token_bytes(self) -> int:
        return self.layers * self.parts * self.row_bytes


SHAPES = [
    Shape("llama3-8b", 32, 2, 8, 128, 16),
    Shape("llama3-70b-tp8", 80, 2, 1, 128, 16),
    Shape("deepseek-v3", 61, 1, 1, 576, 64),
]


def random_bits(*shape: int) -> Tensor:
    """16-bit elements, as integers so that a NaN equals itself."""
    return torch.empty(shape, dtype=torch.int16, device="cuda").random_(-(2**15), 2**15)


def shuffled_slots(requests: int, tokens: int, page_size: int, device: str = "cuda") -> Tensor:
    pages = torch.randperm(requests * tokens // page_size)
    return (pages[:, None] * page_size + torch.arange(page_size)).view(requests, -1).to(device)


def expect_equal(actual: Tensor, expected: Tensor) -> None:
    if not torch.equal(actual.to(expected.device), expected):
        raise SystemExit("a copy wrote the wrong bytes")


def queued_seconds(calls: Sequence[Call]) -> float:
    """The median time on the GPU. All calls are queued behind a wait, which hides the host."""
    calls[0]()
    torch.cuda.synchronize()
    started = time.perf_counter()
    calls[0]()
    host_s = time.perf_counter() - started
    torch.cuda._sleep(int(3e9 * (host_s + 5e-5) * len(calls)))
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(calls) + 1)]
    events[0].record()
    for call, event in zip(calls, events[1:], strict=True):
        call()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) / 1e3


def replayed_seconds(calls: Sequence[Call], count: int = 40) -> float:
    """The mean time of a call in a graph of `count`, as the median of nine replays."""
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        graph.capture_begin()
        for number in range(count):
            calls[number % len(calls)]()
        graph.capture_end()
    return queued_seconds([graph.replay] * 9) / count


def host_seconds(call: Call) -> float:
    """How long a call holds the calling thread."""
    samples = []
    for _ in range(9):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(20):
            call()
        samples.append((time.perf_counter() - started) / 20)
    return statistics.median(samples)


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def table(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(*columns)
    print("|" + "---|" * len(columns))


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


def layers_of(shape: Shape) -> list[Tensor]:
    slots = REQUESTS * TOKENS
    return [random_bits(shape.parts, slots, shape.row_bytes // 2) for _ in range(shape.layers)]


def table_of(tensors: Sequence[Tensor]) -> Tensor:
    return torch.tensor([t.data_ptr() for t in tensors], dtype=torch.uint64, device="cuda")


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


def upstream(module: str, name: str) -> Any:
    """None where the project is not installed."""
    try:
        return getattr(importlib.import_module(module), name)
    except ImportError:
        return None


def sglang_kernel(name: str) -> Any:
    return upstream("sglang.kernels.ops.kvcache.cache_move", name)


def microseconds(seconds: float) -> str:
    return f"{1e6 * seconds:.{2 if seconds < 1e-5 else 1 if seconds < 1e-4 else 0}f}"


class Buffers:
    """A pool as the in-place move takes it."""

    def __init__(self, shape: Shape) -> None:
        self.buffers = [plane for layer in layers_of(shape) for plane in layer]
        row_bytes = torch.full((len(self.buffers),), shape.row_bytes, device="cuda")
        self.tables = table_of(self.buffers), row_bytes
        tiles = math.ceil(shape.row_bytes / 128)
        self.config = {"bytes_per_tile": 128, "byte_tiles": tiles, "num_warps": 4}

    def seconds(self, move: Operator, last: object, count: int, shared: int, step: int) -> float:
        """To move `count` slots, `step` a call. `shared` of the targets are sources too."""
        lists = torch.randperm(REQUESTS * TOKENS, device="cuda").view(REQUESTS // 2, -1)

        def call(slots: Tensor) -> None:
            for first in range(0, count, step):
                move(*self.tables, slots[first:], slots[first + count - shared :], step, step, last)

        targets, sources = lists[0, :count], lists[0, count - shared :][:count]
        expected = torch.stack([buffer[sources] for buffer in self.buffers])
        call(lists[0])
        expect_equal(torch.stack([buffer[targets] for buffer in self.buffers]), expected)
        return replayed_seconds(
            [partial(call, slots) for slots in lists], 40 if count <= 256 else 5
        )


def moves(_: argparse.Namespace) -> None:
    table(
        "The in-place move in all layers, by graph replay over five sets of slots, in µs.",
        *("Shape", "Slots", "Read and written", "_func", "_tiled", "_func, 256 a call"),
        *("SGLang, 256 a call", "cudaMemcpyAsync"),
    )
    ours, theirs = (
        sglang.copy_all_layer_kv_cache_func,
        sglang_kernel("copy_all_layer_kv_cache_func"),
    )
    for shape in SHAPES:
        pool = Buffers(shape)
        for count, shared in ((16, 8), (256, 128), (TOKENS, 0), (TOKENS, TOKENS // 2)):
            timed = partial(pool.seconds, count=count, shared=shared)
            step = min(count, 256)
            # Several calls would read what the earlier ones have written.
            divisible = shared == 0 or step == count
            cells = [
                timed(ours, pool.config, step=count),
                timed(sglang.copy_all_layer_kv_cache_tiled, 128, step=count),
                timed(ours, pool.config, step=step) if divisible else None,
                timed(theirs, pool.config, step=step) if divisible and theirs else None,
                replayed_copy_seconds(count * shape.token_bytes),
            ]
            row(shape.name, count, shared, *(microseconds(s) if s else "" for s in cells))


def replayed_copy_seconds(size: int) -> float:
    pairs = random_bits(4, 2, size // 2)
    return replayed_seconds([partial(pair[0].copy_, pair[1]) for pair in pairs])


def to_fp8(values: Tensor, scale: Tensor) -> Tensor:
    quotients = (values.float() / scale).clamp(-448, 448)
    return quotients.to(torch.float8_e4m3fn).view(torch.uint8)


class Step:
    """One layer's new tokens, on shuffled pages of 16: up to 64 requests of one, or eight longer.

    Each way to store them makes its own cache, checks a first call, and returns that call.
    """

    def __init__(self, tokens: int, heads: int) -> None:
        self.heads, self.requests = heads, tokens if tokens <= 64 else 8
        length = tokens // self.requests
        pages = math.ceil(length / 16)
        self.pages = 2 * self.requests * pages
        owned = torch.randperm(self.pages, dtype=torch.int32, device="cuda")[: self.pages // 2]
        numbers = torch.arange(tokens + 1, dtype=torch.int32, device="cuda")
        self.batch, self.positions = numbers[:-1] // length, numbers[:-1] % length
        self.page_table = owned, numbers[: self.requests + 1] * pages, numbers[: self.requests]
        self.page = owned[self.batch * pages + self.positions // 16].long()
        self.entry = self.positions.long() % 16
        self.slots = self.page * 16 + self.entry
        self.new = torch.randn(2, tokens, heads, 128, dtype=torch.bfloat16, device="cuda")

    def caches(self, layout: str = "NHD", dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """[part, page, token, head, dim], whatever the order in memory."""
        inner = (16, self.heads) if layout == "NHD" else (self.heads, 16)
        both = torch.zeros(2, self.pages, *inner, 128, dtype=dtype, device="cuda")
        return both if layout == "NHD" else both.transpose(2, 3)

    def checked(self, call: Call, caches: Tensor, expected: Tensor) -> Call:
        call()
        expect_equal(caches[:, self.page, self.entry], expected)
        return call

    def append(self, append: Operator, layout: str = "NHD") -> Call:
        caches = self.caches(layout)
        given = tuple(caches if layout == "NHD" else caches.transpose(2, 3))
        arguments = *self.new, self.batch, self.positions, given, *self.page_table, layout
        return self.checked(partial(append, *arguments), caches, self.new)

    def prefix(self, store: Operator) -> Call:
        caches, slots = self.caches(), self.slots.view(self.requests, -1)
        lengths = torch.full_like(self.page_table[2], slots.shape[1])
        row_bytes = 256 * self.heads
        arguments = *self.new, *caches, slots, lengths, *[row_bytes] * 4, slots.shape[1], row_bytes
        return self.checked(partial(store, *arguments), caches, self.new)

    def flash(self, store: Operator, layout: str = "NHD", scales: int = 0) -> Call:
        """As it is, or in FP8 with so many scales."""
        caches = self.caches(layout, torch.uint8 if scales else torch.bfloat16)
        # Triton divides approximately, so the one scale that it takes is a power of two.
        scale = torch.linspace(0.5, 0.03, scales or 1, device="cuda")
        call = partial(
            store, *self.new, *caches, self.slots, "fp8" if scales else "auto", scale, scale
        )
        return self.checked(call, caches, to_fp8(self.new, scale[:, None]) if scales else self.new)

    def head_major(self) -> Call:
        caches = self.caches("HND")
        call = partial(paged.reshape_and_cache, *self.new, *caches.transpose(2, 3), self.slots)
        return self.checked(call, caches, self.new)

    def mla(self, store: Operator, kv_cache_dtype: str = "auto") -> Call:
        latent, rotary = (self.new.new_empty(len(self.slots), n).normal_() for n in (512, 64))
        scale = torch.tensor([0.03], device="cuda")
        rows = torch.cat([latent, rotary], 1)
        if kv_cache_dtype == "fp8":
            rows = to_fp8(rows, scale)
        elif kv_cache_dtype == "fp8_ds_mla":
            tiles = latent.float().view(-1, 4, 128)
            scales = (tiles.abs().amax(2, keepdim=True).double() / 448).log2().ceil().exp2().float()
            fields = to_fp8(tiles, scales), scales, rotary
            rows = torch.cat([field.flatten(1).view(torch.uint8) for field in fields], 1)
        cache = rows.new_zeros(self.pages, 16, rows.shape[1])
        call = partial(store, latent, rotary, cache, self.slots, kv_cache_dtype, scale)
        return self.checked(call, cache[None], rows[None])


def fp8_by_head(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, *rest: Any) -> None:
    paged.reshape_and_cache_fp8(key, value, keys.transpose(1, 2), values.transpose(1, 2), *rest)


@dataclasses.dataclass(frozen=True)
class Comparison:
    name: str
    heads: Sequence[int]
    ours: Callable[[Step], Call]
    peer: str
    theirs: Callable[[Step], Call] | None


def comparisons() -> list[Comparison]:
    def way(method: Callable[..., Call], operator: Operator | None, *options: Any) -> Any:
        return operator and (lambda step: method(step, operator, *options))

    def their_prefix(*arguments: Any) -> None:
        """With the tiles that SGLang chooses for these rows."""
        grid = *arguments[4].shape, arguments[-1] // 128
        triton_prefix[grid](*arguments, 128, num_warps=4, num_stages=2)

    triton_prefix = sglang_kernel("set_kv_buffer_prefix_valid_tiled")
    triton_flash = upstream(
        "vllm.v1.attention.ops.triton_reshape_and_cache_flash", "triton_reshape_and_cache_flash"
    )
    our_prefix = sglang.set_kv_buffer_prefix_valid_tiled
    our_append = flashinfer.append_paged_kv_cache
    their_append = upstream("flashinfer.page", "append_paged_kv_cache")
    our_flash, our_mla = vllm.reshape_and_cache_flash, vllm.concat_and_cache_mla
    their_flash = upstream("vllm._custom_ops", "reshape_and_cache_flash")
    their_mla = upstream("vllm._custom_ops", "concat_and_cache_mla")
    # fmt: off
    return [
        Comparison("append_paged_kv_cache", (8, 1), way(Step.append, our_append),
                   "FlashInfer", way(Step.append, their_append)),
        Comparison("Prefix store", (8, 1), way(Step.prefix, our_prefix),
                   "SGLang", way(Step.prefix, triton_prefix and their_prefix)),
        Comparison("reshape_and_cache_fp8", (8, 1), way(Step.flash, fp8_by_head, "HND", 1),
                   "vLLM's Triton", way(Step.flash, triton_flash, "HND", 1)),
        Comparison("reshape_and_cache_flash", (8, 1), way(Step.flash, our_flash),
                   "vLLM", way(Step.flash, their_flash)),
        Comparison("The same, FP8 by head", (8,), way(Step.flash, our_flash, "NHD", 8),
                   "vLLM", way(Step.flash, their_flash, "NHD", 8)),
        *(Comparison(f"concat_and_cache_mla, {dtype}", (1,), way(Step.mla, our_mla, dtype),
                     "vLLM", way(Step.mla, their_mla, dtype))
          for dtype in ("auto", "fp8", "fp8_ds_mla")),
        Comparison("reshape_and_cache", (8, 1), Step.head_major,
                   "Our append", way(Step.append, our_append, "HND")),
    ]
    # fmt: on


def store_seconds(way: Callable[[Step], Call], steps: Sequence[Step], apart: bool) -> float:
    """With `apart`, a call and a kernel of torch's before it, which adds to one number."""
    calls = [way(step) for step in steps]
    number = torch.zeros(1, device="cuda")

    def behind_another(call: Call) -> None:
        number.add_(1)
        call()

    return replayed_seconds([partial(behind_another, call) for call in calls] if apart else calls)


def stores(_: argparse.Namespace) -> None:
    sizes = [(1, False), (64, False), (64, True), (TOKENS, False), (131_072, False)]
    table(
        "Storing new tokens, by graph replay over four sets of buffers, in µs: ours / the peer's.",
        *("Operator", "Heads", "Peer"),
        *(f"{tokens:,}{', with another kernel' * apart}" for tokens, apart in sizes),
    )
    steps = {(t, h): [Step(t, h) for _ in range(4)] for t, _ in sizes for h in (8, 1)}
    for each in comparisons():
        ways = [each.ours, each.theirs] if each.theirs else [each.ours]
        for heads in each.heads:
            cells = (
                " / ".join(
                    microseconds(store_seconds(w, steps[tokens, heads], apart)) for w in ways
                )
                for tokens, apart in sizes
            )
            row(each.name, heads, each.peer if each.theirs else "not installed", *cells)
    for heads in (8, 1):
        seconds = [
            "" if a else microseconds(replayed_copy_seconds(t * heads * 512)) for t, a in sizes
        ]
        row("cudaMemcpyAsync", heads, "", *seconds)
    eager_s = host_seconds(steps[64, 8][0].append(flashinfer.append_paged_kv_cache))
    print(f"\nAn eager append holds its thread for {microseconds(eager_s)} µs.")


def host_memory(size: int, advice: int) -> Tensor:
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(advice)
    words = torch.frombuffer(memory, dtype=torch.int64)
    # Distinct multiples of a large odd number: as good as random here, and quick to make.
    torch.arange(len(words), out=words).mul_(0x5851F42D4C957F2D).add_(time.time_ns())
    return words


def thread_seconds(call: Call) -> float:
    started = time.thread_time()
    call()
    return time.thread_time() - started


def host(_: argparse.Namespace) -> None:
    table(
        "320 MiB of a 3 GiB pool on one thread, the best of nine, as fractions of one memcpy.",
        *("Memory pages", "Piece", "memcpy, GB/s", "Gather", "Scatter"),
    )
    size = 320 << 20
    for name, advice in (("small", mmap.MADV_NOHUGEPAGE), ("huge", mmap.MADV_HUGEPAGE)):
        pool, staging = host_memory(3 << 30, advice), host_memory(size, advice)
        for piece in (256, 4096, 32_768):
            rows, dense = pool.view(-1, piece // 8), staging.view(-1, piece // 8)
            cache = kf.KvCache(rows, axes="slot dim")
            requests = torch.randperm(len(rows))[: 9 * len(dense)].view(9, -1)
            samples = []
            for number, slots in enumerate(requests):
                source = pool.data_ptr() + number * size
                plain_s = thread_seconds(partial(ctypes.memmove, staging.data_ptr(), source, size))
                scatter_s = thread_seconds(partial(kf.scatter, staging, cache, slots))
                expect_equal(rows[slots[::61]], dense[::61])
                slots = requests[number - 4]
                gather_s = thread_seconds(partial(kf.gather, cache, slots, staging))
                expect_equal(dense[::61], rows[slots[::61]])
                samples.append((plain_s, gather_s, scatter_s))
            plain_s, *ours = map(min, zip(*samples, strict=True))
            row(name, piece, f"{size / plain_s / 1e9:.1f}", *(f"{plain_s / s:.2f}" for s in ours))


def main() -> None:
    sections = {section.__name__: section for section in (copies, transfers, moves, stores, host)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(sections))
    default = Path(__file__).resolve().parents[1] / "build/default/benchmarks/libcub_copy.so"
    parser.add_argument("--cub", type=Path, default=default, help="the target cub_copy")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections):
        parser.error(f"there is no section {unknown.pop()!r}")

    torch.manual_seed(0)
    torch.set_num_threads(1)
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    print(f"{gpu or 'No GPU'}, {platform.machine()}, torch {torch.__version__}")
    for name in options.sections or sections:
        if gpu or name == "host":
            sections[name](options)
        else:
            print(f"Skipped {name}: it needs a GPU.")
    if gpu:
        kf.check_indices()


if __name__ == "__main__":
    main()
