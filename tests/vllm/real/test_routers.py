"""Routers and connectors other than kvferry's own."""

import importlib.util
import os

import pytest

from checks import are_free, check_hand_overs
from servers import free_port


def test_a_router_may_call_the_servers_in_turn(site, prompt):
    prompts = [prompt(length) for length in (1, 2, 17, 1026, 3000)]
    assert check_hand_overs(site, prompts, proxy="proxy in turn") == 0
    assert (
        check_hand_overs(site, [prompt(900) for _ in range(16)], "decode", "proxy in turn", 8) == 0
    )
    assert are_free(site["prefill"], site["decode"])


@pytest.mark.parametrize(("p", "d"), [("prefill", "offloading"), ("offloading", "decode")])
def test_a_server_may_offload_as_well(site, prompt, p, d):
    site.proxy(f"{p} to {d}", p, d)
    prompts = [prompt(length) for length in (18, 500, 3000)]
    assert check_hand_overs(site, prompts, d, proxy=f"{p} to {d}") == 0


def test_the_proxy_of_the_nixl_connector_works_unchanged(site, prompt):
    if not (path := os.environ.get("KVFERRY_VLLM_NIXL_PROXY")):
        pytest.skip("set KVFERRY_VLLM_NIXL_PROXY to the path of vLLM's toy_proxy_server.py")
    arguments = [path]
    for kind, name in (("prefiller", "prefill"), ("decoder", "decode")):
        arguments += [f"--{kind}-hosts", "127.0.0.1", f"--{kind}-ports", str(site[name].port)]
    site.add("nixl proxy", arguments)
    assert check_hand_overs(site, [prompt(100)], proxy="nixl proxy") == 0


def test_vllms_router_works_unchanged(site, prompt):
    if importlib.util.find_spec("vllm_router") is None:
        pytest.skip("vllm-router is not installed")
    arguments = ["-m", "vllm_router.launch_router", "--vllm-pd-disaggregation"]
    arguments += ["--prefill", site["prefill"].url, "--decode", site["decode"].url]
    arguments += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    site.add("router", arguments)
    assert check_hand_overs(site, [prompt(100), prompt(1026)], proxy="router") == 0
    assert are_free(site["prefill"], site["decode"])
