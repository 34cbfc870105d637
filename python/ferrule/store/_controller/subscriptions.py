"""What the controller keeps for subscribers: old versions to compare with, and who has which.

All of it is safe to lose. A reader then gets the whole, from the volumes.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from hashlib import sha256
from operator import attrgetter

from ferrule.store._controller.directory import Directory
from ferrule.store._controller.versions import Session, Version
from ferrule.store._controller.waitlist import NotYet
from ferrule.store._protocol import HeldPart, OpenedVersion, Peer, stored_parts

#: How many hosts each host serves. One more may come when another host fails.
_FAN_OUT = 2


class _Host:
    """A relay that is fetching some boxes of a version, or has them."""

    def __init__(self, session: Session, address: bytes, base: int | None) -> None:
        self.session, self.address, self.base = session, address, base
        self.children: list[_Host] = []


class _Subscribed:
    """A version that a subscriber has opened."""

    def __init__(self, version: Version) -> None:
        self.version, self.id = version, int.from_bytes(os.urandom(8), "little") | 1
        self.digest = b""
        #: By the signature of what they want, then by session, in the order of their coming.
        self.hosts: dict[bytes, dict[int, _Host]] = {}
        #: The sessions of relays that another has given up on.
        self.failed: set[int] = set()

    def opened(self, held: list[HeldPart], known: list[bytes]) -> OpenedVersion:
        # Shards commit in any order. Sorted, the tables are the same from version to version.
        parts = sorted(stored_parts(held), key=attrgetter("table"))
        tables = [part.table for part in parts]
        self.digest = self.digest or sha256(b"".join(tables)).digest()[:16]
        locations = [part.location for part in parts]
        unknown = None if self.digest in known else tables
        return OpenedVersion(self.id, self.version.number, locations, self.digest, unknown)


class Subscriptions:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        #: By key. A version that nobody holds is gone, and is dropped here in time.
        self._versions: dict[str, list[_Subscribed]] = {}

    def _living(self, key: str) -> list[_Subscribed]:
        living = [each for each in self._versions.pop(key, ()) if each.version.holders]
        if living:
            self._versions[key] = living
        return living

    def _find(self, key: str, id: int) -> _Subscribed | None:
        return next((each for each in self._living(key) if each.id == id), None)

    def open(
        self,
        session: Session,
        ticket: int,
        key: str,
        version: int | None,
        wait: float | None,
        known: list[bytes],
    ) -> OpenedVersion:
        def attempt(open: Callable[[], list[list[HeldPart]]]) -> OpenedVersion:
            try:
                [parts] = open()
            except NotYet as later:
                retry = later.retry
                later.retry = lambda: attempt(retry)
                raise
            [held] = session.reads[ticket]
            found = next((each for each in self._living(key) if each.version is held), None)
            if found is None:
                self._versions.setdefault(key, []).append(found := _Subscribed(held))
            return found.opened(parts, known)

        return attempt(lambda: self._directory.open(session, ticket, [key], version, wait))

    def hold(
        self, session: Session, ticket: int, key: str, id: int, is_base: bool, known: list[bytes]
    ) -> OpenedVersion | None:
        found = self._find(key, id)
        if found is None or found.version.is_lost():
            return None
        if is_base:
            self._directory.bases.add(session, key, found.version)
        [parts] = self._directory.hold(session, ticket, [found.version])
        return found.opened(parts, known)

    def find_peer(
        self,
        session: Session,
        key: str,
        id: int,
        signature: bytes,
        base: int | None,
        address: bytes,
        failed: int | None,
    ) -> Peer | None:
        """Hosts form a tree, in the order of their coming. Only its root asks the volumes."""
        found = self._find(key, id)
        if found is None:
            return None
        if failed is not None:
            found.failed.add(failed)
        hosts = found.hosts.setdefault(signature, {})
        if failed is None:
            hosts.pop(session.id, None)
        asking = hosts.setdefault(session.id, _Host(session, address, base))

        def works(host: _Host) -> bool:
            return host.session.alive and host.session.id not in found.failed

        earlier = []
        for host in hosts.values():
            if host is asking:
                break
            host.children = [c for c in host.children if c is not asking and works(c)]
            if works(host) and base in (None, host.base) and len(host.children) <= _FAN_OUT:
                earlier.append(host)
        parent = min(earlier, key=lambda host: len(host.children) >= _FAN_OUT, default=None)
        if parent is None:
            return None
        parent.children.append(asking)
        return Peer(parent.session.id, parent.address)

    def forget_freed(self) -> None:
        for key in list(self._versions):
            self._living(key)
