"""What `--kv-transfer-config` asks of the connector."""

import dataclasses
import inspect
import math
from collections.abc import Mapping
from typing import Any

import kvferry as kf

_NODE_OPTIONS = frozenset(inspect.signature(kf.Sender).parameters) - {"cache"}
_OWN_OPTIONS = frozenset({"history", "host_coordinator", "model", "timeout"})


@dataclasses.dataclass(frozen=True)
class Settings:
    sends: bool
    receives: bool
    hosts_coordinator: bool
    timeout_s: float
    history_s: float
    """For how long a finished request's cache stands on offer, if a router asks."""
    model_name: str | None
    """The operator's name for the weights."""
    options: Mapping[str, Any] = dataclasses.field(repr=False)
    """Keyword arguments of `Sender` and `Receiver`, all but `model`."""

    @classmethod
    def read(cls, transfer_config: Any) -> "Settings":
        extra = dict(transfer_config.kv_connector_extra_config)
        known = _NODE_OPTIONS | _OWN_OPTIONS
        if unknown := sorted(extra.keys() - known):
            raise ValueError(
                f"kv_connector_extra_config has {', '.join(unknown)}, which kvferry does not know; "
                f"its options are {', '.join(sorted(known))}"
            )

        role = transfer_config.kv_role
        if role == "kv_both" and not extra.keys() & {"coordinator", "host_coordinator"}:
            raise ValueError(
                'kv_role "kv_both" does not say which server hosts the coordinator: use '
                '"kv_producer" and "kv_consumer", or set coordinator or host_coordinator in '
                "kv_connector_extra_config"
            )
        hosts = extra.pop("host_coordinator", role == "kv_producer" and "coordinator" not in extra)
        if not isinstance(hosts, bool):
            raise ValueError(f"host_coordinator must be true or false, not {hosts!r}")
        timeout = extra.pop("timeout", 30)
        if type(timeout) not in (int, float) or not 0 < timeout < math.inf:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
        history = extra.pop("history", 0)
        if type(history) not in (int, float) or not 0 <= history < math.inf:
            raise ValueError(f"history must be a number of seconds, not {history!r}")
        if history and role != "kv_both":
            raise ValueError('history needs kv_role "kv_both", on both servers')
        model_name = extra.pop("model", None)
        if model_name is not None and not (isinstance(model_name, str) and model_name):
            raise ValueError(f"model must be a name for the weights, not {model_name!r}")
        if extra.get("transport") == "nccl":
            raise ValueError(
                'transport "nccl" can deadlock with the NCCL that vLLM uses in the same process; '
                'use "auto" or "ucx"'
            )

        options = {
            "coordinator": f"127.0.0.1:{transfer_config.kv_port}",
            "instance": transfer_config.engine_id,
            **extra,
        }
        if hosts and not isinstance(options["coordinator"], str):
            raise ValueError("with host_coordinator, coordinator must be one address")
        sends, receives = role != "kv_consumer", role != "kv_producer"
        return cls(sends, receives, hosts, timeout, history, model_name, options)

    @property
    def converts(self) -> bool:
        return bool(self.options.get("convert"))

    @property
    def extension_interval_s(self) -> float:
        return self.timeout_s / 3

    def start_coordinator(self) -> kf.Coordinator:
        security = {key: self.options[key] for key in ("token", "insecure") if key in self.options}
        return kf.Coordinator(self.options["coordinator"], **security)

    def options_of_node(self, number: int) -> dict[str, Any]:
        """A server's nodes share one configuration, so fixed ports count up from the one given."""
        options = dict(self.options)
        for key in ("listen", "advertise", "metrics"):
            host, _, port = str(options.get(key)).rpartition(":")
            if port.isdecimal() and int(port) > 0:
                options[key] = f"{host}:{int(port) + number}"
        return options
