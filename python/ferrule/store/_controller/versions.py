"""The controller's records: clients, and the versions of a key, whole or still arriving."""

from __future__ import annotations

from bisect import bisect_left
from operator import attrgetter
from time import monotonic
from typing import Any, TypeAlias

from ferrule.store._controller.journal import DRAFT, HISTORY, Entry
from ferrule.store._controller.pool import Slot, location_of
from ferrule.store._controller.process import ClientProcess
from ferrule.store._controller.rounds import Rounds
from ferrule.store._controller.tiling import Tiling
from ferrule.store._errors import VersionError
from ferrule.store._protocol import Claim, Offer, Place, Sharding

#: What identifies a writer of shards: its rank, or its process where there are no ranks.
WriterId: TypeAlias = int | ClientProcess

_number, _place = attrgetter("number"), attrgetter("place")


def writer_number(writer: WriterId) -> int:
    """For the journal: a rank as it is, and a process as its session's id, negated."""
    return writer if isinstance(writer, int) else -writer.id


class Session(ClientProcess):
    """One client process, and what it holds."""

    def __init__(
        self, id: int, born: float, near: bool, job_host: str = "", proc: Any = None
    ) -> None:
        """`proc` is the process's `ProcMesh`, or `None` for a guest from another job."""
        super().__init__(id, born, near, job_host)
        self.proc = proc
        #: By ticket.
        self.writes: dict[int, list[Write]] = {}
        self.reads: dict[int, list[Version]] = {}
        #: By volume asked for and size class: a slot for each copy.
        self.spares: dict[tuple[int, int], list[Slot]] = {}
        #: By number: the error, or `True`, of each change whose reply the client may not have.
        self.outcomes: dict[int, Exception | bool] = {}

    def record(self) -> tuple[Any, ...]:
        return self.born, self.near, self.job_host, self.proc


class Part:
    """What one writer stored, in one slot for each copy."""

    __slots__ = ("claim", "committed", "slots", "table", "writer", "writer_id")

    def __init__(
        self,
        slots: list[Slot],
        table: bytes,
        claim: Claim | None,
        writer_id: WriterId,
        writer: Session,
    ) -> None:
        self.slots, self.table, self.claim, self.writer_id = slots, table, claim, writer_id
        self.writer, self.committed = writer, False

    @property
    def nbytes(self) -> int:
        """Of one copy."""
        return self.slots[0].nbytes

    def record(self) -> tuple[Any, ...]:
        return self.table, self.slots[0].nbytes, self.writer.id, list(map(_place, self.slots))

    def living_slots(self) -> list[Slot]:
        return [slot for slot in self.slots if not slot.segment.pool.lost]

    def is_lost(self) -> bool:
        return self.slots[0].segment.pool.lost and not self.living_slots()

    def place_for(self, reader: ClientProcess) -> Place:
        """A copy on the reader's host comes first. Other readers divide between the copies."""
        if len(self.slots) == 1:
            return self.slots[0].place_for(reader)
        slots = self.living_slots()
        turn = reader.id % len(slots)
        slots = slots[turn:] + slots[:turn]
        slots.sort(key=lambda slot: slot.segment.pool.job_host != reader.job_host)
        return tuple(location_of(slots, reader))

    def free(self) -> None:
        for slot in self.slots:
            slot.free()


class Version:
    """A readable version. It never changes, and its memory is not reused while anyone holds it
    (invariant 1)."""

    __slots__ = ("committed_at", "damage", "holders", "layout", "number", "parts", "saved_as")

    def __init__(self, number: int, parts: list[Part]) -> None:
        self.number, self.parts, self.committed_at = number, parts, monotonic()
        #: Empty unless it was put in shards.
        self.layout = b""
        #: One for the key, while it keeps this version, and one for each reader.
        self.holders = 1
        #: For one that came from the store's folder: its id there, and why it has no parts.
        self.saved_as = self.damage = ""

    def record(self) -> tuple[Any, ...]:
        parts = list(map(Part.record, self.parts))
        return parts, self.committed_at, self.layout, self.saved_as, self.damage

    def is_lost(self) -> bool:
        return bool(self.damage) or any(part.is_lost() for part in self.parts)

    def release(self) -> None:
        self.holders -= 1
        if not self.holders:
            for part in self.parts:
                part.free()


