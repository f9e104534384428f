"""`kvferry doctor` on this machine. doctor_test.cpp has the machines that are not here."""

import json
import os
import re


def findings_of(result, topic):
    return [f for f in json.loads(result.stdout)["findings"] if f["topic"] == topic]


def test_a_broken_ucx_on_the_library_path_is_passed_over_and_each_path_is_tried(kvferry, tmp_path):
    (tmp_path / "libucp.so.0").touch()
    library_path = f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}"
    result = kvferry("doctor", "--json", env=os.environ | {"LD_LIBRARY_PATH": library_path})
    loaded, transports, passed_over, *_ = (f["text"] for f in findings_of(result, "ucx"))
    assert os.path.exists(re.fullmatch(r"1\.\d+\.\d+ from (.+)", loaded)[1])
    assert "tcp" in transports.split()
    assert str(tmp_path) in passed_over
    transfers = findings_of(result, "transfer")[:5]
    assert {f["verdict"] for f in transfers} == {"ok"}
    paths = " ".join(re.search(r"by (\S+), every byte", f["text"])[1] for f in transfers)
    assert re.fullmatch("mapped/host tcp tls ucx/(sysv|posix) ucx/tcp", paths)
    assert all(findings_of(result, topic) for topic in ("gpu", "nccl", "nic", "rdma"))
    [network] = findings_of(result, "network")
    assert "no NIC was tried" in network["text"]
    assert "kvferry link" in network["advice"]


def test_a_slow_path_is_a_warning_with_its_cure(kvferry):
    report = kvferry("doctor", env=os.environ | {"UCX_TLS": "tcp"}).stdout
    assert re.search(r"^warning +transfer +host ucx: .* ucx/tcp.*\n +-> .*UCX_TLS", report, re.M)


def test_without_ucx_it_fails_and_says_what_to_install(kvferry, tmp_path):
    variables = os.environ | {"KVFERRY_UCX_DIR": str(tmp_path)}
    result = kvferry("doctor", "--json", status=1, env=variables)
    [ucx] = findings_of(result, "ucx")
    assert ucx["verdict"] == "error"
    assert ucx["advice"].startswith("KVFERRY_UCX_DIR names no usable UCX")
    assert "pip install libucx" in ucx["advice"]
    assert [f["verdict"] for f in findings_of(result, "transfer")[:3]] == ["ok"] * 3
