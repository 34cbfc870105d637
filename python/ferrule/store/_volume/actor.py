"""The volume's actor.

Clients on its host map that memory, and others reach it through buffers. Either way the volume's
Python takes no part in a transfer. The threads of its `SegmentServer` share `_segments` with the
actor's thread, under `_lock`.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import partial
from threading import Lock
from typing import Any, NamedTuple, cast

from ferrule._future import Future, error_of, wait_all
from ferrule._host_memory import headroom
from ferrule._messaging import advertise, job
from ferrule._native import segment
from ferrule._native.tensor import View, describe
from ferrule._threads import in_thread, start_thread
from ferrule.actor import Actor, Port, ProcMesh, context, current_rank, endpoint, this_proc
from ferrule.buffer import RDMABuffer, host_id
from ferrule.store._errors import amount
from ferrule.store._protocol import Location
from ferrule.store._volume.changes import Comparison, compare
from ferrule.store._volume.copying import copy_slots
from ferrule.store._volume.sharing import SegmentServer, map_segment

#: Other processes take memory too, so the host is asked again after this many bytes.
_STEP = 256 << 20


class VolumeInfo(NamedTuple):
    """What clients and the controller know of a volume."""

    actor: Volume
    proc: ProcMesh
    #: Its host's name within the job.
    job_host: str
    rank: int
    hostname: str
    pid: int
    #: Equal for processes that can share memory.
    host: str
    user: int
    #: Where clients fetch the descriptors of its segments.
    socket: str
    #: The actor's id, which a restart keeps, and how many there have been.
    id: str
    restarts: int
    #: Its proc's id. Procs that are threads share a pid, but not this.
    process: str

    @property
    def name(self) -> str:
        return f"volume {self.rank} (pid {self.pid} on {self.hostname})"


class Volume(Actor):
    def __init__(self, controller: Any) -> None:
        """A volume whose proc has been restarted tells `controller` that it is back, and empty."""
        #: By segment: its descriptor and size.
        self._segments: dict[int, tuple[int, int]] = {}
        self._buffers: dict[int, RDMABuffer] = {}
        #: The segments that `changes` has mapped.
        self._views: dict[int, View] = {}
        self._lock = Lock()
        self._server = SegmentServer(self._duplicate)
        #: A request to make a segment with a lower id is from a controller that has died.
        self._first_segment = 0
        if context().actor_instance.restarts:
            controller.note_restart.call_one(self._info())

    def _duplicate(self, id: int) -> int:
        with self._lock:
            return os.dup(self._segments[id][0])

    @endpoint
    def describe(self) -> VolumeInfo:
        return self._info()

    def _info(self) -> VolumeInfo:
        instance = context().actor_instance
        return VolumeInfo(
            actor=cast(Volume, instance.mesh),
            proc=this_proc(),
            job_host=job().address.host_id,
            rank=current_rank().rank,
            hostname=os.uname().nodename,
            pid=os.getpid(),
            host=host_id(),
            user=os.geteuid(),
            socket=self._server.name,
            id=str(instance.actor_id),
            restarts=instance.restarts,
            process=instance.proc_id,
        )

    @endpoint
    def retain(self, needed: list[int], first: int) -> tuple[VolumeInfo, set[int]]:
        """For a new controller, whose own segments begin at `first`: frees the earlier ones that
        are not `needed`, and says which it has. Views and gets may still be using any of them."""
        self._first_segment = max(first, self._first_segment)
        unneeded = self._segments.keys() - set(needed)
        self._free({id: False for id in unneeded if id < first})
        return self._info(), set(self._segments)

    @endpoint(explicit_response_port=True)
    def copy_from(
        self, port: Port[None], source: VolumeInfo, copies: list[tuple[Location, Location, int]]
    ) -> None:
        """Fills slots of this volume from `source`, on a thread of its own. See `copy_slots`."""
        ids = {new.segment for _, new, _ in copies}
        own = {id: map_segment(*self._segments[id], False) for id in ids}

        def answer(done: Future[None]) -> None:
            error = error_of(done)
            port.send(None) if error is None else port.exception(error)

        in_thread("store-repair", partial(copy_slots, source, copies, own)).add_done_callback(
            answer
        )

    @endpoint
    def create(self, sizes: dict[int, int]) -> str:
        """Makes all the segments, with memory behind them, or none and says why."""
        if min(sizes) < self._first_segment:
            return "it was asked by an earlier controller"
        total = left = sum(sizes.values())
        allowed = 0
        try:
            for id, size in sizes.items():
                fd = segment.create(size)
                self._segments[id] = fd, size
                for offset in range(0, size, _STEP):
                    step = min(_STEP, size - offset)
                    if allowed < step:
                        free, limit = headroom()
                        if free < left:
                            raise OSError(f"{limit} has {amount(free + total - left)} to spare")
                        allowed = _STEP
                    segment.commit(fd, offset, step)
                    left, allowed = left - step, allowed - step
        except OSError as error:
            self._free(dict.fromkeys(sizes, True))
            return f"it needs {amount(total)}, and {error}"
        return ""

    @endpoint
    def expose(self, ids: list[int], address: str | None) -> list[RDMABuffer] | None:
        """Buffers over segments, for a client that cannot map them and reaches this host at
        `address`. Nothing is registered, and no port opened, before the first such client.

        Gives `None` if it no longer has one of them.
        """
        if not self._segments.keys() >= set(ids):
            return None
        if address is not None:
            # A proc that started before the job had other hosts knows only loopback.
            advertise(address)
        for id in ids:
            if id not in self._buffers:
                self._buffers[id] = RDMABuffer(map_segment(*self._segments[id], False))
        return [self._buffers[id] for id in ids]

    @endpoint(explicit_response_port=True)
    def changes(
        self,
        port: Port[list[tuple[int, bytes | None]]],
        comparisons: list[Comparison],
        elsewhere: dict[int, RDMABuffer],
    ) -> None:
        """See `compare`. It runs on a thread of its own, so that puts do not wait for readers."""

        def answer() -> None:
            try:
                port.send(compare(comparisons, elsewhere, self._view_of))
            except Exception as error:
                port.exception(error)

        start_thread("store-changes", answer)

    def _view_of(self, id: int) -> View:
        with self._lock:
            if id not in self._views:
                self._views[id] = describe(map_segment(*self._segments[id], False))
            return self._views[id]

    @endpoint
    def destroy(self, discards: dict[int, bool]) -> None:
        """Frees segments. Those that map to true are also emptied in every client's mapping."""
        self._free(discards)

    def _free(self, discards: Mapping[int, bool]) -> list[Future[None]]:
        drops = []
        for id, discard in discards.items():
            with self._lock:
                held = self._segments.pop(id, None)
                self._views.pop(id, None)
            if held is None:
                continue
            if id in self._buffers:
                drops.append(self._buffers.pop(id).drop(None))
                drops[-1].add_done_callback(partial(_close, *held, discard))
            else:
                _close(*held, discard)
        return drops

    def __cleanup__(self, exc: BaseException | None) -> None:
        self._server.stop()
        # Views outlive the store, so nothing is discarded. Clients unmap the rest.
        wait_all(self._free(dict.fromkeys(self._segments, False)), 5)


def _close(fd: int, size: int, discard: bool, _: object = None) -> None:
    """An idle client may map a segment for long after; discarding frees its memory even so."""
    try:
        if discard:
            segment.discard(fd, size)
    finally:
        os.close(fd)
