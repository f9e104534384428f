"""Shapes, clocks, checks and tables."""

import dataclasses
import importlib
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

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


def layers_of(shape: Shape) -> list[Tensor]:
    slots = REQUESTS * TOKENS
    return [random_bits(shape.parts, slots, shape.row_bytes // 2) for _ in range(shape.layers)]


def table_of(tensors: Sequence[Tensor]) -> Tensor:
    return torch.tensor([t.data_ptr() for t in tensors], dtype=torch.uint64, device="cuda")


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


def replayed_copy_seconds(size: int) -> float:
    pairs = random_bits(4, 2, size // 2)
    return replayed_seconds([partial(pair[0].copy_, pair[1]) for pair in pairs])
