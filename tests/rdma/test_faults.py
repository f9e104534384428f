"""Rails and peers that fail, most of them in the middle of a request."""

import itertools
import signal
import time
from pathlib import Path

import pytest
from lab import RDMA, TOKEN_BYTES, TOKENS, bytes_on, run, shape, until

SLOW, DEAD = "rate 16mbit", "loss 100%"
BOTH = (0, 1)


def uses(lab, prefill, decode, rail):
    before = bytes_on(rail)
    assert lab.move(prefill, decode) == RDMA
    return bytes_on(rail) - before > TOKENS * TOKEN_BYTES // 8


def assert_left_alone(decode):
    decode.wipe()
    time.sleep(1)
    assert decode.holds("nothing", 0)


@pytest.mark.short
def test_a_rail_that_dies_costs_only_its_share_and_is_taken_back(lab):
    prefill, decode = lab.pair(rails=BOTH)
    until(lambda: uses(lab, prefill, decode, 0) and uses(lab, prefill, decode, 1))
    shape(1, SLOW)
    request = lab.interrupt(prefill, decode, rail=1)
    shape(1, DEAD)
    assert lab.finish(prefill, decode, request) == RDMA
    assert not uses(lab, prefill, decode, 1)
    shape(1, "")
    until(lambda: uses(lab, prefill, decode, 1))


def test_a_rail_whose_nic_never_gives_up_costs_only_its_share(lab):
    prefill, decode = lab.pair(rails=BOTH, variables={"UCX_RC_RETRY_COUNT": "7"})  # without end
    until(lambda: uses(lab, prefill, decode, 1))
    shape(1, DEAD)
    assert lab.move(prefill, decode) == RDMA
    assert "its reads have stalled" in decode.warnings()


@pytest.mark.parametrize("fault", ["down", "cut"])
def test_a_rail_that_never_worked_costs_only_its_share(lab, fault):
    run("ip link set decode0 down") if fault == "down" else shape(0, DEAD)
    assert uses(lab, *lab.pair(rails=BOTH), 1)


def test_a_rail_that_drops_full_packets_is_never_used(lab):
    prefill, decode = lab.pair(rails=BOTH)
    assert lab.move(lab.node("prefill"), decode, 1) == RDMA  # has it start its rails
    run("ip link set decode1 mtu 1500")
    deadline = time.monotonic() + 3
    while time.monotonic() < deadline:
        assert lab.move(prefill, decode) == RDMA
    assert decode.warnings() == ""


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("link set decode0 down", "link set decode0 up"),
        ("address flush dev prefill0", "address add 10.2.0.1/24 dev prefill0"),
    ],
    ids=["link", "address"],
)
@pytest.mark.parametrize("rails", [(0,), BOTH], ids=["only", "second"])
def test_a_port_that_comes_up_late_serves_a_peer_that_has_connected(lab, rails, before, after):
    run(f"ip {before}")
    pair = lab.pair(rails=rails)
    assert lab.move(*pair, 16) == (RDMA if rails == BOTH else "tcp")
    run(f"ip {after}")
    until(lambda: lab.move(*pair, 16) == RDMA)
    until(lambda: uses(lab, *pair, 0))


def test_a_port_that_started_with_a_link_local_gid_takes_its_ipv4_address(lab):
    without_ipv6 = Path("/proc/sys/net/ipv6/conf/prefill0/disable_ipv6")
    run("ip address flush dev prefill0")
    without_ipv6.write_text("0")
    try:
        until(lambda: "fe80" in run("ip address show dev prefill0 -tentative"))
        prefill, decode = lab.pair()
        assert lab.move(prefill, decode, 16) == "tcp"
        assert prefill.warnings() == ""  # its rail has started
        run("ip address add 10.2.0.1/24 dev prefill0")
        until(lambda: lab.move(prefill, decode, 16) == RDMA)
    finally:
        without_ipv6.write_text("1")


def test_a_device_that_appears_after_the_node_has_started_is_used(lab):
    process = lab.process(["prefill0"])
    process.hide_rdma_devices()
    process.start("Sender", lab.coordinator)
    assert lab.move(process, lab.node("decode"), 16) == "tcp"
    process.show_rdma_devices()
    assert lab.move(process, lab.node("decode"), 16) == RDMA


def test_rails_find_each_other_however_they_are_numbered(lab):
    assert uses(lab, lab.node("prefill", BOTH), lab.node("decode", (1,)), 1)


