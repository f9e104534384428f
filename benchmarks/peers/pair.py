"""One engine's two processes."""

import multiprocessing
import os
import sys
from multiprocessing.connection import Connection
from typing import Any

from engines import ENGINES, Setting
from workload import IN_FLIGHT, REQUESTS_PER_POOL, Case, Memory

TIMEOUT_S = 60


def _play(orders: Connection, setting: Setting, size: int, sender: bool) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    quiet = {"NIXL_LOG_LEVEL": "WARN", "MC_LOG_LEVEL": "ERROR"}
    os.environ.update(quiet | setting.environment | {"UCX_NET_DEVICES": "lo"})
    try:
        memory = Memory(size, gpu=setting.gpu, sender=sender)
        name = "prefill" if sender else "decode"
        engine = ENGINES[setting.engine](name, memory, setting.parameters)
        orders.send(engine.greeting())
        verbs: dict[str, Any] = {
            "meet": engine.meet,
            "move": lambda *lists: engine.move(*lists, write=sender),
            "verify": memory.verify,
        }
        while True:
            verb, *arguments = orders.recv()
            if verb == "serve":
                orders.send(None)
                engine.serve(orders.poll)
                orders.recv()
            else:
                orders.send(verbs[verb](*arguments))
    except EOFError:
        os._exit(0)
    except Exception as error:
        orders.send(RuntimeError(f"{type(error).__name__}: {error}"))


class Pair:
    """Raises RuntimeError if a process fails, dies or falls silent. `close` ends both."""

    def __init__(self, setting: Setting, pool_bytes: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._processes = []
        self._sides: dict[bool, Connection] = {}
        self._batches = 0
        for sender in (True, False):
            self._sides[sender], far_end = context.Pipe()
            arguments = (far_end, setting, pool_bytes, sender)
            self._processes.append(context.Process(target=_play, args=arguments, daemon=True))
            self._processes[-1].start()
            far_end.close()

    def connect(self) -> None:
        greetings = {sender: self._answer(sender) for sender in self._sides}
        for sender in self._sides:
            self._ask(sender, "meet", greetings[not sender])

    def rate(self, case: Case, seconds: float, *, write: bool) -> float:
        """In GB/s, the better of a batch of four requests and, if time is left, of a longer one."""
        first_s = self._batch(case, IN_FLIGHT, write=write) / IN_FLIGHT
        requests = min(int(seconds / first_s), REQUESTS_PER_POOL)
        if requests >= IN_FLIGHT:
            first_s = min(first_s, self._batch(case, requests, write=write) / requests)
        return case.request_bytes / first_s / 1e9

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()

    def _batch(self, case: Case, requests: int, *, write: bool) -> float:
        # Pages are shuffled anew, so what an earlier batch left cannot pass for this one.
        self._batches += 1
        blocks = {side: case.blocks(self._batches, requests, sender=side) for side in self._sides}
        self._ask(not write, "serve")
        seconds: float = self._ask(write, "move", case, blocks[write], blocks[not write])
        self._sides[not write].send("enough")
        self._ask(False, "verify", case, blocks[True], blocks[False])
        return seconds

    def _ask(self, sender: bool, *order: Any) -> Any:
        self._sides[sender].send(order)
        return self._answer(sender)

    def _answer(self, sender: bool) -> Any:
        if not self._sides[sender].poll(TIMEOUT_S):
            raise RuntimeError(f"a process did not answer within {TIMEOUT_S} s")
        try:
            answer = self._sides[sender].recv()
        except EOFError:
            raise RuntimeError("a process died") from None
        if isinstance(answer, Exception):
            raise answer
        return answer
