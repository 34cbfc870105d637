"""The cells: which torch, on which Python, from where."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from ferrule_tools.errors import UsageError

NONE, NEWEST = "none", "pypi"


@dataclass(frozen=True)
class Cell:
    """One environment of the matrix. `str(cell)` is how `--torch` names it."""

    torch: str  # a minor release, NONE, or NEWEST until the index has been asked
    python: str  # such as "3.12", or "3.14t" for a free-threaded one
    # conda-forge's CPU builds take 1 to 2 GB. PyPI's bring CUDA, and take 5 GB or more.
    source: Literal["cpu_generic", "cpu_mkl", "pypi", ""] = ""
    default: bool = False
    from_pypi: str = ""  # the release that `pypi-RELEASE` asked for, such as "2.8" or "2.7.1"
    python_named: bool = field(default=False, compare=False)  # by the user, so it may not move

    def __str__(self) -> str:
        torch = f"pypi-{self.from_pypi}" if self.from_pypi else self.torch
        return f"{torch}/{self.python}"

    @property
    def release(self) -> tuple[int, ...]:
        """Orders the cells that have torch."""
        return (1 << 30,) if self.torch == NEWEST else tuple(map(int, self.torch.split(".")))

    @property
    def origin(self) -> str:
        """Where its torch comes from, for reports."""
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
_CHOICE = re.compile(
    r"(?:(?P<torch>none|pypi|oldest|newest-cpu|\d\.\d{1,3})"
    r"|pypi-(?P<from_pypi>(?P<minor>\d\.\d{1,3})(?:\.\d{1,2})?))"
    r"(?:/(?P<python>3\.\d{1,2}t?))?"
)
# The minor versions of Python 3 that conda-forge builds each release for. None is free-threaded.
_CONDA_PYTHONS = {
    "2.0": range(9, 12),
    **dict.fromkeys(("2.1", "2.3"), range(9, 13)),
    **dict.fromkeys(("2.4", "2.5", "2.6", "2.7"), range(9, 14)),
    **dict.fromkeys(("2.8", "2.9"), range(10, 14)),
    "2.10": range(10, 15),
    "2.12": range(11, 12),
    "2.13": range(10, 13),
    "2.14": range(13, 14),
}
# The first release that PyPI has for each Python. Older Pythons have had torch since before 2.0.
_FIRST_ON_PYPI = {"3.12": (2, 2), "3.13": (2, 5), "3.13t": (2, 6), "3.14": (2, 9), "3.14t": (2, 9)}


def select(choices: str | None, *, full: bool = False) -> list[Cell]:
    """Reads the value of `--torch`.

    Args:
        choices: Cells with commas between, or None for the default ones.
        full: Whether to give every cell of the table.

    Returns:
        The cells in the order given, each once.

    Raises:
        UsageError: A choice is not a cell, or both arguments were given.

    Example:
        >>> [str(cell) for cell in select("2.4,pypi-2.8/3.13t")]
        ['2.4/3.11', 'pypi-2.8/3.13t']
    """
    if choices is None:
        return [cell for cell in CELLS if full or cell.default]
    if full:
        raise UsageError("--full and --torch were both given.", "Choose one.")
    return list(dict.fromkeys(cell for choice in choices.split(",") for cell in _cells(choice)))


def _cells(choice: str) -> Iterator[Cell]:
    if not (match := _CHOICE.fullmatch(choice.strip())):
        raise UsageError(
            f"--torch has {choice!r}, which is not a cell.",
            "Give minor releases such as 2.4, or none, oldest, newest-cpu or pypi, with commas "
            "between. pypi-2.4 or pypi-2.4.1 is PyPI's build, and 2.4/3.12 also names the Python.",
        )
    torch = match["minor"] or _ALIASES.get(match["torch"], match["torch"])
    for cell in [cell for cell in CELLS if cell.torch == torch] or [unlisted(torch)]:
        python = match["python"] or cell.python
        cell = replace(cell, python=python, default=False, python_named=bool(match["python"]))
        if match["from_pypi"]:
            cell = replace(cell, source="pypi", from_pypi=match["from_pypi"])
        yield replace(cell, source="pypi") if python.endswith("t") and torch != NONE else cell


def on_python(cell: Cell, python: str) -> Cell | None:
    """Moves a cell to another Python, with PyPI's torch if conda-forge has none for it.

    Args:
        cell: The cell.
        python: A version such as "3.12" or "3.14t".

    Returns:
        The new cell, or None if that release of torch came before that Python.
    """
    moved = replace(cell, python=python)
    on_conda = python in (f"3.{minor}" for minor in _CONDA_PYTHONS.get(cell.torch, ()))
    if cell.torch == NONE or (on_conda and cell.source != "pypi"):
        return moved
    if cell.release < _FIRST_ON_PYPI.get(python, (0,) if python_minor(python) < 12 else (2, 10)):
        return None
    return replace(moved, source="pypi")


def python_minor(python: str) -> int:
    """14, for "3.14" or "3.14t"."""
    return int(python.removesuffix("t").partition(".")[2])


def unlisted(torch: str) -> Cell:
    """The cell for a minor release that the table lacks."""
    return replace(CELLS[-1], torch=torch, default=False)


def with_later_releases(cells: Sequence[Cell], newest: str) -> list[Cell]:
    """Adds the releases that came after the table's last, and before the index's newest."""
    last, (major, minor) = CELLS[-2].release, map(int, newest.split(".")[:2])
    start = last[1] + 1 if major == last[0] else 0
    return [*cells[:-1], *(unlisted(f"{major}.{n}") for n in range(start, minor)), cells[-1]]
