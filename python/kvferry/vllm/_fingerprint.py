"""Short hashes that tell checkpoints apart, wherever they lie and however large they are."""

import concurrent.futures
import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_WINDOW_BYTES = 4096
_THREADS = 16
# The limit of the safetensors format.
_MAX_HEADER_BYTES = 100_000_000
# torch.save writes a zip file, which ends in a list of its tensors with a checksum of each.
_DIRECTORY_BYTES = 1 << 20


class _Extent(NamedTuple):
    label: str
    start: int
    size: int
    whole: bool = False


def of_value(value: object) -> str:
    text = json.dumps(value, sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def of_weights(paths: Sequence[str], windows: int = 8192) -> str:
    """Covers each tensor's name, type and shape, and evenly spaced windows of its bytes.

    Training and merging change a tensor throughout, but may leave the other tensors alone. So the
    tensors share the `windows`, and each gets at least one.
    """
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
        extents = list(pool.map(_extents_of, paths))
        each = max(1, windows // max(1, sum(map(len, extents))))
        by_file = pool.map(_sample, paths, extents, [each] * len(paths))
        return of_value(sorted(digest for digests in by_file for digest in digests))


def _extents_of(path: str) -> list[_Extent]:
    size = os.path.getsize(path)
    if not path.endswith(".safetensors"):
        tail = min(size, _DIRECTORY_BYTES)
        return [_Extent("file", 0, size), _Extent("end", size - tail, tail, whole=True)]
    with open(path, "rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = file.read(min(header_bytes, size, _MAX_HEADER_BYTES))
    try:
        extents = []
        for name, tensor in json.loads(header).items():
            if name != "__metadata__":
                start, stop = tensor["data_offsets"]
                label = f"{name} {tensor['dtype']} {tensor['shape']}"
                extents.append(_Extent(label, 8 + header_bytes + start, stop - start))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} has no safetensors header: {error}") from error
    return extents


def _sample(path: str, extents: Iterable[_Extent], windows: int) -> list[str]:
    digests = []
    with open(path, "rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        for label, start, size, whole in extents:
            digest = hashlib.sha256(f"{label} {size}".encode())
            if whole or size <= windows * _WINDOW_BYTES:
                digest.update(os.pread(file.fileno(), size, start))
            else:
                for index in range(windows):
                    offset = index * (size - _WINDOW_BYTES) // max(1, windows - 1)
                    digest.update(os.pread(file.fileno(), _WINDOW_BYTES, start + offset))
            digests.append(digest.hexdigest())
    return digests
