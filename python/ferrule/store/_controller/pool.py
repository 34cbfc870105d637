"""The controller's account of one volume's memory.

Faulting pages in costs five times as much as copying into them, so freed segments are kept for
later puts. A segment is cut into equal slots: many for small values, and one for a large one.
"""

from __future__ import annotations

from itertools import count
from time import monotonic

from ferrule.store._controller.process import ClientProcess
from ferrule.store._protocol import Location, Place, round_up, size_class

#: A multiple of every page size.
_GRAIN = 64 << 10
#: Above this size a slot fits its value, and is not rounded up to its class.
_EXACT_FROM = 1 << 20
#: The smallest and the largest segment that is cut into several slots.
_SLAB_SIZES = 256 << 10, 64 << 20
#: Idle bytes that a volume keeps however little it stores.
_ALWAYS_KEPT = 1 << 20


class Ledger:
    """What the pools of one store share, so that no request has to visit them all."""

    def __init__(self, first_segment: int = 1) -> None:
        self.segment_ids = count(first_segment)
        self.segments: dict[int, Segment] = {}
        #: The sums of each pool's `stored` and `idle_bytes`.
        self.stored = self.idle_bytes = 0
        self.deaths = 0
        #: The pools that have changed since the controller last looked.
        self.changed: set[Pool] = set()


class Segment:
    """One memfd of a volume."""

    def __init__(self, pool: Pool, id: int, slot_size: int, slots: int) -> None:
        self.pool, self.id, self.slot_size = pool, id, slot_size
        self.size_class = size_class(slot_size)
        self.size = round_up(slot_size * slots, _GRAIN)
        self.free = list(range((slots - 1) * slot_size, -1, -slot_size))
        self.taken = 0
        #: Whether the volume has made it. If it could not, `refusal` says why.
        self.ready = False
        self.refusal = ""
        #: Whether a slot of it can never be reused. It is then freed, not pooled, once empty.
        self.quarantined = False
        #: Whether freeing it may also empty the mappings that clients still have of it.
        self.may_discard = True
        #: The living clients that have been told of it.
        self.users: set[ClientProcess] = set()


class Slot:
    """The memory of one part."""

    __slots__ = ("nbytes", "offset", "place", "reusable", "segment")

    def __init__(self, segment: Segment, offset: int, nbytes: int) -> None:
        self.segment, self.offset, self.nbytes = segment, offset, nbytes
        #: The fields of its `Location`.
        self.place = segment.pool.index, segment.id, segment.size, offset
        #: False if a process that the controller has given up on may still be using it.
        self.reusable = True

    def place_for(self, client: ClientProcess) -> Place:
        """Where the slot is. `client` will be told when its segment is freed."""
        segment = self.segment
        segment.users.add(client)
        client.segments.add(segment.id)
        return self.place

    def free(self) -> None:
        self.segment.pool.give_back(self)


def location_of(slots: list[Slot], client: ClientProcess) -> Location:
    """The first slot's location, with the others as its copies."""
    first = slots[0].place_for(client)
    if len(slots) == 1:
        return Location(*first)
    copies = tuple(Location(*slot.place_for(client)) for slot in slots[1:])
    return Location(*first)._replace(copies=copies)


