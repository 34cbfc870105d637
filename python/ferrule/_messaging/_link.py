"""This process's one connection to an inbox, which is what keeps its messages in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pickle import dumps
from threading import RLock
from typing import Any

from ferrule._errors import SupervisionError, UnreachableError
from ferrule._future import (
    Future,
    deadline_after,
    error_of,
    is_settled,
    resolved,
    set_result,
    time_left,
    wait_all,
    wait_for,
)
from ferrule._messaging._address import Address
from ferrule._messaging._exits import SHUT_DOWN, ExitInfo, label
from ferrule._messaging._job import Job, JobLocal, job
from ferrule._messaging._peers import UNLIMITED, PeerHost, host_table, is_remote, peer_host
from ferrule._messaging._places import KEEPER_INBOX, ask_keeper, find_process
from ferrule._messaging._replies import Reply
from ferrule._messaging._watchdog import watch_reply
from ferrule._native.channel import BYE, REFUSED
from ferrule._serialize import pack_internal
from ferrule._shape import Extent
from ferrule._threads import call_later

#: A message that every actor answers, once it has handled the sender's earlier ones.
PING = "<ping>"
#: Seconds between attempts to watch a receiver whose connection keeps failing.
_REDIAL_PAUSE = 1.0


def make_head(endpoint: str, extent: Extent | None = None, sender: Address | None = None) -> bytes:
    """The part of a message that is the same for all calls of one endpoint of one mesh.

    The receiver unpickles it once, and keeps the result in its dispatch table.
    """
    return dumps((endpoint, extent, sender), 5)


class Link:
    """Get one from `link_to`. `name` and `rank` are what errors call the receiver."""

    def __init__(
        self, address: Address, inbox: str, name: str, rank: int = -1, is_port: bool = False
    ) -> None:
        self.job = job()
        #: The address that was asked for. If it has a keeper, `address` and `inbox` are set to
        #: those of the place's latest process before `located` is done.
        self.place, self.key = address, _key(address, inbox)
        self.address, self.inbox, self.is_port = address, inbox, is_port
        self.located: Future[None] = Future()
        #: The process in which an earlier link found this receiver dead, if one did.
        self.found_dead_in = ""
        self.name, self.rank = name, rank
        #: It queues messages until `dial` has connected it.
        self.conn = self.job.node.connection()
        #: Settled when the connection ends, for any reason.
        self.ended: Future[None] = Future()
        #: Whether any thread has seen that end. A failed call can see it before `ended` is settled.
        self.end_seen = False
        #: Whether a handle should get a new link: this one has failed, and its receiver may live
        #: or be restarted.
        self.broken = False
        #: The process of which the sender has been told that a broadcast to this inbox was lost.
        self.lost_broadcast_in = ""
        #: Whether a broadcast has gone by this link, so that its end may have to be reported.
        self.has_broadcast = False
        #: The counter that `choose` takes ranks from, for each endpoint. It is kept on the link to
        #: a mesh's first actor, so that all handles to that mesh share it.
        self.turns: dict[str, Iterator[int]] = {}
        #: On a link to a proc's control inbox: the actors there that this process supervises.
        self.supervised: set[str] = set()
        self._ending = self.conn.ending()
        self._exit_info: Future[ExitInfo] | None = None
        self._gone: Future[None] | None = None
        self._exit_lock = RLock()
        self._never_started = self._given_up = False

    def __str__(self) -> str:
        return label(self.name, self.rank)

    def dial(self) -> None:
        """Connects now, or once the address's gate is done. It does not block."""
        self.job.callbacks.watch(self._ending, self._on_end)
        gate = self.address.gate
        if gate is None:
            self._locate()
        else:
            gate.add_done_callback(lambda _: self._locate())

    def _locate(self) -> None:
        if self.place.keeper is None:
            self._connect(self.place)
        else:
            found = find_process(self.place, True, link_to)
            found.add_done_callback(lambda _: self._connect(found.get()))

    def dial_through(self, host: PeerHost) -> None:
        host.dial(self.conn, self.address.node, self.inbox, not self.is_port, self.ended)

    def _connect(self, address: Address) -> None:
        here, self.address = self.job, address
        if self.inbox == self.place.id:
            self.inbox = address.id
        if address.gate is not None and (error := error_of(address.gate)):
            self._never_started = True
            self.conn.abort(f"it never started. {error}")
        elif is_remote(address.host_id):
            self.dial_through(peer_host(address.host_id))
        else:
            here.node.dial(self.conn, address.node, self.inbox, here.secret, wait=not self.is_port)
        set_result(self.located, None)

    def _on_end(self) -> None:
        self._note_end()
        set_result(self.ended, None)

    def _note_end(self) -> None:
        self.end_seen = True
        _table.get().remove(self)
        if self.place.keeper is not None and (outcome := self._ending.wait(0)):
            kind, payload, _ = outcome
            self.broken |= kind != BYE or not ExitInfo.from_goodbye(payload).stopped

    def has_ended(self) -> bool:
        """Unlike `ended`, this does not depend on the callback thread having had its turn."""
        return self._ending.wait(0) is not None

    def take_over(self, earlier: Link) -> None:
        """This link replaces one that is broken."""
        self.turns = earlier.turns
        if earlier.is_dead():
            self.found_dead_in = earlier.address.id
            self.lost_broadcast_in = earlier.lost_broadcast_in

    def is_dead(self) -> bool:
        """Whether the receiver has ended, or had and is not yet known to be back."""
        if not self.end_seen:
            is_same = not is_settled(self.located) or self.address.id == self.found_dead_in
            return bool(self.found_dead_in) and is_same
        known = self._exit_info
        return not (known is not None and is_settled(known) and known.get().unreachable)

    def ask(self, endpoint: str, *args: object) -> Reply[Any]:
        """One of the runtime's own calls, which is free of backpressure and the size limit."""
        payload, buffers = pack_internal((args, {}), f"the arguments of {endpoint}")
        ticket = self.conn.call(make_head(endpoint), 0, payload, buffers, UNLIMITED)
        assert ticket is not None
        return Reply(ticket, self, endpoint)

    def ask_watched(self, endpoint: str, *args: object) -> Reply[Any]:
        """Like `ask`, but fails if the receiver's process is silent for `host_timeout`.

        For agents and state actors, which run no user code and so have no excuse.
        """
        reply = self.ask(endpoint, *args)
        process = Address.of_process(self.address.node, self.address.host_id, self.address.gate)

        def ping() -> Future[Any]:
            return control_of(process, self.name).ask(PING)

        watch_reply(reply, self.address.gate, ping, self.give_up)
        return reply

    def tell(self, endpoint: str, *args: object) -> None:
        """Like `ask`, with no reply."""
        payload, buffers = pack_internal((args, {}), f"the arguments of {endpoint}")
        self.conn.post(make_head(endpoint), 0, payload, buffers, UNLIMITED)

    def exit_info(self) -> Future[ExitInfo]:
        """Why the connection ended. Call it only after that. The future never fails."""
        with self._exit_lock:
            if self._exit_info is None:
                self._note_end()
                self._exit_info = self._find_exit_info()
            return self._exit_info

    def when_gone(self) -> Future[None]:
        """Done when the receiver has ended. Unlike `ended`, it outlasts a failed connection."""
        with self._exit_lock:
            gone, is_new = self._gone or Future(), self._gone is None
            self._gone = gone
        if is_new:
            self._watch_until(gone)
        return gone

    def _watch_until(self, gone: Future[None]) -> None:
        def redial() -> None:
            link_to(self.address, self.inbox, self.name, self.rank)._watch_until(gone)

        def explained(exit_info: Future[ExitInfo]) -> None:
            if exit_info.get().unreachable:
                call_later(_REDIAL_PAUSE, redial)
            else:
                set_result(gone, None)

        def ended(_: object) -> None:
            outcome = self._ending.wait(0)
            assert outcome is not None
            if outcome[0] == REFUSED or self._given_up or is_remote(self.address.host_id):
                self.exit_info().add_done_callback(explained)
            else:
                # A Unix socket breaks only with its process, so the agent need not be asked.
                set_result(gone, None)

        self.ended.add_done_callback(ended)

    def _note_if_broken(self, exit_info: ExitInfo) -> None:
        """It runs before any caller can see `exit_info`, so that a retry dials again."""
        if exit_info.unreachable:
            _table.get().remove(self)
            self.broken = True

    def give_up(self, reason: str) -> None:
        """Fails the calls that wait on this link, whose receiver runs but does not answer."""
        self._given_up = True
        self.conn.abort(reason)

    def _find_exit_info(self) -> Future[ExitInfo]:
        def known(exit_info: ExitInfo) -> Future[ExitInfo]:
            self._note_if_broken(exit_info)
            return resolved(exit_info)

        outcome = self._ending.wait(0)
        assert outcome is not None
        kind, payload, _ = outcome
        seen, address, hosts = ExitInfo.from_goodbye(payload), self.address, host_table()
        if kind == BYE or self._never_started:
            return known(seen)
        if kind == REFUSED or self._given_up:
            return known(seen._replace(unreachable=True))
        if hosts.was_shut_down(address):
            return known(SHUT_DOWN)
        if lost := hosts.why_lost(address.host_id):
            return known(ExitInfo(lost, no_path=hosts.never_answered(address.host_id)))
        if address.agent is not None:
            reply = agent_of(address).ask_watched("exit_info", address.id, seen.reason)
            return _FromAgent(reply, self._note_if_broken)
        return known(ExitInfo(hosts.exit_reason(address.node) or seen.reason))


