"""Chooses a release's cells, and says how each is built and tested."""

import itertools
import os
import platform
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from ferrule_tools import pins
from ferrule_tools.audit.headers import read_headers
from ferrule_tools.config import read_toml, typed
from ferrule_tools.errors import UsageError
from ferrule_tools.options import Options
from ferrule_tools.pytorch.releases import find_releases, parse_releases
from ferrule_tools.release.cibuildwheel import Table, matches, read_table
from ferrule_tools.release.testing import Tests, find_tests
from ferrule_tools.release.unsupported import NATIVE, Note, glibc_of_image, unsupported
from ferrule_tools.toolchain.python import python_series
from ferrule_tools.toolchain.target import ARCHES, OLDEST_GLIBC, Target
from ferrule_tools.wheel.pipeline import with_options
from ferrule_tools.wheel.preparation import Preparation
from ferrule_tools.wheel.project import Project, load_project
from ferrule_tools.wheel.snapshot import Snapshot, take_snapshot

# What cibuildwheel builds, and conda-forge has no Python for.
_UNAVAILABLE = {("3.15", "aarch64"), *(("3.15t", arch) for arch in ARCHES)}
_ON_REQUEST = "3.13t"  # free threading was experimental there


@dataclass(frozen=True)
class Request:
    """What the user asks of a release.

    Attributes:
        project: The project's folder, or its sdist.
        pythons: Versions such as "3.12" or "3.14t". By default, all that the project supports.
        arches: CPUs. By default, both.
        options: For every build. They outrank the project's configuration.
        test: Whether to test the wheels.
        timeout: The most seconds for one cell's tests.
    """

    project: Path
    pythons: Sequence[str] = ()
    arches: Sequence[str] = ()
    options: Options = field(default_factory=Options)
    test: bool = True
    timeout: float = 1800


@dataclass(frozen=True)
class Cell:
    """One Python on one CPU. `str(cell)` is cibuildwheel's identifier for it."""

    python: str
    arch: str
    options: Options
    preparation: Preparation
    tests: Tests

    def __str__(self) -> str:
        return _identifier(self.python, self.arch)


@dataclass(frozen=True)
class Plan:
    """A release's cells, oldest Python first for each CPU, and what it leaves out."""

    project: Project
    cells: list[Cell]
    notes: list[Note]


def plan_release(request: Request, requires_python: str | None = None) -> Plan:
    """Reads the project's configuration. Nothing is built.

    Args:
        request: The project and the user's choices.
        requires_python: From the built sdist. By default, what the project's files state.

    Returns:
        The plan, with at least one cell.

    Raises:
        UsageError: The project or its configuration cannot be read, a Python or CPU cannot be
            built for, or nothing is selected.
    """
    project = with_options(load_project(request.project), request.options)
    table = read_table(project.folder / "pyproject.toml", os.environ)
    stated = _requires_python(project.folder) if requires_python is None else requires_python
    try:
        supported = SpecifierSet(stated)
    except InvalidSpecifier:
        raise UsageError(
            f"`requires-python` is {stated!r}, which is not a range.", 'Write it as ">=3.10".'
        ) from None
    config = project.config
    pythons = [python_series(each) for each in request.pythons or filter(None, [config.python])]
    arches = [Target(each).arch for each in request.arches or filter(None, [config.arch])]
    for python in pythons:
        if not _supports(supported, python):
            raise UsageError(
                f"{project.name} requires Python {supported}, which excludes {python}.",
                "Take it out of --python.",
            )
    pairs: list[tuple[str, str]] = []
    lacking: dict[Note, list[str]] = {}
    for pair in _select(table, supported, pythons, arches):
        if obstacle := _obstacle(config.torch, config.cuda, *pair):
            lacking.setdefault(obstacle, []).append(_identifier(*pair))
        else:
            pairs.append(pair)
    notes = unsupported(table, [_identifier(*pair) for pair in pairs])
    notes += [replace(note, key=", ".join(names)) for note, names in lacking.items()]
    unmet = [named for named in (*pythons, *arches) if not any(named in pair for pair in pairs)]
    if unmet or not pairs:
        raise UsageError(
            f"No wheel of {project.name}{f' for {unmet[0]}' if unmet else ''} can be built.",
            "Check `build`, `skip` and `archs` in [tool.cibuildwheel], and --python and --arch.",
            detail="\n".join(f"  {note}" for note in notes),
        )
    checkout = cache(lambda: take_snapshot(project.folder))
    return Plan(project, [_cell(request, project, table, checkout, *pair) for pair in pairs], notes)


def read_requires_python(metadata: Path) -> str:
    """The `Requires-Python` of a PKG-INFO file, or an empty string."""
    with metadata.open(encoding="utf-8", errors="replace") as stream:
        return ",".join(read_headers(stream)["requires-python"])


