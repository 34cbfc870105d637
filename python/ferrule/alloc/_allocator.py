"""What an allocator must do, and the life of an allocation in the client."""

from __future__ import annotations

import sys
from _thread import allocate_lock

from ferrule._errors import AllocationError, SupervisionError
from ferrule.actor._host_mesh import Host, HostMesh
from ferrule.actor._job import Address, job, new_id, start_thread
from ferrule.actor._link import Link, link_to
from ferrule.actor._proc_mesh import flush_output
from ferrule.actor._replies import gather
from ferrule.actor._stopping import PING, STOP, flush_messages, settle

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from ferrule._future import Future
    from ferrule._shape import Extent
    from ferrule.actor._job import Gate

#: What an agent may take to stop its procs, beyond the time that they are given.
_AGENT_SLACK = 10.0


class Placement:
    """The hosts of one allocation, each with an agent.

    Hosts that take a while share a `gate`, which holds back all use of them. `bring_up` then runs
    on a thread of its own, and the gate opens once the state actor has started too.
    """

    def __init__(self, extent: Extent, hosts: Sequence[Host], gate: Gate | None = None) -> None:
        self.extent, self.hosts, self.gate = extent, hosts, gate

    def bring_up(self) -> None:
        """Blocks until every agent answers."""

    def release(self) -> None:
        """Ends the agents and gives the hosts back. It may come at any time, and twice."""

    def is_lost(self) -> bool:
        """Whether every agent is known to have ended, which a call can learn before its link."""
        return False


class Allocator:
    """A way to get hosts, and its own way to start their state actor."""

    def allocate(self) -> HostMesh:
        """Returns at once. The mesh's `initialized` is done when the hosts are ready."""
        placement = self.start_hosts()
        return HostMesh(placement.extent, placement.hosts, Allocation(self, placement))

    def start_hosts(self) -> Placement:
        raise NotImplementedError

    def start_state_actor(self, agents: Sequence[Link]) -> tuple[Address, str]:
        """Starts the state actor, and returns its process and inbox. No proc has started yet."""
        raise NotImplementedError


def state_actor_here() -> tuple[Address, str]:
    from ferrule.alloc._state import StateActor

    proc, inbox = job().proc, new_id()
    assert proc is not None
    proc.start_service(inbox, "state", StateActor)
    return proc.address, inbox


def state_actor_beside(agent: Link) -> tuple[Address, str]:
    inbox = new_id()
    agent.tell("start_state_actor", inbox)
    return _ungated(agent.address), inbox


def _ungated(address: Address) -> Address:
    return Address(address.id, address.node, address.site, None)


def _show(stream: int, text: str) -> None:
    file = sys.stderr if stream == 2 else sys.stdout
    try:
        try:
            file.write(text)
        except UnicodeEncodeError:
            file.write(text.encode("ascii", "backslashreplace").decode())
        file.flush()
    except (OSError, ValueError, AttributeError):
        # Closed, or a broken pipe. The procs must not stall for it, and logs() has the lines.
        pass


class Allocation:
    def __init__(self, allocator: Allocator, placement: Placement) -> None:
        self.job, self.hosts = job(), placement.hosts
        self._allocator, self._placement = allocator, placement
        self._closing = allocate_lock()
        self._closed = False
        self._state: Link | None = None
        self.job.closers.append(self.close)
        self._agents = [host.link() for host in self.hosts]
        if placement.gate is None:
            state = self._wire(self._agents)
            start_thread("output", lambda: self._print_output(state))
        else:
            start_thread("output", self._bring_up)

    def _wire(self, agents: Sequence[Link]) -> tuple[Address, str]:
        state = self._allocator.start_state_actor(agents)
        for agent in agents:
            agent.tell("use_state_actor", *state)
        return state

    def _bring_up(self) -> None:
        gate = self._placement.gate
        assert gate is not None
        # The usual links wait at the gate, and may already hold requests for procs.
        agents = [
            Link(_ungated(host.address), host.inbox, "The agent", -1, False) for host in self.hosts
        ]
        try:
            self._placement.bring_up()
            for agent in agents:
                agent.dial()
            state = self._wire(agents)
            gather([agent.ask(PING) for agent in agents], list).get()
            link_to(*state, "The state actor").ask(PING).get()
        except Exception as error:
            self._placement.release()
            known = isinstance(error, AllocationError)
            gate._fail(error if known else AllocationError(f"The allocation failed: {error}"))
            return
        finally:
            for agent in agents:
                agent.conn.abort("it was only for the start")
        gate._resolve(None)
        self._print_output(state)

    def _print_output(self, state: tuple[Address, str]) -> None:
        while True:
            link = self._state = link_to(*state, "The state actor")
            for agent in self._agents[1:]:
                self._keep_in_touch(agent, link)
            self._print_from(link)
            lost = link.address.node
            living = [a for a in self._agents if not a.ended._done and a.address.node != lost]
            if self._closed or not living or len(self.hosts) == 1:
                return
            # Its host is lost. The others carry on, with a new state actor on one of them.
            state = self._wire(living)

    def _print_from(self, state: Link) -> None:
        from time import sleep

        while not self._closed:
            try:
                chunks, pause = state.ask("pull").get()
            except SupervisionError:
                return
            for stream, text in chunks:
                _show(stream, text)
            if pause:
                sleep(pause)

    def _keep_in_touch(self, agent: Link, state: Link) -> None:
        """A host may be cut off from the state actor while the client reaches both. Its procs
        would stall on their output, so it gets a state actor of its own."""

        def pinged(ping: Future[None]) -> None:
            if ping._error is None and not self._closed:
                own = link_to(*self._wire([agent]), "The state actor")
                start_thread("output", lambda: self._print_from(own))

        def reported(report: Future[None]) -> None:
            if report._error is None:
                state.ask(PING).add_done_callback(pinged)

        agent.ask("state_actor_lost", state.address, state.inbox).add_done_callback(reported)

    def is_lost(self) -> bool:
        return self._placement.is_lost() or all(agent.ended._done for agent in self._agents)

    def close(self, grace: float) -> None:
        with self._closing:
            if self._closed:
                return
            gate = self._placement.gate
            try:
                if gate is None or (gate._done and gate._error is None):
                    self._stop_procs(grace)
            finally:
                self._closed = True
                if gate is None or gate._error is None:
                    for agent in (host.address.node for host in self.hosts if not host.threads):
                        self.job.released.add(agent)
                        self.job.note_ended_host(agent)
                if self._state is not None and self._state.address.node == self.job.address.node:
                    self._state.tell(STOP)
                self._placement.release()
                if self.close in self.job.closers:
                    self.job.closers.remove(self.close)

    def _stop_procs(self, grace: float) -> None:
        ours = {(host.address.node, host.inbox) for host in self.hosts}
        left = flush_messages(lambda address: address.agent in ours, grace)()
        # The client's own procs go first: their actors stop the procs that they spawned.
        for owner in (self.job.address.id, None):
            stopping = [agent.ask("stop_all", owner, left) for agent in self._agents]
            settle(stopping, left + _AGENT_SLACK)
        if all(reply._done for reply in stopping):
            flush_output(self._agents)
