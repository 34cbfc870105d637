"""Pickling of code that the receiver cannot import: from `__main__`, `python -c` or a notebook."""

from __future__ import annotations

import linecache
import marshal
import sys
from functools import cache, lru_cache
from types import CodeType

import cloudpickle

from ferrule.actor._code import COMMAND, PYTHON, fill_class, load_code, nested, note_sent
from ferrule.actor._pickling import reduce_memory

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


@cache
def _command() -> tuple[list[str], set[CodeType]]:
    """The lines of `python -c`, and their code. `exec` gives its own code the same file name."""
    index = len(sys.orig_argv) - len(sys.argv)
    if sys.argv[:1] == ["-c"] and index > 0:
        try:
            source = sys.orig_argv[index]
            whole = compile(source, "<string>", "exec", dont_inherit=True)
            return source.splitlines(keepends=True), set(nested(whole))
        except (SyntaxError, ValueError):
            pass
    return [], set()


@lru_cache(maxsize=1024)
def _with_source(code: CodeType, filename: str) -> tuple[str, bytes, str, int, list[str]]:
    lines, command = _command() if filename == "<string>" else ([], set())
    if code in command:
        filename = COMMAND
    else:
        lines = [] if filename == "<string>" else linecache.getlines(filename)
    numbers = [line for part in nested(code) for _, _, line in part.co_lines() if line]
    first = code.co_firstlineno
    # A statement's closing brackets may follow the last line that has an instruction.
    last = max(numbers, default=first) + 2
    return PYTHON, marshal.dumps(code), filename, first, lines[first - 1 : last]


class FullPickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:
            return load_code, _with_source(value, value.co_filename)
        reduced = reduce_memory(value)
        if reduced is not NotImplemented:
            return reduced
        reduced = super().reducer_override(value)
        if isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) == 6:
            note_sent(value)
            make, args, state, _, _, fill = reduced
            return make, args, (fill, state), None, None, fill_class
        return reduced
