"""Runs at the start of every Python of a build, and shows it the target instead of this machine.

A setup.py often looks in /usr/include and /usr/lib to decide what to build. It must find there
what the compiler will: the sysroot's and the named libraries' files, and no others.
"""

import builtins
import io
import os
from collections.abc import Callable
from typing import Any

_HEADERS = ("/usr/include/", "/usr/local/include/")
_LIBRARIES = ("/usr/lib", "/usr/local/lib", "/lib")
_PREFIXES = os.environ.get("FERRULE_PREFIXES", "").split(":")


def _in_target(path: str) -> str:
    name = os.path.basename(path)
    if path.startswith(_HEADERS):
        inside = [f"include/{path.partition('/include/')[2]}"]
    elif path.startswith(_LIBRARIES) and name.startswith("lib") and name.endswith((".a", ".so")):
        inside = [f"lib/{name}", f"lib64/{name}"]
    else:
        return path
    places = [f"{prefix}/{each}" for prefix in _PREFIXES for each in inside]
    return next((place for place in places if os.access(place, os.F_OK)), places[0])


class _Redirected:
    """Not a function, which would become a method where a class keeps it as an attribute."""

    def __init__(self, real: Callable[..., Any], keyword: str) -> None:
        self._real, self._keyword = real, keyword

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if not arguments and self._keyword in options:
            arguments = (options.pop(self._keyword),)
        if arguments and isinstance(arguments[0], (str, os.PathLike)):
            path = os.fspath(arguments[0])
            if isinstance(path, str) and (moved := _in_target(path)) != path:
                arguments = (moved, *arguments[1:])
        return self._real(*arguments, **options)


def _install() -> None:
    stat: Any = _Redirected(os.stat, "path")
    for supported in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        supported.add(stat)
    os.stat = stat
    builtins.open = io.open = _Redirected(io.open, "file")
    if arch := os.environ.get("FERRULE_CROSS_ARCH"):
        target = os.uname_result((*os.uname()[:4], arch))
        os.uname = lambda: target


if _PREFIXES != [""]:
    _install()
