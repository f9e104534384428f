"""Real servers on one GPU: pairs behind `kvferry proxy`, against one server by itself.

In vLLM's batch-invariant mode, a result does not depend on how a prompt is cut into steps or on
what else runs. So a pair must give the single server's tokens and log-probabilities, bit for bit.
"""

import collections
import concurrent.futures
import contextlib
import importlib.util
import json
import os
import random
import shutil
import time

import pytest
import torch
from vllm.platforms import current_platform

import seeded_model
from seeded_model import TOKEN_BYTES
from servers import PROXY, Site, free_port

pytestmark = pytest.mark.skipif(
    not (current_platform.is_cuda() and torch.cuda.is_available()),
    reason="real servers need a GPU and a CUDA build of vLLM",
)

OFFER_TIMEOUT_S = 15
# Blocks that come back within this time did not wait for their offer to expire.
AT_ONCE_S = OFFER_TIMEOUT_S / 2
# Around the edges of both block sizes and of a prefill chunk.
LENGTHS = (1, 2, 16, 17, 18, 64, 65, 66, 500, 1024, 1025, 1026, 3000, 8000)
# Decoding runs in CUDA graphs. Compiling and warming up would only lengthen the start.
OPTIONS = [
    *("--served-model-name", "seeded", "--max-num-seqs", "16", "--max-num-batched-tokens", "1024"),
    *("--kv-cache-memory-bytes", str(1 << 29), "--gpu-memory-utilization", "0.02"),
    "--compilation-config",
    '{"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 4, 16]}',
    *("--kernel-config", '{"enable_jit_warmup": false, "enable_cutedsl_warmup": false}'),
]
OFFLOADING = {
    "kv_connector": "OffloadingConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"cpu_bytes_to_use": 1 << 28},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("servers")


@pytest.fixture(scope="module")
def site(folder):
    model = seeded_model.write(folder / "model", seed=1)
    copy = shutil.copytree(model, folder / "copy")
    other = seeded_model.write(folder / "other", seed=2)
    kv_ports = collections.defaultdict(free_port)

    with contextlib.closing(Site(folder)) as site:

        def serve(name, *options, model=model, block_size=16, **environment):
            command = ["-m", "vllm.entrypoints.cli.main", "serve", model, *OPTIONS, *options]
            site.start(name, [*command, "--block-size", str(block_size)], environment)

        def connected(
            role, prefill, connector="kvferry.vllm.KvFerryConnector", beside=None, **extra
        ):
            module, _, name = connector.rpartition(".")
            config = {
                "kv_connector": name,
                "kv_connector_module_path": module,
                "kv_role": role,
                "kv_port": kv_ports[prefill],
                "kv_connector_extra_config": extra,
            }
            if beside:
                both = {"connectors": [config, beside]}
                config = {"kv_connector": "MultiConnector", "kv_role": role}
                config["kv_connector_extra_config"] = both
            return f"--kv-transfer-config={json.dumps(config)}"

        def decode(name, *options, prefill="prefill", role="kv_consumer", transfer=None, **rest):
            serve(name, connected(role, prefill, **transfer or {}), *options, **rest)
            urls = ["--prefill", site.url_of(prefill), "--decode", site.url_of(name)]
            site.start(f"proxy to {name}", [*PROXY, *urls])
            return urls

        def adapters(side, **seeds):
            paths = {n: seeded_model.write_adapter(folder / f"{side}-{n}", seeds[n]) for n in seeds}
            return "--enable-lora", "--lora-modules", *(f"{n}={paths[n]}" for n in paths)

        fp8, guest = "--kv-cache-dtype=fp8", {"host_coordinator": False}
        serve("alone")
        serve("prefill", connected("kv_producer", "prefill", timeout=OFFER_TIMEOUT_S))
        serve("fp8 prefill", connected("kv_producer", "fp8 prefill"), fp8)
        urls = decode("decode", "--enable-trace-replay")
        site.start("proxy in turn", [*PROXY, *urls, "--in-turn"])
        decode("fp8 decode", fp8, prefill="fp8 prefill", block_size=32)
        serve(
            "lora prefill",
            connected("kv_producer", "lora prefill"),
            *adapters("p", same=1, other=1),
        )
        decode("lora decode", *adapters("d", same=1, other=2), prefill="lora prefill")
        serve("bf16 prefill", connected("kv_producer", "bf16 prefill", convert=True))
        decode("converting", fp8, prefill="bf16 prefill", transfer={"convert": True})
        serve("offloading", connected("kv_both", "prefill", beside=OFFLOADING, **guest))
        serve("history", connected("kv_both", "prefill", history=60, **guest))
        decode(
            "faulty",
            "--enable-trace-replay",
            transfer={"connector": "faulty_connector.FaultyConnector"},
        )
        decode("stranger", model=other)
        decode(
            "unlike",
            model=copy,
            block_size=64,
            role="kv_both",
            transfer={"transport": "ucx", **guest},
            VLLM_KV_CACHE_LAYOUT="BLHNC",
        )
        site["prefill"]  # a proxy does not wait for it
        yield site


@pytest.fixture
def draw(request):
    """Seeded by the test's name, so that no test finds another's prompts in a prefix cache."""
    return random.Random(request.node.name)


@pytest.fixture
def prompt(draw):
    return lambda length: draw.choices(range(3, seeded_model.VOCABULARY), k=length)


def in_parallel(function, arguments, at_once=16):
    with concurrent.futures.ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(function, arguments))


