"""What the store holds, and where. It is plain state: no messages, no threads, no value's bytes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any

from ferrule._future import deadline_after
from ferrule.store._controller.bases import Bases
from ferrule.store._controller.journal import HISTORY, OUTCOMES, ROUNDS, SESSIONS, Entry
from ferrule.store._controller.placement import Placement
from ferrule.store._controller.pool import Ledger, Pool
from ferrule.store._controller.rounds import Rounds
from ferrule.store._controller.versions import Draft, History, Part, Session, Version
from ferrule.store._controller.waitlist import NotYet, Topic
from ferrule.store._errors import (
    DamagedFileError,
    MissingKeyError,
    VolumeLostError,
    WaitTimeoutError,
    listing,
)
from ferrule.store._protocol import HeldPart


def _loss(lost: list[tuple[str, Version]]) -> str:
    volumes = {
        key: part.slots[0].segment.pool.name
        for key, version in lost
        for part in version.parts
        if part.is_lost()
    }
    return (
        f"Lost {listing(map(repr, volumes))}: {listing(dict.fromkeys(volumes.values()))} held the "
        "data and is gone."
    )


class Directory:
    def __init__(
        self,
        volumes: Sequence[tuple[str, str]],
        capacity: int | None,
        keep: int,
        replicas: int = 1,
        first_segment: int = 1,
    ) -> None:
        """`volumes` has the host and the name of each."""
        self.ledger = Ledger(first_segment)
        self.pools = [Pool(i, host, name, self.ledger) for i, (host, name) in enumerate(volumes)]
        self.placement = Placement(self.pools, replicas)
        self.capacity, self.keep = capacity, keep
        self.histories: dict[str, History] = {}
        self.bases = Bases(self.histories)
        self.rounds: dict[str, Rounds] = {}
        self.sessions: dict[int, Session] = {}
        #: The topics that have changed since the controller last looked, each with its level.
        self.changed: list[tuple[Topic, int]] = []
        #: The changes that the controller has yet to write to its journal.
        self.journal: list[Entry] = []
        #: The keys that may have too few copies.
        self.to_repair: set[str] = set()
        #: Is given each key that gets a new version or is deleted.
        self.on_change: Callable[[str], None] | None = None
        #: Is called when a volume has come or gone.
        self.on_volumes: Callable[[], None] | None = None
        #: With a folder: `Reloading.await_versions`.
        self.on_lost: Callable[..., list[list[HeldPart]]] | None = None
        #: Whether any version came from a damaged file.
        self.has_damage = False

    def trim_pools(self) -> None:
        """Frees the idle memory that a pool no longer needs, or that `capacity` has no room for."""
        ledger = self.ledger
        for pool in ledger.changed:
            if pool.idle_bytes:
                pool.trim()
        if self.capacity is not None and ledger.idle_bytes > max(self.capacity - ledger.stored, 0):
            room = self.capacity - ledger.stored
            for pool in self.pools:
                pool.trim(room)
                room -= pool.idle_bytes

    def history(self, key: str) -> History:
        return self.histories.get(key) or self.histories.setdefault(key, History())

    def peek(self, key: str) -> History:
        """Unlike `history`, it makes no record of a key that has none."""
        return self.histories.get(key) or History()

    def publish(
        self, key: str, label: int | None, parts: list[Part], source: Draft | None = None
    ) -> Version:
        history = self.history(key)
        history.publish(label, parts, self.keep, source)
        version = history.kept[-1]
        self.changed.append((key, version.number))
        self.record_version(key, version)
        if source is not None:
            self.journal += history.sharding_entries(key)
        if self.placement.replicas > 1:
            self.to_repair.add(key)
        if self.on_change:
            self.on_change(key)
        return version

    def record_version(self, key: str, version: Version) -> None:
        self.journal.append(((HISTORY, key), version.number, version.record()))

    def record_rounds(self, key: str, writer: Session) -> None:
        if rounds := self.rounds.get(key):
            self.journal += [((ROUNDS, key), *named) for named in rounds.records([writer])]

    def forget_rounds(self, key: str) -> None:
        del self.rounds[key]
        self.journal.append(((ROUNDS, key), None, None))

    def _find(self, key: str, number: int | None, newer_than: int | None) -> Version | None:
        history = self.histories.get(key)
        if history is None or not history.kept:
            return None
        if number is None:
            newest = history.kept[-1]
            return newest if newer_than is None or newest.number > newer_than else None
        version = history.find(number)
        if version is None and history.is_past(number):
            raise MissingKeyError(
                f"Version {number} of {key!r} is not in the store, and never will be"
                f"{self._state(key)}. A larger keep= in initialize() keeps more versions."
            )
        return version

    def _state(self, key: str) -> str:
        history = self.peek(key)
        kept = listing(str(version.number) for version in history.kept)
        return (f"; it has version {kept}" if kept else "") + (
            "; an incomplete version still lacks shards (see stats())" if history.drafts else ""
        )

    def _missing(self, key: str, what: str, wait: float | None) -> MissingKeyError:
        if wait is None:
            return MissingKeyError(f"The store has no {what}{self._state(key)}.")
        return WaitTimeoutError(f"After {wait:g} s the store has no {what}{self._state(key)}.")

    def open(
        self,
        session: Session,
        ticket: int,
        keys: list[str],
        number: int | None,
        wait: float | None,
    ) -> list[list[HeldPart]]:
        """Holds one version of each key for a reader, until `close`."""
        deadline = None if wait is None else monotonic() + wait
        return self._open(session, ticket, keys, number, wait, deadline, 0)

    def _open(
        self,
        session: Session,
        ticket: int,
        keys: list[str],
        number: int | None,
        wait: float | None,
        deadline: float | None,
        first: int,
    ) -> list[list[HeldPart]]:
        """A retry starts at `first`, the key that was missing, so a batch's wait costs O(keys)."""
        versions = []
        # A negative index counts from the end, so this goes round from `first`.
        for index in range(first - len(keys), first):
            key = keys[index]
            version = self._find(key, number, None)
            if version is not None:
                versions.append(version)
            elif deadline is not None and monotonic() < deadline:
                at = index % len(keys)
                retry = partial(self._open, session, ticket, keys, number, wait, deadline, at)
                raise NotYet(ticket, key, number or 0, deadline, retry)
            else:
                what = f"key {key!r}" if number is None else f"version {number} of {key!r}"
                raise self._missing(key, what, wait)
        if first:
            versions = versions[-first:] + versions[:-first]
        if self.ledger.deaths or self.has_damage:
            self.check_damage(keys, versions)
            if lost := [pair for pair in zip(keys, versions, strict=True) if pair[1].is_lost()]:
                if self.on_lost is None:
                    raise VolumeLostError(f"{_loss(lost)} {self._other_copies()}; put it again.")
                retry = partial(self._open, session, ticket, keys, number, wait, deadline, 0)
                return self.on_lost(ticket, lost, _loss(lost), retry)
        return self.hold(session, ticket, versions)

    def hold(self, session: Session, ticket: int, versions: list[Version]) -> list[list[HeldPart]]:
        held = []
        for version in versions:
            version.holders += 1
            held.append([(part.place_for(session), part.table) for part in version.parts])
        session.reads[ticket] = versions
        return held

    def check_damage(self, keys: list[str], versions: list[Version]) -> None:
        for key, version in zip(keys, versions, strict=True):
            if version.damage:
                raise DamagedFileError(
                    f"Version {version.number} of {key!r} cannot be served. {version.damage} Put "
                    f"it again, get another version, or delete the key{self._state(key)}."
                )

    def _other_copies(self) -> str:
        if self.placement.replicas == 1:
            return "The store keeps one copy in memory, unless replicas= says more"
        return "So are the other copies"

    def close(self, session: Session, ticket: int) -> None:
        for version in session.reads.pop(ticket, ()):
            version.release()

    def leave(self, session: Session) -> None:
        """Forgets a client that has ended, and lets go of what it was reading."""
        session.alive = False
        del self.sessions[session.id]
        self.journal += (SESSIONS, session.id, None), ((OUTCOMES, session.id), None, None)
        for id in session.segments:
            self.ledger.segments[id].users.remove(session)
        for ticket, versions in list(session.reads.items()):
            if not session.near:
                # A far client may be only cut off, and still reading, so its bytes must not change.
                for part in (part for version in versions for part in version.parts):
                    for slot in part.slots:
                        slot.reusable = slot.segment.may_discard = False
            self.close(session, ticket)
        self.bases.leave(session)

    def latest(
        self,
        session: Session,
        ticket: int,
        key: str,
        newer_than: int | None,
        wait: float | None,
        or_equal: bool = False,
    ) -> int:
        what = f"key {key!r}" if newer_than is None else f"version of {key!r} above {newer_than}"
        if or_equal and newer_than is not None:
            what, newer_than = f"version {newer_than} of {key!r}, nor a newer one", newer_than - 1
        deadline, least = deadline_after(wait), 0 if newer_than is None else newer_than + 1

        def attempt() -> int:
            version = self._find(key, None, newer_than)
            if version is not None:
                return version.number
            if deadline is not None and monotonic() < deadline:
                raise NotYet(ticket, key, least, deadline, attempt)
            raise self._missing(key, what, wait)

        return attempt()

    def exists(self, session: Session, key: str) -> bool:
        return self._find(key, None, None) is not None

    def keys(self, session: Session, prefix: str) -> list[str]:
        return sorted(k for k, h in self.histories.items() if h.kept and k.startswith(prefix))

    def delete(self, session: Session, keys: list[str], must_exist: bool) -> None:
        for key in keys:
            history = self.histories.pop(key, None)
            if history is not None:
                history.clear()
                self.journal.append(((HISTORY, key), None, None))
                if self.on_change:
                    self.on_change(key)
            elif must_exist:
                raise MissingKeyError(f"The store has no key {key!r}.")
            self.bases.make_room(key)
            self.forget_if_empty(key)

    def forget_if_empty(self, key: str) -> None:
        history = self.histories.get(key)
        if history is None or not (history.kept or history.drafts):
            if self.histories.pop(key, None) is not None:
                self.journal.append(((HISTORY, key), None, None))
            if key in self.rounds and self.rounds[key].in_step():
                self.forget_rounds(key)

    def _is_degraded(self, history: History) -> bool:
        """Whether a readable version has fewer copies than it should, or on fewer hosts."""
        return any(
            self.placement.is_short([slot.segment.pool for slot in part.living_slots()])
            for version in history.kept
            if not version.is_lost()
            for part in version.parts
        )

    def stats(self) -> dict[str, Any]:
        volumes = [
            {
                "alive": not pool.lost,
                "bytes_stored": pool.stored,
                "bytes_allocated": sum(segment.size for segment in pool.segments),
                "segments": len(pool.segments),
            }
            for pool in self.pools
        ]
        incomplete = [
            {
                "key": key,
                "version": draft.label,
                "shards": len(draft.committed()),
                "bytes": sum(part.nbytes for part in draft.committed()),
            }
            for key, history in self.histories.items()
            for draft in history.drafts.values()
        ]
        newest = {key: history.kept[-1] for key, history in self.histories.items() if history.kept}
        replicated = self.histories.items() if self.placement.replicas > 1 else ()
        return {
            "bytes_stored": self.ledger.stored,
            "bytes_allocated": sum(s.size for pool in self.pools for s in pool.segments),
            "capacity": self.capacity,
            "keys": len(newest),
            "incomplete": incomplete,
            "lost": sorted(key for key, version in newest.items() if version.is_lost()),
            "replicas": self.placement.replicas,
            "degraded": sorted(key for key, history in replicated if self._is_degraded(history)),
            "readers": sum(len(other.reads) for other in self.sessions.values()),
            "volumes": volumes,
        }
