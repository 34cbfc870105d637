"""Learning which of the late variables an import depends on."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import ref

from ferrule._hosts._new_proc import MARK
from ferrule._hosts._preload import LATE_VARIABLES

_WATCHED = {MARK, *LATE_VARIABLES}


class _Scanned(str):
    """A name or a value that was got by going through the whole environment."""


@contextmanager
def noting_variables() -> Iterator[set[str]]:
    """Gives a set that in the end has the late variables which Python code used meanwhile.

    To go through all variables, as tqdm does in search of its own, is to use only those whose
    values are kept. Who keeps the mark, which is always there, has a copy of the whole.
    """
    used: set[str] = set()
    scanned: list[tuple[str, ref[_Scanned]]] = []
    plain: Any = type(os.environ)

    class Noting(plain):  # type: ignore[misc]
        def __iter__(self) -> Iterator[Any]:
            return (_Scanned(name) if name in _WATCHED else name for name in plain.__iter__(self))

        def __getitem__(self, name: Any) -> Any:
            if isinstance(name, _Scanned):
                value = _Scanned(plain.__getitem__(self, name))
                scanned.append((str(name), ref(value)))
                return value
            used.add(os.fsdecode(name))
            return plain.__getitem__(self, name)

        def __setitem__(self, name: Any, value: Any) -> None:
            plain.__setitem__(self, name, value)
            used.add(os.fsdecode(name))

        def __delitem__(self, name: Any) -> None:
            plain.__delitem__(self, name)
            used.add(os.fsdecode(name))

    mappings = os.environ, os.environb
    for mapping in mappings:
        mapping.__class__ = Noting
    try:
        yield used
    finally:
        for mapping in mappings:
            mapping.__class__ = plain
    kept = {name for name, value in scanned if value() is not None}
    used |= LATE_VARIABLES if MARK in kept else kept
    used &= LATE_VARIABLES