def continuations(server, prompts, at_once=1, **options):
    """Each prompt's next tokens, with the five likeliest at each step."""

    def continuation(prompt):
        choice = server.complete(prompt=prompt, logprobs=5, **options)["choices"][0]
        return choice["logprobs"]["tokens"], choice["logprobs"]["top_logprobs"]

    return in_parallel(continuation, prompts, at_once)


@contextlib.contextmanager
def counting(decode):
    """Gives where the decode server's prompt tokens came from, and the bytes that it received."""
    sources = {
        "computed": "local_compute",
        "cached": "local_cache_hit",
        "loaded": "external_kv_transfer",
    }

    def read():
        counts = {
            name: decode.metric("prompt_tokens_by_source_total", source=source)
            for name, source in sources.items()
        }
        return counts | {"bytes": decode.metric("kvferry_bytes_total", direction="receive")}

    before, change = read(), {}
    yield change
    change.update({name: value - before[name] for name, value in read().items()})


def check_hand_overs(site, prompts, decode="decode", proxy=None, at_once=1):
    """Returns how many tokens the decode server found in its prefix cache."""
    with counting(site[decode]) as counts:
        results = continuations(site[proxy or f"proxy to {decode}"], prompts, at_once)
    assert results == continuations(site["alone"], prompts, at_once)
    assert counts["computed"] == len(prompts)
    assert counts["loaded"] == sum(len(prompt) - 1 for prompt in prompts) - counts["cached"]
    assert counts["bytes"] == counts["loaded"] * TOKEN_BYTES
    return counts["cached"]


def are_free(*servers, within_s=AT_ONCE_S):
    """Whether every block comes back. vLLM empties its prefix cache only then."""
    deadline = time.monotonic() + within_s
    for server in servers:
        while not json.loads(server.call("/reset_prefix_cache", {})[1])["success"]:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.2)
    return True


def offer(site, prompt, prefill="prefill"):
    params = {"do_remote_decode": True}
    reply = site[prefill].complete(prompt=prompt, max_tokens=1, kv_transfer_params=params)
    return reply["kv_transfer_params"]


# What a single server gives


@pytest.mark.parametrize("decode", ["decode", "unlike"])
def test_a_pair_gives_a_single_servers_result_at_any_length(site, prompt, decode):
    assert check_hand_overs(site, [prompt(length) for length in LENGTHS], decode) == 0
    assert are_free(site["prefill"], site[decode])


def test_a_router_may_call_the_servers_in_turn(site, prompt):
    prompts = [prompt(length) for length in (1, 2, 17, 1026, 3000)]
    assert check_hand_overs(site, prompts, proxy="proxy in turn") == 0
    assert (
        check_hand_overs(site, [prompt(900) for _ in range(16)], "decode", "proxy in turn", 8) == 0
    )
    assert are_free(site["prefill"], site["decode"])


