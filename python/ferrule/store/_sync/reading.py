"""The copies into a reader's memory: out of the volumes, or out of the relay's copy."""

from __future__ import annotations

from math import prod
from pickle import dumps
from typing import NamedTuple

from ferrule._native import segment
from ferrule._torch import tensors
from ferrule.store._client import Client
from ferrule.store._client.access import Access
from ferrule.store._client.arrays import TENSOR, Format, LocalArray, cut, over
from ferrule.store._client.connection import Mapped
from ferrule.store._client.runner import long_work
from ferrule.store._regions import Copy, Shape, packed_strides
from ferrule.store._sync.boxes import Box, offset_of, plus
from ferrule.store._sync.layout import HeldVersion
from ferrule.store._sync.messages import Placement, Ready, Want
from ferrule.store._sync.names import Write
from ferrule.store._volume import fetch_mappings

#: A cast of what comes straight from another host needs memory. This much is cast at a time.
_MOST_STAGED = 32 << 20


class _Read(NamedTuple):
    """The part of a write that one stored piece holds."""

    #: The write's index.
    write: int
    format: Format
    part: int
    offset: int
    held: Shape
    copy: Copy


class Reading:
    """The copies for some writes. It is kept for as long as it `fits` the next version.

    It holds no tensor, since a model may move or free its weights between pulls. So `memory` in the
    functions here has each write's.
    """

    def __init__(self, writes: list[Write], version: HeldVersion, near: list[bool]) -> None:
        """`near` says which parts this process can map."""
        self._writes, self._geometry, self._near = writes, version.layout.geometry, near
        self.near: list[_Read] = []
        self.far: list[_Read] = []
        wants = []
        for index, (number, box, _, _) in enumerate(writes):
            array = version.layout.arrays[number]
            for part, offset, held, copy in array.reads(box.region()):
                assert copy is not None
                read = _Read(index, array.format, part, offset, held, copy)
                (self.near if near[part] else self.far).append(read)
                if not near[part]:
                    start = plus(box.start, copy.target)
                    wants.append(Want(number, array.format.itemsize, Box(start, copy.shape)))
        self.wants = dumps(wants, 5)
        self.far_bytes = sum(prod(want.box.shape) * want.itemsize for want in wants)
        #: The relay's plan that the copies below are made from.
        self.plan = 0
        self._placements: list[list[Placement]] = []
        self._arenas: dict[int, Mapped] = {}

    def fits(self, writes: list[Write], version: HeldVersion, near: list[bool]) -> bool:
        alike = version.layout.geometry is self._geometry and near == self._near
        return alike and writes is self._writes

    def forget_relay(self) -> None:
        self.plan, self._placements, self._arenas = 0, [], {}

    def map_relay(self, ready: Ready, timeout: float) -> None:
        if ready.placements is None:
            return
        self.forget_relay()
        # Privately, so that nothing in this process can change what other readers get.
        mappings = fetch_mappings(ready.socket, ready.arenas, True, timeout)
        self._arenas = {id: Mapped(mapping) for id, mapping in mappings.items()}
        self.plan, self._placements = ready.plan, ready.placements

    def copy_from_relay(self, memory: list[LocalArray], streams: tensors.Streams) -> None:
        blocks, by_torch = [], []
        for read, placements in zip(self.far, self._placements, strict=True):
            into, format = memory[read.write], read.format
            for id, offset, held, (source, within, shape) in placements:
                arena, target = self._arenas[id], plus(read.copy.target, within)
                if into.direct and into.format.dtype == format.dtype:
                    strides = packed_strides(held, format.itemsize)
                    first = offset + offset_of(source, strides)
                    blocks.append((into.view, arena.view, first, (target, shape, strides)))
                else:
                    block = over(arena.mapping, offset, format._replace(kind=TENSOR), held)
                    by_torch.append((cut(into.data, target, shape), cut(block, source, shape)))
        segment.copy(blocks, False, False)
        streams.assign(by_torch)


def copy_from_volumes(
    client: Client,
    key: str,
    version: HeldVersion,
    reads: list[_Read],
    memory: list[LocalArray],
    streams: tensors.Streams,
) -> int:
    """As a get does. Returns the bytes."""
    places = [(key, version.locations[part]) for part in {read.part for read in reads}]

    async def run() -> int:
        access, moved, staged = Access(client, None), 0, 0
        await access.reach(places)
        await long_work()
        for write, format, part, offset, held, copy in reads:
            into, location = memory[write], version.locations[part]
            if into.format.dtype == format.dtype or access.can_map(location.volume):
                access.read(into, location, offset, format, held, copy)
                continue
            everything = Box((0,) * len(held), copy.shape)
            for start, shape in everything.split(_MOST_STAGED // format.itemsize):
                piece = Copy(plus(copy.source, start), plus(copy.target, start), shape)
                access.read(into, location, offset, format, held, piece)
                staged += prod(shape) * format.itemsize
                if staged >= _MOST_STAGED:
                    moved, staged = moved + await access.run(False, False, streams), 0
                    await access.reach(places)
        return moved + await access.run(writes=False, fresh=False, streams=streams)

    return client.start(run(), ()).get() if reads else 0
