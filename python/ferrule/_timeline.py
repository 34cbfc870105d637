"""Recording events for the timeline. `_runtime/_trace.py` collects them from every process.

An event is a plain tuple, since one is made for every call: a `Label`, its start in nanoseconds
since the epoch, and two fields that depend on the label's kind.

| Kind | Third field | Fourth field |
|---|---|---|
| `CALL`, a message that was sent | the sending thread | `None` |
| `RUN`, an endpoint that ran | its end | the start of its `CALL`, packed, if that is known |
| `SPAN`, any other work | its end | details to show |
"""

from __future__ import annotations

import os
from collections import deque
from typing import Any, NamedTuple, TypeAlias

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


Event: TypeAlias = tuple[Label, int, int, Any]

#: More than a process can record between two collections. It bounds one that is in no job, and so
#: is never collected.
_MAX_UNCOLLECTED = 1 << 20

_events: list[deque[Event]] = []


def events() -> deque[Event]:
    """This process's events that have not been collected. Any thread may append."""
    if not _events:
        _events.append(deque(maxlen=_MAX_UNCOLLECTED))
    return _events[0]


def record_span(name: str, track: str, start: int, end: int, details: dict[str, object]) -> None:
    events().append((Label(SPAN, name, track), start, end, details))


def _forget_parents_events() -> None:
    for inherited in _events:
        inherited.clear()


os.register_at_fork(after_in_child=_forget_parents_events)
