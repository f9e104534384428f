"""Tells LoRA adapters apart by what a worker has loaded, since one name may stand for any."""

import contextlib
import dataclasses
import functools
import json
import logging
import os
import pathlib
from collections.abc import Iterator
from typing import Any

from kvferry._serving.fingerprint import of_pieces, of_value

_log = logging.getLogger("vllm.kvferry")

_CONFIG = "adapter_config.json"
# In the order in which vLLM looks for them.
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")

_Files = tuple[pathlib.Path, pathlib.Path]
_Stamps = list[tuple[int, int, int]]


@dataclasses.dataclass
class _Adapter:
    stamps: _Stamps
    fingerprint: str


class Adapters:
    """Belongs to the thread that runs the model.

    vLLM's prefix cache knows an adapter by its path. Once a path has given two sets of weights,
    nothing tells which of them a block was computed with, so that path is unknown for good.
    """

    def __init__(self) -> None:
        self._known: dict[str, _Adapter] = {}
        self.unknown: set[str] = set()

    def fingerprint(self, path: str) -> str:
        """vLLM may load an adapter, or load it again, at any time, so its files count too."""
        if path not in self.unknown and self._may_differ(path):
            with self.loading(path):
                pass
        if path in self.unknown:
            raise ValueError(f"there is no telling which weights the adapter at {path!r} has")
        return self._known[path].fingerprint

    @contextlib.contextmanager
    def loading(self, path: str) -> Iterator[None]:
        """Surrounds a read of the adapter's files. One that raises has loaded nothing."""
        before = None
        with contextlib.suppress(OSError):
            before = _stamps(_files_at(path))
        yield
        known = self._known.get(path)
        try:
            files = _files_at(path)
            fingerprint = known.fingerprint if known and known.stamps == before else _read(files)
            if _stamps(files) != before:
                raise ValueError("its files changed while they were read")
            if known and known.fingerprint != fingerprint:
                raise ValueError("it has been loaded with other weights; give those a new path")
            self._known[path] = _Adapter(before, fingerprint)
        except (OSError, ValueError) as error:
            self.disown(path, error)

    def _may_differ(self, path: str) -> bool:
        try:
            return path not in self._known or _stamps(_files_at(path)) != self._known[path].stamps
        except OSError:
            return False  # without files it stays as it was loaded

    def disown(self, path: str, cause: object) -> None:
        if path not in self.unknown:
            _log.warning("Requests for the adapter at %r are not handed over: %s", path, cause)
            self.unknown.add(path)


@functools.cache
def of_this_process() -> Adapters:
    """vLLM tells a connector of no load, so this wraps the one method that all go through."""
    from vllm.lora.worker_manager import WorkerLoRAManager

    adapters, load = Adapters(), WorkerLoRAManager._load_adapter

    @functools.wraps(load)
    def load_and_note(manager: Any, lora_request: Any) -> Any:
        if getattr(lora_request, "_lora_tensors", None) is not None:
            adapters.disown(lora_request.lora_path, "its weights come from no file")
        with adapters.loading(lora_request.lora_path):
            return load(manager, lora_request)

    WorkerLoRAManager._load_adapter = load_and_note
    return adapters


def _files_at(path: str) -> _Files:
    from vllm.lora.utils import get_adapter_absolute_path

    folder = pathlib.Path(get_adapter_absolute_path(path))
    for name in _WEIGHTS:
        if (folder / name).is_file():
            return folder / _CONFIG, folder / name
    raise FileNotFoundError(f"{folder} has none of {', '.join(_WEIGHTS)}")


def _stamps(files: _Files) -> _Stamps:
    return [(status.st_ino, status.st_size, status.st_ctime_ns) for status in map(os.stat, files)]


def _read(files: _Files) -> str:
    config, weights = files
    contents = [json.loads(config.read_bytes()), of_pieces([str(weights)])]
    return of_value(contents)
