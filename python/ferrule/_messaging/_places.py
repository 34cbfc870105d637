"""Finding the process that now fills a place in a proc mesh, which a restart changes.

Every process has an address of its own. A handle holds one of them together with the place's
*keeper*, the process that spawned the mesh. As long as the address answers, nobody is asked.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ferrule._future import Future, error_of, resolved, set_result, succeeded
from ferrule._messaging._address import Address
from ferrule._messaging._job import JobLocal, job
from ferrule._messaging._peers import is_remote, peer_host
from ferrule._native.channel import BYE

KEEPER_INBOX = "keeper"


class Service(Protocol):
    """What this module needs of a `Link`."""

    def ask_watched(self, endpoint: str, *args: object) -> Future[Any]: ...


#: `link_to`, which cannot be imported here because it uses this module.
Connect = Callable[[Address, str, str], Service]
#: For the places that this process keeps, by `place_id`: takes `wait`, and gives the process.
kept_places: JobLocal[dict[str, Callable[[bool], Future[Address]]]] = JobLocal(lambda _: {})


def find_process(place: Address, wait: bool, connect: Connect) -> Future[Address]:
    """The place's latest process, living or not. The future never fails.

    With `wait`, a restart that is due is waited for.
    """
    assert place.keeper is not None
    if place.keeper.id == job().address.id:
        find = kept_places.get().get(place.place_id)
        return find(wait) if find else resolved(place.exact())
    found: Future[Address] = Future()

    def probed(answers: bool) -> None:
        if answers:
            set_result(found, place.exact())
        else:
            asked = ask_keeper([place], wait, connect)
            asked.add_done_callback(lambda _: set_result(found, asked.get()[0]))

    _probe(place, probed)
    return found


def ask_keeper(places: Sequence[Address], wait: bool, connect: Connect) -> Future[list[Address]]:
    """Like `find_process` for places that have one keeper, who is always asked."""
    keeper, here = places[0].keeper, job().address
    assert keeper is not None
    ids = [place.place_id for place in places]
    found: Future[list[Address]] = Future()

    def take(reply: Future[dict[str, Address]]) -> None:
        set_result(found, newest(places, reply.get() if succeeded(reply) else {}))

    def answered(reply: Future[dict[str, Address]]) -> None:
        if error_of(reply) is None or here.agent is None:
            take(reply)
            return
        # Not every host can connect to the client, so keepers also tell the agents.
        node, inbox = here.agent
        agent = connect(Address.of_process(node, here.host_id), inbox, "The agent")
        agent.ask_watched("restarted", ids).add_done_callback(take)

    link = connect(keeper, KEEPER_INBOX, "The procs' spawner")
    link.ask_watched("locate", ids, wait).add_done_callback(answered)
    return found


def newest(places: Sequence[Address], known: dict[str, Address]) -> list[Address]:
    """For each place its process in `known`, if that is a later one than its own."""
    return [
        max(place.exact(), known.get(place.place_id, place), key=lambda each: each.restarts)
        for place in places
    ]


def _probe(proc: Address, report: Callable[[bool], None]) -> None:
    """Reports whether a process accepts connections. None of its Python has to run for that."""
    here = job()
    if not is_remote(proc.host_id):
        conn = here.node.connection()
        here.node.dial(conn, proc.node, "", here.secret)
        outcome = conn.ending().wait(0)
        conn.abort("it was only a probe")
        report(outcome is None or outcome[0] == BYE)
        return

    def host_reached(_: Future[tuple[str, int]]) -> None:
        if host.lost:
            report(False)
            return
        probe = host.probe(proc.node)

        def answered(outcome: Future[tuple[str, int]]) -> None:
            probe.close()
            report(succeeded(outcome))

        probe.reached.add_done_callback(answered)

    host = peer_host(proc.host_id)
    host.reached.add_done_callback(host_reached)