def test_a_healthy_start_warns_of_nothing_and_the_metrics_name_the_path(site, prompt):
    assert "coordinator" not in site["prefill"].log()
    check_hand_overs(site, [prompt(100)])
    path = "mapped/gpu" if current_platform.is_cuda() else "mapped/host"
    assert site["decode"].metric("kvferry_bytes_total", path=path) > 0


def test_one_lost_token_would_show(site, prompt):
    prompts = [prompt(length) for length in (18, 65, 500)]
    with counting(site["faulty"]) as counts:
        results = continuations(site["proxy to faulty"], prompts)
    assert counts["computed"] == len(prompts)
    wanted = continuations(site["alone"], prompts)
    assert all(ours != theirs for ours, theirs in zip(results, wanted, strict=True))
    # Without a load, the same server agrees.
    assert continuations(site["faulty"], prompts, cache_salt="fresh") == wanted


def test_only_what_the_prefix_cache_lacks_travels(site, prompt):
    first = prompt(1000)
    assert check_hand_overs(site, [first]) == 0
    assert check_hand_overs(site, [first + prompt(300)]) == 992
    assert check_hand_overs(site, [first[:100] + prompt(300)]) == 96
    assert check_hand_overs(site, [first[:512]]) == 496
    assert check_hand_overs(site, [first[:513]]) == 512
    assert are_free(site["prefill"], site["decode"])


@pytest.mark.parametrize("decode", ["decode", "unlike"])
def test_concurrent_requests_keep_their_own_caches(site, draw, prompt, decode):
    system = prompt(320)
    prompts = [draw.choice(([], system)) + prompt(draw.randrange(20, 2500)) for _ in range(48)]
    assert check_hand_overs(site, prompts, decode, at_once=16) <= len(prompts) * len(system)
    assert are_free(site["prefill"], site[decode])


def streamed(server, tokens, chat=False, **options):
    """All that a stream says, however its tokens were grouped into events."""
    if chat:
        messages = [{"role": "user", "content": seeded_model.text_of(tokens)}]
        options |= {"path": "/v1/chat/completions", "messages": messages}
        options |= {"logprobs": True, "top_logprobs": 5}
    else:
        options |= {"prompt": tokens, "logprobs": 5}
    *events, last = server.events(
        return_token_ids=True, stream_options={"include_usage": True}, **options
    )
    assert len({event["id"] for event in events}) == 1
    said = collections.defaultdict(list, usage=last["usage"])
    for (choice,) in (event["choices"] for event in events):
        parts = choice | choice.get("delta", {}) | (choice.get("logprobs") or {})
        said["text"] += choice.get("text") or choice.get("delta", {}).get("content") or ""
        for key, value in parts.items():
            if isinstance(value, list):
                said[key] += value
            elif value and key in ("role", "finish_reason", "stop_reason"):
                said[key].append(value)
    return said


def once_early(site, prompt, decode):
    """The proxy, once it knows that the decode server can be given a first token."""
    prefill, _, proxy = site["prefill"], site[decode], site[f"proxy to {decode}"]
    for _ in range(20):
        before = prefill.metric("generation_tokens_total")
        proxy.events(prompt=prompt(20))
        if prefill.metric("generation_tokens_total") == before + 2:
            return proxy
    raise AssertionError("the proxy never asks the prefill server for a first token")


@pytest.fixture
def early(site, prompt):
    return once_early(site, prompt, "decode")


