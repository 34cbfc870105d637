"""Reaching a volume's memory: by mapping it where that is possible, and else through buffers."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from functools import partial
from pickle import dumps
from typing import Any

from ferrule._messaging import is_remote, peer_host
from ferrule._native import segment
from ferrule._native import tensor as bridge
from ferrule._threads import in_thread
from ferrule._torch import tensors
from ferrule.actor import SupervisionError
from ferrule.buffer import BufferDroppedError, OwnerLostError, RDMAAction, RDMABuffer
from ferrule.store._client.arrays import TENSOR, Format, LocalArray, cut, over
from ferrule.store._client.connection import Client, Mapped, SegmentMemory
from ferrule.store._client.runner import long_work, until
from ferrule.store._errors import SegmentGoneError, StoreError, VolumeLostError, listing, no_answer
from ferrule.store._protocol import Location
from ferrule.store._regions import Copy, Shape, packed_strides
from ferrule.store._settings import SHARED_MEMORY, TIMEOUT
from ferrule.store._tracker import Trace
from ferrule.store._volume import SegmentMapping, fetch_mappings

#: From this many bytes on a copy is long work. A smaller one takes less time than a thread hop.
LONG_FROM = 1 << 20
#: Seconds that a volume gets to hand over a segment before the wait moves to its own thread. So a
#: stalled volume cannot occupy the workers that every other call needs.
_QUICK_FETCH = 0.01
#: What a living volume's lack of a segment looks like.
_GONE = LookupError, BufferDroppedError


def copy_at_once(
    client: Client, view: bridge.View, memory: Mapped, offset: int, write: bool
) -> None:
    """Copies one small array, whole and in its own dtype, to or from a mapped segment.

    `Access` would do the same, in a third more of a small call's time.
    """
    segment.copy([(view, memory.view, offset, None)], write, False)
    with client.lock:
        if write:
            client.bytes_written += view.nbytes
        else:
            client.bytes_read += view.nbytes


class Access:
    """One call's use of the volumes. Add copies that all go one way, then `run` them.

    A location that has `copies` may only be read. If its volume is lost, the next copy is.
    """

    def __init__(self, client: Client, trace: Trace | None) -> None:
        self._client, self._trace = client, trace
        self._memory: dict[int, SegmentMemory] = {}
        self._keys: list[tuple[str, Location]] = []
        self.backends: set[str] = set()
        #: Taken now, since a later controller would not know that this process has these.
        self._known = client.memory
        #: The volumes that this call could not read from.
        self._failed: set[int] = set()
        #: Since the last `run`, if any has copies: the locations reached, and how to add each read.
        self._places: list[tuple[str, Location]] = []
        self._reads: list[Callable[[], None]] = []
        self._reset()

    def _reset(self) -> None:
        #: Native copies to or from mapped segments.
        self._blocks: list[Any] = []
        #: The destination and source of each copy that torch must make.
        self._by_torch: list[tuple[Any, Any]] = []
        #: By volume: what to add to its `RDMAAction`.
        self._actions: dict[int, list[Callable[[RDMAAction], object]]] = {}
        #: Like `_by_torch`, for casts that follow a transfer.
        self._unstage: list[tuple[Any, Any]] = []
        self._nbytes = 0

    def can_map(self, volume: int) -> bool:
        info = self._client.store.volumes[volume]
        return info.host == self._client.host and info.user == os.geteuid() and SHARED_MEMORY.get()

    def _lost(self, volume: int, cause: BaseException) -> VolumeLostError:
        keys = dict.fromkeys(repr(key) for key, place in self._keys if place.volume == volume)
        name = self._client.store.volumes[volume].name
        kind = SegmentGoneError if isinstance(cause, _GONE) else VolumeLostError
        error = kind(f"Cannot reach {name}, which holds {listing(keys)}: {cause}")
        error.volume = volume
        return error

    def _readable(self, place: Location) -> Location | None:
        return next((copy for copy in place.every_copy() if copy.volume not in self._failed), None)

    def _fail_over(self, error: VolumeLostError) -> None:
        """Raises the error, unless all that was in its volume has another copy."""
        if error.volume is None or not self._places:
            raise error
        self._failed.add(error.volume)
        if not all(self._readable(place) for _, place in self._places):
            raise error

    async def _map(
        self, volume: int, segments: dict[int, int], private: bool
    ) -> dict[int, SegmentMapping]:
        info = self._client.store.volumes[volume]
        fetch = partial(fetch_mappings, info.socket, segments, private)
        try:
            try:
                return fetch(_QUICK_FETCH)
            except TimeoutError:
                await until(slow := in_thread("store-map", partial(fetch, TIMEOUT.get())))
                return slow.get()
        except TimeoutError:
            raise no_answer(info.name, TIMEOUT.get(), "The call was given up.") from None
        except (ConnectionError, LookupError) as error:
            raise self._lost(volume, error) from None
        except OSError as error:
            raise StoreError(f"Cannot map the memory of {info.name}: {error}.") from None

    async def map_privately(self, places: list[tuple[str, Location]]) -> dict[int, SegmentMapping]:
        """Copy-on-write mappings, by segment. `places` pairs each location with its key."""
        self._keys += places
        mappings = {}
        for volume, segments in _by_volume(place for _, place in places).items():
            mappings.update(await self._map(volume, segments, private=True))
        return mappings

    async def reach(self, places: list[tuple[str, Location]]) -> None:
        """Makes these locations usable in `read` and `write`. Each is paired with its key."""
        if self._client.store.replicas > 1 and (self._places or any(p.copies for _, p in places)):
            self._places += places
            await self._reach_any_copy()
        else:
            await self._reach(places)

    async def _reach_any_copy(self) -> None:
        while True:
            try:
                places = [(key, self._readable(place) or place) for key, place in self._places]
                return await self._reach(places)
            except VolumeLostError as error:
                self._fail_over(error)

    async def _reach(self, places: list[tuple[str, Location]]) -> None:
        self._keys += places
        known, unknown = self._known, []
        for _, place in places:
            memory = known.get(place.segment)
            if memory is None:
                unknown.append(place)
            else:
                self._memory[place.segment] = memory
        if unknown:
            await long_work()
            await self._open(_by_volume(unknown))

    async def _open(self, volumes: dict[int, dict[int, int]]) -> None:
        client, infos = self._client, self._client.store.volumes
        opened: dict[int, SegmentMemory] = {}
        replies = {}
        for volume, segments in volumes.items():
            if not self.can_map(volume):
                address = await _address_of(infos[volume].job_host)
                replies[volume] = infos[volume].actor.expose.call_one(list(segments), address)
        for volume in volumes.keys() - replies.keys():
            mappings = await self._map(volume, volumes[volume], private=False)
            opened.update((id, Mapped(mapping)) for id, mapping in mappings.items())
        for volume, reply in replies.items():
            if not await until(reply, TIMEOUT.get()):
                raise no_answer(infos[volume].name, TIMEOUT.get(), "The call was given up.")
            try:
                handles = reply.get()
            except SupervisionError as error:
                raise self._lost(volume, error) from None
            if handles is None:
                raise self._lost(volume, LookupError("it no longer has that memory"))
            opened.update(zip(volumes[volume], handles, strict=True))
            client.count_messages(self._trace, len(dumps((list(volumes[volume]), handles))), 1)
        self._memory.update(opened)
        if not client.closed:
            self._known.update(opened)

    def memory_of(self, place: Location) -> SegmentMemory:
        """The segment of a location that has been reached."""
        return self._memory[place.segment]

    def prefault(self, place: Location, nbytes: int) -> None:
        memory, offset = self._memory[place.segment], place.offset
        if isinstance(memory, Mapped) and offset not in memory.written:
            memory.written.add(offset)
            segment.prefault(bridge.describe(memoryview(memory.mapping)[offset : offset + nbytes]))

    def write(self, local: LocalArray, place: Location, offset: int, format: Format) -> None:
        memory, view, offset = self._memory[place.segment], local.view, place.offset + offset
        self._nbytes += view.nbytes // view.itemsize * format.itemsize
        cast = format.dtype != local.format.dtype
        if not isinstance(memory, Mapped):
            self._actions.setdefault(place.volume, []).append(
                lambda action: action.write_remote(
                    memory,
                    tensors.converted(local.data, format.dtype) if cast else local.data,
                    offset,
                )
            )
        elif local.direct and not cast:
            self._blocks.append((view, memory.view, offset, None))
        else:
            self._by_torch.append((over(memory.mapping, offset, format, view.shape), local.data))

    def read(
        self,
        local: LocalArray,
        place: Location,
        offset: int,
        format: Format,
        held: Shape,
        copy: Copy | None,
    ) -> None:
        """Reads from a packed array of shape `held`: one block of it, or all of it."""
        if self._places:
            self._reads.append(partial(self.read, local, place, offset, format, held, copy))
            place = self._readable(place) or place
        memory, offset, itemsize = (
            self._memory[place.segment],
            place.offset + offset,
            format.itemsize,
        )
        plain = local.format.dtype == format.dtype
        if copy is None and plain and local.direct and isinstance(memory, Mapped):
            self._nbytes += local.view.nbytes
            self._blocks.append((local.view, memory.view, offset, None))
            return
        source, target, shape = copy or ((0,) * len(held), (0,) * len(held), held)
        strides, first, nbytes = packed_strides(held, itemsize), offset, itemsize
        for start, stride, count in zip(source, strides, shape, strict=True):
            first, nbytes = first + start * stride, nbytes * count
        self._nbytes += nbytes
        if not isinstance(memory, Mapped):
            into = cut(local.data, target, shape)
            if not plain:
                staged = bridge.empty(shape, format.dtype)
                self._unstage.append((into, staged))
                into = staged
            block = (first,) if shape == held else (first, shape, strides, itemsize)
            self._actions.setdefault(place.volume, []).append(partial(_read, into, memory, block))
        elif plain and local.direct:
            self._blocks.append((local.view, memory.view, first, (target, shape, strides)))
        else:
            stored = over(memory.mapping, offset, format._replace(kind=TENSOR), held)
            self._by_torch.append((cut(local.data, target, shape), cut(stored, source, shape)))

    async def run(self, writes: bool, fresh: bool, streams: tensors.Streams | None) -> int:
        """Returns the bytes moved. `fresh` says that the destination's pages are new."""
        while True:
            reads, self._reads = self._reads, []
            try:
                nbytes = await self._run(writes, fresh, streams)
            except VolumeLostError as error:
                self._fail_over(error)
            else:
                self._places = []
                return nbytes
            await self._reach_any_copy()
            for read in reads:
                read()

    async def _run(self, writes: bool, fresh: bool, streams: tensors.Streams | None) -> int:
        try:
            if self._nbytes >= LONG_FROM or self._by_torch or self._actions:
                await long_work()
            if self._blocks or self._by_torch:
                self.backends.add("shm")
            if self._by_torch or self._actions:
                await self._run_mixed(writes, fresh, streams or tensors.Streams(()))
            else:
                segment.copy(self._blocks, writes, fresh)
            return self._nbytes
        finally:
            self._reset()

    async def _run_mixed(self, writes: bool, fresh: bool, streams: tensors.Streams) -> None:
        actions = {volume: RDMAAction() for volume in self._actions}
        with streams.current():
            for volume, action in actions.items():
                for add in self._actions[volume]:
                    add(action)
        transfers = {}
        try:
            for volume, action in actions.items():
                transfers[volume] = action.submit(TIMEOUT.get())
            segment.copy(self._blocks, writes, fresh)
            streams.assign(self._by_torch)
        finally:
            # Whatever failed, the caller's memory must be left alone once the call has ended.
            for transfer in transfers.values():
                await until(transfer)
        for volume, transfer in transfers.items():
            try:
                transfer.get()
            except (OwnerLostError, BufferDroppedError) as error:
                raise self._lost(volume, error) from None
            self.backends |= actions[volume].backends
        if self._unstage:
            await long_work()
            streams.assign(self._unstage)

    def backend(self) -> str:
        return "+".join(sorted(self.backends))


def _read(into: Any, buffer: RDMABuffer, block: tuple[Any, ...], action: RDMAAction) -> None:
    action.read_remote(into, buffer, *block)


async def _address_of(job_host: str) -> str | None:
    """The IP address at which this process reaches a host, if that is not its own."""
    if not is_remote(job_host):
        return None
    host = peer_host(job_host)
    await until(host.reached)
    return None if host.lost else host.reached.get()[0]


def _by_volume(places: Iterable[Location]) -> dict[int, dict[int, int]]:
    """The size of each segment, by volume and id."""
    volumes: dict[int, dict[int, int]] = {}
    for place in places:
        volumes.setdefault(place.volume, {})[place.segment] = place.segment_size
    return volumes
