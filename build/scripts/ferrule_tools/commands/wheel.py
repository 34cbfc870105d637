"""`ferrule-tools wheel`."""

import argparse
import json
from pathlib import Path

from ferrule_tools.commands.build_options import add_options, read_options
from ferrule_tools.text import plain
from ferrule_tools.wheel.pipeline import build


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the project, the output folder and every option of a build."""
    add = parser.add_argument
    add("project", nargs="?", type=Path, default=Path(), metavar="PROJECT_DIR | SDIST")
    add("-o", "--out", type=Path, default=Path("dist"), metavar="DIR", help="default: dist")
    add_options(parser)


def run(args: argparse.Namespace) -> int:
    """Builds the wheel, prints its path or the result's JSON, and returns 0.

    Raises:
        ToolError: The build or the gate failed.
    """
    built = build(args.project, args.out.absolute(), read_options(args))
    print(json.dumps(built.to_json(), indent=2) if args.json else plain(str(built.wheel)))
    return 0
