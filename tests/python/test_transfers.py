"""Sending, receiving, streaming and polling."""

import array
import concurrent.futures
import pickle
import random
import select
import time
import weakref

import numpy as np
import pytest
import torch

import kvferry as kf
from cluster import WAIT_S, claimed_slots, failure_of, until
from oracle import Place, Pool
from shapes import MHA, SHAPES, plain


def test_a_request_arrives_and_is_reported(pair):
    pair.prepare("request", range(10, 50), range(100, 140))
    incoming = pair.receiver.receive("request", range(100, 140))
    assert (incoming.request_id, incoming.state) == ("request", kf.State.PENDING)
    assert (incoming.error, incoming.payload, incoming.report.payload_bytes) == (None, None, 0)

    outgoing = pair.sender.send("request", range(10, 50))
    for transfer in (incoming, outgoing):
        transfer.wait()
        assert (transfer.state, transfer.error) == (kf.State.DONE, None)
        assert transfer.report.wire_bytes >= transfer.report.payload_bytes
        assert transfer.report.payload_bytes == pair.target.payload_bytes(40)
        assert transfer.report.path == "mapped/host"
        assert 0 < transfer.report.seconds < WAIT_S
    assert incoming.payload is None
    assert repr(incoming) == "<kvferry.Incoming 'request' done>"


def test_slots_come_in_many_forms(pair):
    slots = [90, 87, 84, 81]
    forms = [
        slots,
        tuple(slots),
        range(90, 80, -3),
        list(np.array(slots)),
        np.array(slots, np.int32),
        np.array(slots, np.int64),
        np.arange(100)[90:80:-3],
        np.frombuffer(np.array(slots).tobytes(), np.int64),
        torch.tensor(slots, dtype=torch.int32),
        torch.tensor([[slot, 0] for slot in slots])[:, 0],
        array.array("i", slots),
    ]
    for number, form in enumerate(forms):
        request = f"request-{number}"
        pair.prepare(request, slots, slots)
        transfers = pair.sender.send(request, form), pair.receiver.receive(request, form)
        for transfer in transfers:
            transfer.wait(WAIT_S)
        pair.target.check()


def test_slots_are_copied_at_the_call(pair):
    slots = np.arange(20)
    pair.prepare("request", slots, slots)
    incoming = pair.receiver.receive("request", slots)
    slots += 100
    pair.sender.send("request", range(20))
    incoming.wait(WAIT_S)


def test_only_what_the_receiver_lacks_is_sent(pair):
    slots = [-1 if token % 7 == 0 else 60 + token for token in range(50)]
    pair.prepare("request", range(50), [-1] * 19 + slots[19:])
    outgoing = pair.sender.send("request", [-1] * 19 + list(range(19, 50)))
    pair.receiver.receive("request", slots, skip_tokens=19).wait(WAIT_S)
    outgoing.wait(WAIT_S)
    assert outgoing.report.payload_bytes == pair.source.payload_bytes(26)


@pytest.mark.parametrize(("slots", "skip"), [(range(8), 8), ([], 0), (np.array([]), 0)])
def test_wanting_nothing_releases_the_sender_and_brings_the_payload(pair, slots, skip):
    outgoing = pair.sender.send("request", slots, payload=b"token")
    incoming = pair.receiver.receive("request", slots, skip_tokens=skip)
    outgoing.wait(WAIT_S)
    incoming.wait(WAIT_S)
    assert (incoming.payload, incoming.report.payload_bytes) == (b"token", 0)


@pytest.mark.parametrize(
    "payload",
    [b"", b"\0\xff", bytearray(b"abc"), np.arange(6)[::2], random.Random(0).randbytes(1 << 20)],
    ids=["empty", "binary", "bytearray", "array", "1MiB"],
)
def test_the_payload_arrives_unchanged(pair, payload):
    pair.prepare("request", [0], [0])
    pair.sender.send("request", [0], payload=payload)
    incoming = pair.receiver.receive("request", [0])
    incoming.wait(WAIT_S)
    assert incoming.payload == bytes(payload)


def test_a_layer_arrives_before_the_next_is_pushed(cluster, devices):
    source, target = (Pool(plain(MHA), Place(device=device)) for device in devices)
    source_slots, target_slots = source.shuffled_slots(70, 1), target.shuffled_slots(70, 2)
    outgoing = cluster.sender(source).open("request", num_tokens=70)
    incoming = cluster.receiver(target).receive("request", target_slots)
    for layer in (2, 0, 1):
        source.write("request", source_slots, layers=[layer])
        outgoing.push(source_slots[33:], first_token=33, layers=[layer])
        with pytest.raises(TimeoutError):
            incoming.wait_layer(layer, timeout=0.01)
        outgoing.push(source_slots[:33], layers=range(layer, layer + 1))
        incoming.wait_layer(layer, timeout=WAIT_S)
        target.expect("request", target_slots, layers=[layer])
        target.check()
    incoming.wait(WAIT_S)
    outgoing.wait(WAIT_S)


def test_an_open_transfer_learns_the_prefix_and_waits_for_a_later_payload(pair):
    pair.prepare("request", range(40), [-1] * 13 + list(range(13, 40)))
    outgoing = pair.sender.open("request", payload=kf.LATER)
    assert outgoing.skip_tokens is None
    incoming = pair.receiver.receive("request", range(40), skip_tokens=13)
    assert until(lambda: outgoing.skip_tokens) == 13

    outgoing.push(range(13, 40), first_token=13)
    incoming.wait_layer(2, WAIT_S)
    with pytest.raises(TimeoutError):
        incoming.wait(timeout=0.05)
    outgoing.finish(payload=b"late")
    incoming.wait(WAIT_S)
    assert incoming.payload == b"late"


