"""Says what every byte of a pool must be, without using kvferry.

A pool is allocated twice: once for the engine, and once on the host as the expectation. Tokens hold
a hash of (request, layer, part, global head, token, offset), and all else holds a canary.
"""

import dataclasses
import itertools
import math
import random
import zlib

import numpy as np
import torch

GUARD_BYTES = 64
_canaries = itertools.cycle(range(1, 256))


@dataclasses.dataclass(frozen=True)
class Part:
    dtype: torch.dtype
    dim: int
    total_heads: int = 1


@dataclasses.dataclass(frozen=True)
class Place:
    """A rank's share of a model, and the size of its pool."""

    tp_rank: int = 0
    tp_size: int = 1
    layers: tuple = (0, 1, 2)
    total_layers: int | None = None
    page_size: int = 16
    pages: int = 12
    device: str = "cpu"

    @property
    def slots(self):
        return self.pages * self.page_size

    def heads(self, part):
        first = self.tp_rank * part.total_heads // self.tp_size
        return range(first, max(first + 1, (self.tp_rank + 1) * part.total_heads // self.tp_size))


def ranks(tp_size, **place):
    return [Place(tp_rank=rank, tp_size=tp_size, **place) for rank in range(tp_size)]


class Memory:
    """Hands out tensors between guard bytes, all filled with one canary."""

    def __init__(self, device, canary):
        self.device, self.canary, self.buffers = device, canary, []

    def __call__(self, shape, dtype):
        size = math.prod(shape) * dtype.itemsize + 2 * GUARD_BYTES
        self.buffers.append(torch.full([size], self.canary, dtype=torch.uint8, device=self.device))
        return self.buffers[-1][GUARD_BYTES:-GUARD_BYTES].view(dtype).view(shape)


def pattern(request, layer, part, heads, tokens, width):
    """Bytes as [token, head, offset]."""
    mixed = np.uint32(zlib.crc32(repr((request, layer, part)).encode()))
    for axis in np.ix_(list(tokens), list(heads), range(width)):
        mixed = (mixed ^ axis.astype(np.uint32)) * np.uint32(0x9E3779B1)
        mixed ^= mixed >> np.uint32(15)
    return torch.from_numpy(mixed.astype(np.uint8))


class Pool:
    """One rank's memory in some shape (see shapes.py), and the cache over it."""

    def __init__(self, shape, place=None, **cache_options):
        self.shape, self.place = shape, place or Place()
        canary = next(_canaries)
        self._actual, self._expected = Memory(self.place.device, canary), Memory("cpu", canary)
        self.tensors, self._actual_planes = shape.allocate(self._actual, self.place)
        _, self._expected_planes = shape.allocate(self._expected, self.place)
        self.cache = shape.describe(self.tensors, self.place, **cache_options)

    def shuffled_slots(self, tokens, seed):
        """Slots for a request, on pages in random order."""
        plane = next(p for planes in self._actual_planes.values() for p in planes if p is not None)
        pages, page_size = plane.shape[:2]
        order = random.Random(seed).sample(range(pages), pages)
        return [
            order[token // page_size] * page_size + token % page_size for token in range(tokens)
        ]

    def write(self, request, slots, layers=None):
        """Puts a request's tokens in their slots, as prefill would."""
        self._put(self._actual_planes, request, slots, layers)
        self.expect(request, slots, layers)

    def expect(self, request, slots, layers=None):
        """Notes that the tokens should arrive. Negative slots are left out."""
        self._put(self._expected_planes, request, slots, layers)

    def prepare_upload(self):
        """Returns a call that makes the pool as expected, on the current stream, without a wait."""
        copies = [buffer.to(self.place.device, copy=True) for buffer in self._expected.buffers]
        torch.cuda.synchronize()

        def upload():
            for buffer, copy in zip(self._actual.buffers, copies, strict=True):
                buffer.copy_(copy)

        return upload

    def check(self, label=""):
        """Compares every byte, guards included."""
        pairs = zip(self._actual.buffers, self._expected.buffers, strict=True)
        for number, (actual, expected) in enumerate(pairs):
            wrong = np.flatnonzero(actual.cpu().numpy() != expected.numpy())
            assert not wrong.size, (
                f"{label} {self.place}: {wrong.size} bytes of tensor {number} are wrong, "
                f"from offset {wrong[0] - GUARD_BYTES}"
            )

    def payload_bytes(self, tokens):
        planes = [p for planes in self._actual_planes.values() for p in planes if p is not None]
        return tokens * sum(plane[0, 0].numel() * plane.dtype.itemsize for plane in planes)

    def _put(self, planes, request, slots, layers):
        tokens = [token for token, slot in enumerate(slots) if slot >= 0]
        where = torch.tensor([int(slots[token]) for token in tokens], dtype=torch.int64)
        for name, part in self.shape.parts.items():
            for layer, plane in zip(self.place.layers, planes[name], strict=True):
                if plane is None or (layers is not None and layer not in layers):
                    continue
                raw = plane.view(torch.uint8)
                page_size, width = raw.shape[1], raw.shape[3]
                data = pattern(request, layer, name, self.place.heads(part), tokens, width)
                assert data.shape[1:] == raw.shape[2:]
                raw[where // page_size, where % page_size] = data.to(raw.device)
