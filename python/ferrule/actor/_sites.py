"""Other hosts: which of a host's addresses works from here, and whether it still lives.

One connection to each host carries nothing but heartbeats, which native threads send and judge.
So neither a busy actor, nor one that holds the GIL, nor a full socket looks like a lost host.
"""

from __future__ import annotations

from time import monotonic

from ferrule._future import Future
from ferrule._native.channel import REPLY
from ferrule.actor._job import Job, job
from ferrule.actor._link import UNLIMITED
from ferrule.actor._settings import HOST_TIMEOUT
from ferrule.actor._stopping import settle

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ferrule._native.channel import Conn, Ticket
    from ferrule.actor._job import Route
    from ferrule.actor._link import Link


def spell(address: tuple[str, int]) -> str:
    ip, port = address
    return f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"


def _reason(ticket: Ticket) -> str | None:
    outcome = ticket.wait(0)
    assert outcome is not None
    return None if outcome[0] == REPLY else str(outcome[1], "utf-8", "replace")


class Site:
    """Tries all addresses at once, and keeps the first at which a holder of the key answers."""

    def __init__(
        self, name: str, route: Route, secret: bytes, inbox: str = "", label: str = ""
    ) -> None:
        self._job, self._name, self._secret = job(), name, secret
        self._host = f"its host {label}".rstrip()
        #: The address that works.
        self.reached: Future[tuple[str, int]] = Future()
        #: Why the host counts as lost, once it does. That is final.
        self.lost = ""
        self._links: set[Link] = set()
        self._refusals: list[str] = []
        self._probes = [self._job.node.connection() for _ in route]
        for conn, address in zip(self._probes, route, strict=True):
            self._probe(conn, address, inbox)

    def _probe(self, conn: Conn, address: tuple[str, int], inbox: str) -> None:
        answer = conn.call(b"", 0, b"", None, UNLIMITED)
        assert answer is not None
        self._job.watch(answer, lambda: self._probed(conn, address, _reason(answer)))
        pulse = HOST_TIMEOUT.get()
        self._job.node.dial(conn, self._name, inbox, self._secret, address=address, pulse=pulse)

    def _probed(self, conn: Conn, address: tuple[str, int], refusal: str | None) -> None:
        if self.reached._done:
            return
        if refusal is not None:
            self._refusals.append(f"{spell(address)}: {refusal}")
            if len(self._refusals) == len(self._probes):
                self._lose(f"{self._host} cannot be reached ({'; '.join(self._refusals)})")
            return
        for other in self._probes:
            if other is not conn:
                other.abort("another address answered first")
        ending = conn.ending()
        lost = f"{self._host} ({spell(address)}) is lost: "
        self._job.watch(ending, lambda: self._lose(f"{lost}{_reason(ending)}"))
        self.reached._resolve(address)

    def _lose(self, reason: str) -> None:
        with Job.lock:
            self.lost, links, self._links = reason, self._links, set()
            # The site is remembered, and a connection keeps its buffers.
            self._probes = []
            if self._job.sites.get(self._name) is self:
                self._job.note_ended_host(self._name)
        if not self.reached._done:
            self.reached._fail(ConnectionError(reason))
        for link in links:
            link.conn.abort(reason)

    def close(self) -> None:
        for conn in self._probes:
            conn.abort("this process let go of it")

    def dial(self, link: Link) -> None:
        def connect(reached: Future[tuple[str, int]]) -> None:
            with Job.lock:
                if self.lost:
                    link.conn.abort(self.lost)
                    return
                self._links.add(link)
            link.ended.add_done_callback(lambda _: self._links.discard(link))
            self._job.node.dial(
                link.conn,
                link.address.node,
                link.inbox,
                self._secret,
                wait=not link.is_port,
                address=reached._value,
            )

        self.reached.add_done_callback(connect)


def answering(hosts: list[tuple[str, Route]]) -> list[list[str]]:
    """For each host, the addresses at which it answers. Once one has, the others get as long
    again and a little more, since an address that drops packets never refuses."""
    start = monotonic()
    trials = [
        (Site(name, route, job().secret), [Site(name, (one,), job().secret) for one in route])
        for name, route in hosts
    ]
    settle([first.reached for first, _ in trials], None)
    settle([site.reached for _, sites in trials for site in sites], monotonic() - start + 0.05)
    reached = [[site.reached for site in sites] for _, sites in trials]
    found = [[r._value[0] for r in each if r._done and r._error is None] for each in reached]
    for first, sites in trials:
        for site in (first, *sites):
            site.close()
    return found


def site_of(name: str) -> Site:
    here = job()
    with Job.lock:
        if name not in here.sites:
            here.sites[name] = Site(name, here.routes[name], here.secret)
        return here.sites[name]
