"""kvferry as a KV connector of vLLM. See docs/vllm.md."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvferry.vllm._connector import KvFerryConnector

__all__ = ["KvFerryConnector"]


def __getattr__(name: str) -> object:
    # Late, so that the modules that need no vLLM can be imported without it.
    if name == "KvFerryConnector":
        from kvferry.vllm._connector import KvFerryConnector

        return KvFerryConnector
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
