"""Hosts that have started learn each other's addresses, and which of their own to advertise.

Messages try all of a host's addresses. A buffer's handle or a `MASTER_ADDR` carries only one, so
a host that has several is tried on each, by the client and by other hosts.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ferrule._errors import AllocationError
from ferrule.actor._job import Address, job
from ferrule.actor._link import link_to
from ferrule.actor._sites import answering
from ferrule.actor._stopping import settle
from ferrule.alloc._host_main import NETWORK_INBOX
from ferrule.alloc._network import open_toward

if TYPE_CHECKING:
    from ferrule.actor._job import Route
    from ferrule.actor._link import Link
    from ferrule.alloc._arrival import Arrival

#: How long a proc that holds the GIL may delay the start. It takes the news when it lets go.
_BUSY_PROC = 2.0


def _network_of(host: Arrival) -> Link:
    address = Address(host.name, host.name, host.name, None)
    return link_to(address, NETWORK_INBOX, f"The agent on {host.label}")


def _own_routes(hosts: Sequence[Arrival]) -> list[tuple[str, Route]]:
    return [(h.name, tuple(pair for pair in h.route if pair[0] in h.own)) for h in hosts]


def _choose_addresses(hosts: Sequence[Arrival]) -> dict[Arrival, str]:
    """Asking every host about every other would be quadratic. So each is tried by its neighbour,
    and by the host with the fewest addresses, which is the likeliest to lack a network."""
    unsure = [host for host in hosts if len(host.own) > 1]
    poorest = min(hosts, key=lambda host: len(host.own))
    tasks: dict[Arrival, list[Arrival]] = {}
    for host, neighbour in zip(hosts, [*hosts[1:], hosts[0]], strict=True):
        for judge in {neighbour, poorest} - {host} if len(host.own) > 1 else ():
            tasks.setdefault(judge, []).append(host)
    asked = [
        (_network_of(j).ask("survey", _own_routes(tried)), tried) for j, tried in tasks.items()
    ]
    votes = {host: dict.fromkeys(host.own, 0) for host in hosts}
    # Bulk data moves between hosts, so theirs count for more than the client's.
    ballots = [(answering(_own_routes(unsure)), unsure, 1)]
    ballots += [(reply.get(), tried, 2) for reply, tried in asked]
    for answers, tried, weight in ballots:
        for host, working in zip(tried, answers, strict=True):
            for ip in working:
                votes[host][ip] += weight
    return {host: max(host.own, key=votes[host].__getitem__) for host in hosts}


def _tell_earlier_procs() -> None:
    """Procs that this process has already started on its own host serve buffers on loopback."""
    here = job()
    controls = [
        link
        for link in list(here.links.values())
        if link.address.site == here.address.site and link.inbox == link.address.node
    ]
    settle([control.ask("advertise", here.advertised) for control in controls], _BUSY_PROC)


def introduce(hosts: Sequence[Arrival]) -> None:
    here, first, chosen = job(), hosts[0], _choose_addresses(hosts)
    for host in hosts:
        assert host.site is not None
        open_toward(host.site.reached.get()[0])
    _tell_earlier_procs()
    shared = {site: here.routes[site] for site in (here.address.site, here.root.site, first.name)}
    replies = [
        _network_of(host).ask("meet", {**shared, host.name: host.route}, chosen[host], first.name)
        for host in hosts
    ]
    for host, reply in zip(hosts, replies, strict=True):
        if reason := reply.get():
            raise AllocationError(
                f"{host.label} cannot connect to {first.label}: {reason}. The hosts of a job must "
                "be able to open TCP connections to each other."
            )
