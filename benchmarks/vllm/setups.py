"""The servers that the benchmark compares, as child processes on loopback."""

import contextlib
import dataclasses
import json
import os
import pathlib
import signal
import socket
import subprocess
import sys
from typing import Any

import tokenizers

VOCABULARY = 32768
NAMES = ("single", "kvferry", "nixl", "kvferry-tcp", "nixl-tcp", "kvferry-in-turn")

_MODEL = {
    "architectures": ["MistralForCausalLM"],
    "model_type": "mistral",
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 16384,
    "rope_theta": 1e6,
    "sliding_window": None,
    "tie_word_embeddings": False,
}
# NIXL makes a descriptor of each block of each layer, so large blocks suit it.
_OPTIONS = [
    *("--load-format", "dummy", "--worker-cls", "seeded_weights.Worker", "--block-size", "128"),
    *("--max-num-seqs", "16", "--max-num-batched-tokens", "8192", "--disable-uvicorn-access-log"),
    *("--kv-cache-memory-bytes", str(3 << 30), "--gpu-memory-utilization", "0.02"),
    "--compilation-config",
    '{"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 4, 16]}',
    *("--kernel-config", '{"enable_jit_warmup": false, "enable_cutedsl_warmup": false}'),
]
_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}


@dataclasses.dataclass
class Server:
    url: str
    process: "subprocess.Popen[bytes]"


@dataclasses.dataclass
class Setup:
    name: str
    servers: list[Server]
    """The last takes the requests."""
    decode: Server | None = None


class Site(contextlib.AbstractContextManager["Site"]):
    def __init__(self, folder: pathlib.Path, changes: dict[str, Any], options: list[str]) -> None:
        """`changes` are to the model's configuration, and `options` go to `vllm serve`."""
        self._folder = folder
        self._options = options
        self._servers: list[Server] = []
        self._pairs: dict[str, list[Server]] = {}
        _write_model(folder / "model", _MODEL | changes)

    def __exit__(self, *exception: object) -> None:
        for server in self._servers:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.process.pid, signal.SIGKILL)
        for server in self._servers:
            server.process.wait()

    def start(self, name: str) -> Setup:
        if name == "single":
            return Setup(name, [self._serve(name, [], {})])
        pair = name.removesuffix("-in-turn")
        if pair not in self._pairs:
            self._pairs[pair] = self._start_pair(pair)
        prefill, decode = self._pairs[pair]
        command = ["kvferry", "proxy", "--prefill", prefill.url, "--decode", decode.url]
        if name != pair or name.startswith("nixl"):
            command.append("--in-turn")
        return Setup(name, [prefill, decode, self._run(f"{name}.proxy", command, {})], decode)

    def _start_pair(self, name: str) -> list[Server]:
        tcp, environment, for_decode = name.endswith("-tcp"), {}, []
        if name.startswith("nixl"):
            connector: dict[str, Any] = {"kv_connector": "NixlConnector"}
            # Without the second, NIXL's reads within one GPU go through the host.
            environment = (
                {"UCX_TLS": "tcp,cuda_copy,self"}
                if tcp
                else {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on"}
            )
        else:
            connector = {
                "kv_connector": "KvFerryConnector",
                "kv_connector_module_path": "kvferry.vllm",
                "kv_port": _free_port(),
                "kv_connector_extra_config": {"transport": "tcp"} if tcp else {},
            }
            for_decode = ["--enable-trace-replay"]
        return [
            self._serve(
                f"{name}.{role}",
                ["--kv-transfer-config", json.dumps(connector | {"kv_role": role}), *options],
                environment | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(_free_port())},
            )
            for role, options in (("kv_producer", []), ("kv_consumer", for_decode))
        ]

    def _serve(self, name: str, options: list[str], environment: dict[str, str]) -> Server:
        command = ["vllm.entrypoints.cli.main", "serve", str(self._folder / "model")]
        return self._run(name, [*command, *_OPTIONS, *options, *self._options], environment)

    def _run(self, name: str, command: list[str], environment: dict[str, str]) -> Server:
        port = _free_port()
        paths = filter(None, [os.environ.get("PYTHONPATH"), os.path.dirname(__file__)])
        with (self._folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", *command, "--host", "127.0.0.1", "--port", str(port)],
                env=os.environ
                | _ENVIRONMENT
                | environment
                | {"PYTHONPATH": os.pathsep.join(paths)},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._servers.append(Server(f"http://127.0.0.1:{port}", process))
        return self._servers[-1]


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _write_model(folder: pathlib.Path, config: dict[str, Any]) -> None:
    """Each token is one word."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    words = {f"w{token}": token for token in range(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "w2"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
