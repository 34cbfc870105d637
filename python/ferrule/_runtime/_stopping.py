"""Stopping in order: first the messages already sent, then `__cleanup__`, then force."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ferrule._errors import SupervisionError
from ferrule._future import deadline_after, error_of, time_left, wait_all
from ferrule._messaging import Address, Link, open_links

# Messages that every actor understands, in place of an endpoint's name.
#: Is answered once the sender's earlier messages have been handled.
PING = "<ping>"
STOP = "<stop>"
#: Makes an idle actor look at the failures that wait for its `__supervise__`.
WAKE_UP = "<wake-up>"


def stop_actors(links: Sequence[Link]) -> Callable[[float | None], None]:
    """Asks actors to stop. The function returned waits, and raises what a `__cleanup__` raised."""
    replies = [link.ask(STOP) for link in links]

    def wait(timeout: float | None) -> None:
        wait_all(replies, timeout)
        for reply in replies:
            error = error_of(reply)
            if error is not None and not isinstance(error, SupervisionError):
                raise error

    return wait


def flush_messages(is_stopping: Callable[[Address], bool], grace: float) -> Callable[[], float]:
    """Pings each actor that this process has sent to, in the procs that are stopping.

    The function returned waits until those actors have handled all that was sent before, and gives
    the seconds of `grace` that are left for cleaning up.
    """
    deadline = deadline_after(grace)
    links = [link for link in open_links() if not link.is_port]
    pings = [link.ask(PING) for link in links if is_stopping(link.address)]

    def wait() -> float:
        wait_all(pings, grace)
        return max(time_left(deadline), min(grace, 1.0))

    return wait
