"""`ferrule-tools release`."""

import argparse
import json
import sys
from pathlib import Path

from ferrule_tools.commands.build_options import add_options, read_options
from ferrule_tools.errors import UsageError
from ferrule_tools.progress import showing_output
from ferrule_tools.release import Request, plan_release, release, reports

_SEVERAL = ("python", "arch")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("project", nargs="?", type=Path, default=Path(), metavar="PROJECT_DIR | SDIST")
    add("-o", "--out", type=Path, default=Path("dist"), metavar="DIR", help="default: dist")
    add("--python", action="append", default=[], metavar="VERSIONS",
        help="such as 3.10,3.12,3.14t; default: all that the project supports")  # fmt: skip
    add("--arch", action="append", default=[], metavar="CPUS", help="default: x86_64,aarch64")
    add("--dry-run", action="store_true", help="show the cells and their tests; build nothing")
    add("--no-tests", action="store_true", help="deliver the wheels without testing them")
    add("--timeout", type=float, default=1800, metavar="SECONDS", help="for one cell's tests")
    add_options(parser, without=_SEVERAL)


def _values(flag: str, given: list[str]) -> list[str]:
    values = [value.strip() for text in given for value in text.split(",")]
    if not all(values):
        raise UsageError(f"{flag} has an empty entry.", "Put one comma between two values.")
    return values


def run(args: argparse.Namespace) -> int:
    if not args.timeout > 0:
        raise UsageError(f"--timeout is {args.timeout}.", "Give a positive number of seconds.")
    request = Request(
        args.project,
        _values("--python", args.python),
        _values("--arch", args.arch),
        read_options(args, without=_SEVERAL),
        test=not args.no_tests,
        timeout=args.timeout,
    )
    if args.dry_run:
        plan = plan_release(request)
        _show(
            json.dumps(reports.plan_json(plan), indent=2) if args.json else reports.plan_grid(plan)
        )
        return 0
    with showing_output(request.options.verbose):
        result = release(request, args.out.absolute())
    _show(json.dumps(reports.to_json(result), indent=2) if args.json else reports.grid(result))
    return 0 if result.ok else 1


def _show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
