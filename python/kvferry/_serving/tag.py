"""The model tag: all in a server's configuration that decides what its cache holds.

The tag is `ingredient=value` words, so that a mismatch shows which of them differs. It holds no
path, and nothing that depends on the rank, the parallel sizes or the engine.
"""

import pathlib
import socket
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kvferry._serving import fingerprint, ranks

PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
_HOW_IT_WAS_SAVED = {"_name_or_path", "transformers_version"}


def join(ingredients: Mapping[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in ingredients.items() if value)


def advice(source: str) -> str:
    """For a server whose weights cannot be known. `source` is where its options are given."""
    return (
        f"set model in {source} to a name for the weights, and see to it that servers with one "
        "name hold the same weights"
    )


def of_weights(paths: Sequence[str], group: Any, rank: int) -> str:
    """All ranks of `group` must call it. Those that see the same files each read a share."""
    here = socket.gethostname(), sorted(paths)
    alike = [other for other, there in enumerate(ranks.gather(here, group)) if there == here]
    shares = ranks.gather(fingerprint.of_pieces(paths, alike.index(rank), len(alike)), group)
    return fingerprint.of_value(sorted(digest for other in alike for digest in shares[other]))


def check_unchanged(paths: Sequence[str], since_ns: int, source: str) -> None:
    """An engine loads its weights before it makes a connector."""
    for path in map(pathlib.Path, paths):
        links = [link for link in (path, *path.parents) if link.is_symlink()]
        if any(entry.lstat().st_ctime_ns > since_ns for entry in (path.resolve(), *links)):
            raise ValueError(
                f"{path} has changed since this server started, so kvferry cannot tell which "
                f"weights it has loaded; start it again, or {advice(source)}"
            )


def of_config(fields: Mapping[str, Any]) -> str:
    return fingerprint.of_value({k: v for k, v in fields.items() if k not in _HOW_IT_WAS_SAVED})


def of_rotary(modules: Iterable[Any], stages: Any) -> str:
    """Which values of a key turn together, and how many turn. An engine's code decides that.

    All ranks of `stages`, the pipeline's group, must call it.
    """
    own = {
        f"{'halves' if module.is_neox_style else 'neighbours'}/{module.rotary_dim}"
        for module in modules
        if hasattr(module, "is_neox_style") and hasattr(module, "rotary_dim")
    }
    return ",".join(sorted(set().union(*ranks.gather(own, stages))))
