"""Tells which NumPy's headers a package was compiled with.

`import_array` fetches the capsule `_ARRAY_API` from a module whose name is compiled in. NumPy 2's
headers try `numpy._core` first, and NumPy 1's know only `numpy.core`. That is evidence and no
proof: a module may hold those words and never use them.
"""

import mmap
from collections.abc import Mapping
from pathlib import Path

_OLD = (b"numpy.core._multiarray_umath", b"numpy.core.multiarray")


def built_for_numpy_1(modules: Mapping[str, Path]) -> str | None:
    """The name of one of a package's extension modules that knows only NumPy 1, if there is one."""
    for name in sorted(modules, key=lambda name: modules[name].stat().st_size):
        with (
            modules[name].open("rb") as stream,
            mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ):
            if data.find(b"_ARRAY_API") < 0:
                continue
            if data.find(b"numpy._core._multiarray_umath") >= 0:
                return None  # one build uses one set of headers, so the larger files go unread
            if data.find(b"numpy._core") < 0 and any(data.find(old) >= 0 for old in _OLD):
                return name
    return None