def test_ports_that_are_up_but_cut_off_give_way_to_tcp_and_hold_up_nobody(lab):
    prefill, decode = lab.pair(rails=BOTH)
    warm = lab.node("prefill", (), transport="tcp")
    assert lab.move(warm, decode, 1) == "tcp"
    for rail in BOTH:
        shape(rail, DEAD)
    run("ip neighbour flush all")  # so that connecting waits for an Ethernet address
    decode.receive("cut off", 1, first_slot=1)
    prefill.send("cut off", 1)
    times = [time.monotonic()]
    while times[-1] < times[0] + 3:
        assert decode.end(lab.begin(warm, decode, 1)) == "tcp"
        times.append(time.monotonic())
    assert max(later - earlier for earlier, later in itertools.pairwise(times)) < 0.9
    assert decode.end("cut off") == "tcp"
    assert "no RDMA rail reaches the peer" in decode.warnings()


def test_named_ucx_takes_its_own_tcp_when_cut_off(lab):
    shape(0, DEAD)
    prefill, decode = lab.pair(transport="ucx")
    assert lab.move(prefill, decode) == "ucx/tcp"
    assert "no RDMA rail reaches the peer" in decode.warnings()


def test_named_ucx_without_tcp_tells_both_sides_which_rail_failed(lab):
    shape(0, DEAD)
    prefill, decode = lab.pair(transport="ucx", variables={"UCX_TLS": "rc"})
    request = lab.begin(prefill, decode)
    for node in (decode, prefill):
        assert "no RDMA rail reaches the peer: decode0:1 to prefill0:1: " in node.end(request)


@pytest.mark.parametrize("fault", ["down", "cut"])
def test_without_a_rail_auto_moves_to_tcp_and_comes_back(lab, fault):
    prefill, decode = lab.pair()
    shape(0, SLOW)
    request = lab.interrupt(prefill, decode)
    run("ip link set decode0 down") if fault == "down" else shape(0, DEAD)
    assert "tcp" in lab.finish(prefill, decode, request).split("+")
    assert lab.move(prefill, decode) == "tcp"
    run("ip link set decode0 up")
    shape(0, "")
    until(lambda: lab.move(prefill, decode, 16) == RDMA)


@pytest.mark.parametrize("side", [0, 1], ids=["prefill", "decode"])
def test_a_cancel_leaves_the_pages_alone(lab, side):
    pair = _, decode = lab.pair()
    shape(0, SLOW)
    request = lab.interrupt(*pair)
    pair[side].cancel(request)
    assert all(node.end(request).startswith("CANCELLED") for node in pair)
    assert_left_alone(decode)
    assert lab.move(*pair, 64) == RDMA


@pytest.mark.parametrize(
    "side", [pytest.param("prefill", marks=pytest.mark.short), pytest.param("decode")]
)
def test_a_killed_peer_is_lost_and_its_successor_served(lab, side):
    nodes = dict(zip(("prefill", "decode"), lab.pair(), strict=True))
    shape(0, SLOW)
    request = lab.interrupt(**nodes)
    nodes.pop(side).kill()
    [survivor] = nodes.values()
    assert survivor.end(request).startswith("PEER_LOST")
    assert_left_alone(survivor)
    assert lab.move(**nodes, **{side: lab.node(side)}, tokens=64) == RDMA


@pytest.mark.parametrize("side", [0, 1], ids=["prefill", "decode"])
def test_a_frozen_peer_is_lost_and_welcome_back(lab, side):
    pair = lab.pair()
    shape(0, SLOW)
    request = lab.interrupt(*pair)
    pair[side].signal(signal.SIGSTOP)
    assert pair[1 - side].end(request).startswith("PEER_LOST")
    pair[side].signal(signal.SIGCONT)
    assert pair[side].end(request).startswith("PEER_LOST")
    assert_left_alone(pair[1])
    assert lab.move(*pair, 64) == RDMA


def test_reads_that_were_given_up_write_nothing_when_their_answers_come(lab):
    prefill, decode = lab.pair()
    other = lab.node("prefill", (), transport="tcp")
    assert lab.move(prefill, decode, 16) == RDMA
    run("tc qdisc replace dev prefill0 root netem limit 10000 delay 1s")
    request = lab.begin(prefill, decode)
    time.sleep(0.5)
    prefill.kill()
    assert decode.end(request).startswith("PEER_LOST")
    # These pass through the same staging while the answers arrive.
    deadline = time.monotonic() + 3
    while time.monotonic() < deadline:
        assert lab.move(other, decode) == "tcp"
