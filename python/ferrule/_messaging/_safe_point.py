"""Puts off a signal handler's work until the main thread holds no lock that the work needs.

Python runs a handler wherever the main thread is, even inside `print`, which holds the stream's
lock. A handler that waited there for other threads would keep them from ever finishing.
"""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable
from threading import Lock, get_ident
from time import sleep
from types import FrameType

from ferrule._errors import ResourceLimitError
from ferrule._threads import start_thread

#: Seconds after which a main thread that has reached no safe point is taken to be waiting.
_PATIENCE = 0.25
#: The packages whose locks Ferrule's threads take.
_WITH_LOCKS = frozenset({"ferrule", "importlib", "logging", "threading", "warnings"})


def _is_safe(frame: FrameType | None) -> bool:
    while frame is not None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] in _WITH_LOCKS:
            return False
        frame = frame.f_back
    return True


def at_safe_point(number: int, work: Callable[[], object]) -> None:
    """For the handler of signal `number`, which it replaces, as it does a profile function.

    `work` runs on the main thread, at the program's next call or return outside `_WITH_LOCKS`. If
    none comes, the signal is sent again, and `work` runs in its handler.
    """
    main, claim = get_ident(), Lock()

    def run(*_: object) -> None:
        sys.setprofile(None)
        work()

    def on_call_or_return(frame: FrameType, event: str, _: object) -> None:
        # A function that is being called has taken no lock yet.
        if _is_safe(frame.f_back if event == "call" else frame) and claim.acquire(blocking=False):
            run()

    def interrupt_a_wait() -> None:
        sleep(_PATIENCE)
        if claim.acquire(blocking=False):
            signal.pthread_kill(main, number)

    signal.signal(number, run)
    sys.setprofile(on_call_or_return)
    try:
        start_thread("signal", interrupt_a_wait)
    except ResourceLimitError:
        run()