def test_a_decode_server_that_would_begin_otherwise_goes_on_from_the_token_sent(site, prompt):
    """The faulty one loses a token of these short prompts. Its own reply may also come first."""
    proxy, forced = once_early(site, prompt, "faulty"), 0
    for tokens in (prompt(3) for _ in range(12)):
        result, own = streamed(proxy, tokens), continuations(proxy, [tokens])[0][0]
        assert len(result["tokens"]) == result["usage"]["completion_tokens"] == 16
        if result["tokens"] != own:
            forced += 1
            assert result["tokens"][0] == streamed(site["alone"], tokens)["tokens"][0] != own[0]
    assert forced
    assert are_free(site["prefill"], site["faulty"])


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"temperature": 1, "seed": 5, "top_p": 0.9, "frequency_penalty": 1, "min_tokens": 4},
        {"max_tokens": 1},
        {"max_tokens": 2},
    ],
    ids=str,
)
def test_a_stream_is_a_single_servers(site, early, prompt, chat, sampling):
    prompts = [prompt(length) for length in (1, 18, 100, 1025, 1500)]
    with counting(site["decode"]) as counts:
        results = in_parallel(lambda tokens: streamed(early, tokens, chat, **sampling), prompts)
    assert counts["computed"] == len(prompts)
    assert results == [streamed(site["alone"], tokens, chat, **sampling) for tokens in prompts]


def test_a_stop_string_may_begin_in_the_first_token(site, early, prompt):
    for words in (1, 2, 3):
        tokens = prompt(100)
        stop = seeded_model.text_of(streamed(site["alone"], tokens)["token_ids"][:words])
        result = streamed(early, tokens, stop=stop)
        assert result["finish_reason"] == ["stop"]
        assert result == streamed(site["alone"], tokens, stop=stop)
    assert are_free(site["prefill"], site["decode"])


def test_a_sampled_stream_goes_on_from_its_first_token(site, early, prompt):
    tokens = prompt(100)
    results = [streamed(early, [n, *tokens], temperature=1) for n in range(3, 9)]
    for n, result in zip(range(3, 9), results, strict=True):
        first, *_ = result["token_ids"]
        _, (second, *_) = continuations(site["alone"], [[n, *tokens, first]], max_tokens=1)[0]
        assert second.items() <= result["top_logprobs"][1].items()


def test_the_decode_server_begins_with_the_token_that_it_is_given(site, prompt):
    tokens = prompt(100)
    params = offer(site, tokens) | {"first_token": 77}
    result = streamed(site["decode"], tokens, kv_transfer_params=params)
    wanted = streamed(site["alone"], [*tokens, 77], max_tokens=15)
    assert result["token_ids"] == [77, *wanted["token_ids"]]
    assert result["top_logprobs"][1:] == wanted["top_logprobs"]


def test_an_fp8_pair_comes_close_to_a_local_prefill(site, prompt):
    """vLLM's FP8 attention is not batch-invariant."""
    prompts, decode = [prompt(length) for length in (18, 65, 500, 3000)], site["fp8 decode"]
    assert are_free(site["fp8 prefill"])
    with counting(decode) as counts:
        results = continuations(site["proxy to fp8 decode"], prompts)
    assert counts["bytes"] == sum(len(prompt) - 1 for prompt in prompts) * TOKEN_BYTES // 2
    local = continuations(decode, prompts, cache_salt="fresh")
    for (tokens, likeliest), (_, wanted) in zip(results, local, strict=True):
        assert wanted[0].get(tokens[0]) == pytest.approx(likeliest[0][tokens[0]], abs=0.2)
    assert are_free(site["fp8 prefill"], decode)


def test_a_bfloat16_prefill_converted_to_fp8_comes_close_to_a_local_one(site, prompt):
    def likeliest(server, tokens):
        reply = server.complete(prompt=tokens, logprobs=20, max_tokens=1)
        return reply["choices"][0]["logprobs"]["top_logprobs"][0]

    prompts = [prompt(length) for length in (18, 65, 500, 3000)]
    assert are_free(site["bf16 prefill"])
    with counting(site["converting"]) as counts:
        results = [likeliest(site["proxy to converting"], tokens) for tokens in prompts]
    assert counts["bytes"] == sum(len(prompt) - 1 for prompt in prompts) * TOKEN_BYTES // 2
    for tokens, result in zip(prompts, results, strict=True):
        wanted = likeliest(site["fp8 decode"], tokens)
        for token in sorted(wanted, key=wanted.get)[-3:]:
            assert result.get(token) == pytest.approx(wanted[token], abs=0.4)


