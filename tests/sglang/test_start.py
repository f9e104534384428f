"""What the back end refuses at a server's start, and what it loads before it is chosen."""

import subprocess
import sys

import pytest
from sglang.srt.runtime_context import get_context, get_parallel

from kvferry.sglang import _settings


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("enable_hisparse", True),
        ("enable_unified_memory", True),
        ("enable_memory_saver", True),
        ("enable_lora", True),
        ("enable_pd_role_switch", True),
        ("disaggregation_enable_kv_checksum", True),
        ("disaggregation_ib_device", "mlx5_0"),
    ],
)
def test_an_unsupported_option_is_named(field, value):
    with get_context().override_server_args():
        _settings.check_supported()
        get_context().override("test", **{field: value})
        with pytest.raises(ValueError, match=f"does not support --{field.replace('_', '-')}"):
            _settings.check_supported()


def test_context_parallelism_is_named():
    sizes = {"tp_size": 2, "attn_tp_size": 1, "attn_cp_size": 2, "moe_tp_size": 2}
    with (
        get_context().override_server_args(),
        get_parallel().override(**sizes),
        pytest.raises(ValueError, match="--attn-cp-size"),
    ):
        _settings.check_supported()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("transport=tcp", "is not JSON"),
        ("[]", "must be a JSON object"),
        ('{"cheksum": true}', "has cheksum, which kvferry does not know"),
        ('{"instance": "a"}', "names each replica itself"),
        ('{"transport": "nccl"}', "deadlock"),
        ('{"host_coordinator": true}', "for a prefill server"),
        ('{"metrics": "127.0.0.1:9000"}', "port in metrics, which needs coordinator"),
    ],
)
def test_a_wrong_option_of_the_back_end_is_named(monkeypatch, text, cause):
    monkeypatch.setenv(_settings.SOURCE, text)
    with get_context().override_server_args():
        get_context().override("test", disaggregation_mode="decode")
        with pytest.raises(ValueError, match=cause):
            _settings.read()


def test_the_plugin_loads_the_back_end_only_when_it_is_looked_up():
    program = """
import sys, kvferry.sglang
from sglang.srt.plugins.hook_registry import HookRegistry
kvferry.sglang.register()
HookRegistry.apply_hooks()
from sglang.srt.disaggregation.utils import KVClassType, TransferBackend, get_kv_class
assert get_kv_class(TransferBackend("fake"), KVClassType.SENDER).__name__ == "FakeKVSender"
assert not {"kvferry.sglang._hooks", "sglang.srt.disaggregation.decode"} & set(sys.modules)
assert "libucp" not in open("/proc/self/maps").read()
assert get_kv_class(TransferBackend("kvferry"), KVClassType.SENDER).__module__.startswith("kvferry")
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300)
