"""Finding the interpreter for procs.

Inside gdb, uwsgi or a frozen app, `sys.executable` is the host program or does not exist, and
must not be started.
"""

from __future__ import annotations

import os
import sys

from ferrule._errors import AllocationError
from ferrule._hosts._settings import PYTHON


def _is_program(path: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)


def _is_named_python(path: str) -> bool:
    return _is_program(path) and os.path.basename(os.path.realpath(path)).startswith("python")


def _is_running(path: str) -> bool:
    try:
        return os.path.samefile(path, "/proc/self/exe")
    except OSError:
        return False


def _named(python: str) -> str:
    folders = [""] if os.sep in python else os.get_exec_path()
    for folder in folders:
        if _is_program(path := os.path.join(folder, python)):
            return os.path.abspath(path)
    raise AllocationError(f"Cannot start procs with {python!r}: there is no such program.")


def find_python(python: str | os.PathLike[str] | None = None) -> str:
    if chosen := os.fspath(python or PYTHON.get()):
        return _named(chosen)
    name = f"python{sys.version_info[0]}.{sys.version_info[1]}{sys.abiflags}"
    candidates = []
    if not getattr(sys, "frozen", False):
        if sys.executable and _is_named_python(sys.executable) and _is_running(sys.executable):
            return sys.executable
        # An embedded Python still knows the installation that its library comes from.
        prefixes = dict.fromkeys([sys.prefix, sys.exec_prefix, sys.base_prefix])
        candidates = [os.path.join(prefix, "bin", name) for prefix in prefixes]
    for candidate in candidates:
        if _is_named_python(candidate):
            return candidate
    looked = f", and there is no {' or '.join(candidates)}" if candidates else ""
    raise AllocationError(
        f"Procs need an interpreter, but this Python is part of another program "
        f"({sys.executable or 'unknown'}){looked}. Name a {name} with the setting python "
        "(FERRULE_PYTHON) or ProcessAllocator(python=...), or use LocalAllocator()."
    )
