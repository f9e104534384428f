"""Short hashes that tell checkpoints apart, wherever they lie and whatever their files."""

import concurrent.futures
import hashlib
import json
import os
from collections.abc import Sequence
from typing import NamedTuple

_PIECE_BYTES = 64 << 20
_READ_BYTES = 1 << 20
_THREADS = 16
# The limit of the safetensors format.
_MAX_HEADER_BYTES = 100_000_000


class _Piece(NamedTuple):
    label: str
    path: str
    start: int
    size: int


def of_value(value: object) -> str:
    text = json.dumps(value, sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def of_pieces(paths: Sequence[str], share: int = 0, shares: int = 1) -> list[str]:
    """Sorted digests. All the shares together cover each tensor's name, type, shape and bytes."""
    pieces = [
        _Piece(f"{label} {size} {offset}", path, start + offset, min(_PIECE_BYTES, size - offset))
        for file in sorted(paths)
        for label, path, start, size in _tensors_in(file)
        for offset in range(0, max(1, size), _PIECE_BYTES)
    ]
    pieces.sort(key=lambda piece: piece.size)  # so that the shares are even
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
        return sorted(pool.map(_digest, pieces[share::shares]))


def _tensors_in(path: str) -> list[_Piece]:
    size = os.path.getsize(path)
    if not path.endswith(".safetensors"):
        return [_Piece("file", path, 0, size)]
    with open(path, "rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = file.read(min(header_bytes, size, _MAX_HEADER_BYTES))
    try:
        tensors = []
        for name, tensor in json.loads(header).items():
            if name != "__metadata__":
                start, stop = (8 + header_bytes + offset for offset in tensor["data_offsets"])
                if not 0 < start <= stop <= size:
                    raise ValueError(f"{name} lies outside the file")
                label = f"{name} {tensor['dtype']} {tensor['shape']}"
                tensors.append(_Piece(label, path, start, stop - start))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} has no safetensors header: {error}") from error
    return tensors


def _digest(piece: _Piece) -> str:
    digest = hashlib.sha256(piece.label.encode())
    with open(piece.path, "rb") as file:
        file.seek(piece.start)
        for offset in range(0, piece.size, _READ_BYTES):
            digest.update(file.read(min(_READ_BYTES, piece.size - offset)))
    return digest.hexdigest()
