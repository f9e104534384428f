"""Each UCX that the docs name carries a request, and an old one is passed over."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

DEPS = Path(__file__).resolve().parents[2] / ".deps"
DEMO = ("demo", "--device", "host", "--transport", "ucx", "--shape", "narrow", "--tokens", 64)


def with_variables(**variables):
    inherited = {name: value for name, value in os.environ.items() if name != "KVFERRY_UCX_DIR"}
    return inherited | {"KVFERRY_LOG": "info"} | {k: str(v) for k, v in variables.items()}


def folders_loaded(result):
    assert "every byte verified" in result.stdout
    return set(re.findall(r"loaded UCX \S+ from (.+)/libucp\.so\.0", result.stderr))


@pytest.fixture(
    params=["ucx/libucx/lib", "verbs/lib", "conda-ucx/lib"], ids=["PyPI", "wheel", "conda-forge"]
)
def recent(request):
    if not (DEPS / request.param).exists():
        pytest.skip(
            f"needs .deps/{request.param}; scripts/setup needs micromamba for conda-forge's"
        )
    return DEPS / request.param


@pytest.fixture(scope="module")
def old():
    """The folder of the system's UCX, which comes with Open MPI."""
    folder = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH"))
    ask = f"""from ctypes import *
ask = CDLL("{folder}/libucp.so.0").ucp_get_version_string
ask.restype = c_char_p
print(ask().decode())"""
    version = subprocess.run([sys.executable, "-c", ask], capture_output=True, text=True).stdout
    if not version or int(version.split(".")[1]) >= 19:
        pytest.skip(f"needs a UCX older than 1.19 in {folder}")
    return folder


def test_the_one_that_is_named_is_loaded(kvferry, recent):
    result = kvferry(*DEMO, env=with_variables(KVFERRY_UCX_DIR=recent))
    assert folders_loaded(result) == {str(recent)}


def test_an_old_one_is_passed_over_and_leaves_nothing_behind(kvferry, old, recent):
    # Had the old one obeyed these, its libucm would have patched mmap and stayed loaded.
    hooks = {"UCX_MEM_EVENTS": "yes", "UCX_MEM_MMAP_HOOK_MODE": "bistro"}
    result = kvferry(*DEMO, env=with_variables(LD_LIBRARY_PATH=f"{old}:{recent}", **hooks))
    assert f"passed over a UCX: {old} has UCX 1." in result.stderr
    assert folders_loaded(result) == {str(recent)}


def test_an_old_one_that_is_named_is_refused_with_its_version(kvferry, old):
    result = kvferry(*DEMO, status=1, env=with_variables(KVFERRY_UCX_DIR=old))
    assert f"KVFERRY_UCX_DIR names no usable UCX: {old} has UCX 1." in result.stderr


def test_one_that_is_loaded_already_comes_first(kvferry, old, recent):
    variables = with_variables(LD_PRELOAD=old / "libucp.so.0", KVFERRY_UCX_DIR=recent)
    assert (
        f"from {old}/libucp.so.0, which is too old"
        in kvferry(*DEMO, status=1, env=variables).stderr
    )
