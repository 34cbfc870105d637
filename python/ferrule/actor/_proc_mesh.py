"""A mesh of processes: spawning actors in them, their logs and status, and stopping them."""

from __future__ import annotations

from ferrule._errors import FerruleTypeError, FerruleValueError, SupervisionError
from ferrule._hints import TypeVar
from ferrule._native.channel import send_all
from ferrule._shape import Mesh
from ferrule.actor._actor import Actor, endpoints_of
from ferrule.actor._actor_mesh import ActorMesh, inbox_of
from ferrule.actor._context import NOWHERE, current_cell
from ferrule.actor._job import in_thread, job, new_id
from ferrule.actor._link import UNLIMITED, agent_of, link_to, make_head
from ferrule.actor._pickling import Packed, pack
from ferrule.actor._replies import gather
from ferrule.actor._status import ACTIVITY_TIMEOUT, MeshStatus, ProcStatus, interpret
from ferrule.actor._stopping import flush_messages, grace_period, settle
from ferrule.actor._supervision import supervise_actor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from typing_extensions import Self

    from ferrule._future import Future
    from ferrule._shape import Extent
    from ferrule.actor._host_mesh import HostMesh
    from ferrule.actor._job import Address
    from ferrule.actor._link import Link

A = TypeVar("A", bound=Actor)

_INFO = 20


def pack_recipe(name: str, cls: type, args: Any, kwargs: Any) -> tuple[tuple[str, ...], Packed]:
    """The names of an actor's endpoints, and what it takes to construct it."""
    if not isinstance(name, str) or not name:
        raise FerruleTypeError(f"An actor's name comes first, as a string; got {name!r}.")
    if not (isinstance(cls, type) and issubclass(cls, Actor)):
        raise FerruleTypeError(f"Cannot spawn {cls!r}: pass a subclass of ferrule.actor.Actor.")
    recipe = pack((cls, args, kwargs), f"the class or the arguments of {name}")
    return tuple(endpoints_of(cls)), Packed(*recipe)


def ask_state(agents: Sequence[Link], endpoint: str, *args: object) -> Any:
    """Asks the state actor, once the agents have passed on all that they have.

    If its host is lost, the client starts another and the agents learn of that, so try again.
    """
    for attempts_left in (2, 1, 0):
        synced = [agent.ask("sync") for agent in agents]
        settle(synced, None)
        address, inbox = next((s for s in synced if s._error is None), synced[0]).get()
        try:
            return link_to(address, inbox, "The state actor").ask(endpoint, *args).get()
        except SupervisionError:
            if not attempts_left:
                raise


def flush_output(agents: Sequence[Link]) -> None:
    """Waits until the client has shown what these agents' procs wrote, if it still can."""
    try:  # noqa: SIM105 - importing contextlib would slow every start
        ask_state(agents, "flush")
    except SupervisionError:
        pass


