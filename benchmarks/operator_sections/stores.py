"""The stores of a step's new tokens."""

import argparse
import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvferry.ops import flashinfer, paged, sglang, vllm
from operator_sections.common import (
    TOKENS,
    Call,
    Operator,
    expect_equal,
    host_seconds,
    microseconds,
    replayed_copy_seconds,
    replayed_seconds,
    row,
    sglang_kernel,
    table,
    upstream,
)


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
