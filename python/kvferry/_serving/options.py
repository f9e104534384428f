"""The options that every connector takes: those of its nodes, and two of its own."""

import dataclasses
import inspect
from collections.abc import Mapping, Set
from typing import Any

import kvferry as kf

_KNOWN = frozenset(inspect.signature(kf.Sender).parameters) - {"cache"} | {"host_coordinator"}
_ADDRESSES = ("listen", "advertise", "metrics")


@dataclasses.dataclass(frozen=True)
class Options:
    hosts_coordinator: bool
    model_name: str | None
    """The operator's name for the weights."""
    of_nodes: Mapping[str, Any] = dataclasses.field(repr=False)
    """Keyword arguments of `Sender` and `Receiver`, all but `model`."""

    @classmethod
    def read(
        cls,
        given: Mapping[str, Any],
        source: str,
        defaults: Mapping[str, Any],
        only_sends: bool,
        others: Set[str] = frozenset(),
    ) -> "Options":
        """
        Args:
            source: Where the operator has given them.
            only_sends: Such a server hosts the coordinator unless it is given one.
            others: The names of those that the caller reads.
        """
        if unknown := sorted(given.keys() - _KNOWN - others):
            raise ValueError(
                f"{source} has {', '.join(unknown)}, which kvferry does not know; "
                f"its options are {', '.join(sorted(_KNOWN | others))}"
            )
        options = {key: value for key, value in {**defaults, **given}.items() if key not in others}
        hosts = options.pop("host_coordinator", only_sends and "coordinator" not in given)
        if not isinstance(hosts, bool):
            raise ValueError(f"host_coordinator must be true or false, not {hosts!r}")
        if hosts and not isinstance(options["coordinator"], str):
            raise ValueError("with host_coordinator, coordinator must be one address")
        model_name = options.pop("model", None)
        if model_name is not None and not (isinstance(model_name, str) and model_name):
            raise ValueError(f"model must be a name for the weights, not {model_name!r}")
        if options.get("transport") == "nccl":
            raise ValueError(
                'transport "nccl" can deadlock with the NCCL that the server uses in the same '
                'process; use "auto" or "ucx"'
            )
        return cls(hosts, model_name, options)

    @property
    def fixed_ports(self) -> dict[str, tuple[str, int]]:
        """The host and the port, by option."""
        parts = {key: str(self.of_nodes.get(key)).rpartition(":") for key in _ADDRESSES}
        return {
            key: (host, int(port))
            for key, (host, _, port) in parts.items()
            if port.isdecimal() and int(port) > 0
        }

    def of_node(self, number: int) -> dict[str, Any]:
        """A server's nodes share one configuration, so fixed ports count up from the one given."""
        own = {key: f"{host}:{port + number}" for key, (host, port) in self.fixed_ports.items()}
        return {**self.of_nodes, **own}

    def start_coordinator(self, address: str | None = None) -> kf.Coordinator:
        given = self.of_nodes
        security = {key: given[key] for key in ("token", "token_file", "insecure") if key in given}
        return kf.Coordinator(address or given["coordinator"], **security)
