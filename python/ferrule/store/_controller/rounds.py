"""Which sharded puts belong together when they carry no label.

Each process's nth put of a key is taken for round n. That holds while the same processes make the
same calls with the same outcomes. Once the ranks may be out of step, every further put is refused,
since no later one can restore the count.
"""

from __future__ import annotations

from time import monotonic

from ferrule.store._controller.process import ClientProcess
from ferrule.store._errors import VersionError

_UNEVEN = "a put was refused on some ranks and not on others, so the next may be a retry"
#: The refusals, and the changes of layout, that are remembered for ranks that lag.
_REMEMBERED = 64


class Rounds:
    def __init__(self, key: str, world: int) -> None:
        """`world` is the size of the writers' process group."""
        self._key, self._world, self._began = key, world, monotonic()
        self._by_rank: dict[int, ClientProcess] = {}
        self._counts: dict[ClientProcess, int] = {}
        self._living: set[ClientProcess] = set()
        #: The last round that anyone has reached, and the rounds that were refused.
        self._reached = 0
        self._refused: set[int] = set()
        #: Each layout, with the round from which it was used.
        self._layouts: list[tuple[int, bytes]] = []
        #: The last round whose refusal or layout is no longer known.
        self._forgotten = 0
        self.committed = 0
        #: Why the ranks may be out of step. Empty while they are not.
        self.desync_reason = ""

    def check(self, writer: ClientProcess, rank: int, layout: bytes) -> int:
        """The round of this process's next put."""
        number = self._counts.get(writer, 0) + 1
        self._raise_if_desynced(self._find_desync(writer, rank, layout, number))
        return number

    def confirm(self, writer: ClientProcess) -> None:
        """The last check of this process's next put, once all the others have passed."""
        number = self._counts.get(writer, 0) + 1
        self._raise_if_desynced(_UNEVEN if number in self._refused else "")

    def _raise_if_desynced(self, reason: str) -> None:
        self.desync_reason = self.desync_reason or reason
        if self.desync_reason:
            raise VersionError(
                f"The store cannot tell which shards of {self._key!r} belong together: "
                f"{self.desync_reason}. Label each put, with the same version= on every rank, "
                "such as the training step."
            )

    def _find_desync(self, writer: ClientProcess, rank: int, layout: bytes, number: int) -> str:
        if self._by_rank.get(rank, writer) is not writer:
            return f"rank {rank} has restarted, or is now another process"
        if writer not in self._counts and self._counts:
            # The ranks of a process group all exist before any of them has a DTensor.
            if writer.born > self._began:
                return f"rank {rank} was started after the other ranks' first put"
            if len(self._living) < len(self._counts):
                return f"a rank that put shards ended before rank {rank} put its first"
        if number <= self._forgotten:
            return f"rank {rank} is too many puts behind the other ranks"
        accepted = number <= self._reached and number not in self._refused
        if accepted and layout != self._layout_of(number):
            return f"rank {rank} has another layout, or other entries, than the other ranks"
        return ""

    def _layout_of(self, number: int) -> bytes | None:
        return next((layout for first, layout in reversed(self._layouts) if first <= number), None)

    def accept(self, writer: ClientProcess, rank: int, layout: bytes) -> None:
        number = self._count(writer, rank)
        if layout != self._layout_of(number):
            self._layouts.append((number, layout))
        if len(self._layouts) > _REMEMBERED:
            del self._layouts[0]
            self._forgotten = max(self._forgotten, self._layouts[0][0] - 1)

    def refuse(self, writer: ClientProcess, rank: int) -> None:
        """Counts a put that failed. If it fails on every rank, the ranks stay in step."""
        reached = self._reached
        number = self._count(writer, rank)
        if number <= reached and number not in self._refused:
            self.desync_reason = self.desync_reason or _UNEVEN
        if self.desync_reason:
            # All that still matters is when the last writer ends.
            self._counts = {other: count for other, count in self._counts.items() if other.alive}
            return
        self._refused.add(number)
        if len(self._refused) > _REMEMBERED:
            self._refused.remove(oldest := min(self._refused))
            self._forgotten = max(self._forgotten, oldest)

    def _count(self, writer: ClientProcess, rank: int) -> int:
        if self._by_rank.setdefault(rank, writer) is not writer:
            self.desync_reason = (
                self.desync_reason or f"rank {rank} has restarted, or is now another process"
            )
        self._living.add(writer)
        number = self._counts[writer] = self._counts.get(writer, 0) + 1
        self._reached = max(self._reached, number)
        return number

    def note_exit(self, process: ClientProcess) -> None:
        self._living.discard(process)

    def abandoned(self) -> bool:
        return not self._living

    def in_step(self) -> bool:
        """Whether counting could start again from nothing."""
        counts = self._counts.values()
        return (
            not self.desync_reason and len(counts) == self._world and min(counts) == self._reached
        )
