"""The servers that the benchmark compares, as child processes on loopback."""

import abc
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
_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}


@dataclasses.dataclass
class Server:
    url: str
    process: "subprocess.Popen[bytes]"
    ready_path: str = "/health"


@dataclasses.dataclass
class Setup:
    name: str
    servers: list[Server]
    """The last takes the requests."""
    decode: Server | None = None
    """If it could prefill too, so that its metrics must show that it has not."""


class Site(contextlib.AbstractContextManager["Site"]):
    """One engine's servers."""

    PAIRS: tuple[str, ...]
    PATH: str
    CHECKED_TOKENS: int
    """The length of the shortest reply that ends with a token of the decode server's."""

    def __init__(self, folder: pathlib.Path, changes: dict[str, Any], options: list[str]) -> None:
        """`changes` are to the model's configuration, and `options` go to each server."""
        self._folder = folder
        self._options = options
        self._servers: list[Server] = []
        _write_model(folder / "model", _MODEL | changes)

    def __exit__(self, *exception: object) -> None:
        for server in self._servers:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.process.pid, signal.SIGKILL)
        for server in self._servers:
            server.process.wait()

    @abc.abstractmethod
    def start(self, name: str) -> Setup: ...

    @abc.abstractmethod
    def body(self, prompt: list[int], salt: str, tokens: int, **options: Any) -> dict[str, Any]:
        """Of a greedy request. The options are `stream` and `logprobs`, a count."""

    @abc.abstractmethod
    def words_with(self, event: dict[str, Any], earlier: list[str]) -> list[str]:
        """A stream's tokens so far."""

    @abc.abstractmethod
    def likeliest_in(self, reply: dict[str, Any]) -> dict[str, float]:
        """At the last token."""

    def _run(self, name: str, command: list[str], environment: dict[str, str]) -> Server:
        port = free_port()
        paths = filter(
            None, [os.environ.get("PYTHONPATH"), os.path.dirname(__file__), str(self._folder)]
        )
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


def free_port() -> int:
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
