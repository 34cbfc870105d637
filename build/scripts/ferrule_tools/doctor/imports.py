"""Tells a module that its package cannot do without from one that it only tries, or loads later."""

import ast
import warnings
from collections.abc import Iterator

from ferrule_tools.doctor.packages import File, Package


def imported_at_once(package: Package, native: File) -> bool:
    """Whether importing the package reaches the file through unconditional imports alone."""
    sources = {_module(file): file for file in package.files if file.name.endswith(".py")}
    wanted = _module(native)
    start = next((name for name in _with_parents(wanted) if name in sources), wanted)
    reached = [start]
    for module in reached:
        if file := sources.get(module):
            names = (p for n in _imports(package, file) for p in _with_parents(n))
            reached += [name for name in dict.fromkeys(names) if name not in reached]
    return wanted in reached


def _module(file: File) -> str:
    *folders, last = file.name.split("/")
    return ".".join([*folders, last.partition(".")[0]]).removesuffix(".__init__")


def _with_parents(module: str) -> list[str]:
    parts = module.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def _imports(package: Package, file: File) -> Iterator[str]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about its escape sequences
            statements = ast.parse(package.text_of(file)).body
    except (SyntaxError, ValueError, RecursionError):  # written for a later Python than ours
        return
    folders = file.name.split("/")[:-1]
    for statement in _unconditional(statements):
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            base = folders[: len(folders) + 1 - statement.level] if statement.level else []
            origin = [*base, *filter(None, [statement.module])]
            yield from (".".join([*origin, alias.name]) for alias in statement.names)


def _unconditional(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Also those of a `try` that only rewords the error, as numpy's does."""
    for statement in statements:
        if not isinstance(statement, ast.Try):
            yield statement
        elif all(isinstance(handler.body[-1], ast.Raise) for handler in statement.handlers):
            yield from _unconditional(statement.body)
