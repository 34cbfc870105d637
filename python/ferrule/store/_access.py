"""Reaching a volume's memory: by mapping it where that is possible, and else through buffers."""

from __future__ import annotations

import os
from _pickle import dumps
from functools import partial

from ferrule._messaging import is_remote, peer_host
from ferrule._native import segment
from ferrule._native import tensor as bridge
from ferrule._torch import tensors
from ferrule.actor import SupervisionError
from ferrule.buffer import BufferDroppedError, OwnerLostError, RDMAAction
from ferrule.store import _sharing
from ferrule.store._arrays import TENSOR, cut, over
from ferrule.store._errors import StoreError, VolumeLostError, listing
from ferrule.store._plan import packed_strides
from ferrule.store._settings import SHARED_MEMORY, TIMEOUT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any, TypeAlias

    from ferrule.buffer import RDMABuffer
    from ferrule.store._arrays import Form, Local
    from ferrule.store._client import Client
    from ferrule.store._operation import Steps
    from ferrule.store._plan import Copy, Shape
    from ferrule.store._pool import Location
    from ferrule.store._tracker import Trace

    Memory: TypeAlias = "Mapped | RDMABuffer"

#: Less is copied sooner than another thread could be woken to do it.
LONG_FROM = 1 << 20


class Mapped:
    __slots__ = ("mapping", "view", "written")

    def __init__(self, mapping: _sharing.Mapping) -> None:
        self.mapping, self.view = mapping, bridge.describe(mapping)
        #: The offsets of the large extents whose pages this process has faulted in.
        self.written: set[int] = set()

    def __del__(self) -> None:
        # Unmapping lets go of the GIL. A daemon thread that does so inside native code, such as
        # the view's destructor, aborts an interpreter that is exiting. So the mapping goes last.
        del self.view


