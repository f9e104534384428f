"""Tells LoRA adapters apart by their files, since one name may stand for any of them."""

import dataclasses
import json
import logging
import os
import pathlib

from kvferry.vllm import _fingerprint

_log = logging.getLogger("vllm.kvferry")

_CONFIG = "adapter_config.json"
# In the order in which vLLM looks for them.
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
# The scheduler waits for these reads.
_WINDOWS = 1024


@dataclasses.dataclass
class _Adapter:
    files: tuple[pathlib.Path, pathlib.Path]
    stamps: list[tuple[int, int, int]]
    fingerprint: str


class Adapters:
    """Belongs to the scheduler's thread."""

    def __init__(self) -> None:
        self._by_path: dict[str, _Adapter | None] = {}

    def fingerprint(self, path: str) -> str | None:
        """None once the files have changed or could not be read.

        vLLM tells a connector neither when its workers read an adapter again nor which weights the
        prefix cache was computed with, so nothing is known about such a path from then on.
        """
        try:
            if path not in self._by_path:
                self._by_path[path] = _read(_files_at(path))
            known = self._by_path[path]
            if known is not None and _stamps(known.files) != known.stamps:
                self._by_path[path] = now = _read(known.files)
                if now.fingerprint != known.fingerprint:
                    raise ValueError("its files have changed; load new weights from a new path")
        except (OSError, ValueError) as error:
            _log.warning("Requests for the adapter at %r are not handed over: %s", path, error)
            self._by_path[path] = known = None
        return None if known is None else known.fingerprint


def _files_at(path: str) -> tuple[pathlib.Path, pathlib.Path]:
    folder = pathlib.Path(os.path.expanduser(path))
    if not folder.is_absolute() and not folder.exists():
        import huggingface_hub

        folder = pathlib.Path(huggingface_hub.snapshot_download(path, local_files_only=True))
    for name in _WEIGHTS:
        if (folder / name).is_file():
            return folder / _CONFIG, folder / name
    raise FileNotFoundError(f"{folder} has none of {', '.join(_WEIGHTS)}")


def _stamps(files: tuple[pathlib.Path, pathlib.Path]) -> list[tuple[int, int, int]]:
    return [(status.st_ino, status.st_size, status.st_ctime_ns) for status in map(os.stat, files)]


def _read(files: tuple[pathlib.Path, pathlib.Path]) -> _Adapter:
    stamps = _stamps(files)
    config, weights = files
    contents = [json.loads(config.read_bytes()), _fingerprint.of_weights([str(weights)], _WINDOWS)]
    return _Adapter(files, stamps, _fingerprint.of_value(contents))
