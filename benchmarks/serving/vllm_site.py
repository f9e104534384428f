"""vLLM's servers, behind `kvferry proxy`."""

import json
from typing import Any

import servers
from servers import Server, Setup, free_port

# NIXL makes a descriptor of each block of each layer, so large blocks suit it.
_OPTIONS = [
    *("--load-format", "dummy", "--worker-cls", "vllm_worker.Worker", "--block-size", "128"),
    *("--max-num-seqs", "16", "--max-num-batched-tokens", "8192", "--disable-uvicorn-access-log"),
    *("--kv-cache-memory-bytes", str(3 << 30), "--gpu-memory-utilization", "0.02"),
    "--compilation-config",
    '{"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 4, 16]}',
    *("--kernel-config", '{"enable_jit_warmup": false, "enable_cutedsl_warmup": false}'),
]
_ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}


class Site(servers.Site):
    PAIRS = ("kvferry", "nixl", "kvferry-tcp", "nixl-tcp", "kvferry-in-turn")
    PATH = "/v1/completions"
    CHECKED_TOKENS = 1

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._pairs: dict[str, list[Server]] = {}

    def body(self, prompt: list[int], salt: str, tokens: int, **options: Any) -> dict[str, Any]:
        greedy = {"temperature": 0, "ignore_eos": True, "max_tokens": tokens}
        return {"prompt": prompt, "cache_salt": salt, **greedy, **options}

    def words_with(self, event: dict[str, Any], earlier: list[str]) -> list[str]:
        return [*earlier, *event["choices"][0]["text"].split()]

    def likeliest_in(self, reply: dict[str, Any]) -> dict[str, float]:
        return dict(reply["choices"][0]["logprobs"]["top_logprobs"][-1])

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
                "kv_port": free_port(),
                "kv_connector_extra_config": {"transport": "tcp"} if tcp else {},
            }
            for_decode = ["--enable-trace-replay"]
        return [
            self._serve(
                f"{name}.{role}",
                ["--kv-transfer-config", json.dumps(connector | {"kv_role": role}), *options],
                environment | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())},
            )
            for role, options in (("kv_producer", []), ("kv_consumer", for_decode))
        ]

    def _serve(self, name: str, options: list[str], environment: dict[str, str]) -> Server:
        command = ["vllm.entrypoints.cli.main", "serve", str(self._folder / "model")]
        return self._run(
            name, [*command, *_OPTIONS, *options, *self._options], _ENVIRONMENT | environment
        )
