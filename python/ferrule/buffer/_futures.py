"""Futures for native operations, and for work made of several parts."""

from __future__ import annotations

from time import monotonic

from ferrule._future import Future
from ferrule.buffer import _process
from ferrule.buffer._errors import ForkError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from ferrule._native.transfer import Operation

    Sequel = Callable[[BaseException | None], Future[None] | None]


def time_left(deadline: float | None) -> float | None:
    return None if deadline is None else max(0.0, deadline - monotonic())


def deadline_after(timeout: float | None) -> float | None:
    return None if timeout is None else monotonic() + timeout


class Native(Future[None]):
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
        self._settle()
        return True

    def _watch(self) -> None:
        if self._process is not _process.current:
            raise ForkError
        if _take(self._unwatched):
            self._operation.watch(self._process.token_for(self._settle))

    def _settle(self) -> None:
        """Any thread may do this, and again, so a Ctrl-C in the middle leaves nothing stuck."""
        error = self._operation.conclude()
        if error is None:
            self._resolve(None)
        else:
            self._fail(self._error or error)


class Joined(Future[None]):
    """Ends only when every part has, so that none touches memory after an error (invariant 3).

    `sequel` then gets the first error or None. It may raise, or return more work to wait for.
    """

    __slots__ = ("_left", "_parts", "_process", "_sequel")

    def __init__(self, parts: Sequence[Future[None]], sequel: Sequel | None = None) -> None:
        super().__init__()
        self._process = _process.current
        self._follow(parts, sequel)

    def _follow(self, parts: Sequence[Future[None]], sequel: Sequel | None) -> None:
        self._sequel = sequel
        self._left = list(range(len(parts)))
        self._parts = parts
        for part in parts:
            part.add_done_callback(self._part_done)

    def _part_done(self, _: Future[None]) -> None:
        if self._left.pop():
            return
        error = next((part._error for part in self._parts if part._error is not None), None)
        more = None
        if self._sequel is not None:
            try:
                more, error = self._sequel(error), None
            except BaseException as raised:
                error = raised
        # The sequel refers to the caller's memory, which must be free to resize from here on.
        self._sequel = None
        if more is not None:
            self._follow([more], None)
        elif error is not None:
            self._fail(error)
        else:
            self._resolve(None)

    def _wait(self, timeout: float | None) -> bool:
        if self._process is not _process.current:
            raise ForkError
        deadline = deadline_after(timeout)
        seen = None
        while seen is not self._parts:
            seen = self._parts
            if not all(part._done or part._wait(time_left(deadline)) for part in seen):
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
