"""The result of an operation that is already under way.

`Future`'s methods are for users. The runtime has the functions below it as well, and never touches
the fields of a future from outside:

| To | Call |
|---|---|
| make one | `Future()`, `resolved(value)`, `failed(error)` |
| settle it | `set_result`, `set_exception` |
| look, without waiting or doing any work | `is_settled`, `error_of`, `succeeded` |
| wait, without raising its error | `wait_for`, `wait_all`; `when_all` for a callback |
| share one timeout between waits | `deadline_after`, `time_left` |

A subclass whose waiter can do the work itself, which saves a thread hop, overrides `_wait` and
`_watch`.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from itertools import count
from threading import TIMEOUT_MAX, Lock
from time import monotonic
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from ferrule._errors import FerruleTimeoutError
from ferrule._public import LazyModule
from ferrule._text import report_error

if TYPE_CHECKING:
    import asyncio
else:
    asyncio = LazyModule("asyncio")

T = TypeVar("T")


class Future(Generic[T]):
    """A value or an error that arrives later. `get()` and `await` both wait for it.

    The operation runs whether or not anyone waits; giving up on a wait does not cancel it.

    Example:
        future = trainers.step.call()
        losses = future.get(timeout=60)    # in a coroutine: await future
    """

    __slots__ = ("__weakref__", "_callbacks", "_done", "_error", "_value")

    _value: T

    def __init__(self) -> None:
        self._done = False
        self._error: BaseException | None = None
        self._callbacks: list[Callable[[Future[T]], object]] = []

    def get(self, timeout: float | None = None) -> T:
        """Waits for the operation to end.

        Args:
            timeout: The most seconds to wait, or `None` for no limit.

        Returns:
            The operation's result.

        Raises:
            TimeoutError: The time ran out. The operation goes on, and `get` can be called again.
            Exception: Whatever the operation failed with.
        """
        if not self._done and not self._wait(timeout):
            raise FerruleTimeoutError(
                f"No result after {timeout} s. The operation goes on: call get() again to "
                "keep waiting."
            )
        if self._error is not None:
            raise self._error
        return self._value

    def result(self, timeout: float | None = None) -> T:
        """`get`, under the name that `concurrent.futures` uses.

        Args:
            timeout: The most seconds to wait, or `None` for no limit.

        Returns:
            The operation's result.

        Raises:
            Exception: As `get` does.
        """
        return self.get(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Waits like `get`, but returns the operation's error in place of raising it.

        Args:
            timeout: The most seconds to wait, or `None` for no limit.

        Returns:
            The error, or `None` if the operation succeeded.

        Raises:
            TimeoutError: The time ran out.
        """
        try:
            self.get(timeout)
        except BaseException as error:
            if error is not self._error:
                raise
        return self._error

    def as_asyncio(self) -> asyncio.Future[T]:
        """Wraps this future for functions such as `asyncio.wait`.

        Returns:
            A future of the running event loop. Cancelling it ends only the wait.

        Raises:
            RuntimeError: No event loop is running in this thread.
        """
        return asyncio.ensure_future(self, loop=asyncio.get_running_loop())

    def done(self) -> bool:
        """Checks on the operation without waiting.

        Returns:
            Whether `get()` would return or raise at once.
        """
        return self._done or self._wait(0)

    def add_done_callback(self, callback: Callable[[Future[T]], object]) -> None:
        """Calls `callback(self)` once the operation has ended, or now if it has already.

        Args:
            callback: Runs on any thread, so it must not block. What it raises is printed.
        """
        self._callbacks.append(callback)
        if self._done:
            self._run_callbacks()
        else:
            self._watch()

    def __await__(self) -> Generator[Any, None, T]:
        if not self._done:
            loop = asyncio.get_running_loop()
            woken: asyncio.Future[None] = loop.create_future()

            def wake() -> None:
                if not woken.done():
                    woken.set_result(None)

            def on_done(_: Future[T]) -> None:
                call_in_loop(loop, wake)

            try:
                self.add_done_callback(on_done)
                yield from woken
            finally:
                self._remove_callback(on_done)
        return self.get()

    def _wait(self, timeout: float | None) -> bool:
        """Blocks until the future is settled or the time is up, and says whether it is settled."""
        if timeout is not None and timeout <= 0:
            return self._done
        gate = Lock()
        gate.acquire()

        def release(_: Future[T]) -> None:
            gate.release()

        self.add_done_callback(release)
        if not gate.acquire(timeout=-1 if timeout is None else min(timeout, TIMEOUT_MAX)):
            self._remove_callback(release)
        return self._done

    def _watch(self) -> None:
        """Makes sure that the future gets settled even if no thread calls `_wait`."""

    def _remove_callback(self, callback: Callable[[Future[T]], object]) -> None:
        with suppress(ValueError):
            self._callbacks.remove(callback)

    def _run_callbacks(self) -> None:
        # list.pop is atomic, so each callback runs once even when two threads get here.
        while self._callbacks:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:
                return
            try:
                callback(self)
            except Exception as error:
                report_error("a callback of a future", error)


