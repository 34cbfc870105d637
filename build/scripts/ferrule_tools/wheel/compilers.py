"""Chooses a build's compiler, and turns to the other where none was named and only that one can."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from ferrule_tools.config import Config
from ferrule_tools.errors import BuildError, ToolError
from ferrule_tools.progress import say
from ferrule_tools.toolchain.setup import Setup
from ferrule_tools.wheel.explain import LIBSTDCXX, missing_from_both_compilers, needs_gcc
from ferrule_tools.wheel.project import Project
from ferrule_tools.wheel.result import Built

# An error in the code itself, or a build that asks for clang by name.
_GCC_OBJECTS = re.compile(r":\d+: error: |(?i:\bclang\b)")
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


def with_either_compiler(project: Project, build: Callable[[Project], Built]) -> Built:
    """Calls `build`, and again with the other compiler if none was named and that may help.

    Raises:
        ToolError: GCC's error, if both fail.
    """
    first = compiler_of(project.config)
    try:
        built = replace(build(project), compiler=first)
    except ToolError as error:
        if project.config.compiler or not _other_may_help(first, error):
            raise
        say(error.detail)
        if first == "clang":
            return _announced(project, "gcc", build(_turn_to("gcc", project)))
        with suppress(ToolError):
            return _announced(project, "clang", build(_turn_to("clang", project)))
        error.message += " Nor can clang: `--compiler clang` shows why."
        raise
    lost = [loss for loss in built.losses if loss.rule == "extension"]
    if (
        first == "gcc"
        and not project.config.compiler
        and any(_clang_may_help(loss.message) for loss in lost)
    ):
        with suppress(ToolError):
            other = build(_turn_to("clang", project))
            if {loss.name for loss in other.losses} < {loss.name for loss in built.losses}:
                return _announced(project, "clang", other)
        say("> clang does no better, so GCC's wheel is kept")
    return built


def _turn_to(compiler: str, project: Project) -> Project:
    say(f"> {compiler_of(project.config)} failed on {project.name}, so {compiler} is tried")
    return with_compiler(project, compiler)


def _announced(project: Project, compiler: str, built: Built) -> Built:
    say(f"> {project.name} was built with {compiler}. `--compiler {compiler}` goes straight to it.")
    return replace(built, compiler=compiler)


def _clang_may_help(output: str, *, compile_failed: bool = True) -> bool:
    if _RUSTC_ERROR.search(output):
        return False
    return bool(_GCC_OBJECTS.search(output)) or (
        compile_failed and not missing_from_both_compilers(output)
    )


def _other_may_help(failed: str, error: ToolError) -> bool:
    if not isinstance(error, BuildError):
        return failed == "clang" and error.fix == LIBSTDCXX
    if failed == "clang":
        return error.fix == LIBSTDCXX or needs_gcc(error.output)
    compile_failed = bool(re.search(r"(?m)^failed: ", error.probes))
    return _clang_may_help(error.output, compile_failed=compile_failed)
