"""What `--kv-transfer-config` asks of the connector."""

import dataclasses
import math
from typing import Any

from kvferry._serving.options import Options

SOURCE = "kv_connector_extra_config"


@dataclasses.dataclass(frozen=True)
class Settings:
    sends: bool
    receives: bool
    timeout_s: float
    history_s: float
    """For how long a finished request's cache stands on offer, if a router asks."""
    options: Options

    @classmethod
    def read(cls, transfer_config: Any) -> "Settings":
        extra = transfer_config.kv_connector_extra_config
        role = transfer_config.kv_role
        if role == "kv_both" and not extra.keys() & {"coordinator", "host_coordinator"}:
            raise ValueError(
                'kv_role "kv_both" does not say which server hosts the coordinator: use '
                '"kv_producer" and "kv_consumer", or set coordinator or host_coordinator in '
                "kv_connector_extra_config"
            )
        timeout = extra.get("timeout", 30)
        if type(timeout) not in (int, float) or not 0 < timeout < math.inf:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
        history = extra.get("history", 0)
        if type(history) not in (int, float) or not 0 <= history < math.inf:
            raise ValueError(f"history must be a number of seconds, not {history!r}")
        if history and role != "kv_both":
            raise ValueError('history needs kv_role "kv_both", on both servers')

        sends, receives = role != "kv_consumer", role != "kv_producer"
        defaults = {
            "coordinator": f"127.0.0.1:{transfer_config.kv_port}",
            "instance": transfer_config.engine_id,
        }
        options = Options.read(extra, SOURCE, defaults, not receives, {"history", "timeout"})
        return cls(sends, receives, timeout, history, options)

    @property
    def converts(self) -> bool:
        return bool(self.options.of_nodes.get("convert"))

    @property
    def extension_interval_s(self) -> float:
        return self.timeout_s / 3
