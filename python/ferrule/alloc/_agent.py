"""A host's agent starts procs, knows how each ended, and passes their output to the state actor.

Supervision needs only the agent: it keeps each proc's last lines itself.
"""

from __future__ import annotations

import os
from _thread import RLock

from ferrule._shape import Extent, Point
from ferrule.actor._actor import Actor, endpoint
from ferrule.actor._job import Address, job
from ferrule.actor._link import link_to
from ferrule.alloc._ended import Ended
from ferrule.alloc._lines import Lines

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ferrule._future import Future
    from ferrule.actor._link import Link
    from ferrule.actor._ports import Port

_TAIL_BYTES = 8 << 10
_TAIL_LINES = 20
#: Output that may wait for the state actor before the procs are made to wait.
_MAX_BACKLOG = 4 << 20
#: How long a proc whose connection broke may take to die, before the break is put down to less.
_DYING_TIME = 5.0


class Record:
    def __init__(self, address: Address, name: str, point: Point, owner: str) -> None:
        self.id, self.address, self.name = address.id, address, name
        self.point, self.owner = point, owner
        self.pid = os.getpid()
        self.log_tail = 0
        self.tail = b""
        self.options: tuple[bool, float | None] = (True, None)
        self.stopping = False
        self.fate: dict[str, Any] | None = None
        #: The proc and everything that it started have ended.
        self.gone = False
        self.mourners: list[Port[dict[str, Any]]] = []

    def last_lines(self) -> list[str]:
        return Lines().feed(self.tail, final=True)[-_TAIL_LINES:]

    def events(self) -> list[tuple[str, str, Any]]:
        facts = {"name": self.name, "rank": self.point.rank, "pid": self.pid}
        facts.update(host=os.uname().nodename, log_tail=self.log_tail)
        return [("start", self.id, facts), ("options", self.id, self.options)]


