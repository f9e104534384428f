"""Starts nodes on loopback, and runs whole hand-overs against the oracle."""

import contextlib
import http.client
import itertools
import socket
import time

import kvferry as kf
from oracle import Place, Pool
from shapes import MHA, plain

WAIT_S = 20
STAGING_BYTES = 4 << 20


def claimed_slots(cache):
    return cache._native.claimed_slots


def until(condition):
    """Returns the first true result of `condition`."""
    deadline = time.monotonic() + WAIT_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.001)
    return result


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def http_get(address, path):
    connection = http.client.HTTPConnection(address, timeout=WAIT_S)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def failure_of(transfer):
    try:
        transfer.wait(WAIT_S)
    except kf.TransferError as error:
        return error
    raise AssertionError(f"{transfer} should have failed")


def _groups(rank):
    return rank if isinstance(rank, dict) else {"kv": rank}


class Cluster(contextlib.ExitStack):
    """A coordinator and the nodes of one test. A rank is a Pool, or a dict of them by group."""

    def __init__(self, **coordinator_options):
        super().__init__()
        self.coordinator = self.enter_context(kf.Coordinator(**coordinator_options))
        self._numbers = itertools.count()

    def sender(self, rank, **options):
        return self._start(kf.Sender, rank, options)

    def receiver(self, rank, **options):
        return self._start(kf.Receiver, rank, options)

    def node(self, rank, **options):
        return self._start(kf.Node, rank, options)

    def hand_over(self, sources, targets, tokens, **options):
        """Moves a request from one instance to another, and checks every pool and report."""
        request = f"request-{next(self._numbers)}"
        seeds = itertools.count()

        def choose_slots(rank):
            counts = tokens if isinstance(tokens, dict) else dict.fromkeys(_groups(rank), tokens)
            return {g: p.shuffled_slots(counts[g], next(seeds)) for g, p in _groups(rank).items()}

        started = []
        for rank in map(_groups, sources):
            slots = choose_slots(rank)
            for group, pool in rank.items():
                pool.write((request, group), slots[group])
            sender = self.sender(rank, instance=f"prefill-of-{request}", **options)
            started.append((rank, sender.send(request, slots), None))
        for rank in map(_groups, targets):
            slots = choose_slots(rank)
            for group, pool in rank.items():
                pool.expect((request, group), slots[group])
            receiver = self.receiver(rank, instance=f"decode-of-{request}", **options)
            wanted = sum(pool.payload_bytes(len(slots[group])) for group, pool in rank.items())
            started.append((rank, receiver.receive(request, slots), wanted))

        for rank, transfer, wanted in started:
            transfer.wait(WAIT_S)
            assert wanted in (None, transfer.report.payload_bytes)
            for group, pool in rank.items():
                pool.check(group)
                assert claimed_slots(pool.cache) == 0

    def _start(self, node_type, rank, options):
        def cache_of(pool):
            return getattr(pool, "cache", pool)

        caches = {g: cache_of(p) for g, p in rank.items()} if isinstance(rank, dict) else None
        defaults = {
            "coordinator": self.coordinator.address,
            "model": "test",
            "staging_bytes": STAGING_BYTES,
        }
        return self.enter_context(node_type(caches or cache_of(rank), **defaults | options))


class Pair:
    """A sender and a receiver, each with a plain pool of 192 slots."""

    def __init__(self, cluster, device="cpu", **options):
        self.source, self.target = (Pool(plain(MHA), Place(device=device)) for _ in range(2))
        self.sender = cluster.sender(self.source, **options)
        self.receiver = cluster.receiver(self.target, **options)

    def prepare(self, request, source_slots, target_slots):
        self.source.write(request, source_slots)
        self.target.expect(request, target_slots)

    def move(self, request="request", slots=range(100)):
        """Checks the destination pool, and returns the receiver's report."""
        self.prepare(request, slots, slots)
        transfers = self.sender.send(request, slots), self.receiver.receive(request, slots)
        for transfer in transfers:
            transfer.wait(WAIT_S)
        self.target.check()
        return transfers[1].report
