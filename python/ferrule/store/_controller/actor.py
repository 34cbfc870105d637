"""The actor that serves a store's directory.

It has a proc of its own and never blocks, so a busy trainer, a dead volume or a slow reader holds
up nobody else. Three threads use its state, each under `_lock`: the actor's own (requests), the
callback thread (volumes' replies, and deaths) and `store-timer` (deadlines).

If its proc dies, supervision starts another, in which `__init__` rebuilds the directory.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from functools import partial
from itertools import count
from math import inf
from threading import Condition, RLock
from time import monotonic
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from ferrule._future import Future
from ferrule._messaging import job
from ferrule._runtime import status_sections
from ferrule._threads import start_thread
from ferrule.actor import Actor, Port, context, endpoint
from ferrule.store import _protocol as protocol
from ferrule.store._controller import recovery
from ferrule.store._controller.directory import Directory
from ferrule.store._controller.guests import guest_ended
from ferrule.store._controller.intake import Intake
from ferrule.store._controller.journal import OUTCOMES, SESSIONS, STORE, VOLUMES, Entry, Journal
from ferrule.store._controller.saving import Saving
from ferrule.store._controller.subscriptions import Subscriptions
from ferrule.store._controller.versions import Session
from ferrule.store._controller.volumes import Volumes
from ferrule.store._controller.waitlist import NotYet, Waitlist
from ferrule.store._errors import NoStoreError, StoreError, exit_for_restart
from ferrule.store._protocol import KINDS, Request, ReservedSlots
from ferrule.store._settings import POOL_SECONDS
from ferrule.store._volume import VolumeInfo
from ferrule.store._wire import encode_reply

P = ParamSpec("P")
R = TypeVar("R")

#: Each controller counts sessions and segments from this times the number of those before it.
_IDS_EACH = 1 << 40
#: Seconds after which a copy that could not be made is tried again.
_REPAIR_PAUSE = 2.0


class Policy(NamedTuple):
    """What a controller needs of the arguments of `initialize`."""

    capacity: int | None
    keep: int
    replicas: int
    #: For a store with a folder: a name that no other store has had. Else empty.
    saves_as: str
    #: Whether the store restarts a volume that dies.
    volumes_return: bool


class Controller(Actor):
    def __init__(self, journal: str, policy: Policy) -> None:
        """`journal` is the socket of the store's `JournalHolder`."""
        self._restarts = context().actor_instance.restarts
        first_id = self._restarts * _IDS_EACH + 1
        directory = self._directory = Directory((), *policy[:3], first_id)
        intake = self._intake = Intake(directory)
        self._volumes = Volumes(directory, self._when)
        self._saving = Saving(intake, directory, policy.saves_as, first_id, policy.volumes_return)
        self._handlers: dict[object, Callable[..., Any]] = {}
        self._handle(protocol.Open, directory.open)
        self._handle(protocol.Latest, directory.latest)
        self._handle(protocol.Exists, directory.exists)
        self._handle(protocol.Keys, directory.keys)
        self._handle(protocol.Delete, directory.delete)
        self._handle(protocol.Stats, self._stats)
        self._handle(protocol.ListVolumes, self._list_volumes)
        self._handle(protocol.Reserve, self._saving.reserve if policy.saves_as else intake.reserve)
        self._handle(protocol.Commit, intake.commit)
        self._handle(protocol.CommitSpare, intake.commit_spare)
        self._handle(protocol.ReturnSpare, intake.return_spare)
        self._handle(protocol.ReportFailedPuts, intake.admission.count_failed_puts)
        subscriptions = self._subscriptions = Subscriptions(directory)
        self._handle(protocol.OpenVersion, subscriptions.open)
        self._handle(protocol.HoldVersion, subscriptions.hold)
        self._handle(protocol.FindPeer, subscriptions.find_peer)
        self._handle(protocol.NoteLoaded, self._saving.note_loaded)
        self._handle(protocol.NoteReloaded, self._saving.reloading.finish)
        self._handle(protocol.CountFlushes, self._saving.count_flushes)
        self._handle(protocol.BeginSaving, self._saving.begin)
        self._handle(protocol.NextSave, self._saving.next_save)
        self._handle(protocol.ReportSave, self._saving.report)
        self._handle(protocol.SaveEverything, self._saving.save_everything)
        self._handle(protocol.Flush, self._saving.flush)
        self._lock = RLock()
        self._session_ids = count(first_id)
        self._waitlist = Waitlist()
        self._timer = Condition(self._lock)
        self._timer_wakes_at = self._repair_again_at = inf
        self._pool_seconds = POOL_SECONDS.get()
        self._journal = Journal(journal)
        with self._lock:
            self._recover()
        self._store_name = context().actor_instance.name.removesuffix("-controller")
        status_sections.get()["store"] = self._status
        start_thread("store-timer", self._run_timer_or_exit)

    def _recover(self) -> None:
        sections = self._journal.read()
        self._volumes.restore(sections.get(VOLUMES, {}))
        recovery.restore(self._directory, sections)
        if sections.get(STORE, {}).get("saving"):
            self._saving.save_everything(None)
        self._write_journal()
        self._volumes.resume()
        for session in list(self._directory.sessions.values()):
            self._watch(session)

    def _snapshot(self) -> list[Entry]:
        volumes = map(self._volumes.record, self._directory.pools)
        return [self._saving.record(), *volumes, *recovery.snapshot(self._directory)]

    def _write_journal(self) -> None:
        """Comes before every reply, and before any memory is freed."""
        entries = self._directory.journal
        try:
            self._journal.write(entries, self._snapshot)
        except OSError as error:
            # Nobody has heard of these changes, so the next controller may go on without them.
            exit_for_restart("the store's journal", error)
        entries.clear()

    def _handle(
        self, kind: Callable[P, Request[R]], handler: Callable[Concatenate[Session, P], R]
    ) -> None:
        """A handler takes the session and the request's fields, and returns its reply."""
        self._handlers[kind] = handler

    def _when(self, future: Future[Any], action: Callable[[], object]) -> None:
        def act(_: object) -> None:
            with self._lock:
                action()
                self._apply_changes()

        future.add_done_callback(act)

    @endpoint
    def add_volumes(
        self, infos: list[VolumeInfo], grows: bool = False, capacity: int | None = None
    ) -> tuple[int, list[VolumeInfo]]:
        """Takes new volumes, and gives the roster. It may be called twice with one.

        `grows` says that a user is adding room, and `capacity` is then the new limit, if any.
        """
        directory = self._directory
        with self._lock:
            self._volumes.check_new(infos)
            directory.capacity = capacity or directory.capacity
            directory.placement.may_spill |= grows
            directory.journal += recovery.settings(directory)
            for info in infos:
                self._volumes.add(info)
            self._apply_changes()
            return self._volumes.roster, list(self._volumes.infos)

    @endpoint
    def note_restart(self, info: VolumeInfo) -> None:
        """A volume that has yet to be added may call this too, if its proc is not the first."""
        with self._lock:
            if self._volumes.has(info):
                self._volumes.add(info)
                self._apply_changes()

    def _list_volumes(self, session: Session) -> tuple[int, list[Any]]:
        return self._volumes.roster, self._volumes.infos

    @endpoint
    def join(self, job_host: str, age: float, is_guest: bool) -> int:
        """Opens a session for the caller, whose process started `age` seconds ago."""
        proc, near = None if is_guest else context().sender, job_host == job().address.host_id
        with self._lock:
            session = Session(next(self._session_ids), monotonic() - age, near, job_host, proc)
            self._directory.sessions[session.id] = session
            self._directory.journal.append((SESSIONS, session.id, session.record()))
            self._write_journal()
            self._watch(session)
        return session.id

    def _watch(self, session: Session) -> None:
        ended = guest_ended(session.id) if session.proc is None else session.proc.ended()
        self._when(ended, lambda: self._leave(session))

    def _leave(self, session: Session) -> None:
        self._directory.leave(session)
        self._subscriptions.forget_freed()
        self._intake.abandon_writes(session)
        for resume in self._waitlist.take_all(session.id):
            resume()

    def _stats(self, session: Session | None) -> dict[str, Any]:
        stats = self._directory.stats() | self._saving.stats()
        for row, volume in zip(stats["volumes"], self._volumes.infos, strict=True):
            row.update(host=volume.hostname, pid=volume.pid)
        stats["controller"] = {"pid": os.getpid(), "restarts": self._restarts}
        return stats

    def _status(self) -> dict[str, Any]:
        """For `ferrule status`, on the control thread."""
        with self._lock:
            return {"name": self._store_name, **self._stats(None)}

    @endpoint
    def release(self, client: int, released: Collection[int]) -> None:
        """Takes released tickets that had no request to travel with."""
        with self._lock:
            self._release(self._directory.sessions.get(client), released)
            self._apply_changes()

    def _release(self, session: Session | None, tickets: Collection[int]) -> None:
        """Gives up whatever these tickets hold or wait for. A ticket may be released twice."""
        if session is not None:
            for ticket in tickets:
                if session.outcomes.pop(ticket, None) is not None:
                    self._directory.journal.append(((OUTCOMES, session.id), ticket, None))
                    continue
                self._directory.close(session, ticket)
                if ticket in session.writes:
                    self._intake.abort(session, ticket)
                self._waitlist.cancel(session.id, ticket)

    @endpoint(explicit_response_port=True)
    def request(
        self,
        port: Port[bytes],
        client: int,
        released: Collection[int],
        number: int,
        code: int,
        packed: tuple[Any, ...],
    ) -> None:
        """Both sides pickle for themselves, so that a client can count its messages' bytes."""
        kind = KINDS[code]
        with self._lock:
            session = self._directory.sessions.get(client)
            self._release(session, released)
            if number and session is not None and number in session.outcomes:
                # The last controller had carried it out, and died before it could answer.
                outcome = session.outcomes[number]
                self._reply(session, port, kind, None if outcome is True else outcome)
            else:
                work = partial(self._handlers[kind], session, *kind.unpack(packed))
                self._answer(session, port, kind, number, work)
            self._apply_changes()

    def _answer(
        self,
        session: Session | None,
        port: Port[bytes],
        kind: type[Request[Any]],
        number: int,
        work: Callable[[], Any],
    ) -> None:
        if session is None or not session.alive:
            lost = NoStoreError("The store gave this process up when its host fell silent.")
            port.send(encode_reply(kind, lost, [], 0))
            return
        try:
            outcome = work()
            kept: Exception | bool = type(outcome) is not ReservedSlots
        except NotYet as wait:
            resume = partial(self._answer, session, port, kind, number, wait.retry)
            self._waitlist.add(session.id, wait, resume)
            self._wake_timer_by(wait.deadline)
            return
        except StoreError as error:
            outcome = kept = error.with_traceback(None)
        if number and kept:
            session.outcomes[number] = kept
            self._directory.journal.append(((OUTCOMES, session.id), number, kept))
        self._reply(session, port, kind, outcome)

    def _reply(
        self, session: Session, port: Port[bytes], kind: type[Request[Any]], outcome: Any
    ) -> None:
        if self._directory.journal:
            self._write_journal()
        freed, session.freed = session.freed, []
        port.send(encode_reply(kind, outcome, freed, self._volumes.roster))

    def _wake_timer_by(self, deadline: float) -> None:
        if deadline < self._timer_wakes_at:
            self._timer_wakes_at = deadline
            self._timer.notify()

    def _apply_changes(self) -> None:
        """Has volumes make and free segments, and resumes waiting requests, until all is quiet."""
        directory, ledger = self._directory, self._directory.ledger
        while ledger.changed or directory.changed or directory.to_repair or directory.journal:
            if directory.to_repair or self._volumes.repairer.waiting:
                self._repair()
            if directory.journal:
                self._write_journal()
            if ledger.idle_bytes:
                directory.trim_pools()
            while ledger.changed:
                pool = ledger.changed.pop()
                if pool.to_create or pool.to_destroy:
                    self._volumes.apply(pool)
            changed, directory.changed = directory.changed, []
            for topic, level in changed:
                self._waitlist.wake(topic, level)

    def _repair(self) -> None:
        self._volumes.repair()
        if self._volumes.repairer.postponed and self._repair_again_at == inf:
            self._repair_again_at = monotonic() + _REPAIR_PAUSE
            self._wake_timer_by(self._repair_again_at)

    def _run_timer_or_exit(self) -> None:
        """Without its timer no wait would end."""
        try:
            self._run_timer()
        except BaseException as error:
            exit_for_restart("the controller's timer", error)

    def _run_timer(self) -> None:
        with self._lock:
            while True:
                now = monotonic()
                self._waitlist.expire(now)
                for pool in self._directory.pools:
                    pool.expire(now - self._pool_seconds)
                if now >= self._repair_again_at:
                    self._repair_again_at = inf
                    self._volumes.repairer.try_again()
                self._apply_changes()
                next_expiry = min(now + min(self._pool_seconds / 4, 60), self._repair_again_at)
                self._timer_wakes_at = min(next_expiry, self._waitlist.next_deadline())
                self._timer.wait(self._timer_wakes_at - monotonic())
