"""Every refusal names its cause, and leaves pools and ledgers as they were."""

import socket

import numpy as np
import pytest
import torch

import kvferry as kf
from cluster import WAIT_S, claimed_slots, failure_of
from oracle import Part, Place, Pool
from shapes import BF16, MHA, mha, plain

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def assert_untouched(*pools):
    for pool in pools:
        pool.check()
        assert claimed_slots(pool.cache) == 0


@pytest.mark.parametrize(
    ("sent", "held", "words"),
    [
        (
            plain(MHA, format="fp8"),
            plain(mha(E4M3), format="fp8"),
            ["dtype", "bfloat16", "float8_e4m3fn"],
        ),
        (plain(mha(torch.float16)), plain(MHA), ["dtype", " float16", "bfloat16"]),
        (
            plain(mha(E4M3), format="fp8"),
            plain(mha(E5M2), format="fp8"),
            ["dtype", "float8_e4m3fn", "float8_e5m2"],
        ),
        (
            plain(mha(E4M3), format="scale=0.5"),
            plain(mha(E4M3), format="scale=1.0"),
            ["format", "scale=0.5", "scale=1.0"],
        ),
        (plain(MHA), plain(mha(v_dim=48)), ["head size", "64", "96"]),
        (plain(MHA), plain(mha(heads=4)), ["total_heads", "8", "4"]),
        (plain(MHA), plain(MHA | {"index": Part(BF16, 128)}), ["parts", "index"]),
        (plain(MHA | {"k_scale": Part(BF16, 1, 8)}), plain(MHA), ["parts", "k_scale"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_caches_that_differ_fail_on_both_sides(cluster, sent, held, words):
    source, target = Pool(sent), Pool(held)
    outgoing = cluster.sender(source).send("request", range(20))
    incoming = cluster.receiver(target).receive("request", range(20))
    assert_mismatch([outgoing, incoming], words)
    assert_untouched(source, target)


def assert_mismatch(transfers, words):
    for transfer in transfers:
        error = failure_of(transfer)
        assert (transfer.state, error.code) == (kf.State.FAILED, kf.ErrorCode.MISMATCH)
        assert (transfer.error.code, str(transfer.error)) == (error.code, str(error))
        for word in words:
            assert word in str(error)


def test_models_that_differ_fail_on_both_sides(cluster, pair):
    outgoing = cluster.sender(pair.source, model="llama-3.0").send("request", range(20))
    incoming = cluster.receiver(pair.target, model="llama-3.1").receive("request", range(20))
    assert_mismatch([outgoing, incoming], ["model", "llama-3.0", "llama-3.1"])


def test_token_counts_that_differ_fail_on_both_sides(pair):
    transfers = pair.sender.send("request", range(20)), pair.receiver.receive("request", range(21))
    assert_mismatch(transfers, ["token count", "20", "21"])


def test_layer_totals_that_differ_fail_on_both_sides(cluster, pair):
    target = Pool(plain(MHA), Place(layers=(0, 1)))
    incoming = cluster.receiver(target).receive("request", range(20))
    assert_mismatch([pair.sender.send("request", range(20)), incoming], ["layers", "3", "2"])
    assert_untouched(target)


def test_a_kind_of_state_that_one_side_lacks_is_refused(cluster, pair):
    groups = {"kv": pair.target, "window": Pool(plain(MHA))}
    incoming = cluster.receiver(groups).receive("request", {"kv": [0], "window": [0]})
    assert_mismatch([pair.sender.send("request", [0]), incoming], ["groups", "window"])
    assert_untouched(*groups.values())


def test_a_peer_that_never_comes_is_a_timeout(pair):
    outgoing = pair.sender.send("unwanted", range(8), timeout=0.3)
    incoming = pair.receiver.receive("unsent", range(8), timeout=0.3)
    for transfer in (outgoing, incoming):
        error = failure_of(transfer)
        assert (transfer.state, error.code) == (kf.State.FAILED, kf.ErrorCode.TIMEOUT)
        assert transfer.request_id in str(error)
        assert 0.3 <= transfer.report.seconds < 5


def test_an_unreachable_coordinator_is_named(cluster):
    pool = Pool(plain(MHA))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        receiver = cluster.receiver(pool, coordinator=address)
        error = failure_of(receiver.receive("request", range(8), timeout=0.2))
    assert error.code is kf.ErrorCode.UNREACHABLE
    assert address in str(error)
    assert_untouched(pool)


def test_a_token_that_no_sender_has_fails_the_transfer(pair):
    pair.sender.send("request", [-1])
    assert failure_of(pair.receiver.receive("request", [0])).code is kf.ErrorCode.MISSING


def test_finish_fails_at_once_if_something_is_missing(pair):
    outgoing = pair.sender.open("request", num_tokens=8)
    incoming = pair.receiver.receive("request", range(8))
    outgoing.finish()
    assert {failure_of(t).code for t in (outgoing, incoming)} == {kf.ErrorCode.MISSING}


def test_an_id_serves_once(pair):
    transfers = pair.sender.send("request", []), pair.receiver.receive("request", [])
    for transfer in transfers:
        transfer.wait(WAIT_S)
    assert failure_of(pair.sender.send("request", [])).code is kf.ErrorCode.DUPLICATE


def test_wrong_slots_are_refused_at_the_call(pair):
    cases = [
        ([0, 192], "slot 192 is out of range"),
        (np.array([2**32]), "out of range"),
        ([2**64], "out of range"),
        (range(2**64, 2**64 + 1), "out of range"),
        (range(2**62), "limit of 16777216"),
        (range(2**70), "limit of 16777216"),
        ([0.0], "integers, not float"),
        ([True], "integers, not bool"),
        ([[0]], "integers, not list"),
        ("01", "integers, not str"),
        ({0, 1}, "not set"),
        (None, "not NoneType"),
        (3, "not int"),
        (np.zeros(2, np.float32), "int32 or int64"),
        (np.zeros(2, np.uint64), "int32 or int64"),
        (torch.zeros(2, 2, dtype=torch.int64), "one dimension, not 2"),
        ({"window": [0]}, "group"),
    ]
    for slots, message in cases:
        for start in (pair.sender.send, pair.receiver.receive):
            with pytest.raises(ValueError, match=message):
                start("request", slots)
    assert_untouched(pair.source, pair.target)

    pair.prepare("request", [191], [191])
    pair.sender.send("request", [191])
    pair.receiver.receive("request", [191]).wait(WAIT_S)


@pytest.mark.gpu
def test_slots_on_a_gpu_are_refused(pair):
    with pytest.raises(ValueError, match="host memory"):
        pair.sender.send("request", torch.arange(4, device="cuda"))


def test_the_ledger_lets_many_read_a_slot_or_one_write_it(cluster, pair):
    writer = cluster.receiver(pair.source)
    with pytest.raises(ValueError, match="slot 5 is repeated"):
        writer.receive("repeats", [4, 5, 5])
    pair.sender.send("reads", [0, 1])
    pair.sender.send("reads too", [1, 2])
    writer.receive("writes", [3])
    with pytest.raises(ValueError, match="slot 1 is being read"):
        writer.receive("clashes", [4, 1])
    for start in (pair.sender.send, writer.receive):
        with pytest.raises(ValueError, match="slot 3 is being written"):
            start("clashes", [4, 3])
    assert claimed_slots(pair.source.cache) == 4


def test_wrong_pushes_are_refused_and_the_transfer_goes_on(pair):
    pair.prepare("request", range(8), range(8))
    outgoing = pair.sender.open("request", num_tokens=8)
    outgoing.push(range(4), layers=[0])
    for slots, options, message in [
        (range(3, 5), {"first_token": 3, "layers": [0]}, "pushed"),
        (range(9), {"layers": [1]}, "8"),
        (range(4), {"layers": [3]}, "layer 3"),
        (range(4), {"first_token": -1}, "first_token"),
    ]:
        with pytest.raises(ValueError, match=message):
            outgoing.push(slots, **options)
    outgoing.push(range(4, 8), first_token=4, layers=[0])
    outgoing.push(range(8), layers=[1, 2])
    pair.receiver.receive("request", range(8)).wait(WAIT_S)


def test_wrong_arguments_are_named(pair):
    send, receive = pair.sender.send, pair.receiver.receive
    pending = receive("pending", [])
    for error, message, call in [
        (ValueError, "timeout", lambda: send("request", [0], timeout=-1)),
        (ValueError, "timeout", lambda: send("request", [0], timeout=float("nan"))),
        (ValueError, "timeout", lambda: pending.wait(-1)),
        (TypeError, "timeout", lambda: send("request", [0], timeout="1")),
        (ValueError, "payload", lambda: send("request", [0], payload=bytes(2**20 + 1))),
        (TypeError, "payload", lambda: send("request", [0], payload="text")),
        (TypeError, "payload", lambda: send("request", [0], payload=kf.LATER)),
        (TypeError, "stream", lambda: send("request", [0], stream="current")),
        (TypeError, "request_id", lambda: send(7, [0])),
        (ValueError, "request_id", lambda: send("\ud800", [0])),
        (ValueError, "limit", lambda: send("x" * 2000, [0])),
        (ValueError, "skip_tokens", lambda: receive("request", [0], skip_tokens=-1)),
        (ValueError, "skip_tokens", lambda: receive("request", [0], skip_tokens=2)),
        (ValueError, "layer 3", lambda: pending.wait_layer(3)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert_untouched(pair.source, pair.target)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"coordinator": "no port"}, "no port"),
        ({"listen": "127.0.0.1:99999"}, "99999"),
        ({"transport": "pigeon"}, "pigeon"),
        ({"compression": "zip"}, "zip"),
        ({"coordinator": []}, "coordinator"),
        ({"lease": 0}, "lease"),
        ({"staging_bytes": -1}, "staging_bytes"),
    ],
)
def test_wrong_options_are_named(cluster, options, message):
    with pytest.raises(ValueError, match=message):
        cluster.sender(Pool(plain(MHA)), **options)


def test_one_of_several_ranks_needs_an_instance(cluster):
    with pytest.raises(ValueError, match="instance is required"):
        cluster.sender(Pool(plain(MHA), Place(tp_size=2)))


def test_a_tensor_is_not_a_cache(cluster):
    with pytest.raises(TypeError, match="KvCache, not Tensor"):
        cluster.sender(torch.zeros(4, 4))


def test_a_port_in_use_is_named(cluster):
    with pytest.raises(RuntimeError, match=cluster.coordinator.address):
        kf.Coordinator(listen=cluster.coordinator.address)
