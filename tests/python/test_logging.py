"""The engine's log in Python's `logging`."""

import ctypes
import logging
import time

import pytest

from cluster import Pair, failure_of, until
from oracle import Pool
from shapes import MHA, plain


@pytest.fixture(autouse=True)
def without_the_variable(monkeypatch):
    monkeypatch.delenv("KVFERRY_LOG", raising=False)


def test_a_warning_arrives_while_the_node_runs(cluster, caplog, capfd):
    address = cluster.coordinator.address
    cluster.receiver(Pool(plain(MHA)), token="one that the coordinator lacks")
    [record] = until(lambda: [r for r in caplog.records if address in r.getMessage()])
    assert (record.name, record.levelno) == ("kvferry", logging.WARNING)
    assert address not in capfd.readouterr().err


@pytest.mark.parametrize("level", [logging.INFO, logging.WARNING])
def test_the_loggers_level_counts_and_users_text_stays_text(cluster, caplog, level):
    caplog.set_level(level, "kvferry")
    with cluster.receiver(Pool(plain(MHA))) as receiver:
        failure_of(receiver.receive("%s {}\n", [0], timeout=0.01))
    assert any(r'"%s {}\x0a"' in line for line in caplog.messages) == (level == logging.INFO)


def test_the_engine_logs_and_works_while_python_holds_the_gil(cluster, caplog):
    caplog.set_level(logging.INFO, "kvferry")
    pair = Pair(cluster)
    pair.move()
    expiring = [pair.receiver.receive(f"late-{n}", [], timeout=0.1 * n) for n in (2, 3)]
    ctypes.PyDLL(None).usleep(1_000_000)  # PyDLL keeps the GIL
    released = time.time()
    for incoming in expiring:
        failure_of(incoming)
    pair.receiver.close()
    times = [record.created for record in caplog.records if '"late-' in record.getMessage()]
    assert len(times) == 2
    assert max(times) < released - 0.1


def test_both_ends_log_the_path(cluster, caplog, device):
    caplog.set_level(logging.INFO, "kvferry")
    ending = f" by {Pair(cluster, device).move().path}"
    until(lambda: sum(line.endswith(ending) for line in caplog.messages) == 2)
    assert {record.levelno for record in caplog.records} == {logging.INFO}


@pytest.mark.gpu
def test_gpu_pages_that_pass_through_the_host_are_a_warning(cluster, caplog, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    Pair(cluster, "cuda", transport="ucx").move()
    until(lambda: "by ucx/tcp, which takes GPU pages through host memory" in caplog.text)


@pytest.mark.parametrize(("variable", "present"), [("UCX_NET_DEVICES", "lo"), ("UCX_TLS", "tcp")])
def test_what_ucx_is_told_to_use_and_lacks_is_a_warning(
    cluster, caplog, monkeypatch, variable, present
):
    monkeypatch.setenv(variable, f"{present},mistyped")
    Pair(cluster, transport="ucx").move()
    until(lambda: "'mistyped' is not available" in caplog.text)
