"""Actors of one proc take turns to import.

Python locks each module by itself. Two threads that enter a package with cyclic imports at
different points, as torch, numpy and most large packages have, would deadlock; Python then lets
one of them see a half-run module, and it fails with an ImportError or an AttributeError.

So an actor's thread holds one lock for the whole of its outermost import. Python has no public
hook there: `builtins.__import__` misses `importlib.import_module`, and finders run too late.
"""

from __future__ import annotations

import importlib
import os
import sys
from threading import RLock, local
from typing import Any

#: After this many seconds a thread imports without its turn, since the module that is being
#: imported may be waiting for this very actor.
_MAX_WAIT = 120.0

_thread = local()
_turn = RLock()
_machinery: Any = importlib._bootstrap
_find_and_load = _machinery._find_and_load


def _find_and_load_in_turn(name: str, *args: Any, **kwargs: Any) -> Any:
    turn = _turn
    has_turn = (
        name not in sys.modules
        and getattr(_thread, "takes_turns", False)
        and turn.acquire(timeout=_MAX_WAIT)
    )
    try:
        return _find_and_load(name, *args, **kwargs)
    finally:
        if has_turn:
            turn.release()


# `warnings` passes over the import system's frames by their file name, and must pass over this one.
_find_and_load_in_turn.__code__ = _find_and_load_in_turn.__code__.replace(
    co_filename="<ferrule's importlib._bootstrap lock>"
)


def take_turns_to_import() -> None:
    """Makes the calling thread one of those that take turns."""
    _thread.takes_turns = True
    _machinery._find_and_load = _find_and_load_in_turn


def _new_turn() -> None:
    global _turn
    _turn = RLock()


os.register_at_fork(after_in_child=_new_turn)
