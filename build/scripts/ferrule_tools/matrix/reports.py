"""The matrix's results as a grid, Markdown, JUnit and JSON."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from ferrule_tools.audit.show import literal
from ferrule_tools.errors import UsageError
from ferrule_tools.matrix.runner import Matrix
from ferrule_tools.matrix.suite import Result
from ferrule_tools.text import plain

START, END = "<!-- matrix -->", "<!-- /matrix -->"
_HEADINGS = (
    "Cell", "torch", "Python", "Build", "Passed", "Failed", "Skipped", "Left out", "Time", "Result",
)  # fmt: skip
_FAILURES_SHOWN = 10


def grid(matrix: Matrix) -> str:
    """The results for a terminal: the skips and failures, the wheels, and a row for each cell."""
    lines = [plain(f"{label}: {text}") for label, text in _remarks(matrix)]
    lines.append("")
    for name, sha256 in matrix.wheels.items():
        lines += [plain(_number(matrix, name) + name), f"sha256 {sha256}"]
    return "\n".join([*lines, "", *columns(_table(matrix))]).lstrip()


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Lines in which the rows' columns are aligned, and control characters are spelled out."""
    shown = [list(map(plain, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in shown]


def markdown(matrix: Matrix) -> str:
    """The same as `grid`, in Markdown."""
    lines = []
    for name, sha256 in matrix.wheels.items():
        lines += [f"{_number(matrix, name)}{literal(name)}, sha256 `{sha256}`", ""]
    remarks = [f"- {literal(label)}: {literal(text)}" for label, text in _remarks(matrix)]
    return "\n".join([*lines, *_in_markdown(_table(matrix)), "", *remarks]).rstrip() + "\n"


def support_table(matrix: Matrix) -> str:
    """For the project's users: which torch and Python the wheels work on. Skips, times and the
    names of failed tests are left to the other reports."""
    several = len(matrix.wheels) > 1
    rows = [("torch", "Its build", "Python", *["Wheel"] * several, "Tests passed", "Result")]
    for result in matrix.results:
        torch, _, python = result.cell.partition("#")[0].partition("/")
        rows.append(
            (
                result.torch or torch,
                result.origin if python else "both in one job",
                result.python or python,
                *[_number(matrix, result.wheel).strip()] * several,
                str(result.passed),
                _verdict(result),
            )
        )
    wheels = ", ".join(f"{_number(matrix, name)}{literal(name)}" for name in matrix.wheels)
    return "\n".join([*_in_markdown(rows), "", f"Tested with {wheels}.", ""])


def _verdict(result: Result) -> str:
    if result.failures:
        return f"{len(result.failures)} failed"
    return "works" if result.ok else "failed" if result.python else "could not be installed"


def _in_markdown(table: Sequence[Sequence[str]]) -> list[str]:
    headings, *body = table
    rows = [headings, ("---",) * len(headings), *(tuple(map(literal, row)) for row in body)]
    return [f"| {' | '.join(row)} |" for row in rows]


def to_json(matrix: Matrix) -> dict[str, Any]:
    """What `--json` prints. `wheel` and `sha256` are those of the first of `wheels`."""
    cells = [
        {key: value for key, value in vars(result).items() if key not in ("junit", "log")}
        | {"ok": result.ok, "failed": len(result.failures), "skipped": result.skipped}
        for result in matrix.results
    ]
    return {
        "ok": matrix.ok,
        "wheel": matrix.wheel,
        "sha256": matrix.sha256,
        "wheels": [{"wheel": name, "sha256": sha256} for name, sha256 in matrix.wheels.items()],
        "cells": cells,
        "notes": list(matrix.notes),
    }


def junit(matrix: Matrix) -> bytes:
    """One suite for each cell. A cell that failed as a whole gets a test case that says why."""
    root = ElementTree.Element("testsuites", name=plain(matrix.wheel))
    for result in matrix.results:
        suite = ElementTree.Element("testsuite", tests="0", errors="0", failures="0", skipped="0")
        with suppress(ElementTree.ParseError):
            suite = next(ElementTree.fromstring(result.junit).iter("testsuite"), suite)
        suite.set("name", result.cell)
        for case in suite.iter("testcase"):
            case.set("classname", f"{result.cell}.{case.get('classname', '')}")
        if result.problem:
            case = ElementTree.SubElement(suite, "testcase", classname=result.cell, name="cell")
            ElementTree.SubElement(case, "error", message=plain(result.problem))
            for count in ("tests", "errors"):
                suite.set(count, str(int(suite.get(count, "0")) + 1))
        root.append(suite)
    document: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
    return document


def write(matrix: Matrix, folder: Path) -> None:
    """Puts junit.xml, matrix.md and each cell's log in `folder`."""
    (folder / "junit.xml").write_bytes(junit(matrix))
    (folder / "matrix.md").write_text(markdown(matrix), encoding="utf-8")
    for result in matrix.results:
        log = folder / f"{result.cell.replace('/', '-')}.log"
        log.write_text(result.log, encoding="utf-8", errors="replace")


def split_page(page: Path) -> tuple[str, str]:
    """The text before and after the place for the table.

    Raises:
        UsageError: The page lacks the two marks.
    """
    before, start, rest = page.read_text(encoding="utf-8").partition(f"\n{START}\n")
    _, end, after = rest.partition(END)
    if not (start and end):
        raise UsageError(f"{page} has no place for the table.", f"Add the lines {START} and {END}.")
    return before + start, end + after


def update_page(matrix: Matrix, page: Path) -> None:
    """Replaces the support table in `page`. Raises `UsageError` if it has no place for one."""
    before, after = split_page(page)
    page.write_text(before + support_table(matrix) + after, encoding="utf-8")


def _number(matrix: Matrix, wheel: str) -> str:
    """How the table refers to one of several wheels."""
    several = len(matrix.wheels) > 1 and wheel
    return f"({list(matrix.wheels).index(wheel) + 1}) " if several else ""


def _table(matrix: Matrix) -> list[tuple[str, ...]]:
    rows = [_HEADINGS, *map(_row, matrix.results)]
    if len(matrix.wheels) == 1:
        return rows
    wheels = ["Wheel", *(_number(matrix, result.wheel).strip() for result in matrix.results)]
    return [(row[0], wheel, *row[1:]) for row, wheel in zip(rows, wheels, strict=True)]


def _row(result: Result) -> tuple[str, ...]:
    counts = (result.passed, len(result.failures), result.skipped, sum(result.left_out.values()))
    return (
        result.cell,
        result.torch or ("none" if result.python else "?"),
        result.python or "?",
        result.origin,
        *map(str, counts),
        f"{result.seconds:.0f} s",
        "ok" if result.ok else "FAILED",
    )


def _remarks(matrix: Matrix) -> Iterator[tuple[str, str]]:
    yield from (("note", note) for note in matrix.notes)
    skips: dict[str, list[str]] = {}
    for result in matrix.results:
        for reason, count in result.skips.items():
            skips.setdefault(reason, []).append(f"{count} on {result.cell}")
    for reason, places in sorted(skips.items()):
        yield f"skipped ({', '.join(places)})", reason or "no reason given"
    for result in matrix.results:
        if result.problem:
            yield f"failed on {result.cell}", result.problem
        for test in result.failures[:_FAILURES_SHOWN]:
            yield f"failed on {result.cell}", test
        if (rest := len(result.failures) - _FAILURES_SHOWN) > 0:
            yield f"failed on {result.cell}", f"{rest} more"
        if result.fix:
            yield f"fix for {result.cell}", result.fix
