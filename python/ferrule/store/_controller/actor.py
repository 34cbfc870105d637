"""The actor that serves a store's directory.

It has a proc of its own and never blocks, so a busy trainer, a dead volume or a slow reader holds
up nobody else. Three threads use its state, each under `_lock`: the actor's own (requests), the
callback thread (volumes' replies, and deaths) and `store-timer` (deadlines).
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from itertools import count
from math import inf
from threading import Condition, RLock
from time import monotonic
from typing import Any, Concatenate, ParamSpec, TypeVar

from ferrule._future import Future, error_of
from ferrule._messaging import job
from ferrule._threads import start_thread
from ferrule.actor import Actor, Port, SupervisionError, UnreachableError, context, endpoint
from ferrule.store import _protocol as protocol
from ferrule.store._controller.directory import Directory
from ferrule.store._controller.guests import expect_guest
from ferrule.store._controller.intake import Intake
from ferrule.store._controller.pool import Pool, Segment
from ferrule.store._controller.subscriptions import Subscriptions
from ferrule.store._controller.versions import Session
from ferrule.store._controller.waitlist import NotYet, Waitlist
from ferrule.store._errors import NoStoreError, StoreError
from ferrule.store._protocol import Request, decode_request, encode_reply
from ferrule.store._settings import POOL_SECONDS
from ferrule.store._volume import VolumeInfo

P = ParamSpec("P")
R = TypeVar("R")


class Controller(Actor):
    def __init__(self, volumes: list[VolumeInfo], capacity: int | None, keep: int) -> None:
        self._volumes = volumes
        directory = self._directory = Directory([(v.host, v.name) for v in volumes], capacity, keep)
        intake = self._intake = Intake(directory)
        self._handlers: dict[object, Callable[..., Any]] = {}
        self._handle(protocol.Open, directory.open)
        self._handle(protocol.Latest, directory.latest)
        self._handle(protocol.Exists, directory.exists)
        self._handle(protocol.Keys, directory.keys)
        self._handle(protocol.Delete, directory.delete)
        self._handle(protocol.Stats, self._stats)
        self._handle(protocol.Reserve, intake.reserve)
        self._handle(protocol.Commit, intake.commit)
        self._handle(protocol.CommitSpare, intake.commit_spare)
        self._handle(protocol.ReturnSpare, intake.return_spare)
        self._handle(protocol.ReportFailedPuts, intake.admission.count_failed_puts)
        subscriptions = self._subscriptions = Subscriptions(directory)
        self._handle(protocol.OpenVersion, subscriptions.open)
        self._handle(protocol.HoldVersion, subscriptions.hold)
        self._handle(protocol.FindPeer, subscriptions.find_peer)
        self._lock = RLock()
        self._session_ids = count(1)
        self._waitlist = Waitlist()
        self._timer = Condition(self._lock)
        self._timer_wakes_at = inf
        self._pool_seconds = POOL_SECONDS.get()
        for pool, volume in zip(directory.pools, volumes, strict=True):
            self._when(volume.proc.ended(), pool.lose)
        self._abort = context().actor_instance.abort
        start_thread("store-timer", self._run_timer_or_abort)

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
    def join(self, job_host: str, age: float) -> int:
        """Opens a session for the caller, whose process started `age` seconds ago."""
        sender, near = context().sender, job_host == job().address.host_id
        assert sender is not None
        with self._lock:
            session = Session(next(self._session_ids), monotonic() - age, near)
            self._directory.sessions[session.id] = session
            self._when(sender.ended(), lambda: self._leave(session))
        return session.id

    @endpoint
    def join_as_guest(self, age: float) -> tuple[int, str]:
        """`join`, for a process of another job. It also gives the inbox for its heartbeats."""
        inbox, ended = expect_guest()
        with self._lock:
            session = Session(next(self._session_ids), monotonic() - age, near=False)
            self._directory.sessions[session.id] = session
            self._when(ended, lambda: self._leave(session))
        return session.id, inbox

    def _leave(self, session: Session) -> None:
        self._directory.leave(session)
        self._subscriptions.forget_freed()
        self._intake.abandon_writes(session)
        for resume in self._waitlist.take_all(session.id):
            resume()

    def _stats(self, session: Session) -> dict[str, Any]:
        stats = self._directory.stats()
        for row, volume in zip(stats["volumes"], self._volumes, strict=True):
            row.update(host=volume.hostname, pid=volume.pid)
        return stats

    @endpoint
    def release(self, message: bytes) -> None:
        """Takes released tickets that had no request to travel with."""
        client, released, _, _ = decode_request(message)
        with self._lock:
            self._release(self._directory.sessions.get(client), released)
            self._apply_changes()

    def _release(self, session: Session | None, tickets: Collection[int]) -> None:
        """Gives up whatever these tickets hold or wait for. A ticket may be released twice."""
        if session is not None:
            for ticket in tickets:
                self._directory.close(session, ticket)
                self._intake.abort(session, ticket)
                self._waitlist.cancel(session.id, ticket)

    @endpoint(explicit_response_port=True)
    def request(self, port: Port[bytes], message: bytes) -> None:
        """Both sides pickle for themselves, so that a client can count its messages' bytes."""
        client, released, kind, fields = decode_request(message)
        assert kind is not None
        with self._lock:
            session = self._directory.sessions.get(client)
            self._release(session, released)
            self._answer(session, port, kind, lambda: self._handlers[kind](session, *fields))
            self._apply_changes()

    def _answer(
        self,
        session: Session | None,
        port: Port[bytes],
        kind: type[Request[Any]],
        work: Callable[[], Any],
    ) -> None:
        if session is None or not session.alive:
            lost = NoStoreError("The store gave this process up when its host fell silent.")
            port.send(encode_reply(kind, lost, []))
            return
        try:
            outcome = work()
        except NotYet as wait:
            retry = wait.retry
            self._waitlist.add(session.id, wait, lambda: self._answer(session, port, kind, retry))
            if wait.deadline < self._timer_wakes_at:
                self._timer_wakes_at = wait.deadline
                self._timer.notify()
            return
        except StoreError as error:
            outcome = error
        freed, session.freed = session.freed, []
        port.send(encode_reply(kind, outcome, freed))

    def _apply_changes(self) -> None:
        """Has volumes make and free segments, and resumes waiting requests, until all is quiet."""
        directory, ledger = self._directory, self._directory.ledger
        while ledger.changed or directory.changed:
            directory.trim_pools()
            while ledger.changed:
                pool = ledger.changed.pop()
                if pool.to_destroy:
                    self._destroy(pool)
                if pool.to_create:
                    segments, pool.to_create = pool.to_create, []
                    self._create(pool, segments, first_try=True)
            changed, directory.changed = directory.changed, []
            for topic, level in changed:
                self._waitlist.wake(topic, level)

    def _destroy(self, pool: Pool) -> Future[None] | None:
        segments, pool.to_destroy = pool.to_destroy, []
        self._directory.changed += [(segment.id, 0) for segment in segments]
        if pool.lost or not segments:
            return None
        discards = {segment.id: segment.may_discard for segment in segments}
        return self._volumes[pool.index].actor.destroy.call_one(discards)

    def _create(self, pool: Pool, segments: list[Segment], first_try: bool) -> None:
        segments = [segment for segment in segments if segment in pool.segments]
        if not segments:
            return
        reply = self._volumes[pool.index].actor.create.call_one({s.id: s.size for s in segments})

        def answered() -> None:
            error = error_of(reply)
            if isinstance(error, SupervisionError) and not isinstance(error, UnreachableError):
                pool.lose()
                return
            refusal = str(error) if error else reply.get()
            if refusal and first_try:
                self._directory.bases.make_room()
                self._empty_pools(pool.host, lambda: self._create(pool, segments, first_try=False))
                return
            for segment in segments:
                self._directory.changed.append((segment.id, 0))
                if refusal:
                    pool.refuse(segment, refusal)
                else:
                    segment.ready = True

        self._when(reply, answered)

    def _empty_pools(self, host: str, then: Callable[[], object]) -> None:
        """Frees the idle memory of every volume on a host, one after another."""
        for pool in self._directory.pools:
            if pool.host == host and pool.idle_bytes:
                pool.trim(0)
                if freed := self._destroy(pool):
                    self._when(freed, lambda: self._empty_pools(host, then))
                    return
        then()

    def _run_timer_or_abort(self) -> None:
        """Without its timer no wait would end. So the controller ends too, which clients see."""
        try:
            self._run_timer()
        except BaseException as error:
            self._abort(f"its timer raised {error!r}")
            raise

    def _run_timer(self) -> None:
        with self._lock:
            while True:
                now = monotonic()
                self._waitlist.expire(now)
                for pool in self._directory.pools:
                    pool.expire(now - self._pool_seconds)
                self._apply_changes()
                next_expiry = now + min(self._pool_seconds / 4, 60)
                self._timer_wakes_at = min(next_expiry, self._waitlist.next_deadline())
                self._timer.wait(self._timer_wakes_at - monotonic())
