"""The futures of calls. The thread or event loop that waits for one reads the socket itself."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Sequence
from itertools import count
from pickle import loads
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from ferrule._errors import (
    FerruleTimeoutError,
    FerruleValueError,
    ResourceLimitError,
    SerializationError,
)
from ferrule._future import (
    Future,
    deadline_after,
    error_of,
    is_settled,
    set_exception,
    set_result,
    time_left,
    wait_for,
)
from ferrule._messaging._address import Address
from ferrule._messaging._exits import ExitInfo
from ferrule._messaging._job import Job
from ferrule._native import channel
from ferrule._native.channel import DROPPED, RAISED, REPLY, Ticket
from ferrule._public import LazyModule
from ferrule._serialize import RaisedException, to_error

if TYPE_CHECKING:
    from ferrule._messaging import _awaiting
else:
    # It imports asyncio.
    _awaiting = LazyModule("ferrule._messaging._awaiting")

T = TypeVar("T")


class Callee(Protocol):
    """What a reply needs of the `Link` that its call went by."""

    job: Job
    address: Address
    name: str
    rank: int

    def exit_info(self) -> Future[ExitInfo]: ...


def _timed_out(links: Sequence[Callee], endpoint: str, timeout: float | None) -> Exception:
    who = ", ".join(map(str, links[:8])) + (f" and {len(links) - 8} more" if links[8:] else "")
    return FerruleTimeoutError(
        f"No answer to {endpoint} from {who} after {timeout} s. The call goes on: get() again "
        "to keep waiting. The proc mesh's status() shows what each actor is doing."
    )


def too_large(what: str, reason: bytes) -> ResourceLimitError:
    """The error for a DROPPED frame, whose payload is `reason`."""
    return ResourceLimitError(
        f"{what} was dropped in process {os.getpid()}: {str(reason, 'utf-8')}. Send less at once, "
        "or raise its limit on memory (ulimit -v)."
    )


def _inherited() -> Exception:
    return FerruleValueError(
        "This call was made before the process forked, so its answer goes to the parent. "
        "Call again from this process."
    )


def _awaited(future: Future[T], job: Job, tickets: Sequence[Ticket]) -> Generator[Any, None, T]:
    if is_settled(future) or job.forked:
        return Future.__await__(future)
    return _awaiting.awaited(future, job, tickets)


class Reply(Future[T]):
    """One actor's answer."""

    __slots__ = ("_endpoint", "_link", "_ticket", "_watched")

    def __init__(self, ticket: Ticket, link: Callee, endpoint: str) -> None:
        # Future.__init__ is spelled out, since this runs for every call.
        self._done = self._watched = False
        self._error = None
        self._callbacks = []
        self._ticket, self._link, self._endpoint = ticket, link, endpoint

    def get(self, timeout: float | None = None) -> T:
        if not self._done and not self._wait(timeout):
            raise _timed_out([self._link], self._endpoint, timeout)
        if self._error is not None:
            raise self._error
        return self._value

    def __await__(self) -> Generator[Any, None, T]:
        return _awaited(self, self._link.job, [self._ticket])

    def _wait(self, timeout: float | None) -> bool:
        if self._link.job.forked:
            raise _inherited()
        deadline = None if timeout is None else deadline_after(timeout)
        try:
            outcome = self._ticket.wait(timeout)
        except KeyboardInterrupt:
            self._link.job.note_interrupt()
            raise
        if outcome is None or self._done:
            return self._done
        kind, payload, buffers = outcome
        if kind == REPLY:
            try:
                value = loads(payload, buffers=buffers) if buffers else loads(payload)
            except Exception as cause:
                error = SerializationError(
                    f"Cannot unpickle the result of {self._endpoint} from {self._link}: {cause!r}"
                )
                error.__cause__ = cause
                set_exception(self, error)
                return True
            if not self._done:
                # set_result is spelled out, since this runs for every call.
                self._value = value
                self._done = True
                if self._callbacks:
                    self._run_callbacks()
        elif kind == RAISED:
            raised = RaisedException.from_bytes(payload)
            failure = to_error(raised, self._link.name, self._link.rank, self._endpoint)
            failure.proc_id = self._link.address.id
            set_exception(self, failure)
        elif kind == DROPPED:
            set_exception(self, too_large(f"The result of {self._endpoint}", payload))
        else:
            exit_info = self._link.exit_info()
            if wait_for(exit_info, time_left(deadline)):
                self._explain(exit_info)
        return self._done

    def unanswered(self) -> list[tuple[Any, str]]:
        """For `status()`: the link and the endpoint, unless the answer has come."""
        return [] if self._done or self._ticket.wait(0) else [(self._link, self._endpoint)]

    def _explain(self, exit_info: Future[ExitInfo]) -> None:
        if not self._done:
            link = self._link
            set_exception(self, exit_info.get().to_error(link.name, link.rank, link.address.id))

    def _watch(self) -> None:
        if self._link.job.forked:
            raise _inherited()
        if not self._watched:
            self._watched = True
            self._link.job.callbacks.watch(self._ticket, self._arrived)

    def _arrived(self) -> None:
        if not self._wait(0):
            self._link.exit_info().add_done_callback(self._explain)


