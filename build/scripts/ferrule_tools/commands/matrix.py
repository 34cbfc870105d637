"""`ferrule-tools matrix`."""

import argparse
import json
import shlex
from pathlib import Path

from ferrule_tools.errors import ToolError, UsageError
from ferrule_tools.matrix import cells, reports
from ferrule_tools.matrix.environments import newest_torch
from ferrule_tools.matrix.runner import run_matrix
from ferrule_tools.progress import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the wheels, the suite, the cells and the reports."""
    add = parser.add_argument
    add("wheel", nargs="+", type=Path, metavar="WHEEL", help="one or more, of one project")
    add("--tests", type=Path, metavar="DIR", required=True, help="a pytest suite")
    add("--project", type=Path, metavar="DIR",
        help="the folder to copy and run pytest in (default: the tests' project)")  # fmt: skip
    add("--torch", metavar="CELLS",
        help="such as 2.4,2.10/3.12,pypi-2.8,none/3.14t,oldest,newest-cpu,pypi")  # fmt: skip
    add("--full", action="store_true", help="every release from 2.0 on, keeping no environment")
    add("--with", dest="packages", action="append", default=[], metavar="REQUIREMENT",
        help="a package that the tests need")  # fmt: skip
    add("--pytest-args", default="", metavar="ARGS", help='as in --pytest-args="-x -k store"')
    add("--timeout", type=float, default=1800, metavar="SECONDS", help="for one cell's tests")
    add("-o", "--out", type=Path, default=Path("reports/matrix"), metavar="DIR",
        help="for JUnit, Markdown and logs (default: %(default)s)")  # fmt: skip
    add("--page", type=Path, metavar="FILE", help="a Markdown page whose table to replace")


def run(args: argparse.Namespace) -> int:
    """Runs the matrix. Returns 0 if every cell passed, and otherwise 1.

    Raises:
        UsageError: An option is wrong.
    """
    chosen = cells.select(args.torch, full=args.full)
    try:
        arguments = shlex.split(args.pytest_args)
    except ValueError as error:
        raise UsageError(f"--pytest-args cannot be split: {error}.", "Mend its quotes.") from None
    if not args.timeout > 0:
        raise UsageError(f"--timeout is {args.timeout}.", "Give a positive number of seconds.")
    # These would otherwise fail only at the end, with the results lost.
    try:
        if args.page:
            reports.split_page(args.page)
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"{error}.", "Check --out and --page.") from None
    if args.full:
        try:
            chosen = cells.with_later_releases(chosen, newest_torch())
        except ToolError as error:  # the `pypi` cell asks again, and fails the run
            say(str(error))
    matrix = run_matrix(
        args.wheel,
        args.tests,
        chosen,
        requirements=[str(Path(p).absolute()) if p.endswith(".whl") else p for p in args.packages],
        arguments=arguments,
        timeout=args.timeout,
        discard=args.full,
        project=args.project,
        chosen=args.torch is not None,
        after_each=lambda so_far: reports.write(so_far, args.out),
    )
    if args.page:
        reports.update_page(matrix, args.page)
    say(f"JUnit, Markdown and each cell's log are in {args.out}")
    print(json.dumps(reports.to_json(matrix), indent=2) if args.json else reports.grid(matrix))
    return 0 if matrix.ok else 1
