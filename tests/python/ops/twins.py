"""Buffers in pairs: a reference writes one on the CPU, and an operator writes the other."""

import dataclasses
import math
import random

import pytest
import torch

import kvferry as kf

# Where the engine's cache, the other buffer and the indices lie.
PLACES = {
    "cpu": ("cpu", "cpu", "cpu"),
    "cuda": ("cuda", "cuda", "cuda"),
    "pinned": ("cuda", "pinned", "cuda"),
    "host-indices": ("cuda", "cuda", "cpu"),
    "all-pinned": ("pinned", "pinned", "pinned"),
    "pageable": ("cuda", "cpu", "cuda"),
}
CACHE, BUFFER, INDEX = range(3)
DTYPES = [torch.uint8, torch.float8_e4m3fn, torch.bfloat16, torch.float16, torch.float32]


def places(*names):
    return [pytest.param(name, marks=[] if name == "cpu" else [pytest.mark.gpu]) for name in names]


def moved(tensor, memory):
    return tensor.pin_memory() if memory == "pinned" else tensor.to(memory, copy=True)


def as_bytes(tensor):
    return tensor.view(torch.uint8)


@dataclasses.dataclass
class Table:
    """Stands for a tensor of the addresses of these tensors' twins."""

    tensors: list


class Twins:
    """Seeded choices, and the buffers made with them.

    With `plain`, the dtype is bfloat16 and the values are finite, which torch's own checks need.
    With `aligned`, buffers and heads are whole vectors, as an engine's are.
    """

    def __init__(self, place, seed=0, *, tokens=None, plain=False, aligned=False):
        self.memories = PLACES[place]
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.plain, self.aligned = plain, aligned
        self.dtype = torch.bfloat16 if plain else self.pick(*DTYPES)
        self.tokens = self.pick(1, 2, 31, 33, self.draw(1, 70)) if tokens is None else tokens
        self._pairs = {}

    def pick(self, *values):
        return self.random.choice(values)

    def draw(self, least, most):
        return self.random.randint(least, most)

    def head_size(self):
        return self.pick(16, 80, 128) if self.aligned else self.pick(1, 3, 8, 33, 64, 128)

    def buffer(self, role, *shape, dtype=None, values=None, offset=None):
        """Random bits, or `values`, at any offset in a larger allocation that is all compared."""
        dtype = dtype or self.dtype
        count = math.prod(shape)
        if offset is None:
            offset = self.pick(0, 16) if self.aligned else self.pick(0, 0, 0, 1, 2, 4, 8, 16)
        # Often nothing follows, so that a memory checker sees a read past the end.
        size = offset + count + self.pick(0, 16) + (count == 0)
        whole = torch.empty(size, dtype=dtype)
        as_bytes(whole).random_(64 if self.plain else 256, generator=self.generator)
        view = whole[offset : offset + count].view(shape)
        if values is not None:
            view.copy_(values)
        self._pairs[whole.untyped_storage().data_ptr()] = whole, moved(whole, self.memories[role])
        return view

    def indices(self, values, dtype=None):
        values = torch.tensor(values, dtype=torch.int64)
        dtype = dtype or self.pick(torch.int32, torch.int64)
        return self.buffer(INDEX, *values.shape, dtype=dtype, values=values)

    def distinct(self, capacity, count=None):
        return self.random.sample(range(capacity), self.tokens if count is None else count)

    def repeating(self, capacity, count=None):
        return self.random.choices(range(capacity), k=self.tokens if count is None else count)

    def with_holes(self, slots):
        """Negative slots at the end, in between, everywhere or nowhere."""
        share = self.pick(0, 0, 0.3, 0.3, 0.3, 1)
        padded = self.pick(len(slots), len(slots) * 37 // 64)
        return [
            self.pick(-1, -1, -7) if i >= padded or self.random.random() < share else slot
            for i, slot in enumerate(slots)
        ]

    def actual(self, value):
        """The twin of a buffer or of any view of one, through lists and tuples."""
        if isinstance(value, Table):
            addresses = [self.actual(tensor).data_ptr() for tensor in value.tensors]
            return moved(torch.tensor(addresses, dtype=torch.uint64), self.memories[INDEX])
        if isinstance(value, list | tuple):
            return type(value)(self.actual(item) for item in value)
        if not isinstance(value, torch.Tensor):
            return value
        _, twin = self._pairs[value.untyped_storage().data_ptr()]
        return twin.as_strided(value.shape, value.stride(), value.storage_offset())

    def call(self, function, *arguments, **options):
        # The tables must outlive the kernel.
        self._arguments = self.actual(arguments)
        return function(*self._arguments, **options)

    def allocations(self):
        return [twin for _, twin in self._pairs.values()]

    def snapshot(self):
        return [as_bytes(twin).cpu().clone() for twin in self.allocations()]

    def check(self):
        if "cuda" in self.memories:
            kf.check_indices()
        for number, (expected, actual) in enumerate(self._pairs.values()):
            wrong = as_bytes(expected) != as_bytes(actual).cpu()
            assert not wrong.any(), (
                f"buffer {number} differs first at byte {int(wrong.byte().argmax())}"
            )
