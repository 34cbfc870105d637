"""What a sender does when its receiver's queue is full."""

from __future__ import annotations

from _thread import get_ident

from ferrule._errors import SendQueueFullError
from ferrule.actor._context import handling
from ferrule.actor._job import job
from ferrule.actor._settings import SEND_QUEUE_LIMIT, SEND_WINDOW

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from ferrule.actor._link import Link


def queue_limit() -> int:
    """An endpoint that waited for room could deadlock, so it gets more room and then an error."""
    return SEND_WINDOW.get() if _may_wait() else SEND_QUEUE_LIMIT.get()


def _may_wait() -> bool:
    return handling.get() is None and get_ident() != job().callback_thread


def make_room(links: Iterable[Link], size: int) -> None:
    """After a send was refused for a full queue: waits, or inside an endpoint raises."""
    limit, patient = queue_limit(), _may_wait()
    for link in links:
        queued = link.conn.queued
        if patient:
            link.conn.wait_for_room(size, limit)
        elif queued and queued + size > limit:
            raise SendQueueFullError(
                f"{queued} bytes are waiting for {link}, and {size} more "
                f"would pass the limit of {limit}. Nothing was sent. Wait for earlier calls to "
                "finish, or raise the setting send_queue_limit."
            )
