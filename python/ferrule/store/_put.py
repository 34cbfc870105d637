"""The client's side of a put."""

from __future__ import annotations

from ferrule._torch import tensors
from ferrule.store._access import LONG_FROM, Access
from ferrule.store._checks import checked_version
from ferrule.store._client import client_for
from ferrule.store._collector import CollectorPaused
from ferrule.store._errors import VolumeLostError
from ferrule.store._packing import Package, has_dtensor
from ferrule.store._pool import size_class
from ferrule.store._strategy import own_rank
from ferrule.store._tracker import Trace, active

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ferrule._future import Future
    from ferrule.store._client import Client
    from ferrule.store._operation import Steps
    from ferrule.store._packing import Part
    from ferrule.store._pool import Location

#: By store and key: one item for each unlabelled put of shards that failed before the controller
#: heard of it. The other ranks' may not have failed, and the controller counts their rounds.
_unreported: dict[tuple[str, str], list[None]] = {}


def start_put(
    call: str, store: str, values: dict[str, Any], version: int | None, cast: Any = None
) -> Future[None]:
    keys = list(values)
    trace = Trace(call, keys) if active else None
    client = client_for(store)
    try:
        label = checked_version(version)
        if cast is not None:
            tensors.check_floating(cast)
        with CollectorPaused():
            packages = [Package(key, value, label, cast) for key, value in values.items()]
            put = _Put(client, trace, packages)
    except BaseException:
        if version is None:
            _note_failure(store, [key for key in keys if has_dtensor(values[key])])
        raise
    if trace:
        trace.end("planning")
    future = client.run(put.steps(own_rank()), keys, changes=True)
    if put.counted:
        future.add_done_callback(
            lambda _: _note_failure(store, [] if put.asked else [*put.counted])
        )
    return future


def _note_failure(store: str, keys: list[str]) -> None:
    for key in keys:
        _unreported.setdefault((store, key), []).append(None)


class _Put:
    def __init__(self, client: Client, trace: Trace | None, packages: list[Package]) -> None:
        self._client, self._trace, self._packages = client, trace, packages
        self._items = [package.item() for package in packages]
        #: The keys whose rounds are counted, with this process's rank and world size.
        self.counted = {p.key: p.sharding[2:] for p in packages if p.sharding and p.label is None}
        self.asked = False
        others = [
            local.data
            for package in packages
            for part in package.parts
            for local, _, _ in part.blocks
            if not local.direct
        ]
        self._streams = tensors.Streams(others) if others else None

    def steps(self, rank: int) -> Steps[None]:
        volume = self._client.volume_for(rank)
        for key, seat in self.counted.items():
            if failures := _unreported.pop((self._client.name, key), None):
                yield from self._client.ask(self._trace, "refused", [key] * len(failures), *seat)
        self.asked = True
        try:
            yield from self._attempt(volume)
        except VolumeLostError:
            if any(package.sharding for package in self._packages):
                raise
            # The controller may know of the death by now, and choose another volume.
            yield from self._attempt(volume)

    def _attempt(self, volume: int) -> Steps[None]:
        client, trace, packages = self._client, self._trace, self._packages
        kind = spare = None
        if len(packages) == 1 and packages[0].sharding is None:
            kind = volume, size_class(packages[0].parts[0].nbytes)
            spare = client.take_spare(kind)
        if spare is None:
            spare = yield from self._reserve_and_commit(volume)
        else:
            key, label, _, [(nbytes, table, _)] = self._items[0]
            if trace:
                trace.end("metadata")
            yield from self._write([(key, packages[0].parts[0], spare)])
            spare = yield from client.ask(trace, "commit_spare", volume, key, label, nbytes, table)
        if kind and spare and (oldest := client.keep_spare(kind, spare)):
            yield from client.ask(trace, "return_spare", oldest)
        if trace:
            trace.end("commit")

    def _reserve_and_commit(self, volume: int) -> Steps[Location | None]:
        client, trace, ticket = self._client, self._trace, self._client.ticket()
        try:
            places, waited = yield from client.ask(trace, "reserve", ticket, volume, self._items)
            if trace:
                trace.end("metadata", ago=waited)
            yield from self._write(
                [
                    (package.key, part, place)
                    for package, its_places in zip(self._packages, places, strict=True)
                    for part, place in zip(package.parts, its_places, strict=True)
                    if place is not None
                ]
            )
            spare: Location | None = yield from client.ask(trace, "commit", ticket, volume)
        except (Exception, KeyboardInterrupt, SystemExit):
            client.finish(trace, ticket)
            raise
        return spare

    def _write(self, parts: list[tuple[str, Part, Location]]) -> Steps[None]:
        client, trace = self._client, self._trace
        access = Access(client, trace)
        yield from access.reach([(key, place) for key, _, place in parts])
        for _, part, place in parts:
            if part.nbytes >= LONG_FROM:
                yield None
                access.prefault(place, part.nbytes)
        with CollectorPaused():
            for _, part, place in parts:
                for local, offset, form in part.blocks:
                    access.write(local, place, offset, form)
        if trace:
            trace.end("allocation", sum(part.nbytes for _, part, _ in parts))
        nbytes = yield from access.run(True, False, self._streams)
        with client.lock:
            client.bytes_written += nbytes
        if trace:
            trace.end("transfer", nbytes, access.backend())
