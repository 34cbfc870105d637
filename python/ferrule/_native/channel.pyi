"""A descriptor passed to `Node` or one of its methods is given away."""

from collections.abc import Sequence
from typing import Final, TypeAlias, final

REPLY: Final[int]
RAISED: Final[int]
BYE: Final[int]
LOST: Final[int]
JOINED: Final[int]
REFUSED: Final[int]
DROPPED: Final[int]

_Buffers: TypeAlias = list[memoryview] | None
# The kind, the payload and the buffers. With BYE, LOST, REFUSED and DROPPED the payload is the
# reason, in UTF-8.
_Outcome: TypeAlias = tuple[int, bytes, _Buffers]
# Where to reply, the call's id (0 if it wants no reply), rank, head, payload, buffers and kind.
_Message: TypeAlias = tuple[Conn, int, int, bytes, bytes, _Buffers, int]

@final
class Spin:
    """One short wait for a reply, which an event loop spends turning and not sleeping."""

@final
class Ticket:
    def wait(self, timeout: float | None) -> _Outcome | None: ...
    def watch(self, token: int) -> None: ...
    def begin_spin(self) -> Spin | None:
        """`None` unless the reply is likely to come through shared memory at once."""

    def spin(self, spin: Spin) -> bool:
        """Looks for the reply once. False when it is there, or when it is time to sleep."""

@final
class Conn:
    """`call` and `post` send nothing, and say so, if the queue would grow beyond `limit`."""

    queued: Final[int]
    #: The messages that it has sent through shared memory.
    sent_by_ring: Final[int]
    def call(
        self, head: bytes, rank: int, payload: bytes, buffers: _Buffers, limit: int
    ) -> Ticket | None: ...
    def post(
        self, head: bytes, rank: int, payload: bytes, buffers: _Buffers, limit: int
    ) -> bool: ...
    def reply(self, id: int, raised: bool, payload: bytes, buffers: _Buffers) -> None: ...
    def wait_for_room(self, size: int, limit: int) -> None: ...
    def ending(self) -> Ticket: ...
    def abort(self, reason: str) -> None: ...

@final
class Expectation:
    """Dropping it gives up the wait."""

@final
class Collector:
    def expect(self, tickets: Sequence[Ticket], token: int) -> Expectation:
        """Has `collect` give `token` when all the tickets have results, or one has failed."""

    def collect(self) -> list[int]:
        """Call it whenever `fileno()` is readable. It never waits."""

    def fileno(self) -> int: ...

@final
class Inbox:
    senders: Final[int]
    #: Whether `receive` may find something for which `fileno()` may not be readable.
    has_backlog: Final[bool]
    def receive(self, timeout: float | None) -> _Message | None:
        """`None` after the timeout, or to let signals in; raises `EOFError` once it is closed."""

    def waiting_heads(self) -> list[bytes]: ...
    def read_ahead(self, limit: int) -> int:
        """Reads from the sockets until `limit` bytes wait, and gives the number of messages."""

    def fileno(self) -> int: ...

@final
class Node:
    def __new__(cls, name: str, secret: bytes, listener: int, *, rings: bool = False) -> Node: ...
    def listen(self, listener: int) -> None: ...
    def die_with(self, lifeline: int) -> None: ...
    def connection(self) -> Conn: ...
    def dial(
        self,
        conn: Conn,
        proc: str,
        inbox: str,
        secret: bytes,
        *,
        wait: bool = False,
        address: tuple[str, int] | None = None,
        heartbeat: float | None = None,
    ) -> None: ...
    def open_inbox(self, name: str) -> Inbox: ...
    def close_inbox(self, name: str, reason: str, remember: bool) -> None: ...
    def collector(self) -> Collector: ...
    def announcements(self) -> list[int]: ...
    def drain(self, timeout: float) -> bool: ...

def bind(name: str) -> int: ...
def memory_file(name: str) -> int: ...
def adopt_orphans() -> None: ...
def dump_plain(value: object) -> bytes | None: ...
def send_all(
    conns: Sequence[Conn], head: bytes, payload: bytes, buffers: _Buffers, limit: int, replies: bool
) -> list[Ticket] | None: ...
def wait_all(tickets: Sequence[Ticket], timeout: float | None) -> int | None: ...
def key_pair() -> tuple[bytes, bytes]: ...
def seal_for(public: bytes, plain: bytes) -> bytes: ...
def unseal(private: bytes, sealed: bytes) -> bytes: ...
