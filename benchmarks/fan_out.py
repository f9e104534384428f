#!/usr/bin/env python3
"""Times takers that each publish what they fetched, beside one holder that serves them all.

Every node is a process in a network namespace of its own, behind a link that is shaped in both
directions, to a bridge in a further namespace. Every byte is checked. It needs unshare, iproute2
and user namespaces, and exits with 77 where it cannot make such a network.
"""

import argparse
import ctypes
import multiprocessing
import os
import random
import secrets
import statistics
import subprocess
import sys
import time
from multiprocessing.connection import Connection

import kvferry as kf

LAYERS, ROW_BYTES = 32, 4096  # Llama 3 8B
TIMEOUT_S = 300
BRIDGE_ADDRESS = "10.77.0.254"
CLONE_NEWNET = 0x40000000
UNSHARE = ["unshare", "--user", "--map-root-user", "--net"]
SHAPING = "tc qdisc add dev {} root tbf rate {}gbit burst 256kb limit 8mb"


def run(*commands: str) -> None:
    for command in commands:
        subprocess.run(command.split(), check=True)


def serve(number: int, options: argparse.Namespace, bench: Connection) -> None:
    """One node, which is the first holder if its number is 0."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET) != 0:
        raise OSError(ctypes.get_errno(), "cannot make a network namespace")
    bench.send("wants a link")
    coordinator, address = bench.recv(), f"10.77.0.{number + 1}"
    run(f"ip address add {address}/24 dev uplink", "ip link set uplink up", "ip link set lo up")
    run(SHAPING.format("uplink", options.gbps))

    content = random.Random(1).randbytes(options.tokens * LAYERS * ROW_BYTES)
    memory = bytearray(content if number == 0 else len(content))
    pool = memoryview(memory).cast("H", (LAYERS, options.tokens, ROW_BYTES // 2))
    slots = range(options.tokens)
    with kf.Node(
        kf.KvCache(pool, "layer slot dim"),
        coordinator,
        "fan-out",
        listen=f"{address}:0",
        transport="tcp",
        encrypt=False,
        compression="off",
    ) as node:
        if number == 0:
            node.publish("prompt", slots, timeout=100 * TIMEOUT_S)
        bench.send("ready")
        for publishes in iter(bench.recv, None):
            node.fetch("prompt", slots, timeout=TIMEOUT_S).wait()
            end = time.monotonic()
            offer = node.publish("prompt", slots) if publishes else None
            bench.send(end)
            bench.recv()  # all have it
            if offer is not None:
                offer.cancel(wait=True)
            if memory != content:
                raise RuntimeError("wrong bytes arrived")
            memory[:] = bytes(len(memory))
            bench.send("ready")


def start_node(number: int, options: argparse.Namespace, coordinator: str) -> Connection:
    node, far_end = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=serve, args=(number, options, far_end), daemon=True
    )
    process.start()
    far_end.close()
    node.recv()
    run(
        f"ip link add port{number} type veth peer name uplink netns {process.pid}",
        f"ip link set port{number} master bridge0 up",
        SHAPING.format(f"port{number}", options.gbps),
    )
    node.send(coordinator)
    node.recv()
    return node


def time_until_all_have_it(takers: list[Connection], publishes: bool) -> float:
    def ask(word: object) -> list[float]:
        for taker in takers:
            taker.send(word)
        return [taker.recv() for taker in takers]

    start = time.monotonic()
    end = max(ask(publishes))
    ask("check")
    return end - start


def measure(options: argparse.Namespace) -> None:
    run(
        "ip link add bridge0 type bridge",
        f"ip address add {BRIDGE_ADDRESS}/24 dev bridge0",
        "ip link set bridge0 up",
        "ip link set lo up",
    )
    os.environ["KVFERRY_TOKEN"] = secrets.token_hex(16)
    with kf.Coordinator(f"{BRIDGE_ADDRESS}:0") as coordinator:
        nodes = [start_node(n, options, coordinator.address) for n in range(options.takers + 1)]
        size = options.tokens * LAYERS * ROW_BYTES
        print(f"{size >> 20} MiB, which one link carries in {size / options.gbps / 125e6:.2f} s")
        print(f"one taker: {time_until_all_have_it(nodes[1:2], False):.2f} s")
        ratios = []
        for _ in range(options.repeats):
            alone, helped = (time_until_all_have_it(nodes[1:], way) for way in (False, True))
            ratios.append(helped / alone)
            print(f"all takers: {alone:.2f} s from one holder, {helped:.2f} s if each publishes")
        print(f"median ratio: {statistics.median(ratios):.3f}")
        for node in nodes:
            node.send(None)
        for process in multiprocessing.active_children():
            process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--takers", type=int, default=8, choices=range(1, 65), metavar="N")
    parser.add_argument("--gbps", type=float, default=1, help="of each node's link")
    parser.add_argument("--tokens", type=int, default=1024, help="of 128 KiB each")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--unshared", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.unshared:
        return measure(options)
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    trial = f"ip link add b0 type bridge; ip link add type veth; {SHAPING.format('veth0', 1)}"
    if subprocess.run(["env", *UNSHARE, "sh", "-ec", trial]).returncode != 0:
        print("skipped: it cannot make a shaped network here", file=sys.stderr)
        sys.exit(77)
    os.execvp(UNSHARE[0], [*UNSHARE, sys.executable, *sys.argv, "--unshared"])


if __name__ == "__main__":
    main()
