"""The controller's side of a put: reserve new memory, then commit it or give it up.

A put never writes over a readable version, and nothing changes for readers before the commit
(invariant 2).
"""

from __future__ import annotations

from functools import partial
from time import monotonic

from ferrule.store._controller.admission import Admission
from ferrule.store._controller.directory import Directory
from ferrule.store._controller.pool import Pool
from ferrule.store._controller.versions import Draft, Part, Session, Write
from ferrule.store._controller.waitlist import NotYet
from ferrule.store._errors import StoreError, StoreFullError, VolumeLostError, listing, no_answer
from ferrule.store._protocol import SMALL, Location, PutItem, ReservedSlots, size_class


class Intake:
    def __init__(self, directory: Directory) -> None:
        self._directory, self.admission = directory, Admission(directory)

    def reserve(
        self, session: Session, ticket: int, volume: int, items: list[PutItem], timeout: float
    ) -> ReservedSlots:
        pool = self._pool_for(volume)
        admitted = self.admission.admit(session, items)
        writes = session.writes[ticket] = [write for write, _ in admitted]
        for item, (write, wanted) in zip(items, admitted, strict=True):
            self._begin(session, pool, item, write, wanted)
        return self._reply_when_ready(session, ticket, writes, monotonic(), timeout)

    def _pool_for(self, volume: int) -> Pool:
        """That volume's pool or, if it has died, a living one's, on the same host if possible."""
        pools = self._directory.pools
        if not pools[volume].lost:
            return pools[volume]
        living = [pool for pool in pools[volume:] + pools[:volume] if not pool.lost]
        if not living:
            raise VolumeLostError(
                f"Every volume of the store is gone: {listing(pool.name for pool in pools)}. "
                "Call shutdown(), and initialize() again."
            )
        return min(living, key=lambda pool: pool.host != pools[volume].host)

    def _begin(
        self, session: Session, pool: Pool, item: PutItem, write: Write, wanted: list[bool]
    ) -> None:
        key, _, sharding, offers = item
        writer_id, draft = write.writer_id, write.draft
        for (nbytes, table, claim), needed in zip(offers, wanted, strict=True):
            part = Part(pool.take(nbytes), table, claim, writer_id, session) if needed else None
            write.parts.append(part)
            if draft is not None and part is not None:
                draft.expect(part)
        if draft is not None and draft.claims:
            self._directory.history(key).drafts[draft.label, draft.round] = draft
        if sharding is not None and write.rounds is not None:
            assert isinstance(writer_id, int)
            write.rounds.accept(session, writer_id, sharding.layout)
            self._directory.rounds[key] = write.rounds

    def _reply_when_ready(
        self, session: Session, ticket: int, writes: list[Write], since: float, timeout: float
    ) -> ReservedSlots:
        """The reply to `reserve`, once the volume has made every segment that it names."""
        for write in writes:
            for part in filter(None, write.parts):
                segment, pool = part.slot.segment, part.slot.segment.pool
                if segment.refusal or pool.lost:
                    self.abort(session, ticket, touched=False)
                    if segment.refusal:
                        self.admission.drop_superseded(writes)
                    raise self._failure(write.key, pool, segment.refusal)
                if segment.ready:
                    continue
                if monotonic() < since + timeout:
                    retry = partial(self._reply_when_ready, session, ticket, writes, since, timeout)
                    raise NotYet(ticket, segment.id, 0, since + timeout, retry)
                self.abort(session, ticket, touched=False)
                raise no_answer(pool.name, timeout, f"The put of {write.key!r} was given up.")
        locations = [
            [part.slot.location_for(session) if part else None for part in write.parts]
            for write in writes
        ]
        return ReservedSlots(locations, monotonic() - since)

    def _failure(self, key: str, pool: Pool, refusal: str = "") -> StoreError:
        if pool.lost:
            return VolumeLostError(f"The put of {key!r} failed: {pool.name} is gone. Put it again.")
        return StoreFullError(
            f"The put of {key!r} does not fit in the memory of {pool.name}: {refusal}. Delete "
            "keys, or spread the volumes over more hosts."
        )

    def commit(self, session: Session, ticket: int, volume: int) -> Location | None:
        """Makes all keys of a put visible at once. After a small one, returns a spare slot."""
        writes, deaths = session.writes[ticket], self._directory.ledger.deaths
        try:
            for write in writes:
                if not write.sharded:
                    self.admission.check_label(write.key, write.label)
                for part in filter(None, write.parts):
                    if part.is_lost():
                        raise self._failure(write.key, part.slot.segment.pool)
                if write.draft is not None and (lost := write.draft.forget_lost(deaths)):
                    raise self._failure(write.key, lost.slot.segment.pool)
        except StoreError:
            self.abort(session, ticket, touched=False)
            raise
        del session.writes[ticket]
        for write in writes:
            parts = [part for part in write.parts if part]
            if write.sharded:
                self._commit_shards(write, parts)
                # A replica may come after the key's deletion.
                self._directory.forget_if_empty(write.key)
            else:
                self._publish(write.key, write.label, parts)
        if len(writes) == 1 and not writes[0].sharded:
            return self._spare(session, volume, parts[0].slot.nbytes)
        return None

    def _publish(
        self, key: str, label: int | None, parts: list[Part], source: Draft | None = None
    ) -> None:
        history = self._directory.history(key)
        history.publish(label, parts, self._directory.keep, source)
        self._directory.changed.append((key, history.kept[-1].number))

    def _commit_shards(self, write: Write, parts: list[Part]) -> None:
        history, draft = self._directory.histories.get(write.key), write.draft
        if history is not None and write.label is not None:
            history.labels[write.writer_id] = max(
                write.label, history.labels.get(write.writer_id, -1)
            )
        if draft is None:
            return
        for part in parts:
            draft.commit(part)
        if draft.is_complete():
            if write.rounds is not None:
                write.rounds.committed = draft.round
            self._publish(write.key, draft.label, draft.take_parts(), draft)

    def _spare(self, session: Session, volume: int, nbytes: int) -> Location | None:
        place = volume, size_class(nbytes)
        if nbytes > SMALL or place in session.spares:
            return None
        slot = self._pool_for(volume).take_spare(place[1])
        if slot is None:
            return None
        session.spares[place] = slot
        return slot.location_for(session)

    def commit_spare(
        self, session: Session, volume: int, key: str, label: int | None, nbytes: int, table: bytes
    ) -> Location | None:
        slot = session.spares.pop((volume, size_class(nbytes)))
        pool = slot.segment.pool
        try:
            if pool.lost:
                raise self._failure(key, pool)
            self.admission.check_label(key, label)
            self.admission.check_capacity([Write(key, label, session, False)], nbytes)
        except StoreError:
            slot.free()
            raise
        pool.fill(slot, nbytes)
        self._publish(key, label, [Part(slot, table, None, session, session)])
        return self._spare(session, volume, nbytes)

    def return_spare(self, session: Session, volume: int, size_class: int) -> None:
        session.spares.pop((volume, size_class)).free()

    def abort(self, session: Session, ticket: int, touched: bool = True) -> None:
        """Frees the memory of a put that will not commit.

        `touched` says that the writer was told its locations. A write may then still be in flight,
        so the slots are never reused.
        """
        for write in session.writes.pop(ticket, ()):
            draft = write.draft
            for part in filter(None, write.parts):
                part.slot.reusable = not touched
                if draft is not None:
                    draft.withdraw(part)
                part.slot.free()
            if write.rounds is not None:
                write.rounds.desync_reason = (
                    write.rounds.desync_reason or "an earlier put failed on one rank"
                )
            history = self._directory.peek(write.key)
            if draft is not None and not draft.claims and draft in history.drafts.values():
                history.drop(draft)
                self._directory.forget_if_empty(write.key)

    def abandon_writes(self, session: Session) -> None:
        for ticket in list(session.writes):
            self.abort(session, ticket)
        while session.spares:
            _, slot = session.spares.popitem()
            # A write to it from another host may still be in flight.
            slot.reusable = False
            slot.free()
        for key, rounds in list(self._directory.rounds.items()):
            rounds.note_exit(session)
            self.admission.forget_abandoned_rounds(key)
