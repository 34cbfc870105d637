"""The controller's records: clients, and the versions of a key, whole or still arriving."""

from __future__ import annotations

from time import monotonic

from ferrule.store._errors import VersionError
from ferrule.store._plan import plan

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, TypeAlias

    from ferrule.store._pool import Extent
    from ferrule.store._rounds import Rounds

    #: A group of entries that are sharded alike, which of its shards this is, and that shard's
    #: share of the group. Equal claims are replicas.
    Claim: TypeAlias = tuple[int, Any, int]
    #: A digest of what all ranks must agree on, the sum of shares that completes each group, and
    #: torch's rank and world size. With explicit slices the rank is `None`.
    Sharding: TypeAlias = tuple[bytes, dict[int, int], int | None, int]
    #: The size, the table of contents (which only clients read), and the claim.
    Offer: TypeAlias = tuple[int, bytes, Claim | None]
    #: One key of a put, with its label.
    Item: TypeAlias = tuple[str, int | None, Sharding | None, list[Offer]]
    #: A rank, or a client where there are no ranks.
    Seat: TypeAlias = "int | Session"


class Session:
    """One client process, and what it holds."""

    def __init__(self, id: int, born: float, near: bool) -> None:
        self.id, self.born = id, born
        #: On the controller's host, where silence means death and never a broken network.
        self.near = near
        self.alive = True
        #: By ticket.
        self.writes: dict[int, list[Write]] = {}
        self.reads: dict[int, list[Version]] = {}
        #: By volume asked for and size class.
        self.spares: dict[tuple[int, int], Extent] = {}
        #: Segments that it may have mapped and that are gone.
        self.gone: list[int] = []


class Part:
    """What one writer stored in one extent."""

    __slots__ = ("claim", "extent", "landed", "seat", "table", "writer")

    def __init__(
        self, extent: Extent, table: bytes, claim: Claim | None, seat: Seat, writer: Session
    ) -> None:
        self.extent, self.table, self.claim, self.seat = extent, table, claim, seat
        self.writer, self.landed = writer, False

    def is_lost(self) -> bool:
        return self.extent.segment.pool.lost


class Version:
    """It never changes, and its memory is not reused while anyone holds it (invariant 1)."""

    __slots__ = ("holders", "layout", "number", "parts")

    def __init__(self, number: int, parts: list[Part]) -> None:
        self.number, self.parts = number, parts
        #: Empty unless it was put in shards.
        self.layout = b""
        #: The key, while it keeps this version, and each reader.
        self.holders = 1

    def release(self) -> None:
        self.holders -= 1
        if not self.holders:
            for part in self.parts:
                free(part.extent)


def free(extent: Extent) -> None:
    extent.segment.pool.give_back(extent)


class Draft:
    """A sharded version that still lacks shards. Readers never see it."""

    def __init__(self, label: int | None, round: int, sharding: Sharding) -> None:
        self.label, self.round, self._began = label, round, monotonic()
        self.layout, self._explicit = sharding[0], sharding[2] is None
        self._lacking = dict(sharding[1])
        self.claims: dict[Claim, Part] = {}

    def check(self, key: str, layout: bytes, offers: list[Offer]) -> None:
        if layout != self.layout:
            raise VersionError(
                f"Version {self.label} of {key!r} was begun with other entries, shapes, dtypes or "
                "placements than this put has. Every rank must put the same entries in one "
                "layout; after a change of layout, use a new version= label."
            )
        if self._explicit:
            new = {claim[0]: claim[1] for _, _, claim in offers if claim and claim[1]}
            for group, region, _ in self.claims:
                # An explicit slice is named by its region, and a DTensor's shard by numbers.
                other: Any = new.get(group, region)
                if other != region and isinstance(region[0], tuple) and plan(region, other):
                    raise VersionError(
                        f"Two slices of version {self.label} of {key!r} overlap without being "
                        f"equal: {region} and {other}, as (offset, length) in each dimension. "
                        "Put slices that tile the tensor, under a new version= label."
                    )

    def is_of_ended_job(self, rank: Session) -> bool:
        """The ranks of a process group all exist before any of them has a DTensor. Explicit slices
        may well come from one process after another."""
        if self._explicit or rank.born < self._began:
            return False
        return not any(part.writer.alive for part in self.claims.values())

    def wants(self, claim: Claim, seat: Seat) -> bool:
        """A replica is stored once, but a writer replaces its own shard, or a dead writer's."""
        old = self.claims.get(claim)
        return old is None or old.seat == seat or not old.writer.alive or old.is_lost()

    def precedes(self, label: int | None, round: int) -> bool:
        """Whether the commit of that put would free this draft."""
        if self.label is None:
            return not round or self.round < round
        return label is not None and self.label < label

    def forget_lost(self) -> Part | None:
        """Makes room for the shards on dead volumes to be put again, and gives one of them."""
        lost = [
            (claim, part) for claim, part in self.claims.items() if part.landed and part.is_lost()
        ]
        for claim, _ in lost:
            self._lacking[claim[0]] += claim[2]
            del self.claims[claim]
        return lost[0][1] if lost else None

    def expect(self, part: Part) -> None:
        assert part.claim is not None
        old = self.claims.get(part.claim)
        if old is not None and old.landed:
            self._lacking[part.claim[0]] += part.claim[2]
            free(old.extent)
        self.claims[part.claim] = part

    def _expects(self, part: Part) -> bool:
        return part.claim is not None and self.claims.get(part.claim) is part

    def land(self, part: Part) -> None:
        if part.claim is not None and self._expects(part):
            part.landed = True
            self._lacking[part.claim[0]] -= part.claim[2]
        else:
            free(part.extent)

    def withdraw(self, part: Part) -> None:
        if part.claim is not None and self._expects(part):
            del self.claims[part.claim]

    def is_complete(self) -> bool:
        return bool(self.claims) and not any(self._lacking.values())

    def landed(self) -> list[Part]:
        return [part for part in self.claims.values() if part.landed]

    def take_parts(self) -> list[Part]:
        """Ends the draft. A part that is still on its way is freed when it lands."""
        parts, self.claims = self.landed(), {}
        return parts


