"""The client's side of a get: hold a version, match it with the destination, copy, and release.

The coroutines here are run by `runner.py`, not by asyncio.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import Any, TypeVar

from ferrule._future import Future
from ferrule._native.tensor import describe
from ferrule._torch import tensors
from ferrule.store._checks import checked_version, checked_wait
from ferrule.store._client.access import LONG_FROM, Access, copy_at_once
from ferrule.store._client.arrays import ARRAY, TENSOR, allocate, as_value, cut, empty, over
from ferrule.store._client.connection import Client, Mapped
from ferrule.store._client.runner import long_work, until
from ferrule.store._client.table import lone_array
from ferrule.store._client.unpacking import Fetch, KeyRead
from ferrule.store._errors import SegmentGoneError, VolumeLostError
from ferrule.store._protocol import SMALL, HeldPart, Location, Open
from ferrule.store._tracker import Trace, active

T = TypeVar("T")

#: What must be imported to make each kind of array.
_MODULES = {TENSOR: "torch", ARRAY: "numpy"}
#: How often a get begins again, each time because the controller or a volume has died.
_MOST_ATTEMPTS = 5
#: Seconds that the controller is first given to learn of a volume's death.
_FIRST_PAUSE = 0.05


def start_get(
    call: str,
    client: Client,
    keys: list[str],
    make_reads: Callable[[], list[KeyRead]],
    version: int | None,
    wait: float | None,
    copy: bool,
    finish: Callable[[list[Any]], T],
) -> Future[T]:
    """Starts a get of one or more keys. Every public get comes here.

    `make_reads` describes the destinations now, so a bad one raises at once. `_Get.run` does the
    rest, and `finish` makes the result from each key's value. `call` is the public function's
    name, for the tracker.
    """
    trace = Trace(call, keys) if active else None
    if version is not None or wait is not None:
        version, wait = checked_version(version), checked_wait(wait)
    get = _Get(client, trace, Open(client.new_ticket(), keys, version, wait), make_reads)
    if trace:
        trace.end("planning")
    return client.start(get.run(copy, finish), keys, False, get.tickets)


class _ViewLease:
    """Keeps a version's memory from reuse for as long as a view of it lives."""

    def __init__(self, client: Client, ticket: int) -> None:
        self._client, self._ticket = client, ticket

    def __del__(self) -> None:
        self._client.release_from_finalizer(self._ticket)


