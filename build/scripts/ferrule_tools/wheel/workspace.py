"""Where a project's own backend runs: a copy of its files, with the toolchain around it."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

import pyproject_hooks
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ferrule_tools import pins
from ferrule_tools.cache import cache_root, digest, locked, remove_tree
from ferrule_tools.conda import Package
from ferrule_tools.config import Config
from ferrule_tools.errors import ToolError
from ferrule_tools.options import Settings
from ferrule_tools.progress import Command, Step
from ferrule_tools.sources.archive import unpack
from ferrule_tools.toolchain.cross import with_cross_file
from ferrule_tools.toolchain.environment import Toolchain, assemble
from ferrule_tools.toolchain.parallel import slots_folder
from ferrule_tools.toolchain.setup import Setup
from ferrule_tools.toolchain.target import Target
from ferrule_tools.venvs import cached_venv
from ferrule_tools.wheel import variables
from ferrule_tools.wheel.losses import PROBES
from ferrule_tools.wheel.project import Project, parse_requirement

_PLAIN_ENVIRONMENT = partial(cached_venv, "build requirements")


@dataclass(frozen=True)
class Job:
    """Everything that decides a wheel's bytes, but for the toolchain itself."""

    project: Project
    target: Target
    series: str
    static: Path
    sources: Mapping[str, Path]
    settings: Settings
    setup: Setup = field(default_factory=Setup)
    linked: tuple[Package, ...] = ()
    """Packages whose code `setup` links in, and whose licences the wheel therefore gets."""
    environment: Callable[[Path, Sequence[str]], Path] = _PLAIN_ENVIRONMENT
    """Makes the backend's environment from a Python and requirements. It is not in the cache key:
    what it adds must show in `setup`."""

    @property
    def options(self) -> Config:
        """`[tool.ferrule]`, with the command line's options on top."""
        return self.project.config


