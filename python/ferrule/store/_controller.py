"""The actor that serves a store's directory. It has a proc of its own and never waits, so neither
a busy trainer, a dead volume nor a slow reader holds up anyone else."""

from __future__ import annotations

from _pickle import dumps, loads
from itertools import count
from math import inf
from threading import Condition, RLock
from time import monotonic

from ferrule._messaging import job
from ferrule._threads import start_thread
from ferrule.actor import Actor, SupervisionError, context, endpoint
from ferrule.store._directory import Directory, NotYet
from ferrule.store._errors import NoStoreError, StoreError
from ferrule.store._intake import Intake
from ferrule.store._settings import POOL_SECONDS
from ferrule.store._versions import Session

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ferrule._future import Future
    from ferrule.actor import Port
    from ferrule.store._pool import Pool, Segment
    from ferrule.store._volume import VolumeInfo

    #: The last is its deadline.
    Waiter = tuple[Session, Port[bytes], Callable[[], Any], float]


class Controller(Actor):
    def __init__(self, volumes: list[VolumeInfo], capacity: int | None, keep: int) -> None:
        self._volumes = volumes
        directory = self._directory = Directory([(v.host, v.name) for v in volumes], capacity, keep)
        intake = self._intake = Intake(directory)
        handlers: list[Callable[..., Any]] = [
            *(directory.open, directory.latest, directory.exists, directory.keys),
            *(directory.delete, self.stats),
            *(intake.reserve, intake.admission.refused, intake.commit, intake.commit_spare),
            intake.return_spare,
        ]
        self._handlers = {handler.__name__: handler for handler in handlers}
        #: Messages, volumes' answers, deaths and deadlines each come on a thread of their own.
        self._lock = RLock()
        self._timer = Condition(self._lock)
        self._numbers = count(1)
        self._waiting: dict[str | int, list[Waiter]] = {}
        #: When the timer next wakes.
        self._alarm = inf
        self._pool_seconds = POOL_SECONDS.get()
        for pool, volume in zip(directory.pools, volumes, strict=True):
            self._when(volume.proc.ended(), pool.lose)
        start_thread("store-timer", self._keep_time)

    def _when(self, future: Future[Any], action: Callable[[], object]) -> None:
        def act(_: object) -> None:
            with self._lock:
                action()
                self._settle()

        future.add_done_callback(act)

    @endpoint
    def join(self, site: str, age: float) -> int:
        sender = context().sender
        assert sender is not None
        with self._lock:
            session = Session(next(self._numbers), monotonic() - age, site == job().address.host_id)
            self._directory.sessions[session.id] = session
            self._when(sender.ended(), lambda: self._leave(session))
        return session.id

    def _leave(self, session: Session) -> None:
        self._directory.leave(session)
        self._intake.abandon_writes(session)
        self._directory.news += self._waiting

    def stats(self, session: Session) -> dict[str, Any]:
        stats = self._directory.stats()
        for row, volume in zip(stats["volumes"], self._volumes, strict=True):
            row.update(host=volume.hostname, pid=volume.pid)
        return stats

    @endpoint
    def finish(self, message: bytes) -> None:
        client, tickets = loads(message)
        with self._lock:
            self._finish(self._directory.sessions.get(client), tickets)
            self._settle()

    def _finish(self, session: Session | None, tickets: list[int]) -> None:
        """Lets go of whatever these tickets hold."""
        if session is not None:
            for ticket in tickets:
                self._directory.close(session, ticket)
                self._intake.abort(session, ticket)

    @endpoint(explicit_response_port=True)
    def request(self, port: Port[bytes], message: bytes) -> None:
        """The client pickles for itself, and so knows the size of every message."""
        client, finished, name, args = loads(message)
        with self._lock:
            session = self._directory.sessions.get(client)
            self._finish(session, finished)
            self._answer(session, port, lambda: self._handlers[name](session, *args))
            self._settle()

    def _answer(self, session: Session | None, port: Port[bytes], work: Callable[[], Any]) -> None:
        if session is None or not session.alive:
            lost = NoStoreError("The store gave this process up when its host fell silent.")
            port.send(dumps((lost, []), 5))
            return
        try:
            result = work()
        except NotYet as pause:
            waiter = session, port, pause.retry, pause.deadline
            self._waiting.setdefault(pause.topic, []).append(waiter)
            if pause.deadline < self._alarm:
                self._alarm = pause.deadline
                self._timer.notify()
            return
        except StoreError as error:
            result = error
        gone, session.gone = session.gone, []
        port.send(dumps((result, gone), 5))

    def _settle(self) -> None:
        """Carries out what the last change calls for."""
        directory = self._directory
        while True:
            room = None if directory.capacity is None else directory.capacity - directory.stored()
            for pool in directory.pools:
                if pool.idle_bytes:
                    pool.trim()
                    if room is not None:
                        pool.trim(room)
                        room -= pool.idle_bytes
                if pool.doomed:
                    self._destroy(pool)
                if pool.fresh:
                    fresh, pool.fresh = pool.fresh, []
                    self._create(pool, fresh, True)
            news, directory.news = directory.news, []
            woken = [self._waiting.pop(topic) for topic in news if topic in self._waiting]
            if not woken:
                return
            for waiters in woken:
                for session, port, retry, _ in waiters:
                    self._answer(session, port, retry)

    def _destroy(self, pool: Pool) -> Future[None] | None:
        doomed, pool.doomed = pool.doomed, []
        for segment in doomed:
            self._directory.news.append(segment.id)
            for user in segment.users:
                self._directory.sessions[user].gone.append(segment.id)
        if pool.lost or not doomed:
            return None
        orders = [(segment.id, segment.may_discard) for segment in doomed]
        return self._volumes[pool.index].actor.destroy.call_one(orders)

    def _create(self, pool: Pool, segments: list[Segment], first_try: bool) -> None:
        segments = [segment for segment in segments if segment in pool.segments]
        if not segments:
            return
        reply = self._volumes[pool.index].actor.create.call_one([(s.id, s.size) for s in segments])

        def answered() -> None:
            if isinstance(reply._error, SupervisionError):
                pool.lose()
                return
            refusal = str(reply._error) if reply._error else reply.get()
            if refusal and first_try:
                self._empty_pools(pool.host, lambda: self._create(pool, segments, False))
                return
            for segment in segments:
                self._directory.news.append(segment.id)
                if refusal:
                    pool.refuse(segment, refusal)
                else:
                    segment.ready = True

        self._when(reply, answered)

    def _empty_pools(self, host: str, then: Callable[[], object]) -> None:
        for pool in self._directory.pools:
            if pool.host == host and pool.idle_bytes:
                pool.trim(0)
                if freed := self._destroy(pool):
                    self._when(freed, lambda: self._empty_pools(host, then))
                    return
        then()

    def _keep_time(self) -> None:
        with self._lock:
            while True:
                now = monotonic()
                self._alarm = now + min(self._pool_seconds / 4, 60)
                for topic, waiters in self._waiting.items():
                    due = min(waiter[3] for waiter in waiters)
                    if due <= now:
                        self._directory.news.append(topic)
                    else:
                        self._alarm = min(self._alarm, due)
                for pool in self._directory.pools:
                    pool.expire(now - self._pool_seconds)
                self._settle()
                self._timer.wait(self._alarm - monotonic())
