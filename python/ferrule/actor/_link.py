"""This process's one connection to an inbox, which is what keeps its messages in order."""

from __future__ import annotations

from _pickle import dumps

from ferrule._errors import SupervisionError
from ferrule._future import Future, resolved
from ferrule._native.channel import BYE
from ferrule._text import with_output
from ferrule.actor._job import Address, Job, job
from ferrule.actor._pickling import pack
from ferrule.actor._replies import Reply

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

UNLIMITED = (1 << 63) - 1
#: The reason given by an inbox that was closed on purpose.
STOPPED = "it was stopped"
_SHUT_DOWN = {"reason": "its hosts were shut down", "stopped": True}


def make_head(endpoint: str, extent: Any = None, sender: Address | None = None) -> bytes:
    """What is the same for all calls of one endpoint of one mesh. The receiver caches by it."""
    return dumps((endpoint, extent, sender), 5)


def _label(name: str, rank: int) -> str:
    return name if rank < 0 else f"{name} (rank {rank})"


class Link:
    def __init__(self, address: Address, inbox: str, name: str, rank: int, is_port: bool) -> None:
        self.job = job()
        self.address, self.inbox, self.is_port = address, inbox, is_port
        self.name, self.rank = name, rank
        self.conn = self.job.node.connection()
        #: Settled when the connection ends, for any reason.
        self.ended: Future[None] = Future()
        self._ending = self.conn.ending()
        self._fate: Future[dict[str, Any]] | None = None
        self._never_started = False
        self.lost_broadcast = False
        #: On a mesh's first link, since handles come and go: whose turn it is in `choose`.
        self.turns: dict[str, Iterator[int]] = {}
        #: On a link to a proc's control inbox: the actors there that this process supervises.
        self.supervised: set[str] = set()

    def __str__(self) -> str:
        return _label(self.name, self.rank)

    def dial(self) -> None:
        self.job.watch(self._ending, self._on_end)
        gate = self.address.gate
        if gate is None:
            self._connect()
        else:
            gate.add_done_callback(lambda _: self._connect())

    def _connect(self) -> None:
        address, owner = self.address, self.job
        if address.gate is not None and address.gate._error is not None:
            self._never_started = True
            self.conn.abort(f"it never started. {address.gate._error}")
        elif address.site == owner.address.site or address.site not in owner.routes:
            owner.node.dial(
                self.conn, address.node, self.inbox, owner.secret, wait=not self.is_port
            )
        else:
            from ferrule.actor._sites import site_of

            site_of(address.site).dial(self)

    def _on_end(self) -> None:
        with Job.lock:
            if self.job.links.get((self.address.node, self.inbox)) is self:
                del self.job.links[self.address.node, self.inbox]
        self.ended._resolve(None)

    def ask(self, endpoint: str, *args: object) -> Reply[Any]:
        """One of the runtime's own calls, which never waits for room."""
        payload, buffers = pack((args, {}), f"the arguments of {endpoint}", limited=False)
        ticket = self.conn.call(make_head(endpoint), 0, payload, buffers, UNLIMITED)
        assert ticket is not None
        return Reply(ticket, self, endpoint)

    def tell(self, endpoint: str, *args: object) -> None:
        payload, buffers = pack((args, {}), f"the arguments of {endpoint}", limited=False)
        self.conn.post(make_head(endpoint), 0, payload, buffers, UNLIMITED)

    def fate(self) -> Future[dict[str, Any]]:
        """Why the connection, which has ended, did so. If the proc died, its agent knows how."""
        with Job.lock:
            if self._fate is None:
                self._fate = self._find_fate()
            return self._fate

    def _find_fate(self) -> Future[dict[str, Any]]:
        outcome = self._ending.wait(0)
        assert outcome is not None
        reason = str(outcome[1], "utf-8", "replace")
        address, site = self.address, self.job.sites.get(self.address.site)
        if outcome[0] == BYE or self._never_started:
            return resolved({"reason": reason, "stopped": reason == STOPPED})
        if {address.node, address.agent and address.agent[0]} & self.job.released:
            return resolved(_SHUT_DOWN)
        if address.agent is not None and not (site and site.lost):
            return _FromAgent(agent_of(address).ask("fate", address.id))
        if obituary := self.job.obituaries.get(address.node):
            reason = obituary() or reason
        return resolved({"reason": site.lost if site and site.lost else reason})

    def error(self, fate: dict[str, Any], name: str = "", rank: int = -1) -> SupervisionError:
        """`name` and `rank` put the error in terms of another actor of the same proc."""
        name, rank = (name, rank) if name else (self.name, self.rank)
        message = f"{_label(name, rank)} is gone: {fate['reason'].rstrip('.')}."
        stopped = bool(fate.get("stopped"))
        error = SupervisionError(with_output(message, () if stopped else fate.get("output", ())))
        error.actor, error.rank, error.stopped = name, None if rank < 0 else rank, stopped
        error.signal, error.exit_code = fate.get("signal"), fate.get("exit_code")
        error.output = fate.get("output", ())
        return error


class _FromAgent(Future[dict[str, "Any"]]):
    """The agent's answer, or else what became of the agent. It never fails."""

    __slots__ = ("_reply",)

    def __init__(self, reply: Reply[dict[str, Any]]) -> None:
        super().__init__()
        self._reply = reply

    def _wait(self, timeout: float | None) -> bool:
        if self._reply._wait(timeout):
            self._take(self._reply)
        return self._done

    def _watch(self) -> None:
        self._reply.add_done_callback(self._take)

    def _take(self, reply: Future[dict[str, Any]]) -> None:
        if reply._error is None:
            self._resolve(reply._value)
        elif isinstance(reply._error, SupervisionError) and reply._error.stopped:
            # The question crossed with the shutdown, which is no failure.
            self._resolve(_SHUT_DOWN)
        else:
            self._resolve({"reason": f"its proc ended with its agent. {reply._error}"})


def link_to(address: Address, inbox: str, name: str, rank: int = -1, is_port: bool = False) -> Link:
    links = job().links
    link = links.get((address.node, inbox))
    if link is None:
        with Job.lock:
            link = links.get((address.node, inbox))
            if link is not None:
                return link
            link = links[address.node, inbox] = Link(address, inbox, name, rank, is_port)
        link.dial()
    return link


def agent_of(address: Address) -> Link:
    assert address.agent is not None
    node, inbox = address.agent
    return link_to(Address(node, node, address.site, None, address.gate), inbox, "The agent")
