"""`kvferry demo` and `kvferry bench`, on a GPU if there is one. No test here judges a speed."""

import json
import math
import os
import random
import re
import signal
import struct
from pathlib import Path

import pytest

from conftest import BIN, ROOT


@pytest.mark.parametrize("arguments", [["--device", "host"], ["--tcp"]], ids=["host", "tcp"])
def test_demo_prints_the_path_and_the_rate(kvferry, arguments):
    output = kvferry("demo", "--tokens", 100, *arguments).stdout
    assert "100 tokens of llama3-8b, 13 MB" in output
    paths = re.findall(r"[\d.]+ GB/s over (\S+), every byte verified", output)
    assert len(paths) == 2
    assert all(("tcp" in path) == ("--tcp" in arguments) for path in paths)


SHAPES = [("llama3-8b", 16), ("llama3-70b-tp8", 16), ("deepseek-v3", 64)]
STANDARD = [(shape, page) for shape, usual in SHAPES for page in (usual, 1)]
QUICK = ["--tokens", 17, "--staging-bytes", "8MiB", "--seconds", 0.001]


@pytest.fixture
def bench(kvferry):
    """The rows of one section. It skips the test if the section skips itself."""

    def run(section, *arguments):
        result = kvferry("bench", "--section", section, *QUICK, "--json", *arguments)
        report = json.loads(result.stdout)
        assert report["errors"] == []
        assert report["hardware"]["cpu"] in result.stderr
        rows = report["measurements"]
        if not rows:
            pytest.skip(report["skipped"][0])
        for row in rows:
            assert row["section"] == section
            assert row["value"] > 0
            if "baseline" in row:
                assert row["ratio"] == pytest.approx(row["value"] / row["baseline"]["value"])
            if target := row.get("target"):
                judged = row.get("ratio", row["value"])
                met = target.get("at_least", 0) <= judged <= target.get("at_most", judged)
                assert target["met"] == met
        return rows

    return run


@pytest.fixture
def real_kv(tmp_path):
    """A file of normally distributed bf16 values, whose exponents shrink as those of KV do."""
    draw = random.Random(1)
    path = tmp_path / "kv.bin"
    path.write_bytes(b"".join(struct.pack("<f", draw.gauss(0, 1))[2:] for _ in range(50_001)))
    return path


@pytest.mark.parametrize(
    ("section", "path"),
    [("mapped", "mapped/"), ("ucx", "ucx/(?!tcp)"), ("nccl", "nccl")],
)
def test_a_path_is_measured_on_every_shape_beside_a_ceiling(bench, section, path):
    rows = bench(section)
    beside_gets = STANDARD[:4] if section == "ucx" else []
    assert [(row["shape"], row["page_size"]) for row in rows] == STANDARD + beside_gets
    assert all(re.match(path, row["path"]) and "baseline" in row for row in rows)


def test_tcp_is_measured_in_the_clear_and_with_tls_beside_bare_sockets(bench, monkeypatch):
    monkeypatch.setenv("KVFERRY_TOKEN", "must not encrypt the clear rows")
    rows = bench("tcp")
    cases = [(path, *case) for path in ("tcp", "tls") for case in STANDARD]
    assert [(row["path"], row["shape"], row["page_size"]) for row in rows] == cases
    assert all(re.fullmatch(r"\d+ sockets?", row["baseline"]["name"]) for row in rows)


def test_the_tcp_flag_measures_ucx_instead(bench):
    assert [row["path"] for row in bench("tcp", "--tcp", "--shape", "narrow")] == ["ucx/tcp"] * 2


