"""Finds the torch objects behind a pool, and the words in them that change if it moves."""

import contextlib
import ctypes
import functools
import gc
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

_WORD_BYTES = ctypes.sizeof(ctypes.c_size_t)
_WORDS_OF_A_TENSOR = 32


class TorchOwner(NamedTuple):
    """The storage outlives an assignment to `tensor.data`. A bare storage has no tensor."""

    tensor: Any
    storage: Any

    @classmethod
    def of(cls, owner: object) -> "TorchOwner | None":
        if torch := sys.modules.get("torch"):
            if isinstance(owner, torch.Tensor):
                return cls(owner, owner.untyped_storage())
            if isinstance(owner, torch.UntypedStorage):
                return cls(None, owner)
        return None

    def holds(self, address: int) -> bool:
        return bool(0 <= address - self.storage.data_ptr() < self.storage.nbytes())

    def with_base(self) -> list["TorchOwner"]:
        """A caller who passes a slice goes on using the tensor that it was cut from."""
        base = TorchOwner.of(getattr(self.tensor, "_base", None))
        return [self, base] if base and base.storage._cdata == self.storage._cdata else [self]

    def anchors(self) -> dict[int, tuple[int, ...]]:
        """Places in torch's objects, each with what it holds until the memory moves."""
        tensor, storage = self
        anchors: dict[int, tuple[int, ...]] = {
            storage._cdata: (storage.data_ptr(), storage.nbytes())
        }
        if tensor is not None:
            anchors[tensor._cdata] = (storage._cdata,)
            anchors[tensor._cdata + _place_of_offset()] = (tensor.storage_offset(),)
        return anchors


def find_owners(addresses: Iterable[int]) -> dict[int, list[TorchOwner]]:
    """The live storages and tensors that hold each address, with its base in place of a view.

    Neither a capsule nor a raw address says where it came from, so this asks the garbage collector.
    """
    found: dict[int, list[TorchOwner]] = {address: [] for address in addresses}
    if found and (torch := sys.modules.get("torch")):
        seen = set()
        for candidate in _instances(torch.Tensor, torch.UntypedStorage):
            # Sparse, lazy and traced tensors each have their own way of refusing.
            with contextlib.suppress(Exception):
                owner = TorchOwner.of(candidate)
                if not owner or owner.storage.device.type not in ("cpu", "cuda"):
                    continue
                start, size = owner.storage.data_ptr(), owner.storage.nbytes()
                for address, owners in found.items():
                    if start <= address < start + size:
                        root = owner.with_base()[-1]
                        if (key := (address, id(root.tensor), root.storage._cdata)) not in seen:
                            seen.add(key)
                            owners.append(root)
    return found


def _instances(*roots: type) -> list[object]:
    kinds = {id(kind) for root in roots for kind in _subclasses(root)}
    # No Python code runs while the objects are listed. That wakes no proxy, and lets in no thread
    # that would find a second reference to a tuple that it is still building.
    objects: list[object] = []
    steps: Iterable[object] = itertools.chain(
        map(objects.extend, itertools.starmap(gc.get_objects, [()])),
        itertools.compress(objects, map(kinds.__contains__, map(id, map(type, objects)))),
        map(list.clear, [objects]),
    )
    return list(steps)[1:-1]


def _subclasses(kind: type) -> Iterator[type]:
    yield kind
    children: list[type] = type.__subclasses__(kind)
    for child in children:
        yield from _subclasses(child)


@functools.cache
def _place_of_offset() -> int:
    """In bytes from the start of torch's tensor object. A search could not find an offset of 0."""
    offset = 0x5EED_0FF5
    probe = sys.modules["torch"].empty(0, device="cpu").as_strided((0,), (1,), offset)
    for place in range(0, _WORDS_OF_A_TENSOR * _WORD_BYTES, _WORD_BYTES):
        if ctypes.c_size_t.from_address(probe._cdata + place).value == offset:
            return place
    raise RuntimeError("this version of torch hides where a tensor keeps its storage offset")
