"""Transports, coding, tokens, lists of coordinators and draining."""

import json
import math
import threading
import time

import pytest
import torch

import kvferry as kf
from cluster import WAIT_S, Cluster, Pair, failure_of, free_address
from oracle import Place, Pool
from shapes import MHA, plain


@pytest.fixture(autouse=True)
def without_a_token_in_the_environment(monkeypatch):
    for name in ("KVFERRY_TOKEN", "KVFERRY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("transport", ["auto", "mapped"])
def test_one_machine_maps(cluster, device, transport):
    path = Pair(cluster, device, transport=transport).move().path
    assert path == {"cpu": "mapped/host", "cuda": "mapped/gpu"}[device]


def test_ucx_is_taken_when_asked_for(cluster, device):
    assert Pair(cluster, device, transport="ucx").move().path.startswith("ucx/")


@pytest.mark.parametrize("coding", [{}, {"checksum": True, "compression": "on"}], ids=str)
@pytest.mark.parametrize(
    ("token", "encrypts", "path"),
    [
        (None, (True, True), "tcp"),
        ("secret", (True, True), "tls"),
        ("secret", (True, False), "tls"),
        ("secret", (False, True), "tls"),
        ("secret", (False, False), "tcp"),
    ],
)
def test_tcp_encrypts_with_a_token_unless_both_decline(device, token, encrypts, path, coding):
    with Cluster(token=token) as cluster:
        source, target = (Pool(plain(MHA), Place(device=device)) for _ in range(2))
        source.write("request", range(100))
        target.expect("request", range(50, 150))
        options = {"transport": "tcp", "token": token, **coding}
        cluster.sender(source, encrypt=encrypts[0], **options).send("request", range(100))
        receiver = cluster.receiver(target, encrypt=encrypts[1], **options)
        incoming = receiver.receive("request", range(50, 150))
        incoming.wait(WAIT_S)
        assert incoming.report.path == path
        target.check()


def test_ucx_obeys_its_own_variables(cluster, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    assert Pair(cluster, transport="ucx").move().path == "ucx/tcp"


def test_sides_with_no_transport_in_common_fail(cluster):
    cluster.sender(Pool(plain(MHA)), transport="ucx").send("request", [0])
    receiver = cluster.receiver(Pool(plain(MHA)), transport="mapped")
    error = failure_of(receiver.receive("request", [0]))
    assert error.code is kf.ErrorCode.MISMATCH
    assert "transport" in str(error)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [{}, {"transport": "ucx"}, {"checksum": True, "compression": "on"}], ids=str
)
def test_max_sms_bounds_every_kernel(cluster, tmp_path, options):
    def most_blocks(**budget):
        pools = [torch.randn(2, 512, 8, 64, device="cuda").bfloat16() for _ in range(2)]
        source, target = (kf.KvCache(pool, "kv slot head dim") for pool in pools)
        sender = cluster.sender(source, **options, **budget)
        receiver = cluster.receiver(target, **options, **budget)
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            sender.send(str(budget), range(512))
            receiver.receive(str(budget), range(512)).wait(WAIT_S)
        assert torch.equal(*pools)
        profile.export_chrome_trace(str(tmp_path / "trace.json"))
        events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        return max(math.prod(e["args"]["grid"]) for e in events if e.get("cat") == "kernel")

    assert most_blocks(max_sms=1) == 1 < most_blocks()


def test_checksums_travel_with_the_bytes(cluster, device):
    report = Pair(cluster, device, checksum=True).move()
    assert report.payload_bytes < report.wire_bytes < 1.01 * report.payload_bytes


@pytest.mark.parametrize(("compression", "most", "least"), [("on", 0.8, 0.6), ("off", 1, 1)])
def test_compression_loses_nothing(cluster, device, compression, most, least):
    source = torch.randn(2, 512, 8, 64, generator=torch.manual_seed(0)).to(device, torch.bfloat16)
    target = torch.zeros_like(source)
    cluster.sender(kf.KvCache(source, "kv slot head dim")).send("request", range(512))
    receiver = cluster.receiver(kf.KvCache(target, "kv slot head dim"), compression=compression)
    incoming = receiver.receive("request", range(512))
    incoming.wait(WAIT_S)
    assert torch.equal(source, target)
    assert least <= incoming.report.wire_bytes / incoming.report.payload_bytes <= most


def test_a_token_comes_as_an_argument_a_variable_or_a_file(monkeypatch, tmp_path):
    with Cluster(token="open sesame") as cluster:
        Pair(cluster, token="open sesame").move("argument")
        (tmp_path / "token").write_bytes(b"\xef\xbb\xbfopen sesame\r\n")
        monkeypatch.setenv("KVFERRY_TOKEN_FILE", str(tmp_path / "token"))
        Pair(cluster).move("file")
        monkeypatch.setenv("KVFERRY_TOKEN_FILE", str(tmp_path / "absent"))
        monkeypatch.setenv("KVFERRY_TOKEN", "open sesame")
        Pair(cluster).move("variable")


@pytest.mark.parametrize("token", ["open barley", None])
def test_a_node_without_the_token_is_told_so_and_not_the_token(token):
    with Cluster(token="open sesame") as cluster:
        receiver = cluster.receiver(Pool(plain(MHA)), token=token)
        message = str(failure_of(receiver.receive("request", [0], timeout=1)))
    assert "token" in message
    assert "open " not in message


def test_listening_beyond_loopback_is_refused_without_a_token(cluster):
    for start in (kf.Coordinator, lambda **options: cluster.sender(Pool(plain(MHA)), **options)):
        with pytest.raises(ValueError, match=r"token.*insecure"):
            start(listen="0.0.0.0:0")
        with pytest.raises(TypeError, match="insecure"):
            start(listen="0.0.0.0:0", insecure="false")


def test_the_coordinator_that_serves_is_found_in_a_list(cluster):
    Pair(cluster, coordinator=[free_address(), cluster.coordinator.address]).move()


def test_closing_with_a_drain_lets_a_transfer_finish(pair):
    pair.prepare("request", range(8), range(8))
    incoming = pair.receiver.receive("request", range(8))
    late_sender = threading.Timer(0.1, pair.sender.send, ["request", range(8)])
    late_sender.start()
    pair.receiver.close(drain=WAIT_S)
    late_sender.join()
    assert incoming.state is kf.State.DONE


def test_a_drain_that_runs_out_cancels_the_rest(pair):
    incoming = pair.receiver.receive("request", range(8))
    started = time.monotonic()
    pair.receiver.close(drain=0.1)
    assert incoming.state is kf.State.CANCELLED
    assert time.monotonic() - started >= 0.1
