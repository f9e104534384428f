"""SGLang's servers, behind its own router."""

import importlib.util
import pathlib
import pkgutil
from typing import Any

import servers
from servers import Server, Setup, free_port

_OPTIONS = [
    *("--load-format", "dummy", "--max-running-requests", "16", "--chunked-prefill-size", "8192"),
    *("--max-total-tokens", "24576", "--mem-fraction-static", "0.99", "--random-seed", "1"),
    *("--cuda-graph-bs-decode", "1", "4", "16", "--disable-prefill-cuda-graph"),
    *("--grammar-backend", "none", "--log-level-http", "warning"),
]
# By default the first token waits for the second.
_DECODE = ["--disaggregation-decode-first-token-stream", "admission"]
_PLUGINS = {"kvferry": "kvferry.sglang:register", "seeded": "seeded_weights:sglang_plugin"}


class Site(servers.Site):
    """A pair's name ends with its page size."""

    PAIRS = ("kvferry-1", "nixl-1", "kvferry-64", "nixl-64")
    PATH = "/generate"
    CHECKED_TOKENS = 2

    def body(self, prompt: list[int], salt: str, tokens: int, **options: Any) -> dict[str, Any]:
        greedy = {"temperature": 0, "ignore_eos": True, "max_new_tokens": tokens}
        if count := options.pop("logprobs", 0):
            options |= {"return_logprob": True, "top_logprobs_num": count}
        return {"input_ids": prompt, "sampling_params": greedy, **options}

    def words_with(self, event: dict[str, Any], earlier: list[str]) -> list[str]:
        return [str(token) for token in event["output_ids"]]

    def likeliest_in(self, reply: dict[str, Any]) -> dict[str, float]:
        figures = reply["meta_info"]["output_top_logprobs"][-1]
        return {str(token): figure for figure, token, _ in figures}

    def start(self, name: str) -> Setup:
        if name == "single":
            return Setup(name, [self._serve(name, [])])
        backend, page_size = name.split("-")
        port = str(free_port())
        common = ["--disaggregation-transfer-backend", backend, "--page-size", page_size]
        common += ["--disaggregation-bootstrap-port", port]
        prefill, decode = (
            self._serve(f"{name}.{mode}", ["--disaggregation-mode", mode, *common, *own])
            for mode, own in (("prefill", []), ("decode", _DECODE))
        )
        command = [
            *("sglang_router.launch_router", "--pd-disaggregation", "--log-level", "warn"),
            *("--prefill", prefill.url, port, "--decode", decode.url),
            *("--worker-startup-check-interval", "1", "--disable-retries"),
            *("--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())),
        ]
        router = self._run(f"{name}.router", command, {})
        router.ready_path = "/readiness"
        return Setup(name, [prefill, decode, router])

    def _serve(self, name: str, options: list[str]) -> Server:
        for plugin, target in _PLUGINS.items():
            (info := self._folder / f"{plugin}-0.dist-info").mkdir(exist_ok=True)
            (info / "METADATA").write_text(f"Name: {plugin}\nVersion: 0\n")
            (info / "entry_points.txt").write_text(f"[sglang.srt.plugins]\n{plugin} = {target}\n")
        command = ["sglang.launch_server", "--model-path", str(self._folder / "model")]
        command += ["--nccl-port", str(free_port()), *_OPTIONS, *options, *self._options]
        own = {"SGLANG_HOST_IP": "127.0.0.1", "SGLANG_DISABLED_MODEL_ARCHS": _other_models()}
        return self._run(name, command, own)


def _other_models() -> str:
    """Importing them takes as long as all the rest of a start."""
    spec = importlib.util.find_spec("sglang")
    if spec is None or spec.origin is None:
        raise RuntimeError("SGLang is not installed")
    models = pkgutil.iter_modules([str(pathlib.Path(spec.origin).parent / "srt/models")])
    return ",".join({model.name for model in models} - {"llama", "mistral"})
