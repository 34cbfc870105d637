"""The controller's side of a put: reserve new memory, then commit it or give it up.

A put never writes over a readable version, and nothing changes for readers before the commit
(invariant 2).
"""

from __future__ import annotations

from time import monotonic

from ferrule.store._directory import NotYet
from ferrule.store._errors import (
    StoreError,
    StoreFullError,
    VersionError,
    VolumeLostError,
    amount,
    listing,
)
from ferrule.store._pool import SMALL, size_class
from ferrule.store._rounds import Rounds
from ferrule.store._versions import Draft, History, Part, Write, free

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from ferrule.store._directory import Directory
    from ferrule.store._pool import Location, Pool
    from ferrule.store._versions import Item, Session

    Placed = tuple[list[list[Location | None]], float]

_NO_HISTORY = History()


def _names(keys: Iterable[str]) -> str:
    return listing(map(repr, keys), 8)


class Intake:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory

    def reserve(self, session: Session, ticket: int, volume: int, items: list[Item]) -> Placed:
        """Where to write each part (`None` for a replica), and the seconds spent on new memory."""
        try:
            pool = self._pool_for(volume)
            admitted = [self._admit(session, item) for item in items]
            nbytes = sum(
                offer[0]
                for item, (_, wanted) in zip(items, admitted, strict=True)
                for offer, needed in zip(item[3], wanted, strict=True)
                if needed
            )
            self._check_capacity([write for write, _ in admitted], nbytes)
            for write, _ in admitted:
                if write.rounds is not None:
                    write.rounds.confirm(session)
        except StoreError:
            for key, label, sharding, _ in items:
                if label is None and sharding and sharding[2] is not None:
                    self.refused(session, [key], sharding[2], sharding[3])
            raise
        writes = session.writes[ticket] = [write for write, _ in admitted]
        for item, (write, wanted) in zip(items, admitted, strict=True):
            self._begin(session, pool, item, write, wanted)
        return self._placed(session, ticket, writes, monotonic())

    def refused(self, session: Session, keys: list[str], rank: int, world: int) -> None:
        """An unlabelled put of shards ended before it had memory."""
        for key in keys:
            self._rounds(key, world).refuse(session, rank)
            self._directory.forget_if_empty(key)

    def _rounds(self, key: str, world: int) -> Rounds:
        self._tidy(key)
        rounds = self._directory.rounds
        return rounds.get(key) or rounds.setdefault(key, Rounds(key, world))

    def _tidy(self, key: str) -> None:
        """Once all its writers have ended, a new job may put a key, unless they left half a
        round that nobody has been told of."""
        rounds = self._directory.rounds.get(key)
        if rounds is not None and rounds.abandoned():
            history = self._directory.histories.get(key, _NO_HISTORY)
            drafts = [draft for draft in history.drafts.values() if draft.label is None]
            if rounds.doubt or not drafts:
                del self._directory.rounds[key]
                for draft in drafts:
                    history.drop(draft)
                self._directory.forget_if_empty(key)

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

    def _check_label(self, key: str, label: int | None) -> None:
        history = self._directory.histories.get(key, _NO_HISTORY)
        if label is not None and history.is_past(label):
            raise VersionError(
                f"Cannot put version {label} of {key!r}: version {history.kept[-1].number} is "
                "committed, and versions only go up. Use a larger version=, or delete the key. "
                "If several ranks hold the same unsharded value, let one of them put it."
            )

    def _admit(self, session: Session, item: Item) -> tuple[Write, list[bool]]:
        """Checks one key of a put, and says which of its parts are needed."""
        key, label, sharding, offers = item
        seat = session if sharding is None or sharding[2] is None else sharding[2]
        write = Write(key, label, seat, sharding is not None)
        if sharding is None:
            self._check_label(key, label)
            return write, [True] * len(offers)
        layout, _, rank, world = sharding
        round = 0
        if label is None:
            assert rank is not None
            write.rounds = self._rounds(key, world)
            round = write.rounds.check(session, rank, layout)
            if round <= write.rounds.committed:
                return write, [False] * len(offers)
        history = self._directory.histories.get(key, _NO_HISTORY)
        if label is not None and rank is not None and history.drafts:
            history.drop_ended_job(session)
            self._directory.forget_if_empty(key)
        if label is not None and history.is_past(label):
            empty = not any(claim and claim[0] and claim[2] for _, _, claim in offers)
            if history.is_late(label, seat, layout, empty):
                return write, [False] * len(offers)
        self._check_label(key, label)
        draft = write.draft = history.drafts.get((label, round)) or Draft(label, round, sharding)
        draft.check(key, layout, offers)
        return write, [claim is not None and draft.wants(claim, seat) for _, _, claim in offers]

    def _superseded(self, writes: list[Write]) -> list[tuple[History, Draft]]:
        return [
            (history, draft)
            for write in writes
            if (history := self._directory.histories.get(write.key))
            for draft in history.drafts.values()
            if draft.precedes(write.label, write.draft.round if write.draft else 0)
        ]

    def _drop_superseded(self, writes: list[Write]) -> None:
        """An incomplete version must not keep out the later one whose commit would free it."""
        for history, draft in self._superseded(writes):
            history.drop(draft)
        for write in writes:
            self._directory.forget_if_empty(write.key)

    def _check_capacity(self, writes: list[Write], nbytes: int) -> None:
        capacity = self._directory.capacity
        if capacity is None or not nbytes:
            return
        stored = self._directory.stored()
        if stored + nbytes <= capacity:
            return
        stale = sum(
            p.extent.nbytes for _, draft in self._superseded(writes) for p in draft.landed()
        )
        if stored - stale + nbytes <= capacity:
            self._drop_superseded(writes)
        else:
            keys = [write.key for write in writes]
            raise StoreFullError(
                f"The put of {_names(keys)} needs {amount(nbytes)}, but the store's capacity is "
                f"{amount(capacity)} and it holds {amount(stored)}. An old version stays until "
                "the new one is whole and its readers are done. Delete keys, or raise capacity=."
            )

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
                        self._drop_superseded(writes)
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
                    self._check_label(write.key, write.label)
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
            self._check_label(key, label)
            self._check_capacity([Write(key, label, session, False)], nbytes)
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
            history = self._directory.histories.get(write.key, _NO_HISTORY)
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
            self._tidy(key)
