"""Set-ups that would end as DONE with wrong bytes, if they were let through."""

import itertools
import weakref

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import kvferry as kf
from cluster import WAIT_S, claimed_slots, failure_of

AXES = "kv page token head dim"


def layer(device="cpu", fill=torch.randn):
    return fill(2, 8, 4, 2, 16, device=device)


def hand_over(cluster, source, target, request="request"):
    outgoing = cluster.sender(source).send(request, range(32))
    return outgoing, cluster.receiver(target).receive(request, range(32))


@pytest.mark.parametrize(
    ("overlapping", "words"),
    [
        (lambda t: [t.as_strided(t.shape, (1024, 64, 32, 16, 1))], "slots or heads of part"),
        (lambda t: [t[:, :4], t[:, 2:6]], 'part "k" of layer 0 overlaps part "k" of layer 1'),
    ],
)
def test_a_pool_that_overlaps_itself_can_be_sent_but_not_received(cluster, overlapping, words):
    cache = kf.KvCache(overlapping(layer()), AXES)
    cluster.sender(cache)
    with pytest.raises(ValueError, match=words):
        cluster.receiver(cache)


def test_layers_that_only_the_receiver_shares_are_a_mismatch(cluster):
    target = layer(fill=torch.zeros)
    source = kf.KvCache([layer(), layer()], AXES)
    for transfer in hand_over(cluster, source, kf.KvCache([target] * 2, AXES)):
        error = failure_of(transfer)
        assert error.code is kf.ErrorCode.MISMATCH
        assert 'part "k" of layer 0 apart from part "k" of layer 1' in str(error)
    assert not target.any()


@pytest.mark.parametrize("receiver_shares", [True, False])
def test_layers_that_the_sender_shares_arrive(cluster, receiver_shares):
    own, shared = layer(), layer()
    targets = [layer(), layer(), layer()]
    if receiver_shares:
        targets[2] = targets[1]
    source = kf.KvCache([own, shared, shared], AXES)
    hand_over(cluster, source, kf.KvCache(targets, AXES))[1].wait(WAIT_S)
    assert all(map(torch.equal, targets, [own, shared, shared]))


def test_groups_share_a_pool_by_holding_different_pages(cluster):
    def groups(pool):
        state = kf.KvCache({"ssm": pool.flatten(1)[:, :100]}, "slot dim", first_layer=1)
        return {"full": kf.KvCache(pool, "page token head dim", total_layers=2), "state": state}

    source, target = torch.randn(8, 4, 2, 16), torch.zeros(8, 4, 2, 16)
    sender, receiver = cluster.sender(groups(source)), cluster.receiver(groups(target))
    with pytest.raises(ValueError, match="another cache or group over the same tensors"):
        receiver.receive("clash", {"full": range(8), "state": [1]})
    sender.send("request", {"full": range(8), "state": [2]})
    receiver.receive("request", {"full": range(8), "state": [2]}).wait(WAIT_S)
    assert torch.equal(target.flatten()[:356], source.flatten()[:356])


@pytest.mark.parametrize(
    "describe_again",
    [
        lambda layers: kf.KvCache(layers, AXES),
        lambda layers: kf.KvCache(layers[1:], AXES),
        lambda layers: kf.KvCache([t.flatten(1, 2) for t in layers], "kv slot head dim"),
    ],
)
def test_two_caches_over_one_pool_have_one_ledger(cluster, describe_again):
    layers = [layer(), layer()]
    first = cluster.receiver(kf.KvCache(layers, AXES)).receive("first", [5, 6])
    again = describe_again(layers)
    receiver = cluster.receiver(again)
    with pytest.raises(ValueError, match="slots 6-7 is being written"):
        receiver.receive("second", [6, 7])
    assert claimed_slots(again) == 0
    receiver.receive("beside", [4, 7])
    first.cancel(wait=True)
    receiver.receive("second", [5, 6])


