"""Recording events for the timeline. `_runtime/_trace.py` collects them from every process.

An event has four fields: a `Label`, its start in nanoseconds since the epoch, and two that depend
on the label's kind.

| Kind | Third field | Fourth field |
|---|---|---|
| `CALL`, a message that was sent | the sending thread | `None` |
| `RUN`, an endpoint that ran | its end | the start of its `CALL`, packed, if that is known |
| `SPAN`, any other work | its end | details to show |
"""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from ferrule._settings import Setting, count

CALL, RUN, SPAN = "call", "run", "span"


def _file(text: str) -> str:
    if text.lower() in ("0", "1", "true", "false", "on", "off", "yes", "no"):
        raise ValueError("use the name of the file to write, such as trace.json")
    return text


TRACE = Setting("trace", "", _file, "The file to which the client writes a timeline of the job.")
TRACE_EVENTS = Setting(
    "trace_events", 200_000, count, "The most events in a timeline. The oldest are dropped."
)


class Label(NamedTuple):
    """What many events share."""

    kind: str
    name: str
    #: The row to show it in.
    track: str = ""
    #: For a `RUN`: the id of the process that called.
    sender: str = ""


FIELDS = 4
#: A process that is in no job makes only spans, and nothing collects them. It stops at this many.
_MAX_UNCOLLECTED = 1 << 18

#: The fields of this process's events that have not been collected, one after another. Any thread
#: may `extend` it by one event. Tuples would cost the GC and the pickler far more.
events: list[Any] = []
os.register_at_fork(after_in_child=events.clear)


def record_span(name: str, track: str, start: int, end: int, details: dict[str, object]) -> None:
    if len(events) < FIELDS * _MAX_UNCOLLECTED:
        events.extend((Label(SPAN, name, track), start, end, details))
