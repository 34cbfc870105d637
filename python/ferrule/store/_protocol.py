"""What clients and the controller send each other.

A request is a dataclass whose base names the type of its reply. A client sends one with
`Client.ask`, and the controller pairs it with a handler in `Controller.__init__`. mypy checks both
ends against the class.

A small call takes some 50 µs, and pickling a class by name adds several. So a request travels as
its class's index and its fields, and the records of frequent ones as plain tuples. Only this module
sees those, except for `HeldPart`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, ClassVar, Generic, NamedTuple, TypeAlias, TypeVar

R = TypeVar("R")

#: Arrays start at multiples of this within a part, and parts within a segment.
ALIGNMENT = 64
#: Up to this size, a writer is given the slot for its next put in advance: a "spare".
SMALL = 64 << 10
#: In place of the volume of a `Reserve`: each part goes to the volume that holds the least.
SPREAD = -1
#: In place of the label of a `PutItem`: it is no new version, and `NoteReloaded` will end it.
RELOAD = -1


def round_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit


@lru_cache(1024)
def size_class(nbytes: int) -> int:
    """`nbytes` rounded up to a slot size. There are eight sizes for each doubling."""
    return round_up(nbytes or 1, max(ALIGNMENT, 1 << nbytes.bit_length() >> 4))


class Location(NamedTuple):
    """Where a part's bytes start."""

    volume: int
    segment: int
    segment_size: int
    offset: int
    #: The part's other copies. A writer fills them all, and a reader falls back on them in order.
    copies: tuple[Location, ...] = ()

    def every_copy(self) -> tuple[Location, ...]:
        return (Location(*self[:4]), *self.copies) if self.copies else (self,)


class StoredPart(NamedTuple):
    """What one writer stored of a version."""

    location: Location
    #: Which arrays lie where in the part. Only clients read it; see `_client/table.py`.
    table: bytes


#: The fields of a `Location`, perhaps without `copies`.
Place: TypeAlias = tuple[Any, ...]
#: A `StoredPart` as it travels to a reader, which names its fields only if it has to plan.
HeldPart: TypeAlias = tuple[Place, bytes]


def stored_parts(held: list[HeldPart]) -> list[StoredPart]:
    return [StoredPart(Location(*place), table) for place, table in held]


class Claim(NamedTuple):
    """Which shard of a value a part is. Parts with equal claims are replicas."""

    #: A set of arrays that are sharded alike. Group 0 has what every rank holds.
    group: int
    #: A DTensor shard's index along each split dimension, or an explicit slice's region.
    shard: tuple[Any, ...]
    #: How much of the group's total in `Sharding.totals` this shard supplies.
    share: int


class Sharding(NamedTuple):
    """How a value is split between writers."""

    #: A digest of the entries, shapes, dtypes and placements, on which all ranks must agree.
    layout: bytes
    #: By group: the sum of shares that completes it.
    totals: dict[int, int]
    #: torch's rank and world size. Explicit slices have no rank.
    rank: int | None
    world: int


class Offer(NamedTuple):
    """A part that a writer has. The controller declines it if it is a replica."""

    nbytes: int
    table: bytes
    claim: Claim | None


class PutItem(NamedTuple):
    """One key of a put."""

    key: str
    #: The caller's `version=`.
    label: int | None
    sharding: Sharding | None
    offers: list[Offer]


class ReservedSlots(NamedTuple):
    #: For each item and each of its offers: where to write it, or `None` if it is declined.
    locations: list[list[Location | None]]
    #: How long the controller waited for volumes to make new memory.
    seconds: float


class VersionToSave(NamedTuple):
    number: int
    #: Differs between any two versions that have had this key and number, in any store.
    id: str
    #: `None` if it is lost.
    parts: list[StoredPart] | None
    #: Whether its files were damaged when the store began.
    came_damaged: bool = False


class SaveOrder(NamedTuple):
    """The changed keys as they were at one moment. Their versions are held for the saver."""

    mark: int
    #: Whether these are all of the store's keys.
    whole: bool
    #: Each key's versions, oldest first. A key that was deleted has none.
    keys: dict[str, list[VersionToSave]]
    #: The deleted keys that may leave a full folder even if the rest cannot be saved.
    may_go_first: list[str]
    #: Lost versions to load from the folder, each with its key.
    reloads: list[tuple[str, VersionToSave]]


