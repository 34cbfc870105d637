"""Runs a project's tests on one installed wheel."""

import json
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.utils import canonicalize_name

from ferrule_tools.audit.policy import dotted, platforms
from ferrule_tools.audit.torch_manifest import MANIFEST
from ferrule_tools.cache import cache_root
from ferrule_tools.config import read_toml, suggest, typed
from ferrule_tools.errors import UsageError
from ferrule_tools.inject.package import Wheel
from ferrule_tools.matrix import cells
from ferrule_tools.matrix.environments import Environment, environment
from ferrule_tools.matrix.layout import Layout, hide_sources
from ferrule_tools.progress import Step, StepError, say, step
from ferrule_tools.release.cibuildwheel import Table
from ferrule_tools.release.emulation import emulate, emulated_glibc
from ferrule_tools.toolchain.python import install_python
from ferrule_tools.toolchain.target import Target
from ferrule_tools.venvs import make_venv, uv
from ferrule_tools.wheel import shell
from ferrule_tools.wheel.project import Project

_USUAL_NAMES = ("tests", "test", "testing")
_SUMMARY = re.compile(r"^=* ?(\d+ (?:passed|skipped).*?) in \d[^\n]*$|^(Ran \d+ tests?) in ", re.M)
_IMPORT = "import importlib, sys; [importlib.import_module(name) for name in sys.argv[1:]]"
_FOUND_FIX = (
    "To choose the tests and what they need, set `test-command` and `test-requires` in "
    "[tool.cibuildwheel]. --no-tests leaves them out."
)


@dataclass(frozen=True)
class Tests:
    """How one cell's wheel is tested. With no `command` and no `folder`, it is only imported."""

    skipped: str = ""  # what turned the tests off
    command: str = ""  # the project's own, for the shell
    folder: str | None = None  # else where pytest is to look; empty for pytest's own `testpaths`
    requires: tuple[str, ...] = ()
    extras: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    before: str = ""
    assignments: str = ""

    def __str__(self) -> str:
        if self.skipped:
            return f"not tested ({self.skipped})"
        if self.command or self.folder is not None:
            return self.command or f"pytest {self.folder}".strip()
        return "import only: no tests were found"


def find_tests(project: Project, table: Table, identifier: str) -> Tests:
    """The tests that cibuildwheel's keys describe, or else the project's pytest suite.

    Args:
        project: The user's own folder, which has tests that an sdist may lack.
        table: Its cibuildwheel configuration.
        identifier: The build, for the table's overrides.

    Raises:
        UsageError: `test-groups` or `test-sources` names something that the project lacks.
    """

    def items(key: str) -> tuple[str, ...]:
        return tuple(table.items(key, identifier))

    tests = Tests(
        command=table.command("test-command", identifier),
        requires=items("test-requires"),
        extras=items("test-extras"),
        groups=items("test-groups"),
        sources=items("test-sources"),
        before=table.command("before-test", identifier),
        assignments="\n".join(items("environment") + items("test-environment")),
    )
    pyproject = project.folder / "pyproject.toml"
    document = read_toml(pyproject) if pyproject.exists() else {}
    groups = typed(document, "dependency-groups", dict, {}, str(pyproject))
    for group in tests.groups:
        if canonicalize_name(group) not in map(canonicalize_name, groups):
            fix = suggest(group, groups, "groups") if groups else "Add it to [dependency-groups]."
            raise UsageError(f"`test-groups` has {group!r}, which {pyproject} lacks.", fix)
    for source in tests.sources:
        if (
            Path(source).is_absolute()
            or ".." in Path(source).parts
            or not (_root(project) / source).exists()
        ):
            raise UsageError(
                f"`test-sources` has {source!r}, which is not in {_root(project)}.",
                "Give a path from the project's folder.",
            )
    if tests.command or (folder := _suite(project.folder, document)) is None:
        return tests
    if not (tests.requires or tests.extras or tests.groups):
        extras = document.get("project", {}).get("optional-dependencies", {})
        usual = tuple(name for name in _USUAL_NAMES if name in groups)[:1]
        extra = tuple(name for name in _USUAL_NAMES if name in extras)[:1]
        tests = replace(tests, groups=usual, extras=() if usual else extra)
    return replace(tests, folder=folder, requires=("pytest", *tests.requires))


def _suite(folder: Path, document: Mapping[str, object]) -> str | None:
    for name in _USUAL_NAMES:
        for pattern in ("test*.py", "*_test.py"):
            if next((folder / name).rglob(pattern), None):
                return name
    tool = document.get("tool")
    return "" if isinstance(tool, dict) and "testpaths" in str(tool.get("pytest")) else None


def _root(project: Project) -> Path:
    """What `{project}` stands for."""
    return project.snapshot.root if project.config.root else project.folder


def run_tests(
    tests: Tests,
    project: Project,
    wheel: Path,
    python: str,
    arch: str,
    *,
    variables: Mapping[str, str],
    timeout: float,
) -> str:
    """Installs a wheel in a new environment, and tests it from a copy of the project.

    A wheel that was built with `--torch` is tested beside each torch that it holds a build for.

    Args:
        tests: What to run.
        project: The user's own folder.
        wheel: The file.
        python: A version such as "3.12".
        arch: The wheel's CPU, which is emulated unless it is this machine's.
        variables: For the tests, on top of this process's.
        timeout: The most seconds for each command.

    Returns:
        A few words on what ran, such as "79 passed, under qemu".

    Raises:
        ToolError: The environment cannot be made, the wheel does not import, or a test failed.
    """
    said = []
    torches: Sequence[str | None] = _torch_releases(wheel)
    for torch in torches or [None]:
        place = f"Python {python}, {arch}" + (f", torch {torch}" if torch else "")
        (parent := cache_root() / "matrix").mkdir(exist_ok=True)  # uv links from its cache
        with tempfile.TemporaryDirectory(dir=parent) as name:
            trial = _Trial(tests, project, Wheel(wheel), Path(name), timeout)
            with trial.installed(python, arch, torch) as env, step(f"test on {place}") as current:
                summary = trial.run(current, env, variables)
        say(f"  {summary}")
        said.append(f"torch {torch}: {summary}" if torch else summary)
    return "; ".join(said) + (", under qemu" if Target(arch).is_cross else "")


