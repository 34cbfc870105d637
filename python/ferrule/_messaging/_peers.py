"""Other hosts: which of a host's addresses works from here, and whether it still lives.

One connection to each host carries nothing but heartbeats, which native threads send and check.
So neither a busy actor, nor one that holds the GIL, nor a full socket looks like a lost host.
"""

from __future__ import annotations

from collections.abc import Callable
from threading import RLock
from time import monotonic

from ferrule._future import (
    Future,
    is_settled,
    set_exception,
    set_result,
    succeeded,
    wait_all,
    wait_for,
)
from ferrule._messaging._address import Address, Route, forget_route, route_to, set_route
from ferrule._messaging._job import Job, JobLocal, job
from ferrule._messaging._network import format_address
from ferrule._messaging._settings import HOST_TIMEOUT
from ferrule._native.channel import REFUSED, REPLY, Conn, Ticket

#: As the limit of `Conn.call` or `Conn.post`: queue the message, however much is queued.
UNLIMITED = (1 << 63) - 1
#: Hosts whose end is remembered, at about 1 KiB each. A call to one that ended earlier still
#: fails, with a vaguer reason.
_MAX_ENDED_HOSTS = 4096


def _outcome(ticket: Ticket) -> tuple[int, str]:
    """A settled ticket's kind, and its payload as text."""
    outcome = ticket.wait(0)
    assert outcome is not None
    kind, payload, _ = outcome
    return kind, str(payload, "utf-8", "replace")


class PeerHost:
    """Tries all of a host's addresses at once, and keeps the first that proves the key.

    `inbox` is told on that host when the heartbeats begin and end. `label` names it in errors.
    """

    def __init__(
        self, host_id: str, route: Route, secret: bytes, inbox: str = "", label: str = ""
    ) -> None:
        self._job, self._host_id, self._secret = job(), host_id, secret
        self._label = f"its host {label}".rstrip()
        #: The address that works. It fails if none does.
        self.reached: Future[tuple[str, int]] = Future()
        #: Why the host counts as lost, once it does. That is final.
        self.lost = ""
        #: Whether every address answered with a refusal, such as for the wrong key.
        self.refused = True
        #: Each address that did, and why.
        self.refusals: list[str] = []
        self._conns: set[Conn] = set()
        self._lock = RLock()
        self._failures: list[str] = []
        self._probes = [self._job.node.connection() for _ in route]
        for conn, address in zip(self._probes, route, strict=True):
            self._probe(conn, address, inbox)

    def _probe(self, conn: Conn, address: tuple[str, int], inbox: str) -> None:
        answer = conn.call(b"", 0, b"", None, UNLIMITED)
        assert answer is not None
        self._job.callbacks.watch(answer, lambda: self._probed(conn, address, *_outcome(answer)))
        timeout = HOST_TIMEOUT.get()
        self._job.node.dial(
            conn, self._host_id, inbox, self._secret, address=address, heartbeat=timeout
        )

    def _probed(self, conn: Conn, address: tuple[str, int], kind: int, reason: str) -> None:
        if is_settled(self.reached):
            return
        self.refused &= kind == REFUSED
        if kind != REPLY:
            where = format_address(address)
            is_named = len(self._probes) == 1 and where in self._label.split()
            self._failures.append(reason if is_named else f"{where}: {reason}")
            if kind == REFUSED:
                self.refusals.append(f"{where}: {reason}")
            if len(self._failures) == len(self._probes):
                self._lose(f"{self._label} cannot be reached ({'; '.join(self._failures)})")
            return
        for other in self._probes:
            if other is not conn:
                other.abort("another address answered first")
        ending = conn.ending()
        where = format_address(address)
        name = self._label if where in self._label.split() else f"{self._label} ({where})"
        lost = f"{name} is lost: "
        self._job.callbacks.watch(ending, lambda: self._lose(lost + _outcome(ending)[1]))
        set_result(self.reached, address)

    def _lose(self, reason: str) -> None:
        with self._lock:
            self.lost, conns, self._conns = reason, self._conns, set()
            # A lost host stays in the `HostTable`, so its probes and their buffers are freed here.
            self._probes = []
        host_table().note_lost(self._host_id, self)
        if not is_settled(self.reached):
            set_exception(self.reached, ConnectionError(reason))
        for conn in conns:
            conn.abort(reason)

    def wait(self) -> str | None:
        """Blocks until the host is reached or lost. Returns the IP address that works, if any."""
        wait_for(self.reached)
        return None if self.lost else self.reached.get()[0]

    def probe(self, node: str) -> PeerHost:
        """Once the host is reached: tries one process there in the same way."""
        return PeerHost(node, (self.reached.get(),), self._secret)

    def close(self) -> None:
        for conn in self._probes:
            conn.abort("this process let go of it")

    def dial(self, conn: Conn, node: str, inbox: str, wait: bool, ended: Future[None]) -> None:
        """Connects `conn` once the host is reached, and until `ended` aborts it if that is lost.

        With `wait`, the connection waits for an inbox that is not open yet.
        """

        def connect(reached: Future[tuple[str, int]]) -> None:
            with self._lock:
                if self.lost:
                    conn.abort(self.lost)
                    return
                self._conns.add(conn)
            ended.add_done_callback(lambda _: self._conns.discard(conn))
            self._job.node.dial(conn, node, inbox, self._secret, wait=wait, address=reached.get())

        self.reached.add_done_callback(connect)


