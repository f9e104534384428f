"""SGLang's `--disaggregation-transfer-backend kvferry`. See docs/sglang.md."""

from collections.abc import Callable
from typing import Any

__all__ = ["register"]

NAME = "kvferry"


def register() -> None:
    """The entry point, which SGLang calls in each of its processes, whatever its back end."""
    from sglang.srt.disaggregation.utils import TransferBackend
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    from sglang.srt.server_args import add_disagg_transfer_backend_choices

    member = object.__new__(TransferBackend)
    member._name_, member._value_ = NAME.upper(), NAME
    other_plugins = TransferBackend._missing_

    def look_up(_enum: type, value: object) -> Any:
        """A process looks its back end up before it makes the queues that use it."""
        if value != NAME:
            return other_plugins(value)
        from kvferry.sglang import _hooks

        _hooks.install()
        return member

    def get_kv_class(original: Callable[..., Any], transfer_backend: Any, class_type: Any) -> Any:
        if transfer_backend is not member:
            return original(transfer_backend, class_type)
        from kvferry.sglang import _hooks

        return _hooks.CLASSES[class_type]

    TransferBackend._missing_ = classmethod(look_up)
    HookRegistry.register(
        "sglang.srt.disaggregation.utils.get_kv_class", get_kv_class, HookType.AROUND
    )
    add_disagg_transfer_backend_choices([NAME])
