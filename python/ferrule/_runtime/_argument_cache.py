"""The service in an agent that keeps a mesh call's large arguments until the actors have them.

A *session* is one sender's connection. Its arguments arrive in the order of their numbers, and stay
until the sender drops them. An actor's message comes by another connection, so the actor may ask
first, and then waits for as long as the sender is there.

The service's own thread, the callback thread and the timers all come here, and hold `_lock`.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from pickle import PickleBuffer
from threading import RLock

from ferrule._errors import ResourceLimitError, UnreachableError
from ferrule._future import Future, succeeded, when_all
from ferrule._messaging import (
    HOST_TIMEOUT,
    Address,
    PeerHost,
    control_of,
    job,
    link_to,
    new_id,
    route_to,
)
from ferrule._native.channel import Conn, memory_file
from ferrule._runtime._actor import Actor, endpoint
from ferrule._runtime._ports import Port
from ferrule._runtime._responses import ResponsePort
from ferrule._runtime._shared_arguments import Claim, MemoryFile, Taker, spans
from ferrule._threads import call_later

#: Seconds between looks at a sender whose arguments an actor waits for.
_TICK = 0.5
#: Seconds that the last messages of a sender that has ended get to reach their actors.
_IN_FLIGHT = 1.0
#: Ended sessions that are remembered. A claim on an older one fails after `host_timeout`.
_MAX_ENDED = 4096


class _Arguments:
    """In a memory file. With no descriptor or room for one, each actor gets a copy instead."""

    def __init__(self, parts: list[memoryview], takers: Sequence[Taker]) -> None:
        self.takers, self._parts = takers, parts
        self.file: MemoryFile | None = None
        with suppress(OSError):
            name = f"ferrule-arguments-{new_id()}"
            self.file = MemoryFile(os.getpid(), memory_file(name), name, [p.nbytes for p in parts])
            try:
                _write(self.file, parts)
                self._parts = []
            except OSError:
                self.close()

    def copy(self) -> list[PickleBuffer]:
        if self.file is None:
            return [PickleBuffer(part) for part in self._parts]
        return [PickleBuffer(part) for part in self.file.map()]

    def close(self) -> None:
        if self.file is not None:
            os.close(self.file.fd)
            self.file = None


def _write(file: MemoryFile, parts: list[memoryview]) -> None:
    os.ftruncate(file.fd, max(end for _, end in spans(file.sizes)))
    for part, (at, end) in zip(parts, spans(file.sizes), strict=True):
        while at < end:
            at += os.pwrite(file.fd, part[at - end :], at)


class _Session:
    def __init__(self) -> None:
        #: Both are `None` while only actors have named the session.
        self.sender: Address | None = None
        self.conn: Conn | None = None
        self.held: dict[int, _Arguments] = {}
        #: All arguments up to this number have come, or been lost.
        self.latest = 0
        self.waiting: list[tuple[int, Port[MemoryFile | None]]] = []
        #: Why no more will come.
        self.ended = ""
        self.is_watched = False

    def get(self, number: int) -> _Arguments:
        if number in self.held:
            return self.held[number]
        if self.ended:
            raise UnreachableError(
                f"The call's arguments did not reach this host: {self.ended}. The call did not run."
            )
        raise ResourceLimitError(
            "The call's arguments are not on this host, and the call did not run. Its agent had no "
            "memory for them (ulimit -v), or the sender has lost its connection to this actor."
        )

    def answer_waiting(self) -> None:
        waiting, self.waiting = self.waiting, []
        for number, port in waiting:
            if number > self.latest and not self.ended:
                self.waiting.append((number, port))
                continue
            try:
                port.send(self.get(number).file)
            except (UnreachableError, ResourceLimitError) as error:
                port.exception(error)


class ArgumentCache(Actor):
    """It waits for nothing, so a sender's connection to it is always read."""

    def __init__(self) -> None:
        self._lock = RLock()
        self._sessions: dict[str, _Session] = {}
        self._ended: dict[str, None] = {}

    @endpoint(explicit_response_port=True)
    def open(self, port: Port[None], name: str, sender: Address) -> None:
        assert isinstance(port, ResponsePort)
        with self._lock:
            session = self._sessions.setdefault(name, _Session())
            session.sender, session.conn, session.ended = sender, port.conn, ""
            self._ended.pop(name, None)
        why = "the connection from their sender ended first"
        job().callbacks.watch(port.conn.ending(), lambda: self._end(name, why))

    @endpoint
    def put(self, claim: Claim, takers: list[Taker], parts: list[memoryview]) -> None:
        arguments = _Arguments(parts, takers)
        with self._lock:
            session = self._sessions[claim.session]
            if session.ended:
                arguments.close()
            else:
                session.held[claim.number] = arguments

    @endpoint
    def commit(self, claim: Claim) -> None:
        """Follows each `put`. It is small, so it arrives even if there was no memory for that."""
        with self._lock:
            session = self._sessions[claim.session]
            session.latest = claim.number
            session.answer_waiting()

    @endpoint
    def drop(self, claim: Claim) -> None:
        with self._lock:
            if arguments := self._sessions[claim.session].held.pop(claim.number, None):
                arguments.close()

    @endpoint(explicit_response_port=True)
    def find(self, port: Port[MemoryFile | None], claim: Claim) -> None:
        with self._lock:
            session = self._sessions.setdefault(claim.session, _Session())
            session.waiting.append((claim.number, port))
            session.answer_waiting()
            if session.waiting and not session.is_watched:
                call_later(_TICK, lambda: self._watch(claim.session, session, 1, None))
                session.is_watched = True

    @endpoint
    def copy(self, claim: Claim) -> list[PickleBuffer]:
        with self._lock:
            return self._sessions[claim.session].get(claim.number).copy()

    def _watch(self, name: str, session: _Session, ticks: int, peer: PeerHost | None) -> None:
        """While actors wait: ends the session if its sender is silent for `host_timeout`."""
        with self._lock:
            sender, here = session.sender, job()
            if sender is None:
                if ticks * _TICK > HOST_TIMEOUT.get():
                    self._end(name, "their sender did not connect (the setting host_timeout)")
            elif peer is None:
                peer = PeerHost(sender.node, route_to(sender.host_id), here.secret)
            # Not every host can connect to the client's. If that one is lost, the job ends anyway.
            elif peer.lost and (succeeded(peer.reached) or sender.host_id != here.root.host_id):
                self._end(name, f"their sender is silent, and {peer.lost}")
            session.is_watched = bool(session.waiting)
            if session.is_watched:
                call_later(_TICK, lambda: self._watch(name, session, ticks + 1, peer))
            elif peer is not None:
                peer.close()

    def _end(self, name: str, why: str) -> None:
        with self._lock:
            session = self._sessions.get(name)
            if session is None or session.ended:
                return
            session.ended, self._ended[name] = why, None
            if session.conn is not None:
                session.conn.abort(why)
                session.conn = None
            session.answer_waiting()
            for number, arguments in session.held.items():
                self._drop_once_taken(Claim(name, number), arguments.takers)
            if len(self._ended) > _MAX_ENDED:
                oldest = next(iter(self._ended))
                del self._ended[oldest]
                if not self._sessions[oldest].held:
                    del self._sessions[oldest]

    def _drop_once_taken(self, claim: Claim, takers: Sequence[Taker]) -> None:
        """The sender is gone, but the messages that it got out are still to run.

        Each actor's proc reads those into memory, so a question that follows is behind them.
        """
        procs = [Address.of_process(taker.proc, job().address.host_id) for taker in takers]
        pairs = list(zip(procs, takers, strict=True))

        def read_ahead() -> Future[None]:
            return when_all([control_of(p, "A proc").ask("read_ahead", t.inbox) for p, t in pairs])

        def ask(_: object) -> None:
            asked = [link_to(proc, t.inbox, "An actor").ask(*t.question) for proc, t in pairs]
            when_all(asked).add_done_callback(lambda _: self.drop(claim))

        # Twice: the first makes room in the sockets for what the sender's kernel still has.
        read_ahead()
        call_later(_IN_FLIGHT, lambda: read_ahead().add_done_callback(ask))