class Pool:
    def __init__(
        self, index: int, host: str, name: str, ledger: Ledger, job_host: str = ""
    ) -> None:
        self.index, self.host, self.name, self._ledger = index, host, name, ledger
        self.job_host = job_host
        self.lost = False
        #: Segments with lower ids were in an earlier process of this volume.
        self.first_segment = 0
        self.stored = self.idle_bytes = 0
        self.segments: set[Segment] = set()
        #: What the volume has yet to be asked to make, and to free.
        self.to_create: list[Segment] = []
        self.to_destroy: list[Segment] = []
        #: By size class: the segments that have a free slot, and the bytes of all.
        self._open: dict[int, dict[Segment, None]] = {}
        self._held: dict[int, int] = {}
        #: Wholly free segments and since when, oldest first.
        self._idle: dict[Segment, float] = {}

    def _count(self, stored: int = 0, idle: int = 0) -> None:
        ledger = self._ledger
        self.stored += stored
        ledger.stored += stored
        self.idle_bytes += idle
        ledger.idle_bytes += idle
        ledger.changed.add(self)

    def take(self, nbytes: int) -> Slot:
        kind = size_class(nbytes)
        candidates = self._open.get(kind, ())
        segment = next((s for s in candidates if s.slot_size >= nbytes), None)
        if segment is None:
            # These segments' slots are too small for the value, which has grown.
            for small in [s for s in candidates if not s.taken]:
                self._destroy(small)
            segment = self._grow(kind, nbytes)
        return self._take_from(segment, nbytes)

    def take_spare(self, kind: int) -> Slot | None:
        """A slot that needs no new memory, and counts for nothing until `fill`."""
        for segment in self._open.get(kind, ()):
            if segment.ready:
                return self._take_from(segment, 0)
        return None

    def fill(self, spare: Slot, nbytes: int) -> None:
        spare.nbytes = nbytes
        self._count(nbytes)

    def _take_from(self, segment: Segment, nbytes: int) -> Slot:
        if self._idle.pop(segment, None) is not None:
            self._count(idle=-segment.size)
        offset = segment.free.pop()
        if not segment.free:
            del self._open[segment.size_class][segment]
        segment.taken += 1
        if nbytes:
            self._count(nbytes)
        return Slot(segment, offset, nbytes)

    def _grow(self, kind: int, nbytes: int) -> Segment:
        """Segments grow with their class, so that many values take few descriptors."""
        slot_size = kind if kind <= _EXACT_FROM else round_up(nbytes, _GRAIN)
        held, (least, most) = self._held.get(kind, 0), _SLAB_SIZES
        slots = max(1, min(max(held // 4, least), most) // slot_size)
        segment = Segment(self, next(self._ledger.segment_ids), slot_size, slots)
        self._add(segment)
        self._open[kind][segment] = None
        self.to_create.append(segment)
        self._ledger.changed.add(self)
        return segment

    def _add(self, segment: Segment) -> None:
        kind = segment.size_class
        self._held[kind] = self._held.get(kind, 0) + segment.size
        self._open.setdefault(kind, {})
        self.segments.add(segment)
        self._ledger.segments[segment.id] = segment

    def adopt(self, id: int, size: int, offset: int, nbytes: int) -> Slot:
        """A slot that an earlier controller filled. No slot of its segment is used again."""
        if self.lost or id < self.first_segment:
            name = self.name if id >= self.first_segment else f"an earlier process of {self.name}"
            gone = Pool(self.index, self.host, name, self._ledger)
            gone.lose()
            return Slot(Segment(gone, id, size, 1), offset, nbytes)
        segment = self._ledger.segments.get(id)
        if segment is None:
            segment = Segment(self, id, size, 1)
            segment.ready, segment.may_discard, segment.free = True, False, []
            self._add(segment)
        segment.taken += 1
        self._count(nbytes)
        slot = Slot(segment, offset, nbytes)
        slot.reusable = False
        return slot

    def give_back(self, slot: Slot) -> None:
        segment = slot.segment
        if segment not in self.segments:
            self._count(0 if self.lost else -slot.nbytes)
            return
        self._count(-slot.nbytes)
        segment.taken -= 1
        if slot.reusable:
            segment.free.append(slot.offset)
            self._open[segment.size_class][segment] = None
        else:
            segment.quarantined = True
        if segment.taken:
            return
        if segment.quarantined or not segment.ready:
            self._destroy(segment)
        else:
            self._idle[segment] = monotonic()
            self._count(idle=segment.size)

    def trim(self, limit: int | None = None) -> None:
        """Frees idle memory down to `limit`. The default leaves room to overwrite all that is
        stored once, while one slow reader holds the old version."""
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
        self._ledger.deaths += not self.lost
        self.lost = True
        self._count(-self.stored)
        for segment in list(self.segments):
            self._destroy(segment)

    def _destroy(self, segment: Segment) -> None:
        if self._idle.pop(segment, None) is not None:
            self._count(idle=-segment.size)
        self._open[segment.size_class].pop(segment, None)
        self._held[segment.size_class] -= segment.size
        self.segments.remove(segment)
        del self._ledger.segments[segment.id]
        for user in segment.users:
            user.segments.remove(segment.id)
            user.freed.append(segment.id)
        self.to_destroy.append(segment)
        self._ledger.changed.add(self)