@pytest.mark.parametrize(("p", "d"), [("prefill", "offloading"), ("offloading", "decode")])
def test_a_server_may_offload_as_well(site, prompt, p, d):
    site.start(f"{p} to {d}", [*PROXY, "--prefill", site[p].url, "--decode", site[d].url])
    prompts = [prompt(length) for length in (18, 500, 3000)]
    assert check_hand_overs(site, prompts, d, proxy=f"{p} to {d}") == 0


@pytest.mark.parametrize("stream", [False, True])
def test_the_next_turn_of_a_session_fetches_the_reply(site, prompt, stream):
    prefill, name = site["unlike"], f"proxy to history {stream}"
    site.start(name, [*PROXY, "--prefill", prefill.url, "--decode", site["history"].url])
    first, options = prompt(100), {"max_tokens": 100, "session_id": "chat"}
    if stream:
        reply = streamed(site[name], first, **options)
    else:
        (reply,) = site[name].complete(prompt=first, return_token_ids=True, **options)["choices"]
    turn = [first + reply["token_ids"] + prompt(30)]
    with counting(prefill) as counts:
        result = continuations(site[name], turn, session_id="chat")
    assert counts["computed"] == 1 + 30
    assert result == continuations(site["alone"], turn)


def test_the_proxy_of_the_nixl_connector_works_unchanged(site, prompt):
    if not (path := os.environ.get("KVFERRY_VLLM_NIXL_PROXY")):
        pytest.skip("set KVFERRY_VLLM_NIXL_PROXY to the path of vLLM's toy_proxy_server.py")
    arguments = [path]
    for kind, name in (("prefiller", "prefill"), ("decoder", "decode")):
        arguments += [f"--{kind}-hosts", "127.0.0.1", f"--{kind}-ports", str(site[name].port)]
    site.start("nixl proxy", arguments)
    assert check_hand_overs(site, [prompt(100)], proxy="nixl proxy") == 0


def test_vllms_router_works_unchanged(site, prompt):
    if importlib.util.find_spec("vllm_router") is None:
        pytest.skip("vllm-router is not installed")
    arguments = ["-m", "vllm_router.launch_router", "--vllm-pd-disaggregation"]
    arguments += ["--prefill", site["prefill"].url, "--decode", site["decode"].url]
    arguments += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    site.start("router", arguments)
    assert check_hand_overs(site, [prompt(100), prompt(1026)], proxy="router") == 0
    assert are_free(site["prefill"], site["decode"])


# What must be refused


def test_a_server_with_other_weights_gets_nothing(site, prompt):
    stranger = site["stranger"]
    assert site["proxy to stranger"].ask(prompt=prompt(100))[0] == 500
    assert "model differs" in stranger.log()
    assert are_free(site["prefill"], stranger)


def test_an_adapter_is_known_by_the_weights_that_a_server_has_loaded(site, folder, prompt):
    prefill, decode, proxy = (
        site[n] for n in ("lora prefill", "lora decode", "proxy to lora decode")
    )
    prompts = [prompt(length) for length in (18, 500)]
    with counting(decode) as counts:
        results = continuations(proxy, prompts, model="same")
    assert counts["computed"] == len(prompts)
    assert results == continuations(decode, prompts, model="same", cache_salt="fresh")
    assert results != continuations(decode, prompts)
    assert proxy.ask(prompt=prompt(100), model="other")[0] == 500
    assert "another prompt, adapter" in decode.log()
    assert are_free(prefill, decode)
    # vLLM has evicted it for the other, and will read these new weights.
    seeded_model.write_adapter(folder / "d-same", seed=2)
    with counting(decode) as counts:
        status = proxy.ask(prompt=prompt(100), model="same")[0]
    assert status == 500 or counts["computed"] == 100


def test_weights_are_not_reloaded_under_their_old_tag(site, prompt):
    stranger, prompts = site["stranger"], [prompt(20)]
    before = continuations(stranger, prompts)
    assert stranger.call("/collective_rpc", {"method": "reload_weights"})[0] == 500
    assert "which weights a reload brings" in stranger.log()
    assert continuations(stranger, prompts) == before


