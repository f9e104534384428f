import os
import re

import pytest


def test_version(kvferry):
    assert re.fullmatch(r"kvferry \d+\.\d+\.\d+\n", kvferry("--version").stdout)


def test_no_command_lists_the_commands(kvferry):
    listed = re.findall(r"^  ([a-z]+) ", kvferry(status=2).stderr, re.MULTILINE)
    assert listed == ["demo", "bench", "coordinator", "status", "doctor", "link"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("frobnicate", "frobnicate"),
        ("status", "--coordinator is required"),
        ("demo --tokens 0", "--tokens"),
        ("demo --tokens 1.5", "--tokens"),
        ("demo --timeout nan", "--timeout"),
        ("demo --device cuda:x", "cuda:x is not host, cuda or cuda:N"),
        ("demo --shape narrow,llama3-8b", "--shape: give only one"),
        ("demo --staging-bytes -1", "--staging-bytes"),
        ("bench --shape gpt", "llama3-8b"),
        ("bench --section speed", "mapped"),
        ("bench --requests 5", "--trace"),
        ("demo --transport pigeon", "pigeon"),
        ("demo --transport nccl --tcp", "--tcp"),
        ("demo --transport ucx --tls", "--tls"),
        ("link", "--listen"),
        ("link --listen 127.0.0.1", "host:port"),
        ("link --listen 127.0.0.1:0 --connect 127.0.0.1:1", "excludes"),
        ("link --connect 127.0.0.1:1 --transport ucx", "requires --listen"),
    ],
)
def test_misuse_names_the_cause(kvferry, arguments, cause):
    assert cause in kvferry(*arguments.split(), status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("demo --device cuda:99", "there is no GPU 99"),
        ("demo --tokens 16777216", "do not fit"),
        ("coordinator --listen nowhere", "nowhere"),
        ("link --listen 127.0.0.1:65534", "3 ports in a row"),
    ],
)
def test_what_cannot_be_done_is_refused(kvferry, arguments, cause):
    assert cause in kvferry(*arguments.split(), status=1).stderr


def test_output_that_is_lost_is_a_failure(kvferry):
    with open("/dev/full", "w") as full:
        assert "No space left" in kvferry("coordinator", status=1, stdout=full).stderr


def test_only_etcd_needs_libcurl(kvferry, tmp_path):
    (tmp_path / "libcurl.so.4").touch()  # the loader stops at it, and finds no other
    variables = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    demo = kvferry("demo", "--device", "host", "--shape", "narrow", env=variables)
    assert "every byte verified" in demo.stdout
    refusal = kvferry("coordinator", "--etcd", "http://127.0.0.1:0", status=1, env=variables)
    assert re.search("--etcd needs libcurl: .*libcurl.so.4.*install libcurl4", refusal.stderr)
