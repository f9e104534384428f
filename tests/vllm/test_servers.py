"""A prefill and a decode server behind the example's proxy, against one server by itself."""

import concurrent.futures
import contextlib
import json
import os
import time
import types

import pytest
from vllm.platforms import current_platform

from servers import MODEL, PROXY, VLLM, Server, free_port

pytestmark = pytest.mark.skipif(not current_platform.is_cpu(), reason="needs a CPU build of vLLM")

# 30 layers of K and V, with 3 heads of 64 float32 each, in whole blocks of 32 tokens.
BLOCK_TOKENS = 32
BLOCK_BYTES = 30 * 2 * 3 * 64 * 4 * BLOCK_TOKENS


def story(name):
    """Its last words can be continued only from its first."""
    return (
        f"The ferry is called {name}. She leaves the north pier at seven, carries forty cars and "
        "two hundred people, and crosses the sound in under an hour unless there is fog. Her "
        "captain has made the crossing for twenty years and knows each rock by its shape. Everyone "
        "on the island knows that the ferry is called"
    )


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    logs, kv_port = tmp_path_factory.mktemp("servers"), free_port()

    def connected(role):
        config = {
            "kv_connector": "KvFerryConnector",
            "kv_connector_module_path": "kvferry.vllm",
            "kv_role": role,
            "kv_port": kv_port,
        }
        return [*VLLM, "--kv-transfer-config", json.dumps(config)]

    with contextlib.ExitStack() as stack:

        def start(name, arguments):
            return stack.enter_context(Server(logs / f"{name}.log", arguments))

        prefill = start("prefill", connected("kv_producer"))
        decode = start("decode", connected("kv_consumer"))
        alone = start("alone", VLLM)
        proxy = start("proxy", [PROXY, "--prefill", prefill.url, "--decode", decode.url])
        for server in (prefill, decode, alone, proxy):
            server.wait_until_up()
        yield types.SimpleNamespace(
            prefill=prefill, decode=decode, alone=alone, proxy=proxy, start=start
        )


@contextlib.contextmanager
def counting(decode):
    """Gives where the decode server's prompt tokens came from, and the bytes that it received."""

    def read():
        sources = ("local_compute", "local_cache_hit", "external_kv_transfer")
        counts = {s: decode.metric("prompt_tokens_by_source_total", source=s) for s in sources}
        return counts | {"bytes": decode.metric("kvferry_bytes_total", direction="receive")}

    before, change = read(), {}
    yield change
    change.update({name: value - before[name] for name, value in read().items()})


def check_hand_over(site, proxy, prompt, cached_blocks=0):
    with counting(site.decode) as counts:
        reply = proxy.complete(prompt=prompt)
    text = reply["choices"][0]["text"]
    assert text == site.alone.complete(prompt=prompt)["choices"][0]["text"]
    handed = reply["usage"]["prompt_tokens"] - 1
    assert counts == {
        "local_compute": 1,
        "local_cache_hit": cached_blocks * BLOCK_TOKENS,
        "external_kv_transfer": handed - cached_blocks * BLOCK_TOKENS,
        "bytes": (-(-handed // BLOCK_TOKENS) - cached_blocks) * BLOCK_BYTES,
    }
    return text


def wait_for_free_blocks(*servers):
    # Well within the 30 s after which an offer would expire.
    deadline = time.monotonic() + 15
    while any(server.metric("kv_cache_usage_perc") for server in servers):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def prefill_by_hand(site, prompt):
    params = {"do_remote_decode": True}
    reply = site.prefill.complete(prompt=prompt, max_tokens=1, kv_transfer_params=params)
    return reply["kv_transfer_params"]


def test_two_servers_write_what_one_does_and_decode_computes_one_prompt_token(site):
    assert "Marigold" in check_hand_over(site, site.proxy, story("Marigold"))
    wait_for_free_blocks(site.prefill, site.decode)


def test_a_second_turn_moves_only_what_decode_lacks(site):
    check_hand_over(site, site.proxy, story("Juniper"))
    longer = story("Juniper") + " by that name because the captain's garden is full of"
    check_hand_over(site, site.proxy, longer, cached_blocks=1)


def test_concurrent_chats_stream_what_one_server_does(site):
    def chat(server, name):
        messages = [{"role": "user", "content": story(name) + " what?"}]
        events = server.complete("/v1/chat/completions", messages=messages, stream=True)
        chunks = [json.loads(e[6:]) for e in events.split("\n\n") if e.startswith("data: {")]
        return "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)

    names = ["Aster", "Bramble", "Clover", "Dahlia", "Elder", "Fern"]
    with concurrent.futures.ThreadPoolExecutor(len(names)) as pool:
        with counting(site.decode) as counts:
            texts = list(pool.map(lambda name: chat(site.proxy, name), names))
        assert texts == list(pool.map(lambda name: chat(site.alone, name), names))
    assert all(texts)
    assert counts["local_compute"] == len(names)


def test_several_choices_share_one_transfer(site):
    before = site.decode.metric("kvferry_transfers_total")
    reply = site.proxy.complete(prompt=story("Heather"), n=3, temperature=0.5, max_tokens=4)
    assert len(reply["choices"]) == 3
    assert site.decode.metric("kvferry_transfers_total") == before + 1
    wait_for_free_blocks(site.prefill, site.decode)


def test_a_request_that_decode_turns_down_frees_the_prefill_blocks(site):
    body = {"model": MODEL, "prompt": story("Iris"), "max_tokens": 100_000}
    assert site.proxy.call("/v1/completions", body)[0] == 400
    wait_for_free_blocks(site.prefill)
    assert site.prefill.metric("kvferry_transfers_total", outcome="cancelled") > 0


def test_the_parameters_of_another_prompt_fail_the_request_and_poison_nothing(site):
    params = prefill_by_hand(site, story("Rose"))
    body = {"model": MODEL, "prompt": story("Mary"), "kv_transfer_params": params}
    assert site.decode.call("/v1/completions", body)[0] == 500
    assert "Mary" in check_hand_over(site, site.proxy, story("Mary"))


def test_the_proxy_of_the_nixl_connector_works_unchanged(site):
    if not (path := os.environ.get("KVFERRY_VLLM_NIXL_PROXY")):
        pytest.skip("set KVFERRY_VLLM_NIXL_PROXY to the path of vLLM's toy_proxy_server.py")
    arguments = [path]
    for kind, server in (("prefiller", site.prefill), ("decoder", site.decode)):
        arguments += [f"--{kind}-hosts", "127.0.0.1", f"--{kind}-ports", str(server.port)]
    proxy = site.start("nixl-proxy", arguments)
    proxy.wait_until_up()
    check_hand_over(site, proxy, story("Primrose"))
