"""The example program and the samples in the docs."""

import os
import re
import shutil
import subprocess
import sys

import pytest

import kvferry as kf
from shapes import DOCS

EXAMPLE = DOCS.parent / "examples" / "prefill_decode.py"
UNLIKE_SIDES = [
    *("--prefill-tp", "3", "--prefill-axes", "layer kv page token head dim"),
    *("--decode-tp", "2", "--decode-axes", "page head layer kv token dim"),
    *("--prefill-page-size", "16", "--decode-page-size", "5"),
]


def run_example(*arguments):
    """Checks that the transfer makes the difference, and returns what was decoded."""
    result = subprocess.run(
        [sys.executable, EXAMPLE, *arguments],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=230,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    lines = dict(re.findall(r"^([a-z ]+): +(.*)$", result.stdout, re.MULTILINE))
    assert lines["with transfer"] == lines["undivided"] != lines["without transfer"]
    return lines["with transfer"]


@pytest.mark.download
def test_a_real_model_decodes_the_same_tokens_between_unlike_sides():
    assert "Marigold" in run_example("--device", "cpu", *UNLIKE_SIDES)


def test_a_random_model_decodes_the_same_tokens(device):
    run_example("--model", "random", "--device", device, *(UNLIKE_SIDES if device != "cpu" else []))


def migrate(*arguments):
    """The example compares the texts itself. Returns them by the length of the context."""
    output = subprocess.check_output(
        [sys.executable, EXAMPLE.with_name("migrate.py"), *arguments],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        text=True,
        timeout=230,
    )
    return dict(re.findall(r"^(\d+) tokens: paused .* the same text: (.*)$", output, re.MULTILINE))


@pytest.mark.download
def test_a_real_model_goes_on_with_its_text_after_a_migration():
    assert "Marigold" in migrate("--device", "cpu", "--contexts", "70", "--tokens", "14")["70"]


def test_a_random_model_goes_on_with_its_text_after_a_migration(device):
    texts = migrate("--model", "random", "--device", device, "--contexts", "15", "200")
    assert texts["15"] != texts["200"]


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_ranks_under_mpirun_go_from_tp2_to_tp3(cluster):
    confined = ["--mca", "oob_tcp_if_include", "lo", "--allow-run-as-root", "--bind-to", "none"]
    program = [sys.executable, EXAMPLE.with_name("under_mpirun.py"), "--prefill-tp", "2"]
    program += ["--coordinator", cluster.coordinator.address]
    output = subprocess.check_output(
        ["mpirun", "-n", "5", "--oversubscribe", *confined, *program], text=True, timeout=120
    )
    assert sorted(re.findall(r"decode rank (\d).*?all right", output)) == ["0", "1", "2"]


def samples_of(page):
    """All but those that name another machine, which a test must not dial."""
    samples = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    return "\n".join(s for s in samples if not re.search(r'"(?!127\.|cuda:)[\w.-]+:\d+[",]', s))


PAGES = [
    page for page in sorted([*DOCS.glob("*.md"), *DOCS.parent.glob("*.md")]) if samples_of(page)
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_python_samples_of_a_page_run_one_after_another(page):
    names = {}
    try:
        exec(compile(samples_of(page), page.name, "exec"), names)
    finally:
        for value in names.values():
            if isinstance(value, kf.Sender | kf.Receiver | kf.Node | kf.Coordinator):
                value.close()


def test_the_error_codes_are_those_of_the_header_and_the_docs():
    header = (DOCS.parent / "include" / "kvferry" / "error.h").read_text()
    names = [code.name for code in kf.ErrorCode]
    assert re.findall(r"k(\w+) = \d", header) == [name.title().replace("_", "") for name in names]
    assert re.findall(r"^\| `([A-Z_]+)` \|", (DOCS / "api.md").read_text(), re.MULTILINE) == names


def test_the_package_carries_the_command():
    command = [sys.executable, "-m", "kvferry", "--version"]
    assert kf.__version__ in subprocess.check_output(command, text=True, timeout=60)
