"""Checks that turn what callers pass into what the extension takes."""

import operator
import sys
from collections.abc import Mapping
from typing import Any, SupportsIndex

# Pages, a list, a range, or a host array of int32 or int64 from any framework.
Slots = Any
# A torch stream, an object with `__cuda_stream__`, or a cudaStream_t as an integer.
Stream = Any


def integer(name: str, value: SupportsIndex, *, minimum: int = 0, bits: int = 31) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}")
    if number >= 1 << bits:
        raise ValueError(f"{name} must be at most {(1 << bits) - 1}, not {number}")
    return number


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a str, not {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{name} is not valid Unicode") from None
    return value


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):  # the string "false" is true
        raise TypeError(f"{name} must be True or False, not {type(value).__name__}")
    return value


def duration(name: str, value: float, *, positive: bool = False) -> float:
    try:
        valid = value > 0 if positive else value >= 0
    except TypeError:
        raise TypeError(f"{name} must be in seconds, not {type(value).__name__}") from None
    if not valid:
        least = "more than zero" if positive else "zero or more"
        raise ValueError(f"{name} must be {least} seconds, not {value}")
    return float(value)


def token_counts(name: str, counts: int | Mapping[str, int]) -> int | dict[str, int]:
    if not isinstance(counts, int) and isinstance(counts, Mapping):  # the second test is slow
        return {text("a group name", g): integer(name, n, bits=63) for g, n in counts.items()}
    return integer(name, counts, bits=63)


def payload_bytes(payload: Any) -> bytes | None:
    if payload is None or isinstance(payload, bytes):
        return payload
    try:
        return memoryview(payload).tobytes()
    except TypeError:
        raise TypeError(f"payload must be bytes-like, not {type(payload).__name__}") from None


def stream_handle(stream: Stream | None, cuda_index: int) -> int:
    """The cudaStream_t that orders work on that GPU. The host's index is negative."""
    if stream is None:
        torch = sys.modules.get("torch")
        if cuda_index < 0 or torch is None or not torch.cuda.is_initialized():
            return 0
        return int(torch._C._cuda_getCurrentRawStream(cuda_index))  # a tenth of the public call
    if hasattr(stream, "cuda_stream"):
        stream = stream.cuda_stream
    elif hasattr(stream, "__cuda_stream__"):
        _version, stream = stream.__cuda_stream__()
    elif not hasattr(stream, "__index__"):
        raise TypeError(f"stream must be a CUDA stream or its handle, not {type(stream).__name__}")
    return integer("stream", stream, bits=64)
