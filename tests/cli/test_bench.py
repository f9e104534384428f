"""`kvferry demo` and `kvferry bench`, on a GPU if there is one. No test here judges a speed."""

import json
import os
import re
import signal
from pathlib import Path

import pytest


@pytest.mark.parametrize("arguments", [["--device", "host"], ["--tcp"]], ids=["host", "tcp"])
def test_demo_prints_the_path_and_the_rate(kvferry, arguments):
    output = kvferry("demo", "--tokens", 100, *arguments).stdout
    assert "100 tokens of llama3-8b, 13 MB" in output
    paths = re.findall(r"[\d.]+ GB/s over (\S+), every byte verified", output)
    assert len(paths) == 2
    assert all(("tcp" in path) == ("--tcp" in arguments) for path in paths)


def test_every_section_runs(kvferry):
    result = kvferry("bench", "--tokens", 33, "--staging-bytes", "16MiB", "--json")
    report = json.loads(result.stdout)
    assert report["errors"] == []
    assert report["hardware"]["cpu"] in result.stderr
    rows = report["measurements"]
    shapes = [("llama3-8b", 16), ("llama3-70b-tp8", 16), ("deepseek-v3", 64)]
    standard = [(shape, page) for shape, usual in shapes for page in (usual, 1)]
    assert [(r["section"], r["case"], r["shape"], r["page_size"]) for r in rows] == [
        *[("copy", case, *each) for each in standard for case in ("gather", "scatter")],
        *[("transfer", "shuffled", *each) for each in standard],
        ("layout", "shuffled", "llama3-8b", 1),
        ("layout", "TP2 NHD to TP4 HND", "llama3-8b", 16),
        ("stream", "last push to DONE", "llama3-8b", 16),
        *[("call", case, "narrow", page) for page in (16, 1) for case in ("send", "receive")],
    ]
    for row in rows:
        assert row["value"] > 0
        if row["section"] == "call":
            assert row["target"] == {"at_most": 300, "met": row["value"] <= 300}
        else:
            assert row["ratio"] == pytest.approx(row["value"] / row["baseline"]["value"])
        if row["section"] == "stream":
            assert "tcp" in row["path"]
            assert row["target"] == {"at_most": 0.1, "met": row["ratio"] <= 0.1}


def test_a_failed_section_does_not_stop_the_next(kvferry):
    arguments = "--section transfer,copy,call --shape llama3-8b --tokens 16777216 --json"
    report = json.loads(kvferry("bench", *arguments.split(), status=1).stdout)
    assert [error.split(":")[0] for error in report["errors"]] == ["copy", "transfer"]
    assert {row["section"] for row in report["measurements"]} == {"call"}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.fixture
def demo(start):
    """A demo that has begun its first request, and the process ids of its two workers."""
    process = start("kvferry", "demo", "--device", "host", "--tokens", 2048, "--timeout", 3)
    workers = []
    while len(workers) < 2:
        line = process.stdout.readline()
        assert line, process.stderr.read()
        workers += map(int, re.findall(r"\(process (\d+)\)", line))
    return process, workers


@pytest.mark.parametrize(("victim", "name"), [(0, "prefill"), (1, "decode")])
def test_a_killed_worker_is_named(demo, victim, name):
    process, workers = demo
    os.kill(workers[victim], signal.SIGKILL)
    errors = process.communicate(timeout=30)[1]
    assert process.returncode == 1
    assert f"{name} rank 0 (process {workers[victim]}) was killed by signal 9" in errors
    assert not any(map(is_running, workers))


def test_a_frozen_worker_ends_the_run(demo):
    process, workers = demo
    os.kill(workers[0], signal.SIGSTOP)
    errors = process.communicate(timeout=30)[1]
    assert process.returncode == 1
    assert re.search(r"kvferry: .*prefill", errors)
    assert not any(map(is_running, workers))


def test_workers_die_with_their_parent(demo, eventually):
    process, workers = demo
    # A stopped worker cannot notice that its socket has closed.
    os.kill(workers[0], signal.SIGSTOP)
    process.kill()
    assert eventually(lambda: not any(map(is_running, workers)))
