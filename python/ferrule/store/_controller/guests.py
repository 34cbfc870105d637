"""Clients of other jobs. The controller cannot dial them, so each sends it heartbeats."""

from __future__ import annotations

from ferrule._future import Future, deadline_after, time_left
from ferrule._messaging import job, new_id
from ferrule._native.channel import JOINED
from ferrule._threads import in_thread

#: Seconds for a guest that has joined to start its heartbeats.
_FIRST_HEARTBEAT = 60.0


def expect_guest() -> tuple[str, Future[None]]:
    """The inbox for a guest's heartbeats, and a future that is done once they end."""
    node, name = job().node, f"guest-{new_id()}"
    inbox = node.open_inbox(name)

    def watch() -> None:
        deadline: float | None = deadline_after(_FIRST_HEARTBEAT)
        while time_left(deadline) != 0:
            if notice := inbox.receive(time_left(deadline)):
                if notice[-1] != JOINED:
                    break
                deadline = None
        node.close_inbox(name, "the guest has left", False)

    return name, in_thread("store-guest", watch)
