"""`kvferry link`, on loopback and between two network namespaces. No test here judges a speed."""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys

import pytest

from conftest import BIN

QUICK = ["--seconds", 0.001, "--pool-bytes", "32MiB"]
HOST = ["--device", "host"]


@pytest.fixture(autouse=True)
def no_inherited_token(monkeypatch):
    monkeypatch.delenv("KVFERRY_TOKEN", raising=False)
    monkeypatch.delenv("KVFERRY_TOKEN_FILE", raising=False)


@pytest.fixture
def token(tmp_path):
    path = tmp_path / "the fleet's token"
    path.write_text("open sesame\n")
    return ["--token-file", path]


def read_until(stream, word):
    while word not in (line := stream.readline()):
        assert line, f"it ended before it said {word}"
    return line


def invitation(stream):
    """The arguments of the command that the listening side prints."""
    return shlex.split(read_until(stream, "--connect"))[1:]


def end(process, status):
    output, errors = process.communicate(timeout=60)
    assert process.returncode == status, output + errors
    return output, errors


@pytest.fixture
def listen(start):
    def start_listener(*arguments):
        process = start("kvferry", "link", "--listen", "127.0.0.1:0", *QUICK, *arguments)
        return process, invitation(process.stderr if "--json" in arguments else process.stdout)

    return start_listener


def by_case(output):
    return {
        (row["transport"], row["encrypt"], row["memory"], row["direction"]): row
        for row in json.loads(output)["results"]
    }


def test_both_sides_report_every_path_in_both_directions(listen, kvferry, token):
    """With a GPU, on that too. NCCL is left out, as it refuses two ranks on one GPU."""
    listener, command = listen("--json", *token, "--transport", "auto,mapped,tcp,ucx")
    dialler = kvferry(*command, "--json")
    theirs, ours = by_case(end(listener, 0)[0]), by_case(dialler.stdout)

    paths = {
        ("auto", True): "mapped/",
        ("mapped", True): "mapped/",
        ("tcp", True): "tls",
        ("tcp", False): "tcp",
        ("ucx", True): "ucx/",
    }
    memories = {"host"} if "GPU memory was not tried" in dialler.stderr else {"host", "gpu"}
    assert len(ours) == len(paths) * len(memories) * 2
    for (*subject, memory, direction), row in ours.items():
        assert row["path"].startswith(paths[tuple(subject)])
        assert row["bytes_per_s"] > 0
        assert row["latency_s"] > 0
        opposite = "send" if direction == "receive" else "receive"
        assert theirs[(*subject, memory, opposite)] == row | {"direction": opposite}
    assert 'For host memory, "auto" picks mapped/host.' in dialler.stderr


def test_a_path_that_was_asked_for_must_work(listen, kvferry, tmp_path):
    listener, command = listen(*HOST, "--transport", "ucx,tcp")
    dialler = kvferry(*command, status=1, env=os.environ | {"KVFERRY_UCX_DIR": str(tmp_path)})
    output, errors = end(listener, 1)
    assert re.search(rf"ucx +host +both +failed: on this side: .*{tmp_path}", dialler.stdout)
    assert re.search(rf"ucx +host +both +failed: on the other side: .*{tmp_path}", output)
    assert len(re.findall(r"tcp +host +\w+ +tcp +[\d.]+ GB/s +[\d.]+ ms", output)) == 2
    assert 'transport "ucx" failed' in errors


def test_a_wrong_token_is_named_and_leaves_the_listener_waiting(listen, kvferry, token):
    listener, command = listen(*HOST, *token, "--transport", "mapped")
    wrong = kvferry(*command[:3], status=1, env=os.environ | {"KVFERRY_TOKEN": "guess"})
    assert "tokens differ" in wrong.stderr.splitlines()[-1]
    assert "token" in kvferry(*command[:3], status=1).stderr.splitlines()[-1]
    kvferry(*command)
    end(listener, 0)


def test_both_sides_name_the_two_versions(listen, start, kvferry, tmp_path):
    ours = kvferry("--version").stdout.split()[1]
    theirs = re.sub(r"\d", "9", ours)
    other = shutil.copy(BIN / "kvferry", tmp_path / "kvferry")
    other.write_bytes(
        other.read_bytes().replace(f"link {ours}".encode(), f"link {theirs}".encode())
    )
    listener, command = listen(*HOST)
    for process in (start(other, *command), listener):
        errors = end(process, 1)[1]
        assert all(word in errors for word in ("different versions", ours, theirs))