class MeshReply(Future[T]):
    """Every actor's answer, or the first failure, since the others may be waiting on that actor."""

    __slots__ = ("_endpoint", "_finish", "_links", "_replies", "_tickets", "_watched")

    def __init__(
        self,
        tickets: list[Ticket],
        links: Sequence[Callee],
        endpoint: str,
        finish: Callable[[list[Any]], T],
    ) -> None:
        super().__init__()
        self._tickets, self._links, self._endpoint, self._finish = tickets, links, endpoint, finish
        self._replies: list[Reply[Any]] = [
            Reply(ticket, link, endpoint) for ticket, link in zip(tickets, links, strict=True)
        ]
        self._watched = False

    def get(self, timeout: float | None = None) -> T:
        if not self._done and not self._wait(timeout):
            late = [reply._link for reply in self._replies if not reply.done()]
            raise _timed_out(late, self._endpoint, timeout)
        return super().get()

    def __await__(self) -> Generator[Any, None, T]:
        return _awaited(self, self._links[0].job, self._tickets)

    def _wait(self, timeout: float | None) -> bool:
        if self._links[0].job.forked:
            raise _inherited()
        deadline = deadline_after(timeout)
        try:
            failed = channel.wait_all(self._tickets, timeout)
        except KeyboardInterrupt:
            self._links[0].job.note_interrupt()
            raise
        if failed is None:
            return self._done
        if failed >= 0:
            wait_for(self._replies[failed], time_left(deadline))
            self._conclude([self._replies[failed]])
        else:
            for reply in self._replies:
                wait_for(reply, 0)
            self._conclude(self._replies)
        return self._done

    def unanswered(self) -> list[tuple[Any, str]]:
        return [call for reply in self._replies for call in reply.unanswered()]

    def _conclude(self, replies: Sequence[Future[Any]]) -> None:
        """Settles this future from all the replies, or from just one if that has failed."""
        error = next((error_of(reply) for reply in replies if error_of(reply) is not None), None)
        if self._done or (error is None and replies is not self._replies):
            return
        if error is not None:
            set_exception(self, error)
            return
        try:
            value = self._finish([reply.get() for reply in replies])
        except Exception as problem:
            set_exception(self, problem)
        else:
            set_result(self, value)

    def _watch(self) -> None:
        if self._links[0].job.forked:
            raise _inherited()
        if self._watched:
            return
        self._watched = True
        arrivals = count(1)

        def arrived(reply: Future[Any]) -> None:
            last = next(arrivals) == len(self._replies)
            self._conclude(self._replies if last else [reply])

        for reply in self._replies:
            reply.add_done_callback(arrived)


def gather(replies: Sequence[Reply[Any]], finish: Callable[[list[Any]], T]) -> Future[T]:
    """One future for several of the runtime's own calls, none of which has been waited for."""
    tickets, links = [r._ticket for r in replies], [r._link for r in replies]
    return MeshReply(tickets, links, replies[0]._endpoint, finish)
