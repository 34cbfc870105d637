"""Which sharded puts belong together when they carry no label.

Each process's nth put of a key is taken for round n. That holds while the same processes make the
same calls with the same outcomes. Once the ranks may be out of step, every further put is refused,
since no later one can restore the count.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from time import monotonic
from typing import Any

from ferrule.store._controller.process import ClientProcess
from ferrule.store._errors import VersionError

_UNEVEN = "a put was refused on some ranks and not on others, so the next may be a retry"
_FAILED_ON_ONE = "an earlier put failed on one rank"
#: The fields that the journal has, beside each writer's count.
_RECORDED = "_began", "_reached", "_refused", "_layouts", "_forgotten", "committed", "desync_reason"
#: The refusals, and the changes of layout, that are remembered for ranks that lag.
_REMEMBERED = 64


class Rounds:
    def __init__(self, key: str, world: int) -> None:
        """`world` is the size of the writers' process group."""
        self._key, self._world, self._began = key, world, monotonic()
        self._by_rank: dict[int, ClientProcess] = {}
        self._counts: dict[ClientProcess, int] = {}
        self._ranks: dict[ClientProcess, int] = {}
        self._living: set[ClientProcess] = set()
        #: By writer: the ticket of its put that is counted and under way, or that is not counted
        #: because it has to begin again.
        self._open: dict[ClientProcess, int] = {}
        self._taken_back: dict[ClientProcess, int] = {}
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

    def records(self, writers: Collection[ClientProcess] | None = None) -> list[tuple[Any, Any]]:
        """Names and records for the journal. A put that is under way is recorded as taken back,
        since it would have to begin again with a new controller."""
        records: list[tuple[Any, Any]] = []
        records.append(("rounds", (self._world, *(getattr(self, name) for name in _RECORDED))))
        for writer in self._counts if writers is None else writers:
            if writer in self._counts:
                ticket = self._open.get(writer) or self._taken_back.get(writer)
                count = self._counts[writer] - (writer in self._open)
                records.append((writer.id, (self._ranks[writer], count, ticket)))
        return records

    @classmethod
    def restored(
        cls, key: str, records: dict[Any, Any], process: Callable[[int], ClientProcess]
    ) -> Rounds:
        world, *fields = records.pop("rounds")
        rounds = cls(key, world)
        vars(rounds).update(zip(_RECORDED, fields, strict=True))
        for id, (rank, count, ticket) in records.items():
            writer = process(id)
            rounds._by_rank.setdefault(rank, writer)
            rounds._counts[writer], rounds._ranks[writer] = count, rank
            if writer.alive:
                rounds._living.add(writer)
            if ticket:
                rounds._taken_back[writer] = ticket
        return rounds

    def check(self, writer: ClientProcess, ticket: int, rank: int, layout: bytes) -> int:
        """The round of this process's next put."""
        if self._taken_back.pop(writer, ticket) != ticket:
            self._raise_if_desynced(_FAILED_ON_ONE)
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

    def accept(self, writer: ClientProcess, ticket: int, rank: int, layout: bytes) -> None:
        number = self._count(writer, rank)
        self._open[writer] = ticket
        if layout != self._layout_of(number):
            self._layouts.append((number, layout))
        if len(self._layouts) > _REMEMBERED:
            del self._layouts[0]
            self._forgotten = max(self._forgotten, self._layouts[0][0] - 1)

    def close(self, writer: ClientProcess, failed: bool) -> None:
        """Ends the put that `accept` counted."""
        self._open.pop(writer, None)
        if failed:
            self.desync_reason = self.desync_reason or _FAILED_ON_ONE

    def take_back(self, writer: ClientProcess) -> None:
        """Uncounts the put that `accept` counted. The writer's next one must be that put again."""
        ticket = self._open.pop(writer, None)
        if ticket is not None and writer in self._counts:
            self._counts[writer] -= 1
            self._taken_back[writer] = ticket

    def refuse(self, writer: ClientProcess, rank: int) -> None:
        """Counts a put that failed. If it fails on every rank, the ranks stay in step."""
        reached = self._reached
        number = self._count(writer, rank)
        if number <= reached and number not in self._refused:
            self.desync_reason = self.desync_reason or _UNEVEN
        if self.desync_reason:
            # All that still matters is when the last writer ends.
            self._counts = {other: count for other, count in self._counts.items() if other.alive}
            self._ranks = {other: self._ranks[other] for other in self._counts}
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
        if self._taken_back.pop(writer, None):
            self.desync_reason = self.desync_reason or _FAILED_ON_ONE
        self._living.add(writer)
        self._ranks[writer] = rank
        number = self._counts[writer] = self._counts.get(writer, 0) + 1
        self._reached = max(self._reached, number)
        return number

    def note_exit(self, process: ClientProcess) -> bool:
        """Says whether the process left a put unfinished."""
        self._living.discard(process)
        unfinished = self._taken_back.pop(process, None) is not None
        if unfinished:
            self.desync_reason = self.desync_reason or _FAILED_ON_ONE
        return unfinished

    def abandoned(self) -> bool:
        return not self._living

    def in_step(self) -> bool:
        """Whether counting could start again from nothing."""
        counts = self._counts.values()
        if self.desync_reason or self._open or self._taken_back:
            return False
        return len(counts) == self._world and min(counts) == self._reached
