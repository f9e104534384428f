"""Block tables in place of slots, and a sender that is named."""

import numpy as np
import pytest
import torch

import kvferry as kf
from cluster import WAIT_S, Pair, failure_of
from oracle import Place, Pool
from shapes import MHA, plain


def slots_of(ids, page_size, tokens):
    pages = [ids[token // page_size] for token in range(tokens)]
    return [p * page_size + t % page_size if p >= 0 else -1 for t, p in enumerate(pages)]


def test_pages_of_any_size_go_wherever_slots_do(cluster, devices, way):
    source = Pool(plain(MHA), Place(device=devices[0], page_size=16, pages=12))
    target = Pool(plain(MHA), Place(device=devices[1], page_size=24, pages=8))
    sender, receiver = cluster.sender(source, **way), cluster.receiver(target, **way)
    sent, held = [9, 2, 3, 11, 0, 7, 5, 999], np.array([6, 1, -1, 4, 0], np.int32)
    source.write("r", slots_of(sent, 16, 100))
    target.expect("r", [-1] * 7 + slots_of(held, 24, 100)[7:])

    incoming = receiver.receive("r", kf.Pages(held, 100), skip_tokens=7)
    outgoing, pages = sender.open("r", 100), kf.Pages(sent, 100)
    outgoing.push(pages[:21], layers=[0])
    outgoing.push(pages[21:][:50], 21, layers=[0])
    outgoing.push(pages[-29:], 71, layers=[0])
    outgoing.push(slots_of(sent, 16, 100), layers=[1, 2])
    incoming.wait(WAIT_S)
    assert incoming.num_tokens == len(pages) == 100
    target.check()


def test_local_copies_take_pages(device):
    pool = torch.arange(6 * 4 * 8, dtype=torch.float32, device=device).view(6, 4, 8)
    out = torch.zeros(7, 8, device=device)
    kf.gather(kf.KvCache(pool, "page token dim"), kf.Pages([5, 1], 7), out)
    assert torch.equal(out, torch.cat([pool[5], pool[1, :3]]))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: kf.Pages([0, 12], 17), "page 12 is out of range"),
        (lambda: kf.Pages([0], 17), "do not hold 17 tokens"),
        (lambda: kf.Pages([3, 3], 17), "is repeated"),
        (lambda: kf.Pages([0], -1), "num_tokens is -1"),
        (lambda: kf.Pages([0.5], 1), "must be integers"),
        (lambda: kf.Pages([0], 4)[::2], "with a step"),
    ],
)
def test_bad_pages_are_refused(pair, make, words):
    with pytest.raises(ValueError, match=words):
        pair.receiver.receive("r", make())


def test_a_named_sender_needs_no_coordinator_once_met_and_its_end_is_felt(cluster, device):
    pair = Pair(cluster, device)
    named = cluster.sender(pair.source, instance="prefill-0")
    for request in ("first", "second"):
        pair.prepare(request, range(50), range(50))
        incoming = pair.receiver.receive(request, range(50), sender="prefill-0")
        named.send(request, range(50)).wait(WAIT_S)
        incoming.wait(WAIT_S)
        pair.target.check()
        cluster.coordinator.close()
    waiting = pair.receiver.receive("third", range(50), sender="prefill-0")
    named.send("later", [])
    pair.receiver.receive("later", [], sender="prefill-0").wait(WAIT_S)
    named.close()
    assert failure_of(waiting).code is kf.ErrorCode.PEER_LOST
