"""Tells the engine where pip has put UCX."""

import importlib.util
import os


def offer_wheel_as_fallback() -> None:
    """Names the libucx wheel to the engine, which loads it if the system has no recent UCX.

    The wheel is not imported, because a process can hold only one UCX.
    """
    spec = importlib.util.find_spec("libucx")
    if spec is not None and spec.origin is not None:
        folder = os.path.join(os.path.dirname(spec.origin), "lib")
        os.environ.setdefault("KVFERRY_UCX_FALLBACK_DIR", folder)