class Draft:
    """A sharded version that still lacks shards. Readers never see it."""

    def __init__(
        self, key: str, label: int | None, round: int, sharding: Sharding, journal: list[Entry]
    ) -> None:
        """A shard is recorded in `journal` from its commit until it leaves the draft."""
        self.label, self.round, self.began = label, round, monotonic()
        self._sharding, self._journal, self._section = sharding, journal, (DRAFT, key, label, round)
        self.layout, self._explicit = sharding.layout, sharding.rank is None
        self._missing_shares = dict(sharding.totals)
        self.claims: dict[Claim, Part] = {}
        #: By group, for explicit slices.
        self._tilings: dict[int, Tiling] = {}
        #: How many volumes had died when `forget_lost` last looked.
        self._deaths_seen = 0

    def record(self) -> tuple[Sharding, float]:
        return self._sharding, self.began

    def entries(self, parts: list[Part]) -> list[Entry]:
        section = self._section
        shards = [(section, p.claim, (writer_number(p.writer_id), p.record())) for p in parts]
        return [(section, "draft", self.record()), *shards]

    def check(self, key: str, layout: bytes, offers: list[Offer]) -> None:
        if layout != self.layout:
            raise VersionError(
                f"Version {self.label} of {key!r} was begun with other entries, shapes, dtypes or "
                "placements than this put has. Every rank must put the same entries in one "
                "layout; after a change of layout, use a new version= label."
            )
        for _, _, claim in offers:
            if claim is None or claim.group not in self._tilings:
                continue
            if other := self._tilings[claim.group].overlapping(claim.shard):
                raise VersionError(
                    f"Two slices of version {self.label} of {key!r} overlap without being "
                    f"equal: {other} and {claim.shard}, as (offset, length) in each dimension. "
                    "Put slices that tile the tensor, under a new version= label."
                )

    def is_of_ended_job(self, rank: Session) -> bool:
        """Whether this draft's writers have all ended, and `rank` belongs to a later job.

        The ranks of a process group all exist before any of them has a DTensor, so a rank that
        started after the draft did is of another job. Explicit slices give no such proof, since
        they may come from one process after another.
        """
        if self._explicit or rank.born < self.began:
            return False
        return not any(part.writer.alive for part in self.claims.values())

    def wants(self, claim: Claim, writer_id: WriterId) -> bool:
        """A replica is stored once, but a writer replaces its own shard, or a dead writer's."""
        old = self.claims.get(claim)
        return old is None or old.writer_id == writer_id or not old.writer.alive or old.is_lost()

    def precedes(self, label: int | None, round: int) -> bool:
        """Whether the commit of that put would free this draft."""
        if self.label is None:
            return not round or self.round < round
        return label is not None and self.label < label

    def forget_lost(self, deaths: int) -> Part | None:
        """Drops the shards on dead volumes, so that they can be put again. Returns one of them."""
        if deaths == self._deaths_seen:
            return None
        self._deaths_seen = deaths
        lost = {c: part for c, part in self.claims.items() if part.committed and part.is_lost()}
        for claim in lost:
            self._missing_shares[claim.group] += claim.share
            self._unclaim(claim)
            self._journal.append((self._section, claim, None))
        return next(iter(lost.values()), None)

    def expect(self, part: Part) -> None:
        """Makes `part` the holder of its claim, in place of any earlier one."""
        claim = part.claim
        assert claim is not None
        old = self.claims.get(claim)
        if old is not None and old.committed:
            self._missing_shares[claim.group] += claim.share
            old.free()
            self._journal.append((self._section, claim, None))
        self.claims[claim] = part
        # A slice is named by its region, and a DTensor's shard, which cannot overlap, by numbers.
        if self._explicit and claim.shard and isinstance(claim.shard[0], tuple):
            if claim.group not in self._tilings:
                self._tilings[claim.group] = Tiling(len(claim.shard))
            self._tilings[claim.group].add(claim.shard)

    def commit(self, part: Part) -> None:
        if part.claim is not None and self.claims.get(part.claim) is part:
            part.committed = True
            self._missing_shares[part.claim.group] -= part.claim.share
        else:
            part.free()

    def withdraw(self, part: Part) -> None:
        if part.claim is not None and self.claims.get(part.claim) is part:
            self._unclaim(part.claim)

    def _unclaim(self, claim: Claim) -> None:
        del self.claims[claim]
        if claim.group in self._tilings:
            self._tilings[claim.group].remove(claim.shard)

    def is_complete(self) -> bool:
        return bool(self.claims) and not any(self._missing_shares.values())

    def committed(self) -> list[Part]:
        return [part for part in self.claims.values() if part.committed]

    def take_parts(self) -> list[Part]:
        """Ends the draft. A part that is still on its way is freed at its commit."""
        parts, self.claims = self.committed(), {}
        self._journal.append((self._section, None, None))
        return parts