class _Get:
    def __init__(
        self,
        client: Client,
        trace: Trace | None,
        request: Open,
        make_reads: Callable[[], list[KeyRead]],
    ) -> None:
        self._client, self._trace, self._request = client, trace, request
        self._make_reads, self.tickets = make_reads, [request.ticket]
        reads = self._reads = make_reads()
        self._lazy_access: Access | None = None
        #: Set if views have taken over the ticket.
        self._lease: _ViewLease | None = None
        by_torch = []
        for read in reads:
            by_torch += read.by_torch
        self._streams = tensors.Streams(by_torch) if by_torch else None

    @property
    def _access(self) -> Access:
        if self._lazy_access is None:
            self._lazy_access = Access(self._client, self._trace)
        return self._lazy_access

    async def run(self, copy: bool, finish: Callable[[list[Any]], T]) -> T:
        attempts = 1
        while True:
            trace, request = self._trace, self._request
            try:
                versions = await self._client.ask(request, trace, request.wait or 0.0)
                if copy and not trace and (value := self._read_at_once(versions)) is not None:
                    return finish([value])
                return await self._read(versions, copy, finish)
            except SegmentGoneError:
                # A new controller did not know that this get held the version, and has freed it.
                if attempts == _MOST_ATTEMPTS or self._lease is not None:
                    raise
            except VolumeLostError as error:
                # Once the controller knows of the death, it has the version loaded from the folder.
                may_return = error.volume is not None and self._client.store.saver is not None
                if not may_return or attempts == _MOST_ATTEMPTS or self._lease is not None:
                    raise
                await until(Future(), _FIRST_PAUSE * 3 ** (attempts - 1))
            self._client.release(self._request.ticket)
            self._request = replace(self._request, ticket=self._client.new_ticket())
            self.tickets.append(self._request.ticket)
            await long_work()
            self._reads, self._lazy_access, attempts = self._make_reads(), None, attempts + 1

    def _read_at_once(self, versions: list[list[HeldPart]]) -> Any:
        """The short cut for one small, whole array in a mapped segment. Gives the value, or `None`.

        It refuses nothing itself. A destination that does not fit is left to `_read`.
        """
        if len(versions) != 1 or len(versions[0]) != 1:
            return None
        [[(place, table)]], [read], client = versions, self._reads, self._client
        segment, start = place[1], place[3]
        memory, lone, into = client.memory.get(segment), lone_array(table), read.into
        if lone is None or type(memory) is not Mapped or not read.is_plain:
            return None
        format, shape, offset, nbytes = lone
        if not 0 < nbytes < LONG_FROM or _MODULES.get(format.kind, "sys") not in sys.modules:
            return None
        if into is None:
            data = allocate(format, shape)
            copy_at_once(client, describe(data), memory, start + offset, False)
            value = as_value(format, data)
        elif into.shape == shape and into.format.dtype == format.dtype:
            if into.view.is_tensor:
                tensors.mark_written((into.data,))
            copy_at_once(client, into.view, memory, start + offset, False)
            value = read.target
        else:
            return None
        client.release(self._request.ticket, None, nbytes <= SMALL)
        return value

    async def _read(
        self, versions: list[list[HeldPart]], copy: bool, finish: Callable[[list[Any]], T]
    ) -> T:
        trace, request, reads = self._trace, self._request, self._reads
        if trace:
            trace.end("metadata")
        has_skeletons = needs_torch = False
        for read, parts in zip(reads, versions, strict=True):
            read.set_parts(parts)
            has_skeletons |= read.skeleton is not None
            needs_torch |= read.needs_torch
        pickles = await self._read_skeletons() if has_skeletons else {}
        for read in reads:
            read.match(pickles.pop(read, None))
        if trace:
            trace.end("planning")
        if not copy:
            await long_work()
            await self._make_views()
        nbytes = await self._read_arrays()
        if self._lease is None:
            self._client.release(request.ticket, trace, lazily=nbytes <= SMALL)
        if needs_torch:
            await long_work()
            streams = self._streams or tensors.Streams(())
            with streams.current():
                result = finish([read.result() for read in reads])
            streams.synchronize()
        else:
            result = finish([read.result() for read in reads])
        if trace:
            trace.end("commit")
        return result

    async def _read_skeletons(self) -> dict[KeyRead, bytearray]:
        access, pickles = self._access, {}
        stored = [
            (read, read.skeleton, read.locations[part], offset)
            for read in self._reads
            if read.skeleton
            for part, offset, _, _ in read.skeleton.reads(None)
        ]
        await access.reach([(read.key, location) for read, _, location, _ in stored])
        for read, skeleton, location, offset in stored:
            local = empty(skeleton.format, skeleton.shape)
            access.read(local, location, offset, skeleton.format, skeleton.shape, None)
            pickles[read] = local.data
        await self._transfer(fresh=True)
        await long_work()  # Unpickling may import.
        return pickles

    async def _read_arrays(self) -> int:
        access, allocated, must_import = self._access, 0, False
        places: list[tuple[str, Location]] = []
        for read in self._reads:
            parts = set()
            for fetch in read.fetches:
                for part, _, _, _ in fetch.reads:
                    parts.add(part)
                if fetch.into is None and fetch.value is None:
                    allocated += prod(fetch.shape) * fetch.format.itemsize
                    must_import |= _MODULES.get(fetch.format.kind, "sys") not in sys.modules
            places += [(read.key, read.locations[part]) for part in parts]
        await access.reach(places)
        if must_import or allocated >= LONG_FROM:
            await long_work()
        written: list[Any] = []
        for read in self._reads:
            for fetch in read.fetches:
                into = fetch.into
                if into is not None and into.view.is_tensor:
                    written += (into.data,) if into.outer is None else (into.data, into.outer)
                if into is None and fetch.value is None:
                    into = empty(fetch.format, fetch.shape)
                    fetch.value = into.data
                if into is not None:
                    for part, offset, held, block in fetch.reads:
                        access.read(into, read.locations[part], offset, fetch.format, held, block)
        if written:
            tensors.mark_written(written)
        if self._trace:
            self._trace.end("allocation", allocated)
        return await self._transfer(fresh=allocated > 0)

    async def _transfer(self, fresh: bool) -> int:
        nbytes = await self._access.run(writes=False, fresh=fresh, streams=self._streams)
        with self._client.lock:
            self._client.bytes_read += nbytes
        if self._trace:
            self._trace.end("transfer", nbytes, self._access.backend())
            self._access.backends.clear()
        return nbytes

    async def _make_views(self) -> None:
        """Gives a view to each array that lies in one piece on this host. The rest are copied."""
        access = self._access
        views: list[tuple[str, Location, Fetch]] = []
        for read in self._reads:
            for fetch in read.fetches:
                if len(fetch.reads) == 1 and fetch.into is None and fetch.format.kind in _MODULES:
                    [(part, _, _, _)] = fetch.reads
                    if access.can_map(read.locations[part].volume):
                        views.append((read.key, read.locations[part], fetch))
        if not views:
            return
        try:
            mappings = await access.map_privately([(key, location) for key, location, _ in views])
        except VolumeLostError:
            if self._client.store.replicas == 1:
                raise
            return  # They are read from another copy.
        self._lease = _ViewLease(self._client, self._request.ticket)
        for mapping in mappings.values():
            mapping.lease = self._lease
        for _, location, fetch in views:
            [(_, offset, held, block)] = fetch.reads
            view = over(mappings[location.segment], location.offset + offset, fetch.format, held)
            fetch.value = view if block is None else cut(view, block.source, block.shape)
            fetch.reads = ()
        access.backends.add("view")
