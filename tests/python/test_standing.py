"""Standing offers, and streams that end early."""

import json
import os
import signal
import subprocess
import sys

import pytest

import kvferry as kf
from cluster import WAIT_S, Pair, claimed_slots, failure_of, until
from oracle import Place, Pool, ranks
from shapes import MHA, plain


def test_takers_become_holders_and_outlive_the_first(cluster, devices, way):
    offers = []
    for place in ranks(2, device=devices[0]):
        pool = Pool(plain(MHA), place)
        pool.write("doc", slots := pool.shuffled_slots(100, place.tp_rank))
        sender = cluster.sender(pool, instance="first", **way)
        offers.append((pool, sender.publish("doc", slots, payload=b"about")))

    def fetch(tokens, skip=0):
        pool = Pool(plain(MHA), Place(device=devices[1]))
        node, slots = cluster.node(pool, **way), pool.shuffled_slots(tokens, tokens)
        pool.expect("doc", [-1] * skip + list(slots[skip:]))
        incoming = node.fetch("doc", slots, skip_tokens=skip)
        incoming.wait(WAIT_S)
        pool.check()
        return node, slots, incoming

    second, slots, incoming = fetch(90)
    assert incoming.payload == b"about"
    second.publish("doc", slots)
    fetch(10)
    for pool, offer in offers:
        assert offer.state is kf.State.PENDING
        offer.cancel(wait=True)
        assert claimed_slots(pool.cache) == 0
    fetch(33, skip=5)


HOLDER = """
import sys
import kvferry as kf
cache = kf.KvCache(memoryview(bytearray(64)).cast("H", (1, 8, 4)), "layer slot dim")
kf.Sender(cache, sys.argv[1], "test", instance="holder", lease=60).publish("doc", range(8)).wait()
"""


def test_status_shows_holders_and_takers(cluster):
    def status(*flags):
        command = [sys.executable, "-m", "kvferry", "status", *flags]
        return subprocess.check_output(
            [*command, "--coordinator", cluster.coordinator.address], text=True, timeout=WAIT_S
        )

    def states():
        return [
            (request["state"], {claim["node_name"]: claim["state"] for claim in request["claims"]})
            for request in json.loads(status("--json"))["requests"]
        ]

    taker = cluster.receiver(
        kf.KvCache(memoryview(bytearray(64)).cast("H", (1, 8, 4)), "layer slot dim"),
        instance="taker",
        lease=WAIT_S,
    )
    incoming = taker.fetch("doc", range(8))
    until(lambda: states() == [("wanted", {"taker": "waiting"})])
    with subprocess.Popen([sys.executable, "-c", HOLDER, cluster.coordinator.address]) as holder:
        try:
            incoming.wait(WAIT_S)
            until(lambda: states() == [("published", {"holder": "holding"})])
            holder.send_signal(signal.SIGSTOP)
            os.waitpid(holder.pid, os.WUNTRACED)
            taker.fetch("doc", range(8))
            both = {"holder": "holding", "taker": "fetching from holder"}
            until(lambda: states() == [("published", both)])
            assert "taker   fetching from holder  kv: 0-7" in status("--request", "doc")
        finally:
            holder.kill()
    until(lambda: states() == [])


def test_a_fetch_longer_than_every_offer_is_told_so(pair):
    offer = pair.sender.publish("doc", range(10))
    error = failure_of(pair.receiver.fetch("doc", range(11)))
    assert error.code is kf.ErrorCode.MISMATCH
    assert "fetches 11 tokens" in str(error)
    assert offer.state is kf.State.PENDING


def test_an_offer_ends_at_its_deadline_and_is_no_hand_over(pair):
    offer = pair.sender.publish("doc", range(10), timeout=0.2)
    assert failure_of(pair.receiver.receive("doc", range(10), timeout=0.1)).code.name == "TIMEOUT"
    assert "stood its time" in str(failure_of(offer))


@pytest.mark.parametrize("whole", [False, True], ids=["streamed", "sent"])
def test_a_stream_may_end_early_and_leaves_the_other_slots(cluster, device, way, whole):
    pair = Pair(cluster, device, **way)
    pair.prepare("r", range(139), range(10, 149))
    incoming = pair.receiver.receive("r", range(10, 190), min_tokens=100)
    assert incoming.num_tokens is None
    if whole:
        pair.sender.send("r", range(139))
    else:
        outgoing = pair.sender.open("r")
        outgoing.push(range(130))
        for token in range(130, 139):
            outgoing.push([token], token)
        outgoing.finish(num_tokens=139)
    incoming.wait(WAIT_S)
    assert incoming.num_tokens == 139
    pair.target.check()


@pytest.mark.parametrize(("least", "words"), [(None, "token count differs"), (51, "min_tokens=51")])
def test_a_stream_that_is_too_short_is_an_error(cluster, least, words):
    pair = Pair(cluster)
    incoming = pair.receiver.receive("r", range(100), min_tokens=least)
    outgoing = pair.sender.open("r")
    outgoing.push(range(50))
    outgoing.finish(num_tokens=50)
    for transfer in (incoming, outgoing):
        assert words in str(failure_of(transfer))


def test_counts_that_cannot_be_are_refused_at_the_call(pair):
    outgoing = pair.sender.open("r", 20)
    outgoing.push(range(10))
    for call, words in (
        (lambda: outgoing.finish(num_tokens=9), "token 9 has been pushed"),
        (lambda: outgoing.finish(num_tokens=21), "open was given 20"),
        (lambda: pair.receiver.receive("r", range(20), min_tokens=21), "only 20 slots"),
    ):
        with pytest.raises(ValueError, match=words):
            call()
