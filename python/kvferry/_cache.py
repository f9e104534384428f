"""Turns tensors with named axes into planes."""

import sys
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from kvferry import _native
from kvferry._arguments import Stream, integer, stream_handle, text
from kvferry._storage import TorchOwner
from kvferry._tensor import HOST, View, as_view, torch_owners

_AXES = ("layer", "kv", "page", "token", "slot", "head", "dim")
_LAYER_BITS = 12
_T = TypeVar("_T")


class KvCache:
    """One rank's pool of pages, and its place in the model. Keeps its tensors alive.

    Args:
        tensors: A tensor, a list with one tensor per layer, or a dict of either by part name. In a
            list, None or an empty tensor is a layer without that part.
        axes: The names of the tensors' dimensions, or a dict of them by part: `layer`, `kv`,
            `page` and `token` or else `slot`, `head`, and last a contiguous `dim`. A `kv` axis
            makes the parts "k" and "v". Without a `head` axis all ranks hold the same data.
        tp_rank, tp_size: This rank's place in tensor parallelism.
        total_heads: Heads in the whole model, or a dict of them by part. By default, this rank's
            times `tp_size`.
        first_layer: The global number of the first layer. The others follow it.
        layer_ids: The global number of each layer, in place of `first_layer`.
        total_layers: Layers in the whole model. By default, this rank holds the last one.
        format: Must be equal on both sides. For what a dtype does not say. A cache with a
            one-byte dtype needs this or `scales` to be sent or received.
        scales: A stored value times its scale is the real one. By part, one number or one for each
            of its layers here; or one number for all.
        cp_rank, cp_size: This rank's place in context parallelism. Its slots cover the whole
            prompt, and are negative for the tokens that it does not hold.
    """

    def __init__(
        self,
        tensors: Any,
        axes: str | Mapping[str, str],
        *,
        tp_rank: int = 0,
        tp_size: int = 1,
        total_heads: int | Mapping[str, int] | None = None,
        first_layer: int = 0,
        layer_ids: Iterable[int] | None = None,
        total_layers: int | None = None,
        format: str = "",
        scales: float | Mapping[str, Any] | None = None,
        cp_rank: int = 0,
        cp_size: int = 1,
    ) -> None:
        by_name = dict(tensors) if isinstance(tensors, Mapping) else {"kv": tensors}
        axes_by_name = _by_part("axes", axes, by_name)
        entries = [_Entry(name, by_name[name], axes_by_name.get(name)) for name in by_name]
        self._views = [view for entry in entries for view in entry.views]
        if not self._views:
            raise ValueError("a cache needs at least one tensor that is not empty")
        if len(devices := {view.device for view in self._views}) > 1:
            raise ValueError(
                f"a cache lies in one memory, not in {' and '.join(sorted(devices))}; "
                "make a group of each"
            )
        self._cuda_index = self._views[0].cuda_index
        self._read_only = any(view.read_only or view.broadcast for view in self._views)

        layers = _layer_numbers(entries, first_layer, layer_ids)
        heads = _total_heads(entries, total_heads)
        # Where several entries would make "k" and "v", only the one named "kv" does.
        qualify = sum("kv" in entry.axes or entry.name in ("k", "v") for entry in entries) > 1
        names = [name for entry in entries for name in entry.part_names(qualify)]
        by_part = {} if scales is None else _by_part("scales", scales, names)
        self._native = _native.KvCache(
            cuda_index=self._cuda_index,
            parts=[p for e in entries for p in e.parts(layers, heads[e.name], qualify, by_part)],
            tp_rank=integer("tp_rank", tp_rank),
            tp_size=integer("tp_size", tp_size, minimum=1),
            total_layers=0
            if total_layers is None
            else integer("total_layers", total_layers, minimum=1),
            format=text("format", format),
            cp_rank=integer("cp_rank", cp_rank),
            cp_size=integer("cp_size", cp_size, minimum=1),
        )
        by_view = torch_owners(self._views)
        self._owners = owners = [owner for found in by_view for owner in found]
        for address, values in {a: v for o in owners for a, v in o.anchors().items()}.items():
            self._native.anchor(address, values)
        # `swap_tensors` would free what an anchor points at, but refuses a tensor with a weakref.
        self._unswappable = [weakref.ref(o.tensor) for o in owners if o.tensor is not None]
        self._foreign = not all(map(_is_torchs, self._views, by_view))

    def _stream_handle(self, stream: Stream | None) -> int:
        """The cudaStream_t of the caller's work on this cache."""
        if stream is None and self._cuda_index != HOST:
            torch = sys.modules.get("torch")
            if self._foreign or torch is None or not torch.cuda.is_initialized():
                raise ValueError(
                    "stream is required: the cache is on a GPU and is not torch's, so nothing "
                    "tells which stream uses it; pass that stream, or 0 for the default one"
                )
        return stream_handle(stream, self._cuda_index)

    def __repr__(self) -> str:
        return f"<kvferry.KvCache of {self._native.num_slots} slots on {self._views[0].device}>"


