"""What SGLang's options and `KVFERRY_SGLANG_OPTIONS` ask of the back end."""

import dataclasses
import json
import os

from sglang.srt import runtime_context as context
from sglang.srt.environ import envs
from sglang.srt.utils.network import NetworkAddress

from kvferry._serving.options import Options
from kvferry.sglang import NAME

SOURCE = "KVFERRY_SGLANG_OPTIONS"
_LOOPBACKS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclasses.dataclass(frozen=True)
class Settings:
    options: Options
    names_coordinator: bool
    """Otherwise each prefill server has its own, on its bootstrap port."""
    bootstrap_timeout_s: float
    """For which an offer waits for the decode server to reserve."""
    waiting_timeout_s: float
    """From the reservation to the last byte."""


def is_chosen() -> bool:
    disagg = context.get_disagg()
    return bool(
        disagg.disaggregation_transfer_backend == NAME and disagg.disaggregation_mode != "null"
    )


def read() -> Settings:
    try:
        given = json.loads(os.environ.get(SOURCE) or "{}")
    except ValueError as error:
        raise ValueError(f"{SOURCE} is not JSON: {error}") from None
    if not isinstance(given, dict):
        raise ValueError(f"{SOURCE} must be a JSON object")
    if "instance" in given:
        raise ValueError(f"{SOURCE} has instance, but the back end names each replica itself")

    disagg, parallel, host = (
        context.get_disagg(),
        context.get_parallel(),
        context.get_serving().host,
    )
    main_host = _LOOPBACKS.get(host, host)
    if parallel.nnodes > 1:
        main_host = NetworkAddress.parse(parallel.dist_init_addr).host
    defaults = {
        "coordinator": _address(main_host, disagg.disaggregation_bootstrap_port),
        "listen": _address(host, 0),
    }
    prefills = disagg.disaggregation_mode == "prefill"
    options = Options.read(given, SOURCE, defaults, only_sends=prefills)
    if not prefills and options.hosts_coordinator:
        raise ValueError(f"{SOURCE} has host_coordinator, which is for a prefill server")
    if not prefills and "coordinator" not in given and options.fixed_ports:
        raise ValueError(
            f"{SOURCE} has a port in {' and '.join(options.fixed_ports)}, which needs coordinator "
            "too: without it, a decode rank has a node for each prefill server"
        )
    return Settings(
        options,
        "coordinator" in given,
        envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT.get(),
        envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get(),
    )


def check_supported() -> None:
    """SGLang itself keeps some more features to its own back ends."""
    disagg, parallel, memory = context.get_disagg(), context.get_parallel(), context.get_memory()
    features = {
        "--attn-cp-size": parallel.attn_cp_size > 1,
        "--dcp-size": parallel.dcp_size > 1,
        "--enable-hisparse": memory.enable_hisparse,
        "--enable-unified-memory": memory.enable_unified_memory,
        "--enable-memory-saver": context.get_exec().features.enable_memory_saver,
        "--enable-lora": context.get_lora().enable_lora,
        "--enable-pd-role-switch": disagg.enable_pd_role_switch,
        f'--disaggregation-enable-kv-checksum (set "checksum" in {SOURCE})': (
            disagg.disaggregation_enable_kv_checksum
        ),
        "--disaggregation-ib-device (set UCX_NET_DEVICES)": disagg.disaggregation_ib_device,
    }
    if used := [name for name, is_used in features.items() if is_used]:
        raise ValueError(f"kvferry does not support {', '.join(used)}")


def _address(host: str, port: int) -> str:
    return str(NetworkAddress(host, port).to_host_port_str())
