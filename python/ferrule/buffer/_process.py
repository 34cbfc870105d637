"""The state that belongs to one process, and the thread that runs callbacks for native work."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable
from itertools import count
from threading import Lock

from ferrule._future import Future
from ferrule._native import transfer
from ferrule._text import report_error
from ferrule._threads import start_thread


class Process:
    """A forked child gets a new one, which is how a handle knows that it was inherited."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.lock = Lock()
        #: The address and public key of each listener, by the settings that it was made under.
        self.listeners: dict[object, tuple[str, str | None]] = {}
        #: Whether it has had a handle, and so may have sockets that a forked child must close.
        self.has_peers = False
        #: The writes that are under way.
        self.writes: set[Future[None]] = set()
        self._finalizer: object = None
        self._callbacks: dict[int, Callable[[], object]] = {}
        self._tokens = count(1)
        self._thread_started = Lock()

    def finish_before_exit(self, write: Future[None]) -> None:
        self.writes.add(write)
        write.add_done_callback(self.writes.discard)
        # A child that multiprocessing forked leaves by os._exit, and skips our atexit function.
        if self._finalizer is None and (util := sys.modules.get("multiprocessing.util")):
            self._finalizer = util.Finalize(None, _finish_writes, exitpriority=0)

    def token_for(self, callback: Callable[[], object]) -> int:
        """A number that native code can post, once, to have `callback` run."""
        token = next(self._tokens)
        self._callbacks[token] = callback
        self.start_callbacks()
        return token

    def start_callbacks(self) -> None:
        if self._thread_started.acquire(blocking=False):
            try:
                start_thread("buffer", self._run_callbacks)
            except RuntimeError:
                # Python 3.12 starts no thread during exit. A waiter settles its own future.
                self._thread_started.release()

    def _run_callbacks(self) -> None:
        while True:
            for token in transfer.take_events():
                try:
                    if token:
                        self._callbacks.pop(token)()
                except BaseException as error:
                    report_error("a buffer's callback", error)


current = Process()
# The parent's state is never finalised in a child: its locks may be held for ever.
_inherited: list[Process] = []


def _after_fork() -> None:
    global current
    if current.has_peers or current.listeners:
        transfer.close_inherited(current.pid)
    _inherited.append(current)
    current = Process()


def _finish_writes() -> None:
    """A write goes on whether or not anyone waits, even if the program ends first."""
    for write in list(current.writes):
        try:
            write.get()
        except Exception as error:
            print(f"ferrule: a write that was under way at exit failed: {error}", file=sys.stderr)


os.register_at_fork(after_in_child=_after_fork)
atexit.register(_finish_writes)
