"""Which actor, and which of its messages, the running code belongs to."""

from __future__ import annotations

from _contextvars import ContextVar

from ferrule._errors import FerruleValueError
from ferrule._shape import Extent, Point

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ferrule.actor._actor_mesh import ActorMesh
    from ferrule.actor._cell import Cell
    from ferrule.actor._job import Address
    from ferrule.actor._proc_mesh import ProcMesh

NOWHERE = Extent((), ())

#: The actor, the extent that was called, the place in it, and the sender's process.
handling: ContextVar[tuple[Cell, Extent, int, Address | None] | None] = ContextVar(
    "ferrule.handling", default=None
)


class Instance:
    """The running actor. Outside one it stands for the process itself."""

    def __init__(self, cell: Cell | None) -> None:
        from ferrule.actor._job import job

        self._cell = cell
        self.name = cell.name if cell else "client"
        #: The place at spawn, whatever slice was called.
        self.rank = cell.point if cell else job().point
        self.actor_id = cell.inbox_name if cell else job().address.id

    @property
    def proc_id(self) -> str:
        """A name that no other proc has."""
        return self.proc.id

    @property
    def proc(self) -> ProcMesh:
        """The proc that the actor lives in."""
        from ferrule.actor._proc_mesh import this_proc

        return this_proc()

    @property
    def mesh(self) -> ActorMesh | None:
        """A mesh of this one actor, to send to others or to itself."""
        return self._cell.own_mesh() if self._cell else None

    def stop(self, reason: str | None = None) -> None:
        """Stops this actor after the messages that it has already sent to itself."""
        self._running().request_stop()

    def abort(self, reason: str | None = None) -> None:
        """Ends this actor as a failure, once the running endpoint returns. Its proc goes on."""
        self._running().abort(reason or "no reason given")

    kill = abort

    def _running(self) -> Cell:
        if self._cell is None:
            raise FerruleValueError("Only an actor can end itself, and this code runs in none.")
        return self._cell


class Context:
    """Where code runs: `actor_instance` is the actor, and `message_rank` is `current_rank()`."""

    def __init__(self) -> None:
        now = handling.get()
        self.actor_instance = Instance(now[0] if now else None)
        self.message_rank = current_rank()
        self._sender = now[3] if now else None

    @property
    def sender(self) -> ProcMesh | None:
        """The process that sent the message being handled."""
        from ferrule.actor._proc_mesh import mesh_of

        return mesh_of(self._sender) if self._sender else None


def context() -> Context:
    """The running actor and the message that it is handling."""
    return Context()


def current_rank() -> Point:
    """The actor's place in the mesh or slice that was called. Outside an actor, the proc's."""
    now = handling.get()
    if now is not None:
        return Point(now[2], now[1])
    from ferrule.actor._job import Job

    return Job.current.point if Job.current else Point(0, NOWHERE)


def current_size() -> dict[str, int]:
    """The sizes of the mesh or slice that was called."""
    return dict(current_rank().extent)


def current_actor_name() -> str:
    """The name that the running actor was spawned with. Outside an actor, "client"."""
    now = handling.get()
    return now[0].name if now else "client"


def current_cell() -> Cell | None:
    now = handling.get()
    return now[0] if now else None
