"""What clients and the controller send each other.

A request is a dataclass whose base names the type of its reply. A client sends one with
`Client.ask`, and the controller pairs it with a handler in `Controller.__init__`. mypy checks both
ends against the class.

A small call takes some 100 µs, and pickling a class by name adds several. So a request travels as
its class's index and its fields, and the records of frequent ones as plain tuples. Only this module
sees those.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from pickle import dumps, loads
from typing import Any, Generic, NamedTuple, TypeVar

R = TypeVar("R")

#: Arrays start at multiples of this within a part, and parts within a segment.
ALIGNMENT = 64
#: Up to this size, a writer is given the slot for its next put in advance: a "spare".
SMALL = 64 << 10


def round_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit


def size_class(nbytes: int) -> int:
    """`nbytes` rounded up to a slot size. There are eight sizes for each doubling."""
    return round_up(nbytes or 1, max(ALIGNMENT, 1 << nbytes.bit_length() >> 4))


class Location(NamedTuple):
    """Where a part's bytes start."""

    volume: int
    segment: int
    segment_size: int
    offset: int


class StoredPart(NamedTuple):
    """What one writer stored of a version."""

    location: Location
    #: Which arrays lie where in the part. Only clients read it; see `_client/table.py`.
    table: bytes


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


class Request(Generic[R]):
    """A message to the controller, whose reply is an `R`.

    A `ticket` is a number that the client picks. What the request holds, or waits for, is given
    up when the client releases that ticket.
    """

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

    @staticmethod
    def pack_reply(reply: Location | None) -> Any:
        return reply and tuple(reply)

    @staticmethod
    def unpack_reply(packed: Any) -> Location | None:
        return Location._make(packed) if packed else None


@dataclass
class Open(Request[list[list[StoredPart]]]):
    """Holds one version of each key for reading. The reply has the parts of each."""

    ticket: int
    keys: list[str]
    version: int | None
    wait: float | None

    @staticmethod
    def pack_reply(reply: list[list[StoredPart]]) -> Any:
        return [[(tuple(location), table) for location, table in parts] for parts in reply]

    @staticmethod
    def unpack_reply(packed: Any) -> list[list[StoredPart]]:
        return [[StoredPart(Location._make(at), table) for at, table in parts] for parts in packed]


@dataclass
class Reserve(Request[ReservedSlots]):
    """Admits a put, and finds memory for it on `volume`, which has `timeout` seconds to make it."""

    ticket: int
    volume: int
    items: list[PutItem]
    timeout: float

    def pack(self) -> tuple[Any, ...]:
        items = [(i.key, i.label, i.sharding, list(map(tuple, i.offers))) for i in self.items]
        return self.ticket, self.volume, items, self.timeout

    @staticmethod
    def unpack(packed: tuple[Any, ...]) -> tuple[Any, ...]:
        ticket, volume, plain, timeout = packed
        items = [
            PutItem(key, label, sharding, list(map(Offer._make, offers)))
            for key, label, sharding, offers in plain
        ]
        return ticket, volume, items, timeout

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
    key: str
    label: int | None
    nbytes: int
    table: bytes


@dataclass
class ReturnSpare(Request[None]):
    volume: int
    size_class: int


@dataclass
class ReportFailedPuts(Request[None]):
    """Unlabelled puts of shards failed before `Reserve`. Each still counts as a round."""

    keys: list[str]
    rank: int
    world: int


@dataclass
class Latest(Request[int]):
    ticket: int
    key: str
    newer_than: int | None
    wait: float | None


@dataclass
class Exists(Request[bool]):
    key: str


@dataclass
class Keys(Request[list[str]]):
    prefix: str


@dataclass
class Delete(Request[None]):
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


_KINDS: list[type[Request[Any]]] = [
    *(OpenVersion, HoldVersion, FindPeer),
    *(Open, Reserve, Commit, CommitSpare, ReturnSpare, ReportFailedPuts),
    *(Latest, Exists, Keys, Delete, Stats),
]
_CODES = {kind: code for code, kind in enumerate(_KINDS)}


def encode_request(session: int, released: Collection[int], request: Request[Any] | None) -> bytes:
    """`released` has the tickets that the client is done with. They may also travel alone."""
    if request is None:
        return dumps((session, released, None, ()), 5)
    return dumps((session, released, _CODES[type(request)], request.pack()), 5)


def decode_request(
    message: bytes,
) -> tuple[int, Collection[int], type[Request[Any]] | None, tuple[Any, ...]]:
    """The session, the released tickets, and the request's class and fields."""
    session, released, code, fields = loads(message)
    if code is None:
        return session, released, None, ()
    return session, released, _KINDS[code], _KINDS[code].unpack(fields)


def encode_reply(kind: type[Request[R]], outcome: R | Exception, freed: list[int]) -> bytes:
    """`freed` has the segments that the client may have mapped, and that no longer exist."""
    return dumps(
        (outcome if isinstance(outcome, Exception) else kind.pack_reply(outcome), freed), 5
    )


def decode_reply(request: Request[R], message: bytes) -> tuple[R | Exception, list[int]]:
    """The reply or the error, and the freed segments."""
    packed, freed = loads(message)
    return packed if isinstance(packed, Exception) else request.unpack_reply(packed), freed
