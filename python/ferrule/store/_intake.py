"""The controller's side of a put: reserve new memory, then commit it or give it up.

A put never writes over a readable version, and nothing changes for readers before the commit
(invariant 2).
"""

from __future__ import annotations

from time import monotonic

from ferrule.store._admission import Admission
from ferrule.store._directory import NotYet
from ferrule.store._errors import StoreError, StoreFullError, VolumeLostError, listing
from ferrule.store._pool import SMALL, size_class
from ferrule.store._versions import Draft, Part, Write, free

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ferrule.store._directory import Directory
    from ferrule.store._pool import Location, Pool
    from ferrule.store._versions import Item, Session

    Placed = tuple[list[list[Location | None]], float]


class Intake:
    def __init__(self, directory: Directory) -> None:
        self._directory, self.admission = directory, Admission(directory)

    def reserve(self, session: Session, ticket: int, volume: int, items: list[Item]) -> Placed:
        """Where to write each part (`None` for a replica), and the seconds spent on new memory."""
        pool = self._pool_for(volume)
        admitted = self.admission.admit(session, items)
        writes = session.writes[ticket] = [write for write, _ in admitted]
        for item, (write, wanted) in zip(items, admitted, strict=True):
            self._begin(session, pool, item, write, wanted)
        return self._placed(session, ticket, writes, monotonic())

    def _pool_for(self, volume: int) -> Pool:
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
        self, session: Session, pool: Pool, item: Item, write: Write, wanted: list[bool]
    ) -> None:
        key, _, sharding, offers = item
        seat, draft = write.seat, write.draft
        for (nbytes, table, claim), needed in zip(offers, wanted, strict=True):
            part = Part(pool.take(nbytes), table, claim, seat, session) if needed else None
            write.parts.append(part)
            if draft is not None and part is not None:
                draft.expect(part)
        if draft is not None and draft.claims:
            self._directory.history(key).drafts[draft.label, draft.round] = draft
        if sharding is not None and write.rounds is not None:
            assert isinstance(seat, int)
            write.rounds.accept(session, seat, sharding[0])
            self._directory.rounds[key] = write.rounds

    def _placed(self, session: Session, ticket: int, writes: list[Write], since: float) -> Placed:
        if ticket not in session.writes:
            raise StoreError("The put was given up.")
        for write in writes:
            for part in filter(None, write.parts):
                segment = part.extent.segment
                if segment.refusal or segment.pool.lost:
                    self.abort(session, ticket, touched=False)
                    if segment.refusal:
                        self.admission.drop_superseded(writes)
                    raise self._failure(write.key, segment.pool, segment.refusal)
                if not segment.ready:
                    raise NotYet(segment.id, lambda: self._placed(session, ticket, writes, since))
        places = [[p.extent.shown_to(session.id) if p else None for p in w.parts] for w in writes]
        return places, monotonic() - since

    def _failure(self, key: str, pool: Pool, refusal: str = "") -> StoreError:
        if pool.lost:
            return VolumeLostError(f"The put of {key!r} failed: {pool.name} is gone. Put it again.")
        return StoreFullError(
            f"The put of {key!r} does not fit in the memory of {pool.name}: {refusal}. Delete "
            "keys, or spread the volumes over more hosts."
        )

    def commit(self, session: Session, ticket: int, volume: int) -> Location | None:
        """Makes all keys of a put visible at once. After a small one, gives room for the next."""
        writes = session.writes[ticket]
        try:
            for write in writes:
                if not write.sharded:
                    self.admission.check_label(write.key, write.label)
                for part in filter(None, write.parts):
                    if part.is_lost():
                        raise self._failure(write.key, part.extent.segment.pool)
                if write.draft is not None and (lost := write.draft.forget_lost()):
                    raise self._failure(write.key, lost.extent.segment.pool)
        except StoreError:
            self.abort(session, ticket, touched=False)
            raise
        del session.writes[ticket]
        for write in writes:
            parts = [part for part in write.parts if part]
            if write.sharded:
                self._land(write, parts)
                # A replica may come after the key's deletion.
                self._directory.forget_if_empty(write.key)
            else:
                self._publish(write.key, write.label, parts)
        if len(writes) == 1 and not writes[0].sharded:
            return self._spare(session, volume, parts[0].extent.nbytes)
        return None

    def _publish(
        self, key: str, label: int | None, parts: list[Part], source: Draft | None = None
    ) -> None:
        self._directory.history(key).publish(label, parts, self._directory.keep, source)
        self._directory.news.append(key)

    def _land(self, write: Write, parts: list[Part]) -> None:
        history, draft = self._directory.histories.get(write.key), write.draft
        if history is not None and write.label is not None:
            history.labels[write.seat] = max(write.label, history.labels.get(write.seat, -1))
        if draft is None:
            return
        for part in parts:
            draft.land(part)
        if draft.is_complete():
            if write.rounds is not None:
                write.rounds.committed = draft.round
            self._publish(write.key, draft.label, draft.take_parts(), draft)

    def _spare(self, session: Session, volume: int, nbytes: int) -> Location | None:
        place = volume, size_class(nbytes)
        if nbytes > SMALL or place in session.spares:
            return None
        extent = self._pool_for(volume).take_spare(place[1])
        if extent is None:
            return None
        session.spares[place] = extent
        return extent.shown_to(session.id)

    def commit_spare(
        self, session: Session, volume: int, key: str, label: int | None, nbytes: int, table: bytes
    ) -> Location | None:
        """A whole put in one message, of a value that was written to the room given in advance."""
        extent = session.spares.pop((volume, size_class(nbytes)))
        pool = extent.segment.pool
        try:
            if pool.lost:
                raise self._failure(key, pool)
            self.admission.check_label(key, label)
            self.admission.check_capacity([Write(key, label, session, False)], nbytes)
        except StoreError:
            free(extent)
            raise
        pool.fill(extent, nbytes)
        self._publish(key, label, [Part(extent, table, None, session, session)])
        return self._spare(session, volume, nbytes)

    def return_spare(self, session: Session, kind: tuple[int, int]) -> None:
        free(session.spares.pop(kind))

    def abort(self, session: Session, ticket: int, touched: bool = True) -> None:
        """If the writer knew where its memory is, bytes may yet arrive there: it is not reused."""
        for write in session.writes.pop(ticket, ()):
            draft = write.draft
            for part in filter(None, write.parts):
                part.extent.reusable = not touched
                if draft is not None:
                    draft.withdraw(part)
                free(part.extent)
            if write.rounds is not None:
                write.rounds.doubt = write.rounds.doubt or "an earlier put failed on one rank"
            history = self._directory.peek(write.key)
            if draft is not None and not draft.claims and draft in history.drafts.values():
                history.drop(draft)
                self._directory.forget_if_empty(write.key)

    def abandon_writes(self, session: Session) -> None:
        for ticket in list(session.writes):
            self.abort(session, ticket)
        while session.spares:
            _, extent = session.spares.popitem()
            # Its last put may have been on its way to another host.
            extent.reusable = False
            free(extent)
        for key in list(self._directory.rounds):
            self.admission.tidy(key)
