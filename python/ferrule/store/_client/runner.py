"""Runs a store call, which is a coroutine, on the thread that waits for it.

An asyncio loop on a thread of its own would be less code, but every call would then cross two
threads. That makes a 4 KiB put or get about 40% slower, as `benchmarks/bench_store` shows. These
coroutines are not asyncio's, and may await only each other and these:

- `until(future, timeout)`, to wait for a reply, a transfer or any other future;
- `pause(future, deadline)`, one round of that, for a caller that looks at the future itself;
- `long_work()`, before anything that may take more than about a millisecond.

| Thread | Runs |
|---|---|
| The caller | the call up to its first `await`, so its first message is sent in program order |
| A thread in `future.get()` | the rest; with a timeout, only up to a `long_work()` |
| `store`, four of them | the calls that nobody runs, and those with callbacks or earlier calls |
| `store-timer` | no call: it passes them to `store` after a millisecond, or at their deadline |

`KeyboardInterrupt` can come between any two bytecodes of the first two. Each entry point
therefore ends in `except BaseException: recover()`, which leaves the rest to a `store` thread.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from inspect import CORO_CLOSED, getcoroutinestate
from math import inf
from queue import Empty, SimpleQueue
from threading import Lock, RLock
from time import monotonic, sleep
from types import coroutine
from typing import Any, NoReturn, Protocol, TypeAlias, TypeVar

from ferrule._future import (
    Future,
    call_in_loop,
    deadline_after,
    is_settled,
    set_exception,
    set_result,
    time_left,
    wait_for,
)
from ferrule._messaging import job_if_started
from ferrule._runtime import take_turns_to_import
from ferrule._text import report_error
from ferrule._threads import start_thread
from ferrule.store._errors import StoreError

T = TypeVar("T")
Work: TypeAlias = Coroutine[Any, Any, T]
#: What a suspended call waits for, and its deadline. With no future it is about to do long work.
_Pause: TypeAlias = tuple[Future[Any] | None, float | None]

_WORKERS = 4
#: Seconds for which a new call is left for its caller to run.
_TICK = 0.001
#: The least time between two searches for calls whose deadline has passed.
_DEADLINE_RESOLUTION = 0.05
#: Without the GIL, an object is freed only once the thread that made it runs again. A view that a
#: sleeping worker made would hold its version for ever, so there the workers wake regularly.
_IDLE_WAKEUP = 1.0 if "t" in sys.abiflags else None
#: `RLock` itself is a function that picks this class.
_RunLock = type(RLock())


@coroutine
def pause(future: Future[Any], deadline: float) -> Generator[_Pause, None, None]:
    """Suspends the call until `future` is settled or `deadline` has come, or for less."""
    yield future, deadline


@coroutine
def until(future: Future[Any], timeout: float | None = None) -> Generator[_Pause, None, bool]:
    """Suspends the call until `future` is settled or the time is up, and says which."""
    deadline = deadline_after(timeout)
    while not is_settled(future):
        yield future, deadline
        if deadline is not None and not is_settled(future) and monotonic() >= deadline:
            return future.done()
    return True


@coroutine
def long_work() -> Generator[_Pause, None, None]:
    """Moves the call to a thread that may block for as long as it takes."""
    yield None, None


class Deferred(Protocol):
    def on_tick(self) -> None:
        """Runs on the timer's thread, so it must not block."""


class Background:
    """The threads that all stores of this process share."""

    def __init__(self) -> None:
        #: For the workers. `put` is safe even in a finalizer.
        self.tasks: SimpleQueue[Callable[[], object]] = SimpleQueue()
        #: What gets `on_tick` at the timer's next round, unless it has been removed by then.
        self.pending: dict[Deferred, None] = {}
        #: Suspended calls, which get `on_tick` at their deadline.
        self.deadlines: dict[Deferred, float] = {}
        self.unstarted = [("store-timer", self._run_timer), *[("store", self._work)] * _WORKERS]
        self._next_deadline = inf
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        #: Guards `unstarted` and `_next_deadline`.
        self._lock = Lock()

    def start(self) -> None:
        with self._lock:
            while self.unstarted:
                try:
                    start_thread(*self.unstarted[-1])
                except RuntimeError as error:
                    raise StoreError(
                        f"The store cannot start its threads: {error}. Check `ulimit -u` and the "
                        "cgroup's pids.max, and make the first call before Python begins to exit."
                    ) from None
                self.unstarted.pop()

    def defer(self, item: Deferred) -> None:
        self.pending[item] = None
        if self._wakeups.empty():
            self._wakeups.put(None)

    def set_deadline(self, item: Deferred, deadline: float) -> None:
        with self._lock:
            self.deadlines[item] = deadline
            if deadline < self._next_deadline:
                self._next_deadline = deadline
                self._wakeups.put(None)

    def _run_timer(self) -> None:
        while True:
            with suppress(Empty):
                self._wakeups.get(timeout=min(time_left(self._next_deadline), 3600))
            sleep(_TICK)
            _report_errors(self._tick)

    def _tick(self) -> None:
        for item in self.pending.copy():
            self.pending.pop(item, None)
            _report_errors(item.on_tick)
        now = monotonic()
        if now >= self._next_deadline:
            with self._lock:
                deadlines = self.deadlines.copy()
                later = min((at for at in deadlines.values() if at > now), default=inf)
                self._next_deadline = max(later, now + _DEADLINE_RESOLUTION)
            for item, deadline in deadlines.items():
                if deadline <= now:
                    item.on_tick()

    def _work(self) -> None:
        if (here := job_if_started()) and here.address.agent is not None:
            # In a proc. Unpickling a value imports, perhaps just while an actor is starting.
            take_turns_to_import()
        while True:
            with suppress(Empty):
                _report_errors(self.tasks.get(timeout=_IDLE_WAKEUP))


