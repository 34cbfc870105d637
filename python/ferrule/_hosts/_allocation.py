"""The life of an allocation in the client: bringing it up, printing its output, and closing it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from threading import Lock
from time import sleep
from typing import NamedTuple

from ferrule._errors import AllocationError, SupervisionError, UnreachableError
from ferrule._future import (
    Future,
    error_of,
    is_settled,
    set_exception,
    set_result,
    succeeded,
    wait_all,
    wait_for,
)
from ferrule._hosts._keeper import retire_places
from ferrule._hosts._launch import AGENT_INBOX
from ferrule._hosts._notebook import flush_after_notebook_cells
from ferrule._hosts._requests import Host, flush_output
from ferrule._hosts.logs import StateActor
from ferrule._messaging import (
    PING,
    SEEDS,
    Address,
    Gate,
    Link,
    Member,
    control_of,
    gather,
    host_table,
    is_remote,
    job,
    known_members,
    link_to,
    new_id,
    set_members,
)
from ferrule._runtime import STOP, flush_messages, main_proc, recorder, warn_of_losses
from ferrule._shape import Extent
from ferrule._text import complain, report_error
from ferrule._threads import start_thread

#: Seconds that an agent may take to stop its procs, beyond their grace period.
_AGENT_SLACK = 10.0
_REDIAL_PAUSE = 0.2


class Placement:
    """The hosts of one allocation, each with an agent. `Allocator.start_hosts` returns one.

    Args:
        extent: The dimensions of the host mesh.
        hosts: Where each agent is.
        gate: For hosts that take a while: it holds back all use of them. `bring_up` then runs on a
            thread of its own, and the gate opens once the state actor has started too.
    """

    def __init__(self, extent: Extent, hosts: Sequence[Host], gate: Gate | None = None) -> None:
        self.extent, self.hosts, self.gate = extent, hosts, gate

    def bring_up(self) -> None:
        """Blocks until every agent answers.

        Raises:
            AllocationError: A host could not start.
        """

    def release(self) -> None:
        """Ends the agents and gives the hosts back. It may come at any time, and twice."""

    def is_lost(self) -> bool:
        """Checks on the agents, whose end a call can learn of before their links do.

        Returns:
            Whether every agent is known to have ended.
        """
        return False


class StateActorAddress(NamedTuple):
    process: Address
    inbox: str


def state_actor_here() -> StateActorAddress:
    """Starts a state actor in this process."""
    inbox = new_id()
    main_proc().start_service(inbox, "state", StateActor)
    return StateActorAddress(job().address, inbox)


def state_actor_beside(agent: Link) -> StateActorAddress:
    """Starts a state actor in an agent's process."""
    inbox = new_id()
    agent.tell("start_state_actor", inbox)
    return StateActorAddress(_ungated(agent.address), inbox)


def _ungated(address: Address) -> Address:
    return Address(*address.fields())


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
    except BaseException as error:
        complain(f"ferrule: cannot show the procs' output ({error!r}). It was:\n{text.rstrip()}")


