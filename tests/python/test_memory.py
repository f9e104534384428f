"""A node's memory does not grow with the transfers that it has ended."""

import gc

import pytest

import kvferry as kf
from cluster import WAIT_S, Pair, until

MIB = 1 << 20


def resident_bytes():
    with open("/proc/self/statm") as pages:
        return int(pages.read().split()[1]) * 4096


def move_with_payload(pair, request, end):
    """Large payloads make a few transfers weigh as much as very many."""
    pair.sender.send(request, [], payload=bytes(MIB))
    end(pair.receiver.receive(request, []))


def read_state(incoming):
    until(lambda: incoming.state is kf.State.DONE)


def read_payload(incoming):
    until(lambda: incoming.payload)


@pytest.mark.parametrize("end", [read_state, read_payload])
def test_a_program_that_neither_waits_nor_polls_runs_in_flat_memory(pair, end):
    for number in range(400):
        if number == 100:
            settled = resident_bytes()
        move_with_payload(pair, f"request-{number}", end)
    assert resident_bytes() - settled < 50 * MIB


def test_a_program_that_polls_misses_nothing_however_late(pair):
    assert pair.receiver.poll() == []
    for number in range(120):
        move_with_payload(pair, f"request-{number}", read_state)
    assert len(pair.receiver.poll()) == 120


def test_the_first_poll_has_every_end_that_the_caller_still_holds(pair):
    held = []
    for number in range(120):
        move_with_payload(pair, f"request-{number}", lambda t: read_state(t) or held.append(t))
    assert pair.receiver.poll() == held


def test_the_first_poll_has_the_callers_own_objects_while_they_weigh_little(pair):
    for number in range(6000):
        incoming = pair.receiver.receive(f"request-{number}", [])
        incoming.number = number
        incoming.cancel(wait=number % 500 == 499)
    assert sorted(incoming.number for incoming in pair.receiver.poll()) == list(range(6000))


def test_a_first_poll_that_comes_too_late_says_so(pair):
    for number in range(24_000):
        incoming = pair.receiver.receive(f"request-{number}", [])
        incoming.cancel(wait=number % 500 == 0)
    incoming.cancel(wait=True)
    gc.collect()
    with pytest.raises(RuntimeError, match="ended long before the first poll"):
        pair.receiver.poll()
    assert pair.receiver.poll()[-1] is incoming
    pair.move()


def test_a_burst_of_payloads_starves_no_heartbeat_and_is_held_once(cluster):
    pair, count = Pair(cluster, lease=1), 600
    payload, before = bytes(range(256)) * 4096, resident_bytes()
    offers = [pair.sender.send(f"request-{n}", [], payload=payload) for n in range(count)]
    assert resident_bytes() - before < 1.3 * count * MIB
    for incoming in [pair.receiver.receive(f"request-{n}", []) for n in range(count)]:
        incoming.wait(WAIT_S)
        assert incoming.payload == payload
    for offer in offers:
        offer.wait(WAIT_S)
