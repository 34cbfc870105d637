"""The actor through which a communicator is set up and ended in each of its procs."""

from __future__ import annotations

import contextlib
import contextvars
import os
from typing import NamedTuple

from ferrule import _nvidia
from ferrule._errors import FerruleError, UnavailableError
from ferrule._native import devices
from ferrule.actor import Actor, concurrent_endpoint, current_rank, endpoint, this_proc
from ferrule.buffer import host_id
from ferrule.collective._rank import Rank

#: By the communicator's name and the proc's id, since one process can hold several procs.
ranks: dict[tuple[str, str], Rank] = {}
os.register_at_fork(after_in_child=ranks.clear)


class Prepared(NamedTuple):
    """What a rank will use."""

    gpu: int
    #: With the host, it names the GPU whatever each proc calls it.
    pci_address: str
    host: str
    nccl_version: str


class Member(Actor):
    def __init__(self, name: str) -> None:
        self._key = name, this_proc().id
        self._rank: Rank | None = None

    @endpoint
    def prepare(self, gpu: int | None, place_on_host: int) -> Prepared:
        """Whatever is missing shows here, before any rank waits."""
        count = devices.cuda_count()
        if gpu is None:
            # Outside any message, this is the proc's place in the mesh that it was spawned with.
            place = contextvars.Context().run(current_rank)
            gpu = 0 if count == 1 else place["gpus"] if "gpus" in list(place) else place_on_host
        if gpu >= count:
            raise UnavailableError(
                f"There is no GPU {gpu}: this proc sees {count}. Each rank needs a GPU of its own; "
                "check CUDA_VISIBLE_DEVICES, or pass gpus=."
            )
        pci_address = devices.cuda_report()["devices"][gpu]["pci_address"]
        return Prepared(gpu, pci_address, host_id(), _nvidia.nccl().version())

    @endpoint
    def rendezvous(self) -> bytes:
        return _nvidia.nccl().unique_id()

    @concurrent_endpoint
    async def join(self, at: bytes, rank: int, size: int, gpu: int, timeout: float | None) -> None:
        self._rank = Rank(rank, gpu, lambda: _nvidia.nccl().join(gpu, at, rank, size), timeout)
        await self._rank.joined
        ranks[self._key] = self._rank

    @concurrent_endpoint
    async def drain(self) -> None:
        for future in self._rank.pending() if self._rank else ():
            # Its error goes to whoever started it.
            with contextlib.suppress(FerruleError):
                await future

    @concurrent_endpoint
    async def abort(self, why: str) -> None:
        if self._rank:
            self._rank.abort(why)
            await self._rank.ended

    async def __cleanup__(self, error: BaseException | None) -> None:
        ranks.pop(self._key, None)
        if self._rank:
            self._rank.abort("It was closed.")
            await self._rank.ended
