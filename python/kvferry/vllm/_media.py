"""Names images, videos and sounds by what the model is given of them.

vLLM salts its own ids with the model's path, so they are equal only on servers that share it.
"""

import collections
import concurrent.futures
import hashlib
from collections.abc import Iterator
from typing import Any

import torch

_REMEMBERED_ITEMS = 1 << 16


class Media:
    """Belongs to the scheduler's thread. Hashes on a thread of its own."""

    def __init__(self) -> None:
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "kvferry-media")
        # By request id.
        self._hashing: dict[str, concurrent.futures.Future[None]] = {}
        # By vLLM's id. Written by the hashing thread alone.
        self._digests: collections.OrderedDict[str, str | None] = collections.OrderedDict()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def admit(self, request: Any) -> None:
        items = [
            (f.identifier, None if f.is_metadata_only else f.data) for f in request.mm_features
        ]
        if items:
            self._hashing[request.request_id] = self._thread.submit(self._note, items)

    def is_hashing(self, request: Any) -> bool:
        return (work := self._hashing.get(request.request_id)) is not None and not work.done()

    def digests(self, request: Any) -> list[str] | None:
        """One for each item, unless any is unknown. Waits while `is_hashing`."""
        if (work := self._hashing.get(request.request_id)) is None:
            return None
        work.result()
        digests = [self._digests.get(feature.identifier) for feature in request.mm_features]
        return [digest for digest in digests if digest] if all(digests) else None

    def forget(self, request: Any) -> None:
        self._hashing.pop(request.request_id, None)

    def _note(self, items: list[tuple[str, Any]]) -> None:
        for identifier, data in items:
            digest = _digest(data)
            # A client may choose an id. vLLM's caches then hold whichever item came with it first.
            if self._digests.setdefault(identifier, digest) != digest:
                self._digests[identifier] = None
            self._digests.move_to_end(identifier)
            if len(self._digests) > _REMEMBERED_ITEMS:
                self._digests.popitem(last=False)


def _digest(item: Any) -> str | None:
    # With vLLM's cache in shared memory, only the workers see more than an item's address.
    if not item or "monotonic_id" in item:
        return None
    digest = hashlib.sha256()
    try:
        for chunk in _bytes_of([(name, item[name].data) for name in sorted(item)]):
            digest.update(chunk)
    except TypeError:
        return None
    return digest.hexdigest()


def _bytes_of(value: object) -> Iterator[Any]:
    if isinstance(value, torch.Tensor) and value.is_cpu and value.layout == torch.strided:
        yield f"{value.dtype} {value.shape}".encode()
        yield value.detach().contiguous().view(-1).view(torch.uint8).numpy()
    elif isinstance(value, list | tuple):
        yield f"[{len(value)}]".encode()
        for element in value:
            yield from _bytes_of(element)
    elif value is None or isinstance(value, str | int | float):
        yield f"{value!r},".encode()
    else:
        raise TypeError(f"cannot hash a {type(value).__name__}")
