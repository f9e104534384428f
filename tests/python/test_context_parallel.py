"""Ranks that hold different tokens."""

import itertools
import random

import pytest

import kvferry as kf
from cluster import WAIT_S, claimed_slots, failure_of
from oracle import Place, Pool, ranks
from shapes import MHA, plain

TOKENS = 150
SPLITS = {
    "interleaved": lambda token, size: token % size,
    "zigzag": lambda token, size: min(part := token * 2 * size // TOKENS, 2 * size - 1 - part),
    "ragged": lambda token, size: random.Random(token).randrange(size),
}


def instance(tp_size, cp_size, split, device="cpu"):
    """Each rank's pool, and its slots."""
    for place, cp_rank in itertools.product(ranks(tp_size, device=device), range(cp_size)):
        pool = Pool(plain(MHA), place, cp_rank=cp_rank, cp_size=cp_size)
        free = iter(pool.shuffled_slots(TOKENS, cp_rank))
        owners = (SPLITS[split](token, cp_size) for token in range(TOKENS))
        yield pool, [int(next(free)) if owner == cp_rank else -1 for owner in owners]


@pytest.mark.parametrize(
    ("prefill", "decode"),
    [
        ((1, 4, "interleaved"), (1, 2, "interleaved")),
        ((2, 2, "zigzag"), (1, 1, "zigzag")),
        ((1, 1, "ragged"), (2, 2, "ragged")),
    ],
)
def test_any_split_reaches_any_other(cluster, device, way, prefill, decode):
    transfers, targets = [], list(instance(*decode, device))
    for pool, slots in instance(*prefill, device):
        pool.write("r", slots)
        transfers.append(cluster.sender(pool, instance="prefill", **way).send("r", slots))
    for pool, slots in targets:
        pool.expect("r", slots)
        transfers.append(cluster.receiver(pool, instance="decode", **way).receive("r", slots))
    for transfer in transfers:
        transfer.wait(WAIT_S)
    for pool, _ in targets:
        pool.check()


def test_ranks_that_push_only_their_own_tokens_end_by_themselves(cluster):
    target = Pool(plain(MHA), Place())
    target.expect("r", range(100))
    transfers = [cluster.receiver(target).receive("r", range(100))]
    for rank, first in enumerate((0, 50)):
        pool = Pool(plain(MHA), cp_rank=rank, cp_size=2)
        pool.write("r", range(100))
        transfers.append(cluster.sender(pool, instance="prefill").open("r", 100))
        transfers[-1].push(range(first, first + 50), first)
    for transfer in transfers:
        transfer.wait(WAIT_S)
    target.check()


def test_a_token_that_no_rank_holds_is_missing(cluster):
    for pool, slots in instance(1, 2, "interleaved"):
        slots[77] = -1
        cluster.sender(pool, instance="prefill").send("r", slots)
    target = Pool(plain(MHA), Place())
    error = failure_of(cluster.receiver(target).receive("r", range(TOKENS)))
    assert error.code is kf.ErrorCode.MISSING
    assert "tokens 77 of" in str(error)
    assert claimed_slots(target.cache) == 0


def test_two_ranks_with_one_cp_rank_are_told_so(cluster):
    pools = [Pool(plain(MHA), cp_rank=1, cp_size=2) for _ in range(2)]
    offers = [cluster.sender(p, instance="prefill").send("r", [0], timeout=0.5) for p in pools]
    assert any("its own tp_rank, cp_rank" in str(failure_of(offer)) for offer in offers)
