"""Bytecode that travels by value, with its source lines for tracebacks."""

from __future__ import annotations

import linecache
import marshal
import os
import sys
from collections.abc import Iterator
from functools import cache, lru_cache
from types import CodeType
from typing import Any

from ferrule._errors import SerializationError

#: Bytecode is only good within one minor version.
_PYTHON = f"{sys.version_info[0]}.{sys.version_info[1]}"
#: The file name given to code from `python -c`.
_COMMAND = "<python -c>"


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, type(code)):
            yield from _nested(constant)


@cache
def _command() -> tuple[list[str], set[CodeType]]:
    """The lines of `python -c`, and their code. `exec` gives its own code the same file name."""
    index = len(sys.orig_argv) - len(sys.argv)
    if sys.argv[:1] == ["-c"] and index > 0:
        try:
            source = sys.orig_argv[index]
            whole = compile(source, "<string>", "exec", dont_inherit=True)
            return source.splitlines(keepends=True), set(_nested(whole))
        except (SyntaxError, ValueError):
            pass
    return [], set()


@lru_cache(maxsize=1024)
def _with_source(code: CodeType, filename: str) -> tuple[str, bytes, str, int, list[str]]:
    lines, command = _command() if filename == "<string>" else ([], set())
    if code in command:
        filename = _COMMAND
    else:
        lines = [] if filename == "<string>" else linecache.getlines(filename)
    numbers = [line for part in _nested(code) for _, _, line in part.co_lines() if line]
    first = code.co_firstlineno
    # A statement's closing brackets may follow the last line that has an instruction.
    last = max(numbers, default=first) + 2
    return _PYTHON, marshal.dumps(code), filename, first, lines[first - 1 : last]


def reduce_code(code: CodeType) -> tuple[Any, ...]:
    return _load_code, _with_source(code, code.co_filename)


def _renamed(code: CodeType, filename: str) -> CodeType:
    constants = (_renamed(c, filename) if isinstance(c, type(code)) else c for c in code.co_consts)
    return code.replace(co_filename=filename, co_consts=tuple(constants))


def _remember_source(filename: str, first: int, lines: list[str]) -> None:
    # With no modification time, linecache never drops the entry for lack of a file.
    entry = linecache.cache.get(filename, ())
    if len(entry) != 4:
        entry = linecache.cache[filename] = (0, None, [], filename)
    known = entry[2]
    known += ["\n"] * (first - 1 + len(lines) - len(known))
    known[first - 1 : first - 1 + len(lines)] = lines


def _load_code(
    python: str, marshalled: bytes, filename: str, first: int, lines: list[str]
) -> object:
    if python != _PYTHON:
        raise SerializationError(
            f"Python {python} sent code from {filename}, which Python {_PYTHON} "
            f"({sys.executable}) cannot run: pickled code is bytecode. Move it into a module that "
            "both can import (on other hosts, send that with workspace=), or use one version."
        )
    code = marshal.loads(marshalled)
    if lines and not os.path.isfile(filename):
        _remember_source(filename, first, lines)
    return code if code.co_filename == filename else _renamed(code, filename)
