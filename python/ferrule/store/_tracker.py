"""Where the time of each put and get went."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from itertools import count
from threading import Lock
from time import perf_counter, time
from typing import Any, NamedTuple

#: The trackers that are on. While it is empty no clock is read and no record made.
active: list[LatencyTracker] = []
_calls = count(1)
_lock = Lock()


class Record(NamedTuple):
    """One phase of one call.

    Attributes:
        operation: The function that was called, such as "put" or "get_state_dict".
        key: Its key, or how many keys it had.
        phase: "planning", "metadata", "allocation", "transfer" or "commit".
        start: Seconds since the epoch.
        seconds: How long the phase took.
        bytes: The value's bytes that were moved or allocated.
        backend: What moved them: "shm", "view", or a buffer backend. Several are joined by "+".
        message_bytes: The size of the actor messages sent and received.
        round_trips: The number of replies waited for.
        call: With `pid`, the same for all phases of one call.
        pid: The process that made the call.
    """

    operation: str
    key: str
    phase: str
    start: float
    seconds: float
    bytes: int
    backend: str
    message_bytes: int
    round_trips: int
    call: int
    pid: int

    @property
    def gbps(self) -> float:
        """The phase's bytes over its time, in gigabytes a second."""
        return _rate(self.bytes, self.seconds)


def _rate(nbytes: int, seconds: float) -> float:
    return nbytes / seconds / 1e9 if seconds > 0 else 0.0


class LatencyTracker:
    """Records the puts and gets that any thread of this process starts within a `with` block.

    Args:
        records: Records to start with. `LatencyTracker(a.records + b.records)` joins those of
            several procs.

    Attributes:
        records: One `Record` for each phase of each call.

    Example:
        with store.LatencyTracker() as tracker:
            store.put("weights", weights).get()
        print(tracker.summary())
    """

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.records = list(records)

    def __enter__(self) -> LatencyTracker:
        active.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        if self in active:
            active.remove(self)

    def summary(self) -> str:
        """Sums up the records.

        Returns:
            A table with one line for each operation, phase and backend.
        """
        groups: dict[tuple[str, str, str], list[Record]] = {}
        for record in self.records:
            groups.setdefault((record.operation, record.phase, record.backend), []).append(record)
        rows = [("operation", "phase", "backend", "count", "total ms", "max ms", "bytes", "GB/s")]
        for names, records in sorted(groups.items(), key=lambda group: group[0][0]):
            seconds, nbytes = sum(r.seconds for r in records), sum(r.bytes for r in records)
            times = f"{seconds * 1e3:.3f}", f"{max(r.seconds for r in records) * 1e3:.3f}"
            moved = (f"{nbytes:,}", f"{_rate(nbytes, seconds):.2f}") if nbytes else ("", "")
            rows.append((*names, str(len(records)), *times, *moved))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        pads = [str.ljust] * 3 + [str.rjust] * 5
        cells = (zip(pads, row, widths, strict=True) for row in rows)
        return "\n".join("  ".join(pad(text, n) for pad, text, n in row).rstrip() for row in cells)

    __str__ = summary

    def export_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the records in Chrome's JSON trace format, which Perfetto opens.

        Args:
            path: The file to write.

        Raises:
            OSError: The file cannot be written.
        """
        import json

        calls: dict[tuple[int, int], list[Record]] = {}
        for record in sorted(self.records, key=lambda record: record.start):
            calls.setdefault((record.pid, record.call), []).append(record)
        origin = min((record.start for record in self.records), default=0.0)
        lanes: dict[int, list[float]] = {}
        events = [
            event
            for (pid, _), phases in calls.items()
            for event in _events(phases, origin, lanes.setdefault(pid, []))
        ]
        with open(path, "w") as file:
            json.dump({"traceEvents": events, "displayTimeUnit": "ms"}, file)


def _events(phases: list[Record], origin: float, lanes: list[float]) -> list[dict[str, Any]]:
    """Slices on one track must nest. So each call takes a track that is free, and its phases end
    where the next begins, in whole microseconds, which no rounding can make overlap."""
    first, last = phases[0], phases[-1]
    times = [*(phase.start for phase in phases), last.start + last.seconds]
    edges = [round((moment - origin) * 1e6) for moment in times]
    lane = next((lane for lane, end in enumerate(lanes) if end <= edges[0]), len(lanes))
    lanes[lane : lane + 1] = [edges[-1]]

    def event(name: str, start: int, end: int, args: dict[str, object]) -> dict[str, Any]:
        place = {"pid": first.pid, "tid": lane + 1, "ts": start, "dur": end - start}
        return {"name": name, "cat": first.operation, "ph": "X", **place, "args": args}

    events = [event(f"{first.operation} {first.key}", edges[0], edges[-1], {})]
    for phase, start, end in zip(phases, edges, edges[1:], strict=False):
        events.append(event(phase.phase, start, end, {**phase._asdict(), "GB/s": phase.gbps}))
    return events


class Trace:
    """The stopwatch of one call. Each phase begins where the last one ended."""

    def __init__(self, operation: str, keys: Sequence[str]) -> None:
        self._trackers, self._operation = list(dict.fromkeys(active)), operation
        self._key = keys[0] if len(keys) == 1 else f"{len(keys)} keys"
        with _lock:
            self._call = next(_calls)
        self._since = perf_counter()
        self._epoch = time() - self._since
        self.message_bytes = self.round_trips = 0

    def end(self, phase: str, nbytes: int = 0, backend: str = "", ago: float = 0.0) -> None:
        """`ago` leaves that many of the last seconds to the next phase."""
        start = self._since
        self._since = max(start, perf_counter() - ago)
        record = Record(
            self._operation,
            self._key,
            phase,
            self._epoch + start,
            self._since - start,
            nbytes,
            backend,
            self.message_bytes,
            self.round_trips,
            self._call,
            os.getpid(),
        )
        self.message_bytes = self.round_trips = 0
        for tracker in self._trackers:
            tracker.records.append(record)