class _FromAgent(Future[ExitInfo]):
    """How a proc ended according to its agent, or else how the agent ended.

    `note` gets the answer before the future is settled with it, even if nobody waits.
    """

    __slots__ = ("_note", "_reply")

    def __init__(self, reply: Future[ExitInfo], note: Callable[[ExitInfo], None]) -> None:
        super().__init__()
        self._reply, self._note = reply, note
        reply.add_done_callback(self._take)

    def _wait(self, timeout: float | None) -> bool:
        if wait_for(self._reply, timeout):
            self._take(self._reply)
        return self._done

    def _take(self, reply: Future[ExitInfo]) -> None:
        error = error_of(reply)
        if error is None:
            exit_info = reply.get()
        elif isinstance(error, SupervisionError) and error.stopped:
            # The agent was shut down while the question was on its way, which is no failure.
            exit_info = SHUT_DOWN
        elif isinstance(error, UnreachableError):
            reason = f"the connection broke, and its agent cannot say why. {error}"
            exit_info = ExitInfo(reason, unreachable=True)
        else:
            exit_info = ExitInfo(f"its proc ended with its agent. {error}")
        self._note(exit_info)
        set_result(self, exit_info)


class _LinkTable:
    """The links that have not ended, by node and inbox. Reading `links` needs no lock."""

    def __init__(self, _: Job) -> None:
        self.links: dict[tuple[str, str], Link] = {}
        self.lock = RLock()

    def remove(self, link: Link) -> None:
        with self.lock:
            if self.links.get(link.key) is link:
                del self.links[link.key]


