"""Giving a forked proc its own command line and variables, for itself and as `ps` shows them.

The kernel shows the memory in which it first put them. A template has left room there.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

from ferrule._hosts._new_proc import MARK
from ferrule._hosts._preload import LATE_VARIABLES

#: The number, in proc(5), of the first field after the name in /proc/PID/stat, and of `arg_start`.
_FIRST_FIELD, _ARG_START = 3, 48


def _read(name: str) -> bytes:
    with open(f"/proc/self/{name}", "rb") as file:
        return file.read()


def _overwrite(room: range, entries: Sequence[str]) -> None:
    """Some sandboxes do not allow it. The only loss is that `ps` shows what the template had."""
    data = b"".join(os.fsencode(entry) + b"\0" for entry in entries).ljust(len(room), b"\0")
    if len(data) == len(room):
        with suppress(OSError), open("/proc/self/mem", "wb", buffering=0) as memory:
            os.pwrite(memory.fileno(), data, room.start)


class Listing:
    """Made in the template, before its import."""

    def __init__(self) -> None:
        self._variables = {name: os.environ.get(name) for name in (MARK, *LATE_VARIABLES)}
        fields = _read("stat").rpartition(b")")[2].split()[_ARG_START - _FIRST_FIELD :]
        arg_start, arg_end, env_start, env_end = map(int, fields[:4])
        self._arguments = range(arg_start, arg_end)
        _overwrite(self._arguments, [*sys.orig_argv[:-1], sys.orig_argv[-1].rstrip()])
        # The variables to rewrite are the last, unless a wrapper of Python has reordered them.
        before, mark, after = _read("environ").rpartition(f"\0{MARK}=".encode())
        others = {os.fsdecode(entry).partition("=")[0] for entry in after.split(b"\0")[1:-1]}
        is_last = mark and others <= LATE_VARIABLES
        self._last_variables = range(env_start + len(before) + 1 if is_last else env_end, env_end)
        # The C library reads them from that memory until they are set.
        os.environ.update(
            {name: text for name, text in self._variables.items() if text is not None}
        )

    def rewrite(self, argv: list[str], variables: Mapping[str, str]) -> None:
        """In the proc. `variables` has its mark and its late variables."""
        for name, old in self._variables.items():
            if (new := variables.get(name)) is None and old is not None:
                os.environ.pop(name, None)
            elif new is not None and new != old:
                os.environ[name] = new
        sys.orig_argv = argv
        _overwrite(self._arguments, argv)
        _overwrite(self._last_variables, [f"{name}={value}" for name, value in variables.items()])
