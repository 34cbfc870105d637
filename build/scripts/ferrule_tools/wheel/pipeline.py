"""The one path to a wheel, for the command, nox and the PEP 517 backend alike."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ferrule_tools.audit import Report
from ferrule_tools.audit.engine import check_allowances
from ferrule_tools.errors import UsageError
from ferrule_tools.toolchain.target import Target
from ferrule_tools.wheel import gate
from ferrule_tools.wheel.compile import compile_wheel
from ferrule_tools.wheel.plan import plan
from ferrule_tools.wheel.project import load_project
from ferrule_tools.wheel.workspace import Settings


def build_wheel(
    path: Path,
    out: Path,
    *,
    target: Target,
    python: str | None = None,
    static: Sequence[str] = (),
    settings: Settings | None = None,
) -> tuple[Path, Report]:
    """Builds the folder or sdist at `path`. `static` adds to the project's own list."""
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is not a folder.", "Give -o the folder for the wheel.")
    project = load_project(path)
    check_allowances(project.config.allow)
    more = [os.path.abspath(entry) if os.path.exists(entry) else entry for entry in static]
    config = replace(project.config, static=(*project.config.static, *more))
    job = plan(replace(project, config=config), target, python, settings)
    wheel = compile_wheel(job)
    report = gate.check(wheel, target, job.series, config, project.folder)
    return deliver(wheel, out), report


def deliver(file: Path, out: Path) -> Path:
    """Copies `file` into `out`, where it appears whole or not at all."""
    out.mkdir(parents=True, exist_ok=True)
    partial = out / f".{file.name}.{os.getpid()}"
    try:
        shutil.copyfile(file, partial)
        return partial.replace(out / file.name)
    finally:
        partial.unlink(missing_ok=True)
