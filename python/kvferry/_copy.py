"""Copies within one process: between a cache and dense staging, and between two caches."""

import math
from typing import Any

from kvferry import _native
from kvferry._arguments import Slots, Stream, integer, stream_handle
from kvferry._cache import KvCache
from kvferry._storage import TorchOwner
from kvferry._tensor import HOST, View, _cuda_index, as_view

_DLPACK_GPU_DEVICES = (2, 13)


def gather(
    cache: KvCache, slots: Slots, out: Any, *, stream: Stream | None = None, max_sms: int = 0
) -> None:
    """Copies the rows at `slots` into `out`, which is dense: layer, part, token, head, dim.

    Args:
        slots: One for each token; a negative one leaves its row of `out` as it is. Slots on the
            host are checked during the call. Slots on the GPU are read when the copy runs, so a
            CUDA graph can capture it; see `check_indices`.
        out: A contiguous tensor of the cache's dtype or of bytes, in any memory.
        stream: By default, torch's current stream. GPU memory that is not torch's needs one.
        max_sms: The most multiprocessors to occupy. 0 leaves it to the copy.
    """
    _copy_staged(True, cache, slots, "out", out, stream, max_sms)


def scatter(
    staging: Any, cache: KvCache, slots: Slots, *, stream: Stream | None = None, max_sms: int = 0
) -> None:
    """The reverse of `gather`.

    Of two tokens with one slot the later wins. If `slots` is on a GPU, bytes of either may.
    """
    _copy_staged(False, cache, slots, "staging", staging, stream, max_sms)


def copy(
    src: KvCache,
    src_slots: Slots,
    dst: KvCache,
    dst_slots: Slots,
    *,
    stream: Stream | None = None,
    max_sms: int = 0,
) -> None:
    """Copies tokens between caches with the same parts, layers and heads, in any layouts.

    The two may be one cache, if no slot is both read and written. The rest is as for `gather`.
    """
    _check_cache("src", src, written=False)
    _check_cache("dst", dst, written=True)
    handle = max(src._stream_handle(stream), dst._stream_handle(stream))  # the host's default is 0
    _native.copy_between(
        src._native,
        _placed("src_slots", src_slots),
        dst._native,
        _placed("dst_slots", dst_slots),
        handle,
        integer("max_sms", max_sms),
    )
    _keep_until_passed(handle, src._views, dst._views)


def check_indices(device: object = "cuda", *, stream: Stream | None = None) -> None:
    """Waits for the stream, and raises IndexError if a kernel has met an index out of range.

    A kernel cannot raise, so it leaves that token out and sets its GPU's flag. The next copy or
    operator on that GPU raises and clears the flag without waiting; this call is for when none
    follows. On the CPU, the faulty call itself raises.
    """
    cuda_index = _cuda_index(device)
    _native.check_indices(cuda_index, stream_handle(stream, cuda_index))


def _copy_staged(
    gathers: bool,
    cache: KvCache,
    slots: Slots,
    name: str,
    tensor: Any,
    stream: Stream | None,
    max_sms: int,
) -> None:
    _check_cache("cache", cache, written=not gathers)
    staging = as_view(tensor)
    _check_contiguous(name, staging)
    if gathers and staging.read_only:
        raise ValueError(f"{name} is read-only")
    if staging.dtype not in ("uint8", "int8"):
        dtypes = sorted({view.dtype for view in cache._views})
        if staging.dtype not in dtypes:
            raise ValueError(
                f"{name} is {staging.dtype}, but must be uint8 or the cache's {' or '.join(dtypes)}"
            )
    if stream is None and staging.cuda_index != HOST and not isinstance(staging.owner, TorchOwner):
        raise ValueError(
            f"stream is required: {name} is on a GPU and is not torch's; "
            "pass the stream that uses it, or 0 for the default one"
        )
    handle = max(cache._stream_handle(stream), stream_handle(stream, staging.cuda_index))
    _native.copy_staged(
        gathers,
        cache._native,
        _placed("slots", slots),
        staging.address,
        math.prod(staging.shape) * staging.item_bytes,
        staging.cuda_index,
        handle,
        integer("max_sms", max_sms),
    )
    _keep_until_passed(handle, cache._views, [staging])


def _keep_until_passed(stream: int, *sides: list[View]) -> None:
    """A pinned side must outlive the kernel, though the caller may drop it at once."""
    low, high = sorted(sides, key=lambda views: views[0].cuda_index)
    if high[0].cuda_index != HOST:
        address = low[0].address if low[0].cuda_index == HOST else 0
        _native.keep_until_passed(high[0].cuda_index, stream, address, low)


def _check_cache(name: str, cache: object, *, written: bool) -> None:
    if not isinstance(cache, KvCache):
        raise TypeError(f"{name} must be a KvCache, not {type(cache).__name__}")
    if written and cache._read_only:
        raise ValueError(f"{name} cannot be written: it is read-only, or an axis repeats memory")


def _check_contiguous(name: str, view: View) -> None:
    expected = view.item_bytes
    for size, stride in zip(reversed(view.shape), reversed(view.byte_strides), strict=True):
        if size > 1 and stride != expected and all(view.shape):
            raise ValueError(f"{name} must be contiguous")
        expected *= size


def _placed(name: str, slots: Slots) -> Any:
    """Slots on a GPU become their address. The extension reads all others itself."""
    locate = getattr(slots, "__dlpack_device__", None)
    if locate is None or locate()[0] not in _DLPACK_GPU_DEVICES:
        return slots
    view = as_view(slots)
    if len(view.shape) != 1 or view.dtype not in ("int32", "int64"):
        raise ValueError(f"{name} must be 1-D int32 or int64, not {view.dtype} {view.shape}")
    _check_contiguous(name, view)
    return _native.GpuSlots(view.address, view.shape[0], view.dtype == "int64", view.cuda_index)
