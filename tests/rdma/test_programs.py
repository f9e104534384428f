"""What `kvferry doctor` and `kvferry link` tell an operator about the fabric."""

import json

import pytest
from lab import HOST, RDMA, shape


@pytest.mark.parametrize(
    ("variables", "verdict", "words"),
    [({}, "ok", "registered with prefill0:1"), ({"UCX_TLS": "tcp"}, "warning", "must allow rc")],
    ids=["usable", "UCX_TLS"],
)
def test_doctor_registers_memory_as_a_node_would(lab, variables, verdict, words):
    machine = lab.process(["prefill0"], **variables)
    machine.launch("doctor", "--json")
    status, output, errors = machine.outcome()
    assert status == 0, output + errors
    [rdma] = [f for f in json.loads(output)["findings"] if f["topic"] == "rdma"]
    assert rdma["verdict"] == verdict
    assert words in rdma["text"] + rdma["advice"]


def link(lab):
    """The path of each row, and what the dialling side has logged."""
    listener, dialler = (lab.process([end], KVFERRY_TOKEN="t") for end in ("prefill0", "decode0"))
    quick = ("--seconds", 0.001, "--pool-bytes", "32MiB", "--transport", "auto")
    listener.launch("link", "--listen", f"{HOST}:7710", *quick)
    dialler.launch("link", "--connect", f"{HOST}:7710", "--wait", 40, "--json")
    status, output, errors = dialler.outcome()
    assert (status, listener.outcome()[0]) == (0, 0), errors
    return [row["path"] for row in json.loads(output)["results"]], errors


def test_link_crosses_the_fabric_both_ways(lab):
    assert link(lab)[0] == [RDMA, RDMA]


def test_link_says_why_it_did_not(lab):
    shape(0, "loss 100%")
    paths, errors = link(lab)
    assert paths == ["tls", "tls"]
    assert "no RDMA rail reaches the peer: decode0:1 to prefill0:1" in errors