class Agent(Actor):
    """Subclasses say what a proc is. Any thread may call in, holding `lock`."""

    def __init__(self, inbox: str, client: str) -> None:
        self.inbox, self.client = inbox, client
        self.lock = RLock()
        self.records: dict[str, Record] = {}
        self._ended = Ended(self.records)
        self._owners: set[str] = set()
        self._stops: list[tuple[Port[None], list[Record]]] = []
        self._state: Link | None = None
        self._events: list[tuple[str, str, Any]] = []
        self._syncs: list[Port[tuple[Address, str]]] = []
        self._backlog = 0
        self._in_flight = False

    def launch(self, record: Record, surroundings: dict[str, Any]) -> None:
        raise NotImplementedError

    def end(self, record: Record, grace: float) -> None:
        """The proc has been asked to quit. See to it that it does, after `grace` by force."""
        raise NotImplementedError

    def later(self, seconds: float, action: Callable[[], object]) -> None:
        raise NotImplementedError

    def collect_output(self) -> None:
        """Notes all that the procs have written so far."""

    def node_of(self, id: str) -> str:
        return id

    @endpoint
    def start_state_actor(self, inbox: str) -> None:
        from ferrule.alloc._state import StateActor

        proc = job().proc
        assert proc is not None
        proc.start_service(inbox, "state", StateActor)

    @endpoint
    def use_state_actor(self, address: Address, inbox: str) -> None:
        with self.lock:
            if self._state is not None:
                # A batch in flight comes back to the queue, ahead of what was written since.
                self._state.conn.abort("another has taken its place")
            self._state = link_to(address, inbox, "The state actor")
            self._introduce()
            self._events += [("end", r.id, r.fate) for r in self.records.values() if r.fate]
            self._forward()

    @endpoint(explicit_response_port=True)
    def state_actor_lost(self, port: Port[None], address: Address, inbox: str) -> None:
        """Answers once that state actor cannot be reached from here."""
        link_to(address, inbox, "The state actor").ended.add_done_callback(
            lambda _: port.send(None)
        )

    def _introduce(self) -> None:
        self._events[:0] = [event for record in self.records.values() for event in record.events()]

    @endpoint
    def spawn(
        self,
        places: list[tuple[str, int]],
        name: str,
        shape: tuple[Any, Any],
        owner: Address,
        surroundings: dict[str, Any],
    ) -> None:
        extent, here = Extent(*shape), job().address
        started: list[Record] = []
        try:
            for id, rank in places:
                address = Address(id, self.node_of(id), here.site, (here.node, self.inbox))
                record = Record(address, name, Point(rank, extent), owner.id)
                record.log_tail = surroundings["log_tail"]
                with self.lock:
                    self.launch(record, surroundings)
                    self.records[id] = record
                    self._events += record.events()
                started.append(record)
        except BaseException:
            self._stop(started, 0.0)
            raise
        with self.lock:
            self._forward()
        # The client's own end is the end of this agent, and it may not be reachable from here.
        if owner.id not in self._owners and owner.id != self.client:
            self._owners.add(owner.id)
            ended = link_to(owner, owner.id, "The owner").ended
            ended.add_done_callback(lambda _: self._bereave(owner.id))

    def _bereave(self, owner: str) -> None:
        self._owners.discard(owner)
        self._stop(self._owned_by(owner), 0.0)

    def _owned_by(self, owner: str | None) -> list[Record]:
        with self.lock:
            return [r for r in self.records.values() if not r.gone and owner in (None, r.owner)]

    def _stop(self, records: list[Record], grace: float, port: Port[None] | None = None) -> None:
        with self.lock:
            for record in records:
                if record.fate is None:
                    record.stopping = True
                    link_to(record.address, record.id, record.name).tell("quit")
                    self.end(record, grace)
            if port is not None:
                self._stops.append((port, records))
                self.note_gone([])

    @endpoint(explicit_response_port=True)
    def stop_procs(self, port: Port[None], ids: list[str], grace: float) -> None:
        self._stop([self.records[id] for id in ids if id in self.records], grace, port)

    @endpoint(explicit_response_port=True)
    def stop_all(self, port: Port[None], owner: str | None, grace: float) -> None:
        self._stop(self._owned_by(owner), grace, port)

    @endpoint(explicit_response_port=True)
    def fate(self, port: Port[dict[str, Any]], id: str) -> None:
        with self.lock:
            record = self.records.get(id)
            if record is None:
                port.send({"reason": "its proc ended long ago"})
            elif record.fate is not None:
                port.send(record.fate)
            else:
                record.mourners.append(port)
                self.later(_DYING_TIME, lambda: _reassure(record, port))

    @endpoint
    def last_output(self, id: str) -> list[str]:
        with self.lock:
            self.collect_output()
            return self.records[id].last_lines()

    @endpoint(explicit_response_port=True)
    def set_options(self, port: Port[Any], ids: list[str], options: Any) -> None:
        with self.lock:
            self.collect_output()
            for id in self.records.keys() & ids:
                self.records[id].options = options
                self._events.append(("options", id, options))
            self._syncs.append(port)
            self._forward()

    @endpoint(explicit_response_port=True)
    def sync(self, port: Port[tuple[Address, str]]) -> None:
        """Answers, with the state actor, once that has all that the procs have written."""
        with self.lock:
            self.collect_output()
            self._syncs.append(port)
            self._forward()

    def is_backed_up(self) -> bool:
        return self._backlog > _MAX_BACKLOG

    def note_output(self, record: Record, stream: int, data: bytes) -> None:
        record.tail = (record.tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        self._events.append(("output", record.id, (stream, data)))
        self._backlog += len(data) + 100
        self._forward()

    def note_end(self, record: Record, reason: str, signal: int | None, code: int | None) -> None:
        if record.fate is not None:
            return
        record.fate = {
            "reason": "its proc was stopped" if record.stopping else reason,
            "stopped": record.stopping,
            "signal": signal,
            "exit_code": code,
            "output": record.last_lines(),
        }
        record.tail = b""
        while record.mourners:
            record.mourners.pop().send(record.fate)
        self._events.append(("end", record.id, record.fate))
        self._forward()

    def note_gone(self, records: list[Record]) -> None:
        for record in records:
            record.gone = True
            self._ended.add(record.id)
        stops, self._stops = self._stops, []
        for port, awaited in stops:
            if all(record.gone for record in awaited):
                port.send(None)
            else:
                self._stops.append((port, awaited))

    def _forward(self) -> None:
        """One batch is in flight at a time, so batches grow just when there is much to say."""
        state = self._state
        if state is None or self._in_flight or not (self._events or self._syncs):
            return
        events, syncs, size = self._events, self._syncs, self._backlog
        self._events, self._syncs, self._in_flight = [], [], True

        def acknowledged(reply: Future[None]) -> None:
            with self.lock:
                if reply._error is None:
                    self._backlog -= size
                    for port in syncs:
                        port.send((state.address, state.inbox))
                else:
                    # They wait for the client to name another state actor.
                    self._events[:0] = events
                    self._syncs += syncs
                    if self._state is not state:
                        self._introduce()
                    else:
                        self._state = None
                self._in_flight = False
                self._forward()

        state.ask("record", events).add_done_callback(acknowledged)


def _reassure(record: Record, port: Port[dict[str, Any]]) -> None:
    if port in record.mourners:
        record.mourners.remove(port)
        port.send(
            {"reason": f"the connection to its proc (pid {record.pid}) broke, though it runs"}
        )