class ProcMesh(Mesh):
    """A mesh of processes to spawn actors in. Leaving a `with` block stops them."""

    #: Each proc, and its rank when it was spawned.
    _members: Sequence[tuple[Address, int]]

    def __init__(self, name: str, extent: Extent, members: Sequence[tuple[Address, int]]) -> None:
        self._name, self._extent, self._members = name, extent, members

    def _view(self, extent: Extent, members: Sequence[tuple[Address, int]]) -> Self:
        return type(self)(self._name, extent, members)

    def __repr__(self) -> str:
        return f"ProcMesh({self._name!r}, {self._extent})"

    def _controls(self) -> list[Link]:
        return [link_to(proc, proc.id, self._name, rank) for proc, rank in self._members]

    def _by_agent(self, action: str) -> dict[Link, list[str]]:
        groups: dict[Link, list[str]] = {}
        agents: dict[object, Link] = {}
        for proc, _ in self._members:
            if proc.agent is None:
                raise FerruleValueError(
                    f"{action} is for procs from spawn_procs(). This one was started otherwise."
                )
            if proc.agent not in agents:
                agents[proc.agent] = agent_of(proc)
            groups.setdefault(agents[proc.agent], []).append(proc.id)
        return groups

    def _only(self, what: str) -> Address:
        if len(self) != 1:
            raise FerruleValueError(f"{what} needs a mesh of one proc, not {self._extent}.")
        return self._members[0][0]

    @property
    def id(self) -> str:
        """For a mesh of one proc: a name that no other proc has."""
        return self._only("id").id

    @property
    def host_mesh(self) -> HostMesh:
        """For a mesh of one proc: its host, on which more procs can be spawned."""
        from ferrule.actor._host_mesh import host_of

        return host_of(self._only("host_mesh"))

    def ended(self) -> Future[None]:
        """For a mesh of one proc: done once that proc is gone, or its host lost."""
        self._only("ended()")
        return self._controls()[0].ended

    @property
    def initialized(self) -> Future[None]:
        """Done when every proc has started and run its bootstrap."""
        return gather([control.ask("ready") for control in self._controls()], lambda _: None)

    def spawn(self, name: str, cls: type[A], /, *args: Any, **kwargs: Any) -> A:
        """Starts `cls(*args, **kwargs)` in every proc. The actors can be called at once."""
        endpoints, recipe = pack_recipe(name, cls, args, kwargs)
        mesh_id, controls, owner = new_id(), self._controls(), current_cell()
        payload, buffers = pack(((mesh_id, name, recipe), {}), "an actor", limited=False)
        head = make_head("spawn", self._extent)
        send_all([link.conn for link in controls], head, payload, buffers, UNLIMITED, False)
        for rank, control in enumerate(controls):
            supervise_actor(owner, control, inbox_of(mesh_id, rank), name, rank)
        members = [(proc, rank) for rank, (proc, _) in enumerate(self._members)]
        return ActorMesh(name, mesh_id, endpoints, self._extent, members)  # type: ignore[return-value]

    def stop(self, reason: str = "") -> Future[None]:
        """Lets the actors finish what was sent and clean up, within the setting `stop_timeout`.

        When the future is done, the procs and all that they started are gone, and their output
        has been shown.
        """
        return self._stop(grace_period())

    def _stop(self, grace: float) -> Future[None]:
        agents, ids = self._by_agent("stop()"), {proc.id for proc, _ in self._members}
        flushed = flush_messages(lambda address: address.id in ids, grace)

        def stop() -> None:
            left = flushed()
            # If an agent is gone, so are its procs.
            settle([agent.ask("stop_procs", ids, left) for agent, ids in agents.items()], None)
            flush_output(list(agents))

        return in_thread("stop", stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._stop(grace_period(error)).get()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._stop(grace_period(error))

    def logging_option(
        self,
        stream_to_client: bool = True,
        aggregate_window_sec: float | None = None,
        level: int = _INFO,
    ) -> Future[None]:
        """Sets whether output is shown on the client, over how many seconds equal lines of
        different ranks are folded into one, and the level of the procs' root logger."""
        window = aggregate_window_sec
        if window is not None and not (isinstance(window, (int, float)) and 0 < window < 1e9):
            raise FerruleValueError(f"aggregate_window_sec is None or above 0, not {window!r}.")
        if not isinstance(level, int) or level < 0:
            raise FerruleValueError(f"level is a number such as logging.INFO, not {level!r}.")
        options = bool(stream_to_client), window
        agents = self._by_agent("logging_option()")
        asked = [agent.ask("set_options", ids, options) for agent, ids in agents.items()]
        asked += [control.ask("set_log_level", level) for control in self._controls()]
        return in_thread("logging", lambda: settle(asked, None))

    def logs(self, rank: int | None = None, tail: int | None = None) -> Future[str]:
        """The kept output of one rank, or of all with their prefixes; at most `tail` lines of
        each. It outlasts the procs."""
        if rank is not None and not (isinstance(rank, int) and 0 <= rank < len(self)):
            raise FerruleValueError(f"There is no rank {rank!r} in {self._extent}.")
        if tail is not None and not (isinstance(tail, int) and tail >= 0):
            raise FerruleValueError(f"tail is a number of lines, not {tail!r}.")
        part = self if rank is None else self._view(NOWHERE, [self._members[rank]])
        agents, ids = list(part._by_agent("logs()")), [proc.id for proc, _ in part._members]
        return in_thread("logs", lambda: ask_state(agents, "logs", ids, tail, rank is None))

    def status(self) -> Future[MeshStatus]:
        """Each proc's state, and what each of its actors is doing."""
        return in_thread("status", self._status)

    def _status(self) -> MeshStatus:
        procs = [proc for proc, _ in self._members]
        gates = {proc.gate for proc in procs if proc.gate is not None}
        settle(gates, ACTIVITY_TIMEOUT)
        if waiting := [gate for gate in gates if not gate._done]:
            pending = {"state": "pending", "reason": waiting[0].why()}
            return MeshStatus(ProcStatus(rank, pending) for rank in range(len(procs)))
        accounts = [control.ask("activity") for control in self._controls()]
        settle(accounts, ACTIVITY_TIMEOUT)
        records: list[dict[str, Any]] = [{} for _ in procs]
        if procs[0].agent is not None:
            agents, ids = list(self._by_agent("status()")), [proc.id for proc in procs]
            # The state actor is held up while the client's own output is. The procs are not.
            recorded = in_thread("status", lambda: ask_state(agents, "status", ids))
            if recorded._wait(2 * ACTIVITY_TIMEOUT) and recorded._error is None:
                records = recorded._value
        for record, account in zip(records, accounts, strict=True):
            if "state" not in record:
                record.update(interpret(account))
        return MeshStatus(ProcStatus(rank, record) for rank, record in enumerate(records))


def mesh_of(address: Address) -> ProcMesh:
    return ProcMesh("The proc", NOWHERE, [(address, -1)])


def this_proc() -> ProcMesh:
    """The running process, as a mesh of one."""
    cell = current_cell()
    return mesh_of(cell.proc.address if cell else job().address)
