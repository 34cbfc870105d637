"""What a sender does when its receiver's queue is full."""

from __future__ import annotations

from collections.abc import Iterable

from ferrule._errors import SendQueueFullError
from ferrule._messaging._context import handling
from ferrule._messaging._job import job
from ferrule._messaging._link import Link
from ferrule._messaging._settings import SEND_QUEUE_LIMIT, SEND_WINDOW


def queue_limit() -> int:
    """The bytes that the running code may queue for one receiver.

    Code that may block gets a small window. An endpoint that blocked could deadlock with its
    receiver, so it gets a larger limit, and then an error.
    """
    return SEND_WINDOW.get() if may_block() else SEND_QUEUE_LIMIT.get()


def may_block() -> bool:
    return handling.get() is None and not job().callbacks.is_current()


def apply_backpressure(links: Iterable[Link], size: int) -> None:
    """After a full queue refused `size` bytes: waits for room, or raises if it may not block."""
    limit, waits = queue_limit(), may_block()
    for link in links:
        queued = link.conn.queued
        if waits:
            link.conn.wait_for_room(size, limit)
        elif queued and queued + size > limit:
            raise queue_full(link, queued, size)


def queue_full(link: Link, queued: int, size: int) -> SendQueueFullError:
    return SendQueueFullError(
        f"{queued} bytes are waiting for {link}, and {size} more "
        f"would pass the limit of {queue_limit()}. Nothing was sent. Wait for earlier calls to "
        "finish, or raise the setting send_queue_limit."
    )