def set_result(future: Future[T], value: T) -> None:
    """Settles `future` with a value, and runs its callbacks on this thread."""
    future._value = value
    future._done = True
    if future._callbacks:
        future._run_callbacks()


def set_exception(future: Future[Any], error: BaseException) -> None:
    """Settles `future` with an error, and runs its callbacks on this thread."""
    future._error = error
    future._done = True
    future._run_callbacks()


def copy_outcome(source: Future[T], target: Future[T]) -> None:
    """Settles `target` as `source` has been settled."""
    if source._error is None:
        set_result(target, source._value)
    else:
        set_exception(target, source._error)


def resolved(value: T) -> Future[T]:
    """A future that already has this value."""
    future: Future[T] = Future()
    set_result(future, value)
    return future


def failed(error: BaseException) -> Future[Any]:
    """A future that already has this error."""
    future: Future[Any] = Future()
    set_exception(future, error)
    return future


def is_settled(future: Future[Any]) -> bool:
    """Unlike `future.done()`, this reads no socket, so it is safe under a lock."""
    return future._done


def error_of(future: Future[Any]) -> BaseException | None:
    """The error that `future` was settled with. `None` if it succeeded or is not settled yet."""
    return future._error


def succeeded(future: Future[Any]) -> bool:
    """Whether `future` is settled with a value, which `future.get()` then returns at once."""
    return future._done and future._error is None


def wait_for(future: Future[Any], timeout: float | None = None) -> bool:
    """Waits for `future`, and says whether it is settled. Its error is not raised."""
    return future._done or future._wait(timeout)


def wait_all(futures: Iterable[Future[Any]], timeout: float | None = None) -> bool:
    """Waits for every future within one timeout, and says whether all are settled.

    No error is raised, and a failure does not end the wait for the others.
    """
    deadline, all_settled = deadline_after(timeout), True
    for future in futures:
        if not (future._done or future._wait(time_left(deadline))):
            all_settled = False
    return all_settled


def when_all(futures: Sequence[Future[Any]]) -> Future[None]:
    """A future that succeeds once all of these are settled, in whatever way."""
    joined: Future[None] = Future() if futures else resolved(None)
    total, settled = len(futures), count(1)

    def on_settled(_: Future[Any]) -> None:
        if next(settled) == total:
            set_result(joined, None)

    for future in futures:
        future.add_done_callback(on_settled)
    return joined


@overload
def deadline_after(timeout: float) -> float: ...
@overload
def deadline_after(timeout: None) -> None: ...
def deadline_after(timeout: float | None) -> float | None:
    """The time on the monotonic clock at which `timeout` runs out. `None` means never."""
    return None if timeout is None else monotonic() + timeout


@overload
def time_left(deadline: float) -> float: ...
@overload
def time_left(deadline: None) -> None: ...
def time_left(deadline: float | None) -> float | None:
    """The seconds until `deadline`, or 0 once it has passed. `None` means no limit."""
    return None if deadline is None else max(0.0, deadline - monotonic())


def call_in_loop(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    """Schedules `callback` from any thread. Does nothing if the loop has closed."""
    try:
        loop.call_soon_threadsafe(callback)
    except RuntimeError:
        if not loop.is_closed():
            raise
