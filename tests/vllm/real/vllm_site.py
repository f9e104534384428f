"""Starts `vllm serve` and `kvferry proxy` processes by name."""

import collections
import contextlib
import json

from servers import PROXY, Server, free_port

GUEST = {"host_coordinator": False}
# Decoding runs in CUDA graphs. Compiling and warming up would only lengthen the start.
_OPTIONS = [
    *("--served-model-name", "seeded", "--max-num-seqs", "16", "--max-num-batched-tokens", "1024"),
    *("--gpu-memory-utilization", "0.02", "--worker-cls", "quick_worker.Worker"),
    "--compilation-config",
    '{"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 4, 16]}',
    *("--kernel-config", '{"enable_jit_warmup": false, "enable_cutedsl_warmup": false}'),
]


class Site:
    """Looking a server up starts it, with those that it needs, and waits until they answer."""

    def __init__(self, folder):
        self.folder = folder
        self.model = None
        self._ports = collections.defaultdict(free_port)
        self._recipes = {}
        self._servers = {}

    def add(self, name, arguments, environment=None, needs=()):
        self._recipes[name] = arguments, environment, needs

    def serve(self, name, *options, model=None, block_size=16, cache_bytes=1 << 29, **environment):
        command = ["-m", "vllm.entrypoints.cli.main", "serve", model or self.model, *_OPTIONS]
        if block_size:
            command += ["--block-size", str(block_size)]
        if cache_bytes:
            command += ["--kv-cache-memory-bytes", str(cache_bytes)]
        self.add(name, [*command, *options], environment)

    def connected(
        self, role, host, connector="kvferry.vllm.KvFerryConnector", beside=None, **extra
    ):
        """The option for a server whose coordinator is that of the server `host`."""
        module, _, name = connector.rpartition(".")
        config = {
            "kv_connector": name,
            "kv_connector_module_path": module,
            "kv_role": role,
            "kv_port": self._ports[host, "coordinator"],
            "kv_load_failure_policy": extra.pop("policy", "fail"),
            "kv_connector_extra_config": extra,
        }
        if beside:
            both = {"connectors": [config, beside]}
            config = {"kv_connector": "MultiConnector", "kv_role": role}
            config["kv_connector_extra_config"] = both
        return f"--kv-transfer-config={json.dumps(config)}"

    def proxy(self, name, prefill, *decode, options=()):
        urls = [f"http://127.0.0.1:{self._ports[server]}" for server in (prefill, *decode)]
        command = [*PROXY, "--prefill", urls[0], "--decode", *urls[1:], *options]
        self.add(name, command, needs=(prefill, *decode))

    def start_all(self):
        """Side by side."""
        for name in self._recipes:
            self._start(name)

    def __getitem__(self, name):
        if name not in self._servers or not self._servers[name].was_up:
            for server in [self._start(each) for each in (*self._recipes[name][2], name)]:
                server.wait_until_up()
        return self._servers[name]

    def close(self):
        with contextlib.ExitStack() as stack:
            for server in self._servers.values():
                stack.push(server).stop()

    def _start(self, name):
        if name not in self._servers:
            arguments, environment, _ = self._recipes[name]
            log = self.folder / f"{name}.log"
            self._servers[name] = Server(log, arguments, environment, self._ports[name])
        return self._servers[name]
