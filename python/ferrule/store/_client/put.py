"""The client's side of a put: reserve memory, copy into it, and commit.

A small value of one key goes straight to a spare slot, so its commit is its only message. The
coroutines here are run by `runner.py`, not by asyncio.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any, TypeAlias

from ferrule._future import Future
from ferrule._torch import tensors
from ferrule.store._checks import checked_version
from ferrule.store._client.access import LONG_FROM, Access, copy_at_once
from ferrule.store._client.connection import Client, Mapped
from ferrule.store._client.packing import Cast, OutgoingPart, PackedValue, has_dtensor
from ferrule.store._client.runner import long_work
from ferrule.store._errors import DegradedWarning, PutAgainError, SegmentGoneError, VolumeLostError
from ferrule.store._protocol import (
    Commit,
    CommitSpare,
    Location,
    ReportFailedPuts,
    Reserve,
    ReturnSpare,
    Sharding,
    size_class,
)
from ferrule.store._settings import TIMEOUT
from ferrule.store._strategy import own_rank
from ferrule.store._tracker import Trace, active

#: Extra seconds for a reply to `Reserve`, so that the controller's own timeout, which names the
#: silent volume, comes first.
_RESERVE_MARGIN = 1.0
#: How often a put begins again, each time because the controller or a volume has died.
_MOST_ATTEMPTS = 20

#: A part to write, with its key and its location.
_Placed: TypeAlias = tuple[str, OutgoingPart, Location]

#: By store and key: one item for each unlabelled put of shards that failed before it sent anything.
#: The same put may have succeeded on other ranks. So this rank's next put first reports the
#: failures, or the controller would pair its shard with the other ranks' previous ones.
_unreported: dict[tuple[str, str], list[None]] = {}


def start_put(
    call: str,
    client: Client,
    values: dict[str, Any],
    version: int | None,
    transfer_dtype: Any = None,
    preserve_dtype_keys: Iterable[str] = (),
) -> Future[None]:
    """Starts a put of one or more keys. Every public put comes here.

    The values are described and pickled now, so a bad one raises at once. `_Put.run` does the rest.
    `call` is the public function's name, for the tracker.
    """
    keys = list(values)
    trace = Trace(call, keys) if active else None
    try:
        label = checked_version(version)
        cast = None if transfer_dtype is None else Cast(transfer_dtype, preserve_dtype_keys)
        put = _Put(client, trace, [PackedValue(key, values[key], label, cast) for key in keys])
    except BaseException:
        if version is None:
            _note_failure(client, [key for key in keys if has_dtensor(values[key])])
        raise
    if trace:
        trace.end("planning")
    rank = 0 if client.has_one_volume else own_rank()
    future = client.start(put.run(rank), keys, changes=True, tickets=put.tickets)
    if put.counted:
        future.add_done_callback(
            lambda _: _note_failure(client, [] if put.reached_controller else [*put.counted])
        )
    return future


def _note_failure(client: Client, keys: list[str]) -> None:
    for key in keys:
        _unreported.setdefault((client.name, key), []).append(None)


def _write_at_once(client: Client, part: OutgoingPart, location: Location) -> bool:
    """The short cut for a part that is one small array, as it is. Says whether it was taken."""
    if len(part.arrays) != 1 or part.nbytes >= LONG_FROM:
        return False
    [local] = part.arrays
    if part.formats[0] is not local.format or not local.direct:
        return False
    for copy in (*location.copies, location):
        memory = client.memory.get(copy.segment)
        if type(memory) is not Mapped:
            return False
        copy_at_once(client, local.view, memory, copy.offset, True)
    return True


class _Put:
    def __init__(self, client: Client, trace: Trace | None, values: list[PackedValue]) -> None:
        self._client, self._trace, self._values = client, trace, values
        #: Has the put's ticket once it needs one, which it keeps if it has to begin again.
        self.tickets: list[int] = []
        #: The volumes that it could not reach.
        self._avoid: tuple[int, ...] = ()
        #: The keys whose rounds the controller counts.
        self.counted: dict[str, Sharding] = {}
        self.reached_controller = False
        by_torch = []
        for value in values:
            if value.sharding and value.label is None:
                self.counted[value.key] = value.sharding
            for part in value.parts:
                for array in part.arrays:
                    if not array.direct:
                        by_torch.append(array.data)
        self._streams = tensors.Streams(by_torch) if by_torch else None

    async def run(self, rank: int) -> None:
        client = self._client
        volume = client.volume_for(rank)
        for key, sharding in self.counted.items():
            if failures := _unreported.pop((client.name, key), None):
                assert sharding.rank is not None
                report = ReportFailedPuts([key] * len(failures), sharding.rank, sharding.world)
                await client.ask(report, self._trace)
        self.reached_controller = True
        if client.store.saver is not None:
            for value in self._values:
                value.name_arrays()
        for attempt in range(1, _MOST_ATTEMPTS + 1):
            try:
                return await self._attempt(volume)
            except (PutAgainError, SegmentGoneError):
                if attempt == _MOST_ATTEMPTS:
                    raise
            except VolumeLostError as error:
                # The controller may not know of the death yet.
                self._avoid += () if error.volume is None else (error.volume,)
                if client.store.replicas > 1 and error.volume is not None:
                    may_retry = attempt < _MOST_ATTEMPTS
                else:
                    may_retry = attempt == 1 and not any(value.sharding for value in self._values)
                if not may_retry:
                    raise

    async def _attempt(self, volume: int) -> None:
        client, trace, values = self._client, self._trace, self._values
        kind = spare = None
        if len(values) == 1 and values[0].sharding is None:
            kind = volume, size_class(values[0].parts[0].nbytes)
            spare = None if self.tickets or self._avoid else client.take_spare(kind)
        if spare is None:
            self.tickets[:] = self.tickets or [client.new_ticket()]
            await self._write(await self._reserve(self.tickets[0], volume))
            spare = await client.ask(Commit(self.tickets[0], volume), trace)
        else:
            [value] = values
            [part] = value.parts
            if trace:
                trace.end("metadata")
            try:
                if trace or not _write_at_once(client, part, spare):
                    await self._write([(value.key, part, spare)])
            except VolumeLostError:
                await client.ask(ReturnSpare(volume, size_class(part.nbytes), spare.segment, True))
                raise
            table = part.table.encode()
            commit = CommitSpare(volume, spare.segment, value.key, value.label, part.nbytes, table)
            spare = await client.ask(commit, trace)
        if kind and spare and (oldest := client.keep_spare(kind, spare)):
            await client.ask(ReturnSpare(*oldest[0], oldest[1].segment, False), trace)
        if trace:
            trace.end("commit")

    async def _reserve(self, ticket: int, volume: int) -> list[_Placed]:
        client, items = self._client, [value.item() for value in self._values]
        request = Reserve(ticket, volume, items, TIMEOUT.get(), self._avoid)
        reserved = await client.ask(request, self._trace, _RESERVE_MARGIN)
        if self._trace:
            self._trace.end("metadata", ago=reserved.seconds)
        placed = [
            (value.key, part, location)
            for value, locations in zip(self._values, reserved.locations, strict=True)
            for part, location in zip(value.parts, locations, strict=True)
            if location is not None
        ]
        if any(1 + len(location.copies) < client.store.replicas for _, _, location in placed):
            warnings.warn(
                f"Too few volumes of the store {client.name!r} are alive for "
                f"{client.store.replicas} copies, so puts make fewer. The rest are made when a "
                "volume is restarted, or added by add_volumes().",
                DegradedWarning,
                stacklevel=1,
            )
        return placed

    async def _write(self, placed: list[_Placed]) -> None:
        client, trace = self._client, self._trace
        if len(placed) == 1 and not trace and _write_at_once(client, *placed[0][1:]):
            return
        placed = [(key, part, copy) for key, part, at in placed for copy in at.every_copy()]
        access = Access(client, trace)
        await access.reach([(key, location) for key, _, location in placed])
        for _, part, location in placed:
            if part.nbytes >= LONG_FROM:
                await long_work()
                access.prefault(location, part.nbytes)
            for array, offset, format in zip(part.arrays, part.offsets, part.formats, strict=True):
                access.write(array, location, offset, format)
        if trace:
            trace.end("allocation", sum(part.nbytes for _, part, _ in placed))
        nbytes = await access.run(writes=True, fresh=False, streams=self._streams)
        with client.lock:
            client.bytes_written += nbytes
        if trace:
            trace.end("transfer", nbytes, access.backend())
