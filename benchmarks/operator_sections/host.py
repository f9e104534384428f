"""Gather and scatter on one core."""

import argparse
import ctypes
import mmap
import time
from functools import partial

import torch
from torch import Tensor

import kvferry as kf
from operator_sections.common import (
    Call,
    expect_equal,
    row,
    table,
)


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
