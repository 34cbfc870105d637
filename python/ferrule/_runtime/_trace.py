"""The timeline: marking calls, and gathering every process's events in the client.

A proc passes its events to its agent twice a second, so they outlive it. The agent keeps the newest
in a `Ring`, which the allocation's owner empties at the end. With the setting off none of this
runs: endpoints and runners choose their plain or their traced form when they are made.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from heapq import heappop, heappush
from itertools import count
from pickle import dumps
from struct import Struct
from threading import Lock, get_ident
from time import sleep, time_ns
from typing import Any, NamedTuple

from ferrule._errors import FerruleValueError, ResourceLimitError
from ferrule._future import is_settled, succeeded, wait_for
from ferrule._messaging import Address, Job, JobLocal, Link, control_of, job, on_job_start
from ferrule._serialize import pack
from ferrule._text import complain
from ferrule._threads import start_thread
from ferrule._timeline import CALL, FIELDS, TRACE, TRACE_EVENTS, Label, events

#: Follows the head of a message whose payload ends with the time of its sending. Unpickling stops
#: at the end of a pickle, so a receiver that is not tracing sees neither.
STAMPED = b"t"
STAMP = Struct("<Q")

_FLUSH_EVERY = 0.5
_BATCH = 2048
_CLOCK_SAMPLES = 5
#: Seconds to wait for another process's clock or events.
_PATIENCE = 5.0


class Batch(NamedTuple):
    """Events of one process."""

    process: str
    title: str
    #: The names of its threads.
    threads: dict[int, str]
    size: int
    #: The start of its last event, and what to add to its times for those of the holder's clock.
    newest: int
    shift: int
    pickled: bytes


class Ring:
    """The newest batches, up to `trace_events`."""

    def __init__(self) -> None:
        self._heap: list[tuple[int, int, Batch]] = []
        self._order, self._lock = count(), Lock()
        self._size = self._dropped = 0

    def add(self, batches: Iterable[Batch], dropped: int, limit: int, shift: int = 0) -> None:
        with self._lock:
            self._dropped += dropped
            for batch in batches:
                batch = batch._replace(shift=batch.shift + shift)
                heappush(self._heap, (batch.newest + batch.shift, next(self._order), batch))
                self._size += batch.size
            while self._size > limit:
                size = heappop(self._heap)[-1].size
                self._size, self._dropped = self._size - size, self._dropped + size

    def contents(self, empty: bool = False) -> tuple[list[Batch], int]:
        """The batches, and how many events were dropped."""
        with self._lock:
            found = [batch for _, _, batch in self._heap], self._dropped
            if empty:
                self._heap, self._size, self._dropped = [], 0, 0
            return found

    def pull(self, control: Link, limit: int) -> bool:
        """Adds another process's events, and says whether it answered. It blocks."""
        ahead = clock_offset(control)
        if ahead is None:
            return False
        reply = control.ask("traced_events")
        if wait_for(reply, _PATIENCE) and succeeded(reply):
            batches, dropped = reply.get()
            self.add(batches, dropped, limit, -ahead)
        return succeeded(reply)


def clock_offset(control: Link) -> int | None:
    """How far another process's clock is ahead, in nanoseconds. `None` if it does not answer."""
    samples = []
    for _ in range(_CLOCK_SAMPLES):
        before, reply = time_ns(), control.ask("clock")
        if not (wait_for(reply, _PATIENCE) and succeeded(reply)):
            return None
        samples.append((time_ns() - before, reply.get() - before))
    round_trip, elapsed = min(samples)
    # A reading that lies within the round trip is no evidence of any offset.
    return 0 if 0 <= elapsed <= round_trip else elapsed - round_trip // 2


