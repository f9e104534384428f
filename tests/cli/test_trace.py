"""`kvferry bench --trace`."""

import json
import pty

import pytest

LENGTHS = [700, 1, 33, 4097, 16]
LINES = [json.dumps({"timestamp": 0, "input_length": n, "hash_ids": [0, 1]}) for n in LENGTHS]


@pytest.fixture
def replay(kvferry, tmp_path):
    def run(content, *arguments, **options):
        path = tmp_path / "trace.jsonl"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return kvferry("bench", "--trace", path, "--shape", "narrow", *arguments, **options)

    return run


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(LINES) + "\n",
        "\ufeff\r\n" + "\r\n \t\r\n".join(LINES).replace("700", "700.0"),
        "\r".join(LINES),
    ],
    ids=["clean", "bom-crlf-blank", "cr"],
)
def test_every_request_is_replayed(replay, content):
    result = replay(content, "--json")
    rate, p50, p99 = json.loads(result.stdout)["measurements"]
    assert (rate["case"], rate["tokens"], rate["unit"]) == ("5 requests", sum(LENGTHS), "GB/s")
    assert (p50["case"], p99["case"]) == ("p50 latency", "p99 latency")
    assert 0 < p50["value"] <= p99["value"]
    assert "5/5 requests" in result.stderr
    assert "\x1b" not in result.stderr


def test_lines_past_the_requests_asked_for_are_not_read(replay):
    result = replay("\n".join([*LINES, "junk"]), "--requests", 2, "--json")
    assert json.loads(result.stdout)["measurements"][0]["tokens"] == 701


def test_a_terminal_gets_a_bar_that_is_redrawn(replay):
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as reader, open(terminal, "wb") as writer:
        replay("\n".join(LINES), stderr=writer)
        writer.write(b"end\n")
        writer.flush()
        shown = reader.readline()
    assert shown.startswith(b"  [" + b"." * 30 + b"] 0/5 requests")
    assert b"\r\x1b[K  [" + b"#" * 30 + b"] 5/5 requests" in shown
    assert shown.endswith(b"\r\x1b[Kend\r\n")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"input_length": 5', "invalid JSON"),
        ('{"input_length": 5} {"input_length": 6}', "invalid JSON"),
        ('[{"input_length": 5}]', "found a JSON array"),
        ('{"length": 5}', '"input_length" is missing'),
        ('{"input_length": "5"}', "not a JSON string"),
        ('{"input_length": 0}', "from 1 to 16777216, not 0"),
        ('{"input_length": 2.5}', "not 2.5"),
        ('{"input_length": 18446744073709551615}', "not 18446744073709551615"),
        ('{"input_length": 1e999}', "too large"),
        ('{"input_length": 5}\0', "zero bytes"),
        pytest.param(" " * 2**21, "longer than 1 MiB", id="long"),
    ],
)
def test_a_bad_line_is_named_by_its_number(replay, line, cause):
    error = replay(f"{LINES[0]}\r\n\r\n{line}\r\n", status=1).stderr
    assert 'trace.jsonl", line 3: ' in error
    assert cause in error


def test_a_file_that_is_no_trace_is_refused(replay, kvferry, tmp_path):
    assert "save the file as UTF-8" in replay(LINES[0].encode("utf-16"), status=1).stderr
    assert "holds no requests" in replay("\n\n", status=1).stderr
    for path, cause in [(tmp_path / "absent", "No such file"), (tmp_path, "Is a directory")]:
        assert cause in kvferry("bench", "--trace", path, status=1).stderr