@cache
def _obstacle(torch: str | None, cuda: str | None, python: str, arch: str) -> Note | None:
    """Why no wheel can be built for this Python and CPU. The caller fills in the note's key."""
    if (python, arch) in _UNAVAILABLE:
        why = "not built: conda-forge has no such Python."
        return Note("", why, "An abi3 wheel serves a Python that has a GIL.")
    if cuda is not None and Target(arch).is_cross:
        return Note("", "not built: CUDA is not cross-compiled.", f"Release on {arch} too.")
    if torch is not None:
        parse_releases(torch)  # A malformed list is the user's mistake, and no cell's.
        try:
            find_releases(torch, arch, python)
        except UsageError as error:
            return Note("", f"not built: {error.message}", error.fix)
    return None


def _requires_python(folder: Path) -> str:
    if (folder / "PKG-INFO").is_file():
        return read_requires_python(folder / "PKG-INFO")
    pyproject = folder / "pyproject.toml"
    table = typed(
        read_toml(pyproject) if pyproject.exists() else {}, "project", dict, {}, str(pyproject)
    )
    return str(typed(table, "requires-python", str, "", f"[project] in {pyproject}"))


def _supports(supported: SpecifierSet, python: str) -> bool:
    return any(supported.contains(f"{python.removesuffix('t')}.{patch}") for patch in (0, 99))


def _identifier(python: str, arch: str) -> str:
    return f"cp{python.replace('.', '')}-manylinux_{arch}"


def _select(
    table: Table, supported: SpecifierSet, pythons: Sequence[str], arches: Sequence[str]
) -> list[tuple[str, str]]:
    """The flags narrow the table's selection, and outrank it where it lacks what they name."""
    known = sorted(
        {*pins.tools()["python"], *(python for python, _ in _UNAVAILABLE)},
        key=lambda python: (int(python[2:].removesuffix("t")), python),
    )
    enabled = {"all", "cpython-freethreading"} & set(table.items("enable"))
    if not (enabled or _ON_REQUEST in pythons or "cp313t" in " ".join(table.items("build"))):
        known.remove(_ON_REQUEST)
    known = [python for python in known if _supports(supported, python)]
    cpus = [platform.machine() if arch in NATIVE else arch for arch in table.items("archs")]
    cpus = [arch for arch in ARCHES if arch in cpus or not cpus or "all" in cpus or arch in arches]
    chosen = {pair for pair in itertools.product(known, cpus) if table.selects(_identifier(*pair))}
    its_pythons, its_cpus = {python for python, _ in chosen}, {arch for _, arch in chosen}

    def wanted() -> Iterator[tuple[str, str]]:
        # This machine's CPU goes first: it fails soonest.
        for arch in sorted(set(arches) or its_cpus or cpus, key=lambda a: a != platform.machine()):
            for python in (each for each in known if each in (pythons or its_pythons)):
                if (python, arch) in chosen or python not in its_pythons or arch not in its_cpus:
                    yield python, arch

    return list(wanted())


def _cell(
    request: Request,
    project: Project,
    table: Table,
    checkout: Callable[[], Snapshot],
    python: str,
    arch: str,
) -> Cell:
    name, config = _identifier(python, arch), project.config
    glibc = glibc_of_image(table.last(f"manylinux-{arch}-image", name))
    # Projects make an optional extension mandatory when CIBUILDWHEEL is set.
    variables = {"CIBUILDWHEEL": "1", "CIBUILDWHEEL_BUILD_IDENTIFIER": name}
    variables |= {
        k: os.environ[k] for k in table.items("environment-pass", name) if k in os.environ
    }
    from_table = Options(
        glibc=None if config.glibc or glibc == OLDEST_GLIBC else glibc,
        env={key: value for key, value in variables.items() if key not in config.env},
        config_setting={
            key: value
            for key, value in table.settings(name).items()
            if key not in config.config_setting
        },
    )
    commands = {key: table.command(key, name) for key in ("before-all", "before-build")}
    commands = {key: command for key, command in commands.items() if command}
    assignments = "\n".join(table.items("environment", name))
    preparation = Preparation(
        assignments, commands, checkout() if commands else None, project.folder
    )
    if not request.test:
        tests = Tests(skipped="--no-tests")
    elif matches(table.items("test-skip"), name):
        tests = Tests(skipped="test-skip")
    else:
        tests = find_tests(project, table, name)
    # --root shapes the sdist, which then stands alone.
    options = replace(from_table.updated(request.options), python=python, arch=arch, root=None)
    return Cell(python, arch, options, preparation, tests)