def _report_errors(task: Callable[[], object]) -> None:
    try:
        task()
    except BaseException as error:
        report_error("a thread of the store", error)


_background = Background()


def background() -> Background:
    """This process's threads, which the first call starts."""
    if _background.unstarted:
        _background.start()
    return _background


def _after_fork() -> None:
    global _background
    _background = Background()


os.register_at_fork(after_in_child=_after_fork)


def _inherited() -> StoreError:
    return StoreError("This future was inherited through fork(). Make the call again here.")


class StoreFuture(Future[T]):
    """A future that asyncio also takes for a coroutine, since TorchStore's calls are coroutines.

    So `asyncio.create_task` and `asyncio.run` accept it. It keeps no state for a task, and any
    number of them may await it. Cancelling one ends only its wait.
    """

    __slots__ = ()

    def send(self, value: None) -> Any:
        if self._done:
            raise StopIteration(self.get())
        loop = sys.modules["asyncio"].get_running_loop()
        woken = loop.create_future()

        def on_done(_: object) -> None:
            call_in_loop(loop, lambda: woken.done() or woken.set_result(None))

        # A task suspends on what a future's `__await__` yields.
        suspension = next(woken.__await__())
        woken.add_done_callback(lambda _: self._remove_callback(on_done))
        self.add_done_callback(on_done)
        return suspension

    def throw(self, error: BaseException | type[BaseException], *details: object) -> NoReturn:
        raise error

    def close(self) -> None:
        pass


class Operation(StoreFuture[T]):
    """The future of one call. Nothing of `work` runs before `ready` is settled."""

    __slots__ = ("_background", "_in_background", "_interrupted", "_pause", "_run_lock", "_work")

    def __init__(self, work: Work[T], ready: Future[None] | None = None) -> None:
        # Future.__init__ is spelled out, since this runs for every call.
        self._done = self._interrupted = False
        self._error = None
        self._callbacks = []
        self._work, self._background = work, background()
        self._pause: _Pause = ready, None
        #: Held by the thread that runs `_work`. It is an RLock because that knows its owner.
        self._run_lock = _RunLock()
        #: Once this is set, only the workers run the call.
        self._in_background = ready is not None

    def start(self) -> None:
        """Runs the call up to its first `await`. If this raises, call `recover`."""
        with self._run_lock:
            if not self._in_background:
                self._step()
        if self._in_background:
            self._submit()
        elif not self._done:
            self._background.defer(self)

    def recover(self) -> None:
        """After an interrupt of the calling thread: has a worker finish the call, or fail it."""
        self._interrupted = True
        with suppress(RuntimeError):
            self._run_lock.release()
        self._submit()

    def on_tick(self) -> None:
        self._submit()

    def _on_end(self, failed: bool) -> None:
        """Runs before the future is settled. After an interrupt it may run twice."""

    def _step(self) -> None:
        try:
            self._pause = self._work.send(None)
        except StopIteration as end:
            self._on_end(False)
            set_result(self, end.value)
        except Exception as error:
            self._on_end(True)
            set_exception(self, error)

    def _run(self, deadline: float | None, may_block: bool) -> None:
        """Steps the call until it ends, or would have to wait beyond `deadline`."""
        while not self._done:
            awaited, own_deadline = self._pause
            if awaited is None:
                if not may_block:
                    return
            elif deadline is None or (own_deadline is not None and own_deadline <= deadline):
                wait_for(awaited, time_left(own_deadline))
            elif not wait_for(awaited, time_left(deadline)):
                return
            self._step()
        self._pause = None, None

    def _wait(self, timeout: float | None) -> bool:
        if self._background is not _background:
            raise _inherited()
        deadline = None if timeout is None else monotonic() + timeout
        try:
            _background.pending.pop(self, None)
            if not self._in_background and self._run_lock.acquire(False):
                self._run(deadline, timeout is None)
                self._run_lock.release()
                if not self._done:
                    self._submit()
        except BaseException:
            self.recover()
            raise
        return self._done or super()._wait(time_left(deadline))

    def _watch(self) -> None:
        if self._background is not _background:
            raise _inherited()
        if not self._in_background:
            self._submit()

    def _submit(self, _: object = None) -> None:
        self._in_background = True
        self._background.tasks.put(self._resume)

    def _resume(self) -> None:
        """On a worker. If another thread has the run lock, that one submits the call again."""
        background = self._background
        if not self._run_lock.acquire(False):
            return
        try:
            background.deadlines.pop(self, None)
            if not self._interrupted or getcoroutinestate(self._work) != CORO_CLOSED:
                # With nothing else to do, wait a moment: a quick reply then needs no callback.
                self._run(monotonic() + (_TICK if background.tasks.empty() else 0), True)
        except BaseException:
            # An interrupt that the call held back while it waited for its transfers to end.
            if getcoroutinestate(self._work) != CORO_CLOSED:
                raise
        finally:
            ended = getcoroutinestate(self._work) == CORO_CLOSED
            if ended and not self._done:
                self._on_end(True)
                set_exception(self, StoreError("The call was interrupted, and has been given up."))
            awaited, deadline = self._pause
            self._run_lock.release()
        if ended:
            self._run_callbacks()
        elif awaited is not None:
            if deadline is not None:
                background.set_deadline(self, deadline)
            awaited.add_done_callback(self._submit)