_table = JobLocal(_LinkTable)


def _key(address: Address, inbox: str) -> tuple[str, str]:
    if address.keeper is None:
        return address.node, inbox
    return f"place {address.place_id}", "" if inbox == address.id else inbox


def link_to(address: Address, inbox: str, name: str, rank: int = -1, is_port: bool = False) -> Link:
    """The link to an inbox, dialed now if there is none or the last one has ended."""
    if address.keeper is not None and address.place_id == (here := job().address).place_id:
        # One link for all that a proc sends to its own actors, which keeps that in order.
        address, inbox = here, here.id if inbox == address.id else inbox
    table, key = _table.get(), _key(address, inbox)
    link = table.links.get(key)
    if link is None:
        fresh = None
        try:
            with table.lock:
                link = table.links.get(key)
                if link is None:
                    link = fresh = table.links[key] = Link(address, inbox, name, rank, is_port)
            if fresh is not None:
                fresh.dial()
        except BaseException:
            # After Ctrl-C, later calls must not wait on a link that was never dialed.
            if fresh is not None:
                table.remove(fresh)
                fresh.conn.abort("connecting to it was interrupted")
            raise
    return link


def open_links() -> list[Link]:
    return list(_table.get().links.values())


def control_of(proc: Address, name: str, rank: int = -1) -> Link:
    """The link to a proc's control service. `name` and `rank` are what errors call the proc."""
    return link_to(proc, proc.id, name, rank)


def keeper_of(place: Address) -> Link:
    """The link to the service that restarts a proc."""
    assert place.keeper is not None
    return link_to(place.keeper, KEEPER_INBOX, "The procs' spawner")


def latest_process(proc: Address) -> Future[Address]:
    """The process that fills a place now, or did so last. The future never fails."""
    return resolved(proc) if proc.keeper is None else find_process(proc, False, link_to)


def latest_processes(procs: Sequence[Address]) -> list[Address]:
    """The same for the procs of one mesh. It blocks, unless this process spawned them."""
    keeper = procs[0].keeper
    if keeper is None or keeper.id == job().address.id:
        return [latest_process(proc).get() for proc in procs]
    return ask_keeper(procs, False, link_to).get()


def deliver_queued(timeout: float) -> list[str]:
    """Before this process ends: hands over all that it has sent. Describes what it could not.

    A receiver that is busy is asked to take its messages into memory.
    """
    deadline = deadline_after(timeout)
    while (behind := [link for link in open_links() if link.conn.queued]) and time_left(deadline):
        asked = [control_of(ln.address, ln.name).ask("read_ahead", ln.inbox) for ln in behind]
        wait_all(asked, min(time_left(deadline), 0.1))
        job().node.drain(0.002)
    return [f"{link.conn.queued} bytes for {link} were not delivered" for link in behind]


def agent_of(proc: Address) -> Link:
    """The link to the agent that started a proc."""
    assert proc.agent is not None
    node, inbox = proc.agent
    return link_to(Address.of_process(node, proc.host_id, proc.gate), inbox, "The agent")
