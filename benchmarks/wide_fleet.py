#!/usr/bin/env python3
"""Times a warm pair's transfers while new peers connect to its sender, and once many are idle.

The sender, the warm receiver and the crowd are three processes, on loopback. Every byte is checked.
"""

import argparse
import multiprocessing
import os
import random
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import kvferry as kf

TOKENS, LAYERS, ROW_BYTES = 64, 64, 2048  # 8 MiB, as 64 tokens of Llama 3 8B
TIMEOUT_S = 120
CONTENT = random.Random(1).randbytes(TOKENS * LAYERS * ROW_BYTES)


def new_cache(memory: bytearray) -> kf.KvCache:
    shape = (len(memory) // (LAYERS * ROW_BYTES), LAYERS, ROW_BYTES // 2)
    return kf.KvCache(memoryview(memory).cast("H", shape), "slot layer dim")


class Receiver:
    def __init__(self, tokens: int, coordinator: str, transport: str, staging_bytes: int) -> None:
        self.tokens = tokens
        self.memory = bytearray(tokens * LAYERS * ROW_BYTES)
        self.node = kf.Receiver(
            new_cache(self.memory),
            coordinator,
            "wide",
            transport=transport,
            staging_bytes=staging_bytes,
            lease=30,
        )

    def start(self, request: str) -> kf.Incoming:
        return self.node.receive(request, range(self.tokens), timeout=TIMEOUT_S)

    def check_and_wipe(self) -> None:
        if not CONTENT.startswith(self.memory):
            raise RuntimeError("wrong bytes arrived")
        self.memory[:] = bytes(len(self.memory))


# Each of the two receiving processes keeps its nodes here.
receivers: list[Receiver] = []


def add_receivers(count: int, tokens: int, coordinator: str, transport: str, staging: int) -> None:
    receivers.extend(Receiver(tokens, coordinator, transport, staging) for _ in range(count))


def time_each(requests: list[str]) -> list[tuple[float, float]]:
    """Returns when each began and ended."""
    spans = []
    for request in requests:
        start = time.monotonic()
        receivers[0].start(request).wait()
        spans.append((start, time.monotonic()))
        receivers[0].check_and_wipe()
    return spans


def arrive(requests: list[str]) -> tuple[float, float]:
    """The latest receivers all ask at once, each for its first request."""
    time.sleep(0.1)
    newcomers = receivers[-len(requests) :]
    start = time.monotonic()
    for transfer in [each.start(id) for each, id in zip(newcomers, requests, strict=True)]:
        transfer.wait()
    end = time.monotonic()
    for each in newcomers:
        each.check_and_wipe()
    return start, end


def describe(case: str, spans: list[tuple[float, float]]) -> None:
    times = [1000 * (end - start) for start, end in spans]
    print(
        f"{case}: median {statistics.median(times):.2f} ms, slowest {max(times):.2f} ms, "
        f"of {len(times)}"
    )


def measure(transport: str, arrivals: int, waves: int) -> None:
    context = multiprocessing.get_context("spawn")
    # A real crowd is on other machines. This one keeps to a quarter of the cores.
    cores = sorted(os.sched_getaffinity(0))
    theirs = cores[: len(cores) // 4]
    os.sched_setaffinity(0, cores[len(theirs) :])
    with (
        kf.Coordinator() as coordinator,
        kf.Sender(
            new_cache(bytearray(CONTENT)), coordinator.address, "wide", transport=transport
        ) as sender,
        ProcessPoolExecutor(1, context) as warm,
        ProcessPoolExecutor(1, context, os.sched_setaffinity, (0, theirs or cores)) as crowd,
    ):

        def offer(name: str, count: int, tokens: int = TOKENS) -> list[str]:
            requests = [f"{name}-{number}" for number in range(count)]
            for request in requests:
                sender.send(request, range(tokens), timeout=TIMEOUT_S)
            return requests

        warm.submit(add_receivers, 1, TOKENS, coordinator.address, transport, 0).result()
        warm.submit(time_each, offer("first", 20)).result()
        describe("one peer", warm.submit(time_each, offer("alone", 300)).result())
        for wave in range(waves):
            settings = (1, coordinator.address, transport, 1 << 20)
            crowd.submit(add_receivers, arrivals, *settings).result()
            firsts = offer(f"new{wave}", arrivals, 1)
            timing = warm.submit(time_each, offer(f"beside{wave}", 300))
            start, end = crowd.submit(arrive, firsts).result()
            during = [span for span in timing.result() if span[1] > start and span[0] < end]
            describe(f"while {arrivals} arrive, in {1000 * (end - start):.0f} ms", during)
        describe(
            f"{waves * arrivals} idle peers", warm.submit(time_each, offer("idle", 300)).result()
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transport", default="tcp")
    parser.add_argument("--arrivals", type=int, default=64, help="new peers in each wave")
    parser.add_argument("--waves", type=int, default=4)
    options = parser.parse_args()
    most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    measure(options.transport, options.arrivals, options.waves)


if __name__ == "__main__":
    main()
