"""Where a tensor's elements are, whichever framework made it."""

import dataclasses
import math
import re
import sys
from collections.abc import Sequence
from typing import Any

from kvferry import _native
from kvferry._arguments import integer
from kvferry._storage import TorchOwner, find_owners

HOST = -1

# torch's name for each dtype, and DLPack's type code, bits and lanes.
_DTYPES = {
    **{f"int{bits}": (0, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits, 1) for bits in (16, 32, 64)},
    **{f"complex{bits}": (5, bits, 1) for bits in (32, 64, 128)},
    "bfloat16": (4, 16, 1),
    "bool": (6, 8, 1),
    "float8_e3m4": (7, 8, 1),
    "float8_e4m3": (8, 8, 1),
    "float8_e4m3b11fnuz": (9, 8, 1),
    "float8_e4m3fn": (10, 8, 1),
    "float8_e4m3fnuz": (11, 8, 1),
    "float8_e5m2": (12, 8, 1),
    "float8_e5m2fnuz": (13, 8, 1),
    "float8_e8m0fnu": (14, 8, 1),
    "float4_e2m1fn_x2": (17, 4, 2),
}
_DTYPE_NAMES = {dlpack: name for name, dlpack in _DTYPES.items()}

_DLPACK_CPU, _DLPACK_CUDA, _DLPACK_CUDA_HOST, _DLPACK_CUDA_MANAGED = 1, 2, 3, 13


@dataclasses.dataclass(frozen=True)
class View:
    """A tensor as an address and strides. `owner` keeps the memory alive."""

    address: int
    shape: tuple[int, ...]
    byte_strides: tuple[int, ...]
    dtype: str
    cuda_index: int
    read_only: bool = False
    owner: object = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def item_bytes(self) -> int:
        return _item_bytes(self.dtype)

    @property
    def broadcast(self) -> bool:
        """Whether an axis repeats the same memory."""
        return any(n > 1 and s == 0 for n, s in zip(self.shape, self.byte_strides, strict=True))

    @property
    def device(self) -> str:
        return "cpu" if self.cuda_index == HOST else f"cuda:{self.cuda_index}"


def view(
    address: int,
    shape: Sequence[int],
    strides: Sequence[int] | None,
    dtype: object,
    device: object,
    owner: object = None,
) -> View:
    """A tensor over a raw address, for `KvCache`.

    Args:
        strides: In elements, as in torch and DLPack. None means row-major.
        dtype: A torch or NumPy dtype, or torch's name for one, such as "bfloat16".
        device: "cpu", "cuda:N" or a torch device. "cuda" is torch's current GPU, or else GPU 0.
        owner: Kept alive for as long as a cache may touch the memory. If it is a torch tensor
            or storage, it must hold the address.
    """
    sizes = tuple(integer("shape", size, bits=63) for size in shape)
    if strides is None:
        strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    if len(strides) != len(sizes):
        raise ValueError(f"shape has {len(sizes)} entries and strides has {len(strides)}")
    name = _dtype_name(dtype)
    item_bytes = _item_bytes(name)
    return View(
        address=integer("address", address, minimum=1 if all(sizes) else 0, bits=63),
        shape=sizes,
        byte_strides=tuple(
            item_bytes * integer("strides", stride, minimum=-(2**56), bits=56) for stride in strides
        ),
        dtype=name,
        cuda_index=_cuda_index(device),
        owner=TorchOwner.of(owner) or owner,
    )


def as_view(tensor: Any) -> View:
    """Describes any tensor without copying it. Imports no framework."""
    if isinstance(tensor, View):
        return tensor
    if (torch := sys.modules.get("torch")) and isinstance(tensor, torch.Tensor):
        return _from_torch(tensor)
    if _is_array(tensor):
        return _from_numpy(tensor)
    return _from_dlpack(tensor)


def torch_owners(views: Sequence[View]) -> list[list[TorchOwner]]:
    """For each view, the torch objects through which its memory could be moved."""
    sources = [_source(view.owner) for view in views]
    found = find_owners(
        view.address
        for view, source in zip(views, sources, strict=True)
        if not isinstance(view.owner, TorchOwner) and not _is_array(source)
    )
    owners = []
    for view, source in zip(views, sources, strict=True):
        if isinstance(source, TorchOwner) and not source.holds(view.address):
            raise ValueError(
                f"the address {view.address:#x} is not in the torch tensor that owns it; if its "
                "storage has moved, make the view or array again"
            )
        named = source.with_base() if isinstance(source, TorchOwner) else []
        owners.append(named + found.get(view.address, []))
    return owners


def _is_array(value: object) -> bool:
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray)


def _source(owner: Any) -> object:
    """What an array borrows its memory from, or the array that allocated it."""
    while _is_array(owner) and owner.base is not None:
        owner = owner.base
    return TorchOwner.of(owner) or owner


def _from_torch(tensor: Any) -> View:
    # torch's DLPack export refuses tensors that require grad or are not on the current GPU.
    if str(tensor.layout) != "torch.strided":
        raise ValueError(f"a tensor must be strided, not {tensor.layout}")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("a tensor must hold its values, not be a conjugated or negated view")
    _cuda_index(tensor.device)
    return view(
        tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor
    )


def _from_numpy(array: Any) -> View:
    # NumPy's DLPack export knows no bfloat16 or FP8, nor strides that split an element.
    address, read_only = array.__array_interface__["data"]
    dtype = _dtype_name(array.dtype)
    return View(address, array.shape, array.strides, dtype, HOST, read_only, array)


def _from_dlpack(tensor: object) -> View:
    lent = _native.DlpackTensor(tensor)
    if lent.dtype not in _DTYPE_NAMES:
        raise ValueError(f"unsupported DLPack dtype: (code, bits, lanes) is {lent.dtype}")
    kind, index = lent.device
    if kind in (_DLPACK_CPU, _DLPACK_CUDA_HOST):
        device = "cpu"
    elif kind in (_DLPACK_CUDA, _DLPACK_CUDA_MANAGED):
        device = f"cuda:{index}"
    else:
        raise ValueError(f"a tensor must be on the host or a CUDA GPU, not on DLPack device {kind}")
    described = view(lent.address, lent.shape, lent.strides, _DTYPE_NAMES[lent.dtype], device, lent)
    return dataclasses.replace(described, read_only=lent.read_only)


def _dtype_name(dtype: object) -> str:
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise ValueError(f"unsupported dtype {name!r}; the known ones are {', '.join(_DTYPES)}")
    return name


def _item_bytes(dtype: str) -> int:
    _code, bits, lanes = _DTYPES[dtype]
    return bits * lanes // 8


def _cuda_index(device: object) -> int:
    match = re.fullmatch(r"(cpu|cuda)(?::([0-9]{1,4}))?", str(device))
    if match is None:
        raise ValueError(f'device must be "cpu" or "cuda:N", not {str(device)!r}')
    if match[1] == "cpu":
        return HOST
    if match[2] is not None:
        return int(match[2])
    torch = sys.modules.get("torch")
    return int(torch.cuda.current_device()) if torch and torch.cuda.is_initialized() else 0
