"""Runs small programs in processes, and networks, of their own."""

import os
import shutil
import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import os, signal, subprocess, sys, threading, time
import kvferry as kf

def new_cache(memory=None):
    return kf.KvCache(memoryview(memory or bytearray(1024)).cast("H", (64, 8)), "slot dim")

def start(node_type, coordinator, memory=None, **options):
    return node_type(new_cache(memory), coordinator, "m", staging_bytes=1 << 20, **options)

def sh(script):
    subprocess.run(["sh", "-ec", script], check=True)

def forked(task):
    '''Runs `task` in a child. Returns a function that waits for it to succeed.'''
    if (child := os.fork()) == 0:
        signal.alarm(30)
        try:
            task()
            os._exit(0)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
    def join():
        assert os.waitpid(child, 0)[1] == 0
    return join

def error_of(call):
    try:
        call()
    except Exception as error:
        return error
    raise AssertionError("it should have failed")
"""

_ISOLATE = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
needs_namespaces = pytest.mark.skipif(
    not (shutil.which("ip") and shutil.which("unshare"))
    or subprocess.run([*_ISOLATE, "true"], capture_output=True).returncode != 0,
    reason="needs `ip`, `unshare` and the right to make namespaces",
)


def run(program, *, isolated=False):
    """Fails unless the program succeeds. Isolated, it has only its own loopback interface."""
    source = PRELUDE + ('sh("ip link set lo up")\n' if isolated else "") + textwrap.dedent(program)
    # Behind a shell, since the first process of a PID namespace is deaf to signals.
    prefix = [*_ISOLATE, "sh", "-c", '"$@"; exit', "-"] if isolated else []
    command = [*prefix, sys.executable, "-W", "ignore::DeprecationWarning", "-c", source]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
