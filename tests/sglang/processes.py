"""HTTP servers as child processes on loopback."""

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

# Taken before any test has run, since SGLang writes to the environment.
_ENVIRONMENT = os.environ | {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
}
ADMIN_KEY = "of-the-tests"
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    """Below the ports that the system hands out, since a server binds it only much later."""
    while True:
        port = 10000 + int.from_bytes(os.urandom(2)) % 20000
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


class Server:
    def __init__(self, log_path, command, environment):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._log_path = log_path
        self._is_up = False
        with log_path.open("w") as log:
            self._process = subprocess.Popen(
                [*command, "--host", "127.0.0.1", "--port", str(self.port)],
                env=_ENVIRONMENT | environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def log(self):
        return self._log_path.read_text(errors="replace")

    def wait_until_up(self, seconds=600):
        deadline = time.monotonic() + seconds
        while not self._is_up:
            alive = self._process.poll() is None and time.monotonic() < deadline
            assert alive, f"the server did not start:\n{self.log()[-4000:]}"
            try:
                self._is_up = bool(self.call("/any-answer-will-do"))
            except OSError:
                time.sleep(0.1)

    def call(self, path, body=None):
        """The status and the text of the reply."""
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {ADMIN_KEY}"}
        request = urllib.request.Request(self.url + path, data, headers)
        try:
            with DIRECT.open(request, timeout=180) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()


class Site:
    """Servers that start side by side. Looking one up by its name waits until it answers."""

    def __init__(self, log_folder):
        self._log_folder = log_folder
        self._servers = {}

    def start(self, name, arguments, environment=None, python=sys.executable):
        log_path = self._log_folder / f"{name}.log"
        self._servers[name] = Server(log_path, [python, *arguments], environment or {})

    def url_of(self, name):
        return self._servers[name].url

    def __getitem__(self, name):
        self._servers[name].wait_until_up()
        return self._servers[name]

    def close(self):
        for server in self._servers.values():
            server.kill()
