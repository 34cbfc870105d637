"""One rank of a proc mesh in the process that spawned it: watching it, and restarting it.

A `Place` is touched by the keeper's thread, the callback and timer threads, and one `restart`
thread at a time. All hold its `_lock`, and only that last one waits, without the lock.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from threading import RLock
from time import monotonic, sleep
from typing import Any, NamedTuple

from ferrule._errors import AllocationError, FerruleValueError, SupervisionError, UnreachableError
from ferrule._future import (
    Future,
    copy_outcome,
    is_settled,
    resolved,
    set_exception,
    set_result,
    succeeded,
    time_left,
    wait_all,
    wait_for,
)
from ferrule._hosts._environment import ProcOverrides, SpawnEnvironment, spawn_environment
from ferrule._hosts._requests import Host
from ferrule._messaging import (
    HOST_TIMEOUT,
    PING,
    Address,
    ExitInfo,
    Link,
    control_of,
    current_proc,
    is_remote,
    label,
)
from ferrule._runtime import MeshFailure, Supervisor, inbox_of, supervise_proc, tell_owner
from ferrule._serialize import Packed
from ferrule._shape import Point
from ferrule._threads import call_later, in_thread

#: Seconds before an automatic restart. The first is at once, and each further one waits twice as
#: long, unless the process had lived for `_STABLE_AFTER`.
_FIRST_DELAY, _MAX_DELAY, _STABLE_AFTER = 0.1, 10.0, 10.0
_REDIAL_PAUSE = 1.0
#: Seconds to wait for other hosts' agents to note a restart. One of them may be silent.
_ANNOUNCE_TIMEOUT = 2.0
#: Processes find a silent host lost at slightly different times. A rank moves only after this part
#: of `host_timeout`, by when all have, and the host has killed its own procs.
_LOSS_SKEW = 0.3


class MeshPlan:
    """What the places of one proc mesh share. Spare hosts are looked for in `pool`."""

    def __init__(
        self,
        name: str,
        bootstrap: Packed | None,
        max_restarts: int,
        owner: Supervisor | None,
        pool: Sequence[Host],
        preload: tuple[str, ...] | None,
    ) -> None:
        self.preload = preload
        self.name, self.bootstrap, self.max_restarts = name, bootstrap, max_restarts
        self.owner, self.owner_proc, self.pool = owner, current_proc().address, pool

    def spare_for(self, lost: Host) -> Host | None:
        """Hosts are asked in order, so the ranks of all meshes agree on one. It blocks."""
        for host in self.pool:
            if host.address.node != lost.address.node:
                reply = host.link().ask_watched("stand_in_for", lost.address.node)
                if reply.exception() is None and reply.get():
                    return host
        return None


class SpawnedActor(NamedTuple):
    spawner: Address
    mesh_id: str
    rank: int


class LoggingOptions(NamedTuple):
    shown: bool
    window: float | None
    level: int


class Place:
    def __init__(
        self,
        plan: MeshPlan,
        address: Address,
        point: Point,
        host: Host,
        environment: SpawnEnvironment,
        overrides: ProcOverrides,
    ) -> None:
        #: What handles hold, and the latest process.
        self.address, self.process = address, address.exact()
        self.host, self.overrides = host, overrides
        self.logging: LoggingOptions | None = None
        #: Done once the place will not be filled again.
        self.retired: Future[None] = Future()
        #: Called when its process has died and no restart is due.
        self.on_down: Callable[[Place], object] = lambda _: None
        self.is_down = False
        self._plan, self._point, self._environment = plan, point, environment
        self._lock = RLock()
        self._actors: dict[str, SpawnedActor] = {}
        #: The inboxes of the actors that were stopped, each followed by a space.
        self._stopped = bytearray()
        #: The link that is being watched, until it is known why it ended.
        self._watched: Link | None = None
        #: Gives the process once it is known whether another follows the present one.
        self._next: Future[Address] = Future()
        #: The restart that is due or under way, until its process exists.
        self._restart: Future[None] | None = None
        self._latest_restart = resolved(None)
        self._is_starting = False
        self._restarts_left, self._delay = plan.max_restarts, 0.0
        self._started_at = self._ended_at = monotonic()

    def __str__(self) -> str:
        return label(self._plan.name, self._point.rank)

    def _control(self) -> Link:
        return control_of(self.address, self._plan.name, self._point.rank)

    def boot(self) -> None:
        """Sends a new process its bootstrap, and starts to watch it."""
        control = self._control()
        if control.address.id != self.process.id:
            # It leads to the last process, whose end has not been noticed on it yet.
            control.conn.abort("its proc has been restarted")
            control.exit_info()
            control = self._control()
        control.tell("boot", self._plan.bootstrap)
        supervise_proc(self._plan.owner, control)
        self._watch(control)

    def _watch(self, control: Link) -> None:
        self._watched = control
        control.ended.add_done_callback(
            lambda _: control.exit_info().add_done_callback(
                lambda exit_info: self._on_exit(control, exit_info.get())
            )
        )

    def locate(self, wait: bool) -> Future[Address]:
        with self._lock:
            has_died = self._watched is not None and self._watched.has_ended()
            is_due = self._restart is not None or (has_died and self._restarts_left > 0)
            return self._next if wait and is_due else resolved(self.process)

    def _answer_waiters(self) -> None:
        waited, self._next = self._next, Future()
        set_result(waited, self.process)

    def _on_exit(self, control: Link, exit_info: ExitInfo) -> None:
        with self._lock:
            if control is not self._watched:
                return
            self._watched, self._ended_at = None, monotonic()
            if self._restart is not None:
                return
            if exit_info.stopped:
                self.retire()
            elif exit_info.unreachable:
                self._answer_waiters()
                call_later(_REDIAL_PAUSE, self._watch_again)
            elif self._restarts_left:
                self._restart_later()
            else:
                self._go_down()

    def _watch_again(self) -> None:
        with self._lock:
            if self._watched is None and self._restart is None and not is_settled(self.retired):
                self._watch(self._control())

    def _go_down(self) -> None:
        self.is_down = True
        self._answer_waiters()
        self.on_down(self)

    def _restart_later(self) -> None:
        self._restarts_left -= 1
        delay = 0.0 if self._ended_at - self._started_at > _STABLE_AFTER else self._delay
        self._delay = min(max(2 * delay, _FIRST_DELAY), _MAX_DELAY)
        due = self._latest_restart = self._restart = Future()
        call_later(delay, lambda: self._begin(due, None, automatic=True))

    def restart(self, host: Host | None, is_done: bool) -> Future[None]:
        """Joins a restart that is under way, and hastens one that is due.

        With `is_done` it only joins the latest restart, unless the proc is down.
        """
        outcome: Future[None] = Future()

        def begin(_: object) -> None:
            with self._lock:
                if is_settled(self.retired):
                    set_exception(outcome, not_restartable(str(self)))
                    return
                if not is_done or self._restart or self.is_down:
                    self._latest_restart = self._restart = self._restart or Future()
                due = self._latest_restart
            due.add_done_callback(lambda _: copy_outcome(due, outcome))
            self._begin(due, host, automatic=False)

        # The link to a first process that is still being started must not wait for its successor.
        watched = self._watched
        (watched.located if watched else resolved(None)).add_done_callback(begin)
        return outcome

    def _begin(self, due: Future[None], host: Host | None, automatic: bool) -> None:
        with self._lock:
            if due is not self._restart or self._is_starting:
                return
            self._is_starting = True
        running = in_thread("restart", lambda: self._run_restart(host, automatic))
        running.add_done_callback(lambda _: copy_outcome(running, due))

    def _run_restart(self, wanted: Host | None, automatic: bool) -> None:
        try:
            host, process = self._replace_process(wanted)
        except Exception as error:
            self._give_up(error, automatic)
            raise
        with self._lock:
            self.host, self.process, self.is_down = host, process, False
            self._restart, self._is_starting, self._watched = None, False, None
            self._started_at = monotonic()
            self._answer_waiters()
            if is_settled(self.retired):
                raise not_restartable(str(self))
            self.boot()
            # By its own address, so that these fail and do not wait if this process dies too.
            control = control_of(process, self._plan.name, self._point.rank)
            control.tell("close_inboxes", self._stopped.decode().split())
            if self.logging is not None:
                control.tell("set_log_level", self.logging.level)
            respawned = [self._respawn(inbox) for inbox in list(self._actors)]
        self._announce(process)
        control.ask("ready").get()
        wait_all(respawned)
        for reply in filter(succeeded, respawned):
            if isinstance(failure := reply.get(), BaseException):
                raise failure

    def _give_up(self, error: Exception, automatic: bool) -> None:
        with self._lock:
            self._restart, self._is_starting = None, False
            self._answer_waiters()
            if is_settled(self.retired):
                return
            if automatic:
                self._go_down()
            elif self._watched is None and not self.is_down:
                # It ended meanwhile. Whether it comes back by itself is decided as usual.
                self._watch_again()
        if automatic:
            name, rank = self._plan.name, self._point.rank
            report = SupervisionError(f"{self} could not be restarted. {error}")
            report.actor, report.rank, report.proc_id = name, rank, self.process.id
            tell_owner(self._plan.owner, MeshFailure(name, rank, report))

    def _replace_process(self, wanted: Host | None) -> tuple[Host, Address]:
        """Ends the present process, and has an agent start the next. It blocks."""
        host, watched = wanted or self.host, self._watched
        if wanted is not None:
            wanted.link().ask_watched(PING).get()
        error = self.host.link().ask_watched("kill_proc", self.process.id).exception()
        if isinstance(error, UnreachableError):
            # The process may still run, and two must never fill one place.
            raise error
        if watched is not None:
            wait_for(watched.ended)
            wait_for(watched.exit_info())
        if error is not None:
            spare = wanted or self._plan.spare_for(self.host)
            if spare is None:
                raise AllocationError(
                    f"The host of {self} is lost, and its allocation has no spare host, which is "
                    f"one with no procs. Pass another as restart(rank, host=...). {error}"
                )
            host = spare
            if is_remote(self.process.host_id):
                sleep(time_left(self._ended_at + _LOSS_SKEW * HOST_TIMEOUT.get()))
        if is_settled(self.retired):
            raise not_restartable(str(self))
        return host, self._start_on(host)

    def _start_on(self, host: Host) -> Address:
        agent, plan, id = host.address, self._plan, self.process.next_id()
        moved = agent.host_id != self.host.address.host_id
        environment = spawn_environment(agent.host_id, plan.preload) if moved else self._environment
        points, own = {id: self._point}, {id: self.overrides}
        link = host.link()
        started = link.ask_watched("spawn", points, plan.name, plan.owner_proc, environment, own)
        if self.logging is not None:
            link.ask("set_options", [id], self.logging.shown, self.logging.window)
        started.get()
        self._environment = environment
        return Address(id, id, agent.host_id, (agent.node, host.inbox))

    def _announce(self, process: Address) -> None:
        """For procs on hosts that cannot connect to this process."""
        remote = [host for host in self._plan.pool if is_remote(host.address.host_id)]
        wait_all([host.link().ask("note_restart", process) for host in remote], _ANNOUNCE_TIMEOUT)

    def _respawn(self, inbox: str) -> Future[bool | BaseException]:
        """Gives whether the actor is back, or why its start failed."""
        actor, process = self._actors[inbox], self.process
        spawner = control_of(actor.spawner, "The spawner")
        reply = spawner.ask("respawn", actor.mesh_id, actor.rank, process)

        def answered(_: Future[Any]) -> None:
            if not (succeeded(reply) and reply.get()):
                self.remove_actor(inbox)
                control_of(process, self._plan.name).tell("close_inboxes", [inbox])

        reply.add_done_callback(answered)
        return reply

    def add_actor(self, actor: SpawnedActor, restarts: int) -> None:
        """`restarts` says which of the place's processes the actor was spawned in."""
        inbox = inbox_of(actor.mesh_id, actor.rank)
        with self._lock:
            if is_settled(self.retired) or f"{inbox} ".encode() in self._stopped:
                drop_actor(actor)
                return
            self._actors[inbox] = actor
            if restarts < self.process.restarts:
                self._respawn(inbox)

    def remove_actor(self, inbox: str) -> None:
        with self._lock:
            if (actor := self._actors.pop(inbox, None)) is not None:
                drop_actor(actor)
            if actor is not None or f"{inbox} ".encode() not in self._stopped:
                self._stopped += f"{inbox} ".encode()

    def retire(self) -> Future[Address]:
        """No process will follow. Gives the last one, once one that is being started exists."""
        with self._lock:
            if not is_settled(self.retired):
                self._restarts_left, self._watched = 0, None
                while self._actors:
                    drop_actor(self._actors.popitem()[1])
                if not self._is_starting:
                    due, self._restart = self._restart, None
                    if due is not None:
                        set_exception(due, not_restartable(str(self)))
                    self._answer_waiters()
                set_result(self.retired, None)
            return self._next if self._is_starting else resolved(self.process)


def drop_actor(actor: SpawnedActor) -> None:
    control_of(actor.spawner, "The spawner").tell("drop_actor", actor.mesh_id, actor.rank)


def not_restartable(who: str) -> FerruleValueError:
    return FerruleValueError(
        f"{who} cannot be restarted: it was stopped, or died long ago. Spawn new procs."
    )
