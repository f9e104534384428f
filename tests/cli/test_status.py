"""`kvferry coordinator` and `kvferry status`, with the C++ examples as the nodes."""

import json
import signal
import socket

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
    assert status().stdout == "No nodes.\n\nNo requests.\n"
    assert json.loads(status("--json").stdout) == {
        "nodes": [],
        "requests": [],
        "omitted_requests": 0,
    }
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


def test_a_request_id_stays_text(start, coordinator, status, request_in_state):
    request_id = 'a\x1b[2J\n"b" {} %s \u202e\x9b é'
    start("prefill_node", coordinator, request_id)
    request_in_state(request_id, "offered")
    assert status("--json").stdout.isascii()
    shown = r'"a\x1b[2J\x0a\"b\" {} %s \xe2\x80\xae\xc2\x9b é"'
    assert shown in status().stdout
    assert shown in status("--request", request_id).stdout
