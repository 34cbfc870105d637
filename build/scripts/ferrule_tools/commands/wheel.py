"""`ferrule-tools wheel`."""

import argparse
import json
from pathlib import Path

from ferrule_tools.cache import file_digest
from ferrule_tools.commands.build_options import add_options, read_options
from ferrule_tools.text import plain
from ferrule_tools.wheel.pipeline import build_wheel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("project", nargs="?", type=Path, default=Path(), metavar="PROJECT_DIR | SDIST")
    add("-o", "--out", type=Path, default=Path("dist"), metavar="DIR", help="default: dist")
    add_options(parser)


def run(args: argparse.Namespace) -> int:
    wheel, report = build_wheel(args.project, args.out.absolute(), options=read_options(args))
    result = {
        "ok": True,
        "wheel": str(wheel),
        "size": wheel.stat().st_size,
        "sha256": file_digest(wheel),
        "audit": report.to_json(),
    }
    print(json.dumps(result, indent=2) if args.json else plain(str(wheel)))
    return 0
