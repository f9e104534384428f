"""`kvferry status` on a busy fleet. tests/cli has the rest."""

import json
import re
import subprocess
import sys

import pytest

from cluster import WAIT_S, Cluster, failure_of, until
from oracle import Pool
from shapes import MHA, plain

REQUESTS = 300


@pytest.fixture(scope="module")
def status():
    """Of a sender, a receiver with which all goes well, and a draining one that has had a fault."""
    with Cluster() as cluster:
        sender = cluster.sender(Pool(plain(MHA)), instance="prefill")
        good, bad = (cluster.receiver(Pool(plain(MHA)), instance=name) for name in ("good", "bad"))
        mismatched = sender.send("short", range(8)), bad.receive("short", range(9))
        for transfer in mismatched:
            failure_of(transfer)
        for request in map(str, range(REQUESTS)):
            for transfer in sender.send(request, range(8)), good.receive(request, range(8)):
                transfer.wait(WAIT_S)
        bad.drain()

        def ask(*arguments):
            command = ["kvferry", "status", "--coordinator", cluster.coordinator.address]
            return subprocess.check_output(
                [sys.executable, "-m", *command, *arguments], text=True, timeout=60
            )

        until(lambda: "1 draining\nRequests: 0 pending" in ask())
        yield ask, transfer.report.payload_bytes


def test_a_summary_and_the_pairs_come_first_and_all_fits_a_screen(status):
    lines = status[0]().splitlines()
    assert lines[0] == "Nodes: 2 ready, 1 draining"
    assert re.search(rf" s, {REQUESTS} done, 1 failed, 0 cancelled, [\d.]+ [kMG]B/s$", lines[1])
    assert lines[4].split()[:4] == ["prefill", "bad", "0", "1"]
    assert "token" in lines[4]
    assert re.match(rf"prefill +good +{REQUESTS} +0( +[\d.]+ [kMG]B/s){{2}} +[\d.]+ ms", lines[5])
    assert re.match(r'bad +receiver +draining +"test" +127.0.0.1 ', lines[8])
    assert lines[-1].startswith(f"and {REQUESTS + 1 - 10} more; see --all")
    assert len(lines) < 40
    assert len(status[0]("--all").splitlines()) > 2 * REQUESTS


@pytest.mark.parametrize("narrowing", [["--failed"], ["--node", "bad"]])
def test_a_fault_is_found_behind_all_that_went_well(status, narrowing):
    text = status[0](*narrowing)
    assert '"short" failed: ' in text
    assert "good" not in text


def test_json_has_each_pairs_figures(status):
    [pair] = json.loads(status[0]("--json", "--node", "good"))["pairs"]
    assert (pair["done"], pair["payload_bytes"]) == (REQUESTS, REQUESTS * status[1])
    assert pair["moving_s"] > 0
