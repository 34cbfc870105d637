"""The controller's side of `path=`: which keys have changed since they were saved.

Each save takes every changed key as it is at one moment, so the folder always shows a state that
the store had. Changes are counted, and a count is called a mark.
"""

from __future__ import annotations

from collections import deque
from functools import partial
from math import inf
from time import monotonic
from typing import Any

from ferrule.store._controller.directory import Directory
from ferrule.store._controller.intake import Intake
from ferrule.store._controller.journal import STORE, Entry
from ferrule.store._controller.reloading import Reloading
from ferrule.store._controller.versions import Session, Version
from ferrule.store._controller.waitlist import NotYet
from ferrule.store._errors import MissingKeyError, SaveError, listing, no_answer
from ferrule.store._protocol import (
    SPREAD,
    PutItem,
    ReservedSlots,
    SaveOrder,
    VersionToSave,
    stored_parts,
)

#: Topics of the waitlist: there is something to save, and a save has reached a mark.
_CHANGED, _TRIED = -1, -2
#: Seconds before a save that failed is tried again: at first, and at most.
_PAUSES = 1.0, 60.0
#: The saver asks again after this many seconds with nothing to save.
_IDLE = 300.0
#: For so many of the last deletes, `flush(key)` can tell the key from a misspelt one.
_DELETES_KNOWN = 1024


