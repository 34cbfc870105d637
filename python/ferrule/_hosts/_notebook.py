"""In a notebook, what an actor prints belongs under the cell that called it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from weakref import WeakMethod

from ferrule._future import wait_for
from ferrule._threads import in_thread

#: The most seconds that a cell's end waits for output.
_MAX_WAIT = 2.0


def flush_after_notebook_cells(flush: Callable[[], None]) -> None:
    """Runs the bound method `flush` as each cell ends, for as long as its object lives."""
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    if shell is None:
        return
    reference = WeakMethod(flush)

    def after_cell() -> None:
        if (method := reference()) is not None:
            wait_for(in_thread("logs", method), _MAX_WAIT)

    shell.events.register("post_execute", after_cell)
