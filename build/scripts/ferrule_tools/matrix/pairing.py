"""Pairs each wheel with the cells that it fits."""

import platform
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from packaging import tags
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from ferrule_tools import pins
from ferrule_tools.audit.policy import platforms
from ferrule_tools.errors import UsageError
from ferrule_tools.inject.package import Wheel
from ferrule_tools.matrix.cells import CELLS, NEWEST, NONE, Cell, on_python, python_minor
from ferrule_tools.matrix.environments import newest_torch


@dataclass(frozen=True)
class Pair:
    """A run of the tests; or, with no wheel, a cell that cannot run and the reason."""

    cell: Cell
    wheel: Wheel | None
    problem: str = ""
    name: str = ""  # the cell's, numbered if it runs several wheels


def pair_up(
    wheels: Sequence[Wheel], cells: Sequence[Cell], *, chosen: bool
) -> tuple[list[Pair], list[str]]:
    """Gives each cell the wheels for its Python and torch, and each wheel at least one cell.

    A cell whose Python the user did not name moves to a wheel's Python where that is needed.

    Args:
        wheels: Wheels of one project.
        cells: The cells, in the order to run them.
        chosen: Whether the user named the cells.

    Returns:
        The pairs, and a note for each cell that was left out because it was not `chosen`.

    Raises:
        UsageError: A wheel is for another machine or project, or fits no cell.
    """
    _check(wheels)
    # A lone wheel runs on each torch that the user names: that is how to find out its range.
    by_torch = len(wheels) > 1 or not chosen

    def takes(wheel: Wheel, cell: Cell) -> bool:
        return not by_torch or _admits_torch(wheel, cell)

    pairs, notes = [], []
    for cell in cells:
        willing = [wheel for wheel in wheels if takes(wheel, cell)]
        if place := _first_fit(cell, willing):
            pairs += [Pair(place, wheel) for wheel in willing if runs_on(wheel, place.python)]
            continue
        why = f"No wheel is for Python {cell.python}"
        if not willing:
            why = f"No wheel's requirements admit torch {cell.torch}"
        if chosen:
            pairs.append(Pair(cell, None, f"{why}."))
        else:
            notes.append(f"{why}, so {cell} was left out.")
    # The last resort is the newest torch that conda-forge has, which is the smallest download.
    spare = sorted([*([] if chosen else CELLS), *cells], key=lambda c: c.source != "pypi")[::-1]
    for wheel in wheels:
        if not any(pair.wheel is wheel for pair in pairs):
            places = (_first_fit(cell, [wheel]) for cell in spare if takes(wheel, cell))
            if not (place := next(filter(None, places), None)):
                raise UsageError(
                    f"{wheel.path.name} fits none of the cells {', '.join(map(str, cells))}.",
                    "Add a cell with its Python and torch to --torch, or leave the wheel out.",
                )
            pairs.append(Pair(place, wheel))
    return _named(list(dict.fromkeys(pairs))), notes


def runs_on(wheel: Wheel, python: str) -> bool:
    """Whether the wheel's tags and `Requires-Python` admit a CPython such as "3.12" or "3.14t"."""
    minor, abi = python_minor(python), f"cp{python.replace('.', '')}"
    loads = {
        (tag.interpreter, tag.abi)
        for tag in (
            *tags.cpython_tags((3, minor), [abi], ["any"]),
            *tags.compatible_tags((3, minor), f"cp3{minor}", ["any"]),
        )
    }
    return any((tag.interpreter, tag.abi) in loads for tag in wheel.tags) and _admits(
        wheel.requires_python, f"3.{minor}"
    )


def _check(wheels: Sequence[Wheel]) -> None:
    for wheel in wheels:
        name, offered = wheel.path.name, platforms(wheel.tags)
        if not offered or all(each.musl for each in offered):
            raise UsageError(
                f"{name} is not for Linux with glibc, which every cell is.", "Leave it out."
            )
        if not any(each.cpu in (None, platform.machine()) for each in offered):
            raise UsageError(
                f"{name} is built for another CPU: it is for {offered[0].cpu}, and this machine "
                f"is {platform.machine()}.",
                "Run the matrix on such a machine. `ferrule-tools release` tests under qemu.",
            )
        if wheel.name != wheels[0].name:
            raise UsageError(
                f"{name} and {wheels[0].path.name} are wheels of different projects.",
                "Give the one that the tests need besides with --with.",
            )
    for name, count in Counter(wheel.path.name for wheel in wheels).items():
        if count > 1:
            raise UsageError(f"{count} of the wheels are named {name}.", "Test one at a time.")


def _first_fit(cell: Cell, wheels: Sequence[Wheel]) -> Cell | None:
    """The cell on its own Python, or else on the nearest one that some wheel is for."""
    if any(runs_on(wheel, cell.python) for wheel in wheels):
        return cell
    if cell.python_named:
        return None
    known = (on_python(cell, python) for python in pins.tools()["python"])
    return min(
        (each for each in known if each and any(runs_on(wheel, each.python) for wheel in wheels)),
        key=lambda each: (
            each.source != cell.source,
            each.python.endswith("t"),
            abs(python_minor(each.python) - python_minor(cell.python)),
        ),
        default=None,
    )


def _admits_torch(wheel: Wheel, cell: Cell) -> bool:
    facts = {"python_version": cell.python.removesuffix("t"), "extra": ""}
    wanted = [
        str(requirement.specifier)
        for requirement in wheel.requirements
        if canonicalize_name(requirement.name) == "torch"
        and (requirement.marker is None or requirement.marker.evaluate(facts))
    ]
    if cell.torch == NONE:
        return not wanted
    if not any(wanted):
        return True
    release = _newest() if cell.torch == NEWEST else cell.from_pypi or cell.torch
    return _admits(",".join(wanted), release)


_newest = cache(newest_torch)


def _admits(specifiers: str, release: str) -> bool:
    """A minor release is admitted if any of its patch releases is."""
    try:
        wanted = SpecifierSet(specifiers)
    except ValueError:
        return True  # the installer reports a malformed one
    exact = release.count(".") > 1
    versions: Iterable[str] = [release] if exact else (f"{release}.{n}" for n in range(30))
    return any(wanted.contains(version, prereleases=True) for version in versions)


def _named(pairs: Sequence[Pair]) -> list[Pair]:
    seen: Counter[str] = Counter()
    named = []
    for pair in pairs:
        seen[name := str(pair.cell)] += 1
        named.append(replace(pair, name=name if seen[name] == 1 else f"{name}#{seen[name]}"))
    return named
