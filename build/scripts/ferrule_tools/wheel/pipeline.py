"""The one path to a wheel, for the command, nox and the PEP 517 backend alike."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ferrule_tools.audit import Report
from ferrule_tools.audit.engine import check_allowances
from ferrule_tools.errors import ToolError, UsageError
from ferrule_tools.options import SPECS, Options, Settings, Spec
from ferrule_tools.progress import say, showing_output
from ferrule_tools.pytorch.recognise import recognising
from ferrule_tools.toolchain.target import Target
from ferrule_tools.wheel import debug_files, variables
from ferrule_tools.wheel.compilers import with_either_compiler
from ferrule_tools.wheel.losses import LOG
from ferrule_tools.wheel.plan import plan
from ferrule_tools.wheel.preparation import Preparation
from ferrule_tools.wheel.project import Project, load_project
from ferrule_tools.wheel.result import Built, check_whole, explaining, withheld
from ferrule_tools.wheel.tree import delivered_to
from ferrule_tools.wheel.variants import compile_job


def build(
    path: Path, out: Path, options: Options | None = None, preparation: Preparation | None = None
) -> Built:
    """Builds a project, passes the wheel through the gate, and delivers it.

    Args:
        path: The project's folder, or its sdist.
        out: The folder for the wheel.
        options: They outrank the project's `[tool.ferrule]`, and add to its lists.
        preparation: Variables and commands for the shell, before the backend runs.

    Returns:
        The wheel in `out`, its audit, its log, and all that it lacks.

    Raises:
        UsageError: An option is wrong, or the project cannot be read.
        ToolError: The build or the gate failed. Nothing was written to `out`.

    Example:
        built = build(Path("."), Path("dist"), Options(env={"WITH_ZSTD": "1"}))
        print(built.wheel, [loss.name for loss in built.losses])
    """
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is not a folder.", "Give -o the folder for the wheel.")
    project = with_options(load_project(path), options or Options())
    project = replace(project, preparation=preparation or project.preparation)
    project = with_options(project, Options(exclude=delivered_to(out, project.folder)))
    check_allowances(project.config.allow)
    variables.passed(project.config)
    with showing_output(project.config.verbose), explaining(project), recognising(project, path):
        built = with_either_compiler(project, _checked_wheel)
    delivered = deliver(built.wheel, out)
    debug_files.deliver(built.wheel, delivered)
    say(built.summary())
    return replace(built, wheel=delivered)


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
    """As `build`, with a shorter result. What the wheel lacks is only printed.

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
    keywords = Options(python=python, static=tuple(static), config_setting=settings or {})
    if target:
        keywords = replace(keywords, arch=target.arch, glibc=target.glibc)
    built = build(path, out, (options or Options()).updated(keywords))
    return built.wheel, built.report


def _checked_wheel(project: Project) -> Built:
    job = plan(project)
    compiled = compile_job(job)
    wheel, log = compiled.wheel, compiled.builds[-1].with_name(LOG)
    try:
        each = (loss for build in compiled.builds for loss in check_whole(build, project))
        losses = tuple(dict.fromkeys(each))
        report = compiled.check()
    except ToolError as error:
        error.detail = f"{error.detail}\nThe build's log is {log}".lstrip("\n")
        raise
    return Built(wheel, report, losses, withheld(project, native=report.binaries > 0), log)


def with_options(project: Project, options: Options) -> Project:
    """The project with the caller's options, whose paths start at the working folder, on top."""

    def anchored(value: str, spec: Spec) -> str:
        is_package = spec.or_package and "/" not in value and not os.path.isfile(value)
        # A path that exists nowhere is reported as the caller meant it.
        mistyped = value.startswith(("./", "../")) and not (project.folder / value).exists()
        here = os.path.exists(value) or mistyped
        return os.path.abspath(value) if here and not is_package else value

    paths: dict[str, Any] = {
        name: tuple(anchored(each, spec) for each in value)
        if spec.kind == "list"
        else anchored(value, spec)
        for name, spec in SPECS.items()
        if spec.is_path and (value := getattr(options, name))
    }
    config = project.config.updated(replace(options, **paths))
    if not config.compiler and (config.torch is not None or config.cuda is not None):
        config = replace(config, compiler="gcc")
    return replace(project, config=config)


def deliver(file: Path, out: Path) -> Path:
    """Copies `file` into `out`, where it appears whole or not at all."""
    out.mkdir(parents=True, exist_ok=True)
    partial = out / f".{file.name}.{os.getpid()}"
    try:
        shutil.copyfile(file, partial)
        return partial.replace(out / file.name)
    finally:
        partial.unlink(missing_ok=True)
