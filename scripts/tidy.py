"""Runs clang-tidy on C++ files, many to a translation unit, and remembers which units were clean.

Nearly all of clang-tidy's time goes into headers, so the files that a target compiles with the same
flags are checked as one. Files that cannot share a unit, because they use the same private name,
are split until they can.
"""

import argparse
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CONFIG = ROOT / ".clang-tidy"
OWN_FILES = f"^{re.escape(str(ROOT))}/(benchmarks|examples|include|python|src|tests|tools)/"
EXTRA_FLAGS = (
    # Warnings are the compiler's job.
    "-w",
    # fmt 9's own format strings do not pass a recent clang's consteval rules.
    "-DFMT_CONSTEVAL=",
    # Asio 1.22 does not see that a recent clang has coroutines.
    "-DASIO_HAS_CO_AWAIT",
    "-DASIO_HAS_STD_COROUTINE",
)


@dataclass(frozen=True)
class Unit:
    target: str
    compiler: str
    flags: tuple[str, ...]
    files: tuple[Path, ...] = ()


def read_build(build: Path) -> dict[Path, Unit]:
    """Finds how each C++ file is compiled."""
    units = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"])
        if source.suffix == ".cu":
            continue
        compiler, *words = shlex.split(entry["command"])
        output = words.index("-o")
        flags = tuple(word for word in words[:output] if not word.startswith(("-O", "-W")))
        target = words[output + 1].partition(".dir/")[0].rpartition("/")[2]
        sources = [source]
        if source.parent.name == "Unity":
            sources = [Path(name) for name in re.findall(r'#include "(.+)"', source.read_text())]
        units.update({path.resolve(): Unit(target, compiler, flags) for path in sources})
    return units


def plan_units(files: list[Path], built: dict[Path, Unit]) -> list[Unit]:
    groups: dict[Unit, list[Path]] = {}
    for file in sorted(files):
        unit = built.get(file)
        if unit is None:
            # One for another configuration, such as the one without CUDA, borrows its flags.
            nearest = max(built, key=lambda other: len(os.path.commonpath([file, other])))
            unit = replace(built[nearest], target="")
        if unit.target:
            groups.setdefault(unit, []).append(file)
        else:
            groups[replace(unit, files=(file,))] = [file]
    units = [replace(unit, files=tuple(members)) for unit, members in groups.items()]
    return sorted(units, key=lambda unit: -len(unit.files))


@functools.cache
def file_digest(path: str) -> bytes:
    return hashlib.sha256(Path(path).read_bytes()).digest()


class Checker:
    def __init__(self, clang_tidy: str, build: Path) -> None:
        self.command = [clang_tidy, "--quiet", f"--config-file={CONFIG}"]
        self.command += [f"--header-filter={OWN_FILES}"]
        self.folder = build / "tidy"
        self.folder.mkdir(exist_ok=True)
        version = subprocess.check_output([clang_tidy, "--version"])
        self.salt = version + file_digest(str(CONFIG)) + file_digest(__file__)

    def check(self, unit: Unit) -> str:
        """Returns the findings, which are empty for a clean unit."""
        text = "".join(f'#include "{file}"\n' for file in unit.files)
        source = self.folder / f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.cpp"
        source.write_text(text)

        listing = subprocess.run(
            [unit.compiler, *unit.flags, "-M", source], capture_output=True, text=True
        )
        if listing.returncode != 0:
            if unit.target:
                return listing.stderr
            print(f"SKIPPED {unit.files[0].relative_to(ROOT)}: this build lacks its headers")
            return ""
        digest = hashlib.sha256(self.salt + repr(unit.flags).encode())
        for header in shlex.split(listing.stdout.replace("\\\n", " "))[1:]:
            digest.update(file_digest(header))
        clean = source.with_suffix(".clean")
        if clean.exists() and clean.read_text() == digest.hexdigest():
            return ""

        result = subprocess.run(
            [*self.command, source, "--", *unit.flags, *EXTRA_FLAGS], capture_output=True, text=True
        )
        findings = "" if result.returncode == 0 else result.stdout + result.stderr or "crashed\n"
        if "[clang-diagnostic-error]" in findings and len(unit.files) > 1:
            middle = len(unit.files) // 2
            halves = (unit.files[:middle], unit.files[middle:])
            findings = "".join(self.check(replace(unit, files=half)) for half in halves)
        if not findings:
            clean.write_text(digest.hexdigest())
        return findings


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="a configured build folder")
    parser.add_argument("--clang-tidy", required=True)
    parser.add_argument("files", type=Path, nargs="+")
    arguments = parser.parse_args()

    build = arguments.build.resolve()
    units = plan_units([file.resolve() for file in arguments.files], read_build(build))
    failed = 0
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for findings in pool.map(Checker(arguments.clang_tidy, build).check, units):
            print(findings, end="", flush=True)
            failed += bool(findings)
    print(f"{len(arguments.files)} files in {len(units)} units, {failed} with findings")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
