"""Futures for native operations, and for work made of several parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ferrule._future import (
    Future,
    deadline_after,
    error_of,
    set_exception,
    set_result,
    time_left,
    wait_for,
)
from ferrule._native.transfer import Operation
from ferrule.buffer import _process
from ferrule.buffer._errors import ForkError

Continuation = Callable[[BaseException | None], Future[None] | None]


class NativeFuture(Future[None]):
    """A waiter blocks on the operation itself, so no other Python thread need run."""

    __slots__ = ("_operation", "_process", "_unwatched")

    def __init__(self, operation: Operation) -> None:
        super().__init__()
        self._operation = operation
        self._process = _process.current
        # Popping a list is atomic: of several threads, one gets the item.
        self._unwatched = [True]

    def _wait(self, timeout: float | None) -> bool:
        if self._process is not _process.current:
            raise ForkError
        if not self._operation.wait(timeout):
            return False
        self._conclude()
        return True

    def _watch(self) -> None:
        if self._process is not _process.current:
            raise ForkError
        if _take(self._unwatched):
            self._operation.watch(self._process.token_for(self._conclude))

    def _conclude(self) -> None:
        """Any thread may do this, and again, so a Ctrl-C in the middle leaves nothing stuck."""
        error = self._operation.conclude()
        if error is None:
            set_result(self, None)
        else:
            set_exception(self, self._error or error)


class JoinedFuture(Future[None]):
    """Ends only when every part has, so that none touches memory after an error (invariant 3).

    `continuation` then gets the first error or None. It may raise, or return more work to wait for.
    """

    __slots__ = ("_continuation", "_left", "_parts", "_process")

    def __init__(
        self, parts: Sequence[Future[None]], continuation: Continuation | None = None
    ) -> None:
        super().__init__()
        self._process = _process.current
        self._follow(parts, continuation)

    def _follow(self, parts: Sequence[Future[None]], continuation: Continuation | None) -> None:
        self._continuation = continuation
        self._left = list(range(len(parts)))
        self._parts = parts
        for part in parts:
            part.add_done_callback(self._part_done)

    def _part_done(self, _: Future[None]) -> None:
        if self._left.pop():
            return
        error = next((error for error in map(error_of, self._parts) if error is not None), None)
        more = None
        if self._continuation is not None:
            try:
                more, error = self._continuation(error), None
            except BaseException as raised:
                error = raised
        # The continuation refers to the caller's memory, which must be free to resize from here on.
        self._continuation = None
        if more is not None:
            self._follow([more], None)
        elif error is not None:
            set_exception(self, error)
        else:
            set_result(self, None)

    def _wait(self, timeout: float | None) -> bool:
        if self._process is not _process.current:
            raise ForkError
        deadline = deadline_after(timeout)
        seen = None
        while seen is not self._parts:
            seen = self._parts
            if not all(wait_for(part, time_left(deadline)) for part in seen):
                return self._done
        return self._done or super()._wait(time_left(deadline))

    def _watch(self) -> None:
        if self._process is not _process.current:
            raise ForkError


def _take(ticket: list[bool]) -> bool:
    try:
        return ticket.pop()
    except IndexError:
        return False
