"""The cells: which torch, on which Python, from where."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ferrule_tools.errors import UsageError

NONE, NEWEST = "none", "pypi"


@dataclass(frozen=True)
class Cell:
    torch: str  # a minor release, NONE, or NEWEST until the index has been asked
    python: str
    # conda-forge's CPU builds take 1 to 2 GB. PyPI's bring CUDA, and take 5 GB or more.
    source: Literal["cpu_generic", "cpu_mkl", "pypi", ""] = ""
    default: bool = False

    def __str__(self) -> str:
        return f"{self.torch}/{self.python}"

    @property
    def release(self) -> tuple[int, ...]:
        """Orders the cells that have torch."""
        return (1 << 30,) if self.torch == NEWEST else tuple(map(int, self.torch.split(".")))

    @property
    def origin(self) -> str:
        return {"pypi": "PyPI, CUDA", "": ""}.get(self.source, "conda-forge, CPU")


# conda-forge has no 2.2, 2.11 or 2.15, and builds 2.12 and 2.14 for one Python each.
CELLS = (
    Cell(NONE, "3.10", default=True),
    Cell(NONE, "3.15", default=True),
    Cell("2.0", "3.10", "cpu_generic", default=True),
    Cell("2.1", "3.11", "cpu_generic"),
    Cell("2.2", "3.11", "pypi"),
    Cell("2.3", "3.12", "cpu_generic"),
    Cell("2.4", "3.11", "cpu_generic", default=True),
    Cell("2.5", "3.12", "cpu_generic"),
    Cell("2.6", "3.13", "cpu_generic"),
    Cell("2.7", "3.12", "cpu_generic", default=True),
    Cell("2.8", "3.13", "cpu_generic"),
    Cell("2.9", "3.13", "cpu_generic"),
    Cell("2.10", "3.14", "cpu_generic", default=True),
    Cell("2.11", "3.13", "pypi"),
    Cell("2.12", "3.11", "cpu_mkl"),
    Cell("2.13", "3.12", "cpu_generic"),
    Cell("2.14", "3.13", "cpu_mkl", default=True),
    Cell("2.15", "3.13", "pypi"),
    Cell(NEWEST, "3.13", "pypi", default=True),
)
_CPU = [cell for cell in CELLS if cell.source.startswith("cpu")]
_ALIASES = {"oldest": _CPU[0].torch, "newest-cpu": _CPU[-1].torch}
_CHOICE = re.compile(r"(none|pypi|oldest|newest-cpu|\d\.\d{1,3})(?:/(3\.\d{1,2}))?")


def select(choices: str | None, *, full: bool = False) -> list[Cell]:
    if choices is None:
        return [cell for cell in CELLS if full or cell.default]
    if full:
        raise UsageError("--full and --torch were both given.", "Choose one.")
    chosen = []
    for choice in choices.split(","):
        if not (match := _CHOICE.fullmatch(choice.strip())):
            raise UsageError(
                f"--torch has {choice!r}, which is not a cell.",
                "Give minor releases such as 2.4, or none, oldest, newest-cpu or pypi, "
                "with commas between. 2.4/3.12 also names the Python.",
            )
        torch, python = _ALIASES.get(match[1], match[1]), match[2]
        listed = [cell for cell in CELLS if cell.torch == torch] or [unlisted(torch)]
        chosen += [replace(cell, python=python or cell.python, default=False) for cell in listed]
    return list(dict.fromkeys(chosen))


def unlisted(torch: str) -> Cell:
    return replace(CELLS[-1], torch=torch, default=False)


def with_later_releases(cells: Sequence[Cell], newest: str) -> list[Cell]:
    """Adds the releases that came after the table's last, and before the index's newest."""
    last, (major, minor) = CELLS[-2].release, map(int, newest.split(".")[:2])
    start = last[1] + 1 if major == last[0] else 0
    return [*cells[:-1], *(unlisted(f"{major}.{n}") for n in range(start, minor)), cells[-1]]
