"""The client's side of a put: reserve memory, copy into it, and commit.

A small value of one key goes straight to a spare slot, so its commit is its only message. The
coroutines here are run by `runner.py`, not by asyncio.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

from ferrule._future import Future
from ferrule._torch import tensors
from ferrule.store._checks import checked_version
from ferrule.store._client.access import LONG_FROM, Access, copy_at_once
from ferrule.store._client.connection import Client
from ferrule.store._client.packing import Cast, OutgoingPart, PackedValue, has_dtensor
from ferrule.store._client.runner import long_work
from ferrule.store._errors import VolumeLostError
from ferrule.store._protocol import (
    Commit,
    CommitSpare,
    Location,
    ReportFailedPuts,
    Reserve,
    ReturnSpare,
    size_class,
)
from ferrule.store._settings import TIMEOUT
from ferrule.store._strategy import own_rank
from ferrule.store._tracker import Trace, active

#: Extra seconds for a reply to `Reserve`, so that the controller's own timeout, which names the
#: silent volume, comes first.
_RESERVE_MARGIN = 1.0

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
    future = client.start(put.run(own_rank()), keys, changes=True, tickets=put.tickets)
    if put.counted:
        future.add_done_callback(
            lambda _: _note_failure(client, [] if put.reached_controller else [*put.counted])
        )
    return future


def _note_failure(client: Client, keys: list[str]) -> None:
    for key in keys:
        _unreported.setdefault((client.name, key), []).append(None)


class _Put:
    def __init__(self, client: Client, trace: Trace | None, values: list[PackedValue]) -> None:
        self._client, self._trace, self._values = client, trace, values
        #: One for each `Reserve`. The list grows while the call runs.
        self.tickets: list[int] = []
        #: The keys whose rounds the controller counts.
        self.counted = {v.key: v.sharding for v in values if v.sharding and v.label is None}
        self.reached_controller = False
        by_torch = [
            array.data
            for value in values
            for part in value.parts
            for array in part.arrays
            if not array.direct
        ]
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
        try:
            await self._attempt(volume)
        except VolumeLostError:
            if any(value.sharding for value in self._values):
                raise
            # The controller may know of the death by now, and choose another volume.
            for ticket in self.tickets:
                client.release(ticket, self._trace)
            await self._attempt(volume)

    async def _attempt(self, volume: int) -> None:
        client, trace, values = self._client, self._trace, self._values
        kind = spare = None
        if len(values) == 1 and values[0].sharding is None:
            kind = volume, size_class(values[0].parts[0].nbytes)
            spare = client.take_spare(kind)
        if spare is None:
            self.tickets.append(ticket := client.new_ticket())
            await self._write(await self._reserve(ticket, volume))
            spare = await client.ask(Commit(ticket, volume), trace)
        else:
            [value] = values
            [part] = value.parts
            if trace:
                trace.end("metadata")
            await self._write([(value.key, part, spare)])
            commit = CommitSpare(volume, value.key, value.label, part.nbytes, part.table.encode())
            spare = await client.ask(commit, trace)
        if kind and spare and (oldest := client.keep_spare(kind, spare)):
            await client.ask(ReturnSpare(*oldest), trace)
        if trace:
            trace.end("commit")

    async def _reserve(self, ticket: int, volume: int) -> list[_Placed]:
        items = [value.item() for value in self._values]
        request = Reserve(ticket, volume, items, TIMEOUT.get())
        reserved = await self._client.ask(request, self._trace, _RESERVE_MARGIN)
        if self._trace:
            self._trace.end("metadata", ago=reserved.seconds)
        return [
            (value.key, part, location)
            for value, locations in zip(self._values, reserved.locations, strict=True)
            for part, location in zip(value.parts, locations, strict=True)
            if location is not None
        ]

    async def _write(self, placed: list[_Placed]) -> None:
        client, trace = self._client, self._trace
        if len(placed) == 1 and not trace:
            [(_, part, location)] = placed
            as_it_is = len(part.arrays) == 1 and part.formats[0] is part.arrays[0].format
            if as_it_is and copy_at_once(client, part.arrays[0], location, 0, write=True):
                return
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