class Write:
    """One key of a put that has its memory, and has not committed."""

    __slots__ = ("draft", "key", "label", "parts", "rounds", "sharded", "writer_id")

    def __init__(self, key: str, label: int | None, writer_id: WriterId, sharded: bool) -> None:
        self.key, self.label, self.writer_id, self.sharded = key, label, writer_id, sharded
        #: `None` for a replica.
        self.parts: list[Part | None] = []
        self.draft: Draft | None = None
        self.rounds: Rounds | None = None


class History:
    """One key's readable versions, oldest first, and its drafts."""

    __slots__ = ("drafts", "kept", "labels", "last_sharded", "last_sharded_at")

    def __init__(self) -> None:
        self.kept: list[Version] = []
        #: By label and round.
        self.drafts: dict[tuple[int | None, int], Draft] = {}
        #: The highest label that each writer of shards has put.
        self.labels: dict[WriterId, int] = {}
        #: The number of the last version that was put in shards, and when it was committed.
        self.last_sharded, self.last_sharded_at = -1, 0.0

    def sharding_entries(self, key: str) -> list[Entry]:
        section = HISTORY, key
        labels = [(section, ("label", writer_number(w)), label) for w, label in self.labels.items()]
        return [(section, "sharded", (self.last_sharded, self.last_sharded_at)), *labels]

    def find(self, number: int) -> Version | None:
        index = bisect_left(self.kept, number, key=_number)
        found = index < len(self.kept) and self.kept[index].number == number
        return self.kept[index] if found else None

    def is_past(self, label: int) -> bool:
        """Whether no put can have this label any more. A lost newest version may be put again."""
        if not self.kept or label > self.kept[-1].number:
            return False
        return label < self.kept[-1].number or not self.kept[-1].is_lost()

    def is_late(
        self, label: int, writer: Session, writer_id: WriterId, layout: bytes, empty: bool
    ) -> bool:
        """For a label that is past: whether this is a replica that the version did not need.

        Such a put succeeds and stores nothing. So it must come from the job that made the version,
        and not from a restarted one, which would have other values.
        """
        first_time, version = self.labels.get(writer_id, -1) < label, self.find(label)
        has_rank = isinstance(writer_id, int)
        if version is None:
            same_job = has_rank and writer.born < self.last_sharded_at
            return first_time and same_job and label < self.last_sharded
        same_job = writer.born < version.committed_at and (
            has_rank or any(part.writer.alive for part in version.parts)
        )
        return version.layout == layout and (empty or (first_time and same_job))

    def publish(
        self, label: int | None, parts: list[Part], keep: int, source: Draft | None
    ) -> None:
        """Makes a version visible, and frees what it supersedes."""
        number = label if label is not None else self.kept[-1].number + 1 if self.kept else 1
        if self.kept and self.kept[-1].number == number:
            self.kept.pop().release()  # It was lost.
        self.kept.append(Version(number, parts))
        while len(self.kept) > keep:
            self.kept.pop(0).release()
        if source is not None:
            self.kept[-1].layout, self.last_sharded = source.layout, number
            self.last_sharded_at = monotonic()
            self.labels = {s: n for s, n in self.labels.items() if isinstance(s, int) or s.alive}
        for draft in list(self.drafts.values()) if self.drafts else ():
            superseded = draft.precedes(number + 1, source.round if source else 0)
            if superseded or draft is source:
                self.drop(draft)

    def drop_ended_job(self, rank: Session) -> bool:
        """A job that resumes reuses the labels that a crashed one did not complete.

        Says whether there were any.
        """
        ended = [d for d in self.drafts.values() if d.label is not None and d.is_of_ended_job(rank)]
        for draft in ended:
            self.drop(draft)
        if ended:
            newest = self.kept[-1].number if self.kept else -1
            self.labels = {writer: min(label, newest) for writer, label in self.labels.items()}
        return bool(ended)

    def drop(self, draft: Draft) -> None:
        del self.drafts[draft.label, draft.round]
        for part in draft.take_parts():
            part.free()

    def clear(self) -> None:
        while self.kept:
            self.kept.pop().release()
        for draft in list(self.drafts.values()):
            self.drop(draft)
