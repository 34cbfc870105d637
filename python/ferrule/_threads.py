"""Starting the runtime's threads. docs/architecture.md lists them, and what may block on each."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterable
from contextvars import Context
from heapq import heappop, heappush
from itertools import count
from time import sleep
from typing import TypeVar

from ferrule._errors import ResourceLimitError, UnavailableError
from ferrule._future import Future, deadline_after, set_exception, set_result, time_left
from ferrule._text import report_error

T = TypeVar("T")

#: The most seconds that `await_thread_exits` waits.
_EXIT_WAIT = 0.5


def require_real_threads() -> None:
    """A green thread that waits in native code stops all the others, for good."""
    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    if (gevent and gevent.is_module_patched("threading")) or (
        eventlet and eventlet.is_monkey_patched("thread")
    ):
        raise UnavailableError(
            "Ferrule needs real threads, and gevent or eventlet has replaced them. Leave threads "
            "out of the patching, as in monkey.patch_all(thread=False), or use another process."
        )


def start_thread(name: str, target: Callable[[], object]) -> None:
    """Runs `target` on a new daemon thread called `ferrule-<name>`. What it raises is shown.

    Raises:
        ResourceLimitError: No thread can start. Python 3.12 also starts none once it is exiting.
    """

    def run() -> None:
        try:
            # In an empty context: free-threaded Pythons would give the thread its starter's, and
            # with it that thread's current actor.
            Context().run(target)
        except BaseException as error:
            report_error(f"the thread {name}", error)

    try:
        threading.Thread(target=run, name=f"ferrule-{name}", daemon=True).start()
    except (RuntimeError, MemoryError) as error:
        raise ResourceLimitError(
            f"Process {os.getpid()} cannot start a thread for {name} ({error}). It has "
            f"{threading.active_count()}. The limits are ulimit -u, the cgroup's pids.max, and "
            "memory for the stack (ulimit -v)."
        ) from None


def in_thread(name: str, work: Callable[[], T]) -> Future[T]:
    """Runs a short sequence of blocking calls on a new thread, and gives its outcome."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            result = work()
        except BaseException as error:
            set_exception(future, error)
        else:
            set_result(future, result)

    try:
        start_thread(name, run)
    except ResourceLimitError:
        # Stopping must work with no thread to spare, and while Python exits.
        run()
    return future


def await_thread_exits(native_ids: Iterable[int]) -> None:
    """Gives threads that are ending a moment to do so, before the interpreter exits.

    torch's thread-local destructors take the GIL, and abort the process if Python is finalizing.
    They run after `Thread.join` has returned, so only the kernel knows when they are done.
    """
    deadline = deadline_after(_EXIT_WAIT)
    for thread in set(native_ids) - {os.getpid(), threading.get_native_id()}:
        while os.path.exists(f"/proc/self/task/{thread}") and time_left(deadline):
            sleep(0.0002)


class _Timers:
    """One thread for all timers. It runs only while there are any."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._due: list[tuple[float, int, Callable[[], object]]] = []
        self._order = count()
        self._running = False

    def add(self, seconds: float, action: Callable[[], object]) -> None:
        with self._changed:
            if not self._running:
                start_thread("timers", self._run)
                self._running = True
            heappush(self._due, (deadline_after(seconds), next(self._order), action))
            self._changed.notify()

    def _next(self) -> Callable[[], object] | None:
        with self._changed:
            while self._due:
                if not (left := time_left(self._due[0][0])):
                    return heappop(self._due)[-1]
                self._changed.wait(min(left, threading.TIMEOUT_MAX))
            self._running = False
            return None

    def _run(self) -> None:
        while action := self._next():
            try:
                action()
            except BaseException as error:
                report_error("a timer", error)


_timers = _Timers()
os.register_at_fork(after_in_child=_timers.__init__)  # type: ignore[misc]


def call_later(seconds: float, action: Callable[[], object]) -> None:
    """Runs `action` on the timer thread, where it must not block.

    Raises:
        ResourceLimitError: That thread cannot start.
    """
    _timers.add(seconds, action)
