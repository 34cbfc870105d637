"""Futures for calls of several steps.

A call is a generator. It yields each future that it must wait for, and `None` before work that
may take long. Whoever waits for the call runs those steps on their own thread, which saves two
thread hops. A call that nobody waits for passes to background threads within a millisecond.
"""

from __future__ import annotations

import os
import sys
from _queue import Empty, SimpleQueue
from _thread import allocate_lock
from time import monotonic, sleep

from ferrule._future import Future
from ferrule._hints import TypeVar
from ferrule._threads import start_thread
from ferrule.store._errors import StoreError

T = TypeVar("T")

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Generator
    from typing import Any, Protocol, TypeAlias

    Steps: TypeAlias = Generator[Future[Any] | None, None, T]

    class Chore(Protocol):
        def attend(self) -> None: ...


_THREADS = 4
_TICK = 0.001
#: Without the GIL, an object is freed only once the thread that made it runs again. A view that a
#: sleeping thread made would hold its version for ever, so there the threads wake now and then.
_NAP = 1.0 if "t" in sys.abiflags else None


class Background:
    current: Background | None = None
    lock = allocate_lock()

    def __init__(self) -> None:
        #: `put` is safe even in a finalizer.
        self.tasks: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self.neglected: dict[Chore, None] = {}
        self._news: SimpleQueue[None] = SimpleQueue()
        self._asleep = True
        try:
            start_thread("store-sweeper", self._sweep)
            for _ in range(_THREADS):
                start_thread("store", self._serve)
        except RuntimeError:
            pass  # Python 3.12 starts no thread at exit. There, each call is run by its waiter.

    def notice(self, item: Chore) -> None:
        """Attends to it after a tick, unless it has left `neglected` by then."""
        self.neglected[item] = None
        if self._asleep:
            self._asleep = False
            self._news.put(None)

    def _sweep(self) -> None:
        while True:
            self._news.get()
            sleep(_TICK)
            self._asleep = True
            self._attend()

    def _attend(self) -> None:
        for item in self.neglected.copy():
            item.attend()

    def _serve(self) -> None:
        while True:
            try:
                self.tasks.get(timeout=_NAP)()
            except Empty:
                pass
            except BaseException as error:
                sys.excepthook(type(error), error, error.__traceback__)


def background() -> Background:
    if Background.current is None:
        with Background.lock:
            Background.current = Background.current or Background()
    return Background.current


def _after_fork() -> None:
    Background.current, Background.lock = None, allocate_lock()


os.register_at_fork(after_in_child=_after_fork)


class Operation(Future[T]):
    __slots__ = ("_adopted", "_awaited", "_background", "_baton", "_steps")

    def __init__(self, steps: Steps[T]) -> None:
        super().__init__()
        self._steps, self._background = steps, background()
        self._awaited: Future[Any] | None = None
        #: Held by the thread that runs the steps.
        self._baton = allocate_lock()
        self._adopted = False

    def start(self) -> Operation[T]:
        with self._baton:
            if not self._adopted:
                self._step()
        if self._adopted:
            self._hand_over()
        elif not self._done:
            self._background.notice(self)
        return self

    def _step(self) -> None:
        try:
            self._awaited = next(self._steps)
        except StopIteration as end:
            self._resolve(end.value)
        except Exception as error:
            self._fail(error)
        except BaseException as error:
            self._fail(StoreError(f"The call was given up, because of {type(error).__name__}."))
            raise

    def _run(self, deadline: float | None, long_work: bool) -> None:
        while not self._done:
            awaited = self._awaited
            if awaited is None:
                if not long_work:
                    return
            elif not (awaited._done or awaited._wait(_left(deadline))):
                return
            self._step()
        self._awaited = None

    def _wait(self, timeout: float | None) -> bool:
        self._claim()
        deadline = None if timeout is None else monotonic() + timeout
        if not self._adopted and self._baton.acquire(False):
            try:
                self._run(deadline, timeout is None)
            finally:
                self._baton.release()
                if not self._done:
                    self._hand_over()
        return self._done or super()._wait(_left(deadline))

    def _claim(self) -> None:
        if self._background is not Background.current:
            raise StoreError("This future was inherited through fork(). Make the call again here.")
        self._background.neglected.pop(self, None)

    def _watch(self) -> None:
        self._claim()
        if not self._adopted:
            self._hand_over()

    def attend(self) -> None:
        self._watch()

    def _hand_over(self, _: object = None) -> None:
        self._adopted = True
        self._background.tasks.put(self._work)

    def _work(self) -> None:
        # Whoever has the baton hands the call over again if they leave it unfinished.
        if self._baton.acquire(False):
            try:
                self._run(monotonic() + (_TICK if self._background.tasks.empty() else 0), True)
                awaited = self._awaited
            finally:
                self._baton.release()
            if awaited is not None:
                awaited.add_done_callback(self._hand_over)


def _left(deadline: float | None) -> float | None:
    return None if deadline is None else max(0.0, deadline - monotonic())


def after(earlier: Future[Any]) -> Future[None]:
    """Done when `earlier` is, however that ends. Its waiter runs none of the steps of `earlier`,
    so a long line of calls needs no deep stack."""
    gate: Future[None] = Future()
    earlier.add_done_callback(lambda _: gate._resolve(None))
    return gate
