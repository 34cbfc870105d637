"""A host's agent starts procs, knows how each ended, and passes their output to the state actor.

Supervision needs only the agent: it keeps each proc's last lines itself.
"""

from __future__ import annotations

import errno
import os
import resource
from collections.abc import Callable
from contextlib import suppress
from threading import RLock
from typing import Any

from ferrule._errors import ResourceLimitError
from ferrule._future import Future, deadline_after, error_of, time_left
from ferrule._hosts._census import Census
from ferrule._hosts._environment import ProcOverrides, SpawnEnvironment
from ferrule._hosts._record import TAIL_BYTES, ProcRecord, StopRequest
from ferrule._hosts.logs import (
    LogEvent,
    LogFile,
    LogOptions,
    ProcExited,
    ProcOutput,
    Retention,
    StateActor,
)
from ferrule._messaging import (
    HOST_TIMEOUT,
    Address,
    ExitInfo,
    Link,
    control_of,
    job,
    known_members,
    link_to,
)
from ferrule._runtime import Actor, Port, endpoint, main_proc
from ferrule._shape import Point

#: Output that may wait for the state actor before the procs are made to wait.
_MAX_BACKLOG = 4 << 20
#: Seconds to wait for a proc's exit status after its connection breaks. If it is still alive
#: then, the caller is told of a broken connection.
_EXIT_WAIT = 5.0
_MAX_RESTARTED = 1 << 14
_LIMITS = {
    errno.EMFILE: "ulimit -n",
    errno.EAGAIN: "ulimit -u, or the cgroup's pids.max",
    errno.ENOMEM: "memory",
}


def why_no_proc(error: OSError) -> str:
    limit = _LIMITS.get(error.errno or 0)
    return f"{error.strerror}. The limit is {limit}" if limit else str(error)


