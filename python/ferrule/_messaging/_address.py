"""Where a proc is, and how another host is reached."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, TypeAlias

from ferrule._future import Future, copy_outcome, deadline_after, time_left, wait_for

#: The (IP address, port) pairs at which a host's one TCP port may be reached.
Route: TypeAlias = tuple[tuple[str, int], ...]

# By host id. A forked child keeps these, since they do not depend on the process.
_routes: dict[str, Route] = {}


def route_to(host_id: str) -> Route:
    """Empty if that host does not listen on the network, as far as this process knows."""
    return _routes.get(host_id, ())


def set_route(host_id: str, route: Route) -> None:
    _routes[host_id] = route


def forget_route(host_id: str) -> None:
    _routes.pop(host_id, None)


def routes_to(*host_ids: str) -> dict[str, Route]:
    """The known routes to these hosts, to pass on to another process."""
    return {host_id: route for host_id in host_ids if (route := route_to(host_id))}


def new_id() -> str:
    return os.urandom(10).hex()


def place_id_of(process_id: str) -> str:
    return process_id.partition("-")[0]


class Gate(Future[None]):
    """Done when a host or a proc has started. `why()` says what it is still waiting for."""

    __slots__ = ("_source", "why")

    def __init__(self, why: Callable[[], str], source: Future[None] | None = None) -> None:
        """With a `source`, the gate is settled as that is."""
        super().__init__()
        self.why, self._source = why, source
        if source is not None:
            source.add_done_callback(self._follow)

    def _follow(self, source: Future[None]) -> None:
        self._source = None
        copy_outcome(source, self)

    def _wait(self, timeout: float | None) -> bool:
        # The waiter may be the callback thread, so it reads the source's reply itself.
        deadline, source = deadline_after(timeout), self._source
        return (source is None or wait_for(source, timeout)) and super()._wait(time_left(deadline))


class Address:
    """Where a proc is.

    Attributes:
        id: Names the proc and its control inbox.
        node: Names its process. It equals `id`, except for a proc that is a thread.
        host_id: Names the group of processes behind one TCP port, after the first of them.
        agent: The node and inbox of the agent that started the proc, if one did.
        gate: If the proc may not have started yet: nothing connects before this is done.
        keeper: The process that can restart the proc. With one, this address stands for the proc's
            place in its mesh, and links follow it to later processes. Without, for one process.
    """

    __slots__ = ("agent", "gate", "host_id", "id", "keeper", "node")

    def __init__(
        self,
        id: str,
        node: str,
        host_id: str,
        agent: tuple[str, str] | None,
        gate: Gate | None = None,
        keeper: Address | None = None,
    ) -> None:
        self.id, self.node, self.host_id, self.agent, self.gate = id, node, host_id, agent, gate
        self.keeper = keeper

    @property
    def place_id(self) -> str:
        """The id of the first process in this place. Later ones add a dash and their number."""
        return place_id_of(self.id)

    @property
    def restarts(self) -> int:
        """How many processes came before this one in its place."""
        return int(self.id.partition("-")[2] or 0)

    def next_id(self) -> str:
        return f"{self.place_id}-{self.restarts + 1}"

    def ids_so_far(self) -> list[str]:
        """Those of the place's processes, from the first to this one."""
        first = self.place_id
        return [first, *(f"{first}-{number}" for number in range(1, self.restarts + 1))]

    def kept_by(self, keeper: Address | None) -> Address:
        return Address(*self.fields(), self.gate, keeper)

    def exact(self) -> Address:
        """This very process, whatever comes after it."""
        return self if self.keeper is None else self.kept_by(None)

    @classmethod
    def of_process(cls, name: str, host_id: str | None = None, gate: Gate | None = None) -> Address:
        """A process that no agent started. By default it is the first on its host."""
        return cls(name, name, name if host_id is None else host_id, None, gate)

    def fields(self) -> tuple[str, str, str, tuple[str, str] | None]:
        """Plain data, from which `Address(*fields)` makes this address without its gate."""
        return self.id, self.node, self.host_id, self.agent

    def __reduce__(self) -> tuple[Any, ...]:
        # A gate cannot be pickled, and without it the receiver might connect before the proc
        # exists. So pickling waits until the proc has been started.
        if self.gate is not None:
            wait_for(self.gate)
        return _unpickle, (self.fields(), route_to(self.host_id), self.keeper)


def _unpickle(fields: tuple[Any, ...], route: Route, keeper: Address | None) -> Address:
    address = Address(*fields)
    address.keeper = keeper
    if route:
        _routes.setdefault(address.host_id, route)
    return address
