"""HTTP servers as child processes on loopback, for the tests of both engines."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request

# Taken before any test has run, since the engines write to the environment.
_ENVIRONMENT = os.environ | {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
}
JSON = {"Content-Type": "application/json"}
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_given_ports = set()


def free_port():
    """Below the ports that the system hands out, since a server binds it only much later."""
    while True:
        port = 10000 + int.from_bytes(os.urandom(2)) % 20000
        if port not in _given_ports:
            _given_ports.add(port)
            with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
                return port


class Server(contextlib.AbstractContextManager):
    headers = JSON

    def __init__(self, log_path, arguments, environment=None, port=None, python=sys.executable):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.was_up = False
        self._log_path = log_path
        with log_path.open("w") as log:
            self._process = subprocess.Popen(
                [python, *arguments, "--host", "127.0.0.1", "--port", str(self.port)],
                env=_ENVIRONMENT | (environment or {}),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def stop(self):
        self._process.terminate()

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def __exit__(self, *exception):
        self.stop()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(20)
        self.kill()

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
        request = urllib.request.Request(self.url + path, data, self.headers)
        try:
            with DIRECT.open(request, timeout=180) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()
