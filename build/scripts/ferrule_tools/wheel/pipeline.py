"""The one path to a wheel, for the command, nox and the PEP 517 backend alike."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ferrule_tools.audit import Report
from ferrule_tools.audit.engine import check_allowances
from ferrule_tools.errors import UsageError
from ferrule_tools.options import SPECS, Options, Settings
from ferrule_tools.toolchain.target import Target
from ferrule_tools.wheel import debug_files, gate
from ferrule_tools.wheel.compile import compile_wheel
from ferrule_tools.wheel.compilers import with_either_compiler
from ferrule_tools.wheel.plan import plan
from ferrule_tools.wheel.project import Project, load_project


def build_wheel(
    path: Path,
    out: Path,
    *,
    options: Options | None = None,
    target: Target | None = None,
    python: str | None = None,
    static: Sequence[str] = (),
    settings: Settings | None = None,
) -> tuple[Path, Report]:
    """Builds a project, passes the wheel through the gate, and delivers it.

    Args:
        path: The project's folder, or its sdist.
        out: The folder for the wheel.
        options: They outrank the project's `[tool.ferrule]`, and add to its lists.
        target: Outranks `options.arch` and `options.glibc`.
        python: Outranks `options.python`.
        static: Adds to `options.static`.
        settings: Adds to `options.config_setting`.

    Returns:
        The wheel in `out`, and its audit.

    Raises:
        UsageError: An option is wrong, or the project cannot be read.
        ToolError: The build or the gate failed. Nothing was written to `out`.

    Example:
        wheel, report = build_wheel(Path("."), Path("dist"), options=Options(python="3.12"))
    """
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is not a folder.", "Give -o the folder for the wheel.")
    keywords = Options(python=python, static=tuple(static), config_setting=settings or {})
    if target:
        keywords = replace(keywords, arch=target.arch, glibc=target.glibc)
    project = with_options(load_project(path), (options or Options()).updated(keywords))
    check_allowances(project.config.allow)
    wheel, report = with_either_compiler(project, _checked_wheel)
    delivered = deliver(wheel, out)
    debug_files.deliver(wheel, delivered)
    return delivered, report


def _checked_wheel(project: Project) -> tuple[Path, Report]:
    job = plan(project)
    wheel = compile_wheel(job)
    return wheel, gate.check(wheel, job.target, job.series, job.options, project.folder)


def with_options(project: Project, options: Options) -> Project:
    """The project with the caller's options, whose paths start at the working folder, on top."""

    def anchored(value: str) -> str:
        return os.path.abspath(value) if os.path.exists(value) else value

    paths: dict[str, Any] = {
        name: tuple(map(anchored, value)) if spec.kind == "list" else anchored(value)
        for name, spec in SPECS.items()
        if spec.is_path and (value := getattr(options, name))
    }
    return replace(project, config=project.config.updated(replace(options, **paths)))


def deliver(file: Path, out: Path) -> Path:
    """Copies `file` into `out`, where it appears whole or not at all."""
    out.mkdir(parents=True, exist_ok=True)
    partial = out / f".{file.name}.{os.getpid()}"
    try:
        shutil.copyfile(file, partial)
        return partial.replace(out / file.name)
    finally:
        partial.unlink(missing_ok=True)
