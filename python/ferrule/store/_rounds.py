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


class Rounds:
    def __init__(self, key: str) -> None:
        self._key, self._began = key, monotonic()
        self._seats: dict[int, Session] = {}
        self._counts: dict[Session, int] = {}
        #: The last round that anyone has reached, and the rounds that were refused.
        self._reached = 0
        self._refused: set[int] = set()
        #: Each layout, with the round from which it was used.
        self._layouts: list[tuple[int, bytes]] = []
        #: The size of the writers' process group.
        self.world = 0
        self.committed = 0
        self.doubt = ""

    def check(self, session: Session, rank: int, layout: bytes) -> int:
        """The round of this process's next put."""
        number = self._counts.get(session, 0) + 1
        self.doubt = self.doubt or self._objection(session, rank, layout, number)
        if self.doubt:
            raise VersionError(
                f"The store cannot tell which shards of {self._key!r} belong together: "
                f"{self.doubt}. Label each put, with the same version= on every rank, such as "
                "the training step."
            )
        return number

    def _objection(self, session: Session, rank: int, layout: bytes, number: int) -> str:
        if self._seats.get(rank, session) is not session:
            return f"rank {rank} has restarted, or is now another process"
        if session not in self._counts and self._counts:
            # The ranks of a process group all exist before any of them has a DTensor.
            if session.born > self._began:
                return f"rank {rank} was started after the other ranks' first put"
            if not all(other.alive for other in self._counts):
                return f"a rank that put shards ended before rank {rank} put its first"
        if number in self._refused:
            return _UNEVEN
        if number <= self._reached and layout != self._layout_of(number):
            return f"rank {rank} has another layout, or other entries, than the other ranks"
        return ""

    def _layout_of(self, number: int) -> bytes | None:
        return next((layout for first, layout in reversed(self._layouts) if first <= number), None)

    def accept(self, session: Session, rank: int, layout: bytes) -> None:
        number = self._count(session, rank)
        if layout != self._layout_of(number):
            self._layouts.append((number, layout))

    def refuse(self, session: Session, rank: int) -> None:
        """Ranks that were all refused go on in step, whether they retry or not."""
        reached = self._reached
        number = self._count(session, rank)
        if number <= reached and number not in self._refused:
            self.doubt = self.doubt or _UNEVEN
        if not self.doubt:
            self._refused.add(number)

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
        return not self.doubt and list(self._counts.values()) == [self._reached] * self.world
