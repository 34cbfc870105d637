"""The controller's messages to volumes: which there are, their memory, and copies between them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from ferrule._future import Future, error_of
from ferrule.actor import SupervisionError, UnreachableError
from ferrule.store._controller.directory import Directory
from ferrule.store._controller.journal import VOLUMES, Entry
from ferrule.store._controller.pool import Pool, Segment
from ferrule.store._controller.repair import Repair, Repairer
from ferrule.store._errors import StoreError, listing
from ferrule.store._volume import VolumeInfo

#: Runs an action under the controller's lock, once a future is done.
When: TypeAlias = Callable[[Future[Any], Callable[[], object]], None]


class _Record(NamedTuple):
    info: VolumeInfo
    first_segment: int
    lost: bool


def _is_gone(error: BaseException | None) -> bool:
    return isinstance(error, SupervisionError) and not isinstance(error, UnreachableError)


class Volumes:
    def __init__(self, directory: Directory, when: When) -> None:
        self._directory, self._when = directory, when
        self.repairer = Repairer(directory)
        #: In the order of the directory's pools.
        self.infos: list[VolumeInfo] = []
        self._indices: dict[str, int] = {}
        #: Grows with each change of `infos`, so that a client can tell that its own are old.
        self.roster = 0

    def record(self, pool: Pool) -> Entry:
        return VOLUMES, pool.index, _Record(self.infos[pool.index], pool.first_segment, pool.lost)

    def restore(self, records: dict[int, _Record]) -> None:
        """Takes the last controller's volumes. Call `resume` once their slots are known too."""
        for _, (info, first_segment, lost) in sorted(records.items()):
            pool = self._enter(info)
            pool.first_segment = first_segment
            if lost:
                pool.lose()

    def resume(self) -> None:
        first = next(self._directory.ledger.segment_ids)
        for pool in list(self._directory.pools):
            self._take_inventory(pool, first)
            self._watch(pool)
        self.repairer.check_everything()

    def has(self, info: VolumeInfo) -> bool:
        return info.id in self._indices

    def _living_by_process(self) -> dict[str, VolumeInfo]:
        pairs = zip(self.infos, self._directory.pools, strict=True)
        return {info.process: info for info, pool in pairs if not pool.lost}

    def check_new(self, infos: list[VolumeInfo]) -> None:
        """A proc has one volume at most, so that copies in different volumes never die together."""
        living = self._living_by_process()
        taken = [
            f"rank {info.rank} has {living[info.process].name}"
            for info in infos
            if info.process in living and not self.has(info)
        ]
        if taken:
            raise StoreError(
                f"Some procs of the mesh have a volume of this store already: {listing(taken, 8)}. "
                "A second one would add no room, and copies in both would die together. Nothing "
                "was changed. Give add_volumes() new procs, or a slice without these."
            )

    def add(self, info: VolumeInfo) -> None:
        """Takes a new volume, or one that has been restarted and so is empty."""
        index = self._indices.get(info.id)
        if index is not None:
            if info.restarts <= self.infos[index].restarts:
                return
            self._lose(self._directory.pools[index])
            if info.process in self._living_by_process():
                return  # Its proc was given another volume before this one was back.
        pool = self._enter(info)
        pool.first_segment = next(self._directory.ledger.segment_ids)
        self._note_change(pool)
        # Requests for an earlier process's memory may have waited, and reached this one.
        self._take_inventory(pool, pool.first_segment)
        self._watch(pool)

    def _enter(self, info: VolumeInfo) -> Pool:
        index = self._indices.setdefault(info.id, len(self.infos))
        self.roster += info.restarts + 1
        if index < len(self.infos):
            self.roster -= self.infos[index].restarts + 1
        info = info._replace(rank=index)
        pool = Pool(index, info.host, info.name, self._directory.ledger, info.job_host)
        self.infos[index : index + 1] = [info]
        self._directory.pools[index : index + 1] = [pool]
        return pool

    def _watch(self, pool: Pool) -> None:
        if not pool.lost:
            info = self.infos[pool.index]
            self._when(info.proc.ended(), lambda: self._lose(pool))
            # The actor also ends with the process that spawned it, while its own proc lives on.
            self._when(info.actor._links()[0].when_gone(), lambda: self._lose(pool))

    def _lose(self, pool: Pool) -> None:
        if not pool.lost:
            pool.lose()
            self._note_change(pool)

    def _note_change(self, pool: Pool) -> None:
        self._directory.journal.append(self.record(pool))
        self._directory.placement.forget_choices()
        self.repairer.check_everything()
        if self._directory.on_volumes:
            self._directory.on_volumes()

    def _take_inventory(self, pool: Pool, first: int, attempts: int = 3) -> None:
        """Has the volume free the segments below `first` that no version needs, and checks that it
        is the process that has the others."""
        needed = [segment.id for segment in pool.segments]
        reply = self.infos[pool.index].actor.retain.call_one(needed, first)

        def answered() -> None:
            if error := error_of(reply):
                if _is_gone(error):
                    self._lose(pool)
                elif attempts > 1:
                    self._take_inventory(pool, first, attempts - 1)
                return
            info, held = reply.get()
            if any(s.id < first and s.id not in held for s in pool.segments):
                self._lose(pool)
            self.add(info)

        self._when(reply, answered)

    def apply(self, pool: Pool) -> None:
        """Has the volume make and free the segments that its pool has."""
        if pool.to_destroy:
            self._destroy(pool)
        if pool.to_create:
            segments, pool.to_create = pool.to_create, []
            self._create(pool, segments, first_try=True)

    def _destroy(self, pool: Pool) -> Future[None] | None:
        segments, pool.to_destroy = pool.to_destroy, []
        self._directory.changed += [(segment.id, 0) for segment in segments]
        if pool.lost or not segments:
            return None
        discards = {segment.id: segment.may_discard for segment in segments}
        return self.infos[pool.index].actor.destroy.call_one(discards)

    def _create(self, pool: Pool, segments: list[Segment], first_try: bool) -> None:
        segments = [segment for segment in segments if segment in pool.segments]
        if not segments:
            return
        reply = self.infos[pool.index].actor.create.call_one({s.id: s.size for s in segments})

        def answered() -> None:
            error = error_of(reply)
            if _is_gone(error):
                self._lose(pool)
                return
            refusal = str(error) if error else reply.get()
            if refusal and first_try:
                self._directory.bases.make_room()
                self._empty_pools(pool.host, lambda: self._create(pool, segments, first_try=False))
                return
            for segment in segments:
                self._directory.changed.append((segment.id, 0))
                if refusal:
                    pool.refuse(segment, refusal)
                else:
                    segment.ready = True

        self._when(reply, answered)

    def _empty_pools(self, host: str, then: Callable[[], object]) -> None:
        """Frees the idle memory of every volume on a host, one after another."""
        for pool in self._directory.pools:
            if pool.host == host and pool.idle_bytes:
                pool.trim(0)
                if freed := self._destroy(pool):
                    self._when(freed, lambda: self._empty_pools(host, then))
                    return
        then()

    def repair(self) -> None:
        """Plans the copies that are missing, and starts those that have their memory."""
        self.repairer.plan()
        for repair in self.repairer.take_ready():
            self._copy(repair)

    def _copy(self, repair: Repair) -> None:
        source, target = self.infos[repair.source.index], self.infos[repair.target.index]
        reply = target.actor.copy_from.call_one(source, repair.copies())
        self._when(reply, lambda: self.repairer.finish(repair, error_of(reply) is None))