def test_the_parameters_of_another_prompt_fail_the_request_and_poison_nothing(site, prompt):
    asked = prompt(100)
    assert site["decode"].ask(prompt=asked, kv_transfer_params=offer(site, prompt(100)))[0] == 500
    assert check_hand_overs(site, [asked]) == 0


# Blocks come back


def test_an_offer_holds_its_blocks_until_it_is_taken(site, prompt):
    asked = prompt(100)
    params = offer(site, asked)
    assert not are_free(site["prefill"], within_s=0.5)
    site["decode"].complete(prompt=asked, kv_transfer_params=params)
    assert are_free(site["prefill"])


def test_several_choices_share_one_transfer(site, prompt):
    with counting(site["decode"]) as counts:
        reply = site["proxy to decode"].complete(prompt=prompt(100), n=3, temperature=0.5)
    assert len(reply["choices"]) == 3
    assert counts["bytes"] == 99 * TOKEN_BYTES
    assert are_free(site["prefill"], site["decode"])


def test_a_list_of_prompts_leaves_no_offer_behind(site, prompt):
    prompts = [prompt(100) for _ in range(3)]
    pair, alone = (site[name].complete(prompt=prompts) for name in ("proxy to decode", "alone"))
    assert pair["choices"] == alone["choices"]
    assert are_free(site["prefill"], site["decode"])


def test_a_request_that_decode_turns_down_frees_the_prefill_blocks(site, prompt):
    assert site["proxy to decode"].ask(prompt=prompt(100), max_tokens=100_000)[0] == 400
    assert are_free(site["prefill"])


def test_clients_that_hang_up_on_the_proxy_free_their_blocks_at_once(site, early, draw, prompt):
    def hang_up(case):
        early.hang_up(case[1] ** 4 * 0.2, prompt=case[0], max_tokens=4000, stream=True)

    in_parallel(hang_up, [(prompt(draw.randrange(20, 1500)), draw.random()) for _ in range(32)], 4)
    assert are_free(site["prefill"], site["decode"])


def test_clients_that_hang_up_leak_no_block_and_disturb_nobody(site, draw, prompt):
    proxy, decode = site["proxy to decode"], site["decode"]

    def on_the_proxy(case):
        return proxy.hang_up(case[1] ** 4 * 0.5, prompt=case[0], max_tokens=4000)

    def around_the_load(case):
        params = offer(site, case[0])
        return decode.hang_up(
            case[1] * 0.05, prompt=case[0], max_tokens=4000, kv_transfer_params=params
        )

    def cases():
        return [(prompt(draw.randrange(200, 3000)), draw.random()) for _ in range(48)]

    bystanders = [prompt(draw.randrange(20, 2500)) for _ in range(24)]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        aborts = [pool.submit(in_parallel, f, cases(), 4) for f in (on_the_proxy, around_the_load)]
        results = continuations(proxy, bystanders, at_once=2)
    assert all(all(abort.result()) for abort in aborts)
    assert results == continuations(site["alone"], bystanders, at_once=16)
    # An offer whose request never reached the decode server has to expire.
    assert are_free(site["prefill"], decode, within_s=OFFER_TIMEOUT_S + AT_ONCE_S)
    assert check_hand_overs(site, bystanders, at_once=16) == 0


# Servers die. These come last.


def test_a_load_from_a_server_that_died_with_its_coordinator_does_not_wait(site, prompt):
    prefill, decode, asked = site["lora prefill"], site["lora decode"], prompt(100)
    params = offer(site, asked, "lora prefill")
    prefill.kill()
    time.sleep(1)
    assert decode.ask(prompt=asked, kv_transfer_params=params)[0] == 500
    assert "the prefill server is gone" in decode.log()


def test_another_decode_server_takes_over_from_a_dead_one(site, prompt):
    urls = [site.url_of(name) for name in ("unlike", "decode")]
    site.start("proxy to both", [*PROXY, "--prefill", site.url_of("prefill"), "--decode", *urls])
    proxy = site["proxy to both"]
    site["unlike"].kill()
    prompts = [prompt(100) for _ in range(4)]
    assert continuations(proxy, prompts, at_once=4) == continuations(site["alone"], prompts)