class _Entry:
    """The tensors given under one name: one part, or two if they have a `kv` axis."""

    def __init__(self, name: str, tensors: Any, axes: str | None) -> None:
        self.name = text("a part name", name)
        if axes is None:
            raise ValueError(f"axes has no entry for part {name!r}")
        self.axes = _parse_axes(axes)
        # Each layer's tensor and its byte offset in it, or None.
        self.layers: list[tuple[View, int] | None]
        if isinstance(tensors, list | tuple):
            if "layer" in self.axes:
                raise ValueError(f"part {name!r} is a list of layers, so it has no `layer` axis")
            views = [None if tensor is None else self._checked(tensor) for tensor in tensors]
            self.layers = [(v, 0) if v and all(v.shape) else None for v in views]
        else:
            view = self._checked(tensors)
            views = [view]
            # A view may claim any shape, and the engine checks its own limit only afterwards.
            count = integer("the number of layers", self._size(view, "layer"), bits=17)
            self.layers = [
                (view, layer * self._stride(view, "layer")) if all(view.shape) else None
                for layer in range(count)
            ]
        self.views = [view for view in views if view and all(view.shape)]
        for view in self.views:
            first = self.views[0]
            if (view.shape, view.dtype) != (first.shape, first.dtype):
                raise ValueError(
                    f"the layers of part {name!r} differ: {first.dtype} {first.shape} and "
                    f"{view.dtype} {view.shape}; give each kind a part of its own"
                )

    def part_names(self, qualify: bool) -> list[str]:
        suffix = f"_{self.name}" if qualify and self.name != "kv" else ""
        return [f"k{suffix}", f"v{suffix}"] if "kv" in self.axes else [self.name]

    def parts(
        self, layers: list[int], total_heads: int, qualify: bool, scales: Mapping[str, Any]
    ) -> list[_native.Part]:
        if not self.views:
            return []
        first = self.views[0]
        return [
            _native.Part(
                name=name,
                dtype=first.dtype,
                head_bytes=integer("a head's bytes", first.shape[-1] * first.item_bytes, bits=63),
                heads=integer("the number of heads", self._size(first, "head")),
                total_heads=total_heads,
                page_size=self._size(first, "token"),
                num_pages=self._size(first, "page"),
                planes={
                    number: self._plane(*layer, half)
                    for number, layer in zip(layers, self.layers, strict=True)
                    if layer is not None
                },
                scales=_scales(name, scales[name]) if name in scales else [],
            )
            for half, name in enumerate(self.part_names(qualify))
        ]

    def _plane(self, view: View, offset: int, half: int) -> tuple[int, int, int, int]:
        address = view.address + offset + half * self._stride(view, "kv")
        return (
            integer("a plane's address", address, bits=63),
            self._stride(view, "page"),
            self._stride(view, "token"),
            self._stride(view, "head"),
        )

    def _checked(self, tensor: object) -> View:
        view = as_view(tensor)
        if not all(view.shape) and "layer" not in self.axes:
            return view
        where = f"part {self.name!r} has shape {view.shape}"
        if len(view.shape) != len(self.axes):
            raise ValueError(f"{where}, but axes names {len(self.axes)} dimensions")
        if "kv" in self.axes and self._size(view, "kv") != 2:
            raise ValueError(f"{where}, but its `kv` axis must have size 2")
        if view.shape[-1] > 1 and view.byte_strides[-1] != view.item_bytes:
            raise ValueError(
                f"{where}, and its `dim` axis is not contiguous: elements of {view.item_bytes} "
                f"bytes lie {view.byte_strides[-1]} apart"
            )
        return view

    def _size(self, view: View, axis: str) -> int:
        return view.shape[self.axes.index(axis)] if axis in self.axes else 1

    def _stride(self, view: View, axis: str) -> int:
        # Frameworks give an axis of size 1 any stride, and an odd one would narrow the copy.
        return view.byte_strides[self.axes.index(axis)] if self._size(view, axis) > 1 else 0


