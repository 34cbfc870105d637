"""The receiving end of code that travels by value."""

from __future__ import annotations

import marshal
import os
import sys
from weakref import WeakSet

from ferrule.actor._errors import SerializationError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import CodeType
    from typing import Any

#: Bytecode is only good within one minor version.
PYTHON = f"{sys.version_info[0]}.{sys.version_info[1]}"
#: The file name given to code from `python -c`.
COMMAND = "<python -c>"

_defined_here: WeakSet[type] = WeakSet()
_received: WeakSet[type] = WeakSet()


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, type(code)):
            yield from nested(constant)


def _renamed(code: CodeType, filename: str) -> CodeType:
    constants = (_renamed(c, filename) if isinstance(c, type(code)) else c for c in code.co_consts)
    return code.replace(co_filename=filename, co_consts=tuple(constants))


def _remember_source(filename: str, first: int, lines: list[str]) -> None:
    import linecache

    # With no modification time, linecache never drops the entry for lack of a file.
    entry = linecache.cache.get(filename, ())
    if len(entry) != 4:
        entry = linecache.cache[filename] = (0, None, [], filename)
    known = entry[2]
    known += ["\n"] * (first - 1 + len(lines) - len(known))
    known[first - 1 : first - 1 + len(lines)] = lines


def load_code(
    python: str, marshalled: bytes, filename: str, first: int, lines: list[str]
) -> object:
    if python != PYTHON:
        raise SerializationError(
            f"Python {python} sent code from {filename}, which Python {PYTHON} "
            f"({sys.executable}) cannot run: pickled code is bytecode. Move it into a module that "
            "both can import (on other hosts, send that with workspace=), or use one version."
        )
    code = marshal.loads(marshalled)
    if lines and not os.path.isfile(filename):
        _remember_source(filename, first, lines)
    return code if code.co_filename == filename else _renamed(code, filename)


def note_sent(cls: type) -> None:
    if cls not in _received:
        _defined_here.add(cls)


def fill_class(cls: type, parts: tuple[Any, Any]) -> None:
    """cloudpickle knows a class that comes home, but would give it the copy's methods, which see
    the globals as they were when it left."""
    if cls not in _defined_here:
        _received.add(cls)
        fill, state = parts
        fill(cls, state)