class Recorder:
    """This process's part in the timeline."""

    def __init__(self, here: Job) -> None:
        self.ring = Ring()
        self.title = "client" if here.address.id == here.root.id else "process"
        #: Where the client writes, fixed at first use, since it may change its folder later.
        self.path = ""
        self._job, self._flushing = here, Lock()
        self._threads: dict[int, str] = {}
        self._offset: int | None = 0 if here.address.agent else None

    def start(self) -> None:
        if self.path:
            return
        path, here = os.path.abspath(TRACE.get()), self._job
        folder_is_usable = os.access(os.path.dirname(path), os.W_OK) and not os.path.isdir(path)
        if here.address.id == here.root.id and not folder_is_usable:
            raise FerruleValueError(
                f"The timeline cannot be written to {path}. Set trace (FERRULE_TRACE) to a file in "
                "a folder that exists."
            )
        self.path = path
        # Python 3.12 starts no thread at exit, where the events are collected anyway.
        with suppress(ResourceLimitError):
            start_thread("trace", self._flush_regularly)

    def _flush_regularly(self) -> None:
        while True:
            sleep(_FLUSH_EVERY)
            self.flush()

    def flush(self) -> None:
        """Passes this process's events on to its agent, or else to the client."""
        with self._flushing:
            limit, address, root = TRACE_EVENTS.get(), self._job.address, self._job.root
            self.ring.add(self._take_batches(min(_BATCH, -(-limit // 16))), 0, limit)
            if address.id == root.id:
                return
            batches, dropped = self.ring.contents(empty=True)
            if not batches:
                return
            agent = address.agent and Address.of_process(address.agent[0], address.host_id)
            holder = control_of(agent or root, "The holder of the timeline")
            if self._offset is None:
                self._offset = clock_offset(holder)
            wait_for(
                holder.ask("add_events", batches, dropped, limit, self._offset or 0), _PATIENCE
            )

    def _take_batches(self, size: int) -> list[Batch]:
        fields, batches = events[:], []
        del events[: len(fields)]
        names = {t.ident or 0: t.name.removeprefix("ferrule-") for t in threading.enumerate()}
        # A thread that has ended since the last flush still has events in this one.
        threads, self._threads = {**self._threads, **names}, names
        title = f"{self.title} on {os.uname().nodename}, pid {os.getpid()}"
        for at in range(0, len(fields), FIELDS * size):
            taken = fields[at : at + FIELDS * size]
            number, newest, pickled = len(taken) // FIELDS, taken[1 - FIELDS], dumps(taken, 5)
            batches.append(Batch(self._job.address.id, title, threads, number, newest, 0, pickled))
        return batches

    def collect_from(self, agents: Sequence[Link]) -> None:
        """Before these agents end. It blocks."""
        for agent in agents if self.path else ():
            if agent.address.node != self._job.address.node and not is_settled(agent.ended):
                self.ring.pull(control_of(agent.address, agent.name), TRACE_EVENTS.get())

    def hand_over(self) -> None:
        """Before a proc ends."""
        if self.path:
            self.flush()

    def finish(self, grace: float) -> None:
        self.hand_over()
        if self.path and self._job.address.id == self._job.root.id:
            try:
                write_ring(self.path, self.ring)
            except FerruleValueError as error:
                complain(f"ferrule: {error}")


def write_ring(path: str, ring: Ring) -> None:
    from ferrule._runtime._trace_file import write_trace

    batches, dropped = ring.contents()
    try:
        write_trace(path, batches, dropped)
    except OSError as error:
        raise FerruleValueError(f"The timeline cannot be written to {path}: {error}.") from None
    if dropped:
        complain(f"ferrule: {path} lacks the oldest {dropped:,} events (the setting trace_events).")


recorder = JobLocal(Recorder).get
# At the start, so that at exit it finishes after the allocations have handed over their events.
on_job_start(lambda: job().at_exit(recorder().finish))


def is_tracing() -> bool:
    """Whether the setting is on. If so, this process's events are collected from now on."""
    if not TRACE.get():
        return False
    recorder().start()
    return True


def stamper(name: str) -> Callable[[bytes], bytes]:
    """A function that records a call, and adds its time to the payload of a `STAMPED` message."""
    label, record, to_bytes = Label(CALL, name), events.extend, STAMP.pack

    def stamp(payload: bytes) -> bytes:
        now = time_ns()
        record((label, now, get_ident(), None))
        return payload + to_bytes(now)

    return stamp


def stamping_pack(name: str) -> Callable[[object, str], tuple[bytes, Any]]:
    """`pack` followed by `stamper`'s function, in one call."""
    label, record, to_bytes = Label(CALL, name), events.extend, STAMP.pack

    def pack_stamped(value: object, what: str) -> tuple[bytes, Any]:
        now = time_ns()
        payload, buffers = pack(value, what)
        record((label, now, get_ident(), None))
        return payload + to_bytes(now), buffers

    return pack_stamped