class Write:
    """One key of a put that has its memory, and has not committed."""

    __slots__ = ("draft", "key", "label", "parts", "rounds", "seat", "sharded")

    def __init__(self, key: str, label: int | None, seat: Seat, sharded: bool) -> None:
        self.key, self.label, self.seat, self.sharded = key, label, seat, sharded
        #: `None` for a replica.
        self.parts: list[Part | None] = []
        self.draft: Draft | None = None
        self.rounds: Rounds | None = None


class History:
    """One key's readable versions, oldest first, and its drafts."""

    __slots__ = ("drafts", "kept", "labels", "last_sharded")

    def __init__(self) -> None:
        self.kept: list[Version] = []
        #: By label and round.
        self.drafts: dict[tuple[int | None, int], Draft] = {}
        #: The highest label that each writer of shards has put.
        self.labels: dict[Seat, int] = {}
        self.last_sharded = -1

    def find(self, number: int) -> Version | None:
        return next((version for version in self.kept if version.number == number), None)

    def is_past(self, label: int) -> bool:
        return bool(self.kept) and label <= self.kept[-1].number

    def is_late(self, label: int, seat: Seat, layout: bytes, empty: bool) -> bool:
        """For a label that is past: whether this shard was merely not needed to complete it."""
        first_time, version = self.labels.get(seat, -1) < label, self.find(label)
        if version is not None:
            return version.layout == layout and (first_time or empty)
        return first_time and isinstance(seat, int) and label < self.last_sharded

    def publish(
        self, label: int | None, parts: list[Part], keep: int, source: Draft | None
    ) -> None:
        """Makes a version visible, and frees what it supersedes."""
        number = label if label is not None else self.kept[-1].number + 1 if self.kept else 1
        self.kept.append(Version(number, parts))
        while len(self.kept) > keep:
            self.kept.pop(0).release()
        if source is not None:
            self.kept[-1].layout, self.last_sharded = source.layout, number
            self.labels = {s: n for s, n in self.labels.items() if isinstance(s, int) or s.alive}
        for draft in list(self.drafts.values()):
            superseded = draft.precedes(number + 1, source.round if source else 0)
            if superseded or draft is source:
                self.drop(draft)

    def drop_ended_job(self, rank: Session) -> None:
        """A job that resumes reuses the labels that a crashed one did not complete."""
        labelled = [draft for draft in self.drafts.values() if draft.label is not None]
        for draft in labelled:
            if draft.is_of_ended_job(rank):
                self.drop(draft)
                newest = self.kept[-1].number if self.kept else -1
                self.labels = {seat: min(label, newest) for seat, label in self.labels.items()}

    def drop(self, draft: Draft) -> None:
        del self.drafts[draft.label, draft.round]
        for part in draft.take_parts():
            free(part.extent)

    def clear(self) -> None:
        while self.kept:
            self.kept.pop().release()
        for draft in list(self.drafts.values()):
            self.drop(draft)
