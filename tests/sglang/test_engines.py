"""Real servers of SGLang and of vLLM on one GPU, paired both ways by `kvferry proxy`.

The engines' kernels differ. So SGLang rates each reply in a prefill of its own, within a tolerance
that a control exceeds, in which one token of the cache is zeroed.
"""

import concurrent.futures
import contextlib
import http.client
import json
import os
import pathlib
import re
import select

import pytest

import checkpoints
from fleet import HAS_GPU, Fleet, Reply, assert_all_is_freed, distance, rate, until
from processes import free_port

VLLM_PYTHON = os.environ.get("KVFERRY_VLLM_PYTHON")
pytestmark = pytest.mark.skipif(
    not (HAS_GPU and VLLM_PYTHON), reason="needs a GPU, and vLLM in KVFERRY_VLLM_PYTHON"
)

TOLERANCE = 0.15
KINDS = ("dense", "mla")
WAYS = ("sglang to vllm", "vllm to sglang")
LENGTHS = (1, 2, 17, 64, 65, 513, 1500)
_GREEDY = {"model": "seeded", "temperature": 0, "max_tokens": 8, "ignore_eos": True}
_VLLM = [
    *("--served-model-name", "seeded", "--max-num-seqs", "16", "--max-num-batched-tokens", "1024"),
    *("--gpu-memory-utilization", "0.02", "--kv-cache-memory-bytes", str(1 << 28)),
    *("--enforce-eager", "--worker-cls", "quick_worker.Worker"),
    *("--kernel-config", '{"enable_jit_warmup": false, "enable_cutedsl_warmup": false}'),
]
_VLLM_ENVIRONMENT = {
    "PYTHONPATH": f"{os.environ.get('PYTHONPATH')}:{pathlib.Path(__file__).parent}/../vllm/real",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """All have the coordinator that the first hosts. A vLLM server both prefills and decodes."""
    folder = tmp_path_factory.mktemp("engines")
    shared = {"coordinator": f"127.0.0.1:{free_port()}"}
    transfer = {"kv_connector": "KvFerryConnector", "kv_connector_module_path": "kvferry.vllm"}
    transfer |= {"kv_role": "kv_both", "kv_connector_extra_config": shared | {"timeout": 120}}
    with contextlib.closing(Fleet(folder)) as fleet:

        def proxy(name, **servers):
            command = ["-m", "kvferry", "proxy"]
            for role, server in servers.items():
                engine = "vllm" if "vllm" in server else "sglang"
                command += [f"--{role}", fleet.url_of(server), f"--{role}-engine", engine]
            fleet.start(name, command)

        for kind in KINDS:
            model = checkpoints.write(folder / kind, kind)
            command = ["-m", "vllm.entrypoints.cli.main", "serve", str(model), *_VLLM]
            command.append(f"--kv-transfer-config={json.dumps(transfer)}")
            fleet.start(f"{kind} vllm", command, _VLLM_ENVIRONMENT, VLLM_PYTHON)
            hosts = {"host_coordinator": kind == KINDS[0]}
            fleet.serve(f"{kind} prefill", model, mode="prefill", kvferry=shared | hosts)
            radix = ["--page-size", "64", "--disaggregation-decode-enable-radix-cache"]
            fleet.serve(f"{kind} decode", model, *radix, mode="decode", kvferry=shared)
            proxy(f"{kind} sglang to vllm", prefill=f"{kind} prefill", decode=f"{kind} vllm")
            proxy(f"{kind} vllm to sglang", prefill=f"{kind} vllm", decode=f"{kind} decode")
            proxy(f"{kind} sglang to sglang", prefill=f"{kind} prefill", decode=f"{kind} decode")
        proxy("strangers", prefill="dense vllm", decode="mla decode")
        fleet["dense prefill"]
        yield fleet


@pytest.fixture
def servers(fleet, kind):
    """Afterwards, none may hold a page."""
    yield (named := {role: fleet[f"{kind} {role}"] for role in ("prefill", "decode", "vllm")})
    assert_all_is_freed(named["prefill"], named["decode"])
    until(lambda: metric(named["vllm"], "kv_cache_usage_perc") == 0)


def metric(server, name, label=""):
    lines = re.findall(rf"^vllm:{name}{{.*{label}.*}} (\S+)$", server.call("/metrics")[1], re.M)
    return sum(map(float, lines))


def ask(server, path="/v1/completions", **body):
    status, text = server.call(path, _GREEDY | body)
    assert status == 200, text
    return text if body.get("stream") else json.loads(text)["choices"][0]


def token_of(word):
    return int(word.strip().removeprefix("w"))


def complete(server, tokens, **body):
    found = ask(server, prompt=tokens, logprobs=20, **body)["logprobs"]
    likeliest = [
        {token_of(w): figure for w, figure in top.items()} for top in found["top_logprobs"]
    ]
    return Reply([token_of(word) for word in found["tokens"]], likeliest)


@pytest.mark.parametrize("way", [*WAYS, "sglang to sglang"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_pair_is_as_close_as_its_kernels_allow(
    fleet, servers, kind, way, prompt, record_property
):
    def gap(tokens, **body):
        reply = complete(fleet[f"{kind} {way}"], tokens, **body)
        return distance(reply, rate(servers["prefill"], tokens, reply.tokens))

    def loaded():
        return metric(servers["vllm"], "prompt_tokens_by_source_total", "external_kv_transfer")

    prompts, before = [prompt(length) for length in LENGTHS], loaded()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        gaps = list(pool.map(gap, prompts))
    # vLLM could have prefilled by itself.
    expected = before + (sum(LENGTHS) - len(LENGTHS)) * way.endswith("vllm")
    until(lambda: loaded() == expected)
    gaps.append(gap(prompts[-1][:1000] + prompt(30)))
    probe = "sent" if way.endswith("vllm") else "full"
    control = gap(prompt(12), custom_params={"probe": probe})
    record_property("distances", gaps)
    record_property("controls", [control])
    assert max(gaps) <= TOLERANCE < control


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", ["dense"])
def test_streams_and_chats_have_the_same_reply(fleet, servers, kind, way, prompt):
    proxy, tokens = fleet[f"{kind} {way}"], prompt(40)
    text = " ".join(f"w{token}" for token in tokens)
    *events, done, _ = ask(proxy, prompt=text, stream=True).split("\n\n")
    streamed = "".join(json.loads(event[6:])["choices"][0]["text"] for event in events)
    assert done == "data: [DONE]"

    messages = [{"role": "user", "content": text}]
    chat = ask(proxy, "/v1/chat/completions", messages=messages, logprobs=True, top_logprobs=20)
    entries = chat["logprobs"]["content"]
    likeliest = [{token_of(t["token"]): t["logprob"] for t in e["top_logprobs"]} for e in entries]
    reply = Reply([token_of(entry["token"]) for entry in entries], likeliest)
    assert distance(reply, rate(servers["prefill"], tokens, reply.tokens)) <= TOLERANCE
    # A stream shows no figures, but each of its tokens must be as good as the likeliest.
    rated = rate(servers["prefill"], tokens, [token_of(word) for word in streamed.split()])
    assert len(rated.tokens) == _GREEDY["max_tokens"]
    for token, figures in zip(rated.tokens, rated.likeliest, strict=True):
        assert figures[token] >= max(figures.values()) - 2 * TOLERANCE


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", ["dense"])
def test_clients_that_hang_up_or_are_turned_down_leave_nothing(fleet, servers, kind, way, prompt):
    proxy = fleet[f"{kind} {way}"]
    for number in range(12):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", proxy.port)) as client:
            body = json.dumps(_GREEDY | {"prompt": prompt(1500), "stream": bool(number % 2)})
            client.request("POST", "/v1/completions", body)
            select.select([client.sock], [], [], number / 200)
    # Only the decode server is given the length.
    status, _ = proxy.call("/v1/completions", _GREEDY | {"prompt": prompt(90), "max_tokens": 10**6})
    assert status == 400


@pytest.mark.parametrize("kind", ["dense"])
def test_another_model_is_refused(fleet, servers, kind, prompt):
    fleet["mla decode"]
    status, text = fleet["strangers"].call("/v1/completions", _GREEDY | {"prompt": prompt(40)})
    assert status == 500
    assert re.search("model differs.*rotary=halves/128.*rotary=neighbours/64", text)


@pytest.mark.parametrize("body", [{"n": 2}, {"prompt": [[5], [6]]}, {"echo": True, "logprobs": 0}])
def test_what_an_sglang_decode_server_cannot_do_is_refused(fleet, body):
    proxy = fleet["dense vllm to sglang"]
    status, text = proxy.call("/v1/completions", _GREEDY | {"prompt": [5]} | body)
    assert (status, "takes one prompt" in text) == (400, True)
