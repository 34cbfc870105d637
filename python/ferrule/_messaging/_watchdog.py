"""A deadline for calls to the runtime's own services, whose process may be suspended.

Such a call may rightly take long, as when it waits for procs to stop. So it is not the call that
is timed, but a ping to the same process.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ferrule._errors import ResourceLimitError
from ferrule._future import Future
from ferrule._messaging._address import Gate
from ferrule._messaging._settings import HOST_TIMEOUT
from ferrule._threads import call_later

_TICK = 0.5


def watch_reply(
    reply: Future[Any],
    gate: Gate | None,
    ping: Callable[[], Future[Any]],
    give_up: Callable[[str], None],
) -> None:
    """Calls `give_up(reason)` if a `ping()` goes unanswered for `host_timeout` before `reply`."""
    timeout = HOST_TIMEOUT.get()

    # Ticks are counted, not seconds, so the time that this process is suspended does not count.
    def tick(pinged: Future[Any] | None, silent_ticks: int) -> None:
        if reply.done():
            return
        if pinged is None or pinged.done():
            pinged, silent_ticks = ping(), 0
        elif (silent_ticks := silent_ticks + 1) * _TICK >= timeout:
            give_up(
                f"its process has not answered for {timeout:g} s (the setting host_timeout), so it "
                "is suspended or starved"
            )
            return
        call_later(_TICK, lambda: tick(pinged, silent_ticks))

    def begin(_: object = None) -> None:
        # With no thread to spare the call still goes out, without its deadline.
        with suppress(ResourceLimitError):
            call_later(_TICK, lambda: tick(None, 0))

    if gate is None:
        begin()
    else:
        gate.add_done_callback(begin)