class Saving:
    def __init__(
        self, intake: Intake, directory: Directory, name: str, first_mark: int, volumes_return: bool
    ) -> None:
        """`name` begins the id of each version, and is empty if the store has no folder."""
        self._intake, self._directory = intake, directory
        wake = partial(self._note_change, None)
        self.reloading = Reloading(intake, directory, name, volumes_return, wake)
        #: False while the folder is being loaded, when the store has only a part of it.
        self._begun = False
        #: The latest mark, that of the last save that has ended, and that of the last good one.
        self._first_mark = self._mark = self._tried = self._saved = first_mark
        #: The mark of each unsaved key's last change.
        self._unsaved: dict[str, int] = {}
        #: No unsaved put has a lower mark.
        self._first_put = inf
        #: The keys that were deleted last, and the unsaved ones that a flush has named.
        self._deleted: deque[str] = deque(maxlen=_DELETES_KNOWN)
        self._urgent: set[str] = set()
        #: The number of the last flush, and of the last one after which the files were checked.
        self._flushes = self._checked = 0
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
        self._follow()
        self._directory.journal.append(self.record())

    def _follow(self) -> None:
        directory, reloading = self._directory, self.reloading
        self._begun, directory.on_change = True, self._note_change
        directory.on_volumes, directory.on_lost = (
            reloading.check_everything,
            reloading.await_versions,
        )
        reloading.check_everything()

    def save_everything(self, session: Session | None) -> None:
        """For a new controller or a new saver, which cannot know what the folder lacks."""
        self._follow()
        self._note_change(None)
        self._whole, self._first_put = True, 0
        self._unsaved |= {k: self._mark for k, it in self._directory.histories.items() if it.kept}

    def _note_change(self, key: str | None) -> None:
        self._mark += 1
        if key is not None:
            self._unsaved[key] = self._mark
            self._urgent.discard(key)
            if key in self._directory.histories:
                self._first_put = min(self._first_put, self._mark)
            else:
                self._deleted.append(key)
        self._directory.changed.append((_CHANGED, 0))

    def next_save(self, session: Session, ticket: int) -> SaveOrder | None:
        return self._next_save(session, ticket, monotonic() + _IDLE)

    def _next_save(self, session: Session, ticket: int, deadline: float) -> SaveOrder | None:
        now, pending = monotonic(), self._whole or bool(self._unsaved)
        asked = self._mark > self._tried or self._flushes > self._checked
        if not (asked or (pending and now >= self._retry_at)):
            if now >= deadline:
                return None
            until = min(deadline, self._retry_at) if pending else deadline
            raise NotYet(
                ticket, _CHANGED, 0, until, partial(self._next_save, session, ticket, deadline)
            )
        reloads = self.reloading.orders()
        kept = {key: self._directory.peek(key).kept for key in self._unsaved}
        self._held = [(key, v) for key, found in kept.items() for v in found if not v.is_lost()]
        session.reads[ticket] = [version for _, version in self._held]
        for _, version in self._held:
            version.holders += 1
        keys = {key: [self._to_save(session, v) for v in found] for key, found in kept.items()}
        # A delete that follows a put may rely on it, as when a checkpoint replaces the last one.
        may_go_first = [
            key
            for key, at in self._unsaved.items()
            if not kept[key] and (at < self._first_put or key in self._urgent)
        ]
        return SaveOrder(self._mark, self._whole, keys, may_go_first, reloads)

    def _to_save(self, session: Session, version: Version) -> VersionToSave:
        if version.is_lost():
            return self.reloading.describe(version)
        parts = stored_parts([(part.place_for(session), part.table) for part in version.parts])
        return VersionToSave(version.number, self.reloading.id_of(version), parts)

    def count_flushes(self, session: Session) -> int:
        return self._flushes if self._flushes > self._checked else 0

    def report(
        self,
        session: Session,
        mark: int,
        error: str,
        skipped: dict[str, str],
        flushes: int,
        undeleted: list[str] | None,
    ) -> None:
        if mark < self._first_mark:
            return
        self._tried, self._error, self._held = mark, error, []
        self._checked = max(self._checked, flushes)
        if not error:
            self._saved, self._whole, self._skipped = mark, False, skipped
            self._unsaved = {k: at for k, at in self._unsaved.items() if at > mark or k in skipped}
            if not skipped:
                self._first_put = max(self._first_put, mark + 1) if self._unsaved else inf
        elif undeleted is not None:
            peek = self._directory.peek
            later = {k: at for k, at in self._unsaved.items() if at > mark or peek(k).kept}
            self._unsaved = {key: self._unsaved.get(key, mark) for key in undeleted} | later
        self._urgent.intersection_update(self._unsaved)
        self._retry_at = monotonic() + self._pause
        self._pause = min(2 * self._pause, _PAUSES[1]) if error or skipped else _PAUSES[0]
        self._directory.changed.append((_TRIED, mark))

    def _mark_to_await(self, key: str | None) -> int:
        if key is not None:
            kept = self._directory.peek(key).kept
            if not (kept or key in self._unsaved or key in self._deleted):
                raise MissingKeyError(f"The store has no key {key!r}.")
            if key not in self._unsaved:
                return 0
            if not kept:
                self._urgent.add(key)
        if self._error or self._skipped or key in self._urgent:
            # The cause may be gone, so the caller gets the outcome of a new attempt.
            self._note_change(None)
            return self._mark
        return self._mark if key is None else self._unsaved[key]

    def flush(self, session: Session, ticket: int, key: str | None, timeout: float) -> None:
        """Waits for a save that reaches its mark, and for a look at the files after its coming."""
        directory, mark, deadline = self._directory, self._mark_to_await(key), monotonic() + timeout
        self._flushes = number = self._flushes + 1
        directory.changed.append((_CHANGED, 0))

        def attempt() -> None:
            if self._tried < mark or self._checked < number:
                if monotonic() < deadline:
                    raise NotYet(ticket, _TRIED, mark, deadline, attempt)
                raise no_answer("the store's saver", timeout, "Saving goes on.")
            is_behind = self._saved < mark or self._whole
            if self._error and is_behind and (key is None or key in self._unsaved):
                raise SaveError(self._error)
            if reasons := [why for name, why in self._skipped.items() if key in (None, name)]:
                raise SaveError(listing(reasons, 8, " "))
            if directory.has_damage:
                self._check_damage(key)

        attempt()

    def _check_damage(self, key: str | None) -> None:
        """A version that came damaged has no parts. It is no put of this store's, so it fails only
        a flush that names its key."""
        directory = self._directory
        for name in directory.histories if key is None else [key]:
            for newest in directory.peek(name).kept[-1:]:
                if key is not None or newest.parts:
                    directory.check_damage([name], [newest])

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
        if volume == SPREAD:
            return reserve()  # It is the saver's own.
        self.reloading.await_volume(ticket, timeout, reserve)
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
