"""Finds the project that a suite belongs to, and copies it so that the tests may write there."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from ferrule_tools.cache import cache_root
from ferrule_tools.errors import UsageError
from ferrule_tools.inject.package import Wheel

_BUILD_FILES = ("pyproject.toml", "setup.py")
_PYTEST_FILES = (*_BUILD_FILES, "setup.cfg", "tox.ini", "pytest.ini", "pytest.toml")
_NEVER_COPIED = {".git", ".hg", ".nox", ".tox", "__pycache__", "node_modules"}
# A folder that holds one of these is an environment, or a build tool's cache.
_GENERATED_MARKS = ("CACHEDIR.TAG", "pyvenv.cfg", "conda-meta")


@dataclass(frozen=True)
class Layout:
    """Where a suite is. All three paths are absolute."""

    root: Path  # what is copied
    folder: Path  # where pytest starts: in `root`, or just above it for tests with no project
    tests: Path

    def copy_to(self, destination: Path) -> "Layout":
        """Copies the project into the new folder `destination`, and returns the copy's layout."""
        copy_project(self.root, destination / self.root.name)
        paths = (self.root, self.folder, self.tests)
        return Layout(*(destination / path.relative_to(self.root.parent) for path in paths))

    def prepare_for(self, wheel: Wheel) -> list[str | Path]:
        """Makes this copy's tests import the wheel, and returns how pytest is to find them."""
        parts = self.tests.relative_to(self.folder).parts
        for start in range(len(parts)):
            inside = "/".join(parts[start:])
            shipped = any(f"{name}/".startswith(f"{inside}/") for name in wheel.record)
            if shipped and parts[start] in top_level(wheel):
                hide_sources(self.folder, wheel)
                return ["--pyargs", inside.removesuffix(".py").replace("/", ".")]
        if top_level(wheel).isdisjoint(parts[:1]):
            hide_sources(self.folder, wheel)
        return [self.tests]


def find_layout(tests: Path, project: Path | None = None) -> Layout:
    """Finds the folder that a project's developers run pytest in.

    Args:
        tests: A folder or file of tests.
        project: That folder, if the user named it.

    Returns:
        The layout. Tests that belong to no project are copied by themselves.

    Raises:
        UsageError: There are no such tests, or they are outside `project`.
    """
    if not tests.exists():
        raise UsageError(f"There are no tests at {tests}.", "Check --tests.")
    tests = Path(os.path.abspath(tests))
    if project:
        folder = Path(os.path.abspath(project))
        if not (folder.is_dir() and tests.is_relative_to(folder)):
            raise UsageError(f"{tests} is not inside the folder {folder}.", "Check --project.")
        return Layout(folder, folder, tests)
    own = tests if tests.is_dir() else tests.parent
    above = [own, *(path for path in own.parents if not Path.home().is_relative_to(path))]

    def nearest(names: tuple[str, ...]) -> Path | None:
        return next((path for path in above if any((path / n).is_file() for n in names)), None)

    if nearest_folder := nearest(_PYTEST_FILES):
        root = nearest(_BUILD_FILES) or nearest_folder
        # A pytest.ini among the tests does not make their folder the project's.
        return Layout(root, root if nearest_folder == own else nearest_folder, tests)
    return Layout(own, own.parent, tests)


def copy_project(root: Path, destination: Path) -> None:
    """Copies a folder for tests to run in.

    Files that git ignores come too, since test data often is. Repositories, environments and
    build caches do not. A link that leaves the folder keeps its target.

    Args:
        root: The folder.
        destination: Where the copy goes. It must not exist.
    """
    root = root.resolve()
    apart = (cache_root(), destination.resolve())

    def copy(folder: Path, into: Path) -> None:
        into.mkdir(parents=True)
        for path in folder.iterdir():
            if path.name in _NEVER_COPIED or path in apart:
                continue
            if path.is_symlink():
                target = Path(os.path.realpath(path))
                inner = target.is_relative_to(root)
                (into / path.name).symlink_to(os.path.relpath(target, folder) if inner else target)
            elif path.is_file():
                shutil.copy2(path, into)
            elif path.is_dir() and not any((path / mark).exists() for mark in _GENERATED_MARKS):
                copy(path, into / path.name)

    copy(root, destination)


def top_level(wheel: Wheel) -> set[str]:
    """The names under which the wheel is imported."""
    return {module.partition(".")[0] for module in wheel.modules}


def hide_sources(folder: Path, wheel: Wheel) -> None:
    """Keeps a Python that starts in `folder`, a copy, from importing the wheel's sources there.

    A package only loses its `__init__.py`: an installed package wins over a bare folder, and the
    tests can still read the other files.
    """
    for module in wheel.modules:
        path = folder.joinpath(*module.split("."))
        for source in (path / "__init__.py", path.with_suffix(".py")):
            # Through a link, the file would be the user's own.
            if source.parent.resolve().is_relative_to(folder.resolve()) and source.is_file():
                source.unlink()
