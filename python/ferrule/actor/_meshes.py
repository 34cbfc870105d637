"""Meshes of hosts and of procs. Each can lead to the other, so they share a module."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import count
from threading import RLock
from typing import Any, TypeVar, cast

from ferrule._errors import ActorError, FerruleTypeError, FerruleValueError, SupervisionError
from ferrule._future import Future, set_result, succeeded, wait_all
from ferrule._hosts import (
    Allocation,
    Host,
    MeshPlan,
    ThisHost,
    ask_state,
    by_agent,
    check_spawned,
    checked_modules,
    find_python,
    pack_bootstrap,
    proc_statuses,
    spawn_places,
    state_actor_beside,
    stop_procs,
)
from ferrule._messaging import (
    PING,
    Address,
    Job,
    JobLocal,
    Link,
    control_of,
    current_proc,
    gather,
    job,
    keeper_of,
    label,
    latest_process,
    latest_processes,
    place_id_of,
)
from ferrule._runtime import (
    Actor,
    MeshFailure,
    MeshStatus,
    check_timeout,
    current_runner,
    spawn_actors,
)
from ferrule._shape import NO_DIMENSIONS, Extent, Mesh, Point
from ferrule._threads import in_thread
from ferrule.actor._command import BootstrapCommand, proc_overrides

A = TypeVar("A", bound=Actor)

#: `logging.INFO`.
_INFO = 20
_unnamed = count(1)


class ProcMesh(Mesh):
    """A mesh of processes to spawn actors in. Leaving a `with` block stops them.

    `HostMesh.spawn_procs` makes one. It can be sent to any actor of the job.
    """

    #: Each proc, and its rank when it was spawned.
    _members: Sequence[tuple[Address, int]]

    def __init__(self, name: str, extent: Extent, members: Sequence[tuple[Address, int]]) -> None:
        self._name, self._extent, self._members = name, extent, members

    def _view(self, extent: Extent, members: Sequence[tuple[Address, int]]) -> ProcMesh:
        return type(self)(self._name, extent, members)

    def __repr__(self) -> str:
        return f"ProcMesh({self._name!r}, {self._extent})"

    def _addresses(self) -> list[Address]:
        return [proc for proc, _ in self._members]

    def _controls(self) -> list[Link]:
        return [control_of(proc, self._name, rank) for proc, rank in self._members]

    def _only(self, what: str) -> Address:
        if len(self) != 1:
            raise FerruleValueError(f"{what} needs a mesh of one proc, not {self._extent}.")
        return self._addresses()[0]

    @property
    def id(self) -> str:
        """For a mesh of one proc: a name that no other proc has. A restart does not change it."""
        proc = self._only("id")
        return proc.id if proc.keeper is None else proc.place_id

    @property
    def host_mesh(self) -> HostMesh:
        """For a mesh of one proc: its host, on which more procs can be spawned."""
        return _host_of(latest_process(self._only("host_mesh")).get())

    def ended(self) -> Future[None]:
        """Watches the one proc of a mesh of one.

        Returns:
            A future that is done once its present process is gone, or its host lost.

        Raises:
            ValueError: The mesh has several procs.
        """
        ended: Future[None] = Future()

        def watch(process: Future[Address]) -> None:
            control = control_of(process.get(), self._name, self._members[0][1])
            control.when_gone().add_done_callback(lambda _: set_result(ended, None))

        latest_process(self._only("ended()")).add_done_callback(watch)
        return ended

    @property
    def initialized(self) -> Future[None]:
        """Done when every proc has started and run its bootstrap."""
        return gather([control.ask("ready") for control in self._controls()], lambda _: None)

    def spawn(self, name: str, cls: type[A], /, *args: Any, **kwargs: Any) -> A:
        """Starts `cls(*args, **kwargs)` in every proc. The actors can be called at once.

        Args:
            name: What logs, errors and `status()` call the actors.
            cls: A subclass of `Actor`.
            *args: For its `__init__`.
            **kwargs: For its `__init__`.

        Returns:
            An `ActorMesh` of this mesh's shape. If `__init__` raises, its `initialized` and its
            calls fail with `ActorStartError`.

        Raises:
            TypeError: `name` is no string, or `cls` is no actor class.
            SerializationError: The class or an argument cannot be pickled.

        Example:
            trainers = procs.spawn("trainers", Trainer, lr=1e-5)
        """
        places, controls = self._addresses(), self._controls()
        return cast("A", spawn_actors(places, controls, self._extent, name, cls, args, kwargs))

    def restart(
        self,
        rank: int | MeshFailure | ActorError | SupervisionError | None = None,
        *,
        all_ranks: bool = False,
        host: HostMesh | None = None,
    ) -> Future[None]:
        """Puts a new process in a proc's place. One that still runs is killed at once.

        The bootstrap runs again, and so does the constructor of each actor that has not been
        stopped, with the arguments that it had. Every handle, in any process, then leads to the new
        actors. Calls that were under way fail, and none is sent again.

        Args:
            rank: The proc's rank in this mesh. Or an actor's failure or error, which stands for the
                process that it happened in, and restarts nothing if that has been replaced. By
                default every proc is restarted.
            all_ranks: With a failure: restarts every proc of this mesh, as a process group needs.
            host: A mesh of one host to restart it on. By default it stays on its own host, and if
                that is lost moves to a host of the allocation that has no procs.

        Returns:
            A future that is done when the constructors have returned. It fails with
            `ActorStartError` if one raised, with `AllocationError` if there is no host for the
            proc, and with `ValueError` if the proc was stopped.

        Raises:
            ValueError: There is no such rank, the failure is of no proc of this mesh, `host` is
                not one host, or these procs are not processes from `spawn_procs`.

        Example:
            procs.restart(failure).get()
        """
        error, failed = rank.error if isinstance(rank, MeshFailure) else rank, None
        if isinstance(error, (ActorError, SupervisionError)):
            failed = error.proc_id or ""
            members = [each for each in self._members if each[0].place_id == place_id_of(failed)]
            if not members:
                raise FerruleValueError(f"This did not happen in a proc of {self!r}: {error}")
            members = [*self._members] if all_ranks else members
        elif all_ranks and rank is not None:
            raise FerruleValueError("all_ranks goes with a failure, and not with a rank.")
        else:
            members = [*self._members] if rank is None else [self._members[self._checked(rank)]]
        first = members[0][0]
        if first.keeper is None:
            raise FerruleValueError(
                "restart() needs the mesh that spawn_procs() returned, or a slice of it, and procs "
                "that are processes and not threads."
            )
        if host is not None and not (
            isinstance(host, HostMesh) and len(host) == 1 and not host._members[0].threads
        ):
            raise FerruleValueError(
                f"host must be a mesh of one host, such as hosts.slice(hosts=2), not {host!r}."
            )
        names = {proc.place_id: label(self._name, rank) for proc, rank in members}
        asked = keeper_of(first).ask_watched("restart", names, host and host._members[0], failed)

        def finish(errors: list[BaseException | None]) -> None:
            if errors[0] is not None:
                raise errors[0]

        return gather([asked], finish)

    def _checked(self, rank: object) -> int:
        if not isinstance(rank, int) or isinstance(rank, bool) or not 0 <= rank < len(self):
            hint = "" if isinstance(rank, int) else " Give one number, or slice() the mesh."
            raise FerruleValueError(f"There is no rank {rank!r} in {self._extent}.{hint}")
        return rank

    def stop(self, reason: str = "", timeout: float | None = None) -> Future[None]:
        """Lets the actors finish what was sent and clean up, and then ends the procs.

        Args:
            reason: Accepted for programs written for Monarch, and not used.
            timeout: The seconds after which a proc that is still busy is killed. By default the
                setting `stop_timeout`.

        Returns:
            A future that is done when the procs and all that they started are gone, and their
            output has been shown. If a method or a `__cleanup__` was cut short, or messages were
            lost, a `StopWarning` says which. It fails with `UnreachableError` if an agent does
            not answer.

        Raises:
            ValueError: These procs did not come from `spawn_procs`, or `timeout` is negative.
        """
        check_timeout(timeout)
        return self._stop(None) if timeout is None else stop_procs(self._addresses(), timeout)

    def _stop(self, cause: BaseException | None) -> Future[None]:
        return stop_procs(self._addresses(), job().grace_period(cause))

    def __enter__(self) -> ProcMesh:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._stop(error).get()

    async def __aenter__(self) -> ProcMesh:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._stop(error)

    def logging_option(
        self,
        stream_to_client: bool = True,
        aggregate_window_sec: float | None = None,
        level: int = _INFO,
    ) -> Future[None]:
        """Sets how these procs' output is shown, and the level of their root logger.

        Args:
            stream_to_client: Whether the client shows the output. `logs()` has it either way.
            aggregate_window_sec: Equal lines that different ranks print within this many seconds
                are shown once. `None` shows every line at once.
            level: A level of `logging`.

        Returns:
            A future that is done when the options apply.

        Raises:
            ValueError: The window or the level is no such number.
        """
        window = aggregate_window_sec
        if window is not None and not (isinstance(window, (int, float)) and 0 < window < 1e9):
            raise FerruleValueError(f"aggregate_window_sec is None or above 0, not {window!r}.")
        if not isinstance(level, int) or level < 0:
            raise FerruleValueError(f"level is a number such as logging.INFO, not {level!r}.")
        shown, procs = bool(stream_to_client), self._addresses()
        check_spawned(procs, "logging_option()")
        if procs[0].keeper is not None:
            places = [proc.place_id for proc in procs]
            keeper_of(procs[0]).tell("set_logging", places, shown, window, level)
        agents = by_agent(latest_processes(procs))
        asked = [
            agent.ask_watched("set_options", ids, shown, window) for agent, ids in agents.items()
        ]
        asked += [control.ask("set_log_level", level) for control in self._controls()]

        def wait() -> None:
            wait_all(asked)

        return in_thread("logging", wait)

    def logs(self, rank: int | None = None, tail: int | None = None) -> Future[str]:
        """The output that is kept of these procs, even after they have ended or restarted.

        Args:
            rank: The one rank to show. By default all, each line behind its rank.
            tail: The most lines of each rank. By default all that the setting `log_tail` keeps.

        Returns:
            A future of the text.

        Raises:
            ValueError: There is no such rank, or `tail` is no count.
        """
        if tail is not None and not (isinstance(tail, int) and tail >= 0):
            raise FerruleValueError(f"tail is a number of lines, not {tail!r}.")
        procs = self._addresses() if rank is None else [self._addresses()[self._checked(rank)]]
        check_spawned(procs, "logs()")

        def fetch() -> str:
            latest = latest_processes(procs)
            ids = [proc.ids_so_far() for proc in latest]
            text: str = ask_state(list(by_agent(latest)), "logs", ids, tail, rank is None)
            return text

        return in_thread("logs", fetch)

    def status(self) -> Future[MeshStatus]:
        """Each proc's state, and what each of its actors is doing.

        Returns:
            A future of a list with a `ProcStatus` for each rank, which prints as a report.

        Example:
            print(procs.status().get())
        """
        return in_thread("status", lambda: proc_statuses(self._name, self._members))


class HostMesh(Mesh):
    """A mesh of hosts to spawn procs on. Leaving a `with` block shuts them down.

    `this_host()` and each allocator's `allocate()` give one.
    """

    _members: Sequence[Host]

    def __init__(
        self, extent: Extent, members: Sequence[Host], allocation: Allocation | None = None
    ) -> None:
        self._extent, self._members, self._allocation = extent, members, allocation

    def _view(self, extent: Extent, members: Sequence[Host]) -> HostMesh:
        return type(self)(extent, members, self._allocation)

    def __reduce__(self) -> tuple[Any, ...]:
        return HostMesh, (self._extent, self._members)

    def __repr__(self) -> str:
        return f"HostMesh({self._extent})"

    @property
    def initialized(self) -> Future[None]:
        """Done when every host is ready to start procs."""
        gate = self._members[0].address.gate
        if gate is not None and not succeeded(gate):
            return gate
        return gather([host.link().ask_watched(PING) for host in self._members], lambda _: None)

    def spawn_procs(
        self,
        per_host: Mapping[str, int] | None = None,
        bootstrap: Callable[[], object] | None = None,
        name: str | None = None,
        *,
        env: Mapping[str, str] | Callable[[Point], Mapping[str, str]] | None = None,
        bootstrap_command: BootstrapCommand | Callable[[Point], BootstrapCommand] | None = None,
        preload: Sequence[str] | None = None,
        max_restarts: int = 0,
    ) -> ProcMesh:
        """Starts procs on each host. It returns at once, and actors can be spawned at once.

        Args:
            per_host: The dimensions of each host's procs, such as `{"gpus": 8}`. By default one.
            bootstrap: A function that each proc runs before any actor.
            name: The prefix of their output.
            env: Variables that the procs have from their start, before any import. A function is
                called here with each proc's point, and returns that proc's.
            bootstrap_command: Monarch's way to say the same; see `default_bootstrap_cmd`.
            preload: Modules that each proc has imported before `bootstrap`, such as `["torch"]`.
                Each host imports them once, in a template, and forks the procs from that. `[]`
                gives a template with only Ferrule in it. A proc that would differ as a fork is
                started afresh, and its log says why. If an import fails, `initialized` does.
            max_restarts: How often each proc is restarted by itself when it dies, as by
                `ProcMesh.restart`. Its owner is still told of each death.

        Returns:
            A mesh with this mesh's dimensions, followed by those of `per_host`.

        Raises:
            TypeError: `per_host` is no mapping, `bootstrap` is no function, or `preload` is no
                list of strings.
            ValueError: A size is below 1, a dimension's name is taken, `max_restarts` is no count,
                `preload` has what is no module's name, or procs that are threads are given an
                environment or `max_restarts`.

        Example:
            procs = this_host().spawn_procs({"gpus": 4})
        """
        if per_host is not None and not hasattr(per_host, "items"):
            raise FerruleTypeError(
                f'per_host must be a dict such as {{"gpus": 4}}, not {per_host!r}.'
            )
        if bootstrap is not None and not callable(bootstrap):
            raise FerruleTypeError(
                f"bootstrap must be a function with no arguments, not {bootstrap!r}."
            )
        if not isinstance(max_restarts, int) or max_restarts < 0:
            raise FerruleValueError(
                f"max_restarts must be a count from 0 up, not {max_restarts!r}."
            )
        if max_restarts and self._members[0].threads:
            raise FerruleValueError(
                "These procs would be threads, which cannot be restarted. Use "
                "this_host().spawn_procs()."
            )
        inner = per_host or {}
        extent = Extent([*self._extent, *inner], [*self._extent.sizes, *inner.values()])
        modules = checked_modules(preload)
        packed = pack_bootstrap(bootstrap, modules)
        overrides = proc_overrides(extent, env, bootstrap_command)
        if name is None:
            number = next(_unnamed)
            name = "procs" if number == 1 else f"procs{number}"
        owner, pool = (
            current_runner(),
            self._allocation.hosts if self._allocation else self._members,
        )
        plan = MeshPlan(str(name), packed, max_restarts, owner, pool, modules)
        addresses, ended = spawn_places(self._members, extent, overrides, plan)
        procs = ProcMesh(str(name), extent, [(proc, rank) for rank, proc in enumerate(addresses)])
        if owner is not None:
            owner.adopt(procs.stop, ended)
        return procs

    def shutdown(self) -> Future[None]:
        """Stops every proc of the allocation and gives its hosts back.

        Returns:
            A future that is done when they are released.

        Raises:
            ValueError: Another process allocated them, or this is only a slice of them.
        """
        allocation = self._allocation
        if allocation is None or allocation.job.forked:
            raise FerruleValueError("Only the process that allocated hosts can shut them down.")
        if len(self) != len(allocation.hosts):
            raise FerruleValueError("shutdown() releases all hosts: call it on the whole mesh.")
        _own_host.get().forget(allocation)
        grace = job().grace_period()
        return in_thread("shutdown", lambda: allocation.close(grace))

    def __enter__(self) -> HostMesh:
        return self

    def __exit__(self, *details: object) -> None:
        self.shutdown().get()

    async def __aenter__(self) -> HostMesh:
        return self

    async def __aexit__(self, *details: object) -> None:
        await self.shutdown()


class _OwnHost:
    """The allocation behind `this_host()`, in a process that no agent started."""

    def __init__(self, _: Job) -> None:
        self._mesh: HostMesh | None = None
        self._lock = RLock()

    def mesh(self) -> HostMesh:
        with self._lock:
            mesh = self._mesh
            if mesh is None or mesh._allocation is None or mesh._allocation.is_lost():
                host = ThisHost(find_python())
                allocation = Allocation(host, lambda agents: state_actor_beside(agents[0]))
                mesh = self._mesh = HostMesh(host.extent, host.hosts, allocation)
            return mesh

    def forget(self, allocation: Allocation | None = None) -> None:
        """Makes the next `mesh()` allocate again, if this allocation is the one. `None` is any."""
        with self._lock:
            if self._mesh is not None and allocation in (None, self._mesh._allocation):
                self._mesh = None


_own_host = JobLocal(_OwnHost)


def _host_of(proc: Address) -> HostMesh:
    if proc.agent is not None:
        node, inbox = proc.agent
        agent = Address.of_process(node, proc.host_id, proc.gate)
        return HostMesh(NO_DIMENSIONS, [Host(agent, inbox, threads=proc.node != proc.id)])
    if proc.host_id != job().address.host_id:
        raise FerruleValueError("That proc is a client on another host. Pass its this_host().")
    return _own_host.get().mesh()


def this_host() -> HostMesh:
    """The host of the running process. In the client, the first call starts an agent for it.

    Returns:
        A mesh of one host, with no dimensions.

    Raises:
        AllocationError: No Python can be found or started for the agent.

    Example:
        procs = this_host().spawn_procs({"gpus": 4})
    """
    return _host_of(current_proc().address)


def mesh_of(proc: Address) -> ProcMesh:
    return ProcMesh("The proc", NO_DIMENSIONS, [(proc, -1)])


def this_proc() -> ProcMesh:
    """The running process.

    Returns:
        A mesh of one proc, with no dimensions.
    """
    return mesh_of(current_proc().address)


def shutdown_context() -> Future[None]:
    """Stops this process's own actors and shuts down all that it allocated, as its exit would.

    Returns:
        A future that is done when all of that has ended.
    """
    here = job()
    grace = here.grace_period()
    _own_host.get().forget()
    return in_thread("shutdown", lambda: here.shut_down(grace))
