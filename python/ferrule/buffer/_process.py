"""The state that belongs to one process, and the thread that runs callbacks for native work."""

from __future__ import annotations

import atexit
import os
import sys
from _thread import allocate_lock, start_new_thread
from itertools import count
from weakref import WeakValueDictionary

from ferrule._native import transfer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ferrule._future import Future
    from ferrule.buffer._route import Contact, Route


class Process:
    """A forked child gets a new one, which is how a handle knows that it was inherited."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.lock = allocate_lock()
        self.listeners: dict[tuple[str, bool], tuple[str, str | None]] = {}
        self.routes: WeakValueDictionary[tuple[Contact, bool], Route] = WeakValueDictionary()
        self.recent_routes: list[Route] = []
        self.warned_routes: list[Route] = []
        self.writes: set[Future[None]] = set()
        self._finalizer: object = None
        self._callbacks: dict[int, Callable[[], object]] = {}
        self._tokens = count(1)
        self._listening = allocate_lock()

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
        if self._listening.acquire(blocking=False):
            try:
                start_new_thread(self._run_callbacks, ())
            except RuntimeError:
                # Python 3.12 starts no thread during exit. A waiter settles its own future.
                self._listening.release()

    def _run_callbacks(self) -> None:
        while True:
            for token in transfer.take_events():
                try:
                    if token:
                        self._callbacks.pop(token)()
                except BaseException:
                    sys.excepthook(*sys.exc_info())


current = Process()
# The parent's state is never finalised in a child: its locks may be held for ever.
_inherited: list[Process] = []


def _after_fork() -> None:
    global current
    if current.routes or current.listeners:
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
