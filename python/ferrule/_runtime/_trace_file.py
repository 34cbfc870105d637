"""Writing a job's events in Chrome's JSON trace format, which Perfetto opens."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pickle import loads
from struct import unpack
from typing import Any, Protocol

from ferrule._text import plain
from ferrule._timeline import CALL, FIELDS, RUN

#: Slices in one row must not overlap, so a track has as many rows as it needs, up to this. What
#: finds no room is drawn without its length, in one more row.
_MAX_ROWS = 16
_MAX_TEXT = 200


class Events(Protocol):
    """What is needed of a `Batch`."""

    @property
    def process(self) -> str: ...
    @property
    def title(self) -> str: ...
    @property
    def threads(self) -> dict[int, str]: ...
    @property
    def shift(self) -> int: ...
    @property
    def pickled(self) -> bytes: ...


class _Slice:
    __slots__ = ("caller", "details", "end", "kind", "name", "pid", "start", "tid", "track")

    def __init__(self, kind: str, name: str, pid: int, track: str, start: int, end: int) -> None:
        self.kind, self.name, self.pid, self.track = kind, name, pid, track
        self.start, self.end, self.tid = start, max(start + 1, end), 0
        self.details: dict[str, object] = {}
        self.caller: _Slice | None = None


def _text(value: str) -> str:
    return plain(value[:_MAX_TEXT])


def _slices(batches: Sequence[Events], pids: dict[str, int]) -> list[_Slice]:
    slices, runs = [], []
    calls: dict[tuple[str, int], _Slice] = {}
    for batch in batches:
        pid, shift = pids[batch.process], batch.shift
        fields = iter(loads(batch.pickled))
        for label, start, third, fourth in zip(*[fields] * FIELDS, strict=True):
            if label.kind == CALL:
                track = f"calls from {batch.threads.get(third, 'a thread')}"
                drawn = _Slice(CALL, label.name, pid, track, start + shift, 0)
                calls[batch.process, start] = drawn
            else:
                drawn = _Slice(
                    label.kind, label.name, pid, label.track, start + shift, third + shift
                )
                if label.kind != RUN:
                    drawn.details = fourth
                elif label.sender:
                    runs.append((drawn, (label.sender, unpack("<Q", fourth)[0])))
            slices.append(drawn)
    for run, key in runs:
        if (call := calls.get(key)) is not None:
            # Two hosts' clocks agree only to within a round trip, and an arrow must point forward.
            run.start = max(run.start, call.start + 1)
            run.caller, run.end = call, max(run.end, run.start + 1)
            call.end = max(call.end, run.end)
    return sorted(slices, key=lambda drawn: drawn.start)


def _assign_rows(slices: list[_Slice]) -> dict[tuple[int, str, int], int]:
    """Sets each `tid`, and returns them by process, track and row."""
    ends: dict[tuple[int, str], list[int]] = {}
    tids: dict[tuple[int, str, int], int] = {}
    for drawn in slices:
        rows = ends.setdefault((drawn.pid, drawn.track), [])
        row = next((row for row, end in enumerate(rows) if end <= drawn.start), len(rows))
        if row < _MAX_ROWS:
            rows[row : row + 1] = [drawn.end]
        else:
            drawn.details = {**drawn.details, "microseconds": (drawn.end - drawn.start) / 1000}
            drawn.end = drawn.start
        drawn.tid = tids.setdefault((drawn.pid, drawn.track, row), len(tids) + (1 << 20))
    return tids


def _trace_events(batches: Sequence[Events]) -> Iterator[dict[str, Any]]:
    # Processes on different hosts may have the same pid, so these are numbered afresh.
    titles = {batch.process: batch.title for batch in batches}
    pids = {process: pid for pid, process in enumerate(sorted(titles, key=titles.__getitem__), 1)}
    slices = _slices(batches, pids)
    for process, pid in pids.items():
        yield {
            "ph": "M",
            "name": "process_name",
            "pid": pid,
            "args": {"name": _text(titles[process])},
        }
    for (pid, track, row), tid in _assign_rows(slices).items():
        name = _text(track) + (f" ({row + 1})" if row else "")
        yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}
    origin = slices[0].start if slices else 0

    def place(drawn: _Slice) -> dict[str, Any]:
        return {"pid": drawn.pid, "tid": drawn.tid, "ts": (drawn.start - origin) / 1000}

    for number, drawn in enumerate(slices):
        event = {"ph": "X", "cat": drawn.kind, "name": _text(drawn.name), **place(drawn)}
        event["dur"] = (drawn.end - drawn.start) / 1000
        if drawn.details:
            event["args"] = {
                key: _text(value) if isinstance(value, str) else value
                for key, value in drawn.details.items()
            }
        yield event
        if drawn.caller is not None:
            arrow = {"cat": "flow", "name": "call", "id": number}
            yield {"ph": "s", **arrow, **place(drawn.caller)}
            yield {"ph": "f", "bp": "e", **arrow, **place(drawn)}


def write_trace(path: str, batches: Sequence[Events], dropped: int) -> None:
    """Replaces the file at once, so a reader never sees half of one.

    Raises:
        OSError: It cannot be written.
    """
    document = {
        "traceEvents": list(_trace_events(batches)),
        "displayTimeUnit": "ms",
        "otherData": {"dropped_events": dropped},
    }
    path = os.path.realpath(path)
    # A pipe or a device must not be replaced by a file.
    is_special = os.path.exists(path) and not os.path.isfile(path)
    partial = path if is_special else f"{path}.{os.getpid()}.partial"
    try:
        with open(partial, "w") as file:
            file.write(json.dumps(document, separators=(",", ":")))
        os.replace(partial, path)
    finally:
        if not is_special:
            with suppress(FileNotFoundError):
                os.remove(partial)
