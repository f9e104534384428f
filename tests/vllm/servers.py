"""Real vLLM servers and proxies, as child processes on loopback."""

import contextlib
import http.client
import json
import os
import pathlib
import select

from prometheus_client.parser import text_string_to_metric_families

import processes
from processes import JSON, free_port

__all__ = ["PROXY", "Server", "free_port"]

# Servers import the connectors and the worker of the tests from there.
_PLUGINS = pathlib.Path(__file__).parent / "real"
PROXY = ("-m", "kvferry", "proxy")
_ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(_PLUGINS)])),
    "VLLM_BATCH_INVARIANT": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    # For /reset_prefix_cache and /collective_rpc.
    "VLLM_SERVER_DEV_MODE": "1",
}
_GREEDY = {"model": "seeded", "temperature": 0, "max_tokens": 16, "ignore_eos": True}


class Server(processes.Server):
    def __init__(self, log_path, arguments, environment=None, port=None):
        super().__init__(log_path, arguments, _ENVIRONMENT | (environment or {}), port)

    def ask(self, path="/v1/completions", **body):
        return self.call(path, _GREEDY | body)

    def hang_up(self, after_s, **body):
        """Asks for a completion and leaves. Returns whether that was before the reply."""
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        ) as client:
            client.request("POST", "/v1/completions", json.dumps(_GREEDY | body), JSON)
            return not select.select([client.sock], [], [], after_s)[0]

    def complete(self, path="/v1/completions", **body):
        status, text = self.ask(path, **body)
        assert status == 200, text
        return text if body.get("stream") else json.loads(text)

    def events(self, path="/v1/completions", **body):
        """Of a streamed reply, less the closing one."""
        *events, done, rest = self.complete(path, stream=True, **body).split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def metric(self, name, **labels):
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.call("/metrics")[1])
            for sample in family.samples
            if sample.name == f"vllm:{name}" and labels.items() <= sample.labels.items()
        )
