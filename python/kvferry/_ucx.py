"""Tells the engine where pip has put UCX."""

import importlib.util
import os


def offer_wheel_as_fallback() -> None:
    """Names the libucx wheel and this package's own UCX, which has RDMA, to the engine.

    It loads one of them if the system has none that will do. The wheel is not imported, because a
    process can hold only one UCX.
    """
    folders = [os.path.join(os.path.dirname(__file__), "ucx")]
    spec = importlib.util.find_spec("libucx")
    if spec is not None and spec.origin is not None:
        folders.insert(0, os.path.join(os.path.dirname(spec.origin), "lib"))
    if present := [folder for folder in folders if os.path.isdir(folder)]:
        os.environ.setdefault("KVFERRY_UCX_FALLBACK_DIR", ":".join(present))
