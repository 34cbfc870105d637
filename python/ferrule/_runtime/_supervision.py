"""Failures go to whoever spawned the mesh, and from there upward until someone deals with them.

The actor's side queues its faults in a `FaultQueue`. The owner's side keeps one call open to the
proc's control service, which returns those faults, and fails if the proc dies.
"""

from __future__ import annotations

import os
import signal
from collections import deque
from collections.abc import Callable
from threading import Lock, RLock
from typing import Any, NamedTuple, Protocol, TypeAlias, cast

from ferrule._errors import ActorError, ResourceLimitError, SupervisionError, UnreachableError
from ferrule._future import Future, error_of, is_settled, resolved, set_result, wait_for
from ferrule._messaging import (
    PING,
    ExitInfo,
    Job,
    JobLocal,
    Link,
    control_of,
    current_actor,
    on_job_start,
)
from ferrule._runtime._ports import Port
from ferrule._serialize import RaisedException, UserValue, to_error
from ferrule._text import complain
from ferrule._threads import call_later, start_thread

#: Faults that one actor keeps for an owner that is not collecting them. Later ones are dropped.
_MAX_FAULTS = 100
_REDIAL_PAUSE = 1.0


class MeshFailure:
    """A proc died, an actor failed to start, or a call that nobody waits for raised.

    Args:
        mesh_name: The name that the actors or procs were spawned with.
        rank: The failed member's rank at spawn.
        error: What a call to it raises or raised.
    """

    def __init__(self, mesh_name: str, rank: int, error: ActorError | SupervisionError) -> None:
        self.mesh_name, self.rank, self.error = mesh_name, rank, error

    def report(self) -> str:
        """The failure in words.

        Returns:
            The error's message, with the traceback or the proc's last output.
        """
        return str(self.error)

    __str__ = report

    def __repr__(self) -> str:
        return f"MeshFailure({self.mesh_name!r}, rank={self.rank}, {type(self.error).__name__})"


class EndpointFault(NamedTuple):
    """An actor's own method raised, with no caller to tell."""

    endpoint: str
    raised: RaisedException


#: A `MeshFailure` here is an abort, or a failure below the actor that it did not handle.
Fault: TypeAlias = EndpointFault | MeshFailure


class Supervisor(Protocol):
    """The actor that owns a mesh. In its place, `None` stands for code outside any actor."""

    def supervise(self, failure: MeshFailure) -> None: ...


def unhandled_fault_hook(failure: MeshFailure) -> None:
    """Gets the failures that reach the client. This one prints them, and the job goes on.

    Assign `ferrule.actor.unhandled_fault_hook` to replace it. It runs on a thread of its own, for
    one failure at a time, and may wait for calls. One that raises interrupts the main thread, as
    Ctrl-C does.

    Args:
        failure: What failed, and why.
    """
    complain(f"ferrule: {failure.report()}")


_on_unhandled: Callable[[MeshFailure], object] = unhandled_fault_hook


def route_unhandled_faults(handler: Callable[[MeshFailure], object]) -> None:
    """Lets `ferrule.actor` pass them to the hook that the user has assigned there."""
    global _on_unhandled
    _on_unhandled = handler


class _HookThread:
    """Runs the hook, which is user code, on a thread that lives while there are failures."""

    def __init__(self, owner: Job) -> None:
        self._failures: deque[MeshFailure] = deque()
        self._idle = resolved(None)
        self._lock = RLock()
        owner.at_exit(self._finish)

    def add(self, failure: MeshFailure) -> None:
        with self._lock:
            if is_settled(self._idle):
                try:
                    start_thread("faults", self._run)
                except ResourceLimitError:
                    unhandled_fault_hook(failure)
                    return
                self._idle = Future()
            self._failures.append(failure)

    def _finish(self, grace: float) -> None:
        wait_for(self._idle, grace)

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._failures:
                    set_result(self._idle, None)
                    return
                failure = self._failures.popleft()
            try:
                _on_unhandled(failure)
            except BaseException as error:
                unhandled_fault_hook(failure)
                complain(f"ferrule: interrupting, as unhandled_fault_hook raised {error!r}")
                os.kill(os.getpid(), signal.SIGINT)


_hook_thread = JobLocal(_HookThread).get
# At the start, so that at exit it finishes last, after the failures that stopping brings out.
on_job_start(_hook_thread)


def tell_owner(owner: Supervisor | None, failure: MeshFailure) -> None:
    if owner is None:
        _hook_thread().add(failure)
    else:
        owner.supervise(failure)