class Foreign:
    """A tensor of a framework whose streams torch knows nothing of."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


def by_address(tensor, owner=None, device=None):
    where = device or tensor.device
    return kf.view(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, where, owner)


def half_of_a_storage():
    return torch.empty(0).set_(torch.randn(4096).untyped_storage(), 0, layer().shape)


MOVES = {
    "share_memory_": lambda t: t.share_memory_(),
    "resize_": lambda t: t.resize_(64, *t.shape),
    "emptied": lambda t: t.untyped_storage().resize_(0),
    "set_": lambda t: t.set_(t.clone()),
    "offset": lambda t: t.set_(t.untyped_storage(), t.numel(), t.shape),
    "data": lambda t: setattr(t, "data", t.clone()),
}
FORMS = {
    "tensor": lambda t: t,
    "slice": lambda t: t[:],
    "view of a tensor": lambda t: by_address(t, t),
    "view of a slice": lambda t: by_address(t, t[0]),
    "view of a list": lambda t: by_address(t, [t]),
    "address": by_address,
    "numpy": lambda t: t.numpy()[:],
    "numpy by DLPack": np.from_dlpack,
    "capsule": torch.utils.dlpack.to_dlpack,
    "foreign": Foreign,
}
# torch itself refuses to resize what NumPy has borrowed.
CASES = sorted(set(itertools.product(FORMS, MOVES)) - {("numpy", "resize_"), ("numpy", "emptied")})


@pytest.mark.parametrize(("form", "move"), CASES)
def test_a_storage_that_has_moved_is_an_error_at_the_next_call(cluster, form, move):
    layers = [half_of_a_storage(), half_of_a_storage()]
    cache = kf.KvCache([FORMS[form](tensor) for tensor in layers], AXES)
    sender, receiver = cluster.sender(cache), cluster.receiver(cache)
    streamed = sender.open("streamed")
    MOVES[move](layers[1])
    for call in (
        lambda: sender.send("request", [0]),
        lambda: streamed.push([0]),
        lambda: receiver.receive("request", [0]),
        lambda: cluster.sender(cache),
        lambda: kf.gather(cache, [0], torch.empty(128)),
    ):
        with pytest.raises(ValueError, match="storage has moved"):
            call()


def test_a_storage_is_found_where_python_has_seen_only_a_view_of_it(cluster):
    pool = torch.nn.functional.linear(torch.ones(2, 8, 4), torch.ones(4, 4), torch.ones(4))
    cache = kf.KvCache(by_address(pool), "kv slot dim")
    pool.share_memory_()
    with pytest.raises(ValueError, match="storage has moved"):
        cluster.sender(cache)


@pytest.mark.parametrize("form", ["view of a tensor", "numpy"])
def test_a_storage_that_moved_before_the_cache_was_made_is_refused(form):
    tensor = layer()
    stale = FORMS[form](tensor)
    tensor.share_memory_()
    with pytest.raises(ValueError, match="storage has moved"):
        kf.KvCache(stale, AXES)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
def test_other_tensors_may_move_and_be_of_any_kind(cluster, form):
    source, target, other = layer(), layer(), layer()
    with FakeTensorMode():
        odd = [layer()]
    odd += [layer("meta"), torch.empty(0), torch.nn.UninitializedParameter(), weakref.proxy(other)]
    window = source[0]
    caches = [kf.KvCache(FORMS[form](tensor), AXES) for tensor in (source, target)]
    other.share_memory_()
    window.set_(other)
    hand_over(cluster, *caches)[1].wait(WAIT_S)
    assert torch.equal(target, source)


@pytest.mark.parametrize("side", [0, 1], ids=["sender", "receiver"])
def test_a_storage_that_moves_under_a_waiting_transfer_fails_it(cluster, device, side):
    pools = layer(device), layer(device)
    caches = [kf.KvCache(pool, AXES) for pool in pools]
    starts = cluster.sender(caches[0]).send, cluster.receiver(caches[1]).receive
    waiting = starts[side]("request", range(32))
    pools[side].untyped_storage().resize_(0)
    for transfer in (starts[1 - side]("request", range(32)), waiting):
        assert "storage has moved" in str(failure_of(transfer))


def test_a_model_must_be_named(cluster):
    cache = kf.KvCache(layer(), AXES)
    with pytest.raises(TypeError, match="model"):
        kf.Sender(cache, cluster.coordinator.address)
    with pytest.raises(ValueError, match="model is required"):
        cluster.receiver(cache, model="")


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.float8_e4m3fn, torch.float8_e5m2])
def test_single_bytes_travel_only_with_a_format(cluster, dtype):
    pool = layer().to(dtype)
    for start in (cluster.sender, cluster.receiver):
        with pytest.raises(ValueError, match="format is required"):
            start(kf.KvCache(pool, AXES))
        start(kf.KvCache(pool, AXES, format="scale 0.5"))


@pytest.mark.gpu
def test_a_gpu_cache_that_is_not_torchs_needs_a_stream(cluster):
    source, target = layer("cuda"), layer("cuda")
    sender = cluster.sender(kf.KvCache(Foreign(source), AXES))
    receiver = cluster.receiver(kf.KvCache(Foreign(target), AXES))
    for call in (sender.send, receiver.receive):
        with pytest.raises(ValueError, match="stream is required"):
            call("request", range(32))
    sender.send("request", range(32), stream=0)
    receiver.receive("request", range(32), stream=0).wait(WAIT_S)
    assert torch.equal(target, source)


def test_without_torchs_gpu_a_gpu_cache_needs_a_stream(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    cache = kf.KvCache(kf.view(1 << 40, (8, 16), None, "float16", "cuda:0"), "slot dim")
    with pytest.raises(ValueError, match="stream is required"):
        cache._stream_handle(None)
    assert cache._stream_handle(7) == 7


def test_a_view_takes_torchs_stream_only_over_torchs_memory(monkeypatch):
    """Host memory stands for the GPU's, since nothing here reads it."""
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _index: 7, raising=False)

    def stream_of(*views):
        return kf.KvCache(views, AXES)._stream_handle(None)

    own, array = layer(), np.zeros(layer().shape, np.float32)
    assert stream_of(by_address(own, own, "cuda:0"), by_address(own, None, "cuda:0")) == 7
    borrowed = torch.from_numpy(array)
    for foreign in (
        kf.view(1 << 40, own.shape, None, own.dtype, "cuda:0"),
        by_address(borrowed, array, "cuda:0"),
        by_address(borrowed, None, "cuda:0"),
    ):
        for views in ([foreign], [by_address(own, own, "cuda:0"), foreign]):
            with pytest.raises(ValueError, match="stream is required"):
                stream_of(*views)


def test_two_ranks_in_one_place_are_told_so(cluster):
    def rank():
        return cluster.sender(kf.KvCache(layer(), AXES, tp_size=2), instance="prefill")

    offers = [rank().send("request", [0], timeout=1) for _ in range(2)]
    errors = [str(failure_of(offer)) for offer in offers]
    assert sum("two running ranks are both prefill/tp0" in error for error in errors) == 1


def test_a_limit_is_named_as_it_is(pair):
    for timeout in (-1, 0):
        with pytest.raises(ValueError, match="timeout must be more than zero"):
            pair.sender.send("request", [0], timeout=timeout)
    for tokens in (2**24 + 1, 2**40):
        with pytest.raises(ValueError, match="limit of 16777216"):
            pair.sender.send("request", range(tokens))
    with pytest.raises(ValueError, match="first_layer must be at most 4095"):
        kf.KvCache(layer(), AXES, first_layer=2**30)
