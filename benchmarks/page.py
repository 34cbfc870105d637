"""Writes docs/performance.md, its chart and the README's table from the kept figures.

`python -m benchmarks.page` does so without measuring anything.
"""

import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from benchmarks import chart
from benchmarks.figures import Section, best_peer, load, number, peers, spread, starts
from benchmarks.harness import Row

ROOT = Path(__file__).parent.parent
MEASURED = "benchmarks/measured"
PARTS = {
    "The runtime": [
        "actors",
        "preload",
        "recovery",
        "buffers",
        "store",
        "sync",
        "durability",
        "hosts",
        "scaling",
    ],
    "The toolchain": ["torch", "release", "compiled", "audit", "doctor", "inject", "build"],
}


class Headline(NamedTuple):
    """A row of the README. It shows the case's peers, and the one floor or baseline named here."""

    label: str
    subject: str
    case: str
    floor: str = ""


HEADLINES = (
    Headline("The runtime's wheel", "build", "Size of the wheel"),
    Headline(
        "A call to another process",
        "actors",
        "Round trip to another process",
        "pickle over a socket",
    ),
    Headline(
        "From interpreter start to the first reply", "actors", "Interpreter start to first reply"
    ),
    Headline("An idle worker", "actors", "Idle worker, memory"),
    Headline("Read 256 MiB of another process", "buffers", "local, read 256 MiB", "memcpy"),
    Headline("Put 256 MiB into the store", "store", "256 MiB, repeated put", "memcpy"),
    Headline("Get 256 MiB from the store", "store", "256 MiB, get in place", "memcpy"),
    Headline(
        "Pull 256 MiB of weights over 1 Gb/s, 2% changed",
        "sync",
        "Pull 256 MiB, 1 Gb/s, 2% changed",
        "whole get",
    ),
)

_OPENING = """\
# Performance

Each case runs beside its *peers*, which are other software that does the same work, and beside a
*floor* (the bare operation underneath it) or a baseline. Compare figures only within a row. Less is
better, except in a rate. The [glossary](glossary.md) has Ferrule's own terms.

A figure with a range is the median over several fresh starts of the program, and the range is from
the least to the greatest. **A figure with no range is from one start**, unless its section's method
says otherwise, and the next start can differ from it by a quarter or more.

The machine has {hardware}.
No case here uses a [GPU](gpu.md) or an RDMA NIC. `ci/nox -s bench` measures them all again.

![How many times better Ferrule is than the best peer, for each case](performance.svg)
"""
_README_TABLE = re.compile(r"(?<=<!-- figures -->\n).*?(?=<!-- /figures -->)", re.DOTALL)


class PageError(Exception):
    """The figures do not fit the page or the README."""


def _table(head: list[str], rows: list[list[str]]) -> str:
    """Leaves out a column that is empty in every row."""
    used = [index for index in range(len(head)) if any(row[index] for row in rows)]
    lines = [f"| {' | '.join(row[index] for index in used)} |" for row in [head, *rows]]
    return "\n".join([lines[0], "|---" * len(used) + "|", *lines[1:]]) + "\n"


def _figure(row: Row, figure: float) -> str:
    """With its range, and its number of starts if that is not Ferrule's."""
    notes = spread(figure)
    if notes and starts(figure) != starts(row.ferrule):
        notes += f"; {starts(figure)} starts"
    return f"{number(figure)} {row.unit}" + (f" ({notes})" if notes else "")


def _beside(row: Row, figures: Mapping[str, float]) -> str:
    return "<br>".join(f"{name}: {_figure(row, figure)}" for name, figure in figures.items())


