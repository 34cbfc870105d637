"""Chooses a build's compiler, and turns to the other where none was named and only that one can."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from ferrule_tools.config import Config
from ferrule_tools.errors import BuildError, ToolError
from ferrule_tools.progress import say
from ferrule_tools.toolchain.setup import Setup
from ferrule_tools.wheel.explain import LIBSTDCXX, missing_from_both_compilers, needs_gcc
from ferrule_tools.wheel.project import Project

_Result = TypeVar("_Result")
_RUSTC_ERROR = re.compile(r"(?m)^\s*error\[E\d+\]|requires rustc \d")


def compiler_of(config: Config) -> str:
    """GCC, but clang for static libraries and strict wheels, which are built on its libc++."""
    return config.compiler or (
        "clang" if config.static or config.strict or config.sources else "gcc"
    )


def setup_of(config: Config) -> Setup:
    return Setup(compiler_of(config), debug=config.keep_debug)


def with_compiler(project: Project, compiler: str) -> Project:
    return replace(project, config=replace(project.config, compiler=compiler))


def with_either_compiler(project: Project, build: Callable[[Project], _Result]) -> _Result:
    """Calls `build`, and again with the other compiler if none was named and that may help.

    Raises:
        ToolError: GCC's error, if both fail.
    """
    first = compiler_of(project.config)
    other = "clang" if first == "gcc" else "gcc"
    try:
        return build(project)
    except ToolError as error:
        if project.config.compiler or not _other_may_help(first, error):
            raise
        problem = error
    say(f"> {first} cannot build {project.name}, so {other} is tried")
    say(problem.detail)
    try:
        result = build(with_compiler(project, other))
    except ToolError:
        if other == "gcc":
            raise
        problem.message += " Nor can clang: `--compiler clang` shows why."
        raise problem from None
    say(f"> {project.name} was built with {other}. `--compiler {other}` goes straight to it.")
    return result


def _other_may_help(failed: str, error: ToolError) -> bool:
    output = error.output if isinstance(error, BuildError) else ""
    if failed == "clang":
        return error.fix == LIBSTDCXX or needs_gcc(output)
    return bool(output) and not (missing_from_both_compilers(output) or _RUSTC_ERROR.search(output))