class Agent(Actor):
    """Subclasses say what a proc is. Any thread may call in, holding `lock`."""

    def __init__(self, inbox: str, client: str) -> None:
        self.inbox, self.client = inbox, client
        self.lock = RLock()
        self.records: dict[str, ProcRecord] = {}
        self._retention = Retention(self.records)
        self._owners: set[str] = set()
        #: By place, oldest first: the latest process of those that keepers have restarted.
        self._restarted: dict[str, Address] = {}
        self._stands_in_for, self._reserved_until = "", 0.0
        self._state: Link | None = None
        self._events: list[LogEvent] = []
        self._syncs: list[Port[tuple[Address, str]]] = []
        self._backlog = 0
        self._in_flight = False

    def launch(self, record: ProcRecord, environment: SpawnEnvironment, own: ProcOverrides) -> None:
        raise NotImplementedError

    def end(self, record: ProcRecord, grace: float) -> None:
        """The proc has been asked to quit. Makes sure that it does, by force after `grace`."""
        raise NotImplementedError

    def kill(self, record: ProcRecord) -> None:
        """Ends the proc at once."""
        raise NotImplementedError

    def later(self, seconds: float, action: Callable[[], object]) -> None:
        """Runs `action` after `seconds`, holding `lock`."""
        raise NotImplementedError

    def collect_output(self) -> None:
        """Notes all that the procs have written so far."""

    def node_of(self, id: str) -> str:
        """The node of the process that a proc runs in."""
        return id

    @endpoint
    def start_state_actor(self, inbox: str) -> None:
        main_proc().start_service(inbox, "state", StateActor)

    @endpoint
    def use_state_actor(self, address: Address, inbox: str) -> None:
        with self.lock:
            if self._state is not None:
                # A batch in flight comes back to the queue, ahead of what was written since.
                self._state.conn.abort("another has taken its place")
            self._state = link_to(address, inbox, "The state actor")
            self._resend_starts()
            self._events += [
                ProcExited(r.id, r.exit_info) for r in self.records.values() if r.exit_info
            ]
            self._forward()

    @endpoint(explicit_response_port=True)
    def state_actor_lost(self, port: Port[None], address: Address, inbox: str) -> None:
        """Answers once that state actor cannot be reached from here."""
        link_to(address, inbox, "The state actor").ended.add_done_callback(
            lambda _: port.send(None)
        )

    def _resend_starts(self) -> None:
        self._events[:0] = [event for record in self.records.values() for event in record.events()]

    @endpoint
    def spawn(
        self,
        points: dict[str, Point],
        name: str,
        owner: Address,
        environment: SpawnEnvironment,
        overrides: dict[str, ProcOverrides],
    ) -> None:
        """Starts a proc for each id in `points`. If one cannot start, none is left."""
        here = job().address
        started: list[ProcRecord] = []
        try:
            for id, point in points.items():
                address = Address(id, self.node_of(id), here.host_id, (here.node, self.inbox))
                record = ProcRecord(address, name, point, owner.id)
                record.log_tail = environment.log_tail
                if environment.log_dir:
                    record.open_log_file(environment.log_dir)
                with self.lock:
                    self.launch(record, environment, overrides.get(id, ProcOverrides({})))
                    self.records[id] = record
                    self._events += record.events()
                started.append(record)
        except BaseException as error:
            self._stop(started, 0.0)
            if isinstance(error, OSError) and error.errno in _LIMITS:
                text = f"The agent cannot start a proc: {why_no_proc(error)}."
                raise ResourceLimitError(text) from None
            raise
        with self.lock:
            self._forward()
        # The client needs no watching: this agent ends with it, and may not be able to reach it.
        if owner.id not in self._owners and owner.id != self.client:
            self._owners.add(owner.id)
            ended = control_of(owner, "The owner").when_gone()
            ended.add_done_callback(lambda _: self._on_owner_exit(owner.id))

    def _on_owner_exit(self, owner: str) -> None:
        self._owners.discard(owner)
        self._stop(self._owned_by(owner), 0.0)

    def _owned_by(self, owner: str | None) -> list[ProcRecord]:
        with self.lock:
            return [r for r in self.records.values() if not r.gone and owner in (None, r.owner)]

    def _stop(
        self,
        records: list[ProcRecord],
        grace: float,
        port: Port[list[str]] | None = None,
        waited: float = 0.0,
    ) -> None:
        with self.lock:
            for record in records:
                if record.exit_info is None:
                    record.stopping, record.waited = True, waited
                    control_of(record.address, record.name).tell("quit", grace)
                    self.end(record, grace)
                else:
                    record.dismissed = True
            if port is not None:
                StopRequest(port, records)

    @endpoint(explicit_response_port=True)
    def stop_procs(
        self, port: Port[list[str]], ids: list[str], grace: float, waited: float
    ) -> None:
        self._stop([self.records[id] for id in ids if id in self.records], grace, port, waited)

    @endpoint(explicit_response_port=True)
    def kill_proc(self, port: Port[list[str]], id: str) -> None:
        """Before a restart. Answers once the proc, and all that it started, are gone."""
        with self.lock:
            records = [self.records[id]] if id in self.records else []
            for record in records:
                if record.exit_info is None:
                    record.replaced = True
                    self.kill(record)
            StopRequest(port, records)

    @endpoint
    def census(self) -> Census:
        with self.lock:
            self.collect_output()
            records, state = list(self.records.values()), self._state
        procs = [record.summary() for record in records]
        state_actor = (state.address, state.inbox) if state else None
        return Census(os.uname().nodename, procs, known_members(), state_actor)

    @endpoint
    def stand_in_for(self, lost: str) -> bool:
        """Whether this host takes the ranks of that agent's. It does if it is spare."""
        is_spare = not self._owned_by(None) and not time_left(self._reserved_until)
        if not (is_spare or lost == self._stands_in_for):
            return False
        # Its first new proc comes only after the keeper has let the loss become known everywhere.
        self._stands_in_for, self._reserved_until = lost, deadline_after(HOST_TIMEOUT.get())
        return True

    @endpoint
    def note_restart(self, process: Address) -> None:
        earlier = self._restarted.pop(process.place_id, process)
        self._restarted[process.place_id] = max(process, earlier, key=lambda each: each.restarts)
        if len(self._restarted) > _MAX_RESTARTED:
            del self._restarted[next(iter(self._restarted))]

    @endpoint
    def restarted(self, ids: list[str]) -> dict[str, Address]:
        """For a proc here that cannot connect to the keeper of these places."""
        return {id: self._restarted[id] for id in ids if id in self._restarted}

    @endpoint(explicit_response_port=True)
    def stop_all(
        self, port: Port[list[str]], owner: str | None, grace: float, waited: float
    ) -> None:
        self._stop(self._owned_by(owner), grace, port, waited)

    @endpoint(explicit_response_port=True)
    def exit_info(self, port: Port[ExitInfo], id: str, symptom: str) -> None:
        """Answers with how a proc ended, for a caller whose connection to it has broken."""
        with self.lock:
            record = self.records.get(id)
            if record is None:
                port.send(ExitInfo("its proc ended long ago"))
            elif record.exit_info is not None:
                port.send(record.exit_info)
            else:
                record.exit_waiters.append(port)
                self.later(_EXIT_WAIT, lambda: _report_broken_connection(record, port, symptom))

    @endpoint
    def set_losses(self, id: str, losses: list[str]) -> None:
        """A proc that is stopping says what it could not finish in time."""
        with self.lock:
            self.records[id].losses = losses

    @endpoint
    def last_output(self, id: str) -> list[str]:
        with self.lock:
            self.collect_output()
            return self.records[id].last_lines()

    @endpoint(explicit_response_port=True)
    def set_options(
        self, port: Port[Any], ids: list[str], shown: bool, window: float | None
    ) -> None:
        with self.lock:
            self.collect_output()
            for id in self.records.keys() & ids:
                options = self.records[id].options = LogOptions(id, shown, window)
                self._events.append(options)
            self._syncs.append(port)
            self._forward()

    @endpoint(explicit_response_port=True)
    def sync(self, port: Port[tuple[Address, str]]) -> None:
        """Answers, with the state actor, once that has all that the procs have written."""
        with self.lock:
            self.collect_output()
            self._syncs.append(port)
            self._forward()

    def note_start(self, record: ProcRecord) -> None:
        self._events += record.events()
        self._forward()

    def is_backed_up(self) -> bool:
        return self._backlog > _MAX_BACKLOG

    def note_output(self, record: ProcRecord, stream: int, data: bytes) -> None:
        record.tail = (record.tail + data[-TAIL_BYTES:])[-TAIL_BYTES:]
        self._events.append(ProcOutput(record.id, stream, data))
        self._backlog += len(data) + 100
        self._write_log(record, lambda file: file.write(stream, data))
        self._forward()

    def _write_log(self, record: ProcRecord, write: Callable[[LogFile], None]) -> None:
        if (file := record.log_file) is not None:
            try:
                write(file)
            except OSError as error:
                record.log_file = None
                text = f"ferrule: {file.path} ends here, as it cannot be written: {error}\n"
                self.note_output(record, 2, text.encode(errors="backslashreplace"))

    def note_exit(
        self, record: ProcRecord, reason: str, signal: int | None, code: int | None
    ) -> None:
        if record.exit_info is not None:
            return
        if record.stopping:
            if (signal or code) and not (record.signalled or record.replaced):
                record.killed = [f"died while it was stopping: {reason}"]
            reason = "its proc was stopped"
        elif record.replaced:
            which = f" (pid {record.pid})" if record.pid else ""
            reason = f"its proc{which} was killed by restart()"
        output = record.last_lines(crashed=signal is not None)
        record.exit_info = ExitInfo(
            reason, record.stopping, signal, code, output, replaced=record.replaced
        )
        self._write_log(record, lambda file: file.finish(f"ferrule: {reason}"))
        record.tail, record.log_file = b"", None
        while record.exit_waiters:
            record.exit_waiters.pop().send(record.exit_info)
        self._events.append(ProcExited(record.id, record.exit_info))
        self._forward()

    def note_gone(self, records: list[ProcRecord]) -> None:
        for record in records:
            record.gone = True
            self._retention.add(record.id)
            while record.stops:
                record.stops.pop().count_down()

    def _forward(self) -> None:
        """One batch is in flight at a time, so batches grow just when there is much to report."""
        state = self._state
        if state is None or self._in_flight or not (self._events or self._syncs):
            return
        events, syncs, size = self._events, self._syncs, self._backlog
        self._events, self._syncs, self._in_flight = [], [], True

        def acknowledged(reply: Future[None]) -> None:
            with self.lock:
                if error_of(reply) is None:
                    self._backlog -= size
                    for port in syncs:
                        port.send((state.address, state.inbox))
                else:
                    # They wait for the client to name another state actor.
                    self._events[:0] = events
                    self._syncs += syncs
                    if self._state is not state:
                        self._resend_starts()
                    else:
                        self._state = None
                self._in_flight = False
                self._forward()

        state.ask("record", events).add_done_callback(acknowledged)


def _report_broken_connection(record: ProcRecord, port: Port[ExitInfo], symptom: str) -> None:
    if port in record.exit_waiters:
        record.exit_waiters.remove(port)
        reason = f"the connection to its proc (pid {record.pid}) broke, though it runs: {symptom}"
        if _has_no_descriptor(record.pid):
            # The proc can say so only to callers on its own host.
            reason += ". It has too many open files (ulimit -n)"
        port.send(ExitInfo(reason, unreachable=True))


def _has_no_descriptor(pid: int) -> bool:
    """Taking a connection from another host needs two: the agent's, and the one that it passes."""
    with suppress(OSError):
        limit = resource.prlimit(pid, resource.RLIMIT_NOFILE)[0]
        return limit - sum(int(fd) < limit for fd in os.listdir(f"/proc/{pid}/fd")) < 2
    return False
