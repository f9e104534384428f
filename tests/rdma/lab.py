"""Nodes in processes that take themselves for separate machines, and the cables between them."""

import ctypes
import json
import logging
import multiprocessing
import os
import resource
import subprocess
import time
import uuid
import zlib
from pathlib import Path

import numpy as np

import kvferry as kf

PROGRAMS = Path(os.environ["KVFERRY_BUILD_DIR"], "bin")
HOST = "10.1.0.1"
RDMA = "ucx/rc_verbs"
TOKENS, TOKEN_BYTES = 1024, 4096
CANARY = 0xA5A5
PATIENCE_S = 60
CLONE_NEWNS, CLONE_NEWIPC, CLONE_NEWPID, CLONE_NEWNET = 1 << 17, 1 << 27, 1 << 29, 1 << 30
MS_BIND, MS_PRIVATE_TREE = 0x1000, 0x44000

libc = ctypes.CDLL(None, use_errno=True)


def call(function, *arguments):
    if function(*arguments) != 0:
        raise OSError(ctypes.get_errno(), function.__name__)


def run(command):
    return subprocess.run(command.split(), check=True, text=True, stdout=subprocess.PIPE).stdout


def until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def shape(rail, how):
    """Applies netem's `how` to both ends of a rail. The ports stay up."""
    for end in ("prefill", "decode"):
        run(f"tc qdisc replace dev {end}{rail} root netem limit 10000 {how}")


def bytes_on(rail):
    """From prefill to decode."""
    return int(Path(f"/sys/class/net/decode{rail}/statistics/rx_bytes").read_text())


def become_machine(devices, container):
    """Hides all other RDMA devices. A container keeps this machine's identity and shared memory."""
    call(libc.unshare, CLONE_NEWNS | (0 if container else CLONE_NEWIPC))
    call(libc.mount, None, b"/", None, MS_PRIVATE_TREE, None)
    if not container:
        call(libc.mount, b"none", b"/proc", b"proc", 0, None)
        boot = Path(f"/run/tmp/boot-{uuid.uuid4()}")
        boot.write_text(f"{uuid.uuid4()}\n")
        call(libc.mount, bytes(boot), b"/proc/sys/kernel/random/boot_id", None, MS_BIND, None)
    kept = {
        Path("/dev/infiniband", verbs.name): os.stat(f"/dev/infiniband/{verbs.name}")
        for verbs in Path("/sys/class/infiniband_verbs").glob("uverbs*")
        if (verbs / "ibdev").read_text().strip() in devices
    }
    call(libc.mount, b"none", b"/dev/infiniband", b"tmpfs", 0, None)
    for path, status in kept.items():
        os.mknod(path, status.st_mode, status.st_rdev)
        path.chmod(0o666)


def contents(request, tokens):
    random = np.random.default_rng(zlib.crc32(request.encode()))
    return random.integers(0, 1 << 16, (2, 2, tokens, 4, 128), np.uint16)


class Inside(logging.Handler):
    """What a process can be asked to do."""

    def __init__(self):
        super().__init__(logging.WARNING)
        self.heard, self.transfers = [], {}
        logging.getLogger("kvferry").addHandler(self)

    def emit(self, record):
        self.heard.append(record.getMessage())

    def warnings(self):
        return "\n".join(self.heard)

    def enter(self, devices, container, variables):
        become_machine(devices, container)
        os.environ.update(variables)

    def join_network(self, name):
        with open(f"/run/netns/{name}") as network:
            call(libc.setns, network.fileno(), CLONE_NEWNET)
        call(libc.mount, b"none", b"/sys", b"sysfs", 0, None)

    def hide_rdma_devices(self):
        call(libc.mount, b"none", b"/sys/class/infiniband", b"tmpfs", 0, None)

    def show_rdma_devices(self):
        call(libc.umount, b"/sys/class/infiniband")

    def limit_locked_memory(self, limit_bytes):
        """Root may ignore the limit by a capability. This keeps its access to the files."""
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit_bytes, limit_bytes))
        header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        call(libc.capset, header, sets)

    def coordinate(self):
        self.coordinator = kf.Coordinator(f"{HOST}:0", insecure=True)
        return self.coordinator.address

    def start(self, kind, coordinator, **options):
        self.pool = np.full((2, 2, TOKENS, 4, 128), CANARY, np.uint16)
        cache = kf.KvCache(self.pool, axes="layer kv slot head dim")
        usual = {"listen": f"{HOST}:0", "compression": "off", "lease": 8, "staging_bytes": 4 << 20}
        self.node = getattr(kf, kind)(cache, coordinator, "m", insecure=True, **usual | options)

    def send(self, request, tokens):
        self.pool[:, :, :tokens] = contents(request, tokens)
        self.transfers[request] = self.node.send(request, range(tokens), timeout=40)

    def receive(self, request, tokens, first_slot=0):
        self.wipe()
        slots = range(first_slot, first_slot + tokens)
        self.transfers[request] = self.node.receive(request, slots, timeout=40)

    def end(self, request):
        """The path, or the error."""
        try:
            self.transfers[request].wait()
        except kf.TransferError as error:
            return f"{error.code.name}: {error}"
        return self.transfers[request].report.path

    def cancel(self, request):
        self.transfers[request].cancel(wait=True)

    def wipe(self):
        self.pool.fill(CANARY)

    def holds(self, request, tokens):
        """Those tokens, and nothing else."""
        right = np.array_equal(self.pool[:, :, :tokens], contents(request, tokens))
        return right and bool((self.pool[:, :, tokens:] == CANARY).all())

    def close(self):
        self.node.close()

    def launch(self, *arguments):
        program = [PROGRAMS / "kvferry", *map(str, arguments)]
        self.program = subprocess.Popen(
            program, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )

    def outcome(self):
        """The program's status, output and errors."""
        output, errors = self.program.communicate()
        return self.program.returncode, output, errors


