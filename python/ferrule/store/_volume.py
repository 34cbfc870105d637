"""A storage volume: it owns memory, and knows nothing of keys or tensors.

Clients on its host map that memory, and others reach it through buffers. Either way the volume's
Python takes no part in a transfer.
"""

from __future__ import annotations

import os
import socket
from _thread import allocate_lock
from functools import partial
from time import sleep
from typing import NamedTuple

from ferrule._native import segment
from ferrule._threads import start_thread
from ferrule.actor import Actor, current_rank, endpoint, this_proc
from ferrule.buffer import RDMABuffer, host_id
from ferrule.store import _sharing
from ferrule.store._errors import amount
from ferrule.store._host_memory import headroom

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ferrule._future import Future
    from ferrule.actor import ProcMesh

#: Other processes take memory too, so the host is asked again after this many bytes.
_STEP = 256 << 20


class VolumeInfo(NamedTuple):
    actor: Volume
    proc: ProcMesh
    rank: int
    hostname: str
    pid: int
    #: Equal for processes that can share memory.
    host: str
    user: int
    socket: str

    @property
    def name(self) -> str:
        return f"volume {self.rank} (pid {self.pid} on {self.hostname})"


class Volume(Actor):
    def __init__(self) -> None:
        #: By segment: its descriptor and size.
        self._segments: dict[int, tuple[int, int]] = {}
        self._buffers: dict[int, RDMABuffer] = {}
        self._lock = allocate_lock()
        self._stopped = False
        self._listener, self._socket = _sharing.listen()
        start_thread("store-volume", self._accept)

    def _accept(self) -> None:
        with self._listener:
            while not self._stopped:
                try:
                    if peer := _sharing.accept(self._listener):
                        start_thread("store-share", partial(_sharing.serve, peer, self._duplicate))
                except (OSError, RuntimeError):
                    sleep(0.05)  # Stopped, or out of descriptors or threads for now.

    def _duplicate(self, id: int) -> int:
        with self._lock:
            return os.dup(self._segments[id][0])

    @endpoint
    def describe(self) -> tuple[ProcMesh, int, str, int, str, int, str]:
        place = current_rank().rank, os.uname().nodename, os.getpid()
        return this_proc(), *place, host_id(), os.geteuid(), self._socket

    @endpoint
    def create(self, sizes: list[tuple[int, int]]) -> str:
        """Makes all the segments, with memory behind them, or none and says why."""
        total = left = sum(size for _, size in sizes)
        allowed = 0
        try:
            for id, size in sizes:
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
            self._free([(id, True) for id, _ in sizes])
            return f"it needs {amount(total)}, and {error}"
        return ""

    @endpoint
    def expose(self, ids: list[int], address: str | None) -> list[RDMABuffer]:
        """Nothing is registered, and no port opened, until a client that cannot map asks."""
        if address is not None:
            from ferrule._messaging import advertise

            # A proc that started before the job had other hosts knows only loopback.
            advertise(address)
        for id in ids:
            if id not in self._buffers:
                self._buffers[id] = RDMABuffer(_sharing.map_segment(*self._segments[id], False))
        return [self._buffers[id] for id in ids]

    @endpoint
    def destroy(self, orders: list[tuple[int, bool]]) -> None:
        self._free(orders)

    def _free(self, orders: list[tuple[int, bool]]) -> list[Future[None]]:
        drops = []
        for id, discard in orders:
            with self._lock:
                held = self._segments.pop(id, None)
            if held is None:
                continue
            if id in self._buffers:
                drops.append(self._buffers.pop(id).drop(None))
                drops[-1].add_done_callback(partial(_close, *held, discard))
            else:
                _close(*held, discard)
        return drops

    def __cleanup__(self, exc: BaseException | None) -> None:
        self._stopped = True
        self._listener.shutdown(socket.SHUT_RDWR)
        # Views outlive the store, so nothing is discarded. Clients unmap the rest.
        for drop in self._free([(id, False) for id in self._segments]):
            drop._wait(5)


def _close(fd: int, size: int, discard: bool, _: object = None) -> None:
    """An idle client may map a segment for long after; discarding frees its memory even so."""
    try:
        if discard:
            segment.discard(fd, size)
    finally:
        os.close(fd)
