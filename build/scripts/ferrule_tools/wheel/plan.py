"""Works out a project's job: its Python, its sources, and its static libraries, built or reused."""

import platform
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from packaging.utils import canonicalize_name, parse_wheel_filename

from ferrule_tools import pins
from ferrule_tools.errors import ToolError, UsageError
from ferrule_tools.libraries import source as library_source
from ferrule_tools.libraries.prepare import library_prefixes
from ferrule_tools.options import Settings
from ferrule_tools.pytorch import releases
from ferrule_tools.sources.fetch import BUNDLED, fetch
from ferrule_tools.toolchain.parallel import sharing_slots, within_jobs
from ferrule_tools.toolchain.python import python_series
from ferrule_tools.toolchain.target import OLDEST_GLIBC, Target
from ferrule_tools.wheel import statics
from ferrule_tools.wheel.compile import compile_wheel
from ferrule_tools.wheel.compilers import compiler_of, setup_of, with_compiler
from ferrule_tools.wheel.explain import LIBTORCH
from ferrule_tools.wheel.project import Project, load_project, parse_requirement
from ferrule_tools.wheel.workspace import Job


def plan(
    project: Project,
    target: Target | None = None,
    python: str | None = None,
    settings: Settings | None = None,
) -> Job:
    """The job for `project.config`'s options, which the other arguments outrank.

    Returns:
        The job. Its static libraries have been built or fetched.

    Raises:
        ToolError: An option is wrong, or a source or a library cannot be had.
    """
    config = project.config
    oldest = OLDEST_GLIBC if config.torch is None else releases.GLIBC
    target = target or Target(config.arch or platform.machine(), config.glibc or oldest)
    series = build_series(project, python or config.python)
    if not (config.allow or config.torch is not None) and any(
        canonicalize_name(requirement.name) == "torch" for requirement in project.requires
    ):
        raise ToolError(f"{project.name} needs torch in order to build.", LIBTORCH)
    # Every source is verified before anything is compiled.
    archives = source_archives(project)
    # Nor could a download be stopped, were it left to the thread that builds its library.
    for library in _with_local_statics(project, ())[1:]:
        for pin in library.config.library_source:
            library_source.fetch(pin, library.folder)
    return _job(project, target, series, archives, {**config.config_setting, **(settings or {})})


def build_series(project: Project, python: str | None) -> str:
    """One Python builds every abi3 wheel and static library, so the caller's does not matter.

    The abi3t wheel is built for a Python that is named, or that cannot load the abi3 one.
    """
    config = project.config
    takes_abi3 = config.abi3 and "t" not in sys.abiflags
    own = "" if takes_abi3 else "{}.{}".format(*sys.version_info)
    if builder := config.abi3t_series(python or own):
        return python_series(builder)
    series = python_series(python)
    if python and (builder := config.abi3t_series(series)):  # an interpreter's path
        return python_series(builder)
    if config.sources or (config.abi3 and not series.endswith("t")):
        return str(pins.tools()["default-python"])
    return series


def source_archives(project: Project) -> dict[str, Path]:
    """Of the project and of all its local static libraries."""
    names = [name for each in _with_local_statics(project, ()) for name in each.config.sources]
    return {name: fetch(pins.source(name), project.folder / BUNDLED) for name in names}


def _with_local_statics(project: Project, parents: Sequence[Path]) -> list[Project]:
    if project.folder in parents:
        raise UsageError(
            f"{project.folder} is among its own `static` libraries.", "Remove it there."
        )
    found = [project]
    for entry in project.config.static:
        if (path := _local(project, entry)) and path.suffix != ".whl":
            found += _with_local_statics(load_project(path), [*parents, project.folder])
    return found


def _local(project: Project, entry: str) -> Path | None:
    """None for a requirement."""
    path = project.folder / entry
    if path.is_file() or any((path / name).exists() for name in ("pyproject.toml", "setup.py")):
        return path
    if "://" not in entry and ("/" in entry or entry.startswith(".") or entry.endswith(".whl")):
        raise UsageError(
            f"{entry!r}, in `static`, is not a project or a wheel: looked at {path}.",
            "Give a path from the project's folder, or a requirement.",
        )
    parse_requirement(entry, "`static`")
    return None


def _job(
    project: Project, target: Target, series: str, archives: dict[str, Path], settings: Settings
) -> Job:
    folders = _static_libraries(project, target, archives)
    unpacked = list(zip(project.config.static, folders, strict=True))
    sources = {name: archives[name] for name in project.config.sources}
    setup = setup_of(project.config)
    prefixes = library_prefixes(project.config, project.folder, target, setup)
    setup = replace(setup, prefixes=tuple(prefixes))
    return Job(project, target, series, statics.merge(unpacked), sources, settings, setup)


def _static_libraries(project: Project, target: Target, archives: dict[str, Path]) -> list[Path]:
    """The unpacked wheel of each entry of `static`. They are independent, so are made at once."""

    def build(library: Project) -> Path:
        series, settings = pins.tools()["default-python"], library.config.config_setting
        job = _job(library, target, series, archives, settings)
        return statics.unpack_wheel(compile_wheel(job))

    tasks: list[Callable[[], Path]] = []
    with_rust = False
    for entry in project.config.static:
        if (path := _local(project, entry)) is None:
            tasks.append(partial(statics.download, entry, target))
        elif path.suffix == ".whl":
            _check_tags(path, target)
            tasks.append(partial(statics.unpack_wheel, path))
        else:
            library = with_compiler(load_project(path), compiler_of(project.config))
            with_rust |= any(each.uses_rust for each in _with_local_statics(library, ()))
            tasks.append(partial(build, library))
    # cargo counts its own jobs, and takes no slots: beside another build it would pass the limit.
    if with_rust or len(tasks) < 2:
        return [task() for task in tasks]
    with sharing_slots():
        return within_jobs(tasks)


def _check_tags(wheel: Path, target: Target) -> None:
    try:
        platforms = {tag.platform for tag in parse_wheel_filename(wheel.name)[3]}
    except ValueError as error:
        raise UsageError(f"{error}.", "Keep a wheel's name as it was built.") from None
    if not any(name == "any" or name.endswith(target.arch) for name in platforms):
        raise UsageError(f"{wheel.name} is not for {target.arch}.", "List the one that is.")
