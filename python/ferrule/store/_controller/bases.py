"""Versions that relays hold, kept a little longer so that the next can be sent as changes.

A base outlives the commit that supersedes it, and goes when the key's next put needs memory. That
put would have taken the same memory from the pool, so the store's peak does not grow.
"""

from __future__ import annotations

from collections.abc import Mapping

from ferrule.store._controller.versions import History, Session, Version


class Bases:
    def __init__(self, histories: Mapping[str, History]) -> None:
        self._histories = histories
        #: By key: the versions, oldest first, and the relays that have asked for each.
        self._held: dict[str, dict[Version, set[Session]]] = {}

    def _superseded(self, key: str) -> list[Version]:
        kept = self._histories[key].kept if key in self._histories else []
        return [version for version in self._held.get(key, ()) if version not in kept]

    def _release(self, key: str, versions: list[Version]) -> None:
        for version in versions:
            del self._held[key][version]
            version.release()
        if versions and not self._held[key]:
            del self._held[key]

    def add(self, session: Session, key: str, version: Version) -> None:
        if key not in self._histories:
            return
        held = self._held.setdefault(key, {})
        if version not in held:
            version.holders += 1
        held.setdefault(version, set()).add(session)
        self._release(key, self._superseded(key)[:-1])

    def make_room(self, key: str | None = None) -> None:
        """Lets go of the superseded versions of one key, or of all."""
        for each in list(self._held) if key is None else [key]:
            self._release(each, self._superseded(each))

    def leave(self, session: Session) -> None:
        for key, held in list(self._held.items()):
            for relays in held.values():
                relays.discard(session)
            self._release(key, [version for version, relays in held.items() if not relays])