class Request(Generic[R]):
    """A message to the controller, whose reply is an `R`.

    A `ticket` is a number that the client picks. What the request holds, or waits for, is given
    up when the client releases that ticket.

    A request that has no answer when the controller dies is sent to the next one.
    """

    #: Whether it must not take effect twice. Such a request travels with a number, under which the
    #: controller keeps its outcome until the client releases that number.
    changes: ClassVar[bool] = False

    def after(self, seconds: float) -> Request[R]:
        """The request to send again, so many seconds after it was first sent."""
        return self

    def pack(self) -> tuple[Any, ...]:
        return tuple(vars(self).values())

    @staticmethod
    def unpack(packed: tuple[Any, ...]) -> tuple[Any, ...]:
        """The request's fields, in order."""
        return packed

    @staticmethod
    def pack_reply(reply: R) -> Any:
        return reply

    @staticmethod
    def unpack_reply(packed: Any) -> R:
        reply: R = packed
        return reply


class _GivesSpare(Request[Location | None]):
    """The reply is a slot for this client's next small put, if one is free."""

    changes = True

    @staticmethod
    def pack_reply(reply: Location | None) -> Any:
        return reply and tuple(reply)

    @staticmethod
    def unpack_reply(packed: Any) -> Location | None:
        return Location(*packed) if packed else None


@dataclass
class Open(Request[list[list[HeldPart]]]):
    """Holds one version of each key for reading. The reply has the parts of each."""

    ticket: int
    keys: list[str]
    version: int | None
    wait: float | None

    def after(self, seconds: float) -> Open:
        return replace(self, wait=self.wait and max(self.wait - seconds, 0.0))

    def pack(self) -> tuple[Any, ...]:
        return self.ticket, self.keys, self.version, self.wait


@dataclass
class Reserve(Request[ReservedSlots]):
    """Admits a put, and finds memory for it on `volume`, which has `timeout` seconds to make it.

    Under the ticket of an unfinished put, it begins that put again.
    """

    # A refusal counts as a round. A success is not kept, since it lapses with its controller.
    changes = True

    ticket: int
    volume: int
    items: list[PutItem]
    timeout: float
    #: The volumes that this put could not reach.
    avoid: tuple[int, ...] = ()

    def pack(self) -> tuple[Any, ...]:
        items = [(i.key, i.label, i.sharding, list(map(tuple, i.offers))) for i in self.items]
        return self.ticket, self.volume, items, self.timeout, self.avoid

    @staticmethod
    def unpack(packed: tuple[Any, ...]) -> tuple[Any, ...]:
        ticket, volume, plain, timeout, avoid = packed
        items = [
            PutItem(key, label, sharding, list(map(Offer._make, offers)))
            for key, label, sharding, offers in plain
        ]
        return ticket, volume, items, timeout, avoid

    @staticmethod
    def pack_reply(reply: ReservedSlots) -> Any:
        return [[at and tuple(at) for at in item] for item in reply.locations], reply.seconds

    @staticmethod
    def unpack_reply(packed: Any) -> ReservedSlots:
        items, seconds = packed
        return ReservedSlots(
            [[at and Location._make(at) for at in item] for item in items], seconds
        )


@dataclass
class Commit(_GivesSpare):
    """Publishes what was written to the memory that `Reserve` gave under this ticket."""

    ticket: int
    volume: int


@dataclass
class CommitSpare(_GivesSpare):
    """A whole put in one message, of a value that was written to a spare slot."""

    volume: int
    #: The spare's, by which the controller knows one that its predecessor gave.
    segment: int
    key: str
    label: int | None
    nbytes: int
    table: bytes

    def pack(self) -> tuple[Any, ...]:
        return self.volume, self.segment, self.key, self.label, self.nbytes, self.table


@dataclass
class ReturnSpare(Request[None]):
    volume: int
    size_class: int
    segment: int
    #: Whether a write to it failed, and so may still be in flight.
    touched: bool


@dataclass
class ReportFailedPuts(Request[None]):
    """Unlabelled puts of shards failed before `Reserve`. Each still counts as a round."""

    changes = True

    keys: list[str]
    rank: int
    world: int