def test_a_side_that_never_comes_is_given_up(listen, kvferry):
    listener, _ = listen(*HOST, "--wait", 0.2, "--json")
    report = json.loads(end(listener, 1)[0])
    assert "nobody came" in report["error"]
    assert report["results"] == []
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        errors = kvferry("link", "--connect", address, "--wait", 0.2, status=1).stderr
    assert f"{address}: Connection refused" in errors


def test_ctrl_c_ends_the_wait(listen):
    listener, _ = listen(*HOST)
    listener.send_signal(signal.SIGINT)
    assert "interrupted" in end(listener, -signal.SIGINT)[1]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
@pytest.mark.parametrize("victim", [0, 1], ids=["listener", "dialler"])
def test_a_side_that_goes_ends_the_other(listen, start, victim, number):
    listener, command = listen(*HOST, "--transport", ",".join(["tcp"] * 100))
    sides = [listener, start("kvferry", *command)]
    read_until(listener.stdout, "GB/s")
    sides[victim].send_signal(number)
    end(sides[victim], -number)
    assert "lost the other side" in end(sides[1 - victim], 1)[1]


# From the range that is set aside for benchmarks.
ADDRESSES = ["198.18.0.1", "198.18.0.2"]


@pytest.fixture
def machines(start, monkeypatch):
    """Two prefixes, each of which runs a command on a machine of its own. A wire joins the two."""
    monkeypatch.setenv("PATH", os.environ["PATH"] + ":/usr/sbin:/sbin")
    if not all(map(shutil.which, ["unshare", "nsenter", "ip"])):
        pytest.skip("it needs unshare, nsenter and ip")
    holders, prefixes = [], []
    for _ in ADDRESSES:
        outer = [*prefixes[0], "unshare"] if prefixes else ["unshare", "--user", "--map-root-user"]
        holder = [*outer, "--net", "--uts", "sh", "-c", "echo made; exec sleep 120"]
        holders.append(start(shutil.which(holder[0]), *holder[1:]))
        if not holders[-1].stdout.readline():
            pytest.skip(f"it needs the privilege to make namespaces: {holders[-1].stderr.read()}")
        enter = [shutil.which("nsenter"), f"--target={holders[-1].pid}", "--preserve-credentials"]
        prefixes.append([*enter, "--user", "--net", "--uts"])
    ip(prefixes[0], f"link add eth0 type veth peer name eth0 netns {holders[1].pid}")
    for prefix, address in zip(prefixes, ADDRESSES, strict=True):
        ip(prefix, f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up")
    return prefixes


def ip(prefix, *commands):
    subprocess.run([*prefix, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def test_it_needs_only_the_ports_that_it_names(machines, start, token):
    """The listening machine can answer from those ports, and can dial nobody, as if towards NAT."""
    ip(
        machines[0],
        "rule add priority 1 ipproto tcp sport 7710-7712 lookup main",
        "rule add priority 2 blackhole",
    )
    rename = r"import socket; socket.sethostname('far\x1b[2Jaway')"
    subprocess.run([*machines[1], sys.executable, "-c", rename], check=True)
    # With process ids of its own, it cannot map the other's memory.
    apart = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]

    arguments = ["link", "--listen", "0.0.0.0:7710", *QUICK, *HOST, *token, "--timeout", 2]
    listener = start(*machines[0], BIN / "kvferry", *arguments)
    assert "ports 7710 to 7712" in listener.stdout.readline()
    command = invitation(listener.stdout)
    assert command[2] == f"{ADDRESSES[0]}:7710"
    tcp_alone = os.environ | {"UCX_TLS": "tcp"}
    end(start(*machines[1], *apart, BIN / "kvferry", *command, env=tcp_alone), 0)

    output = end(listener, 0)[0]
    for transport, path in [("auto", "tls"), ("tcp", "tls"), ("tcp, clear", "tcp")]:
        assert len(re.findall(rf"^{transport} +host +\w+ +{path} ", output, re.MULTILINE)) == 2
    for transport in ("mapped", "ucx", "nccl"):
        assert re.search(rf"^{transport} +host +\w+ +failed: \S", output, re.MULTILINE)
    assert '"auto" picks tls' in output
    assert r"far\x1b[2Jaway" in output
    assert "\x1b" not in output


def test_it_does_not_listen_beyond_loopback_without_a_token(machines, start):
    listener = start(*machines[0], BIN / "kvferry", "link", "--listen", f"{ADDRESSES[0]}:7710")
    assert "set a token" in end(listener, 1)[1]
