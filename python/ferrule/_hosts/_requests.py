"""What a spawner asks of agents and of the state actor. `HostMesh` and `ProcMesh` call these."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ferrule._errors import FerruleValueError, SupervisionError, UnreachableError
from ferrule._future import Future, error_of, is_settled, succeeded, wait_all, wait_for
from ferrule._hosts._environment import ProcOverrides, SpawnEnvironment
from ferrule._messaging import (
    Address,
    Gate,
    Link,
    agent_of,
    control_of,
    current_proc,
    keeper_of,
    latest_processes,
    link_to,
    new_id,
    newest,
    open_links,
)
from ferrule._runtime import (
    ACTIVITY_TIMEOUT,
    MeshStatus,
    ProcStatus,
    flush_messages,
    interpret_activity,
    warn_of_losses,
)
from ferrule._shape import Extent, Point
from ferrule._threads import in_thread


class Host:
    """Where a host's agent is. With `threads`, its procs are threads of the agent's process."""

    def __init__(self, address: Address, inbox: str, threads: bool = False) -> None:
        self.address, self.inbox, self.threads = address, inbox, threads

    def link(self) -> Link:
        return link_to(self.address, self.inbox, "The agent")


def start_procs(
    host: Host,
    name: str,
    extent: Extent,
    ranks: range,
    overrides: Mapping[int, ProcOverrides],
    environment: SpawnEnvironment,
) -> list[Address]:
    """Asks a host for the procs of these ranks. Their addresses' gate is done when it has them."""
    agent, host_gate = host.address, host.address.gate

    def why() -> str:
        waits_for_host = host_gate is not None and not is_settled(host_gate)
        return host_gate.why() if host_gate and waits_for_host else "its agent is starting it"

    points = {new_id(): Point(rank, extent) for rank in ranks}
    own = {id: overrides[point.rank] for id, point in points.items() if point.rank in overrides}
    if own and host.threads:
        raise FerruleValueError(
            "These procs would be threads, which share one environment and one Python. Use "
            "this_host().spawn_procs()."
        )
    owner = current_proc().address
    gate = Gate(why, host.link().ask_watched("spawn", points, name, owner, environment, own))
    parent = agent.node, host.inbox
    return [
        Address(id, agent.node if host.threads else id, agent.host_id, parent, gate)
        for id in points
    ]


def check_spawned(procs: Iterable[Address], action: str) -> None:
    if any(proc.agent is None for proc in procs):
        raise FerruleValueError(
            f"{action} is for procs from spawn_procs(). This one was started otherwise."
        )


def by_agent(procs: Iterable[Address]) -> dict[Link, list[str]]:
    """The procs' ids, grouped by the agent that started them."""
    groups: dict[Link, list[str]] = {}
    agents: dict[object, Link] = {}
    for proc in procs:
        if proc.agent not in agents:
            agents[proc.agent] = agent_of(proc)
        groups.setdefault(agents[proc.agent], []).append(proc.id)
    return groups


def stop_procs(procs: Sequence[Address], grace: float) -> Future[None]:
    """Done when the procs are gone, and their output has been shown."""
    check_spawned(procs, "stop()")
    ids = {proc.place_id for proc in procs}
    flushed = flush_messages(lambda address: address.place_id in ids, grace)
    retired = keeper_of(procs[0]).ask_watched("retire", list(ids)) if procs[0].keeper else None

    def stop() -> None:
        # Without its keeper a proc has ended, or is about to.
        latest = retired.get() if retired and not retired.exception() else {}
        agents = by_agent(newest(procs, latest))
        times = flushed()
        stopping = [agent.ask_watched("stop_procs", ids, *times) for agent, ids in agents.items()]
        wait_all(stopping)
        for reply in stopping:
            # If an agent is gone, so are its procs. One that is only silent has stopped none.
            if isinstance(error := error_of(reply), UnreachableError):
                raise error
        flush_output(list(agents))
        warn_of_losses([loss for reply in filter(succeeded, stopping) for loss in reply.get()])

    return in_thread("stop", stop)


def ask_state(agents: Sequence[Link], endpoint: str, *args: object) -> Any:
    """Asks the state actor, once the agents have passed on all that they have.

    If its host is lost, the client starts another and the agents learn of that, so try again.
    """
    for attempts_left in (2, 1, 0):
        synced = [agent.ask_watched("sync") for agent in agents]
        wait_all(synced)
        address, inbox = next(filter(succeeded, synced), synced[0]).get()
        try:
            return link_to(address, inbox, "The state actor").ask_watched(endpoint, *args).get()
        except SupervisionError as error:
            if not attempts_left or isinstance(error, UnreachableError):
                raise


def flush_output(agents: Sequence[Link]) -> None:
    """Waits until the client has shown what these agents' procs wrote, if it still can."""
    with suppress(SupervisionError):
        ask_state(agents, "flush")


def proc_statuses(name: str, members: Sequence[tuple[Address, int]]) -> MeshStatus:
    """Joins each proc's own account with the state actor's record of it. It blocks."""
    procs = [proc for proc, _ in members]
    gates = {proc.gate for proc in procs if proc.gate is not None}
    wait_all(gates, ACTIVITY_TIMEOUT)
    if waiting := [gate for gate in gates if not is_settled(gate)]:
        pending = {"state": "pending", "reason": waiting[0].why()}
        return MeshStatus(ProcStatus(rank, pending) for rank in range(len(procs)))
    procs = latest_processes(procs)
    # A link that is open already, if there is one: a proc may have no descriptor for another.
    connected = {link.inbox: link for link in open_links() if is_settled(link.located)}
    activities = [
        (connected.get(proc.id) or control_of(proc, name, rank)).ask("activity")
        for proc, (_, rank) in zip(procs, members, strict=True)
    ]
    wait_all(activities, ACTIVITY_TIMEOUT)
    records: list[dict[str, Any]] = [{} for _ in procs]
    if procs[0].agent is not None:
        agents, ids = list(by_agent(procs)), [proc.id for proc in procs]
        # The state actor stalls while the client's own output does, so it gets a deadline.
        recorded = in_thread("status", lambda: ask_state(agents, "status", ids))
        if wait_for(recorded, 2 * ACTIVITY_TIMEOUT) and succeeded(recorded):
            records = recorded.get()
    for proc, record, activity in zip(procs, records, activities, strict=True):
        record["restarts"] = proc.restarts
        if "state" not in record:
            record.update(interpret_activity(activity))
    return MeshStatus(ProcStatus(rank, record) for rank, record in enumerate(records))
