"""Measures kvferry, NIXL and Mooncake on the same shapes, and writes JSON like `kvferry bench`'s.

The peers listen on every interface, so it all runs in a network namespace that has only loopback.
"""

import argparse
import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
from contextlib import closing
from importlib import metadata
from pathlib import Path
from typing import Any

from engines import ENGINES, SETTINGS, Setting
from pair import Pair
from workload import Case

Row = dict[str, Any]


def enter_namespace() -> None:
    """Starts this program again in a new network namespace, or there brings loopback up."""
    marker = "KVFERRY_PEERS_CONFINED"
    if marker not in os.environ:
        unshare = ["unshare", "--user", "--map-root-user", "--net"]
        os.execvpe("unshare", [*unshare, sys.executable, *sys.argv], os.environ | {marker: "1"})
    get_flags, set_flags, up, request = 0x8913, 0x8914, 1, struct.Struct("16sH22x")
    with socket.socket() as handle:
        _, flags = request.unpack(fcntl.ioctl(handle, get_flags, request.pack(b"lo", 0)))
        if not flags & up:
            fcntl.ioctl(handle, set_flags, request.pack(b"lo", flags | up))


def measure_kvferry(options: argparse.Namespace) -> Row:
    command = [options.kvferry, "bench", "--json", "--device", options.device]
    command += ["--section", "mapped,blocks" if options.device == "cuda" else "mapped,blocks,tcp"]
    command += ["--seconds", str(options.seconds)]
    command += ["--tokens", str(options.tokens)] if options.tokens else []
    result = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if result.returncode != 0:
        sys.exit("kvferry bench failed, so there is nothing to compare with")
    report: Row = json.loads(result.stdout)
    return report


def try_setting(setting: Setting, ours: list[Row], seconds: float, trials: list[Row]) -> None:
    cases = [Case.sample(setting.engine, row) for row in ours if row["section"] != "tcp"]
    with closing(Pair(setting, max(case.pool_bytes for case in cases))) as pair:
        pair.connect()
        for write in (False, True):
            pair.rate(Case.sample(setting.engine, ours[0] | {"tokens": 1}), 0, write=write)
            for case in cases:
                name = f"{setting.name}, {'write' if write else 'read'}"
                rate = pair.rate(case, seconds, write=write)
                print(
                    f"  {setting.engine:<9}{name:<42}{case.shape:<15}{case.page_size:>3}"
                    f"  {case.placement:<10}{rate:9.3f} GB/s",
                    file=sys.stderr,
                )
                trials.append(
                    {
                        "engine": setting.engine,
                        "setting": name,
                        "tcp": setting.tcp,
                        "shape": case.shape,
                        "page_size": case.page_size,
                        "case": case.placement,
                        "tokens": case.request_pages * case.page_size,
                        "value": rate,
                    }
                )


def beside_best(ours: Row, engine: str, trials: list[Row]) -> Row | None:
    """kvferry's row, judged against the engine's best trial of the same case."""
    if ours["path"] == "tls":
        return None  # neither peer encrypts
    over_tcp = ours["section"] == "tcp"
    rivals = [
        trial
        for trial in trials
        if trial["engine"] == engine
        and all(trial[key] == ours[key] for key in ("shape", "page_size", "case"))
        and (trial["tcp"] or not over_tcp)
    ]
    if not rivals:
        return None
    best = max(rivals, key=lambda trial: trial["value"])
    ratio = ours["value"] / best["value"]
    small_pages = ours["shape"] == "llama3-70b-tp8" or ours["page_size"] == 1
    bound = 3 if small_pages and over_tcp else 1.1
    place = "TCP" if over_tcp else "one machine"
    return ours | {
        "section": "peers",
        "case": f"{place}, {ours['case']}" if ours["section"] == "blocks" else place,
        "baseline": {"name": engine, "value": best["value"], "setting": best["setting"]},
        "ratio": ratio,
        "target": {"at_least": bound, "met": ratio >= bound},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kvferry", help="the kvferry program")
    parser.add_argument("output", type=Path, help="the JSON file to write")
    parser.add_argument("--device", choices=["host", "cuda"], default="host")
    parser.add_argument("--engine", choices=ENGINES, help="only this peer")
    parser.add_argument("--tokens", type=int, help="as for kvferry bench")
    parser.add_argument("--seconds", type=float, default=0.5, help="as for kvferry bench")
    options = parser.parse_args()
    enter_namespace()

    report = measure_kvferry(options)
    ours = report["measurements"]
    report["peers"] = {
        package.name: package.version
        for package in metadata.distributions()
        if package.name.startswith(("nixl", "mooncake"))
    }
    report["trials"] = trials = []
    print("\npeers: each setting, by reads and by writes", file=sys.stderr)
    for setting in SETTINGS:
        if setting.gpu != (options.device == "cuda") or options.engine not in (
            None,
            setting.engine,
        ):
            continue
        try:
            try_setting(setting, ours, options.seconds, trials)
        except (RuntimeError, OSError) as error:
            report["errors"].append(f"{setting.engine}, {setting.name}: {error}")
            print("  failed:", report["errors"][-1], file=sys.stderr)
        judged = (beside_best(row, engine, trials) for row in ours for engine in ENGINES)
        report["measurements"] = ours + [row for row in judged if row]
        options.output.write_text(json.dumps(report, indent=2) + "\n")
    sys.exit(1 if report["errors"] else 0)


if __name__ == "__main__":
    main()