def _torch_releases(wheel: Path) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:
        names = [n for n in archive.namelist() if n.endswith(f".dist-info/{MANIFEST}")]
        builds = [build for name in names for build in json.loads(archive.read(name))["builds"]]
    return [build["release"] for build in builds]


class _Trial:
    """One run of the tests, with its own copy of the project in `scratch`."""

    def __init__(
        self, tests: Tests, project: Project, wheel: Wheel, scratch: Path, timeout: float
    ) -> None:
        self._tests, self._wheel, self._scratch, self._timeout = tests, wheel, scratch, timeout
        suite = project.folder / (tests.folder or "")
        self._copy = Layout(_root(project), project.folder, suite).copy_to(scratch / "project")

    def _fill(self, text: str, *, quoted: bool) -> str:
        places = {"project": self._copy.root, "package": self._copy.folder}
        return shell.fill_in(text, {**places, "wheel": self._wheel.path}, quoted=quoted)

    def _requirements(self) -> list[str]:
        tests = self._tests
        extras = f"[{','.join(tests.extras)}]" if tests.extras else ""
        wanted = [f"--directory={self._copy.root}", "--no-config", "--no-sources"]
        wanted += [
            f"--group={self._copy.folder / 'pyproject.toml'}:{name}" for name in tests.groups
        ]
        wanted += [self._fill(word, quoted=False) for word in tests.requires]
        wanted += ["pip"] if tests.before or tests.command else []
        return [*wanted, f"{self._wheel.name}{extras} @ {self._wheel.path.as_uri()}"]

    @contextmanager
    def installed(self, python: str, arch: str, torch: str | None) -> Iterator[Environment]:
        wanted, cross = self._requirements(), Target(arch).is_cross
        if torch and not cross and (cell := cells.on_python(cells.select(torch)[0], python)):
            with environment(cell, wanted) as env:
                yield env
            return
        venv, base = self._scratch / "venv", install_python(python) / "bin/python"
        floors = [each.version for each in platforms(self._wheel.tags) if each.version]
        glibc = emulated_glibc(dotted(max(floors, default=(2, 17))))
        wanted += [f"torch=={torch}.*", "numpy"] if torch else []
        if cross:
            wanted.append("--compile-bytecode")  # much quicker here than under qemu
            wanted.append(f"--python-platform={arch}-manylinux_{glibc.replace('.', '_')}")
        with step(f"install the wheel for Python {python}, {arch}") as install:
            interpreter = make_venv(install, venv, base)
            try:
                uv(install, ["pip", "install", f"--python={interpreter}", *wanted])
            except StepError as error:
                if "No solution found" in error.output or "Failed to build" in error.output:
                    error.fix = (
                        "What the wheel or its tests need cannot be installed for this Python and "
                        "CPU. `test-skip` in [tool.cibuildwheel] leaves its tests out."
                    )
                raise
        if cross:
            emulate(venv, python, arch, glibc)
        yield Environment(interpreter, torch, python)

    def run(self, current: Step, env: Environment, given: Mapping[str, str]) -> str:
        tests, empty = self._tests, self._scratch / "empty"
        empty.mkdir()
        own = {**env.variables(), "VIRTUAL_ENV": str(env.executable.parents[1])}
        variables = shell.assigned(current, tests.assignments, {**own, **given}, self._copy.root)
        variables |= given
        variables["PATH"] = shell.searched_first(env.executable.parent, variables["PATH"])
        if tests.before:
            before = self._fill(tests.before, quoted=True)
            shell.run_hook(
                current, "before-test", before, variables, self._copy.root, self._scratch
            )

        def run(command: Sequence[str | Path], folder: Path, fix: str) -> str:
            return current.run(command, env=variables, cwd=folder, fix=fix, timeout=self._timeout)

        modules = self._wheel.modules
        # pytest's `pythonpath`, or a conftest.py, may put a folder such as src/ first.
        for folder in self._copy.folder.iterdir():
            plain = not folder.is_symlink() and not (folder / "__init__.py").exists()
            if folder.is_dir() and plain and folder.name not in _USUAL_NAMES:
                hide_sources(folder, self._wheel)
        if tests.command:
            for source in tests.sources:
                (empty / source).parent.mkdir(parents=True, exist_ok=True)
                original = self._copy.root / source
                (shutil.copytree if original.is_dir() else shutil.copy2)(original, empty / source)
            hide_sources(self._copy.folder, self._wheel)
            variables = shell.without_system_tools(variables, self._scratch)
            command = self._fill(tests.command, quoted=True)
            output = run(["/bin/sh", "-c", command], empty, "Mend the tests, or `test-command`.")
        elif tests.folder is not None:
            where = self._copy.prepare_for(self._wheel)[: None if tests.folder else 0]
            pytest = ["-m", "pytest", "-q", "-rfE", "-p", "no:cacheprovider"]
            output = run([env.executable, *pytest, *where], self._copy.folder, _FOUND_FIX)
        else:
            run([env.executable, "-c", _IMPORT, *modules], empty, "The wheel does not import.")
            return f"no tests found; imported {', '.join(modules) or 'nothing'}"
        summaries = _SUMMARY.findall(output)
        return "".join(summaries[-1]) if summaries else "passed"
