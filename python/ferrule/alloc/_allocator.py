"""What an allocator must do, and the two that stay on this host."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ferrule._hosts import (
    Allocation,
    Placement,
    ThisHost,
    ThreadHost,
    find_python,
    state_actor_beside,
    state_actor_here,
)
from ferrule._messaging import Address, Link
from ferrule.actor import HostMesh


class Allocator:
    """A way to get hosts, and its own way to start their state actor.

    To support another scheduler, write a `Launcher` for `RemoteAllocator` instead.
    """

    def allocate(self) -> HostMesh:
        """Asks for the hosts, and returns at once.

        Returns:
            The hosts. Their `initialized` is done when they are ready, and fails with
            `AllocationError` if one cannot start.

        Raises:
            AllocationError: The request cannot even be made.

        Example:
            with ProcessAllocator().allocate() as hosts:
                procs = hosts.spawn_procs({"gpus": 4})
        """
        placement = self.start_hosts()
        allocation = Allocation(placement, self.start_state_actor)
        return HostMesh(placement.extent, placement.hosts, allocation)

    def start_hosts(self) -> Placement:
        """Begins to start an agent on each host, without waiting.

        Returns:
            Where the agents will be.
        """
        raise NotImplementedError

    def start_state_actor(self, agents: Sequence[Link]) -> tuple[Address, str]:
        """Starts the actor that keeps the procs' logs and exit statuses. No proc has started yet.

        Args:
            agents: The links to the hosts' agents.

        Returns:
            The state actor's process and inbox.
        """
        raise NotImplementedError


class LocalAllocator(Allocator):
    """Procs are threads of this process, and the state actor runs here too.

    Messages are still pickled, so a program behaves as it will in processes. The procs share this
    process's modules, environment and GIL, and output from C is not collected.
    """

    def start_hosts(self) -> Placement:
        return ThreadHost()

    def start_state_actor(self, agents: Sequence[Link]) -> tuple[Address, str]:
        return state_actor_here()


class ProcessAllocator(Allocator):
    """Procs are processes on this host. The state actor runs in their agent's process.

    Args:
        python: Their interpreter, by default this one. It needs no Ferrule of its own.
    """

    def __init__(self, python: str | os.PathLike[str] | None = None) -> None:
        self._python = python

    def start_hosts(self) -> Placement:
        return ThisHost(find_python(self._python))

    def start_state_actor(self, agents: Sequence[Link]) -> tuple[Address, str]:
        return state_actor_beside(agents[0])