class Access:
    """One call's use of the volumes. Add copies that all go one way, then `run` them."""

    def __init__(self, client: Client, trace: Trace | None) -> None:
        self._client, self._trace = client, trace
        self._memory: dict[int, Memory] = {}
        self._keys: list[tuple[str, Location]] = []
        self.backends: set[str] = set()
        self._reset()

    def _reset(self) -> None:
        self._blocks: list[Any] = []
        self._by_torch: list[tuple[Any, Any]] = []
        self._actions: dict[int, list[Callable[[RDMAAction], object]]] = {}
        self._unstage: list[tuple[Any, Any]] = []
        self._nbytes = 0

    def can_map(self, volume: int) -> bool:
        info = self._client.store.volumes[volume]
        return info.host == self._client.host and info.user == os.geteuid() and SHARED_MEMORY.get()

    def _address_of(self, volume: int) -> str | None:
        """The IP address at which this process reaches a volume's host, if that is another."""
        host_id = self._client.store.volumes[volume].proc._only("A volume").host_id
        return peer_host(host_id).wait() if is_remote(host_id) else None

    def _lost(self, volume: int, cause: BaseException) -> VolumeLostError:
        keys = dict.fromkeys(repr(key) for key, place in self._keys if place[0] == volume)
        name = self._client.store.volumes[volume].name
        return VolumeLostError(f"Cannot reach {name}, which holds {listing(keys)}: {cause}")

    def _fetch(self, volume: int, segments: dict[int, int], private: bool) -> dict[int, Any]:
        info = self._client.store.volumes[volume]
        try:
            mappings = _sharing.fetch(info.socket, list(segments.items()), private, TIMEOUT.get())
        except (ConnectionError, TimeoutError) as error:
            raise self._lost(volume, error) from None
        except OSError as error:
            raise StoreError(f"Cannot map the memory of {info.name}: {error}.") from None
        return dict(zip(segments, mappings, strict=True))

    def map_privately(self, places: list[tuple[str, Location]]) -> dict[int, _sharing.Mapping]:
        """Copy-on-write mappings, by segment."""
        self._keys += places
        mappings = {}
        for volume, segments in _by_volume(place for _, place in places).items():
            mappings.update(self._fetch(volume, segments, True))
        return mappings

    def reach(self, places: list[tuple[str, Location]]) -> Steps[None]:
        self._keys += places
        known, unknown = self._client.memory, []
        for _, place in places:
            memory = known.get(place[1])
            if memory is None:
                unknown.append(place)
            else:
                self._memory[place[1]] = memory
        if unknown:
            yield None
            yield from self._open(_by_volume(unknown))

    def _open(self, volumes: dict[int, dict[int, int]]) -> Steps[None]:
        client = self._client
        opened: dict[int, Memory] = {}
        replies = {
            volume: client.store.volumes[volume].actor.expose.call_one(
                list(segments), self._address_of(volume)
            )
            for volume, segments in volumes.items()
            if not self.can_map(volume)
        }
        for volume in volumes.keys() - replies.keys():
            mappings = self._fetch(volume, volumes[volume], False)
            opened.update((id, Mapped(mapping)) for id, mapping in mappings.items())
        for volume, reply in replies.items():
            yield reply
            try:
                handles = reply.get()
            except SupervisionError as error:
                raise self._lost(volume, error) from None
            opened.update(zip(volumes[volume], handles, strict=True))
            client.count_messages(self._trace, len(dumps((list(volumes[volume]), handles))), 1)
        self._memory.update(opened)
        if not client.closed:
            client.memory.update(opened)

    def prefault(self, place: Location, nbytes: int) -> None:
        memory, offset = self._memory[place[1]], place[3]
        if isinstance(memory, Mapped) and offset not in memory.written:
            memory.written.add(offset)
            segment.prefault(bridge.describe(memoryview(memory.mapping)[offset : offset + nbytes]))

    def write(self, local: Local, place: Location, offset: int, form: Form) -> None:
        memory, view, offset = self._memory[place[1]], local.view, place[3] + offset
        self._nbytes += view.nbytes // view.itemsize * form[2]
        cast = form is not local.form
        if not isinstance(memory, Mapped):
            self._actions.setdefault(place[0], []).append(
                lambda action: action.write_remote(
                    memory, tensors.converted(local.data, form[1]) if cast else local.data, offset
                )
            )
        elif local.direct and not cast:
            self._blocks.append((view, memory.view, offset, None))
        else:
            self._by_torch.append((over(memory.mapping, offset, form, view.shape), local.data))

    def read(
        self, local: Local, place: Location, offset: int, form: Form, held: Shape, copy: Copy | None
    ) -> None:
        """Reads from a packed array of shape `held`: one block of it, or all of it."""
        memory, offset, itemsize = self._memory[place[1]], place[3] + offset, form[2]
        plain = local.form[1] == form[1]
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
                staged = bridge.empty(shape, form[1])
                self._unstage.append((into, staged))
                into = staged
            block = (first,) if shape == held else (first, shape, strides, itemsize)
            self._actions.setdefault(place[0], []).append(partial(_read, into, memory, block))
        elif plain and local.direct:
            self._blocks.append((local.view, memory.view, first, (target, shape, strides)))
        else:
            stored = over(memory.mapping, offset, (TENSOR, *form[1:]), held)
            self._by_torch.append((cut(local.data, target, shape), cut(stored, source, shape)))

    def run(self, writes: bool, fresh: bool, streams: tensors.Streams | None) -> Steps[int]:
        """Gives the bytes moved. `fresh` says that the destination's pages are new."""
        try:
            if self._nbytes >= LONG_FROM or self._by_torch or self._actions:
                yield None
            if self._blocks or self._by_torch:
                self.backends.add("shm")
            if self._by_torch or self._actions:
                yield from self._run_mixed(writes, fresh, streams or tensors.Streams(()))
            else:
                segment.copy(self._blocks, writes, fresh)
            return self._nbytes
        finally:
            self._reset()

    def _run_mixed(self, writes: bool, fresh: bool, streams: tensors.Streams) -> Steps[None]:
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
            yield from transfers.values()
        for volume, transfer in transfers.items():
            try:
                transfer.get()
            except (OwnerLostError, BufferDroppedError) as error:
                raise self._lost(volume, error) from None
            self.backends |= actions[volume].backends
        if self._unstage:
            yield None
            streams.assign(self._unstage)

    def backend(self) -> str:
        return "+".join(sorted(self.backends))


def _read(into: Any, buffer: RDMABuffer, block: tuple[Any, ...], action: RDMAAction) -> None:
    action.read_remote(into, buffer, *block)


def _by_volume(places: Iterable[Location]) -> dict[int, dict[int, int]]:
    volumes: dict[int, dict[int, int]] = {}
    for volume, id, size, _ in places:
        volumes.setdefault(volume, {})[id] = size
    return volumes
