"""Failures go to whoever spawned the mesh, and from there upward until someone deals with them."""

from __future__ import annotations

import os
import sys
from _thread import allocate_lock

from ferrule._errors import ActorError, SupervisionError
from ferrule.actor._context import current_cell
from ferrule.actor._raised import to_error

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ferrule._future import Future
    from ferrule.actor._cell import Cell
    from ferrule.actor._link import Link
    from ferrule.actor._ports import Port

_MAX_FAULTS = 100


class MeshFailure:
    """A proc died, an actor failed to start, or a call that nobody waits for raised."""

    def __init__(self, mesh_name: str, rank: int, error: ActorError | SupervisionError) -> None:
        self.mesh_name, self.rank, self.error = mesh_name, rank, error

    def report(self) -> str:
        """The failure in words, with the traceback or the proc's last output."""
        return str(self.error)

    __str__ = report

    def __repr__(self) -> str:
        return f"MeshFailure({self.mesh_name!r}, rank={self.rank}, {type(self.error).__name__})"


def unhandled_fault_hook(failure: MeshFailure) -> None:
    """Gets the failures that reach the client. Assign `ferrule.actor.unhandled_fault_hook` to
    replace it; it runs on the callback thread. This one prints, and the job goes on. One that
    raises interrupts the main thread, as Ctrl-C does."""
    from ferrule._text import printable

    lines = failure.report().split("\n")
    print("ferrule:", "\n".join(map(printable, lines)), file=sys.stderr, flush=True)


def report(owner: Cell | None, failure: MeshFailure) -> None:
    if owner is not None:
        owner.supervise(failure)
        return
    try:
        sys.modules["ferrule.actor"].unhandled_fault_hook(failure)
    except BaseException as error:
        import signal

        unhandled_fault_hook(failure)
        print(f"ferrule: interrupting, as unhandled_fault_hook raised {error!r}", file=sys.stderr)
        os.kill(os.getpid(), signal.SIGINT)


class Faults:
    """An actor's faults, until its owner hears them. `heard_last` runs when no more can come."""

    def __init__(self, heard_last: Callable[[], object]) -> None:
        self._heard_last, self._closed = heard_last, False
        self._news: list[Any] = []
        self._port: Port[list[Any] | None] | None = None
        self._lock = allocate_lock()

    def add(self, fault: object) -> None:
        with self._lock:
            if len(self._news) < _MAX_FAULTS:
                self._news.append(fault)
        self.offer(None)

    def close(self) -> None:
        self._closed = True
        self.offer(None)

    def offer(self, port: Port[list[Any] | None] | None) -> None:
        """Answers the owner's open call if there is news. `None` says that no more will come."""
        with self._lock:
            port = self._port = port or self._port
            if port is None or not (self._news or self._closed):
                return
            news, self._news, self._port = self._news, [], None
        if not news:
            self._heard_last()
        port.send(news or None)


def supervise_actor(owner: Cell | None, control: Link, inbox: str, name: str, rank: int) -> None:
    """Keeps one call open to the actor's proc. It returns faults, and fails if the proc dies."""

    def answered(reply: Future[list[Any] | None]) -> None:
        error = reply._error
        if isinstance(error, SupervisionError):
            if not error.stopped:
                death = control.error(control.fate()._value, name, rank)
                report(owner, MeshFailure(name, rank, death))
        elif error is not None:
            supervise_actor(owner, control, inbox, name, rank)
            text = f"{name} (rank {rank}) reported a failure that cannot be read here: {error}"
            report(owner, MeshFailure(name, rank, ActorError(error, text)))
        elif reply._value is None:
            control.supervised.discard(inbox)
        else:
            supervise_actor(owner, control, inbox, name, rank)
            for fault in reply._value:
                if isinstance(fault, MeshFailure):
                    report(owner, fault)
                else:
                    report(owner, MeshFailure(name, rank, to_error(fault[1], name, rank, fault[0])))

    control.supervised.add(inbox)
    control.ask("faults", inbox).add_done_callback(answered)


def when_failed(link: Link, callback: Callable[[SupervisionError], object]) -> None:
    """Calls back if the link ends for any reason but a stop."""

    def explained(fate: Future[dict[str, Any]]) -> None:
        if not fate._value.get("stopped"):
            callback(link.error(fate._value))

    link.ended.add_done_callback(lambda _: link.fate().add_done_callback(explained))


def supervise_proc(owner: Cell | None, control: Link) -> None:
    """A proc's death is reported for each actor in it, or else for the proc itself."""

    def failed(error: SupervisionError) -> None:
        if not control.supervised:
            report(owner, MeshFailure(control.name, control.rank, error))

    when_failed(control, failed)


def report_lost_broadcast(link: Link, endpoint: str) -> None:
    """A broadcast went to an actor that is gone. The sender hears of it once for each actor."""
    if link.lost_broadcast:
        return
    link.lost_broadcast = True
    sender = current_cell()

    def explained(fate: Future[dict[str, Any]]) -> None:
        error = link.error(fate._value)
        error.args = (f"A broadcast of {endpoint} was not delivered. {error}",)
        report(sender, MeshFailure(link.name, link.rank, error))

    link.fate().add_done_callback(explained)
