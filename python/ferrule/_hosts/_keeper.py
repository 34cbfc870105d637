"""The keeper: the service of a process that has spawned procs, which knows who fills each place."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from threading import Lock
from typing import Any

from ferrule._future import Future, error_of, resolved, when_all
from ferrule._hosts._environment import ProcOverrides, spawn_environment
from ferrule._hosts._place import (
    LoggingOptions,
    MeshPlan,
    Place,
    SpawnedActor,
    drop_actor,
    not_restartable,
)
from ferrule._hosts._preload import mark_unshared
from ferrule._hosts._requests import Host, start_procs
from ferrule._hosts.logs import AT_LEAST
from ferrule._messaging import (
    KEEPER_INBOX,
    Address,
    Job,
    JobLocal,
    control_of,
    job,
    kept_places,
    place_id_of,
)
from ferrule._runtime import Actor, Port, endpoint, is_tracing, main_proc, supervise_proc
from ferrule._serialize import UserValue
from ferrule._shape import Extent, Point

#: Stopped places whose last process is remembered, if that was not their first.
_MAX_RETIRED = 4096


class _Keeper(Actor):
    """Its endpoints never wait. Its tables have a lock that is taken last."""

    def __init__(self) -> None:
        self.places: dict[str, Place] = {}
        self._finders = kept_places.get()
        self._lock = Lock()
        #: The places whose process has died, and those that were stopped, oldest first.
        self._down: dict[str, Place] = {}
        self._retired: dict[str, None] = {}
        self._most_alive = AT_LEAST

    def keep(self, place: Place) -> None:
        id = place.address.place_id
        self.places[id], self._finders[id] = place, place.locate
        self._most_alive = max(self._most_alive, len(self.places) - len(self._down))
        place.on_down = self._on_down
        place.retired.add_done_callback(
            lambda _: place.retire().add_done_callback(lambda last: self._forget(last.get()))
        )

    def _on_down(self, place: Place) -> None:
        """As many dead procs can be restarted as ever ran at once. Older ones are let go."""
        with self._lock:
            self._down.pop(place.address.place_id, None)
            self._down[place.address.place_id] = place
            is_full = len(self._down) > self._most_alive
            oldest = self._down.pop(next(iter(self._down))) if is_full else None
        if oldest is not None and oldest.is_down:
            oldest.retire()

    def _forget(self, last: Address) -> None:
        id = last.place_id
        with self._lock:
            del self.places[id]
            self._down.pop(id, None)
            if not last.restarts:
                del self._finders[id]
                return
            self._finders[id], self._retired[id] = (lambda _: resolved(last)), None
            if len(self._retired) > _MAX_RETIRED:
                oldest = next(iter(self._retired))
                del self._retired[oldest], self._finders[oldest]

    def _among(self, ids: Sequence[str]) -> list[Place]:
        return [place for id in ids if (place := self.places.get(id))]

    @endpoint(explicit_response_port=True)
    def locate(self, port: Port[dict[str, Address]], ids: list[str], wait: bool) -> None:
        """Answers with the latest process of each place that has been restarted."""
        self._send_latest(port, ids, wait)

    def _send_latest(self, port: Port[dict[str, Address]], ids: list[str], wait: bool) -> None:
        found = [find(wait) for id in ids if (find := self._finders.get(id))]
        when_all(found).add_done_callback(
            lambda _: port.send({a.place_id: a for f in found if (a := f.get()).restarts})
        )

    @endpoint(explicit_response_port=True)
    def retire(self, port: Port[dict[str, Address]], ids: list[str]) -> None:
        """These places are about to be stopped. Answers as `locate` does."""
        retired = when_all([place.retire() for place in self._among(ids)])
        retired.add_done_callback(lambda _: self._send_latest(port, ids, False))

    @endpoint(explicit_response_port=True)
    def restart(
        self, port: Port[Any], names: dict[str, str], host: Host | None, failed: str | None
    ) -> None:
        """Answers with the first error, or with `None`. `names` has what errors call each id."""
        if missing := [name for id, name in names.items() if id not in self.places]:
            port.send(not_restartable(missing[0]))
            return
        culprit = self.places.get(place_id_of(failed or ""))
        is_done = culprit is not None and culprit.process.id != failed
        started = [place.restart(host, is_done) for place in self._among(list(names))]
        when_all(started).add_done_callback(
            lambda _: port.send(UserValue(next(filter(None, map(error_of, started)), None)))
        )

    @endpoint
    def add_actors(self, spawner: Address, mesh_id: str, homes: list[tuple[str, int]]) -> None:
        for rank, (id, restarts) in enumerate(homes):
            actor = SpawnedActor(spawner, mesh_id, rank)
            if (place := self.places.get(id)) is None:
                drop_actor(actor)
            else:
                place.add_actor(actor, restarts)

    @endpoint
    def remove_actors(self, actors: list[tuple[str, str]]) -> None:
        """These actors, each given by its place and its inbox, were stopped."""
        for id, inbox in actors:
            for place in self._among([id]):
                place.remove_actor(inbox)

    @endpoint
    def set_logging(self, ids: list[str], shown: bool, window: float | None, level: int) -> None:
        for place in self._among(ids):
            place.logging = LoggingOptions(shown, window, level)

    @endpoint
    def add_variables(self, variables: dict[str, dict[str, str]]) -> None:
        """By place: variables that its later processes start with."""
        for id, added in variables.items():
            for place in self._among([id]):
                own = place.overrides
                place.overrides = own._replace(variables={**own.variables, **added})


def _start_keeper(_: Job) -> _Keeper:
    keeper = _Keeper()
    main_proc().start_service(KEEPER_INBOX, "keeper", lambda: keeper)
    return keeper


_keeper = JobLocal(_start_keeper)


def spawn_places(
    hosts: Sequence[Host], extent: Extent, overrides: Mapping[int, ProcOverrides], plan: MeshPlan
) -> tuple[list[Address], Future[None]]:
    """Starts a mesh of procs. Returns their addresses, and a future of their end for good."""
    # A file that cannot be written is refused here, before any proc starts.
    is_tracing()
    each = extent.nelements // len(hosts)
    addresses: list[Address] = []
    ends: list[Future[None]] = []
    boots: list[Callable[[], None]] = []
    for index, host in enumerate(hosts):
        ranks = range(index * each, (index + 1) * each)
        environment = spawn_environment(host.address.host_id, plan.preload)
        owns = (
            overrides if plan.preload is None or host.threads else mark_unshared(overrides, ranks)
        )
        started = start_procs(host, plan.name, extent, ranks, owns, environment)
        for rank, address in zip(ranks, started, strict=True):
            if host.threads:
                control = control_of(address, plan.name, rank)
                control.tell("boot", plan.bootstrap)
                boots.append(partial(supervise_proc, plan.owner, control))
                ends.append(control.ended)
            else:
                address = address.kept_by(job().address)
                own = owns.get(rank, ProcOverrides({}))
                place = Place(plan, address, Point(rank, extent), host, environment, own)
                _keeper.get().keep(place)
                boots.append(place.boot)
                ends.append(place.retired)
            addresses.append(address)
    # After all the requests, so that no host waits for the connections to another's procs.
    for boot in boots:
        boot()
    return addresses, when_all(ends)


def retire_places(agents: Collection[str]) -> Future[None]:
    """No proc of this process's is restarted on these agents' hosts, which are being shut down."""
    places = list(_keeper.get().places.values()) if kept_places.get() else []
    return when_all([place.retire() for place in places if place.host.address.node in agents])
