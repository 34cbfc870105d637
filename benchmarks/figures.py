"""The last figures of each subject, from which the manual's page and the README's table are made.

They are kept in `measured/SUBJECT.jsonl`: a line with the title, method and hardware, then a line
for each row. The method is kept with the figures, so that it describes the code that gave them.
"""

import json
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.harness import OverStarts, Row

#: Other software that does the same work. Anything else beside Ferrule is a floor or a baseline.
_PEER = re.compile(
    r"(Monarch|Ray|xoscar|NIXL|Mooncake|DCP|save_file|XOR under zstd"
    r"|auditwheel|pip|uv|PyPI's wheel)\b"
)


@dataclass(frozen=True)
class Section:
    subject: str
    title: str
    method: str
    hardware: str
    rows: list[Row]


def save(section: Section, folder: Path) -> None:
    """Keeps the rows that are for the page, without their goals."""
    head = {"title": section.title, "method": section.method, "hardware": section.hardware}
    rows = [replace(row, goal="", met=None).to_json() for row in section.rows if row.on_page]
    (folder / f"{section.subject}.jsonl").write_text("\n".join([json.dumps(head), *rows]) + "\n")


def load(folder: Path) -> dict[str, Section]:
    sections = {}
    for file in sorted(folder.glob("*.jsonl")):
        head, *lines = file.read_text().splitlines()
        rows = [Row.from_json(line) for line in lines]
        sections[file.stem] = Section(subject=file.stem, rows=rows, **json.loads(head))
    return sections


def peers(row: Row) -> dict[str, float]:
    return {name: figure for name, figure in row.others.items() if _PEER.match(name)}


def best_peer(row: Row) -> tuple[str, float] | None:
    """The best peer, and how many times better Ferrule is. Under 1, the peer wins."""
    if not (found := peers(row)):
        return None
    more_is_better = row.unit == "a second" or row.unit.endswith("/s")
    name = (max if more_is_better else min)(found, key=found.__getitem__)
    over, under = (row.ferrule, found[name]) if more_is_better else (found[name], row.ferrule)
    return name, over / under if under else math.inf if over else 1.0


def starts(figure: float) -> int:
    return figure.starts if isinstance(figure, OverStarts) else 1


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def spread(figure: float) -> str:
    """The least and the greatest over starts, or nothing if there was one start."""
    if isinstance(figure, OverStarts) and figure.starts > 1:
        return f"{number(figure.low)} to {number(figure.high)}"
    return ""
