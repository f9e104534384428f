"""/metrics, /healthz and /readyz, on coordinators, senders and receivers."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

import kvferry as kf
from cluster import WAIT_S, Cluster, failure_of, free_address, http_get, until
from oracle import Pool
from shapes import MHA, plain

ROOT = Path(__file__).parents[2]
ROLES = ["coordinator", "sender", "receiver"]


@pytest.fixture(scope="module")
def served():
    """The addresses by role, and the bytes that were moved."""
    addresses = {"coordinator": free_address()}
    with Cluster(metrics=addresses["coordinator"]) as cluster:
        nodes = []
        for role, start in [("sender", cluster.sender), ("receiver", cluster.receiver)]:
            addresses[role] = free_address()
            names = {"instance": f'{role} "one"\\\n', "model": 'a "model"\\\n'}
            nodes.append(start(Pool(plain(MHA)), metrics=addresses[role], **names))
        transfers = nodes[0].send("moved", range(100)), nodes[1].receive("moved", range(100))
        for transfer in transfers:
            transfer.wait(WAIT_S)
        failure_of(nodes[0].send("unwanted", [0], timeout=0.05))
        yield addresses, transfers[1].report.payload_bytes


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
@pytest.mark.parametrize("role", ROLES)
def test_promtool_finds_no_fault(served, role):
    status, page = http_get(served[0][role], "/metrics")
    assert (status, "\nkvferry_" in page) == (200, True)
    result = subprocess.run(
        ["promtool", "check", "metrics"], input=page, capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_each_alert_fires_when_it_should():
    cases = ROOT / "tests/monitoring/alerts_test.yml"
    alerts = re.findall(r"alert: (\w+)", (ROOT / "monitoring/alerts.yml").read_text())
    assert set(re.findall(r"- alertname: (\w+)", cases.read_text())) == set(alerts)
    result = subprocess.run(
        ["promtool", "test", "rules", cases], capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("page", ["monitoring/alerts.yml", "monitoring/dashboard.json"])
def test_what_is_watched_is_served(served, page):
    pages = "".join(http_get(address, "/metrics")[1] for address in served[0].values())
    watched = set(re.findall(r"kvferry_\w+", (ROOT / page).read_text()))
    assert watched
    assert watched <= set(re.findall(r"^kvferry_\w+", pages, re.M))


def test_what_is_served_is_in_the_docs(served):
    pages = "".join(http_get(address, "/metrics")[1] for address in served[0].values())
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/monitoring.md").read_text(), re.M)
    listed = set(re.findall(r"`([a-z_]+)[`{]", " ".join(cells)))
    assert set(re.findall(r"^# TYPE kvferry_(\w+)", pages, re.M)) <= listed


@pytest.mark.parametrize("role", ROLES)
def test_a_running_loop_is_healthy(served, role):
    assert http_get(served[0][role], "/healthz")[0] == 200
    assert http_get(served[0][role], "/readyz") == (200, "ok\n")


def test_bytes_and_failures_by_cause_are_counted(served):
    addresses, moved_bytes = served

    def values(role, name):
        page = http_get(addresses[role], "/metrics")[1]
        return [float(value) for value in re.findall(rf"^kvferry_{name}.* (\S+)$", page, re.M)]

    for role in ("sender", "receiver"):
        until(lambda role=role: moved_bytes in values(role, r"\w*bytes_total"))
    until(lambda: values("sender", '.*"timeout"') == [1])
    assert values("sender", r'peer_transfers_failed_total{peer="\(none\)"') == [1]
    assert values("receiver", 'peer_transfers_done_total{peer="sender .*"receive"') == [1]
    assert values("receiver", "transfer_waiting_seconds_count") == [0, 1]
    until(lambda: values("coordinator", "coordinator_transfers_done_total") == [2])


def comes_to_be(address, state, reason=""):
    until(lambda: f'kvferry_node_state{{state="{state}"}} 1\n' in http_get(address, "/metrics")[1])
    until(lambda: reason in http_get(address, "/readyz")[1])
    status, text = http_get(address, "/readyz")
    assert (status, text.split(":")[0]) == ((200, "ok\n") if state == "ready" else (503, state))
    assert http_get(address, "/healthz")[0] == 200


def test_a_node_says_why_it_is_not_ready_and_so_does_its_coordinator(cluster):
    node, listen, standby, table = (free_address() for _ in range(4))

    def comes_to_count(state):
        until(lambda: f'node_states{{state="{state}"}} 1\n' in http_get(table, "/metrics")[1])

    options = {"coordinator": [listen, standby], "token": "ours", "metrics": node}
    sender = cluster.sender(Pool(plain(MHA)), **options)
    comes_to_be(node, "unreachable", "Connection refused")
    with kf.Coordinator(listen, token="theirs", metrics=table):
        comes_to_be(node, "refused", "the tokens differ")
        comes_to_count("refused")
        assert http_get(node, "/readyz")[1].startswith(
            "refused"
        )  # whatever the standby's port says
    with kf.Coordinator(listen, token="ours"):
        comes_to_be(node, "ready")
        offer = sender.send("pending", [0])
    comes_to_be(node, "unreachable")

    assert not sender.drain(0.01)
    comes_to_be(node, "draining")
    with pytest.raises(ValueError, match="cannot start"):
        sender.send("another", [1])
    with kf.Coordinator(listen, token="ours", metrics=table):
        comes_to_count("draining")
        offer.cancel()
        assert sender.drain(WAIT_S)


def test_the_end_of_a_standing_offer_is_no_failure(cluster):
    address = free_address()
    sender = cluster.sender(Pool(plain(MHA)), metrics=address)
    assert failure_of(sender.publish("doc", [0], timeout=0.01)).code is kf.ErrorCode.TIMEOUT
    assert 'failed_total{cause="timeout"} 0\n' in http_get(address, "/metrics")[1]


def test_a_port_in_use_is_named(served):
    with pytest.raises(RuntimeError, match=served[0]["sender"]):
        kf.Coordinator(metrics=served[0]["sender"])
