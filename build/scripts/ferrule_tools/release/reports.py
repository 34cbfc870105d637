"""A release, or the plan of one, as a grid and as JSON."""

from collections.abc import Iterator, Sequence
from typing import Any

from ferrule_tools.cache import file_digest
from ferrule_tools.matrix.reports import columns
from ferrule_tools.release.plan import Cell, Plan
from ferrule_tools.release.runner import Outcome, Release
from ferrule_tools.release.unsupported import Note
from ferrule_tools.text import plain


def plan_grid(plan: Plan) -> str:
    """What `--dry-run` prints: the notes, and each cell with its tests."""
    rows = [("Cell", "Python", "CPU", "Tests")]
    rows += [(str(cell), cell.python, cell.arch, str(cell.tests)) for cell in plan.cells]
    end = "Nothing was built. Cells that one abi3 wheel serves would share it."
    config = plan.project.config
    if config.torch is not None:
        cuda = f", with CUDA {config.cuda}" if config.cuda else ""
        end = plain(f"Each wheel would be built for torch {config.torch}{cuda}.") + f"\n{end}"
    return "\n".join([*_notes(plan.notes), *columns(rows), "", end])


def plan_json(plan: Plan) -> dict[str, Any]:
    """What `--dry-run --json` prints."""
    return {
        "ok": True,
        "dry_run": True,
        "torch": plan.project.config.torch,
        "cells": [{**_place(cell), "tests": str(cell.tests)} for cell in plan.cells],
        "notes": [vars(note) for note in plan.notes],
    }


def grid(release: Release) -> str:
    """The end of a run: the notes, what failed or was lost, and a row for each cell."""
    rows = [("Python", "CPU", "Wheel", "Tests", "Time", "Result"), *map(_row, release.outcomes)]
    lines = [*_notes(release.notes), *_troubles(release.outcomes)]
    if release.sdist:
        wheels = len({outcome.delivered for outcome in release.outcomes} - {None})
        end = f"{release.sdist} and {wheels} wheel{'s' * (wheels != 1)} beside it"
        end += "." if release.ok else ". The release is incomplete."
    else:
        end = "Nothing was delivered."
    return (
        "\n".join([*lines, "", *columns(rows), "", plain(end)]).replace("\n\n\n", "\n\n").lstrip()
    )


def to_json(release: Release) -> dict[str, Any]:
    """What `--json` prints."""
    return {
        "ok": release.ok,
        "dry_run": False,
        "sdist": release.sdist and str(release.sdist),
        "files": [{"path": str(path), "sha256": file_digest(path)} for path in release.files],
        "cells": [_cell_json(outcome) for outcome in release.outcomes],
        "notes": [vars(note) for note in release.notes],
    }


def _place(cell: Cell) -> dict[str, str]:
    return {"cell": str(cell), "python": cell.python, "arch": cell.arch}


def _cell_json(outcome: Outcome) -> dict[str, Any]:
    built, error = outcome.built, outcome.error
    return {
        **_place(outcome.cell),
        "ok": outcome.delivered is not None,
        "wheel": outcome.delivered and str(outcome.delivered),
        "reused": outcome.reused,
        "tests": outcome.tests,
        "seconds": round(outcome.seconds, 1),
        "error": error and error.message,
        "fix": error and error.fix,
        "losses": [loss.to_json() for loss in built.losses] if built else [],
        "withheld": [loss.to_json() for loss in built.withheld] if built else [],
        "log": built and str(built.log),
    }


def _notes(notes: Sequence[Note]) -> list[str]:
    return [plain(f"note: {note}") for note in notes] + [""] * bool(notes)


def _troubles(outcomes: Sequence[Outcome]) -> Iterator[str]:
    """Each once, with the cells that had it."""
    places: dict[tuple[str, str], list[str]] = {}
    for outcome in outcomes:
        found = []
        if built := outcome.built:
            found += [("warning", each) for each in (*built.losses, *built.withheld)]
        texts = [(kind, f"{each.message} {each.fix}") for kind, each in found]
        if error := outcome.error:
            log = [line for line in error.detail.splitlines()[-1:] if not line.startswith(" ")]
            texts.append(("failed", " ".join(filter(None, [error.message, error.fix, *log]))))
        for text in texts:
            places.setdefault(text, []).append(str(outcome.cell))
    for (kind, words), cells in places.items():
        where = "every cell" if len(cells) == len(outcomes) > 1 else ", ".join(cells)
        # A fix may set a command on a line of its own.
        yield plain(f"{kind} on {where}: {words}", lines=True).replace("\n", "\n  ")


def _row(outcome: Outcome) -> tuple[str, ...]:
    cell, built = outcome.cell, outcome.built
    if outcome.error:
        result = "TESTS FAILED" if built else "BUILD FAILED"
    elif not outcome.delivered:
        result = "held back: the wheel failed in another cell"
    elif built and built.losses:
        result = f"lacks {', '.join(loss.name for loss in built.losses)}"
    else:
        result = "ok"
    # The name and version are the sdist's, and the first platform tag implies the others.
    tags = built.wheel.stem.split("-")[-3:] if built else []
    wheel = "-".join(tag.rpartition(".")[2] for tag in tags) + " (same)" * outcome.reused
    return cell.python, cell.arch, wheel, outcome.tests, f"{outcome.seconds:.0f} s", result
