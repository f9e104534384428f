"""NIXL and Mooncake behind one interface, and the settings to try them with."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from workload import IN_FLIGHT, Case, Indices, Memory


class Engine(Protocol):
    def greeting(self) -> Any:
        """What the other process needs in order to reach this one's memory."""

    def meet(self, greeting: Any) -> None: ...

    def move(self, case: Case, local: Indices, remote: Indices, *, write: bool) -> float:
        """Moves each row of blocks as a request. The seconds returned leave out all preparation."""

    def serve(self, until: Callable[[float], bool]) -> None:
        """Lets the other process move bytes. `until` waits for so many seconds for its end."""


class Nixl:
    """Each side polls on its one thread, so that no progress thread competes for a core."""

    def __init__(self, name: str, memory: Memory, parameters: dict[str, str]) -> None:
        from nixl_cu13._api import nixl_agent, nixl_agent_config

        self._agent = nixl_agent(name, nixl_agent_config(enable_prog_thread=False, backends=[]))
        self._agent.create_backend("UCX", parameters)
        self._kind = "VRAM" if memory.gpu else "DRAM"
        self._address = memory.address
        self._agent.register_memory([(memory.address, memory.size, 0, "")], self._kind)

    def greeting(self) -> Any:
        return self._agent.get_agent_metadata(), self._address

    def meet(self, greeting: Any) -> None:
        metadata, self._peer_address = greeting
        self._peer = self._agent.add_remote_agent(metadata)

    def move(self, case: Case, local: Indices, remote: Indices, *, write: bool) -> float:
        agent = self._agent
        here = self._prepare("", self._address, case)
        there = self._prepare(self._peer, self._peer_address, case)
        # This call merges adjacent blocks.
        handles = [
            agent.make_prepped_xfer("WRITE" if write else "READ", here, mine, there, theirs)
            for mine, theirs in zip(local.astype(np.int32), remote.astype(np.int32), strict=True)
        ]
        waiting, running = deque(handles), deque[Any]()
        start = time.perf_counter()
        while waiting or running:
            if waiting and len(running) < IN_FLIGHT:
                handle = waiting.popleft()
                state = agent.transfer(handle)
            else:
                handle = running.popleft()
                state = agent.check_xfer_state(handle)
            if state == "PROC":
                running.append(handle)
            elif state != "DONE":
                raise RuntimeError("a transfer failed")
        seconds = time.perf_counter() - start
        for handle in (*handles, here, there):
            handle.release()
        return seconds

    def serve(self, until: Callable[[float], bool]) -> None:
        while not until(0):
            for _ in range(1000):
                self._agent.get_new_notifs()

    def _prepare(self, agent: str, address: int, case: Case) -> Any:
        blocks = np.zeros((case.planes * case.pool_pages, 3), np.uint64)
        blocks[:, 0] = address + np.arange(len(blocks)) * case.block_bytes
        blocks[:, 1] = case.block_bytes
        return self._agent.prep_xfer_dlist(agent, blocks, self._kind)


class Mooncake:
    """Makes batch calls from `threads` threads, which share the requests in flight. A call spins
    until it is done, so on few cores one thread may beat the four of SGLang's connector."""

    def __init__(self, name: str, memory: Memory, parameters: dict[str, str]) -> None:
        from mooncake.engine import TransferEngine

        self._engine = TransferEngine()
        self._threads = int(parameters["threads"])
        self._address = memory.address
        self._check(self._engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""))
        self._check(self._engine.register_memory(memory.address, memory.size))

    def greeting(self) -> Any:
        return f"127.0.0.1:{self._engine.get_rpc_port()}", self._address

    def meet(self, greeting: Any) -> None:
        self._peer, self._peer_address = greeting

    def move(self, case: Case, local: Indices, remote: Indices, *, write: bool) -> float:
        engine = self._engine
        call = engine.batch_transfer_sync_write if write else engine.batch_transfer_sync_read
        step = IN_FLIGHT // self._threads
        batches = [
            self._merge(case, local[i : i + step].ravel(), remote[i : i + step].ravel())
            for i in range(0, len(local), step)
        ]
        with ThreadPoolExecutor(self._threads) as threads:
            start = time.perf_counter()
            for status in threads.map(lambda lists: call(self._peer, *lists), batches):
                self._check(status)
            return time.perf_counter() - start

    def serve(self, until: Callable[[float], bool]) -> None:
        while not until(1):
            pass

    def _merge(self, case: Case, local: Indices, remote: Indices) -> list[list[int]]:
        """Addresses and lengths of the runs of blocks that are adjacent on both sides."""
        starts = np.flatnonzero(np.r_[True, (np.diff(local) != 1) | (np.diff(remote) != 1)])
        return [
            (self._address + local[starts] * case.block_bytes).tolist(),
            (self._peer_address + remote[starts] * case.block_bytes).tolist(),
            (np.diff(starts, append=len(local)) * case.block_bytes).tolist(),
        ]

    @staticmethod
    def _check(status: int) -> None:
        if status != 0:
            raise RuntimeError(f"Mooncake returned {status}")


@dataclass(frozen=True)
class Setting:
    engine: str
    name: str
    # A setting for TCP also counts within one machine.
    tcp: bool
    gpu: bool = False
    environment: dict[str, str] = field(default_factory=dict)
    parameters: dict[str, str] = field(default_factory=dict)


ENGINES: dict[str, Callable[[str, Memory, dict[str, str]], Engine]] = {
    "NIXL": Nixl,
    "Mooncake": Mooncake,
}

_UNGUARDED = {"ucx_error_handling_mode": "none"}
_MOONCAKE = {
    "MC_FORCE_TCP": "1",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_SLICE_SIZE": str(1 << 20),
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65536",
    "MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER": "65536",
    "MC_TCP_ADMISSION_TIMEOUT_MS": "30000",
}

SETTINGS = [
    Setting("NIXL", "no peer error handling", tcp=False, parameters=_UNGUARDED),
    Setting(
        "NIXL",
        "shared memory with large segments",
        tcp=False,
        environment={"UCX_TLS": "posix,self", "UCX_MM_SEG_SIZE": "63k"},
        parameters=_UNGUARDED,
    ),
    Setting("NIXL", "TCP", tcp=True, environment={"UCX_TLS": "tcp"}),
    Setting(
        "NIXL",
        "TCP with large segments",
        tcp=True,
        environment={
            "UCX_TLS": "tcp",
            "UCX_TCP_TX_SEG_SIZE": "128k",
            "UCX_TCP_RX_SEG_SIZE": "128k",
        },
        parameters=_UNGUARDED,
    ),
    Setting(
        "NIXL",
        "cuda_ipc with gets",
        tcp=False,
        gpu=True,
        environment={"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on"},
    ),
    Setting(
        "Mooncake",
        "TCP, four threads",
        tcp=True,
        environment=_MOONCAKE,
        parameters={"threads": "4"},
    ),
    Setting(
        "Mooncake",
        "TCP, one thread, 16 lanes",
        tcp=True,
        environment=_MOONCAKE | {"MC_TCP_LANES_PER_PEER": "16"},
        parameters={"threads": "1"},
    ),
]
