"""Runs the programs of the build in KVFERRY_BUILD_DIR, by default build/default."""

import os
import subprocess
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("KVFERRY_BUILD_DIR", ROOT / "build/default")) / "bin"


@pytest.fixture
def start():
    """Starts a program, and kills it after the test if it still runs."""
    processes = []

    def start_program(program, *arguments, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        processes.append(subprocess.Popen([BIN / program, *map(str, arguments)], **options))
        return processes[-1]

    yield start_program
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def kvferry(start):
    """Runs `kvferry` to its end, which must come with the given status."""

    def run(*arguments, status=0, **options):
        process = start("kvferry", *arguments, **options)
        stdout, stderr = process.communicate(timeout=120)
        assert process.returncode == status, stderr
        return subprocess.CompletedProcess(arguments, status, stdout, stderr)

    return run


@pytest.fixture
def coordinator(start):
    """The address of a `kvferry coordinator`."""
    process = start("kvferry", "coordinator", "--listen", "127.0.0.1:0")
    return process.stdout.readline().split()[-1]


@pytest.fixture
def eventually():
    """Calls a function until it returns something true, and returns that."""

    def poll(function):
        deadline = time.monotonic() + 20
        while not (result := function()):
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.02)
        return result

    return poll
