"""Real vLLM servers on the CPU, and proxies, as child processes on loopback."""

import contextlib
import json
import os
import pathlib
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

PROXY = pathlib.Path(__file__).parents[2] / "examples" / "vllm_proxy.py"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# In float32, how a prompt is cut into steps is too slight a difference to change a greedy choice.
VLLM = [
    *("-m", "vllm.entrypoints.openai.api_server", "--model", MODEL, "--dtype", "float32"),
    *("--enforce-eager", "--max-model-len", "512", "--max-num-seqs", "4", "--block-size", "32"),
    *("--kv-cache-memory-bytes", "200M", "--gpu-memory-utilization", "0.1"),
]
_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Server(contextlib.AbstractContextManager):
    def __init__(self, log_path, arguments):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._log_path = log_path
        with log_path.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, *arguments, "--host", "127.0.0.1", "--port", str(self.port)],
                env=os.environ | _ENVIRONMENT,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __exit__(self, *exception):
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(20)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def wait_until_up(self, seconds=900):
        deadline = time.monotonic() + seconds
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                self.call("/health")
                return
            time.sleep(0.5)
        raise AssertionError(f"the server did not start:\n{self._log_path.read_text()[-8000:]}")

    def call(self, path, body=None):
        """The status and the text of the reply."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        try:
            with _DIRECT.open(request, timeout=200) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def complete(self, path="/v1/completions", **body):
        status, text = self.call(path, {"model": MODEL, "temperature": 0, "max_tokens": 16} | body)
        assert status == 200, text
        return text if body.get("stream") else json.loads(text)

    def metric(self, name, **labels):
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.call("/metrics")[1])
            for sample in family.samples
            if sample.name == f"vllm:{name}" and labels.items() <= sample.labels.items()
        )
