"""benchmarks/report.py, and the programs whose results it reads."""

import json
import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from conftest import BIN, ROOT


def report(*arguments):
    command = [sys.executable, ROOT / "benchmarks/report.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.fixture
def results(kvferry, tmp_path):
    path = tmp_path / "results.json"
    arguments = "bench --device host --section mapped --shape narrow --tokens 16 --seconds 0.001"
    kvferry(*arguments.split(), "--output", path)
    return path


def test_every_measurement_becomes_a_table_row(results):
    rows = [line for line in report(results).stdout.splitlines() if "`narrow`" in line]
    assert [row.split(" | ")[2] for row in rows] == ["16", "1"]


def test_bars_are_as_long_as_their_rates(results, tmp_path):
    content = json.loads(results.read_text())
    content["hardware"]["gpu"] = "<a & b>"
    for row, value in zip(content["measurements"], [800, 200], strict=True):
        row["value"], row["baseline"]["value"] = value, 1000
    results.write_text(json.dumps(content))
    assert report(results, "--chart", tmp_path / "chart.svg").returncode == 0
    chart = ElementTree.parse(tmp_path / "chart.svg")
    _legend, long, short = (float(bar.get("width")) for bar in chart.iterfind("{*}rect"))
    assert long == pytest.approx(4 * short, rel=0.01)
    assert chart.find("{*}text").text.startswith("<a & b>")


def test_calls_from_python_are_timed_and_reported(tmp_path):
    path = tmp_path / "calls.json"
    command = [sys.executable, ROOT / "benchmarks/calls.py", "--tokens", "32", "--output", path]
    environment = os.environ | {"PYTHONPATH": str(BIN.parent / "python")}
    subprocess.run(command, env=environment, check=True, timeout=120)
    cases = {line.split(" | ")[0][2:] for line in report(path).stdout.splitlines()}
    assert {"alone", "alone, sender named", "send, Pages", "receive, a list"} <= cases


def test_other_json_is_refused(tmp_path):
    (tmp_path / "other.json").write_text("[]")
    assert "not written by kvferry bench" in report(tmp_path / "other.json").stderr
