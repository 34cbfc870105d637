"""One host's copy of a key: the boxes that its subscribers want, each byte of them once.

A box that no earlier subscriber wanted becomes a packed block in shared memory. A block is cut
into chunks, and each chunk holds one version or none.

`turn` is held for a whole update, and so by one thread at a time. `changed` guards the chunks'
states, the leases and the plans, which other threads use too. Take `turn` first.
"""

from __future__ import annotations

import os
from collections.abc import Collection
from hashlib import sha256
from itertools import count
from math import prod
from pickle import loads
from threading import Condition, Lock
from typing import TypeAlias

from ferrule._host_memory import headroom
from ferrule._native import segment
from ferrule._native.tensor import describe
from ferrule.buffer import RDMABuffer
from ferrule.store._errors import StoreFullError, amount
from ferrule.store._protocol import ALIGNMENT, round_up
from ferrule.store._regions import Copy, Shape
from ferrule.store._settings import PEER_TIMEOUT
from ferrule.store._sync.boxes import Box, minus
from ferrule.store._sync.layout import Layout
from ferrule.store._sync.messages import Placement, Want
from ferrule.store._volume.sharing import map_segment

#: The bytes that are compared, checked and passed on as one.
CHUNK = 4 << 20

#: An array's number, and a box's start and shape. It means the same on every host.
ChunkName: TypeAlias = tuple[int, Shape, Shape]

_ids = count(1)
#: By arena: its descriptor. `_descriptors_lock` keeps one from being closed while it is copied.
_descriptors: dict[int, int] = {}
_descriptors_lock = Lock()


def duplicate_descriptor(arena: int) -> int:
    with _descriptors_lock:
        return os.dup(_descriptors[arena])


class Arena:
    """The shared memory of the blocks that one plan added."""

    def __init__(self, size: int) -> None:
        free, limit = headroom()
        if size > free:
            raise StoreFullError(f"its copy needs {amount(size)}, and {limit} has {amount(free)}.")
        fd = segment.create(size)
        try:
            segment.commit(fd, 0, size)
            self.mapping = map_segment(fd, size, False)
        except OSError:
            os.close(fd)
            raise
        self.id, self.size, self.view = next(_ids), size, describe(self.mapping)
        _descriptors[self.id] = fd
        segment.prefault(self.view)
        self.blocks: list[Block] = []
        self._buffer: RDMABuffer | None = None

    def buffer(self) -> RDMABuffer:
        """For other hosts. Call it under `changed`."""
        self._buffer = self._buffer or RDMABuffer(self.mapping, readonly=True)
        return self._buffer

    def free(self) -> None:
        """An idle subscriber may map it for long after, so its pages are discarded."""
        with _descriptors_lock:
            fd = _descriptors.pop(self.id)

        def close(_: object = None) -> None:
            segment.discard(fd, self.size)
            os.close(fd)

        if self._buffer is None:
            close()
        else:
            self._buffer.drop(None).add_done_callback(close)


