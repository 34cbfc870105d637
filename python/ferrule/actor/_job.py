"""This process as a member of a job: its address, its key, and the thread that runs callbacks."""

from __future__ import annotations

import atexit
import os
import sys
from _thread import RLock, get_ident
from itertools import count

from ferrule._errors import FerruleValueError
from ferrule._future import Future
from ferrule._native import channel
from ferrule._shape import Point
from ferrule._threads import in_thread as in_thread
from ferrule._threads import start_thread as start_thread
from ferrule.actor._context import NOWHERE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeAlias, TypeVar

    from ferrule.actor._control import Proc
    from ferrule.actor._host_mesh import HostMesh
    from ferrule.actor._link import Link
    from ferrule.actor._sites import Site

    T = TypeVar("T")
    #: The addresses at which a site's one TCP port may be reached.
    Route: TypeAlias = tuple[tuple[str, int], ...]

#: Hosts whose end is remembered, at about 1 KiB each. A call to one that ended earlier still
#: fails, with a vaguer reason.
_MAX_ENDED_HOSTS = 4096


def new_id() -> str:
    return os.urandom(10).hex()


class Gate(Future[None]):
    """Opens when something has started. `why` says what it is waiting for."""

    __slots__ = ("why",)

    def __init__(self, why: Callable[[], str]) -> None:
        super().__init__()
        self.why = why


class Address:
    """Where a proc is.

    `id` names the proc and its control inbox. `node` names its process, and is the same but for
    procs that are threads. A `site` is the procs behind one TCP port, which share a host, and is
    named after its first process. `agent` is the node and inbox of whatever started the proc.
    Nothing may connect before `gate` opens.
    """

    __slots__ = ("agent", "gate", "id", "node", "site")

    def __init__(
        self, id: str, node: str, site: str, agent: tuple[str, str] | None, gate: Gate | None = None
    ) -> None:
        self.id, self.node, self.site, self.agent, self.gate = id, node, site, agent, gate

    def __reduce__(self) -> tuple[Any, ...]:
        if self.gate is not None:
            self.gate._wait(None)
        return _arrive, (self.id, self.node, self.site, self.agent, job().routes.get(self.site))


def _arrive(id: str, node: str, site: str, agent: Any, route: Route | None) -> Address:
    if route:
        job().routes.setdefault(site, route)
    return Address(id, node, site, agent)


class Job:
    current: Job | None = None
    lock = RLock()

    def __init__(self, address: Address, secret: bytes, listener: int) -> None:
        self.address = address
        self.secret = secret
        self.node = channel.Node(address.node, secret, listener)
        #: The client, which holds the job's named controllers.
        self.root = address
        self.point = Point(0, NOWHERE)
        self.proc: Proc | None = None
        self.host: HostMesh | None = None
        self.links: dict[tuple[str, str], Link] = {}
        self.routes: dict[str, Route] = {}
        self.sites: dict[str, Site] = {}
        #: For a node that this process launched: what is known of how it ended.
        self.obituaries: dict[str, Callable[[], str]] = {}
        #: The agents that this process has shut down.
        self.released: set[str] = set()
        #: Descriptors whose closing tells another process that this one is gone.
        self.lifelines: set[int] = set()
        #: Run at exit, last first, with the seconds that each may spend waiting.
        self.closers: list[Callable[[float], None]] = []
        #: The IP address at which the other hosts of the job reach this one.
        self.advertised = "127.0.0.1"
        self.forked = False
        self.interrupted_at = float("-inf")
        self.callback_thread = 0
        self._ended_hosts: dict[str, None] = {}
        self._watched: dict[int, Callable[[], object]] = {}
        # Without the GIL two threads may get one item from most iterators, but not from `count`.
        self._tokens = count(1)
        _allow_many_files()
        Job.current = self
        start_thread("callbacks", self._run_callbacks)
        atexit.register(self._close)

    def watch(self, ticket: channel.Ticket, callback: Callable[[], object]) -> None:
        """Calls back, on the callback thread, once the ticket is settled. Once for each ticket."""
        token = next(self._tokens)
        self._watched[token] = callback
        ticket.watch(token)

    def _run_callbacks(self) -> None:
        self.callback_thread = get_ident()
        while True:
            for token in self.node.announcements():
                try:
                    self._watched.pop(token)()
                except BaseException as error:
                    sys.excepthook(type(error), error, error.__traceback__)

    def note_ended_host(self, agent: str) -> None:
        """The host of this agent was shut down or lost."""
        with Job.lock:
            self._ended_hosts[agent] = None
            while len(self._ended_hosts) > _MAX_ENDED_HOSTS:
                oldest = next(iter(self._ended_hosts))
                self.released.discard(oldest)
                for table in (self._ended_hosts, self.obituaries, self.routes, self.sites):
                    table.pop(oldest, None)

    def cut(self, lifeline: int) -> None:
        with Job.lock:
            if lifeline in self.lifelines:
                self.lifelines.remove(lifeline)
                os.close(lifeline)

    def _close(self) -> None:
        from ferrule.actor._stopping import grace_period

        if self.forked:
            return
        grace = grace_period(getattr(sys, "last_value", None))
        try:
            while self.closers:
                self.closers.pop()(grace)
            self.node.drain(min(grace, 1.0))
        except KeyboardInterrupt:
            # Exiting cuts the lifelines, and the agents then kill every proc.
            pass


def _allow_many_files() -> None:
    """Every actor that is called takes a socket, and the usual soft limit is 1,024."""
    try:
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))
    except (ImportError, OSError, ValueError):
        pass


def found_job(secret: bytes | None = None) -> Job:
    """Makes this process the client of a new job, or with `secret` a member of that one."""
    from ferrule.actor._control import Proc

    with Job.lock:
        if Job.current is not None:
            raise FerruleValueError(
                "This process already belongs to a job, since it has used actors. Join the "
                "other job before any other call of ferrule.actor or ferrule.store."
            )
        name = new_id()
        founded = Job(Address(name, name, name, None), secret or os.urandom(64), channel.bind(name))
        proc = founded.proc = Proc(founded.address, founded.point)
        proc.boot(None)
        founded.closers.append(proc.stop_actors)
        return founded


def job() -> Job:
    current = Job.current
    if current is not None:
        return current
    with Job.lock:
        return Job.current or (_rejoin(_parents[-1]) if _parents else found_job())


# Kept for good: the native objects may hold locks that a thread of the parent had at the fork.
_parents: list[Job] = []


def _rejoin(parent: Job) -> Job:
    """A forked child has none of the parent's threads, so it joins the job as a new process."""
    child = found_job(parent.secret)
    child.address.site = parent.address.site
    child.root, child.routes, child.point = parent.root, parent.routes, parent.point
    return child


def _after_fork() -> None:
    from ferrule.actor._context import handling

    Job.lock = RLock()
    parent, Job.current = Job.current, None
    if parent is not None:
        handling.set(None)
        parent.forked = True
        _parents.append(parent)
        for lifeline in list(parent.lifelines):
            parent.cut(lifeline)


os.register_at_fork(after_in_child=_after_fork)
