"""The actor's side of large arguments that reach its host once, for all the actors there.

The sender (`_fanout`) gives them to the host's argument cache (`_argument_cache`), and sends each
actor two small messages in place of the call. `SHARED_CALL` is the call, with a `Claim` for its
arguments. `TAKE` has the actor take those and run it, and its reply is the sender's receipt.
"""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pickle import loads
from time import monotonic
from typing import Any, NamedTuple, Protocol

from ferrule._errors import ActorError
from ferrule._future import Future
from ferrule._messaging import Address, Link, job, link_to
from ferrule._native import segment, tensor
from ferrule._native.channel import Conn
from ferrule._runtime._responses import Responder

CACHE_INBOX = "arguments"
SHARED_CALL, TAKE = "<shared call>", "<take>"

#: A part up to this size is copied out, so that keeping it does not keep the whole mapping.
_COPIED_UP_TO = 64 << 10
_ALIGNMENT = 64


def cache_of(proc: Address) -> Link:
    """The link to the argument cache in a proc's agent."""
    assert proc.agent is not None
    agent = Address.of_process(proc.agent[0], proc.host_id, proc.gate)
    return link_to(agent, CACHE_INBOX, "The agent")


def spans(sizes: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Where each part begins and ends in a memory file."""
    start = 0
    for size in sizes:
        yield start, start + size
        start += size + -size % _ALIGNMENT


class MemoryFile(NamedTuple):
    """Where an agent keeps one call's pickle and buffers."""

    pid: int
    fd: int
    #: No other file has this name.
    name: str
    sizes: list[int]

    def map(self) -> list[memoryview]:
        """Its parts, in a copy-on-write mapping that keeps no descriptor open."""
        places = list(spans(self.sizes))
        # O_PATH, since the number may stand for anything until the name has been checked.
        path = os.open(f"/proc/{self.pid}/fd/{self.fd}", os.O_PATH)
        try:
            if self.name not in os.readlink(f"/proc/self/fd/{path}"):
                raise FileNotFoundError(self.name)
            mapping = mmap.mmap(-1, places[-1][1], flags=mmap.MAP_PRIVATE)
            with open(f"/proc/self/fd/{path}", "rb", buffering=0) as file:
                segment.map_over(tensor.describe(mapping), file.fileno(), True)
        finally:
            os.close(path)
        parts = (memoryview(mapping)[start:end] for start, end in places)
        return [p if p.nbytes > _COPIED_UP_TO else memoryview(bytearray(p)) for p in parts]


class Claim(NamedTuple):
    """Names one call's arguments in the cache of the host that it is sent to."""

    session: str
    number: int

    def find(self) -> Future[MemoryFile | None]:
        """Done when they have reached this host. It fails if they never will."""
        return cache_of(job().address).ask_watched("find", self)

    def take(self, found: Future[MemoryFile | None]) -> list[memoryview]:
        """The pickle and then its buffers, which are this caller's own to change."""
        try:
            if (file := found.get()) is not None:
                # A proc that may not open its agent's descriptors is sent a copy instead.
                with suppress(OSError):
                    return file.map()
            parts: list[memoryview] = cache_of(job().address).ask_watched("copy", self).get()
        except ActorError as error:
            raise error.exception from None
        return parts

    def open(self) -> Any:
        """As `Packed.open`, for a constructor's arguments. It blocks."""
        payload, *buffers = self.take(self.find())
        return loads(payload, buffers=buffers)


class Taker(NamedTuple):
    """An actor that was sent a claim, and how to learn without the sender that it is past that."""

    proc: str
    #: The inbox that the claim went to.
    inbox: str
    #: An endpoint of that inbox and its arguments. It answers once the claim has been used.
    question: tuple[str, ...]


class Runner(Protocol):
    """What `SharedCalls` needs of its `ActorRunner`."""

    responder: Responder
    scheduler: Any
    running: str | None
    since: float

    def handle(self, message: Any) -> None: ...


class SharedCalls:
    """One actor's shared calls, between their two messages. Only its own thread uses this."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._announced: dict[str, tuple[int, int, bytes, Claim]] = {}
        #: For `status()`: the endpoint whose turn has come, until its arguments are here.
        self.awaited: str | None = None

    def count_broadcasts(self) -> int:
        """Those of which only the first message has come."""
        return sum(not call_id for call_id, *_ in self._announced.values())

    def handle(self, name: str, message: Any) -> None:
        conn, call_id, rank, _, payload, _, kind = message
        if name == SHARED_CALL:
            key, head, claim = loads(payload)
            self._announced[key] = call_id, rank, head, claim
        else:
            self._take(conn, call_id, kind, *self._announced.pop(str(payload, "ascii")))

    def _take(
        self,
        conn: Conn,
        receipt: int,
        kind: int,
        call_id: int,
        rank: int,
        head: bytes,
        claim: Claim,
    ) -> None:
        runner, endpoint, found = self._runner, loads(head)[0], claim.find()
        self.awaited, runner.since = endpoint, monotonic()

        def run() -> None:
            runner.running, runner.since = endpoint, monotonic()
            try:
                payload, *buffers = claim.take(found)
            except Exception as error:
                runner.responder.fail(conn, call_id, endpoint, error)
                return
            finally:
                runner.running = self.awaited = None
                runner.responder.answer(conn, receipt, TAKE, None)
            runner.handle((conn, call_id, rank, head, payload, buffers or None, kind))

        if runner.scheduler is None:
            run()
        else:
            runner.scheduler.run_next(run, found)