class Allocation:
    """Hosts that this process holds. One thread, `ferrule-output`, starts them and prints."""

    def __init__(
        self,
        placement: Placement,
        start_state_actor: Callable[[Sequence[Link]], tuple[Address, str]],
    ) -> None:
        self.job, self.hosts = job(), placement.hosts
        self._placement, self._start_state_actor = placement, start_state_actor
        self._closing = Lock()
        self._closed = False
        self._state: Link | None = None
        self._links = [host.link() for host in self.hosts]
        self.job.at_exit(self.close)
        if self.job.address.agent is None:
            self.job.stop_on_sigterm()
        flush_after_notebook_cells(self._flush_output)
        if placement.gate is None:
            state = self._new_state_actor(self._agents)
            self._make_known(self.hosts)
            start_thread("output", lambda: self._print_output(state))
        else:
            start_thread("output", self._bring_up)

    @property
    def _agents(self) -> list[Link]:
        """Kept after they end, so that a lost host is not dialed again. A broken link is."""
        if any(link.broken for link in self._links):
            self._links = [host.link() for host in self.hosts]
        return self._links

    def _make_known(self, hosts: Sequence[Host]) -> None:
        """Lets a command on any host find this process's agents, without this process's help."""
        source, here = self.hosts[0].address.node + self.hosts[0].inbox, self.job.address
        set_members(source, [Member(_ungated(host.address), host.inbox) for host in hosts])
        agents = [member for member in known_members() if member.agent == AGENT_INBOX]
        remote = [agent for agent in agents if is_remote(agent.address.host_id)]
        # A proc's agent lists the proc, so it need not be named.
        everyone = agents if here.agent else [Member(here), *agents]
        for index, agent in enumerate(remote):
            known = everyone if index < SEEDS else remote[:SEEDS]
            control_of(agent.address, "The agent").tell("introduce", here.id, known)

    def _flush_output(self) -> None:
        gate = self._placement.gate
        if not self._closed and (gate is None or succeeded(gate)):
            flush_output(self._agents)

    def _new_state_actor(self, agents: Sequence[Link]) -> tuple[Address, str]:
        state = self._start_state_actor(agents)
        for agent in agents:
            agent.tell("use_state_actor", *state)
        return state

    def _bring_up(self) -> None:
        gate = self._placement.gate
        assert gate is not None
        # The usual links wait at the gate, and may already hold requests for procs.
        agents = [Link(_ungated(host.address), host.inbox, "The agent") for host in self.hosts]
        try:
            self._placement.bring_up()
            for agent in agents:
                agent.dial()
            state = self._new_state_actor(agents)
            gather([agent.ask(PING) for agent in agents], list).get()
            link_to(*state, "The state actor").ask(PING).get()
        except Exception as error:
            self._placement.release()
            known = isinstance(error, AllocationError)
            set_exception(
                gate, error if known else AllocationError(f"The allocation failed: {error}")
            )
            return
        finally:
            for agent in agents:
                agent.conn.abort("it was only for the start")
        self._make_known(self.hosts)
        set_result(gate, None)
        self._print_output(state)

    def _print_output(self, state: tuple[Address, str]) -> None:
        while True:
            link = self._state = link_to(*state, "The state actor")
            for agent in self._agents[1:]:
                self._watch_for_partition(agent, link)
            self._print_from(link)
            if self._closed:
                return
            # The state actor has ended, most likely with its host. Another takes its place.
            beside = [a for a in self._agents if a.address.node == link.address.node]
            lost = [a for a in beside if a.ask_watched(PING).exception() is not None]
            living = [a for a in self._agents if not is_settled(a.ended) and a not in lost]
            if self._closed or not living:
                return
            state = self._new_state_actor(living)

    def _print_from(self, state: Link) -> None:
        while not self._closed:
            try:
                chunks, pause = state.ask("pull").get()
            except UnreachableError:
                # It was suspended for a while, say. It still has the output.
                sleep(_REDIAL_PAUSE)
                state = link_to(state.address, state.inbox, state.name)
                continue
            except SupervisionError:
                return
            except Exception as error:
                report_error("fetching the procs' output", error)
                sleep(_REDIAL_PAUSE)
                continue
            for stream, text in chunks:
                _show(stream, text)
            if pause:
                sleep(pause)

    def _watch_for_partition(self, agent: Link, state: Link) -> None:
        """Gives a host its own state actor if it loses the shared one, which still runs.

        Its procs would otherwise stall on their output.
        """

        def pinged(ping: Future[None]) -> None:
            if error_of(ping) is None and not self._closed:
                own = link_to(*self._new_state_actor([agent]), "The state actor")
                start_thread("output", lambda: self._print_from(own))

        def reported(report: Future[None]) -> None:
            if error_of(report) is None:
                state.ask(PING).add_done_callback(pinged)

        agent.ask("state_actor_lost", state.address, state.inbox).add_done_callback(reported)

    def is_lost(self) -> bool:
        return self._placement.is_lost() or all(is_settled(agent.ended) for agent in self._agents)

    def close(self, grace: float) -> None:
        with self._closing:
            if self._closed:
                return
            gate = self._placement.gate
            try:
                wait_for(retire_places({host.address.node for host in self.hosts}), _AGENT_SLACK)
                if gate is None or succeeded(gate):
                    self._stop_procs(grace)
                    recorder().collect_from(self._agents)
            finally:
                self._closed = True
                self._make_known(())
                if gate is None or error_of(gate) is None:
                    for agent in (host.address.node for host in self.hosts if not host.threads):
                        host_table().note_shut_down(agent)
                if self._state is not None and self._state.address.node == self.job.address.node:
                    self._state.tell(STOP)
                self._placement.release()
                self.job.cancel_at_exit(self.close)

    def _stop_procs(self, grace: float) -> None:
        ours = {(host.address.node, host.inbox) for host in self.hosts}
        left, waited = flush_messages(lambda address: address.agent in ours, grace)()
        # The client's own procs go first: their actors stop the procs that they spawned.
        losses: list[str] = []
        for owner in (self.job.address.id, None):
            stopping = [agent.ask("stop_all", owner, left, waited) for agent in self._agents]
            wait_all(stopping, left + _AGENT_SLACK)
            losses += [loss for reply in filter(succeeded, stopping) for loss in reply.get()]
            if not all(map(is_settled, stopping)):
                losses.append("an agent did not answer, so its procs are killed")
        if all(is_settled(reply) for reply in stopping):
            flush_output(self._agents)
        warn_of_losses(losses)
