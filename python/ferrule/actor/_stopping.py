"""Stopping in order: first the messages already sent, then `__cleanup__`, then force."""

from __future__ import annotations

from time import monotonic

from ferrule._errors import SupervisionError
from ferrule.actor._job import job
from ferrule.actor._settings import STOP_TIMEOUT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from typing import Any

    from ferrule._future import Future
    from ferrule.actor._job import Address
    from ferrule.actor._link import Link

# Messages that every actor understands.
PING = "<ping>"
STOP = "<stop>"
CHORES = "<chores>"

_AFTER_INTERRUPT = 0.2


def grace_period(cause: BaseException | None = None) -> float:
    """Whoever has just pressed Ctrl-C wants the prompt back, not the running calls' results."""
    if isinstance(cause, KeyboardInterrupt) or monotonic() - job().interrupted_at < 1:
        return _AFTER_INTERRUPT
    return STOP_TIMEOUT.get()


def settle(futures: Iterable[Future[Any]], timeout: float | None) -> None:
    """Waits for all, within one deadline, and minds no failure."""
    deadline = None if timeout is None else monotonic() + timeout
    for future in futures:
        if not future._done:
            future._wait(None if deadline is None else max(0.0, deadline - monotonic()))


def stop_actors(links: Sequence[Link]) -> Callable[[float | None], None]:
    """Asks now. The function returned waits, and raises what a `__cleanup__` raised."""
    replies = [link.ask(STOP) for link in links]

    def wait(timeout: float | None) -> None:
        settle(replies, timeout)
        for reply in replies:
            if reply._error is not None and not isinstance(reply._error, SupervisionError):
                raise reply._error

    return wait


def flush_messages(is_stopping: Callable[[Address], bool], grace: float) -> Callable[[], float]:
    """Marks the end of what this process has sent to some procs. The function returned waits
    until their actors have got that far, and gives the time that is left for cleaning up."""
    start = monotonic()
    links = [link for link in list(job().links.values()) if not link.is_port]
    pings = [link.ask(PING) for link in links if is_stopping(link.address)]

    def wait() -> float:
        settle(pings, grace)
        return max(grace - (monotonic() - start), min(grace, 1.0))

    return wait
