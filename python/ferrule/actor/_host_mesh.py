"""A mesh of hosts, each with an agent that starts procs on it."""

from __future__ import annotations

import os
import sys
from itertools import count

from ferrule._errors import FerruleTypeError, FerruleValueError
from ferrule._shape import Extent, Mesh
from ferrule.actor._context import NOWHERE, current_cell
from ferrule.actor._job import Address, Gate, Job, in_thread, job, new_id
from ferrule.actor._link import link_to
from ferrule.actor._pickling import Packed, pack
from ferrule.actor._proc_mesh import ProcMesh
from ferrule.actor._replies import gather
from ferrule.actor._settings import LOG_TAIL
from ferrule.actor._stopping import PING, grace_period
from ferrule.actor._supervision import supervise_proc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from typing import Any

    from typing_extensions import Self

    from ferrule._future import Future
    from ferrule.actor._link import Link
    from ferrule.alloc._allocator import Allocation

_unnamed = count(1)


class Host:
    """Where a host's agent is. With `threads`, its procs are threads of the agent's process."""

    def __init__(self, address: Address, inbox: str, threads: bool = False) -> None:
        self.address, self.inbox, self.threads = address, inbox, threads

    def link(self) -> Link:
        return link_to(self.address, self.inbox, "The agent")


def child_environ() -> dict[str, str]:
    environ = dict(os.environ)
    if hasattr(sys, "_MEIPASS"):
        # PyInstaller points the loader at its own libraries, and saves the user's setting.
        environ.pop("LD_LIBRARY_PATH", None)
        if "LD_LIBRARY_PATH_ORIG" in environ:
            environ["LD_LIBRARY_PATH"] = environ.pop("LD_LIBRARY_PATH_ORIG")
    return environ


def _surroundings(site: str) -> dict[str, Any]:
    """What a new proc inherits. On another host that is only Ferrule's settings."""
    if site != job().address.site:
        local_only = (
            "FERRULE_PYTHON",
            "FERRULE_KEY_FILE",
            "FERRULE_ADDRESS",
            "FERRULE_PROC",
            "FERRULE_BUFFER_ADDRESS",
        )
        settings = (name for name in os.environ if name.startswith("FERRULE_"))
        return {"settings": {name: os.environ[name] for name in settings if name not in local_only}}
    try:
        cwd = os.getcwd()
    except OSError:
        cwd = "/"
    path = [os.path.join(cwd, entry) for entry in sys.path if isinstance(entry, str)]
    if bundle := getattr(sys, "_MEIPASS", None):
        # PyInstaller's folder holds parts of its own Python, which would break a real one.
        path = [entry for entry in path if not entry.startswith(bundle)]
    prefixes = (sys.prefix, sys.base_prefix)
    return {"environ": child_environ(), "cwd": cwd, "path": path, "prefixes": prefixes}


