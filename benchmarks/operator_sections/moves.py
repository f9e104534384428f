"""The in-place move."""

import argparse
import math
from functools import partial

import torch
from torch import Tensor

from kvferry.ops import sglang
from operator_sections.common import (
    REQUESTS,
    SHAPES,
    TOKENS,
    Operator,
    Shape,
    expect_equal,
    layers_of,
    microseconds,
    replayed_copy_seconds,
    replayed_seconds,
    row,
    sglang_kernel,
    table,
    table_of,
)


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
