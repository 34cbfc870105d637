"""The result of an operation that is already under way."""

from __future__ import annotations

import sys
from _thread import TIMEOUT_MAX, allocate_lock

from ferrule._errors import FerruleTimeoutError
from ferrule._hints import Generic, TypeVar

TYPE_CHECKING = False
if TYPE_CHECKING:
    import asyncio
    from collections.abc import Callable, Generator
    from typing import Any

T = TypeVar("T")


class Future(Generic[T]):
    """A value or an error that arrives later. `get()` and `await` both wait for it.

    The operation runs whether or not anyone waits; giving up on a wait does not cancel it.

    The producer calls `_resolve` or `_fail`. A producer whose waiter can do the work itself,
    which saves a thread hop, overrides `_wait` and `_watch`.
    """

    __slots__ = ("__weakref__", "_callbacks", "_done", "_error", "_value")

    _value: T

    def __init__(self) -> None:
        self._done = False
        self._error: BaseException | None = None
        self._callbacks: list[Callable[[Future[T]], object]] = []

    def get(self, timeout: float | None = None) -> T:
        """Waits for the result, or raises `TimeoutError` after `timeout` seconds."""
        if not self._done and not self._wait(timeout):
            raise FerruleTimeoutError(
                f"No result after {timeout} s. The operation goes on: call get() again to "
                "keep waiting."
            )
        if self._error is not None:
            raise self._error
        return self._value

    def result(self, timeout: float | None = None) -> T:
        """The same as `get`."""
        return self.get(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Waits like `get`, and returns the operation's error, or `None` if it had none."""
        try:
            self.get(timeout)
        except BaseException as error:
            if error is not self._error:
                raise
        return self._error

    def as_asyncio(self) -> asyncio.Future[T]:
        """A future of the running loop, for `asyncio.wait`. Cancelling it ends only the wait."""
        import asyncio

        return asyncio.ensure_future(self, loop=asyncio.get_running_loop())

    def done(self) -> bool:
        """Whether `get()` would return or raise at once."""
        return self._done or self._wait(0)

    def add_done_callback(self, callback: Callable[[Future[T]], object]) -> None:
        """Calls `callback(self)` once the result is there, on any thread. It must not block."""
        self._callbacks.append(callback)
        if self._done:
            self._run_callbacks()
        else:
            self._watch()

    def __await__(self) -> Generator[Any, None, T]:
        if not self._done:
            import asyncio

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
                self._forget(on_done)
        return self.get()

    def _wait(self, timeout: float | None) -> bool:
        """Blocks until the future is settled, and says whether it is."""
        if timeout is not None and timeout <= 0:
            return self._done
        gate = allocate_lock()
        gate.acquire()

        def release(_: Future[T]) -> None:
            gate.release()

        self.add_done_callback(release)
        if not gate.acquire(timeout=-1 if timeout is None else min(timeout, TIMEOUT_MAX)):
            self._forget(release)
        return self._done

    def _forget(self, callback: Callable[[Future[T]], object]) -> None:
        try:  # noqa: SIM105 - importing contextlib would slow every start
            self._callbacks.remove(callback)
        except ValueError:
            pass

    def _watch(self) -> None:
        """Makes sure that the future gets settled though no thread calls `_wait`."""

    def _resolve(self, value: T) -> None:
        self._value = value
        self._done = True
        self._run_callbacks()

    def _fail(self, error: BaseException) -> None:
        self._error = error
        self._done = True
        self._run_callbacks()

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
                sys.excepthook(type(error), error, error.__traceback__)


def call_in_loop(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    """From any thread. A loop that has closed, even just now, has nobody left to tell."""
    try:
        loop.call_soon_threadsafe(callback)
    except RuntimeError:
        if not loop.is_closed():
            raise


def resolved(value: T) -> Future[T]:
    future: Future[T] = Future()
    future._resolve(value)
    return future


def failed(error: BaseException) -> Future[Any]:
    future: Future[Any] = Future()
    future._fail(error)
    return future