@dataclass
class Latest(Request[int]):
    ticket: int
    key: str
    newer_than: int | None
    wait: float | None
    #: Whether version `newer_than` itself will do.
    or_equal: bool = False

    def after(self, seconds: float) -> Latest:
        return replace(self, wait=self.wait and max(self.wait - seconds, 0.0))


@dataclass
class Exists(Request[bool]):
    key: str


@dataclass
class Keys(Request[list[str]]):
    prefix: str


@dataclass
class Delete(Request[None]):
    changes = True

    keys: list[str]
    must_exist: bool


@dataclass
class Stats(Request[dict[str, Any]]):
    pass


class OpenedVersion(NamedTuple):
    #: Random, so that it never names another version, as a number may after a delete.
    id: int
    number: int
    #: Of the parts, in the order of their tables.
    locations: list[Location]
    #: Of all the tables. They are left out if the request named this digest as `known`.
    digest: bytes
    tables: list[bytes] | None


@dataclass
class OpenVersion(Request[OpenedVersion]):
    """`Open` for a subscriber."""

    ticket: int
    key: str
    version: int | None
    wait: float | None
    known: list[bytes]

    def after(self, seconds: float) -> OpenVersion:
        return replace(self, wait=self.wait and max(self.wait - seconds, 0.0))


@dataclass
class HoldVersion(Request[OpenedVersion | None]):
    """For a relay: holds a version that a subscriber has opened, unless it has been freed."""

    ticket: int
    key: str
    id: int
    #: Whether the relay will have this version, and later want the changes since.
    is_next_base: bool
    known: list[bytes]


class Peer(NamedTuple):
    """Another host's relay."""

    session: int
    #: Its `Address`, pickled.
    address: bytes


@dataclass
class FindPeer(Request[Peer | None]):
    """Finds the relay to fetch from, and offers the caller to later ones. `None` is the volumes."""

    key: str
    version_id: int
    #: Equal for relays that want the same boxes.
    signature: bytes
    #: The id of the version that the caller has.
    base: int | None
    address: bytes
    #: The session of the peer that the caller was given before, and has given up on.
    failed: int | None


@dataclass
class ListVolumes(Request[tuple[int, list[Any]]]):
    """The reply is the roster's number, and a `VolumeInfo` for each volume."""


@dataclass
class NoteLoaded(Request[None]):
    """Says that a version is the folder's `id`, or that it could not be loaded, and why."""

    changes = True

    key: str
    number: int
    id: str
    damage: str


@dataclass
class NoteReloaded(Request[None]):
    """Commits the `RELOAD` under `ticket`, or says why the folder did not give that version."""

    ticket: int
    key: str
    number: int
    id: str
    why_not: str
    is_damaged: bool


@dataclass
class CountFlushes(Request[int]):
    """The number of the last flush, or 0 if the files have been checked since it came."""


@dataclass
class BeginSaving(Request[None]):
    """The folder has been loaded, and from now on follows the store."""


@dataclass
class SaveEverything(Request[None]):
    """The next save must list every key, since the folder may have changed behind the store."""


@dataclass
class NextSave(Request[SaveOrder | None]):
    """Waits until there is something to save. After some minutes the reply is `None`."""

    ticket: int


@dataclass
class ReportSave(Request[None]):
    mark: int
    #: Why nothing was saved, if so.
    error: str
    #: By key: why that one was left as it was in the folder.
    skipped: dict[str, str]
    #: What `CountFlushes` gave before the files were checked.
    flushes: int
    #: If the disk was full: the deleted keys that are still on it.
    undeleted: list[str] | None


@dataclass
class Flush(Request[None]):
    """Waits until the folder has the key as it is now, or with `None` every key."""

    ticket: int
    key: str | None
    timeout: float


#: A request travels as its index here.
KINDS: list[type[Request[Any]]] = [
    *(OpenVersion, HoldVersion, FindPeer),
    *(Open, Reserve, Commit, CommitSpare, ReturnSpare, ReportFailedPuts),
    *(Latest, Exists, Keys, Delete, Stats),
    *(ListVolumes, NoteLoaded, BeginSaving, SaveEverything, NextSave, ReportSave, Flush),
    *(NoteReloaded, CountFlushes),
]