class Workspace:
    """A fresh copy of a job's tree in `folder`, with its toolchain. `open_workspace` makes one."""

    def __init__(self, job: Job, folder: Path) -> None:
        self.job = job
        self.scratch = folder / "scratch"
        source = folder / "tree" / job.project.snapshot.name
        for other in set(source.parent.glob("*")) - {source}:
            remove_tree(other)
        self.project_folder = source / job.project.folder.relative_to(job.project.snapshot.root)
        job.project.snapshot.copy_to(source)
        remove_tree(self.scratch)
        self.exports = self.scratch / "exports"
        self.exports.mkdir(parents=True)
        (self.exports / "keep").touch()
        self.probes = self.scratch / PROBES
        self.probes.touch()
        self.toolchain: Toolchain = assemble(
            job.target,
            job.series,
            source=source,
            project=self.project_folder,
            static=job.static,
            with_rust=job.project.uses_rust,
            setup=job.setup,
        )
        settings = job.project.preparation.fill_in(job.settings, self.project_folder)
        self.settings = with_cross_file(settings, job.project.backend, self.toolchain.variables)
        self._variables = {
            **self.toolchain.variables,
            "HOME": str(self.scratch),
            "TMPDIR": str(self.scratch),
            "FERRULE_SLOTS": str(slots_folder(self.scratch)),
            "FERRULE_PROBES": str(self.probes),
            # Keeps the log in order, and `-v` live.
            "PYTHONUNBUFFERED": "1",
            # A repository around the cache, such as one in the home folder, is not the project's.
            "GIT_CEILING_DIRECTORIES": str(source.parent),
            "FERRULE_EXPORTS": str(self.exports),
            "CARGO_TARGET_DIR": str(self._cargo_target(folder)),
        }
        for name, archive in job.sources.items():
            unpack(archive, source / ".sources" / name)
            variable = f"FERRULE_SOURCE_{name.upper().replace('-', '_')}"
            self._variables[variable] = str(source / ".sources" / name)
            self._variables[f"{variable}_VERSION"] = pins.source(name).version
        if date := job.project.snapshot.date:
            self._variables["SOURCE_DATE_EPOCH"] = str(date)
        self._users = variables.passed(job.options)

    def _cargo_target(self, folder: Path) -> Path:
        """Kept between builds, for as long as the tools and libraries are the same: cargo does
        not notice by itself when those change."""
        stamp = digest(self.toolchain.variables["PATH"], self.job.static)
        for other in folder.glob("cargo-*"):
            if other.name != f"cargo-{stamp}":
                remove_tree(other)
        return folder / f"cargo-{stamp}"

    def run(self, current: Step, command: Command) -> str:
        """Runs a command in the project's copy, with the build's variables, as `Step.run` does."""
        env = variables.combined(self._variables, self._users)
        return current.run(command, env=env, cwd=self.project_folder)

    def forget_compiled_crates(self) -> None:
        """Makes cargo start from nothing, after a change that it cannot see."""
        remove_tree(Path(self._variables["CARGO_TARGET_DIR"]))

    def hooks(
        self, current: Step, kind: Literal["wheel", "sdist"] = "wheel"
    ) -> pyproject_hooks.BuildBackendHookCaller:
        """The project's backend, with all that it needs for a wheel or an sdist installed."""
        given = variables.combined(self._variables, self._users)
        prepared = self.job.project.preparation.run(
            current, self.project_folder, self.scratch, self.toolchain.python, given
        )
        self._users = prepared | self._users
        requires = list(self.job.project.requires)
        more = getattr(self._hooks(current, requires), f"get_requires_for_build_{kind}")(
            self.settings
        )
        return self._hooks(current, requires + [parse_requirement(r, "the backend") for r in more])

    def _hooks(
        self, current: Step, requires: Sequence[Requirement]
    ) -> pyproject_hooks.BuildBackendHookCaller:
        venv = self.job.environment(self.toolchain.python, _pinned(requires))
        env = {**self._variables, "PATH": f"{self._variables['PATH']}{os.pathsep}{venv / 'bin'}"}
        env = variables.combined(env, self._users)

        def run(
            cmd: Sequence[str],
            cwd: str | None = None,
            extra_environ: Mapping[str, str] | None = None,
        ) -> None:
            current.run(cmd, env={**env, **(extra_environ or {})}, cwd=self.project_folder)

        return pyproject_hooks.BuildBackendHookCaller(
            str(self.project_folder),
            self.job.project.backend,
            self.job.project.backend_path,
            runner=run,
            python_executable=str(venv / "bin/python"),
        )


@contextmanager
def open_workspace(job: Job, purpose: str = "wheel") -> Iterator[Workspace]:
    """Checkouts of one project share a workspace, and so its compiled crates, in turn.

    Raises:
        ToolError: The toolchain cannot be installed, or the backend cannot be imported.
    """
    folder = (
        cache_root() / "work" / purpose / f"{job.project.name}-{job.target.policy}-{job.series}"
    )
    with locked(folder):
        try:
            yield Workspace(job, folder)
        except pyproject_hooks.BackendUnavailable as error:
            raise ToolError(
                f"The build backend {job.project.backend} cannot be imported.",
                "Check `requires` and `build-backend` in the project's pyproject.toml.",
                detail=error.traceback or "",
            ) from None


def _pinned(requires: Sequence[Requirement]) -> list[str]:
    """Adds our version of each tool that the project needs, where the project allows it."""
    versions = {**pins.tools()["pypi"], **pins.tools()["backends"]}
    wanted = {str(requirement) for requirement in requires}
    names = {canonicalize_name(requirement.name): None for requirement in requires}
    for name in names.keys() & versions.keys():
        same = [r for r in requires if canonicalize_name(r.name) == name]
        if all(not r.url and versions[name] in r.specifier for r in same):
            wanted.add(f"{name}=={versions[name]}")
    return sorted(wanted)
