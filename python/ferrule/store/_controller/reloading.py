"""Versions whose every copy is lost, and which the saver may bring back from the folder.

Only the saver knows what the folder has. It tries each lost version when a volume comes or goes,
and again when a get wants one. That get waits for the outcome.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from ferrule.store._controller.directory import Directory
from ferrule.store._controller.intake import Intake
from ferrule.store._controller.versions import Session, Version
from ferrule.store._controller.waitlist import NotYet
from ferrule.store._errors import VolumeLostError
from ferrule.store._protocol import VersionToSave
from ferrule.store._settings import TIMEOUT

#: The waitlist's topic for the end of a reload, and for a volume that comes or goes.
_NEWS = -3
#: The part of its time limit that a call waits here, so that its error can say for what.
_SHARE = 0.9


class Reloading:
    def __init__(
        self,
        intake: Intake,
        directory: Directory,
        name: str,
        volumes_return: bool,
        wake_saver: Callable[[], None],
    ) -> None:
        """`name` begins each version's id. `volumes_return` says that dead ones are restarted."""
        self._intake, self._directory, self._name = intake, directory, name
        self._volumes_return, self._wake_saver = volumes_return, wake_saver
        #: The key of each version that the saver is to try.
        self._wanted: dict[Version, str] = {}
        #: By key and id: why the last try failed.
        self._failures: dict[tuple[str, str], str] = {}

    def id_of(self, version: Version) -> str:
        return version.saved_as or f"{self._name}-{round(version.committed_at * 1e9):x}"

    def _has_volume(self) -> bool:
        return not all(pool.lost for pool in self._directory.pools)

    def _want(self, key: str, version: Version) -> None:
        if version not in self._wanted and self._has_volume():
            self._wanted[version] = key
            self._wake_saver()

    def check_everything(self) -> None:
        """Call it when a volume has come or gone."""
        self._failures.clear()
        for key, history in self._directory.histories.items():
            for version in history.kept:
                if version.is_lost() and not version.damage:
                    self._want(key, version)
        self._directory.changed.append((_NEWS, 0))

    def orders(self) -> list[tuple[str, VersionToSave]]:
        """What the saver is to try now."""
        peek = self._directory.peek
        self._wanted = {v: key for v, key in self._wanted.items() if peek(key).find(v.number) is v}
        self._directory.changed.append((_NEWS, 0))
        for version, key in self._wanted.items():
            self._free_remains(key, version)
        return [(key, self.describe(version)) for version, key in self._wanted.items()]

    def describe(self, lost: Version) -> VersionToSave:
        return VersionToSave(lost.number, self.id_of(lost), None, not lost.parts)

    def _free_remains(self, key: str, version: Version) -> None:
        """The parts that are left can never be read, and the whole may need their room."""
        remains = [part for part in version.parts if not part.is_lost()]
        if remains and version.holders == 1:
            version.parts = [part for part in version.parts if part.is_lost()]
            self._directory.record_version(key, version)
            for part in remains:
                part.free()

    def finish(
        self, session: Session, ticket: int, key: str, number: int, id: str, why: str, damage: bool
    ) -> None:
        """Puts what the saver wrote under `ticket` in the lost version's place."""
        directory, kept = self._directory, self._directory.peek(key).kept
        old = directory.peek(key).find(number)
        directory.changed.append((_NEWS, 0))
        if old is None or self.id_of(old) != id or not old.is_lost():
            self._intake.abort(session, ticket, touched=False)
            return
        if not why:
            new = Version(number, self._intake.take_parts(session, ticket))
            new.committed_at, new.layout, new.saved_as = old.committed_at, old.layout, id
            kept[kept.index(old)] = new
            directory.record_version(key, new)
            if directory.placement.replicas > 1:
                directory.to_repair.add(key)
            old.release()
        elif damage:
            old.damage, directory.has_damage = why, True
            directory.record_version(key, old)
        elif self._has_volume():
            self._failures[key, id] = why
        self._wanted.pop(old, None)

    def await_volume(self, ticket: int, timeout: float, then: Callable[[], Any]) -> None:
        """For a put: if no volume lives and one will come back, has `then` called after that."""
        deadline = monotonic() + _SHARE * timeout

        def attempt() -> Any:
            if not self._has_volume() and monotonic() < deadline:
                raise NotYet(ticket, _NEWS, 0, deadline, attempt)
            return then()

        if self._volumes_return and not self._has_volume():
            attempt()

    def await_versions(
        self, ticket: int, lost: list[tuple[str, Version]], error: str, then: Callable[[], Any]
    ) -> Any:
        """For a get: has `then` called once these are back. `error` says how they were lost."""
        for key, version in lost:
            self._failures.pop((key, self.id_of(version)), None)
        return self._await(ticket, lost, error, then, monotonic() + _SHARE * TIMEOUT.get())

    def _await(
        self,
        ticket: int,
        lost: list[tuple[str, Version]],
        error: str,
        then: Callable[[], Any],
        deadline: float,
    ) -> Any:
        peek = self._directory.peek
        lost = [(key, v) for key, v in lost if peek(key).find(v.number) is v and not v.damage]
        if not lost:
            return then()
        if not (self._volumes_return or self._has_volume()):
            raise VolumeLostError(
                f"{error} What was saved is loaded from the folder once a volume lives: restart "
                "that proc, or call add_volumes()."
            )
        for key, version in lost:
            if why := self._failures.get((key, self.id_of(version))):
                raise VolumeLostError(f"{error} {why}")
            self._want(key, version)
        if monotonic() >= deadline:
            raise VolumeLostError(
                f"{error} What was saved is being loaded from the folder, which takes longer than "
                "the setting store_timeout. Try again."
            )
        retry = partial(self._await, ticket, lost, error, then, deadline)
        raise NotYet(ticket, _NEWS, 0, deadline, retry)
