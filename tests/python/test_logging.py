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
