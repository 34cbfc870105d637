"""What a store's client gives `ferrule status` and the timeline."""

from __future__ import annotations

from weakref import ref

from ferrule._runtime import is_tracing, status_sections
from ferrule._timeline import record_span
from ferrule.store._client.connection import Client
from ferrule.store._tracker import LatencyTracker, Record, active


class _TimelineRecords(list[Record]):
    """Passes each phase on, and keeps none."""

    def append(self, phase: Record) -> None:
        start = round(phase.start * 1e9)
        details: dict[str, object] = {"key": phase.key, "round_trips": phase.round_trips}
        if phase.bytes:
            details.update(bytes=phase.bytes, backend=phase.backend)
        end = start + round(phase.seconds * 1e9) - _ROUNDING
        record_span(f"{phase.operation}: {phase.phase}", "store", start, end, details)


#: Nanoseconds by which a phase is shortened, so that rounding cannot make it overlap the next.
_ROUNDING = 500
_to_timeline = LatencyTracker()
_to_timeline.records = _TimelineRecords()


def observe(client: Client) -> None:
    """Call it for a new client, before its first call."""
    alive = ref(client)
    status_sections.get()[f"store client {client.name}"] = lambda: {
        key: getattr(alive(), key, 0) for key in ("bytes_written", "bytes_read")
    }
    if is_tracing() and _to_timeline not in active:
        active.append(_to_timeline)
