"""Real SGLang servers on loopback, and how their replies are compared."""

import concurrent.futures
import dataclasses
import importlib.util
import itertools
import json
import math
import os
import pathlib
import pkgutil
import secrets
import sys
import time

import tomllib
import torch

import processes
from processes import free_port

HAS_GPU = torch.cuda.is_available()
_HERE = pathlib.Path(__file__).parent
_OPTIONS = [
    *("--served-model-name", "seeded", "--max-running-requests", "16", "--random-seed", "1"),
    *("--max-total-tokens", "32768", "--chunked-prefill-size", "512"),
    *("--sampling-backend", "pytorch", "--grammar-backend", "none", "--skip-server-warmup"),
    *("--sleep-on-idle", "--disable-prefill-cuda-graph"),
]
_ON_GPU = [
    *("--attention-backend", "triton", "--mem-fraction-static", "0.95"),
    *("--cuda-graph-bs-decode", "1", "4", "16", "--disable-flashinfer-autotune"),
]
_ON_CPU = ["--device", "cpu", "--attention-backend", "torch_native", "--disable-decode-cuda-graph"]
# Importing the other models takes as long as all the rest of a start.
_MODELS = {"deepseek_v2", "gemma2", "llama", "llama_eagle", "mistral", "nemotron_h"}
_SIZES = ("--tp-size", "--pp-size")
GREEDY = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
ADMIN_KEY = "of-the-tests"


class _Server(processes.Server):
    headers = processes.JSON | {"Authorization": f"Bearer {ADMIN_KEY}"}


