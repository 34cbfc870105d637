"""The controller's side of `path=`: which keys have changed since they were saved.

Each save takes every changed key as it is at one moment, so the folder always shows a state that
the store had. Changes are counted, and a count is called a mark.
"""

from __future__ import annotations

from functools import partial
from time import monotonic
from typing import Any

from ferrule.store._controller.directory import Directory
from ferrule.store._controller.intake import Intake
from ferrule.store._controller.journal import STORE, Entry
from ferrule.store._controller.versions import Session, Version
from ferrule.store._controller.waitlist import NotYet
from ferrule.store._errors import MissingKeyError, SaveError, listing, no_answer
from ferrule.store._protocol import PutItem, ReservedSlots, SaveOrder, StoredPart, VersionToSave

#: Topics of the waitlist: there is something to save, and a save has reached a mark.
_CHANGED, _TRIED = -1, -2
#: Seconds before a save that failed is tried again: at first, and at most.
_PAUSES = 1.0, 60.0
#: The saver asks again after this many seconds with nothing to save.
_IDLE = 300.0


class Saving:
    def __init__(self, intake: Intake, directory: Directory, name: str, first_mark: int) -> None:
        """`name` begins the id of each version, and is empty if the store has no folder."""
        self._intake, self._directory, self._name = intake, directory, name
        #: False while the folder is being loaded, when the store has only a part of it.
        self._begun = False
        #: The latest mark, that of the last save that has ended, and that of the last good one.
        self._first_mark = self._mark = self._tried = self._saved = first_mark
        #: The mark of each unsaved key's last change.
        self._unsaved: dict[str, int] = {}
        #: Whether it is unknown what has changed, so that a save must list every key.
        self._whole = False
        #: Why the last save failed; and, by key, why it could not save that one.
        self._error = ""
        self._skipped: dict[str, str] = {}
        self._pause, self._retry_at = _PAUSES[0], 0.0
        #: What the present save holds.
        self._held: list[tuple[str, Version]] = []
        # A put into a spare slot could not wait for room.
        intake.gives_spares = not name or directory.capacity is None

    def record(self) -> Entry:
        return STORE, "saving", self._begun

    def note_loaded(self, session: Session, key: str, number: int, id: str, damage: str) -> None:
        directory = self._directory
        version = directory.publish(key, number, []) if damage else directory.peek(key).find(number)
        assert version is not None
        version.saved_as, version.damage = id, damage
        directory.has_damage |= bool(damage)
        directory.record_version(key, version)

    def begin(self, session: Session) -> None:
        self._begun, self._directory.on_change = True, self._note_change
        self._directory.journal.append(self.record())

    def save_everything(self, session: Session | None) -> None:
        """For a new controller or a new saver, which cannot know what the folder lacks."""
        self._begun, self._whole, self._directory.on_change = True, True, self._note_change
        self._note_change(None)
        self._unsaved = {k: self._mark for k, it in self._directory.histories.items() if it.kept}

    def _note_change(self, key: str | None) -> None:
        self._mark += 1
        if key is not None:
            self._unsaved[key] = self._mark
        self._directory.changed.append((_CHANGED, 0))

    def next_save(self, session: Session, ticket: int) -> SaveOrder | None:
        return self._next_save(session, ticket, monotonic() + _IDLE)

    def _next_save(self, session: Session, ticket: int, deadline: float) -> SaveOrder | None:
        now, pending = monotonic(), self._whole or bool(self._unsaved)
        if self._mark == self._tried and not (pending and now >= self._retry_at):
            if now >= deadline:
                return None
            until = min(deadline, self._retry_at) if pending else deadline
            raise NotYet(
                ticket, _CHANGED, 0, until, partial(self._next_save, session, ticket, deadline)
            )
        kept = {key: self._directory.peek(key).kept for key in self._unsaved}
        self._held = [(key, version) for key, versions in kept.items() for version in versions]
        session.reads[ticket] = [version for _, version in self._held]
        for _, version in self._held:
            version.holders += 1
        keys = {key: [self._to_save(session, v) for v in found] for key, found in kept.items()}
        return SaveOrder(self._mark, self._whole, keys)

    def _to_save(self, session: Session, version: Version) -> VersionToSave:
        id = version.saved_as or f"{self._name}-{round(version.committed_at * 1e9):x}"
        if version.is_lost():
            return VersionToSave(version.number, id, None)
        parts = [StoredPart(part.location_for(session), part.table) for part in version.parts]
        return VersionToSave(version.number, id, parts)

    def report(self, session: Session, mark: int, error: str, skipped: dict[str, str]) -> None:
        if mark < self._first_mark:
            return
        self._tried, self._error, self._held = mark, error, []
        if not error:
            self._saved, self._whole, self._skipped = mark, False, skipped
            self._unsaved = {k: at for k, at in self._unsaved.items() if at > mark or k in skipped}
        self._retry_at = monotonic() + self._pause
        self._pause = min(2 * self._pause, _PAUSES[1]) if error or skipped else _PAUSES[0]
        self._directory.changed.append((_TRIED, mark))

    def flush(self, session: Session, ticket: int, key: str | None, timeout: float) -> None:
        if key is not None and key not in self._unsaved:
            if not self._directory.peek(key).kept:
                raise MissingKeyError(f"The store has no key {key!r}.")
            return
        if not (self._unsaved or self._whole):
            return
        if self._error or self._skipped:
            # The cause may be gone, so the caller gets the outcome of a new attempt.
            self._note_change(None)
        mark = self._mark if key is None or self._error or self._skipped else self._unsaved[key]
        deadline = monotonic() + timeout

        def attempt() -> None:
            if self._tried < mark and monotonic() < deadline:
                raise NotYet(ticket, _TRIED, mark, deadline, attempt)
            if self._tried < mark:
                raise no_answer("the store's saver", timeout, "Saving goes on.")
            if self._saved < mark:
                raise SaveError(self._error)
            if reasons := [why for name, why in self._skipped.items() if key in (None, name)]:
                raise SaveError(listing(reasons, 8, " "))

        attempt()

    def reserve(
        self,
        session: Session,
        ticket: int,
        volume: int,
        items: list[PutItem],
        timeout: float,
        avoid: tuple[int, ...] = (),
    ) -> ReservedSlots:
        """A put that has no room while the saver holds an old version waits for it, once."""
        directory = self._directory
        reserve = partial(self._intake.reserve, session, ticket, volume, items, timeout, avoid)
        if directory.capacity is not None and self._held:
            nbytes = sum(offer.nbytes for item in items for offer in item.offers)
            full = directory.ledger.stored + nbytes * directory.placement.replicas
            if full > directory.capacity and any(
                directory.peek(key).find(version.number) is not version
                for key, version in self._held
            ):
                raise NotYet(ticket, _TRIED, 0, monotonic() + timeout, reserve)
        return reserve()

    def stats(self) -> dict[str, Any]:
        histories = self._directory.histories.items() if self._directory.has_damage else ()
        return {
            "unsaved": sorted(self._unsaved),
            "save_error": self._error or listing(self._skipped.values(), 8, " ") or None,
            "damaged": [
                {"key": key, "version": version.number, "reason": version.damage}
                for key, history in histories
                for version in history.kept
                if version.damage
            ],
        }