def test_groups_stream_with_their_own_counts_and_prefixes(cluster):
    source, target = ({"full": Pool(plain(MHA)), "state": Pool(SHAPES["mamba2"])} for _ in range(2))
    source["full"].write("request", range(30))
    source["state"].write("request", [7])
    target["full"].expect("request", [-1] * 16 + list(range(16, 30)))
    target["state"].expect("request", [2])

    outgoing = cluster.sender(source).open("request", num_tokens={"full": 30, "state": 1})
    incoming = cluster.receiver(target).receive(
        "request", {"full": range(30), "state": [2]}, skip_tokens={"full": 16}
    )
    assert until(lambda: outgoing.skip_tokens) == {"full": 16, "state": 0}
    for group in (None, "window"):
        with pytest.raises(ValueError, match="group"):
            outgoing.push([7], group=group)
    outgoing.push([7], group="state")
    outgoing.push(range(30), group="full")
    incoming.wait(WAIT_S)
    for pool in target.values():
        pool.check()


def test_a_wait_that_times_out_leaves_the_transfer_pending(pair):
    pair.prepare("request", range(8), range(8))
    incoming = pair.receiver.receive("request", range(8))
    for timeout in (0, 0.12):
        start = time.monotonic()
        with pytest.raises(TimeoutError, match="request"):
            incoming.wait(timeout)
        assert time.monotonic() - start >= timeout
    assert (incoming.state, claimed_slots(pair.target.cache)) == (kf.State.PENDING, 8)
    pair.sender.send("request", range(8))
    incoming.wait(float("inf"))


def test_a_cancel_frees_the_slots_and_reaches_a_later_peer(pair):
    incoming = pair.receiver.receive("request", range(8))
    incoming.cancel(wait=True)
    assert (incoming.state, claimed_slots(pair.target.cache)) == (kf.State.CANCELLED, 0)
    assert incoming.error.code is kf.ErrorCode.CANCELLED
    with pytest.raises(kf.TransferError):
        incoming.wait_layer(0)

    error = failure_of(pair.sender.open("request"))
    assert error.code is kf.ErrorCode.CANCELLED
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), copy.code, str(copy)) == (kf.TransferError, error.code, str(error))


def test_a_request_can_be_refused_without_slots(pair):
    outgoing = pair.sender.send("request", range(8))
    pair.receiver.cancel("request")
    assert failure_of(outgoing).code is kf.ErrorCode.CANCELLED


def test_an_extension_keeps_an_offer_alive(pair):
    pair.prepare("request", range(8), range(8))
    outgoing = pair.sender.send("request", range(8), timeout=1)
    pair.receiver.extend("request", WAIT_S)
    with pytest.raises(TimeoutError):
        outgoing.wait(1.2)
    pair.receiver.receive("request", range(8)).wait(WAIT_S)


def test_poll_returns_the_callers_objects_once_and_then_lets_go(pair):
    references = {}
    for request in ("dropped", "waited", "failed"):
        incoming = pair.receiver.receive(request, [])
        incoming.note = request
        references[request] = weakref.ref(incoming)
    del incoming
    assert pair.receiver.poll() == []

    pair.sender.send("dropped", [])
    pair.sender.send("waited", [])
    pair.sender.cancel("failed")
    references["waited"]().wait(WAIT_S)
    until(lambda: kf.State.PENDING not in (references[r]().state for r in ("dropped", "failed")))
    assert {t.note: t.state for t in pair.receiver.poll()} == {
        "dropped": kf.State.DONE,
        "failed": kf.State.CANCELLED,
    }
    assert pair.receiver.poll() == []
    assert [reference() for reference in references.values()] == [None] * 3


def test_every_end_is_reported_by_wait_or_by_poll_and_then_forgotten(pair):
    def end_by_layer(incoming):
        incoming.cancel()
        with pytest.raises(kf.TransferError):
            incoming.wait_layer(0)

    for number, end in enumerate([end_by_layer, lambda incoming: incoming.cancel(wait=True)]):
        incoming = pair.receiver.receive(f"request-{number}", [0])
        end(incoming)
        assert pair.receiver.poll() == [incoming]
        reference = weakref.ref(incoming)
        del incoming
        assert reference() is None


def test_threads_share_a_sender_while_another_polls(pair):
    requests = {f"request-{n}": range(4 * n, 4 * n + 4) for n in range(48)}
    for request, slots in requests.items():
        pair.prepare(request, slots, slots)

    def hand_over(request):
        outgoing = pair.sender.send(request, requests[request])
        pair.receiver.receive(request, requests[request]).wait(WAIT_S)
        return outgoing

    polled = []
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        results = threads.map(hand_over, requests)
        until(lambda: polled.extend(pair.sender.poll()) or len(polled) >= len(requests))
        assert sorted(map(id, polled)) == sorted(map(id, list(results)))


def test_a_report_is_live_and_select_sees_the_end(cluster):
    sender = cluster.sender(Pool(plain(MHA)), instance="prefill")
    receiver = cluster.receiver(Pool(plain(MHA)), instance="decode")
    incoming, outgoing = receiver.receive("late", range(16)), sender.open("late", 16)
    until(lambda: (incoming.report.peer, outgoing.report.peer) == ("prefill", "decode"))
    met = incoming.report
    assert select.select([receiver], [], [], 0.05)[0] == []
    report = incoming.report
    assert not report.ended
    assert report.waiting_seconds - met.waiting_seconds == pytest.approx(
        report.seconds - met.seconds
    )

    outgoing.push(range(16))
    assert select.select([receiver], [], [], WAIT_S)[0] == [receiver]
    assert receiver.poll() == [incoming]
    assert incoming.report.ended
    assert 0.05 < report.waiting_seconds < incoming.report.waiting_seconds < incoming.report.seconds