class Block:
    def __init__(self, want: Want, offset: int) -> None:
        (self.number, self.itemsize, self.box), self.offset = want, offset
        self.arena: Arena
        self.chunks = []
        for box in self.box.split(CHUNK // self.itemsize):
            self.chunks.append(chunk := Chunk(self, box, offset))
            offset += chunk.nbytes
        self.end = offset


class Chunk:
    def __init__(self, block: Block, box: Box, offset: int) -> None:
        self.block, self.box, self.offset = block, box, offset
        self.name: ChunkName = block.number, *box
        self.nbytes = prod(box.shape) * block.itemsize
        #: The id of the version that it holds, with that version's checksum.
        self.version: int | None = None
        self.checksum = 0
        #: The id of the version that an update is bringing it to.
        self.coming: int | None = None
        #: The version that it was compared with, and the changes since. `None` is too many.
        self.base: int | None = None
        self.delta: bytes | None = None


class Plan:
    """Where one subscriber's wants lie in the mirror."""

    def __init__(self, pickled: bytes, wants: list[Want], blocks: dict[int, list[Block]]) -> None:
        self.id, self.wants, self.signature = next(_ids), pickled, sha256(pickled).digest()[:16]
        self.placements: list[list[Placement]] = []
        chunks: dict[Chunk, None] = {}
        for number, _, box in wants:
            self.placements.append([])
            for block in blocks[number]:
                if common := block.box.overlap(box):
                    start, shape = common
                    copy = Copy(minus(start, block.box.start), minus(start, box.start), shape)
                    placement = Placement(block.arena.id, block.offset, block.box.shape, copy)
                    self.placements[-1].append(placement)
                    chunks.update((c, None) for c in block.chunks if c.box.overlap(common))
        self.chunks = list(chunks)
        self.arenas = {chunk.block.arena for chunk in chunks}


class Mirror:
    def __init__(self) -> None:
        self.turn, self.changed = Lock(), Condition()
        #: Those of the last versions, newest last.
        self.layouts: list[Layout] = []
        self.chunks: dict[ChunkName, Chunk] = {}
        self._blocks: dict[int, list[Block]] = {}
        self._arenas: set[Arena] = set()
        #: The geometry that all blocks are known to fit.
        self._checked: object = None
        #: By subscriber, then by purpose.
        self.plans: dict[object, dict[str, Plan]] = {}
        #: By subscriber: the arenas that it is copying out of.
        self._leases: dict[object, set[Arena]] = {}

    def plan(self, subscriber: object, purpose: str, pickled: bytes, layout: Layout) -> Plan:
        """Under `turn`. Makes room for what no subscriber has wanted yet."""
        if layout.geometry is not self._checked:
            self._free([arena for arena in self._arenas if not _fits(arena, layout)])
            self._checked = layout.geometry
        plan = self.plans[subscriber].get(purpose)
        if plan is None or plan.wants != pickled or not plan.arenas <= self._arenas:
            wants = loads(pickled)
            self._add(wants)
            plan = Plan(pickled, wants, self._blocks)
            with self.changed:
                self.plans[subscriber][purpose] = plan
            self.free_unused()
        return plan

    def _add(self, wants: list[Want]) -> None:
        added: dict[int, list[Block]] = {}
        size = 0
        for want in wants:
            known = [*self._blocks.get(want.number, ()), *added.get(want.number, ())]
            for box in _uncovered(want.box, known):
                block = Block(want._replace(box=box), round_up(size, ALIGNMENT))
                added.setdefault(want.number, []).append(block)
                size = block.end
        if not size:
            return
        arena = Arena(size)
        with self.changed:
            self._arenas.add(arena)
            for number, blocks in added.items():
                self._blocks.setdefault(number, []).extend(blocks)
                arena.blocks += blocks
                for block in blocks:
                    block.arena = arena
                    self.chunks.update((chunk.name, chunk) for chunk in block.chunks)

    def free_unused(self) -> None:
        """Under `turn`."""
        with self.changed:
            plans = [plan for plans in self.plans.values() for plan in plans.values()]
        self._free(self._arenas.difference(*(plan.arenas for plan in plans)))

    def _free(self, arenas: Collection[Arena]) -> None:
        self.end_leases(arenas)
        with self.changed:
            for arena in arenas:
                self._arenas.remove(arena)
                for block in arena.blocks:
                    self._blocks[block.number].remove(block)
                    for chunk in block.chunks:
                        del self.chunks[chunk.name]
                arena.free()

    def lease(self, subscriber: object, plan: Plan) -> None:
        with self.changed:
            self._leases[subscriber] = plan.arenas

    def release(self, subscriber: object) -> bool:
        """Whether the lease had lasted."""
        with self.changed:
            self.changed.notify_all()
            return self._leases.pop(subscriber, None) is not None

    def end_leases(self, arenas: Collection[Arena]) -> None:
        """Before these change. A subscriber that is too slow loses its lease, and is told so."""

        def holders() -> list[object]:
            return [who for who, held in self._leases.items() if not held.isdisjoint(arenas)]

        with self.changed:
            self.changed.wait_for(lambda: not holders(), PEER_TIMEOUT.get())
            for subscriber in holders():
                del self._leases[subscriber]


def _fits(arena: Arena, layout: Layout) -> bool:
    return all(layout.find(block.number, block.itemsize, block.box) for block in arena.blocks)


def _uncovered(box: Box, blocks: list[Block]) -> list[Box]:
    rest = [box]
    for block in blocks:
        rest = [piece for each in rest for piece in each.without(block.box)]
    return rest
