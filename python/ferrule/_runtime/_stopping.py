"""Stopping in order: first the messages already sent, then `__cleanup__`, then force."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from time import monotonic

from ferrule._errors import (
    FerruleTimeoutError,
    FerruleValueError,
    StopWarning,
    SupervisionError,
    UnreachableError,
)
from ferrule._future import (
    Future,
    deadline_after,
    error_of,
    is_settled,
    succeeded,
    time_left,
    wait_all,
    wait_for,
)
from ferrule._messaging import PING, STOP_TIMEOUT, Address, Link, control_of, open_links
from ferrule._text import printable

# Messages that every actor understands, in place of an endpoint's name.
STOP = "<stop>"
#: Makes an idle actor look at the failures that wait for its `__supervise__`.
WAKE_UP = "<wake-up>"


#: Seconds that `stop()` waits for an actor's `__init__`, if `stop_timeout` is not longer.
_INIT_PATIENCE = 30.0
#: Seconds to wait for a proc to say what an actor is doing.
_DESCRIBE_TIMEOUT = 2.0
_MAX_NAMED = 8


def check_timeout(timeout: object) -> None:
    if timeout is not None and not (isinstance(timeout, (int, float)) and 0 <= timeout < 1e9):
        raise FerruleValueError(f"timeout must be None or seconds from 0 up, not {timeout!r}.")


def _listing(head: str, lines: Sequence[str]) -> str:
    more = [f"and {len(lines) - _MAX_NAMED} more"] if lines[_MAX_NAMED:] else []
    return "\n  ".join([head, *"\n".join([*lines[:_MAX_NAMED], *more]).split("\n")])


def warn_of_losses(losses: Sequence[str]) -> None:
    """A warning and no error, since stopping an actor that loops for ever is an ordinary thing."""
    if losses:
        text = _listing("Stopping cut this short:", losses)
        # No line of the user's is on this thread's stack, so none is shown.
        text = "\n".join(map(printable, text.split("\n")))
        warnings.warn_explicit(text, StopWarning, "ferrule", 0, module="ferrule.actor")


def _describe(links: Sequence[Link]) -> list[tuple[bool, str]]:
    """For each actor: whether it is still starting, and what it is doing."""
    asked = [control_of(link.address, link.name).ask("describe", link.inbox) for link in links]
    wait_all(asked, _DESCRIBE_TIMEOUT)
    answers = [reply.get() if succeeded(reply) else (False, "no answer") for reply in asked]
    return [
        (starting, f"rank {link.rank}: {text}")
        for link, (starting, text) in zip(links, answers, strict=True)
    ]


def stop_actors(links: Sequence[Link]) -> Callable[[float | None], None]:
    """Asks actors to stop. The function returned waits, and reports as `ActorMesh.stop` says."""
    replies = {link: link.ask(STOP) for link in links}

    def late() -> list[Link]:
        return [link for link, reply in replies.items() if not is_settled(reply)]

    def wait(timeout: float | None) -> None:
        losses = []
        patience = max(_INIT_PATIENCE, STOP_TIMEOUT.get()) if timeout is None else timeout
        if not wait_all(replies.values(), patience):
            waiting = late()
            described = _describe(waiting)
            if timeout is not None:
                head = f"After {timeout:g} s these have not stopped. Stop their procs to end them:"
                raise FerruleTimeoutError(_listing(head, [text for _, text in described]))
            for link, (starting, text) in zip(waiting, described, strict=True):
                if starting:
                    losses.append(f"{text}\nIt stops when it has started, or with its proc.")
                else:
                    wait_for(replies[link])
        for link, reply in replies.items():
            error = error_of(reply)
            is_gone = isinstance(error, SupervisionError) and type(error) is not UnreachableError
            if error is not None and not is_gone:
                raise error
            if succeeded(reply):
                losses += [f"{link} {loss}" for loss in reply.get()]
        warn_of_losses(losses)

    return wait


def stop_children(stops: Iterable[Callable[[], Future[None]]]) -> list[str]:
    """Stops the meshes that an actor owns, and describes each stop that failed."""
    stopping = [stop() for stop in stops]
    # With a limit, since a child may be waiting for this actor, which reads no more messages.
    all_stopped = wait_all(stopping, 2 * STOP_TIMEOUT.get())
    errors = [error for error in map(error_of, stopping) if error is not None]
    losses = [f"stopped what it had spawned, and that failed: {error}" for error in errors]
    return losses if all_stopped else [*losses, "gave up waiting for what it had spawned to stop"]


def describe_losses(dropped: int, cancelled: Sequence[str]) -> list[str]:
    """For an actor's broadcasts: how many never began, and the endpoint of each cancelled one."""
    losses = [
        f"cancelled {number} broadcasts of {endpoint} that were still running"
        for endpoint, number in Counter(cancelled).items()
    ]
    if dropped:
        losses.append(f"did not run {dropped} broadcasts that came after the request to stop")
    return losses


def flush_messages(
    is_stopping: Callable[[Address], bool], grace: float
) -> Callable[[], tuple[float, float]]:
    """Pings each actor that this process has sent to, in the procs that are stopping.

    The function returned waits until those actors have handled all that was sent before, and gives
    the seconds of `grace` that are left for cleaning up, and the seconds that have passed.
    """
    start, deadline = monotonic(), deadline_after(grace)
    links = [link for link in open_links() if not link.is_port]
    pings = [link.ask(PING) for link in links if is_stopping(link.address)]

    def wait() -> tuple[float, float]:
        wait_all(pings, grace)
        return max(time_left(deadline), min(grace, 1.0)), monotonic() - start

    return wait
