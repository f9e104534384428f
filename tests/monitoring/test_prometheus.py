"""The dashboard's queries and the alert rules, on a real Prometheus that scrapes a real fleet."""

import itertools
import json
import math
import re
import subprocess
import threading
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cluster import WAIT_S, Cluster, failure_of, free_address, http_get
from oracle import Pool
from shapes import MHA, plain

MONITORING = Path(__file__).parents[2] / "monitoring"
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
QUERIES = {
    f"{panel['title']} {target['refId']}": target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", [])
}
LATE_S = 0.03


def patiently(condition):
    deadline = time.monotonic() + 3 * WAIT_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.1)
    return result


@pytest.fixture(scope="module")
def fleet():
    """The addresses of a coordinator, a late sender, its receiver and a node with a wrong token."""
    addresses = {name: free_address() for name in ("coordinator", "prefill", "decode", "stranger")}
    with Cluster(token="ours", metrics=addresses["coordinator"]) as cluster:

        def start(kind, name, token="ours"):
            return kind(Pool(plain(MHA)), instance=name, token=token, metrics=addresses[name])

        sender, receiver = start(cluster.sender, "prefill"), start(cluster.receiver, "decode")
        start(cluster.receiver, "stranger", token="theirs")
        stop = threading.Event()

        def work():
            for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
                incoming = receiver.receive(f"good-{number}", range(100))
                time.sleep(LATE_S)
                sender.send(f"good-{number}", range(100)).wait(WAIT_S)
                incoming.wait(WAIT_S)
                failure_of(receiver.receive(f"bad-{number}", [0], timeout=0.001))

        with ThreadPoolExecutor(1) as thread:
            working = thread.submit(work)
            yield list(addresses.values())
            stop.set()
            working.result()


@pytest.fixture(scope="module")
def ask(fleet, tmp_path_factory):
    """Calls Prometheus's API."""
    folder, address = tmp_path_factory.mktemp("prometheus"), free_address()
    settings = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(MONITORING / "alerts.yml")],
        "scrape_configs": [{"job_name": "fleet", "static_configs": [{"targets": fleet}]}],
    }
    (folder / "settings.yml").write_text(json.dumps(settings))

    def is_ready():
        assert server.poll() is None
        try:
            return http_get(address, "/-/ready")[0] == 200
        except ConnectionError:
            return False

    def call(method, **arguments):
        status, text = http_get(address, f"/api/v1/{method}?{urllib.parse.urlencode(arguments)}")
        assert status == 200, text
        return json.loads(text)["data"]

    options = ["--config.file=settings.yml", "--storage.tsdb.path=data"]
    command = ["prometheus", *options, f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=folder) as server:
        try:
            patiently(is_ready)
            patiently(lambda: call("query", query="min(count_over_time(up[1m])) > 4")["result"])
            yield call
        finally:
            server.kill()


def expand(query):
    """As Grafana does."""
    variables = {"job": "fleet", "node": ".*", "__rate_interval": "10s"}
    return re.sub(r"\$(\w+)", lambda match: variables[match[1]], query)


def draw(ask, name):
    """A query's values, by their legends."""
    title, letter = name.rsplit(" ", 1)
    [panel] = (panel for panel in DASHBOARD["panels"] if panel["title"] == title)
    [legend] = (t["legendFormat"] for t in panel["targets"] if t["refId"] == letter)
    return {
        re.sub(r"{{(\w+)}}", lambda m, s=series: s["metric"][m[1]], legend): float(
            series["value"][1]
        )
        for series in ask("query", query=expand(QUERIES[name]))["result"]
    }


@pytest.mark.parametrize("name", QUERIES)
def test_each_query_draws_numbers_with_the_labels_of_its_legend(ask, name):
    values = draw(ask, name).values()
    assert values
    assert all(map(math.isfinite, values))


def test_each_variable_has_values(ask, fleet):
    found = {}
    for variable in DASHBOARD["templating"]["list"]:
        if match := re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]):
            values = ask(f"label/{match[2]}/values", **{"match[]": expand(match[1])})
            found[variable["name"]] = set(values)
    assert found == {"job": {"fleet"}, "node": set(fleet[1:])}


def test_the_dashboard_shows_what_is_wrong(ask):
    assert draw(ask, "Not ready A") == {"stranger: refused": 1}
    assert draw(ask, "Longest waits A")["prefill to decode"] > LATE_S * 0.9
    assert list(draw(ask, "Most failures A")) == ["decode: receive, (none)"]
    assert list(draw(ask, "Throughput by path A")) == ["mapped/host"]


def test_just_the_alerts_that_have_cause_are_raised(ask):
    def raised():
        return {
            (a["labels"]["alertname"], a["labels"].get("name")) for a in ask("alerts")["alerts"]
        }

    expected = {
        ("KvferryNodeRefused", "stranger"),
        ("KvferryHostsRefused", None),
        ("KvferryTransfersFailing", "decode"),
    }
    patiently(lambda: raised() >= expected)
    assert raised() == expected
    rules = [rule for group in ask("rules")["groups"] for rule in group["rules"]]
    assert {rule["health"] for rule in rules} == {"ok"}