def obey(pipe):
    inside = Inside()
    while True:
        name, arguments, options = pipe.recv()
        try:
            pipe.send(getattr(inside, name)(*arguments, **options))
        except Exception as error:
            pipe.send(RuntimeError(repr(error)))


class Process:
    """Has the methods of `Inside`, and runs them in a child."""

    def __init__(self, apart):
        self.pipe, theirs = multiprocessing.Pipe()
        self.child = multiprocessing.get_context("fork").Process(target=obey, args=(theirs,))
        with open("/proc/self/ns/pid") as own:
            call(libc.unshare, CLONE_NEWPID if apart else 0)
            self.child.start()
            call(libc.setns, own.fileno(), CLONE_NEWPID)
        theirs.close()

    def __getattr__(self, name):
        def ask(*arguments, **options):
            self.pipe.send((name, arguments, options))
            assert self.pipe.poll(PATIENCE_S), f"{name} hangs"
            if isinstance(answer := self.pipe.recv(), Exception):
                raise answer
            return answer

        return ask

    def signal(self, number):
        os.kill(self.child.pid, number)

    def kill(self):
        self.child.kill()
        self.child.join()

    def read(self, file):
        return Path(f"/proc/{self.child.pid}", file).read_text()

    def pinned_bytes(self):
        return int(self.read("status").split("VmPin:")[1].split()[0]) << 10

    def descriptors(self):
        return [os.readlink(entry) for entry in Path(f"/proc/{self.child.pid}/fd").iterdir()]

    def listening_addresses(self):
        rows = run("ss --no-header --listening --tcp --numeric --processes").splitlines()
        return [row.split()[3] for row in rows if f"pid={self.child.pid}," in row]


def connected_queue_pairs(device):
    """Closed ones stay: UCX frees them at an event that Soft-RoCE never sends."""
    pairs = json.loads(run(f"rdma -j resource show qp link {device}/1"))
    return sum(pair["type"] == "RC" and pair["state"] == "RTS" for pair in pairs)


class Lab:
    def __init__(self):
        self.processes, self.requests = [], 0
        self.coordinator = self.process().coordinate()

    def process(self, devices=(), container=False, **variables):
        self.processes.append(process := Process(apart=not container))
        process.enter(devices, container, variables)
        return process

    def node(self, side, rails=(0,), variables=(), **options):
        process = self.process([f"{side}{rail}" for rail in rails], **dict(variables))
        process.start("Sender" if side == "prefill" else "Receiver", self.coordinator, **options)
        return process

    def pair(self, **options):
        return self.node("prefill", **options), self.node("decode", **options)

    def begin(self, prefill, decode, tokens=TOKENS):
        self.requests += 1
        request = f"request {self.requests}"
        decode.receive(request, tokens)
        prefill.send(request, tokens)
        return request

    def finish(self, prefill, decode, request, tokens=TOKENS):
        """Checks every byte, and returns the path."""
        path = decode.end(request)
        assert ":" not in path + prefill.end(request), path
        assert decode.holds(request, tokens)
        return path

    def move(self, prefill, decode, tokens=TOKENS):
        return self.finish(prefill, decode, self.begin(prefill, decode, tokens), tokens)

    def interrupt(self, prefill, decode, rail=0):
        """Begins a request, and returns when some of it has crossed a rail that has been slowed."""
        before = bytes_on(rail)
        request = self.begin(prefill, decode)
        until(lambda: bytes_on(rail) > before + TOKENS * TOKEN_BYTES // 16)
        return request

    def close(self):
        for process in self.processes:
            process.kill()
        for row in run("tc qdisc show").splitlines():
            if "netem" in row:
                run(f"tc qdisc del dev {row.split()[4]} root")
        run("ip link set decode0 up")
        run("ip link set decode1 mtu 4200")
        run("ip address replace 10.2.0.1/24 dev prefill0")
