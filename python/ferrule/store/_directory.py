"""What the store holds, and where. It is plain state: no messages, no threads, no value's bytes."""

from __future__ import annotations

from itertools import count
from math import inf
from time import monotonic

from ferrule.store._errors import MissingKeyError, VolumeLostError, WaitTimeoutError, listing
from ferrule.store._pool import Pool
from ferrule.store._versions import History

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

    from ferrule.store._pool import Location
    from ferrule.store._rounds import Rounds
    from ferrule.store._versions import Session, Version


class NotYet(Exception):
    """A request must wait for news of `topic`, a key or a segment's id, and then `retry`."""

    def __init__(self, topic: str | int, retry: Callable[[], Any], deadline: float = inf) -> None:
        self.topic, self.retry, self.deadline = topic, retry, deadline


class Directory:
    def __init__(self, volumes: Sequence[tuple[str, str]], capacity: int | None, keep: int) -> None:
        ids = count(1)
        self.pools = [Pool(index, host, name, ids) for index, (host, name) in enumerate(volumes)]
        self.capacity, self.keep = capacity, keep
        self.histories: dict[str, History] = {}
        self.rounds: dict[str, Rounds] = {}
        self.sessions: dict[int, Session] = {}
        #: The topics that have changed since the controller last looked.
        self.news: list[str | int] = []

    def stored(self) -> int:
        return sum(pool.stored for pool in self.pools)

    def history(self, key: str) -> History:
        return self.histories.get(key) or self.histories.setdefault(key, History())

    def peek(self, key: str) -> History:
        """Unlike `history`, it makes no record of a key that has none."""
        return self.histories.get(key) or History()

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

    def _missing(
        self, key: str, what: str, wait: float | None, since: float, retry: Callable[[], Any]
    ) -> Exception:
        if wait is None:
            return MissingKeyError(f"The store has no {what}{self._state(key)}.")
        if monotonic() < since + wait:
            return NotYet(key, retry, since + wait)
        return WaitTimeoutError(f"After {wait:g} s the store has no {what}{self._state(key)}.")

    def open(
        self,
        session: Session,
        ticket: int,
        keys: list[str],
        number: int | None,
        wait: float | None,
        since: float | None = None,
    ) -> list[list[tuple[Location, bytes]]]:
        """Holds one version of each key for a reader, until `close`."""
        versions = []
        for key in keys:
            version = self._find(key, number, None)
            if version is None:
                start = since or monotonic()
                what = f"key {key!r}" if number is None else f"version {number} of {key!r}"
                raise self._missing(
                    key,
                    what,
                    wait,
                    start,
                    lambda: self.open(session, ticket, keys, number, wait, start),  # noqa: B023
                )
            versions.append(version)
        self._check_volumes(keys, versions)
        for version in versions:
            version.holders += 1
        session.reads[ticket] = versions
        return [[(p.extent.shown_to(session.id), p.table) for p in v.parts] for v in versions]

    def _check_volumes(self, keys: list[str], versions: list[Version]) -> None:
        lost = {
            key: part.extent.segment.pool.name
            for key, version in zip(keys, versions, strict=True)
            for part in version.parts
            if part.is_lost()
        }
        if lost:
            raise VolumeLostError(
                f"Lost {listing(map(repr, lost))}: {listing(dict.fromkeys(lost.values()))} held "
                "the data and is gone. The store keeps one copy, in memory; put it again."
            )

    def close(self, session: Session, ticket: int) -> None:
        for version in session.reads.pop(ticket, ()):
            version.release()

    def leave(self, session: Session) -> None:
        """Forgets a client that has ended, and lets go of what it was reading."""
        session.alive = False
        del self.sessions[session.id]
        for pool in self.pools:
            for segment in (*pool.segments, *pool.doomed):
                segment.users.discard(session.id)
        for ticket, versions in list(session.reads.items()):
            if not session.near:
                # It may only be cut off, and still reading: those bytes must never change.
                for part in (part for version in versions for part in version.parts):
                    part.extent.reusable = part.extent.segment.may_discard = False
            self.close(session, ticket)

    def latest(
        self,
        session: Session,
        key: str,
        newer_than: int | None,
        wait: float | None,
        since: float | None = None,
    ) -> int:
        version = self._find(key, None, newer_than)
        if version is not None:
            return version.number
        start = since or monotonic()
        what = f"key {key!r}" if newer_than is None else f"version of {key!r} above {newer_than}"
        raise self._missing(
            key, what, wait, start, lambda: self.latest(session, key, newer_than, wait, start)
        )

    def exists(self, session: Session, key: str) -> bool:
        return self._find(key, None, None) is not None

    def keys(self, session: Session, prefix: str) -> list[str]:
        return sorted(k for k, h in self.histories.items() if h.kept and k.startswith(prefix))

    def delete(self, session: Session, keys: list[str], must_exist: bool) -> None:
        for key in keys:
            history = self.histories.pop(key, None)
            if history is not None:
                history.clear()
            elif must_exist:
                raise MissingKeyError(f"The store has no key {key!r}.")
            self.forget_if_empty(key)

    def forget_if_empty(self, key: str) -> None:
        history = self.histories.get(key)
        if history is None or not (history.kept or history.drafts):
            self.histories.pop(key, None)
            if key in self.rounds and self.rounds[key].in_step():
                del self.rounds[key]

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
                "shards": len(draft.landed()),
                "bytes": sum(part.extent.nbytes for part in draft.landed()),
            }
            for key, history in self.histories.items()
            for draft in history.drafts.values()
        ]
        newest = {key: history.kept[-1] for key, history in self.histories.items() if history.kept}
        return {
            "bytes_stored": self.stored(),
            "bytes_allocated": sum(s.size for pool in self.pools for s in pool.segments),
            "capacity": self.capacity,
            "keys": len(newest),
            "incomplete": incomplete,
            "lost": sorted(
                key
                for key, version in newest.items()
                if any(part.is_lost() for part in version.parts)
            ),
            "readers": sum(len(other.reads) for other in self.sessions.values()),
            "volumes": volumes,
        }