class Fleet:
    """Servers that start side by side. Looking one up by its name waits until it answers."""

    def __init__(self, folder):
        self._folder = folder
        self._servers = {}
        self.bootstrap_ports = {}
        self.metrics_ports = {}
        _declare_plugins(folder)
        models = pathlib.Path(importlib.util.find_spec("sglang").origin).parent / "srt/models"
        others = {module.name for module in pkgutil.iter_modules([models])} - _MODELS
        self._environment = {
            "PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(_HERE), str(folder)]),
            "SGLANG_DISABLED_MODEL_ARCHS": ",".join(others),
            "SGLANG_HOST_IP": "127.0.0.1",
        }

    def __getitem__(self, name):
        if not (server := self._servers[name]).was_up:
            server.wait_until_up()
        return server

    def url_of(self, name):
        return self._servers[name].url

    def close(self):
        for server in self._servers.values():
            server.kill()

    def start(self, name, arguments, environment=None, python=sys.executable):
        log_path = self._folder / f"{name}.log"
        self._servers[name] = _Server(log_path, arguments, environment, python=python)

    def serve(self, name, model, *options, mode=None, gpu=HAS_GPU, kvferry=None, **environment):
        """`kvferry` has the back end's options."""
        command = ["-m", "sglang.launch_server", "--model-path", str(model), *_OPTIONS]
        command += ["--nccl-port", str(free_port()), *(_ON_GPU if gpu else _ON_CPU)]
        if not gpu:
            environment |= {"CUDA_VISIBLE_DEVICES": "", "SGLANG_FORCE_FUSED_OP_BACKEND": "torch"}
            environment |= {"SGLANG_NCCL_SO_PATH": "none", "TORCHDYNAMO_DISABLE": "1"}
            environment["SGLANG_MAMBA_CONV_DTYPE"] = "float32"
            # Without a list of cores for each rank, each needs a NUMA node.
            ranks = math.prod(int(n) for o, n in itertools.pairwise(options) if o in _SIZES)
            environment["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(
                [f"0-{os.cpu_count() - 1}"] * ranks
            )
        if mode is not None:
            port = self.bootstrap_ports.setdefault(name, free_port())
            command += ["--disaggregation-mode", mode, "--disaggregation-bootstrap-port", str(port)]
            command += ["--disaggregation-transfer-backend", "kvferry"]
            environment["KVFERRY_SGLANG_OPTIONS"] = json.dumps(kvferry or {})
        if mode == "decode":
            command += ["--disaggregation-decode-retraction-backup", "cpu_tensor"]
        self.start(name, [*command, *options], self._environment | environment)

    def room_at(self, prefill, room=None):
        """What a router adds to a request."""
        room = 1 + secrets.randbits(62) if room is None else room
        port = self.bootstrap_ports[prefill]
        return {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": room}

    def hand_over(self, prefill, decode, prompt, room=None, **options):
        """Calls both servers as a router does, and gives the decode server's reply."""
        options |= self.room_at(prefill, room)
        with concurrent.futures.ThreadPoolExecutor() as pool:
            prefilling = pool.submit(generate, self[prefill], prompt, **options)
            reply = generate(self[decode], prompt, **options)
            prefilling.result()
        return reply


def _declare_plugins(folder):
    """As pip would, since the tests take kvferry from its build folder."""
    project = tomllib.loads((_HERE / "../../pyproject.toml").read_text())["project"]
    entries = project["entry-points"]["sglang.srt.plugins"]
    entries |= {name: f"{name}_plugin:register" for name in ("cpu", "probe")}
    for name, target in entries.items():
        (info := folder / f"{name}-0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 0\n")
        (info / "entry_points.txt").write_text(f"[sglang.srt.plugins]\n{name} = {target}\n")


class Refused(Exception):
    pass


@dataclasses.dataclass
class Reply:
    tokens: list[int]
    likeliest: list[dict[int, float]]
    """Log-probabilities, at each of the tokens."""


def body_of(prompt, probe=None, sampling=None, **others):
    sampling = GREEDY | (sampling or {}) | ({"custom_params": {"probe": probe}} if probe else {})
    logprobs = {"return_logprob": True, "top_logprobs_num": 20}
    return {"input_ids": prompt, "sampling_params": sampling, **logprobs, **others}


def _meta_info(server, body):
    status, text = server.call("/generate", body)
    if status != 200:
        raise Refused(text)
    info = json.loads(text)["meta_info"]
    if info["finish_reason"]["type"] == "abort":
        raise Refused(info["finish_reason"]["message"])
    return info


def _figures(rows):
    return [{token: figure for figure, token, _ in row} for row in rows]


def generate(server, prompt, **options):
    info = _meta_info(server, body_of(prompt, **options))
    tokens = [token for _, token, _ in info["output_token_logprobs"]]
    return Reply(tokens, _figures(info["output_top_logprobs"]))


def rate(server, prompt, tokens):
    """What a server makes of each of a reply's tokens in one prefill, with no hand-over."""
    one = {"max_new_tokens": 1}
    body = body_of(prompt + tokens, sampling=one, logprob_start_len=len(prompt) - 1)
    body["cache_salt"] = secrets.token_hex()
    return Reply(tokens, _figures(_meta_info(server, body)["input_top_logprobs"][1:]))


def distance(ours, theirs):
    """The most by which the three highest log-probabilities differ, until the tokens do."""
    assert len(ours.likeliest) == len(theirs.likeliest) == len(ours.tokens) > 0
    most = 0.0
    for step, (own, other) in enumerate(zip(ours.likeliest, theirs.likeliest, strict=True)):
        for token in sorted(other, key=other.get)[-3:]:
            most = max(most, abs(own.get(token, -100) - other[token]))
        if ours.tokens[step] != theirs.tokens[step]:
            break
    return most


def tokens_held(server):
    """With the requests that hold none yet."""
    total = 0
    for load in json.loads(server.call("/v1/loads")[1])["loads"]:
        queues = [n for name, n in load["disaggregation"].items() if name.endswith("queue_reqs")]
        total += load["num_used_tokens"] + load["num_waiting_reqs"] + sum(queues)
    return total


def until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"it was not so within {seconds} s"
        time.sleep(0.05)


def assert_all_is_freed(*servers, seconds=20):
    """A flush needs an idle server, which also stops if a page is missing from its pool."""
    for server in servers:
        until(lambda server=server: server.call("/flush_cache", {})[0] == 200, seconds)
        until(lambda server=server: tokens_held(server) == 0, seconds)