@pytest.mark.parametrize(
    ("section", "cases"),
    [
        ("copy", ["gather", "scatter"]),
        ("convert", ["gather to FP8"]),
        ("blocks", ["runs of 4", "one run"]),
        ("context", ["CP4 to CP2"]),
        ("layout", ["shuffled", "TP2 NHD to TP4 HND"]),
        ("fragments", ["shuffled", "send returns"]),
        ("expandable", ["mappings of 20 MiB"]),
        ("stream", ["last push to DONE"]),
        ("call", ["send", "receive"]),
        ("latency", ["p50", "p99", "CPU time", "p50, sender named", "CPU time, sender named"]),
        ("decode", ["arriving", "mean step", "p99 step", "sender late: mean step"]),
        ("checksum", ["checked"]),
        ("scale", ["10 times the tokens", "40 requests", "host memory but pools"]),
        ("startup", ["ready, 60 times the pages", "first request after that"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_section_gives_its_cases(bench, section, cases):
    assert set(cases) <= {row["case"] for row in bench(section)}


def test_decode_steps_are_timed_beside_every_path(bench):
    paths = {row["path"].split("/")[0] for row in bench("decode") if row["case"] == "p99 step"}
    assert paths >= {"mapped", "ucx", "tcp"}


GQA = {
    "num_hidden_layers": 3,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "hidden_size": 1024,
}
LAYER_TYPES = ["linear_attention", "full_attention", "sliding_attention"]


@pytest.mark.parametrize(
    ("config", "tp", "shape"),
    [
        (GQA, 1, "3 layers of K and V, 4 x 128 bytes"),
        (GQA, 2, "3 layers of K and V, 2 x 128 bytes"),
        (GQA, 8, "3 layers of K and V, 1 x 128 bytes"),
        (GQA | {"head_dim": 100, "limit": [0, math.inf]}, 1, "3 layers of K and V, 4 x 200 bytes"),
        (GQA | {"num_key_value_heads": None}, 2, "3 layers of K and V, 8 x 128 bytes"),
        (GQA | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}, 8, "3 layers of a latent, 1 x 1152"),
        (GQA | {"kv_lora_rank": 512, "qk_rope_head_dim": 0}, 1, "3 layers of a latent, 1 x 1024"),
        (GQA | {"attn_config": {"kv_n_heads": 2}}, 1, "3 layers of K and V, 2 x 128 bytes"),
        (GQA | {"multi_query_attention": False}, 2, "3 layers of K and V, 8 x 128 bytes"),
        (GQA | {"layer_types": LAYER_TYPES}, 1, "2 layers of K and V, 4 x 128 bytes"),
        ({"hidden_size": 8, "text_config": GQA}, 1, "3 layers of K and V, 4 x 128 bytes"),
        (
            {"n_layer": 2, "n_head": 4, "n_embd": 64, "multi_query": True},
            1,
            "2 layers of K and V, 1 x 32",
        ),
    ],
)
def test_a_configuration_gives_the_shape(kvferry, tmp_path, config, tp, shape):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(config, indent=2), encoding="utf-8-sig")
    result = kvferry("bench", "--config", path, "--tp", tp, "--section", "mapped", *QUICK, "--json")
    assert f"config: {shape}" in result.stderr
    assert [row["shape"] for row in json.loads(result.stdout)["measurements"]] == ["config"] * 2


@pytest.mark.parametrize(
    ("config", "tp", "cause"),
    [
        (GQA | {"num_hidden_layers": None}, 1, '"num_hidden_layers" is missing'),
        (
            {"text_config": GQA | {"hidden_size": None}},
            1,
            '"hidden_size" is missing in "text_config"',
        ),
        (GQA | {"kv_lora_rank": 512}, 1, '"qk_rope_head_dim" is missing'),
        (GQA | {"num_key_value_heads": "4"}, 1, '"num_key_value_heads" must be a whole number'),
        (GQA | {"num_attention_heads": 0}, 1, '"num_attention_heads" must be a whole number'),
        (GQA | {"hidden_size": 1000}, 1, '"head_dim" is missing'),
        (GQA | {"v_head_dim": 32}, 1, '"v_head_dim" is not the size'),
        (GQA | {"head_dim": 6}, 1, "a multiple of 4"),
        (GQA | {"attn_layer_period": 8}, 1, '"attn_layer_period" says that some layers'),
        (GQA, 3, "--tp 3 cannot share out 4 KV heads"),
        ([GQA], 1, '"num_hidden_layers" is missing'),
        ('{\n"a": 1,\n}', 1, "invalid JSON in UTF-8 on line 3"),
        ("[" * 1000, 1, "nested too deeply"),
    ],
)
def test_what_a_configuration_lacks_is_named(kvferry, tmp_path, config, tp, cause):
    path = tmp_path / "config.json"
    path.write_text(config if isinstance(config, str) else json.dumps(config))
    result = kvferry("bench", "--config", path, "--tp", tp, status=1)
    assert cause in result.stderr
    assert "CASE" not in result.stdout


def test_real_kv_shrinks_on_every_path_and_random_data_does_not(bench, real_kv):
    def ratios(*arguments):
        rows = bench("compression", "--device", "host", *arguments)
        return [row["value"] for row in rows if row["case"] == "payload per wire byte"]

    real = ratios("--data", real_kv)
    assert len(real) >= 3
    assert min(real) > 1.2
    assert ratios("--tcp") == [pytest.approx(1, abs=0.01)]


def on_shaped_link(start, link, *arguments):
    program = [BIN / "kvferry", "--staging-bytes", "8MiB", "--seconds", 0.001, "--json", *arguments]
    process = start(ROOT / "benchmarks/shaped-link", *link, *program)
    output, errors = process.communicate(timeout=60)
    if process.returncode == 77:
        pytest.skip(errors)
    assert process.returncode == 0, errors
    return json.loads(output)["measurements"]


def test_a_shaped_link_bounds_the_rate(start, real_kv):
    arguments = ["--tls", "--shape", "llama3-8b", "--tokens", 8, "--data", real_kv]
    plain, beside_sockets, real, *others = on_shaped_link(start, [1], *arguments)
    assert plain["path"] == "tls"
    assert beside_sockets["baseline"]["value"] < 1.1 * 0.125
    assert plain["baseline"] == real["baseline"] == {"name": "1 Gb/s", "value": 0.125}
    assert plain["ratio"] < 1.1
    cases = {row["case"] for row in others}
    assert {"to FP8", "real KV to FP8, compressed", "short behind long, worst"} <= cases


def test_a_round_trip_delays_every_request(start):
    arguments = ["--transport", "tcp", "--shape", "narrow", "--tokens", 1]
    row, *_ = on_shaped_link(start, ["--round-trip", 4, 1], *arguments)
    four_tokens_bytes = 4 * 1024
    assert four_tokens_bytes / (row["value"] * 1e9) > 0.004


def test_a_failed_section_does_not_stop_the_next(kvferry, tmp_path):
    arguments = "--section mapped,copy,link --shape llama3-8b --tokens 16777216 --output"
    kvferry("bench", *arguments.split(), tmp_path / "results.json", status=1)
    report = json.loads((tmp_path / "results.json").read_text())
    assert [error.split(":")[0] for error in report["errors"]] == ["copy", "mapped"]
    assert [reason.split(":")[0] for reason in report["skipped"]] == ["link"]


def test_files_that_cannot_serve_are_refused_before_anything_moves(kvferry, tmp_path):
    (tmp_path / "short").write_bytes(bytes(1000))
    for option, name, cause in [
        ("--data", "short", "too short"),
        ("--data", "absent", "No such file"),
        ("--data", ".", "Is a directory"),
        ("--config", "absent", "No such file"),
        ("--config", ".", "Is a directory"),
        ("--output", "absent/results.json", "No such file"),
    ]:
        result = kvferry("bench", option, tmp_path / name, status=1)
        assert cause in result.stderr
        assert "CASE" not in result.stdout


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
