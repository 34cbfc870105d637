"""The controller's side of a put: reserve new memory, then commit it or give it up.

A put never writes over a readable version, and nothing changes for readers before the commit
(invariant 2).
"""

from __future__ import annotations

from functools import partial
from operator import attrgetter
from time import monotonic

from ferrule.store._controller.admission import Admission
from ferrule.store._controller.directory import Directory
from ferrule.store._controller.journal import HISTORY
from ferrule.store._controller.pool import Pool, Slot, location_of
from ferrule.store._controller.versions import Part, Session, Write, writer_number
from ferrule.store._controller.waitlist import NotYet
from ferrule.store._errors import (
    PutAgainError,
    StoreError,
    VolumeLostError,
    no_answer,
    no_room,
)
from ferrule.store._protocol import SMALL, SPREAD, Location, PutItem, ReservedSlots, size_class

_NEW_CONTROLLER = "The put was given its memory by an earlier controller."


class Intake:
    def __init__(self, directory: Directory) -> None:
        self._directory, self.admission = directory, Admission(directory)
        self._placement = directory.placement
        #: Whether writers are given spare slots.
        self.gives_spares = True

    def reserve(
        self,
        session: Session,
        ticket: int,
        volume: int,
        items: list[PutItem],
        timeout: float,
        avoid: tuple[int, ...] = (),
    ) -> ReservedSlots:
        if ticket in session.writes:
            self.abort(session, ticket, again=True)
        pools = self._placement.pools_for(max(volume, 0), avoid)
        admitted = self.admission.admit(session, ticket, items, len(pools))
        writes = session.writes[ticket] = [write for write, _ in admitted]
        for item, (write, wanted) in zip(items, admitted, strict=True):
            self._begin(session, ticket, None if volume == SPREAD else pools, item, write, wanted)
        return self._reply_when_ready(session, ticket, writes, monotonic(), timeout, set(avoid))

    def _emptiest(self) -> list[Pool]:
        living = (pool for pool in self._directory.pools if not pool.lost)
        return self._placement.pools_for(min(living, key=attrgetter("stored")).index)

    def _begin(
        self,
        session: Session,
        ticket: int,
        pools: list[Pool] | None,
        item: PutItem,
        write: Write,
        wanted: list[bool],
    ) -> None:
        key, _, sharding, offers = item
        writer_id, draft = write.writer_id, write.draft
        for (nbytes, table, claim), needed in zip(offers, wanted, strict=True):
            part = None
            if needed:
                slots = [pool.take(nbytes) for pool in pools or self._emptiest()]
                part = Part(slots, table, claim, writer_id, session)
            write.parts.append(part)
            if draft is not None and part is not None:
                draft.expect(part)
        if draft is not None and draft.claims:
            self._directory.history(key).drafts[draft.label, draft.round] = draft
        if sharding is not None and write.rounds is not None:
            assert isinstance(writer_id, int)
            write.rounds.accept(session, ticket, writer_id, sharding.layout)
            self._directory.rounds[key] = write.rounds
            self._directory.record_rounds(key, session)

    def _reply_when_ready(
        self,
        session: Session,
        ticket: int,
        writes: list[Write],
        since: float,
        timeout: float,
        avoid: set[int],
    ) -> ReservedSlots:
        """The reply to `reserve`, once the volumes have made every segment that it names."""
        awaited = None
        for write in writes:
            for part in filter(None, write.parts):
                for slot in part.slots:
                    if slot.segment.refusal or slot.segment.pool.lost:
                        self._replace_or_fail(session, ticket, write, part, slot, avoid)
                for slot in part.slots:
                    if awaited is None and not slot.segment.ready:
                        awaited = write.key, slot.segment
        if awaited is not None:
            key, segment = awaited
            if monotonic() < since + timeout:
                retry = partial(
                    self._reply_when_ready, session, ticket, writes, since, timeout, avoid
                )
                raise NotYet(ticket, segment.id, 0, since + timeout, retry)
            self.abort(session, ticket, touched=False)
            raise no_answer(segment.pool.name, timeout, f"The put of {key!r} was given up.")
        locations = [
            [location_of(part.slots, session) if part else None for part in write.parts]
            for write in writes
        ]
        return ReservedSlots(locations, monotonic() - since)

    def _replace_or_fail(
        self, session: Session, ticket: int, write: Write, part: Part, slot: Slot, avoid: set[int]
    ) -> None:
        """For a slot whose volume is full or dead: takes one in another, or ends the put."""
        refusal, pool = slot.segment.refusal, slot.segment.pool
        if self._placement.may_spill:
            others = [other for other in part.slots if other is not slot]
            if not pool.lost:
                avoid.add(pool.index)
            holders = [other.segment.pool for other in others] or [pool]
            substitute = self._placement.beside(holders, avoid)
            if substitute is not None:
                part.slots = [*others, substitute.take(slot.nbytes)]
                slot.free()
                return
            if pool.lost and self._placement.replicas > 1:
                self.abort(session, ticket, touched=False, again=True)
                raise PutAgainError(f"{pool.name} is gone.")
        writes = session.writes[ticket]
        self.abort(session, ticket, touched=False)
        if refusal:
            self.admission.drop_superseded(writes)
        raise self._failure(write.key, pool, refusal)

    def _failure(self, key: str, pool: Pool, refusal: str = "") -> StoreError:
        if pool.lost:
            return VolumeLostError(f"The put of {key!r} failed: {pool.name} is gone. Put it again.")
        return no_room(
            f"The put of {key!r} does not fit in ",
            f"the memory of {pool.name}: {refusal}",
            "Delete keys, or spread the volumes over more hosts.",
        )

    def _check_copies(self, key: str, slots: list[Slot]) -> None:
        """A put is done only when all of its copies are."""
        for slot in slots:
            pool = slot.segment.pool
            if pool.lost and self._placement.replicas > 1:
                raise PutAgainError(f"{pool.name} is gone.")
            if pool.lost:
                raise self._failure(key, pool)

    def commit(self, session: Session, ticket: int, volume: int) -> Location | None:
        """Makes all keys of a put visible at once. After a small one, returns a spare slot."""
        writes, deaths = session.writes.get(ticket), self._directory.ledger.deaths
        if writes is None:
            raise PutAgainError(_NEW_CONTROLLER)
        try:
            for write in writes:
                if not write.sharded:
                    self.admission.check_label(write.key, write.label)
                for part in filter(None, write.parts):
                    self._check_copies(write.key, part.slots)
                if write.draft is not None and (lost := write.draft.forget_lost(deaths)):
                    raise self._failure(write.key, lost.slots[0].segment.pool)
        except StoreError as error:
            self.abort(session, ticket, touched=False, again=isinstance(error, PutAgainError))
            raise
        del session.writes[ticket]
        for write in writes:
            parts = [part for part in write.parts if part]
            if write.sharded:
                self._commit_shards(session, write, parts)
                # A replica may come after the key's deletion.
                self._directory.forget_if_empty(write.key)
            else:
                self._directory.publish(write.key, write.label, parts)
        if len(writes) == 1 and not writes[0].sharded and volume != SPREAD:
            return self._spare(session, volume, parts[0].nbytes)
        return None

    def take_parts(self, session: Session, ticket: int) -> list[Part]:
        """Ends a `RELOAD`, and gives what it wrote."""
        if ticket not in session.writes:
            raise PutAgainError(_NEW_CONTROLLER)
        [write] = session.writes[ticket]
        parts = list(filter(None, write.parts))
        for part in parts:
            self._check_copies(write.key, part.slots)
        del session.writes[ticket]
        return parts

    def _commit_shards(self, session: Session, write: Write, parts: list[Part]) -> None:
        directory, key, draft = self._directory, write.key, write.draft
        history = directory.histories.get(key)
        if history is not None and write.label is not None:
            label = max(write.label, history.labels.get(write.writer_id, -1))
            history.labels[write.writer_id] = label
            name = "label", writer_number(write.writer_id)
            directory.journal.append(((HISTORY, key), name, label))
        if draft is not None:
            for part in parts:
                draft.commit(part)
            if draft.is_complete():
                if write.rounds is not None:
                    write.rounds.committed = draft.round
                directory.publish(key, draft.label, draft.take_parts(), draft)
            elif committed := [part for part in parts if part.committed]:
                directory.journal += draft.entries(committed)
        if write.rounds is not None:
            write.rounds.close(session, failed=False)
            directory.record_rounds(key, session)

    def _spare(self, session: Session, volume: int, nbytes: int) -> Location | None:
        place = volume, size_class(nbytes)
        if nbytes > SMALL or place in session.spares or not self.gives_spares:
            return None
        slots = []
        for pool in self._placement.pools_for(volume):
            if slot := pool.take_spare(place[1]):
                slots.append(slot)
        if len(slots) < self._placement.replicas:
            for slot in slots:
                slot.free()
            return None
        session.spares[place] = slots
        return location_of(slots, session)

    def _take_spare(self, session: Session, volume: int, kind: int, segment: int) -> list[Slot]:
        """Empty if the client means a spare that an earlier controller gave it."""
        slots = session.spares.get((volume, kind))
        if slots is None or slots[0].segment.id != segment:
            return []
        return session.spares.pop((volume, kind))

    def commit_spare(
        self,
        session: Session,
        volume: int,
        segment: int,
        key: str,
        label: int | None,
        nbytes: int,
        table: bytes,
    ) -> Location | None:
        directory = self._directory
        slots = self._take_spare(session, volume, size_class(nbytes), segment)
        if not slots:
            raise PutAgainError(_NEW_CONTROLLER)
        try:
            if directory.ledger.deaths:
                self._check_copies(key, slots)
            if label is not None:
                self.admission.check_label(key, label)
            if directory.capacity is not None:
                write = Write(key, label, session, False)
                self.admission.check_capacity([write], nbytes * len(slots))
        except StoreError:
            for slot in slots:
                slot.free()
            raise
        for slot in slots:
            slot.segment.pool.fill(slot, nbytes)
        directory.publish(key, label, [Part(slots, table, None, session, session)])
        return self._spare(session, volume, nbytes)

    def return_spare(
        self, session: Session, volume: int, size_class: int, segment: int, touched: bool
    ) -> None:
        for slot in self._take_spare(session, volume, size_class, segment):
            slot.reusable = not touched
            slot.free()

    def abort(
        self, session: Session, ticket: int, touched: bool = True, again: bool = False
    ) -> None:
        """Frees the memory of a put that will not commit.

        `touched` says that the writer was told its locations. A write may then still be in flight,
        so the slots are never reused. `again` says that the put will begin again.
        """
        for write in session.writes.pop(ticket, ()):
            draft = write.draft
            for part in filter(None, write.parts):
                for slot in part.slots:
                    slot.reusable = not touched
                if draft is not None:
                    draft.withdraw(part)
                part.free()
            if write.rounds is not None:
                if again:
                    write.rounds.take_back(session)
                else:
                    write.rounds.close(session, failed=True)
                self._directory.record_rounds(write.key, session)
            history = self._directory.peek(write.key)
            if draft is not None and not draft.claims and draft in history.drafts.values():
                history.drop(draft)
                self._directory.forget_if_empty(write.key)

    def abandon_writes(self, session: Session) -> None:
        for ticket in list(session.writes):
            self.abort(session, ticket)
        while session.spares:
            for slot in session.spares.popitem()[1]:
                # A write to it from another host may still be in flight.
                slot.reusable = False
                slot.free()
        for key, rounds in list(self._directory.rounds.items()):
            if rounds.note_exit(session):
                self._directory.record_rounds(key, session)
            self.admission.forget_abandoned_rounds(key)
