"""Hosts that have started learn each other's addresses, and which of their own to advertise.

Messages try all of a host's addresses. A buffer's handle or a `MASTER_ADDR` carries only one, so
a host that has several is tried on each, by the client and by other hosts.
"""

from __future__ import annotations

from collections.abc import Sequence

from ferrule._errors import AllocationError
from ferrule._future import wait_all
from ferrule._hosts import NETWORK_INBOX
from ferrule._messaging import (
    Address,
    Link,
    Route,
    advertised_ip,
    job,
    link_to,
    open_links,
    open_toward,
    routes_to,
    working_addresses,
)
from ferrule.alloc._remote._handshake import Handshake

#: Seconds to wait for a proc to take its new address. One that holds the GIL takes it later.
_BUSY_PROC = 2.0


def _network_of(host: Handshake) -> Link:
    address = Address.of_process(host.name)
    return link_to(address, NETWORK_INBOX, f"The agent on {host.label}")


def _own_routes(hosts: Sequence[Handshake]) -> list[tuple[str, Route]]:
    return [(h.name, tuple(pair for pair in h.route if pair[0] in h.own)) for h in hosts]


def _choose_addresses(hosts: Sequence[Handshake]) -> dict[Handshake, str]:
    """The address of each host that works from the most places.

    Asking every host about every other would be quadratic. So each is tried by its neighbour, and
    by the host with the fewest addresses, which is the likeliest to lack a network.
    """
    multihomed = [host for host in hosts if len(host.own) > 1]
    fewest = min(hosts, key=lambda host: len(host.own))
    tasks: dict[Handshake, list[Handshake]] = {}
    for host, neighbour in zip(hosts, [*hosts[1:], hosts[0]], strict=True):
        for prober in {neighbour, fewest} - {host} if len(host.own) > 1 else ():
            tasks.setdefault(prober, []).append(host)
    asked = [(_network_of(j).ask("probe", _own_routes(tried)), tried) for j, tried in tasks.items()]
    scores = {host: dict.fromkeys(host.own, 0) for host in hosts}
    # Bulk data moves between hosts, so their results outweigh the client's.
    results = [(working_addresses(_own_routes(multihomed)), multihomed, 1)]
    results += [(reply.get(), tried, 2) for reply, tried in asked]
    for answers, tried, weight in results:
        for host, working in zip(tried, answers, strict=True):
            for ip in working:
                scores[host][ip] += weight
    return {host: max(host.own, key=scores[host].__getitem__) for host in hosts}


def _tell_earlier_procs() -> None:
    """Procs that this process has already started on its own host serve buffers on loopback."""
    here = job()
    controls = [
        link
        for link in open_links()
        if link.address.host_id == here.address.host_id and link.inbox == link.address.node
    ]
    wait_all([control.ask("advertise", advertised_ip()) for control in controls], _BUSY_PROC)


def exchange_addresses(hosts: Sequence[Handshake]) -> None:
    here, first, chosen = job(), hosts[0], _choose_addresses(hosts)
    for host in hosts:
        assert host.peer is not None
        open_toward(host.peer.reached.get()[0])
    _tell_earlier_procs()
    shared = routes_to(here.address.host_id, here.root.host_id, first.name)
    replies = [
        _network_of(host).ask(
            "set_routes", {**shared, host.name: host.route}, chosen[host], first.name
        )
        for host in hosts
    ]
    for host, reply in zip(hosts, replies, strict=True):
        if reason := reply.get():
            raise AllocationError(
                f"{host.label} cannot connect to {first.label}: {reason}. The hosts of a job must "
                "be able to open TCP connections to each other."
            )
