"""The engine keeps to the order of the caller's CUDA streams, and out of its graph captures."""

import concurrent.futures
import contextlib
import os

import pytest
import torch

from cluster import WAIT_S, Pair
from oracle import Place, Pool
from shapes import MHA, mha, plain

pytestmark = pytest.mark.gpu

ROUNDS = int(os.environ.get("KVFERRY_TEST_ROUNDS", "5"))
WAYS = ["default stream", "current stream", "torch stream", "handle"]


def delay():
    """Holds the current stream up for about 50 ms."""
    torch.cuda._sleep(100_000_000)


@pytest.fixture(params=["auto", "ucx"])
def transport(request):
    """The receiver's copy reads the pool itself, or a gather and a scatter go through staging."""
    return request.param


def ordered_by(way):
    """A stream, the context in which to call kvferry, and the arguments that name the stream."""
    if way == "default stream":
        return torch.cuda.default_stream(), contextlib.nullcontext, {}
    stream = torch.cuda.Stream()
    if way == "current stream":
        return stream, lambda: torch.cuda.stream(stream), {}
    named = stream if way == "torch stream" else stream.cuda_stream
    return stream, contextlib.nullcontext, {"stream": named}


@pytest.mark.parametrize("way", WAYS)
def test_slots_are_read_after_the_work_queued_before(cluster, transport, way):
    pair = Pair(cluster, "cuda", transport=transport)
    stream, context, named = ordered_by(way)
    returned_early = []
    for number in range(ROUNDS):
        request, slots = f"request-{number}", pair.source.shuffled_slots(100, number)
        pair.source.expect(request, slots)
        pair.target.expect(request, range(100))
        prefill = pair.source.prepare_upload()
        incoming = pair.receiver.receive(request, range(100))
        with torch.cuda.stream(stream):
            delay()
            prefill()
        with context():
            if number % 2:
                outgoing = pair.sender.open(request, 100)
                outgoing.push(slots, **named)
            else:
                outgoing = pair.sender.send(request, slots, **named)
        returned_early.append(not stream.query())
        incoming.wait(WAIT_S)
        outgoing.wait(WAIT_S)
        pair.target.check(request)
    assert any(returned_early[0::2]), "send waited for the stream"
    assert any(returned_early[1::2]), "push waited for the stream"


@pytest.mark.parametrize("way", WAYS)
def test_received_data_survives_a_fill_queued_before(cluster, transport, way):
    pair = Pair(cluster, "cuda", transport=transport)
    stream, context, named = ordered_by(way)
    layers = [layer for layers in pair.target.tensors["parts"].values() for layer in layers]
    returned_early = []
    for number in range(ROUNDS):
        request = f"request-{number}"
        pair.prepare(request, range(96), range(96))
        torch.cuda.synchronize()
        outgoing = pair.sender.send(request, range(96), stream=torch.cuda.Stream())
        with torch.cuda.stream(stream):
            delay()
            for layer in layers:
                layer[:6].zero_()
        with context():
            incoming = pair.receiver.receive(request, range(96), **named)
        returned_early.append(not stream.query())
        incoming.wait(WAIT_S)
        outgoing.wait(WAIT_S)
        torch.cuda.synchronize()
        pair.target.check(request)
    assert any(returned_early), "receive waited for the stream"


def test_staging_is_not_reused_while_a_busy_gpu_delays_gather_and_scatter(cluster):
    source, target = (Pool(plain(mha(dim=128)), Place(pages=64, device="cuda")) for _ in range(2))
    source_slots, target_slots = source.shuffled_slots(1000, 1), target.shuffled_slots(1000, 2)
    source.write("request", source_slots)
    target.expect("request", target_slots)
    sender = cluster.sender(source, transport="ucx", staging_bytes=1 << 20)
    receiver = cluster.receiver(target, transport="ucx", staging_bytes=1 << 20)
    load = torch.ones(1 << 28, device="cuda")
    sender.send("connect", [])
    receiver.receive("connect", []).wait(WAIT_S)
    torch.cuda.synchronize()

    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(300):
            load.mul_(1.0)
    sender.send("request", source_slots)
    receiver.receive("request", target_slots).wait(WAIT_S)
    target.check()
    torch.cuda.synchronize()


@pytest.mark.parametrize("node_starts", ["before", "during"])
def test_a_graph_is_captured_while_transfers_and_a_new_connection_proceed(
    cluster, transport, node_starts
):
    pair = Pair(cluster, "cuda", transport=transport)
    newcomer = Pool(plain(MHA), Place(device="cuda"))
    pair.prepare("warm-up", range(8), range(8))
    pair.prepare("known peer", range(8, 80), range(8, 80))
    newcomer.write("new peer", range(72))
    pair.target.expect("new peer", range(100, 172))
    pair.sender.send("warm-up", range(8))
    pair.receiver.receive("warm-up", range(8)).wait(WAIT_S)
    early_sender = cluster.sender(newcomer) if node_starts == "before" else None
    side = torch.cuda.Stream()

    def hand_over_both():
        new_sender = early_sender or cluster.sender(newcomer)
        for transfer in [
            pair.sender.send("known peer", range(8, 80), stream=side),
            new_sender.send("new peer", range(72), stream=side),
            pair.receiver.receive("known peer", range(8, 80), stream=side),
            pair.receiver.receive("new peer", range(100, 172), stream=side),
        ]:
            transfer.wait(WAIT_S)

    counter, graph = torch.zeros(1, device="cuda").add_(0), torch.cuda.CUDAGraph()
    # In the default mode of capture, an unsafe CUDA call on any thread spoils the graph.
    with concurrent.futures.ThreadPoolExecutor(1) as scheduler, torch.cuda.graph(graph):
        counter.add_(1)
        scheduler.submit(hand_over_both).result()
        counter.add_(2)
    graph.replay()
    graph.replay()
    assert counter.item() == 6
    pair.target.check()
