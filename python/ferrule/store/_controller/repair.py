"""Making a lost copy again, and moving apart copies that share a host."""

from __future__ import annotations

from ferrule.store._controller.directory import Directory
from ferrule.store._controller.pool import Pool, Segment, Slot
from ferrule.store._controller.versions import Part, Version
from ferrule.store._protocol import Location


class Repair:
    """Parts that one volume copies from another. It holds their versions meanwhile."""

    def __init__(self, source: Pool, target: Pool) -> None:
        self.source, self.target = source, target
        #: Each part's key and version, the part, the slot to copy from, and the slot to fill.
        self.items: list[tuple[str, Version, Part, Slot, Slot]] = []
        #: The segments that the target may not have made yet.
        self.unready: list[Segment] = []

    def copies(self) -> list[tuple[Location, Location, int]]:
        """The argument of `Volume.copy_from`."""
        return [
            (Location(*old.place), Location(*new.place), new.nbytes) for *_, old, new in self.items
        ]


class Repairer:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        #: Repairs that wait for their target's memory.
        self.waiting: list[Repair] = []
        #: The indices of the volumes that a repair has failed on since the last `try_again`.
        self._failed: set[int] = set()
        self._under_way: set[Part] = set()
        #: The keys that need a copy for which there is no room at present.
        self.postponed: set[str] = set()

    def check_everything(self) -> None:
        """Call it when a volume has come or gone."""
        if self._directory.placement.replicas > 1:
            self._failed.clear()
            self._directory.to_repair.update(self._directory.histories)

    def try_again(self) -> None:
        self._directory.to_repair |= self.postponed
        self._failed.clear()
        self.postponed.clear()

    def plan(self) -> None:
        """Takes memory for one more copy of each part that needs it."""
        directory = self._directory
        repairs: dict[tuple[Pool, Pool], Repair] = {}
        keys, directory.to_repair = directory.to_repair, set()
        for key in keys:
            for version in directory.peek(key).kept:
                for part in () if version.is_lost() else version.parts:
                    if part not in self._under_way:
                        self._plan(key, version, part, repairs)
        self.waiting += repairs.values()

    def _plan(
        self, key: str, version: Version, part: Part, repairs: dict[tuple[Pool, Pool], Repair]
    ) -> None:
        directory, placement = self._directory, self._directory.placement
        part.slots = part.living_slots()
        holders = [slot.segment.pool for slot in part.slots]
        if not placement.is_short(holders) or placement.beside(holders) is None:
            return
        target, capacity = placement.beside(holders, self._failed), directory.capacity
        fits = capacity is None or directory.ledger.stored + part.nbytes <= capacity
        # Enough copies are moved only to a host that has none.
        useless = {pool.host for pool in holders} if len(holders) >= placement.replicas else set()
        if target is None or not fits or target.host in useless:
            self.postponed.add(key)
            return
        pair = holders[0], target
        repair = repairs.get(pair) or repairs.setdefault(pair, Repair(*pair))
        slot = target.take(part.nbytes)
        repair.items.append((key, version, part, part.slots[0], slot))
        repair.unready.append(slot.segment)
        version.holders += 1
        self._under_way.add(part)

    def take_ready(self) -> list[Repair]:
        """The repairs whose memory is there, and which can begin."""
        ready, waiting, self.waiting = [], self.waiting, []
        for repair in waiting:
            unready = repair.unready
            while unready and unready[-1].ready:
                unready.pop()
            if repair.source.lost or repair.target.lost or (unready and unready[-1].refusal):
                self.finish(repair, False)
            elif unready:
                self.waiting.append(repair)
            else:
                ready.append(repair)
        return ready

    def finish(self, repair: Repair, copied: bool) -> None:
        directory = self._directory
        if not copied and not (repair.source.lost or repair.target.lost):
            self._failed.add(repair.target.index)
        repaired = {}
        for key, version, part, _, slot in repair.items:
            if copied and not repair.target.lost:
                part.slots = [*part.living_slots(), slot]
                self._drop_surplus(part)
                repaired[version] = key
            else:
                # The target may still be writing to it.
                slot.reusable = False
                slot.free()
            self._under_way.remove(part)
            directory.to_repair.add(key)
        for version, key in repaired.items():
            if directory.peek(key).find(version.number) is version:
                directory.record_version(key, version)
        for _, version, *_ in repair.items:
            version.release()

    def _drop_surplus(self, part: Part) -> None:
        """After a move to another host: frees one of the two copies that share theirs."""
        if len(part.slots) > self._directory.placement.replicas:
            hosts = [slot.segment.pool.host for slot in part.slots]
            index = max(range(len(hosts)), key=lambda at: (hosts.count(hosts[at]), at))
            slot = part.slots.pop(index)
            # A reader may be in the middle of it, so its bytes must not change.
            slot.reusable = slot.segment.may_discard = False
            slot.free()
