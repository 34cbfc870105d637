"""Clients of other jobs. The controller cannot dial them, so each sends it heartbeats."""

from __future__ import annotations

from ferrule._future import Future, deadline_after, time_left
from ferrule._messaging import job
from ferrule._native.channel import JOINED
from ferrule._threads import in_thread

#: Seconds for a guest to start its heartbeats, once it has joined or the controller has restarted.
_FIRST_HEARTBEAT = 60.0


def guest_inbox(session: int) -> str:
    return f"guest-{session}"


def guest_ended(session: int) -> Future[None]:
    """Done once that guest's heartbeats end, or if they do not begin."""
    node, name = job().node, guest_inbox(session)
    inbox = node.open_inbox(name)

    def watch() -> None:
        deadline: float | None = deadline_after(_FIRST_HEARTBEAT)
        while time_left(deadline) != 0:
            if notice := inbox.receive(time_left(deadline)):
                if notice[-1] != JOINED:
                    break
                deadline = None
        node.close_inbox(name, "the guest has left", False)

    return in_thread("store-guest", watch)
