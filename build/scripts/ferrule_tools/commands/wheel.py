"""`ferrule-tools wheel`."""

import argparse
import json
import platform
from pathlib import Path

from ferrule_tools.cache import file_digest
from ferrule_tools.errors import UsageError
from ferrule_tools.text import plain
from ferrule_tools.toolchain.target import ARCHES, OLDEST_GLIBC, Target
from ferrule_tools.wheel.pipeline import build_wheel
from ferrule_tools.wheel.workspace import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("project", nargs="?", type=Path, default=Path(), metavar="PROJECT_DIR | SDIST")
    add("-o", "--out", type=Path, default=Path("dist"), metavar="DIR", help="default: dist")
    add("--arch", choices=ARCHES, default=platform.machine(), help="default: this machine's")
    add("--glibc", default=OLDEST_GLIBC, help="the oldest to run on; default: %(default)s")
    add("--python", metavar="PY", help="an interpreter, or a version such as 3.12 or 3.14t")
    add(
        "--static",
        action="append",
        default=[],
        metavar="LIBRARY",
        help="a project, wheel or requirement with static archives, as in [tool.ferrule]",
    )
    add(
        "-C",
        "--config-setting",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a setting for the project's own backend",
    )


def _settings(pairs: list[str]) -> Settings:
    values: dict[str, list[str]] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not key or not equals:
            raise UsageError(f"-C {pair} has no key and value.", "Write it as -C KEY=VALUE.")
        values.setdefault(key, []).append(value)
    return {key: each[0] if len(each) == 1 else each for key, each in values.items()}


def run(args: argparse.Namespace) -> int:
    wheel, report = build_wheel(
        args.project,
        args.out.absolute(),
        target=Target(args.arch, args.glibc),
        python=args.python,
        static=args.static,
        settings=_settings(args.config_setting),
    )
    result = {
        "ok": True,
        "wheel": str(wheel),
        "size": wheel.stat().st_size,
        "sha256": file_digest(wheel),
        "audit": report.to_json(),
    }
    print(json.dumps(result, indent=2) if args.json else plain(str(wheel)))
    return 0
