"""The futures of calls. The thread or event loop that waits for one reads the socket itself."""

from __future__ import annotations

from _pickle import loads
from itertools import count
from time import monotonic

from ferrule._errors import FerruleTimeoutError, FerruleValueError, SerializationError
from ferrule._future import Future
from ferrule._hints import TypeVar
from ferrule._native.channel import RAISED, REPLY, wait_all
from ferrule.actor._raised import to_error

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Generator, Sequence
    from typing import Any

    from ferrule._native.channel import Ticket
    from ferrule.actor._job import Job
    from ferrule.actor._link import Link

T = TypeVar("T")


def _left(timeout: float | None, start: float) -> float | None:
    return None if timeout is None else max(0.0, timeout - (monotonic() - start))


def _timed_out(links: Sequence[Link], endpoint: str, timeout: float | None) -> Exception:
    who = ", ".join(map(str, links[:8])) + (f" and {len(links) - 8} more" if links[8:] else "")
    return FerruleTimeoutError(
        f"No answer to {endpoint} from {who} after {timeout} s. The call goes on: get() again "
        "to keep waiting. The proc mesh's status() shows what each actor is doing."
    )


def _inherited() -> Exception:
    return FerruleValueError(
        "This call was made before the process forked, so its answer goes to the parent. "
        "Call again from this process."
    )


def _awaited(future: Future[T], job: Job, tickets: Sequence[Ticket]) -> Generator[Any, None, T]:
    if future._done or job.forked:
        return Future.__await__(future)
    from ferrule.actor._awaiting import awaited

    return awaited(future, job, tickets)


class Reply(Future[T]):
    """One actor's answer."""

    __slots__ = ("_endpoint", "_link", "_ticket", "_watched")

    def __init__(self, ticket: Ticket, link: Link, endpoint: str) -> None:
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
        start = monotonic() if timeout else 0.0
        try:
            outcome = self._ticket.wait(timeout)
        except KeyboardInterrupt:
            self._link.job.interrupted_at = monotonic()
            raise
        if outcome is None or self._done:
            return self._done
        kind, payload, buffers = outcome
        if kind == REPLY:
            try:
                value = loads(payload, buffers=buffers)
            except Exception as cause:
                error = SerializationError(
                    f"Cannot unpickle the result of {self._endpoint} from {self._link}: {cause!r}"
                )
                error.__cause__ = cause
                self._fail(error)
                return True
            if not self._done:
                self._value = value
                self._done = True
                if self._callbacks:
                    self._run_callbacks()
        elif kind == RAISED:
            self._fail(to_error(loads(payload), self._link.name, self._link.rank, self._endpoint))
        else:
            fate = self._link.fate()
            if fate._done or fate._wait(_left(timeout, start)):
                self._explain(fate)
        return self._done

    def _explain(self, fate: Future[dict[str, Any]]) -> None:
        if not self._done:
            self._fail(self._link.error(fate._value))

    def _watch(self) -> None:
        if self._link.job.forked:
            raise _inherited()
        if not self._watched:
            self._watched = True
            self._link.job.watch(self._ticket, self._arrived)

    def _arrived(self) -> None:
        if not self._wait(0):
            self._link.fate().add_done_callback(self._explain)


class MeshReply(Future[T]):
    """Every actor's answer, or the first failure: the others may be stuck waiting for that one."""

    __slots__ = ("_endpoint", "_finish", "_links", "_replies", "_tickets", "_watched")

    def __init__(
        self,
        tickets: list[Ticket],
        links: Sequence[Link],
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
        start = monotonic() if timeout else 0.0
        try:
            failed = wait_all(self._tickets, timeout)
        except KeyboardInterrupt:
            self._links[0].job.interrupted_at = monotonic()
            raise
        if failed is None:
            return self._done
        if failed >= 0:
            self._replies[failed]._wait(_left(timeout, start))
            self._conclude([self._replies[failed]])
        else:
            for reply in self._replies:
                reply._wait(0)
            self._conclude(self._replies)
        return self._done

    def _conclude(self, replies: Sequence[Future[Any]]) -> None:
        """`replies` is all of them, with results, or one that may have failed."""
        error = next((reply._error for reply in replies if reply._error is not None), None)
        if self._done or (error is None and replies is not self._replies):
            return
        if error is not None:
            self._fail(error)
            return
        try:
            value = self._finish([reply._value for reply in replies])
        except Exception as problem:
            self._fail(problem)
        else:
            self._resolve(value)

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
