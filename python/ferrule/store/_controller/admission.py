"""Whether the store takes a put: its labels, its rounds, and the room that it needs."""

from __future__ import annotations

from ferrule.store._controller.directory import Directory
from ferrule.store._controller.rounds import Rounds
from ferrule.store._controller.versions import Draft, History, Session, Write
from ferrule.store._errors import StoreError, VersionError, amount, listing, no_room
from ferrule.store._protocol import RELOAD, PutItem


class Admission:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory

    def admit(
        self, session: Session, ticket: int, items: list[PutItem], copies: int
    ) -> list[tuple[Write, list[bool]]]:
        """Checks a put, and says which parts of each key are needed."""
        try:
            admitted = [self._admit(session, ticket, item) for item in items]
            nbytes = sum(
                offer.nbytes
                for item, (_, wanted) in zip(items, admitted, strict=True)
                for offer, needed in zip(item.offers, wanted, strict=True)
                if needed
            )
            self.check_capacity([write for write, _ in admitted], nbytes * copies)
            for write, _ in admitted:
                if write.rounds is not None:
                    write.rounds.confirm(session)
        except StoreError:
            for key, label, sharding, _ in items:
                if label is None and sharding and sharding.rank is not None:
                    self.count_failed_puts(session, [key], sharding.rank, sharding.world)
            raise
        for write, wanted in admitted:
            if any(wanted):
                self._directory.bases.make_room(write.key)
        return admitted

    def count_failed_puts(self, session: Session, keys: list[str], rank: int, world: int) -> None:
        """Counts the round of each unlabelled put of shards that failed before it had memory."""
        for key in keys:
            self._rounds(key, world).refuse(session, rank)
            self._directory.record_rounds(key, session)
            self._directory.forget_if_empty(key)

    def _rounds(self, key: str, world: int) -> Rounds:
        self.forget_abandoned_rounds(key)
        rounds = self._directory.rounds
        return rounds.get(key) or rounds.setdefault(key, Rounds(key, world))

    def forget_abandoned_rounds(self, key: str) -> None:
        """Lets a new job put a key whose writers have all ended.

        If they left an incomplete round and no error has reported it, the count is kept, so that
        the next writer is told.
        """
        rounds = self._directory.rounds.get(key)
        if rounds is not None and rounds.abandoned():
            history = self._directory.peek(key)
            drafts = [draft for draft in history.drafts.values() if draft.label is None]
            if rounds.desync_reason or not drafts:
                self._directory.forget_rounds(key)
                for draft in drafts:
                    history.drop(draft)
                self._directory.forget_if_empty(key)

    def check_label(self, key: str, label: int | None) -> None:
        history = self._directory.peek(key)
        if label is not None and history.is_past(label):
            raise VersionError(
                f"Cannot put version {label} of {key!r}: version {history.kept[-1].number} is "
                "committed, and versions only go up. Use a larger version=, or delete the key. "
                "If several ranks hold the same unsharded value, let one of them put it."
            )

    def _admit(self, session: Session, ticket: int, item: PutItem) -> tuple[Write, list[bool]]:
        key, label, sharding, offers = item
        writer_id = session if sharding is None or sharding.rank is None else sharding.rank
        write = Write(key, label, writer_id, sharding is not None)
        if sharding is None:
            if label != RELOAD:
                self.check_label(key, label)
            return write, [True] * len(offers)
        layout, _, rank, world = sharding
        round = 0
        if label is None:
            assert rank is not None
            write.rounds = self._rounds(key, world)
            round = write.rounds.check(session, ticket, rank, layout)
            if round <= write.rounds.committed:
                return write, [False] * len(offers)
        history = self._directory.peek(key)
        if label is not None and rank is not None and history.drafts:
            if history.drop_ended_job(session):
                self._directory.journal += history.sharding_entries(key)
            self._directory.forget_if_empty(key)
        if label is not None and history.is_past(label):
            empty = not any(claim and claim.group and claim.share for _, _, claim in offers)
            if history.is_late(label, session, writer_id, layout, empty):
                return write, [False] * len(offers)
        self.check_label(key, label)
        draft = write.draft = history.drafts.get((label, round)) or Draft(
            key, label, round, sharding, self._directory.journal
        )
        draft.check(key, layout, offers)
        return write, [
            claim is not None and draft.wants(claim, writer_id) for _, _, claim in offers
        ]

    def _superseded(self, writes: list[Write]) -> list[tuple[History, Draft]]:
        return [
            (history, draft)
            for write in writes
            if write.label != RELOAD and (history := self._directory.histories.get(write.key))
            for draft in history.drafts.values()
            if draft.precedes(write.label, write.draft.round if write.draft else 0)
        ]

    def drop_superseded(self, writes: list[Write]) -> None:
        """Makes room for a put by freeing the drafts that its commit would free anyway."""
        for history, draft in self._superseded(writes):
            history.drop(draft)
        for write in writes:
            self._directory.forget_if_empty(write.key)

    def check_capacity(self, writes: list[Write], nbytes: int) -> None:
        capacity = self._directory.capacity
        if capacity is None or not nbytes:
            return
        if self._directory.ledger.stored + nbytes > capacity:
            self._directory.bases.make_room()
        stored = self._directory.ledger.stored
        if stored + nbytes <= capacity:
            return
        parts = (part for _, draft in self._superseded(writes) for part in draft.committed())
        stale = sum(slot.nbytes for part in parts for slot in part.living_slots())
        if stored - stale + nbytes <= capacity:
            self.drop_superseded(writes)
        else:
            keys = listing((repr(write.key) for write in writes), 8)
            copies = " for its copies" if self._directory.placement.replicas > 1 else ""
            raise no_room(
                f"The put of {keys} needs {amount(nbytes)}{copies}, but ",
                f"the store's capacity is {amount(capacity)} and it holds {amount(stored)}",
                "An old version stays until the new one is whole and its readers are done. Delete "
                "keys, or raise capacity=.",
            )
