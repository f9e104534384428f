"""Registers the extension's operators as `torch.ops.kvferry`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from kvferry import _native

_NATIVE = {native.name: native for native in _native.operators(torch.Tensor)}
_LIBRARY = torch.library.Library("kvferry", "DEF")  # type: ignore[no-untyped-call]


def operator(name: str) -> Callable[..., None]:
    """Registers an operator, and returns the way to call it.

    A tracer sees `torch.ops.kvferry.<name>`. An eager call goes straight to the extension, since
    the way through the dispatcher and back into Python takes longer than a small kernel runs.
    """
    native = _NATIVE[name]
    # Some operators are told strides as numbers, so a compiler must not choose others.
    tags = [torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides]
    if not native.can_be_captured:
        tags.append(torch.Tag.cudagraph_unsafe)
    _LIBRARY.define(native.schema, tags=tags)  # type: ignore[no-untyped-call]
    _LIBRARY.impl(name, native, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"kvferry::{name}", lambda *_: None, lib=_LIBRARY)
    traced = getattr(torch.ops.kvferry, name).default
    # An operator that writes through raw addresses changes no tensor that a compiler knows.
    torch.fx.node.has_side_effect(traced)

    def call(*arguments: Any) -> None:
        if is_compiling() or is_in_torch_dispatch_mode():
            traced(*arguments)
        else:
            native(*arguments)

    return call


_NARROW_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.uint32, torch.uint64)


def widened(indices: torch.Tensor) -> torch.Tensor:
    """For the operators whose upstream takes any integer type. Others are left to be refused."""
    return indices.long() if getattr(indices, "dtype", None) in _NARROW_INTEGERS else indices