def _section(section: Section, hardware: str) -> str:
    rows = [
        [
            row.case,
            f"**{number(row.ferrule)} {row.unit}**"
            + (f" ({spread(row.ferrule)})" if spread(row.ferrule) else ""),
            str(starts(row.ferrule)) if spread(row.ferrule) else "",
            _beside(row, peers(row)),
            _beside(row, {name: f for name, f in row.others.items() if name not in peers(row)}),
        ]
        for row in section.rows
    ]
    table = _table(["Case", "Ferrule", "Starts", "Peers", "Floors and baselines"], rows)
    where = "" if section.hardware == hardware else f" It ran on {section.hardware}."
    command = f"`ci/nox -s bench -- {section.subject}` measures this.{where}"
    return f"### {section.title}\n\n{section.method}\n\n{table}\n{command}\n"


def _losses(sections: list[Section]) -> Iterator[list[str]]:
    for section in sections:
        anchor = re.sub(r"[^\w -]", "", section.title.lower()).replace(" ", "-")
        for row in section.rows:
            if (best := best_peer(row)) and best[1] < 1:
                peer, lead = best
                margin = f"{number(1 / lead)} times" if lead else ""
                ours, theirs = _figure(row, row.ferrule), _beside(row, {peer: row.others[peer]})
                yield [f"[{row.case}](#{anchor})", ours, theirs, margin]


def _page(parts: Mapping[str, list[Section]]) -> str:
    sections = [section for part in parts.values() for section in part]
    machines = [section.hardware for section in sections]
    hardware = max(machines, key=machines.count)
    unless = "" if len(set(machines)) == 1 else ", unless a section says otherwise"
    text = [_OPENING.format(hardware=hardware + unless), "## Where a peer wins\n"]
    if losses := list(_losses(sections)):
        text.append(_table(["Case", "Ferrule", "The best peer", "Its lead"], losses))
    else:
        text.append("No peer is ahead in any case on this page.\n")
    for title, part in parts.items():
        text += [f"## {title}\n", *(_section(section, hardware) for section in part)]
    return "\n".join(text)


def _headline(headline: Headline, sections: Mapping[str, Section]) -> list[str]:
    rows = sections[headline.subject].rows if headline.subject in sections else []
    row = next((row for row in rows if row.case == headline.case), None)
    if row is None or (headline.floor and headline.floor not in row.others):
        beside = f" beside {headline.floor!r}" if headline.floor else ""
        raise PageError(
            f"The README quotes {headline.case!r}{beside}, which the figures of {headline.subject} "
            "lack. Correct HEADLINES in benchmarks/page.py, then run `python -m benchmarks.page`."
        )
    shown = peers(row) | {name: f for name, f in row.others.items() if name == headline.floor}
    beside = "; ".join(f"{name} {number(figure)} {row.unit}" for name, figure in shown.items())
    return [headline.label, f"{number(row.ferrule)} {row.unit}", beside]


def render(root: Path = ROOT) -> dict[Path, str]:
    """What each file should hold. Raises `PageError`."""
    sections = load(root / MEASURED)
    if unplaced := sections.keys() - {name for names in PARTS.values() for name in names}:
        raise PageError(
            f"The page has no place for {', '.join(sorted(unplaced))}. Add one to PARTS in "
            "benchmarks/page.py, then run `python -m benchmarks.page`."
        )
    parts = {
        title: [sections[name] for name in names if name in sections and sections[name].rows]
        for title, names in PARTS.items()
    }
    table = _table(["Case", "Ferrule", "Beside it"], [_headline(h, sections) for h in HEADLINES])
    readme, found = _README_TABLE.subn(lambda _: f"\n{table}\n", (root / "README.md").read_text())
    if not found:
        raise PageError("README.md needs `<!-- figures -->` and `<!-- /figures -->` for its table.")
    return {
        root / "docs/performance.md": _page(parts),
        root / "docs/performance.svg": chart.draw(s for part in parts.values() for s in part),
        root / "README.md": readme,
    }


def write(root: Path = ROOT) -> None:
    for path, text in render(root).items():
        path.write_text(text)


if __name__ == "__main__":
    try:
        write()
    except PageError as error:
        sys.exit(str(error))
