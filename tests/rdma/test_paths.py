"""RDMA is taken where it works, costs little, and is given up loudly where it does not."""

import os
import re
import subprocess
import time
from pathlib import Path

import pytest
from lab import (
    HOST,
    PROGRAMS,
    RDMA,
    TOKEN_BYTES,
    TOKENS,
    bytes_on,
    connected_queue_pairs,
    run,
    until,
)

DEPS = Path(__file__).resolve().parents[2] / ".deps"


@pytest.mark.short
def test_auto_takes_rdma_with_the_wheels_ucx_and_opens_no_port_for_it(lab):
    prefill, decode = lab.pair(variables={"UCX_NET_DEVICES": "all"})
    before = bytes_on(0)
    assert lab.move(prefill, decode) == RDMA
    assert bytes_on(0) - before >= TOKENS * TOKEN_BYTES
    assert re.search("/(verbs/lib|kvferry/ucx)/ucx/libuct_ib.so", decode.read("maps"))
    assert len(prefill.listening_addresses()) == 1
    assert decode.listening_addresses() == []
    assert prefill.warnings() + decode.warnings() == ""


@pytest.mark.parametrize("transport", ["auto", "ucx"])
def test_conda_forges_ucx_reads_from_the_wheels(lab, transport):
    if not (DEPS / "conda-ucx").exists():
        pytest.skip("scripts/setup needs micromamba for conda-forge's UCX")
    conda = {"KVFERRY_UCX_DIR": str(DEPS / "conda-ucx/lib")}
    decode = lab.node("decode", variables=conda, transport=transport)
    assert lab.move(lab.node("prefill", transport=transport), decode) == RDMA


def test_a_receiver_needs_no_listen_address(lab):
    assert lab.move(lab.node("prefill"), lab.node("decode", listen="127.0.0.1:0"), 16) == RDMA


def test_the_conformance_suite_passes(lab):
    variables = {"UCX_NET_DEVICES": "prefill0:1", "KVFERRY_TEST_RDMA_PATH": RDMA}
    suite = [PROGRAMS / "conformance_test", "--gtest_filter=Host/*"]
    result = subprocess.run(suite, env=os.environ | variables, text=True, stdout=subprocess.PIPE)
    assert result.returncode == 0, result.stdout
    assert "[       OK ] Host/Conformance.SenderOutlivesItsReceiver/HostUcxRdma" in result.stdout


def test_chaos_breaks_no_promise(lab):
    variables = {"UCX_NET_DEVICES": "prefill0:1", "UCX_TLS": "rc"}
    settings = "transport=ucx network=loopback convert=1 transfers=2000 round=400 lease_ms=5000"
    chaos = [PROGRAMS / "chaos", *settings.split()]
    result = subprocess.run(chaos, env=os.environ | variables, text=True, stdout=subprocess.PIPE)
    print(result.stdout)
    assert result.returncode == 0
    assert re.search(rf"^paths: +\d+ {RDMA}$", result.stdout, re.MULTILINE)


@pytest.mark.parametrize("wide", ["prefill", "decode"])
def test_a_peer_pins_at_most_4_mib_takes_4_descriptors_and_leaves_no_connection(lab, wide):
    # A sender learns by UCX's keepalive that a connection has gone.
    hub = lab.node(wide, variables={"UCX_KEEPALIVE_INTERVAL": "1s"})
    pinned, descriptors = hub.pinned_bytes(), len(hub.descriptors())
    peers = [lab.node("decode" if wide == "prefill" else "prefill") for _ in range(6)]
    for peer in peers:
        assert lab.move(*((hub, peer) if wide == "prefill" else (peer, hub)), 16) == RDMA
    pinned_each = (hub.pinned_bytes() - pinned) / len(peers)
    descriptors_each = (len(hub.descriptors()) - descriptors) / len(peers)
    print(f"{pinned} bytes alone; {pinned_each} and {descriptors_each} descriptors for each peer")
    assert pinned_each <= 4 << 20
    assert descriptors_each <= 4
    assert connected_queue_pairs(f"{wide}0") == len(peers)
    for number, peer in enumerate(peers):
        peer.close() if number % 2 else peer.kill()
    until(lambda: connected_queue_pairs(f"{wide}0") == 0)


@pytest.mark.short
def test_a_low_limit_on_locked_memory_is_named_and_tcp_serves(lab):
    decode = lab.process(["decode0"])
    decode.limit_locked_memory(8 << 20)
    decode.start("Receiver", lab.coordinator, staging_bytes=16 << 20)
    assert lab.move(lab.node("prefill"), decode, 16) == "tcp"
    assert "ulimit -l" in decode.warnings()


@pytest.mark.parametrize(
    ("rails", "variables", "remedy"),
    [
        ((), {}, "/dev/infiniband"),
        ((0,), {"KVFERRY_UCX_DIR": str(DEPS / "ucx/libucx/lib")}, "has no verbs module"),
        ((0,), {"UCX_TLS": "tcp"}, "UCX_TLS=tcp must allow rc"),
        ((0,), {"UCX_NET_DEVICES": "control"}, "UCX_NET_DEVICES=control leaves them out"),
    ],
    ids=["no device", "PyPI's UCX", "UCX_TLS", "UCX_NET_DEVICES"],
)
def test_active_ports_that_cannot_be_used_are_a_warning_with_the_remedy(
    lab, rails, variables, remedy
):
    prefill = lab.node("prefill", rails, variables)
    until(lambda: remedy in prefill.warnings())
    assert lab.move(prefill, lab.node("decode"), 16) == "tcp"
    assert prefill.warnings().count("RDMA is active") == 1
    assert len(prefill.listening_addresses()) == 1


def test_two_containers_that_see_a_device_wake_each_other(lab):
    run("ip netns add box")
    try:
        run("ip link add outside up type veth peer name inside netns box")
        run("ip address add 10.3.0.1/24 dev outside")
        run("ip -n box address add 10.3.0.2/24 dev inside")
        run("ip -n box link set inside up")
        run(f"ip -n box route add {HOST} via 10.3.0.1")
        # As on InfiniBand, no route decides whether the device reaches the peer.
        common = {"container": True, "UCX_IB_ROCE_REACHABILITY_MODE": "all"}
        prefill, decode = lab.process(["prefill0"], **common), lab.process(["prefill0"], **common)
        decode.join_network("box")
        prefill.start("Sender", lab.coordinator, transport="ucx", listen="10.3.0.1:0")
        decode.start("Receiver", lab.coordinator, transport="ucx", listen="10.3.0.2:0")
        assert lab.move(prefill, decode) in ("ucx/sysv", "ucx/posix")
        time.sleep(0.5)  # both fall asleep
        began = time.monotonic()
        lab.move(prefill, decode)
        print(f"{time.monotonic() - began:.2f} s")
        assert time.monotonic() - began < 3
    finally:
        run("ip netns delete box")