def _is_torchs(view: View, owners: list[TorchOwner]) -> bool:
    """Whether torch's current stream is the one that uses it."""
    if isinstance(view.owner, TorchOwner):
        return True
    # A storage that cannot be resized is borrowed from another framework.
    allocated = any(owner.storage.resizable() for owner in owners)
    return allocated and not isinstance(view.owner, _native.DlpackTensor)


def _parse_axes(axes: str) -> list[str]:
    """The axis names, with `slot` as `page`: slots are pages of one token."""
    names = text("axes", axes).split()
    for name in names:
        if name not in _AXES:
            raise ValueError(f"unknown axis {name!r} in {axes!r}; the axes are {', '.join(_AXES)}")
        if names.count(name) > 1:
            raise ValueError(f"axis {name!r} is repeated in {axes!r}")
    if names[-1:] != ["dim"]:
        raise ValueError(f"the last axis of {axes!r} must be `dim`")
    if {"page", "token", "slot"}.intersection(names) not in ({"page", "token"}, {"slot"}):
        raise ValueError(f"axes {axes!r} must have `page` and `token`, or else `slot`")
    return ["page" if name == "slot" else name for name in names]


def _by_part(argument: str, value: _T | Mapping[str, _T], parts: Iterable[str]) -> dict[str, _T]:
    names = list(parts)
    if not isinstance(value, Mapping):
        return dict.fromkeys(names, value)
    for name in value:
        if name not in names:
            raise ValueError(f"{argument} names part {name!r}, but the parts are {names}")
    return dict(value)


def _scales(part: str, given: Any) -> list[float]:
    numbers = given.tolist() if hasattr(given, "tolist") else given
    try:
        scales = (
            [float(n) for n in numbers] if isinstance(numbers, list | tuple) else [float(numbers)]
        )
    except (TypeError, ValueError):
        raise TypeError(f"the scales of part {part!r} must be a number or a list of them") from None
    if not scales:
        raise ValueError(f"the list of scales of part {part!r} is empty")
    return scales


def _total_heads(entries: list[_Entry], given: int | Mapping[str, int] | None) -> dict[str, int]:
    """By entry, with 0 for the default."""
    # One figure is meant for the parts that have heads, if there are any.
    sharded = [entry for entry in entries if "head" in entry.axes]
    meant = entries if isinstance(given, Mapping) or not sharded else sharded
    counts = {} if given is None else _by_part("total_heads", given, (e.name for e in meant))
    totals = {name: integer("total_heads", count, minimum=1) for name, count in counts.items()}
    for entry in entries:
        if "head" in entry.axes:
            totals.setdefault(entry.name, 0)
        elif totals.setdefault(entry.name, 1) != 1:
            raise ValueError(
                f"total_heads is {totals[entry.name]}, but part {entry.name!r} has no `head` axis, "
                "which says that every rank holds the same data"
            )
    return totals


def _layer_numbers(
    entries: list[_Entry], first_layer: int, layer_ids: Iterable[int] | None
) -> list[int]:
    counts = {entry.name: len(entry.layers) for entry in entries}
    count = len(entries[0].layers)
    if len(set(counts.values())) > 1:
        raise ValueError(
            f"the parts have different numbers of layers: {counts}; "
            "put None where a layer lacks a part"
        )
    first_layer = integer("first_layer", first_layer, bits=_LAYER_BITS)
    if layer_ids is None:
        return list(range(first_layer, first_layer + count))
    if first_layer != 0:
        raise ValueError("give first_layer or layer_ids, not both")
    numbers = [integer("layer_ids", number, bits=_LAYER_BITS) for number in layer_ids]
    if len(numbers) != count:
        raise ValueError(f"layer_ids has {len(numbers)} entries for {count} layers")
    if len(set(numbers)) != count:
        raise ValueError(f"layer_ids repeats a layer: {numbers}")
    return numbers
