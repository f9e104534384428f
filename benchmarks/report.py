#!/usr/bin/env python3
"""Turns the JSON of `kvferry bench`, calls.py and peers/ into a chart, or into Markdown tables."""

import argparse
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape
from itertools import groupby
from pathlib import Path
from typing import Any

Row = dict[str, Any]

# Mid tones, which show on white and on black alike: a README's image cannot know the theme.
INK = "#768390"
COLOURS = {
    "kvferry": "#2f81f7",
    "kvferry, mapped": "#2f81f7",
    "kvferry, with TLS": "#39a7b5",
    "kvferry, staged over UCX": "#39a7b5",
    "a UCX get per page": "#a371f7",
    "NIXL": "#d9822b",
    "Mooncake": "#d1618a",
}
WIDTH, LEFT, RIGHT = 840, 190, 56
BAR, GAP = 12, 10


def label_of(row: Row) -> str:
    if row["shape"] == "vllm-blocks" and "run" in row["case"]:
        return f"vLLM's blocks, {row['case'].removeprefix('one machine, ')}"
    return f"{row['shape']}, pages of {row['page_size']}"


@dataclass
class Panel:
    title: str
    # GB/s by label, then by series.
    bars: dict[str, dict[str, float]] = field(default_factory=dict)
    ceilings: dict[str, float] = field(default_factory=dict)
    ceiling_name: str = ""

    def add(self, row: Row, series: str, value: float) -> None:
        self.bars.setdefault(label_of(row), {}).setdefault(series, value)

    def add_with_ceiling(self, row: Row, series: str) -> None:
        self.add(row, series, row["value"])
        self.ceilings.setdefault(label_of(row), row["baseline"]["value"])
        self.ceiling_name = row["baseline"]["name"]


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}" if value >= 1 else f"{value:#.2g}"


def hardware_of(report: Row) -> str:
    hardware = report["hardware"]
    return hardware["gpu"] or f"Host memory, {hardware['cores']} cores of {hardware['cpu']}"


def panels_of(reports: list[Row]) -> list[Panel]:
    """One for each GPU, and two for each host on which the peers were measured."""
    panels: dict[str, Panel] = {}
    for report in reports:
        on_gpu = report["hardware"]["gpu"] is not None
        if not on_gpu and "peers" not in report:
            continue
        for row in report["measurements"]:
            section = row["section"]
            over_tcp = section == "tcp" or (section, row["case"]) == ("peers", "TCP")
            if section not in ("mapped", "blocks", "ucx", "tcp", "peers") or (on_gpu and over_tcp):
                continue
            title = f"{hardware_of(report)}: {'over TCP' if over_tcp else 'within one machine'}"
            panel = panels.setdefault(title, Panel(title))
            baseline = row["baseline"]
            if section == "peers":
                panel.add(row, baseline["name"], baseline["value"])
            elif row["path"] == "tls":
                panel.add(row, "kvferry, with TLS", row["value"])
            elif section != "ucx":
                panel.add_with_ceiling(row, "kvferry, mapped" if on_gpu else "kvferry")
            elif baseline["name"] == "a get per page":
                panel.add(row, "a UCX get per page", baseline["value"])
            else:
                panel.add_with_ceiling(row, "kvferry, staged over UCX")
    return list(panels.values())


def text(x: float, y: float, content: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(content)}</text>'


def box(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{BAR - 2}" fill="{colour}"/>'


def tick(x: float, top: float, height: float) -> str:
    return f'<path d="M{x:.1f} {top}v{height}" stroke="{INK}" stroke-width="2"/>'


def draw_panel(panel: Panel, y: int) -> tuple[list[str], int]:
    """The panel's elements, and where the next may begin."""
    elements = [text(0, y + 14, f"{panel.title}, GB/s", 'font-size="14" font-weight="600"')]
    series = [name for name in COLOURS if any(name in bars for bars in panel.bars.values())]
    x = 0.0
    for name in series:
        elements += [box(x, y + 26, 10, COLOURS[name]), text(x + 15, y + 35, name)]
        x += 34 + 6.2 * len(name)
    elements += [tick(x + 5, y + 25, BAR), text(x + 15, y + 35, f"ceiling: {panel.ceiling_name}")]
    y += 50

    values = [value for bars in panel.bars.values() for value in bars.values()]
    scale = (WIDTH - LEFT - RIGHT) / max(*values, *panel.ceilings.values())
    for label, bars in panel.bars.items():
        height = BAR * len(bars)
        elements.append(text(LEFT - 10, y + height / 2 + 3, label, 'text-anchor="end"'))
        ceiling = panel.ceilings.get(label)
        if ceiling is not None:
            elements.append(tick(LEFT + ceiling * scale, y, height - 2))
            x = LEFT + ceiling * scale + 5
            elements.append(text(x, y + height - 3, figure(ceiling), 'font-size="11"'))
        for name in filter(bars.__contains__, series):
            width = max(bars[name] * scale, 1)
            elements.append(box(LEFT, y, width, COLOURS[name]))
            # Inside a long bar, a figure cannot run into the ceiling's mark.
            x, style = LEFT + width + 4, ""
            if width > 60:
                x, style = LEFT + width - 4, ' text-anchor="end" fill="#fff"'
            elements.append(text(x, y + 8.5, figure(bars[name]), f'font-size="10"{style}'))
            y += BAR
        y += GAP
    return elements, y + GAP


def chart(panels: list[Panel]) -> str:
    elements, y = [], 0
    for panel in panels:
        drawn, y = draw_panel(panel, y)
        elements += drawn
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y}" width="{WIDTH}" '
        f'font-family="system-ui, Helvetica, Arial, sans-serif" font-size="12" fill="{INK}">'
    )
    title = "<title>Sustained rates between two processes, with four requests in flight</title>"
    return "\n".join([head, title, *elements, "</svg>", ""])


