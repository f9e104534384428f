"""`kvferry coordinator` and `kvferry status`, with the C++ examples as the nodes."""

import fcntl
import json
import os
import pty
import re
import select
import signal
import socket
import struct
import subprocess
import termios

import pytest


@pytest.fixture
def status(kvferry, coordinator):
    return lambda *arguments, **options: kvferry(
        "status", "--coordinator", coordinator, *arguments, **options
    )


@pytest.fixture
def request_in_state(status, eventually):
    def find(request_id, state):
        requests = json.loads(status("--json").stdout)["requests"]
        return next((r for r in requests if (r["id"], r["state"]) == (request_id, state)), None)

    return lambda request_id, state: eventually(lambda: find(request_id, state))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_coordinator_stops_cleanly(start, stop):
    process = start("kvferry", "coordinator")
    assert process.stdout.readline().startswith("listening on 127.0.0.1:")
    process.send_signal(stop)
    assert process.communicate(timeout=10) == ("", "")
    assert process.returncode == 0


def test_coordinator_refuses_a_port_in_use(kvferry, coordinator):
    error = kvferry("coordinator", "--listen", coordinator, status=1).stderr
    assert coordinator in error
    assert "in use" in error


def test_idle_coordinator(status):
    assert status().stdout.startswith("Nodes: 0 ready\nRequests: 0 pending; ")
    assert status().stdout.endswith("\n\nNo nodes.\n\nNo requests.\n")
    table = json.loads(status("--json").stdout)
    assert (table["nodes"], table["requests"], table["omitted_requests"]) == ([], [], 0)
    assert 'no rank, instance or address "ghost"' in status("--node", "ghost", status=1).stderr
    assert 'no request "ghost"' in status("--request", "ghost", status=1).stderr


@pytest.mark.parametrize("listening", [False, True], ids=["refusing", "silent"])
def test_unreachable_coordinator_is_named(kvferry, listening):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listening:
            port.listen()
        address = f"127.0.0.1:{port.getsockname()[1]}"
        result = kvferry("status", "--coordinator", address, "--timeout", 0.3, status=1)
    assert address in result.stderr


def test_pages_pass_from_the_prefill_to_the_decode_example(
    start, coordinator, status, request_in_state
):
    prefill = start("prefill_node", coordinator, "chat-1")
    start("decode_node", coordinator, "chat-2")
    [offer] = request_in_state("chat-1", "offered")["claims"]
    assert (offer["role"], offer["state"]) == ("sender", "offered")
    assert sorted(offer["pages"]["kv"]) == [2, 5, 7]
    request_in_state("chat-2", "reserved")
    nodes = json.loads(status("--json").stdout)["nodes"]
    assert {(n["role"], n["model"], n["pending_claims"], n["held_pages"]) for n in nodes} == {
        ("sender", "example", 1, 3),
        ("receiver", "example", 1, 2),
    }
    table = status("--request", "chat-1").stdout
    assert "kv: 2, 5, 7" in table
    assert "chat-2" not in table

    received, errors = start("decode_node", coordinator, "chat-1").communicate(timeout=60)
    assert received.startswith("received 163840 bytes over "), errors
    assert received.endswith(", 0 values wrong; first token: 42\n")
    assert prefill.communicate(timeout=60)[0] == "sent 163840 bytes\n"
    assert prefill.returncode == 0

    claims = {claim["role"]: claim for claim in request_in_state("chat-1", "done")["claims"]}
    assert claims["sender"]["state"] == "released"
    assert claims["receiver"]["state"] == "owned"
    assert sorted(claims["receiver"]["pages"]["kv"]) == [0, 3]
    table = status().stdout
    assert table.index('"chat-2"  reserved') < table.index('"chat-1"  done')


def test_a_node_that_was_killed_or_is_refused_is_listed(
    start, coordinator, status, request_in_state, eventually
):
    prefill = start("prefill_node", coordinator, "chat-1")
    [offer] = request_in_state("chat-1", "offered")["claims"]
    prefill.kill()
    start("decode_node", coordinator, "chat-2", env=os.environ | {"KVFERRY_TOKEN": "a token"})
    eventually(lambda: status().stdout.startswith("Nodes: 0 ready, 1 lost, 1 refused\n"))
    table = status().stdout
    assert re.search(rf"^{offer['node_name']} +lost +127.0.0.1 ", table, re.M)
    assert re.search(r"^- +refused +127.0.0.1 .* only one end has a token", table, re.M)
    absent = json.loads(status("--json", "--node", offer["node_name"]).stdout)["absent"]
    assert [node["state"] for node in absent] == ["lost"]


