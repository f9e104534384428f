"""Registers the extension's operators as `torch.ops.kvferry`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from kvferry import _native

BlockMapping = torch.Tensor | Sequence[Sequence[int]]

_NATIVE = {native.name: native for native in _native.operators(torch.Tensor)}
_LIBRARY = torch.library.Library("kvferry", "DEF")  # type: ignore[no-untyped-call]
# It counts the storage offset twice, of a written view that is made in the graph.
_INDUCTOR_MISPLACES_VIEWS = torch.__version__ < "2.13"  # compared as versions


def _graph_may_end() -> bool:
    """False under `fullgraph=True` and export. Dynamo runs this rather than tracing it."""
    from torch._dynamo.symbolic_convert import InstructionTranslator  # slow to import

    return not InstructionTranslator.current_tx().one_graph


# As `torch.compiler.assume_constant_result`, which would import Dynamo into every program.
_graph_may_end._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _has_offset(tensors: Any) -> bool:
    if isinstance(tensors, list | tuple):
        return any(_has_offset(tensor) for tensor in tensors)
    return isinstance(tensors, torch.Tensor) and tensors.storage_offset() != 0


def operator(name: str, *, follows_addresses: bool = False) -> Callable[..., None]:
    """Registers an operator, and returns the way to call it.

    A tracer sees `torch.ops.kvferry.<name>`. An eager call goes straight to the extension, since
    the way through the dispatcher and back into Python takes longer than a small kernel runs.

    Args:
        follows_addresses: It uses memory that no tensor argument holds. A compiler cannot order
            that against the rest of a graph, so the call is made between two graphs.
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
    written = [i for i, parameter in enumerate(traced._schema.arguments) if parameter.is_write]

    @torch._disable_dynamo  # type: ignore[attr-defined]
    def between_graphs(*arguments: Any) -> None:
        traced(*arguments)

    def is_unsafe_in_graph(arguments: tuple[Any, ...]) -> bool:
        return follows_addresses or (
            _INDUCTOR_MISPLACES_VIEWS and _has_offset([arguments[i] for i in written])
        )

    def call(*arguments: Any) -> None:
        if is_dynamo_compiling() and _graph_may_end() and is_unsafe_in_graph(arguments):
            between_graphs(*arguments)
        elif is_compiling() or is_in_torch_dispatch_mode():
            traced(*arguments)
        else:
            native(*arguments)

    return call


_NARROW_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.uint32, torch.uint64)


def widened(indices: torch.Tensor) -> torch.Tensor:
    """For the operators whose upstream takes any integer type. Others are left to be refused."""
    return indices.long() if getattr(indices, "dtype", None) in _NARROW_INTEGERS else indices


def as_scale(scale: torch.Tensor | float, name: str) -> torch.Tensor:
    if isinstance(scale, torch.Tensor):
        return scale
    if not isinstance(scale, int | float):
        raise TypeError(f"{name} must be a number or a tensor, not {type(scale).__name__}")
    return torch.scalar_tensor(scale, dtype=torch.float32, device="cpu")


def as_mapping(pairs: BlockMapping) -> torch.Tensor:
    if isinstance(pairs, torch.Tensor):
        return widened(pairs)
    if not isinstance(pairs, list | tuple):
        raise TypeError(
            f"block_mapping must be a tensor or a list of pairs, not {type(pairs).__name__}"
        )
    return torch.tensor(pairs, device="cpu")
