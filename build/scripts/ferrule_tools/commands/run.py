"""`ferrule-tools run`: for `cargo test`, `cargo clippy` and finding out why a build fails."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from ferrule_tools.cache import cache_root, digest
from ferrule_tools.errors import UsageError
from ferrule_tools.toolchain.environment import assemble
from ferrule_tools.wheel.plan import plan
from ferrule_tools.wheel.project import load_project


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the project and the command."""
    parser.add_argument("--project", type=Path, default=Path(), help="default: this folder")
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, help="without one, the variables are printed"
    )


def run(args: argparse.Namespace) -> int:
    """Runs the command, or prints the variables. Returns 1 if the command failed.

    Raises:
        ToolError: The environment cannot be made, or the command is not found.
    """
    job = plan(load_project(args.project))
    folder = job.project.folder
    toolchain = assemble(
        job.target,
        job.series,
        source=folder,
        project=folder,
        static=job.static,
        with_rust=job.project.uses_rust,
        setup=job.setup,
    )
    variables = {
        **toolchain.variables,
        "CARGO_TARGET_DIR": str(cache_root() / "run" / digest(toolchain.variables["PATH"])),
        "PYO3_PYTHON": str(toolchain.python),
    }
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        lines = (f"{name}={value}" for name, value in variables.items())
        print(json.dumps(variables) if args.json else "\n".join(lines))
        return 0
    kept = {
        name: value
        for name, value in os.environ.items()
        if name in ("HOME", "TERM", "TMPDIR") or name.startswith("FERRULE_")
    }
    try:
        status = subprocess.call(
            command, env=kept | variables, stdout=sys.stderr if args.json else None
        )
    except FileNotFoundError:
        raise UsageError(
            f"{command[0]} is not on the build's PATH.", "Give its whole path."
        ) from None
    if args.json:
        print(json.dumps({"ok": status == 0, "status": status}))
    return 1 if status else 0
