"""What running code can learn of its actor and of the message that it is handling."""

from __future__ import annotations

from ferrule._errors import FerruleValueError
from ferrule._messaging import control_of, current_rank, current_sender, job
from ferrule._runtime import ActorMesh, ActorRunner, Creator, current_runner
from ferrule._shape import NO_DIMENSIONS
from ferrule.actor._meshes import ProcMesh, mesh_of, this_proc


class ActorId(str):
    """A name that no other actor has. `actor_name` is the one that it was spawned with."""

    actor_name: str


class CreatorInstance:
    """Whoever spawned an actor: its `name`, its `rank` at spawn, and its `proc`."""

    def __init__(self, creator: Creator) -> None:
        self.name, self.rank, self.proc = creator.name, creator.point, mesh_of(creator.proc)


class Instance:
    """The running actor, as `context().actor_instance`. Outside one it stands for the process."""

    def __init__(self, runner: ActorRunner | None) -> None:
        self._runner = runner
        self.name = runner.name if runner else "client"
        #: The place at spawn, whatever slice was called.
        self.rank = runner.point if runner else job().point
        self.actor_id = ActorId(runner.inbox_name if runner else job().address.id)
        self.actor_id.actor_name = self.name
        #: How often this proc has been restarted: 0 in the first process of its rank.
        self.restarts = job().address.restarts

    @property
    def proc_id(self) -> str:
        """A name that no other proc has."""
        return self.proc.id

    @property
    def proc(self) -> ProcMesh:
        """The proc that the actor lives in."""
        return this_proc()

    @property
    def creator(self) -> CreatorInstance | None:
        """The actor or client that spawned this one."""
        creator = self._runner.creator if self._runner else None
        return CreatorInstance(creator) if creator else None

    @property
    def proc_mesh(self) -> ProcMesh:
        """All the procs that this actor's mesh was spawned in. It asks the creator's process."""
        runner = self._runner
        if runner is None or runner.creator is None or not runner.point.extent:
            return self.proc
        creator, mesh_id = runner.creator.proc, runner.inbox_name.rpartition(".")[0]
        extent, procs = control_of(creator, "The creator").ask("procs_of", mesh_id).get()
        return ProcMesh("procs", extent, [(proc, rank) for rank, proc in enumerate(procs)])

    @property
    def mesh(self) -> ActorMesh | None:
        """A mesh of this one actor, to send to others or to itself."""
        runner = self._runner
        if runner is None:
            return None
        mesh_id, member = (
            runner.inbox_name.rpartition(".")[0],
            (runner.proc.address.kept_by(runner.keeper), runner.point.rank),
        )
        return ActorMesh(runner.name, mesh_id, runner.endpoint_names, NO_DIMENSIONS, [member])

    def stop(self, reason: str | None = None) -> None:
        """Stops this actor after the messages that it has already sent to itself.

        Args:
            reason: Accepted for programs written for Monarch, and not used.

        Raises:
            ValueError: This code runs in no actor.
        """
        self._running().request_stop()

    def abort(self, reason: str | None = None) -> None:
        """Ends this actor as a failure, once the running endpoint returns. Its proc goes on.

        Args:
            reason: What its owner and its callers are told.

        Raises:
            ValueError: This code runs in no actor.
        """
        self._running().abort(reason or "no reason given")

    kill = abort

    def _running(self) -> ActorRunner:
        if self._runner is None:
            raise FerruleValueError("Only an actor can end itself, and this code runs in none.")
        return self._runner


class Context:
    """Where code runs: `actor_instance` is the actor, and `message_rank` is `current_rank()`."""

    def __init__(self) -> None:
        self.actor_instance = Instance(current_runner())
        self.message_rank = current_rank()
        self._sender = current_sender()

    @property
    def sender(self) -> ProcMesh | None:
        """The process that sent the message being handled."""
        return mesh_of(self._sender) if self._sender else None


def context() -> Context:
    """The running actor and the message that it is handling.

    Returns:
        A snapshot, which also works outside any actor.

    Example:
        context().actor_instance.stop()
    """
    return Context()


def current_size() -> dict[str, int]:
    """The sizes of the mesh or slice that was called.

    Returns:
        The size of each dimension, by name.
    """
    return dict(current_rank().extent)


def current_actor_name() -> str:
    """The name that the running actor was spawned with.

    Returns:
        That name, or "client" outside an actor.
    """
    runner = current_runner()
    return runner.name if runner else "client"
