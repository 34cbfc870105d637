"""`ferrule-tools inject`."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from ferrule_tools.errors import UsageError
from ferrule_tools.inject import Outcome, clean, inject, remove
from ferrule_tools.text import plain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the wheels, the target and the options."""
    parser.add_argument("wheels", nargs="*", type=Path, metavar="WHEEL")
    parser.add_argument("--remove", metavar="NAME", help="take out a package that was injected")
    parser.add_argument("--clean", action="store_true", help="take out what `pip uninstall` left")
    parser.add_argument("--python", metavar="PY", help="the interpreter, or its prefix")
    parser.add_argument("--target", type=Path, metavar="DIR", help="install into this folder")
    parser.add_argument("--dry-run", action="store_true", help="check and report; change nothing")
    parser.add_argument("--no-index", action="store_true", help="fetch no missing dependency")
    parser.add_argument("--allow", action="append", default=[], metavar="FILE",
        help="a file of a wheel that is never loaded, or a glob")  # fmt: skip


def run(args: argparse.Namespace) -> int:
    """Injects, removes or cleans, prints the outcome, and returns 0.

    Raises:
        ToolError: It was refused or it failed.
    """
    if bool(args.wheels) + bool(args.remove) + args.clean != 1:
        raise UsageError("inject takes either wheels or --remove NAME or --clean.", "Give one.")
    if args.allow and not args.wheels:
        raise UsageError("--allow is for wheels that are being installed.", "Leave it out.")
    options = {"folder": args.target, "dry_run": args.dry_run}
    if args.remove:
        outcome = remove(args.remove, args.python, **options)
    elif args.clean:
        outcome = clean(args.python, **options)
    else:
        use_index = not args.no_index
        outcome = inject(args.wheels, args.python, use_index=use_index, allow=args.allow, **options)
    if args.json:
        print(json.dumps(outcome.to_json(), indent=2))
    else:
        print(*map(plain, _lines(outcome)), sep="\n")
    return 0


def _lines(outcome: Outcome) -> Iterator[str]:
    plan, dry = outcome.plan, outcome.dry_run
    yield f"{outcome.target.site} ({outcome.target})"
    for package in plan.remove:
        yield f"  {'would remove' if dry else 'removed'} {package}"
    for wheel in plan.install:
        source = " from the index" if wheel.from_index else ""
        yield f"  {'would install' if dry else 'installed'} {wheel}{source}"
    for package in plan.keep:
        yield f"  kept {package}, which is already there"
    if outcome.imported:
        yield f"  imported {', '.join(outcome.imported)}"
    yield from outcome.notes
