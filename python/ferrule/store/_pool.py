"""The controller's account of one volume's memory.

Faulting pages in costs five times as much as copying into them, so freed segments are kept for
later puts. A segment is cut into equal slots: many for small values, and one for a large one.
"""

from __future__ import annotations

from time import monotonic

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import TypeAlias

    #: A volume, a segment's id and size, and an offset in that segment.
    Location: TypeAlias = tuple[int, int, int, int]

ALIGNMENT = 64
#: Up to this size, a writer is given the slot for its next put in advance.
SMALL = 64 << 10
#: A multiple of every page size.
_GRAIN = 64 << 10
_EXACT_FROM = 1 << 20
_SLAB_SIZES = 256 << 10, 64 << 20
_ALWAYS_KEPT = 1 << 20


def round_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit


def size_class(nbytes: int) -> int:
    """The next of eight sizes for each doubling."""
    return round_up(nbytes or 1, max(ALIGNMENT, 1 << nbytes.bit_length() >> 4))


class Segment:
    def __init__(self, pool: Pool, id: int, slot: int, slots: int) -> None:
        self.pool, self.id, self.slot = pool, id, slot
        self.size_class = size_class(slot)
        self.size = round_up(slot * slots, _GRAIN)
        self.free = list(range((slots - 1) * slot, -1, -slot))
        self.taken = 0
        #: Whether the volume has made it. If it could not, `refusal` says why.
        self.ready = False
        self.refusal = ""
        #: A slot of it is out of use for good, so it is not pooled.
        self.spoiled = False
        #: Whether its pages may be taken from under those who still map it.
        self.may_discard = True
        #: The living clients that have been told of it.
        self.users: set[int] = set()


class Extent:
    __slots__ = ("nbytes", "offset", "reusable", "segment")

    def __init__(self, segment: Segment, offset: int, nbytes: int) -> None:
        self.segment, self.offset, self.nbytes = segment, offset, nbytes
        #: False if a process that the controller has given up on may still be using it.
        self.reusable = True

    def shown_to(self, client: int) -> Location:
        segment = self.segment
        segment.users.add(client)
        return segment.pool.index, segment.id, segment.size, self.offset


class Pool:
    def __init__(self, index: int, host: str, name: str, ids: Iterator[int]) -> None:
        self.index, self.host, self.name, self._ids = index, host, name, ids
        self.lost = False
        self.stored = self.idle_bytes = 0
        self.segments: set[Segment] = set()
        #: What the volume has yet to be asked to make, and to free.
        self.fresh: list[Segment] = []
        self.doomed: list[Segment] = []
        #: By size class: the segments that have a free slot, and the bytes of all.
        self._open: dict[int, dict[Segment, None]] = {}
        self._held: dict[int, int] = {}
        #: Wholly free segments and since when, oldest first.
        self._idle: dict[Segment, float] = {}

    def take(self, nbytes: int) -> Extent:
        kind = size_class(nbytes)
        candidates = self._open.get(kind, ())
        segment = next((s for s in candidates if s.slot >= nbytes), None)
        if segment is None:
            # The value has outgrown these.
            for small in [s for s in candidates if not s.taken]:
                self._destroy(small)
            segment = self._grow(kind, nbytes)
        return self._take_from(segment, nbytes)

    def take_spare(self, kind: int) -> Extent | None:
        """A slot that needs no new memory, and counts for nothing until `fill`."""
        for segment in self._open.get(kind, ()):
            if segment.ready:
                return self._take_from(segment, 0)
        return None

    def fill(self, spare: Extent, nbytes: int) -> None:
        spare.nbytes = nbytes
        self.stored += nbytes

    def _take_from(self, segment: Segment, nbytes: int) -> Extent:
        if self._idle.pop(segment, None) is not None:
            self.idle_bytes -= segment.size
        offset = segment.free.pop()
        if not segment.free:
            del self._open[segment.size_class][segment]
        segment.taken += 1
        self.stored += nbytes
        return Extent(segment, offset, nbytes)

    def _grow(self, kind: int, nbytes: int) -> Segment:
        """Segments grow with their class, so that many values take few descriptors."""
        slot = kind if kind <= _EXACT_FROM else round_up(nbytes, _GRAIN)
        held, (least, most) = self._held.get(kind, 0), _SLAB_SIZES
        slots = max(1, min(max(held // 4, least), most) // slot)
        segment = Segment(self, next(self._ids), slot, slots)
        self._held[kind] = held + segment.size
        self._open.setdefault(kind, {})[segment] = None
        self.segments.add(segment)
        self.fresh.append(segment)
        return segment

    def give_back(self, extent: Extent) -> None:
        segment = extent.segment
        if segment not in self.segments:
            self.stored -= 0 if self.lost else extent.nbytes
            return
        self.stored -= extent.nbytes
        segment.taken -= 1
        if extent.reusable:
            segment.free.append(extent.offset)
            self._open[segment.size_class][segment] = None
        else:
            segment.spoiled = True
        if segment.taken:
            return
        if segment.spoiled or not segment.ready:
            self._destroy(segment)
        else:
            self._idle[segment] = monotonic()
            self.idle_bytes += segment.size

    def trim(self, limit: int | None = None) -> None:
        """By default, keeps room for one put and one slow reader of all that is stored."""
        if limit is None:
            limit = max(2 * self.stored + self.stored // 4, _ALWAYS_KEPT)
        while self._idle and self.idle_bytes > limit:
            self._destroy(next(iter(self._idle)))

    def expire(self, before: float) -> None:
        for segment in [segment for segment, since in self._idle.items() if since < before]:
            self._destroy(segment)

    def refuse(self, segment: Segment, reason: str) -> None:
        segment.refusal = reason
        if segment in self.segments:
            self._destroy(segment)

    def lose(self) -> None:
        self.lost, self.stored = True, 0
        for segment in list(self.segments):
            self._destroy(segment)

    def _destroy(self, segment: Segment) -> None:
        if self._idle.pop(segment, None) is not None:
            self.idle_bytes -= segment.size
        self._open[segment.size_class].pop(segment, None)
        self._held[segment.size_class] -= segment.size
        self.segments.remove(segment)
        self.doomed.append(segment)