class FaultQueue:
    """An actor's faults, until its owner collects them.

    `on_drained` runs when the queue is closed and the owner has collected everything.
    """

    def __init__(self, on_drained: Callable[[], object]) -> None:
        self._on_drained, self._closed, self._stopped = on_drained, False, False
        self._faults: list[Fault] = []
        self._port: Port[Any] | None = None
        self._lock = Lock()

    def add(self, fault: Fault) -> None:
        with self._lock:
            if len(self._faults) < _MAX_FAULTS:
                self._faults.append(fault)
        self._flush()

    def close(self, stopped: bool) -> None:
        self._stopped, self._closed = stopped, True
        self._flush()

    def collect(self, port: Port[Any]) -> None:
        """Sends `port` the next faults, or at the end whether the actor was stopped."""
        self._port = port
        self._flush()

    def _flush(self) -> None:
        with self._lock:
            port = self._port
            if port is None or not (self._faults or self._closed):
                return
            faults, self._faults, self._port = self._faults, [], None
        if not faults:
            self._on_drained()
        port.send(UserValue(faults) if faults else self._stopped)


def supervise_actor(
    owner: Supervisor | None, control: Link, inbox: str, name: str, rank: int
) -> Future[bool]:
    """Reports each fault of one actor, and the death of its proc, to `owner`.

    The future is done when the actor has ended, and says whether it was stopped.
    """
    ended: Future[bool] = Future()

    def watch(link: Link) -> None:
        link.supervised.add(inbox)
        link.ask("faults", inbox).add_done_callback(lambda reply: answered(link, reply))

    def answered(link: Link, reply: Future[list[Fault] | bool]) -> None:
        error = error_of(reply)
        if isinstance(error, UnreachableError):
            # The actor may well be running, so the watch goes on over a new connection.
            call_later(_REDIAL_PAUSE, lambda: watch(control_of(link.address, link.name, link.rank)))
        elif isinstance(error, SupervisionError):
            exit_info = link.exit_info().get()
            if not (exit_info.stopped or exit_info.replaced):
                tell_owner(
                    owner, MeshFailure(name, rank, exit_info.to_error(name, rank, link.address.id))
                )
            set_result(ended, exit_info.stopped)
        elif error is not None:
            watch(link)
            text = f"{name} (rank {rank}) reported a failure that cannot be read here: {error}"
            tell_owner(owner, MeshFailure(name, rank, ActorError(error, text)))
        elif isinstance(faults := reply.get(), bool):
            link.supervised.discard(inbox)
            set_result(ended, faults)
        else:
            watch(link)
            for fault in faults:
                if isinstance(fault, EndpointFault):
                    raised = to_error(fault.raised, name, rank, fault.endpoint)
                    raised.proc_id = link.address.id
                    fault = MeshFailure(name, rank, raised)
                tell_owner(owner, fault)

    watch(control)
    return ended


def supervise_proc(owner: Supervisor | None, control: Link) -> None:
    """Reports a proc's death to `owner`, unless it is reported for an actor in the proc."""

    def explained(exit_info: Future[ExitInfo]) -> None:
        if not (exit_info.get().stopped or exit_info.get().replaced or control.supervised):
            error = exit_info.get().to_error(control.name, control.rank, control.address.id)
            tell_owner(owner, MeshFailure(control.name, control.rank, error))

    control.ended.add_done_callback(lambda _: control.exit_info().add_done_callback(explained))


def watch_broadcasts(link: Link, endpoint: str) -> None:
    """Call it before a link's first broadcast, since a new link cannot yet know of any failure.

    The sender is told if the actor turns out to have stopped, or if the connection fails. The
    death of a proc goes to its owner.
    """
    link.has_broadcast = True
    sender = cast("Supervisor | None", current_actor())

    def pinged(ping: Future[None]) -> None:
        error = error_of(ping)
        if isinstance(error, SupervisionError) and error.stopped:
            _tell_sender(sender, link, f"A broadcast of {endpoint} was not delivered.")

    def explained(exit_info: Future[ExitInfo]) -> None:
        if exit_info.get().unreachable:
            _tell_sender(sender, link, f"Broadcasts, such as of {endpoint}, may have been lost.")

    link.ask(PING).add_done_callback(pinged)
    link.ended.add_done_callback(lambda _: link.exit_info().add_done_callback(explained))


def report_lost_broadcast(link: Link, endpoint: str) -> None:
    """Tells the sender of a broadcast to an actor that is gone, unless it has been restarted."""
    sender = cast("Supervisor | None", current_actor())

    def located(_: Future[None]) -> None:
        if link.is_dead() or link.end_seen:
            _tell_sender(sender, link, f"A broadcast of {endpoint} was not delivered.")

    link.located.add_done_callback(located)


def _tell_sender(sender: Supervisor | None, link: Link, loss: str) -> None:
    """Once for each actor in each process."""
    if link.lost_broadcast_in == link.address.id:
        return
    link.lost_broadcast_in = link.address.id

    def explained(exit_info: Future[ExitInfo]) -> None:
        error = exit_info.get().to_error(link.name, link.rank, link.address.id)
        error.args = (f"{loss} {error}",)
        tell_owner(sender, MeshFailure(link.name, link.rank, error))

    link.ended.add_done_callback(lambda _: link.exit_info().add_done_callback(explained))