class HostMesh(Mesh):
    """A mesh of hosts to spawn procs on. Leaving a `with` block shuts them down."""

    _members: Sequence[Host]

    def __init__(
        self, extent: Extent, members: Sequence[Host], allocation: Allocation | None = None
    ) -> None:
        self._extent, self._members, self._allocation = extent, members, allocation

    def _view(self, extent: Extent, members: Sequence[Host]) -> Self:
        return type(self)(extent, members, self._allocation)

    def __reduce__(self) -> tuple[Any, ...]:
        return HostMesh, (self._extent, self._members)

    def __repr__(self) -> str:
        return f"HostMesh({self._extent})"

    @property
    def initialized(self) -> Future[None]:
        """Done when every host is ready to start procs."""
        gate = self._members[0].address.gate
        if gate is not None and not (gate._done and gate._error is None):
            return gate
        return gather([host.link().ask(PING) for host in self._members], lambda _: None)

    def spawn_procs(
        self,
        per_host: Mapping[str, int] | None = None,
        bootstrap: Callable[[], object] | None = None,
        name: str | None = None,
    ) -> ProcMesh:
        """Starts procs on each host, laid out as `per_host` says, such as `{"gpus": 8}`.

        Each runs `bootstrap` before any actor. `name` is the prefix of their output.
        """
        if per_host is not None and not hasattr(per_host, "items"):
            raise FerruleTypeError(f'per_host is a dict such as {{"gpus": 4}}, not {per_host!r}.')
        if bootstrap is not None and not callable(bootstrap):
            raise FerruleTypeError(f"bootstrap is a function with no arguments, not {bootstrap!r}.")
        inner = per_host or {}
        extent = Extent([*self._extent, *inner], [*self._extent.sizes, *inner.values()])
        packed = Packed(*pack(bootstrap, "the bootstrap function")) if bootstrap else None
        if name is None:
            number = next(_unnamed)
            name = "procs" if number == 1 else f"procs{number}"
        each = extent.nelements // len(self)
        members = []
        for index, host in enumerate(self._members):
            members += _start(host, str(name), extent, range(index * each, (index + 1) * each))
        procs, owner = ProcMesh(str(name), extent, members), current_cell()
        for control in procs._controls():
            control.tell("boot", packed)
            supervise_proc(owner, control)
        if owner is not None:
            owner.adopt(procs)
        return procs

    def shutdown(self) -> Future[None]:
        """Stops every proc of the allocation and gives its hosts back."""
        allocation = self._allocation
        if allocation is None or allocation.job.forked:
            raise FerruleValueError("Only the process that allocated hosts can shut them down.")
        if len(self) != len(allocation.hosts):
            raise FerruleValueError("shutdown() releases all hosts: call it on the whole mesh.")
        if job().host is not None and job().host._allocation is allocation:  # type: ignore[union-attr]
            job().host = None
        grace = grace_period()
        return in_thread("shutdown", lambda: allocation.close(grace))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.shutdown().get()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *details: object) -> None:
        await self.shutdown()


def _start(host: Host, name: str, extent: Extent, ranks: range) -> list[tuple[Address, int]]:
    place, before = host.address, host.address.gate
    gate = Gate(lambda: before.why() if before and not before._done else "its agent is starting it")
    ids = [new_id() for _ in ranks]
    cell = current_cell()
    owner = cell.proc.address if cell else job().address
    places = list(zip(ids, ranks, strict=True))
    shape = extent.labels, extent.sizes
    surroundings = {"log_tail": LOG_TAIL.get(), **_surroundings(place.site)}
    started = host.link().ask("spawn", places, name, shape, owner, surroundings)
    started.add_done_callback(lambda r: gate._fail(r._error) if r._error else gate._resolve(None))
    agent = place.node, host.inbox
    return [
        (Address(id, place.node if host.threads else id, place.site, agent, gate), rank)
        for id, rank in places
    ]


def this_host() -> HostMesh:
    """The host of the running process. In the client, the first call starts an agent for it."""
    cell = current_cell()
    return host_of(cell.proc.address if cell else job().address)


def host_of(proc: Address) -> HostMesh:
    if proc.agent is not None:
        node, inbox = proc.agent
        host = Host(Address(node, node, proc.site, None, proc.gate), inbox, proc.node != proc.id)
        return HostMesh(NOWHERE, [host])
    if proc.site != job().address.site:
        raise FerruleValueError("That proc is a client on another host. Pass its this_host().")
    from ferrule.alloc._process import ProcessAllocator

    with Job.lock:
        hosts = job().host
        if hosts is None or hosts._allocation is None or hosts._allocation.is_lost():
            hosts = job().host = ProcessAllocator().allocate()
        return hosts


def shutdown_context() -> Future[None]:
    """Stops this process's own actors and shuts down all that it allocated, as its exit would."""
    here, grace = job(), grace_period()
    here.host = None

    def close_all() -> None:
        for close in here.closers[::-1]:
            close(grace)

    return in_thread("shutdown", close_all)