def cells(row: Row) -> list[str]:
    beside = ratio = verdict = ""
    if baseline := row.get("baseline"):
        beside = f"{figure(baseline['value'])}, {baseline['name']}"
        ratio = figure(row["ratio"])
    if target := row.get("target"):
        bound = f"≥ {target['at_least']:g}" if "at_least" in target else f"≤ {target['at_most']:g}"
        verdict = bound if target["met"] else f"{bound}, **missed**"
    case = [row["case"], f"`{row['shape']}`", str(row["page_size"]), f"{row['tokens']:,}"]
    return [*case, row["path"], f"{figure(row['value'])} {row['unit']}", beside, ratio, verdict]


def tables(report: Row) -> Iterator[str]:
    columns = ["Case", "Shape", "Page", "Tokens", "Path", "Measured", "Beside", "Ratio", "Target"]
    yield f"### {hardware_of(report)}\n"
    for section, rows in groupby(report["measurements"], lambda row: row["section"]):
        yield f"#### `{section}`\n"
        for line in [columns, ["---"] * len(columns), *map(cells, rows)]:
            yield f"| {' | '.join(line)} |"
        yield ""
    for error in report["errors"]:
        yield f"Failed: {error}\n"


def read(path: Path) -> Row:
    try:
        report: Row = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        sys.exit(f"cannot read {path}: {error}")
    if not isinstance(report, dict) or not {"hardware", "measurements", "errors"} <= report.keys():
        sys.exit(f"{path} was not written by kvferry bench")
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="JSON files")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="draw this, in place of tables")
    options = parser.parse_args()
    reports = [read(path) for path in options.results]
    if options.chart is None:
        print("\n".join(line for report in reports for line in tables(report)))
    elif panels := panels_of(reports):
        options.chart.write_text(chart(panels), encoding="utf-8")
    else:
        sys.exit("nothing to draw: give results of `mapped` or `ucx` on a GPU, or of the peers")


if __name__ == "__main__":
    main()
