"""Runs commands as a user would: away from the checkout, and without the tests' variables."""

import os
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
BUILD = Path(os.environ.get("KVFERRY_BUILD_DIR", ROOT / "build/default")).resolve()


def run(*command, cwd="/", succeeds=True, **variables):
    """Returns standard output, or after a failure that was expected all output."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "KVFERRY_UCX"))}
    result = subprocess.run(
        command, cwd=cwd, env=inherited | variables, capture_output=True, text=True, timeout=3600
    )
    said = result.stdout + result.stderr
    assert (result.returncode == 0) == succeeds, f"status {result.returncode}: {said}"
    return result.stdout if succeeds else " ".join(said.split())
