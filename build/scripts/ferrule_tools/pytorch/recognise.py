"""Tells from a project's files that it extends torch, and suggests the command that builds it."""

import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ferrule_tools.errors import BuildError, ToolError
from ferrule_tools.wheel.explain import LIBTORCH
from ferrule_tools.wheel.project import Project

# The first release whose stable ABI has enough for most operators.
_FIRST_STABLE = "2.10"
_BUILD_FILES = re.compile(r"setup\.py|CMakeLists\.txt|meson\.build|.*\.cmake")
_SOURCES = re.compile(r".*\.(c|cc|cpp|cxx|cu|cuh|h|hh|hpp)")
_BUILDS_ON_TORCH = re.compile(
    rb"torch\.utils(\.| import )cpp_extension|find_package\s*\(\s*Torch\b"
)
_STABLE_HEADERS = re.compile(rb"torch/csrc/stable/|aoti_torch/c/shim")


def _mentions(project: Project, names: re.Pattern[str], text: re.Pattern[bytes]) -> bool:
    paths = (project.snapshot.root / name for name in project.snapshot.files)
    files = (path for path in paths if names.fullmatch(path.name) and path.is_file())
    return any(text.search(path.read_bytes()) for path in files)


def _builds_on_torch(project: Project) -> bool:
    return _mentions(project, _BUILD_FILES, _BUILDS_ON_TORCH)


def may_be_stable(project: Project) -> bool:
    """Whether any source includes the stable ABI's headers. Only its build can tell for sure."""
    return _mentions(project, _SOURCES, _STABLE_HEADERS)


@contextmanager
def recognising(project: Project, path: Path) -> Iterator[None]:
    """Gives the error of a torch project that lacks `--torch` the command that builds it."""
    try:
        yield
    except ToolError as error:
        failed_to_build = isinstance(error, BuildError) and not error.fix
        if project.config.torch is None and (
            error.fix.startswith(LIBTORCH) or (failed_to_build and _builds_on_torch(project))
        ):
            error.fix = _how_to_build(project, path)
        raise


def _how_to_build(project: Project, path: Path) -> str:
    stable = may_be_stable(project)
    # A caller that is not the command, such as pip, has no command line to add to.
    typed = sys.argv[1:] if sys.argv[1:2] in (["wheel"], ["release"]) else ["wheel", str(path)]
    words = ["ferrule-tools", *typed, "--torch", _FIRST_STABLE]
    has_kernels = any(str(name).endswith(".cu") for name in project.snapshot.files)
    cuda = " Add `--cuda auto` for its kernels." * (has_kernels and project.config.cuda is None)
    releases = (
        "On the stable ABI, that one build also serves every later release."
        if stable
        else "Name each release that the wheel is for, as in 2.9,2.10 or 2.7-2.16."
    )
    return f"The project links libtorch. Build it with:\n  {shlex.join(words)}\n{releases}{cuda}"
