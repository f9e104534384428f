"""Real vLLM servers and proxies, as child processes on loopback."""

import contextlib
import http.client
import json
import os
import pathlib
import select
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

# Servers import the connectors and the worker of the tests from there.
_PLUGINS = pathlib.Path(__file__).parent / "real"
PROXY = ("-m", "kvferry", "proxy")
# Taken before any test has run, since vLLM's configuration writes to the environment.
_ENVIRONMENT = os.environ | {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(_PLUGINS)])),
    "PYTHONUNBUFFERED": "1",
    "VLLM_BATCH_INVARIANT": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    # For /reset_prefix_cache and /collective_rpc.
    "VLLM_SERVER_DEV_MODE": "1",
}
_JSON = {"Content-Type": "application/json"}
_GREEDY = {"model": "seeded", "temperature": 0, "max_tokens": 16, "ignore_eos": True}
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Server(contextlib.AbstractContextManager):
    def __init__(self, log_path, arguments, environment=None, port=None):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.was_up = False
        self._log_path = log_path
        with log_path.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, *arguments, "--host", "127.0.0.1", "--port", str(self.port)],
                env=_ENVIRONMENT | (environment or {}),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def kill(self):
        os.killpg(self._process.pid, signal.SIGKILL)

    def stop(self):
        self._process.terminate()

    def __exit__(self, *exception):
        self.stop()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(20)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def log(self):
        return self._log_path.read_text(errors="replace")

    def wait_until_up(self, seconds=600):
        deadline = time.monotonic() + seconds
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                self.call("/version")  # any answer will do
                self.was_up = True
                return
            time.sleep(0.1)
        raise AssertionError(f"the server did not start:\n{self.log()[-8000:]}")

    def call(self, path, body=None):
        """The status and the text of the reply."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, _JSON)
        try:
            with _DIRECT.open(request, timeout=120) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def ask(self, path="/v1/completions", **body):
        return self.call(path, _GREEDY | body)

    def hang_up(self, after_s, **body):
        """Asks for a completion and leaves. Returns whether that was before the reply."""
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        ) as client:
            client.request("POST", "/v1/completions", json.dumps(_GREEDY | body), _JSON)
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
