"""/metrics and /healthz, on a coordinator, a sender and a receiver that have moved a request."""

import http.client
import re
import shutil
import subprocess

import pytest

import kvferry as kf
from cluster import WAIT_S, Cluster, failure_of, free_address, until
from oracle import Pool
from shapes import MHA, plain

ROLES = ["coordinator", "sender", "receiver"]


def get(address, path):
    connection = http.client.HTTPConnection(address, timeout=WAIT_S)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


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
    status, page = get(served[0][role], "/metrics")
    assert (status, "\nkvferry_" in page) == (200, True)
    result = subprocess.run(
        ["promtool", "check", "metrics"], input=page, capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("role", ROLES)
def test_a_running_loop_is_healthy(served, role):
    assert get(served[0][role], "/healthz")[0] == 200


def test_bytes_and_failures_by_cause_are_counted(served):
    addresses, moved_bytes = served

    def values(role, name):
        page = get(addresses[role], "/metrics")[1]
        return [float(value) for value in re.findall(rf"^kvferry_{name}.* (\S+)$", page, re.M)]

    for role in ("sender", "receiver"):
        until(lambda role=role: moved_bytes in values(role, r"\w*bytes_total"))
    until(lambda: values("sender", '.*"timeout"') == [1])


def test_a_port_in_use_is_named(served):
    with pytest.raises(RuntimeError, match=served[0]["sender"]):
        kf.Coordinator(metrics=served[0]["sender"])