def test_a_request_id_stays_text(start, coordinator, status, request_in_state):
    request_id = 'a\x1b[2J\n"b" {} %s \u202e\x9b é'
    start("prefill_node", coordinator, request_id)
    request_in_state(request_id, "offered")
    assert status("--json").stdout.isascii()
    shown = r'"a\x1b[2J\x0a\"b\" {} %s \xe2\x80\xae\xc2\x9b é"'
    assert shown in status().stdout
    assert shown in status("--request", request_id).stdout


def read_until(descriptor, text):
    seen = b""
    for _ in range(100):
        assert select.select([descriptor], [], [], 20)[0], seen
        seen += os.read(descriptor, 1 << 16)
        if text in seen:
            return seen
    raise AssertionError(seen)


def test_watch_follows_changes_and_outlasts_the_coordinator(start):
    server = start("kvferry", "coordinator")
    address = server.stdout.readline().split()[-1]
    watch = start("kvferry", "status", "--coordinator", address, "--watch")
    seen = read_until(watch.stdout.fileno(), b"No requests.")
    start("prefill_node", address, "chat-1")
    seen += read_until(watch.stdout.fileno(), b'"chat-1"  offered')
    server.kill()
    seen += read_until(watch.stdout.fileno(), b"cannot reach")
    assert b"\x1b" not in seen
    watch.send_signal(signal.SIGINT)
    assert watch.wait(10) == -signal.SIGINT


def test_watch_draws_within_a_terminal(start, coordinator):
    screen, terminal = pty.openpty()
    with open(screen), open(terminal):
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 3, 80, 0, 0))
        start("kvferry", "status", "--coordinator", coordinator, "--watch", stdout=terminal)
        frame = read_until(screen, b"\x1b[J").split(b"\x1b[J")[0]
    assert frame.startswith(b"\x1b[H")
    assert b"Nodes: 0 ready" in frame
    assert frame.count(b"\n") == 2


@pytest.mark.parametrize(
    "saved",
    [
        b"s\xc3\xa9same",
        b"s\xc3\xa9same\r\n",
        b"\xef\xbb\xbfs\xc3\xa9same\n",
        b"\n s\xc3\xa9same \n\n",
        b"another\r\n\r\ns\xc3\xa9same\r\n",
    ],
    ids=["bare", "crlf", "bom", "blanks", "second"],
)
def test_a_token_file_is_read_however_it_was_saved(start, kvferry, tmp_path, saved):
    server = start("kvferry", "coordinator", env=os.environ | {"KVFERRY_TOKEN": "sésame"})
    address, token = server.stdout.readline().split()[-1], tmp_path / "token"
    token.write_bytes(saved)
    assert "No nodes." in kvferry("status", "--coordinator", address, "--token-file", token).stdout


def test_a_token_may_come_through_a_pipe(start, kvferry):
    server = start("kvferry", "coordinator", "--token-file", "/dev/stdin", stdin=subprocess.PIPE)
    with server.stdin:
        server.stdin.write("sesame\n")
    address = server.stdout.readline().split()[-1]
    environment = os.environ | {"KVFERRY_TOKEN": "sesame"}
    assert "No nodes." in kvferry("status", "--coordinator", address, env=environment).stdout


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (b" \n", "is empty"),
        ("sesame".encode("utf-16"), "UTF-16"),
        ("sésame".encode("cp1252"), "not UTF-8"),
        (b"# ours\nsesame\n", "no comment"),
        (b"# rendered by\n", "no comment"),
        (b"".join(b"sesame%d\n" % n for n in range(9)), "has 9 tokens"),
    ],
)
def test_a_token_file_that_could_be_misread_is_refused(kvferry, tmp_path, saved, cause):
    (tmp_path / "token").write_bytes(saved)
    error = kvferry("coordinator", "--token-file", tmp_path / "token", status=1).stderr
    assert cause in error
    assert "same" not in error.replace(str(tmp_path), "")