class HostTable:
    """What this process knows of other hosts and of agents, including how they ended."""

    def __init__(self, owner: Job) -> None:
        self._secret = owner.secret
        self._foreign_secrets: dict[str, bytes] = {}
        self._peers: dict[str, PeerHost] = {}
        self._exit_reasons: dict[str, Callable[[], str]] = {}
        #: The hosts that have ended, oldest first, and whether this process shut each down.
        self._ended: dict[str, bool] = {}
        self._lock = RLock()

    def peer(self, host_id: str) -> PeerHost:
        with self._lock:
            if host_id not in self._peers:
                secret = self._foreign_secrets.get(host_id, self._secret)
                self._peers[host_id] = PeerHost(host_id, route_to(host_id), secret)
            return self._peers[host_id]

    def add_peer(self, host_id: str, peer: PeerHost, route: Route) -> None:
        with self._lock:
            self._peers[host_id] = peer
            set_route(host_id, route)

    def add_foreign(self, host_id: str, route: Route, secret: bytes) -> None:
        """A host of another job, which has its own key. If it was lost, it is tried again."""
        with self._lock:
            self._foreign_secrets[host_id] = secret
            set_route(host_id, route)
            if self.why_lost(host_id):
                del self._peers[host_id]
                self._ended.pop(host_id, None)

    def why_lost(self, host_id: str) -> str:
        peer = self._peers.get(host_id)
        return peer.lost if peer else ""

    def never_answered(self, host_id: str) -> bool:
        peer = self._peers.get(host_id)
        return peer is not None and not succeeded(peer.reached)

    def add_child(self, node: str, exit_reason: Callable[[], str]) -> None:
        """For an agent that this process started, and so can wait for."""
        self._exit_reasons[node] = exit_reason

    def exit_reason(self, node: str) -> str:
        find = self._exit_reasons.get(node)
        return find() if find else ""

    def was_shut_down(self, address: Address) -> bool:
        """Whether this process shut down that agent, or that proc's agent."""
        return self._ended.get(address.agent[0] if address.agent else address.node, False)

    def note_shut_down(self, agent_node: str) -> None:
        self._note_ended(agent_node, True)

    def note_lost(self, host_id: str, peer: PeerHost) -> None:
        if self._peers.get(host_id) is peer:
            self._note_ended(host_id, False)

    def _note_ended(self, name: str, shut_down: bool) -> None:
        with self._lock:
            self._ended[name] = shut_down or self._ended.get(name, False)
            while len(self._ended) > _MAX_ENDED_HOSTS:
                oldest = next(iter(self._ended))
                for table in (self._ended, self._exit_reasons, self._peers):
                    table.pop(oldest, None)
                forget_route(oldest)


host_table = JobLocal(HostTable).get


def peer_host(host_id: str) -> PeerHost:
    return host_table().peer(host_id)


def is_remote(host_id: str) -> bool:
    """Whether that host is reached over TCP, rather than by Unix sockets."""
    return host_id != job().address.host_id and bool(route_to(host_id))


def working_addresses(hosts: list[tuple[str, Route]]) -> list[list[str]]:
    """For each host id and route, the IP addresses at which that host answers.

    An address that drops packets never refuses. So once every host has answered somewhere, the
    other addresses get only as long again, and a little more.
    """
    start, secret = monotonic(), job().secret
    fastest = [PeerHost(host_id, route, secret) for host_id, route in hosts]
    each = [[PeerHost(host_id, (one,), secret) for one in route] for host_id, route in hosts]
    singles = [peer for peers in each for peer in peers]
    wait_all(peer.reached for peer in fastest)
    wait_all((peer.reached for peer in singles), monotonic() - start + 0.05)
    found = [[p.reached.get()[0] for p in peers if succeeded(p.reached)] for peers in each]
    for peer in (*fastest, *singles):
        peer.close()
    return found
