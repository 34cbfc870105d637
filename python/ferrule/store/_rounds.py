"""Which sharded puts belong together when they carry no label.

Each process's nth put of a key is taken for round n. That holds while the same processes make the
same calls with the same outcomes. Once there is reason to doubt it, every further put is refused,
since no later one can restore the count.
"""

from __future__ import annotations

from time import monotonic

from ferrule.store._errors import VersionError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ferrule.store._versions import Session

_UNEVEN = "a put was refused on some ranks and not on others, so the next may be a retry"
#: The refusals, and the changes of layout, that are remembered for ranks that lag.
_REMEMBERED = 64


class Rounds:
    def __init__(self, key: str, world: int) -> None:
        """`world` is the size of the writers' process group."""
        self._key, self._world, self._began = key, world, monotonic()
        self._seats: dict[int, Session] = {}
        self._counts: dict[Session, int] = {}
        #: The last round that anyone has reached, and the rounds that were refused.
        self._reached = 0
        self._refused: set[int] = set()
        #: Each layout, with the round from which it was used.
        self._layouts: list[tuple[int, bytes]] = []
        #: The last round whose refusal or layout is no longer known.
        self._forgotten = 0
        self.committed = 0
        self.doubt = ""

    def check(self, session: Session, rank: int, layout: bytes) -> int:
        """The round of this process's next put."""
        number = self._counts.get(session, 0) + 1
        self._object(self._objection(session, rank, layout, number))
        return number

    def confirm(self, session: Session) -> None:
        """Nothing else stands in the way of this process's next put."""
        self._object(_UNEVEN if self._counts.get(session, 0) + 1 in self._refused else "")

    def _object(self, reason: str) -> None:
        self.doubt = self.doubt or reason
        if self.doubt:
            raise VersionError(
                f"The store cannot tell which shards of {self._key!r} belong together: "
                f"{self.doubt}. Label each put, with the same version= on every rank, such as "
                "the training step."
            )

    def _objection(self, session: Session, rank: int, layout: bytes, number: int) -> str:
        if self._seats.get(rank, session) is not session:
            return f"rank {rank} has restarted, or is now another process"
        if session not in self._counts and self._counts:
            # The ranks of a process group all exist before any of them has a DTensor.
            if session.born > self._began:
                return f"rank {rank} was started after the other ranks' first put"
            if not all(other.alive for other in self._counts):
                return f"a rank that put shards ended before rank {rank} put its first"
        if number <= self._forgotten:
            return f"rank {rank} is too many puts behind the other ranks"
        accepted = number <= self._reached and number not in self._refused
        if accepted and layout != self._layout_of(number):
            return f"rank {rank} has another layout, or other entries, than the other ranks"
        return ""

    def _layout_of(self, number: int) -> bytes | None:
        return next((layout for first, layout in reversed(self._layouts) if first <= number), None)

    def accept(self, session: Session, rank: int, layout: bytes) -> None:
        number = self._count(session, rank)
        if layout != self._layout_of(number):
            self._layouts.append((number, layout))
        if len(self._layouts) > _REMEMBERED:
            del self._layouts[0]
            self._forgotten = max(self._forgotten, self._layouts[0][0] - 1)

    def refuse(self, session: Session, rank: int) -> None:
        """Ranks that were all refused go on in step, whether they retry or not."""
        reached = self._reached
        number = self._count(session, rank)
        if number <= reached and number not in self._refused:
            self.doubt = self.doubt or _UNEVEN
        if self.doubt:
            # All that still matters is when the last writer ends.
            self._counts = {other: count for other, count in self._counts.items() if other.alive}
            return
        self._refused.add(number)
        if len(self._refused) > _REMEMBERED:
            self._refused.remove(oldest := min(self._refused))
            self._forgotten = max(self._forgotten, oldest)

    def _count(self, session: Session, rank: int) -> int:
        if self._seats.setdefault(rank, session) is not session:
            self.doubt = self.doubt or f"rank {rank} has restarted, or is now another process"
        number = self._counts[session] = self._counts.get(session, 0) + 1
        self._reached = max(self._reached, number)
        return number

    def abandoned(self) -> bool:
        return not any(session.alive for session in self._counts)

    def in_step(self) -> bool:
        """Whether counting could start again from nothing."""
        counts = self._counts.values()
        return not self.doubt and len(counts) == self._world and min(counts) == self._reached
