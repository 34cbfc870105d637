"""The client's side of a get."""

from __future__ import annotations

import sys
from math import prod

from ferrule._hints import TypeVar
from ferrule._torch import tensors
from ferrule.store._access import LONG_FROM, Access
from ferrule.store._arrays import ARRAY, TENSOR, cut, empty, over
from ferrule.store._checks import checked_version, checked_wait
from ferrule.store._client import Hold, client_for
from ferrule.store._collector import CollectorPaused
from ferrule.store._pool import SMALL
from ferrule.store._tracker import Trace, active

T = TypeVar("T")

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ferrule._future import Future
    from ferrule.store._client import Client
    from ferrule.store._operation import Steps
    from ferrule.store._pool import Location
    from ferrule.store._unpacking import Request, Wanted

_MODULES = {TENSOR: "torch", ARRAY: "numpy"}


def start_get(
    call: str,
    store: str,
    keys: list[str],
    make_requests: Callable[[], list[Request]],
    version: int | None,
    wait: float | None,
    copy: bool,
    finish: Callable[[list[Any]], T],
) -> Future[T]:
    trace = Trace(call, keys) if active else None
    options = checked_version(version), checked_wait(wait)
    with CollectorPaused():
        get = _Get(client_for(store), trace, make_requests())
    if trace:
        trace.end("planning")
    return get.client.run(get.steps(keys, options, copy, finish), keys)


class _Get:
    def __init__(self, client: Client, trace: Trace | None, requests: list[Request]) -> None:
        self.client, self._trace, self._requests = client, trace, requests
        self._access, self._ticket = Access(client, trace), client.ticket()
        #: Whether views have taken over the ticket.
        self._held = False
        others = [a.data for request in requests for a in request.locals.values() if not a.direct]
        self._streams = tensors.Streams(others) if others else None

    def steps(
        self,
        keys: list[str],
        options: tuple[int | None, float | None],
        copy: bool,
        finish: Callable[[list[Any]], T],
    ) -> Steps[T]:
        client, trace, requests = self.client, self._trace, self._requests
        small = False
        try:
            versions = yield from client.ask(trace, "open", self._ticket, keys, *options)
            if trace:
                trace.end("metadata")
            with CollectorPaused():
                for request, parts in zip(requests, versions, strict=True):
                    request.learn(parts)
            pickles = {}
            if any(request.skeleton for request in requests):
                pickles = yield from self._read_skeletons()
            with CollectorPaused():
                for request in requests:
                    request.match(pickles.pop(request, None))
            if trace:
                trace.end("planning")
            small = (yield from self._read(copy)) <= SMALL
        finally:
            if not self._held:
                client.finish(trace, self._ticket, soon=small)
        result = finish([request.result() for request in requests])
        if trace:
            trace.end("commit")
        return result

    def _read_skeletons(self) -> Steps[dict[Request, Any]]:
        access, pickles = self._access, {}
        stored = {request: request.skeleton for request in self._requests if request.skeleton}
        yield from access.reach([(r.key, skeleton.pieces[0][0]) for r, skeleton in stored.items()])
        for request, skeleton in stored.items():
            local = empty(skeleton.form, skeleton.shape)
            access.read(local, *skeleton.pieces[0][:2], skeleton.form, skeleton.shape, None)
            pickles[request] = local.data
        yield from self._transfer(True)
        yield None  # Unpickling may import.
        return pickles

    def _read(self, copy: bool) -> Steps[int]:
        access, allocated = self._access, 0
        arrays = [(request.key, request.wanted) for request in self._requests]
        if not copy:
            yield None
            arrays = self._make_views(arrays)
        places: dict[tuple[str, Location], None] = {}
        slow = False
        for key, wanted in arrays:
            for one in wanted:
                for read in one.reads:
                    places[key, read[0]] = None
                if one.local is None:
                    allocated += prod(one.shape) * one.form[2]
                    slow = slow or _MODULES.get(one.form[0], "sys") not in sys.modules
        yield from access.reach(list(places))
        if slow or allocated >= LONG_FROM:
            yield None
        with CollectorPaused():
            for _, wanted in arrays:
                for one in wanted:
                    local = one.local
                    if local is None:
                        local = empty(one.form, one.shape)
                        one.value = local.data
                    for place, offset, held, block in one.reads:
                        access.read(local, place, offset, one.form, held, block)
        if self._trace:
            self._trace.end("allocation", allocated)
        return (yield from self._transfer(allocated > 0))

    def _transfer(self, fresh: bool) -> Steps[int]:
        nbytes = yield from self._access.run(False, fresh, self._streams)
        with self.client.lock:
            self.client.bytes_read += nbytes
        if self._trace:
            self._trace.end("transfer", nbytes, self._access.backend())
            self._access.backends.clear()
        return nbytes

    def _make_views(self, arrays: list[tuple[str, list[Wanted]]]) -> list[tuple[str, list[Wanted]]]:
        """Gives the arrays that must be copied: those in several pieces, or on another host."""
        access, views, rest = self._access, [], []
        for key, wanted in arrays:
            copied = []
            for one in wanted:
                in_one_piece = len(one.reads) == 1 and one.form[0] in _MODULES
                if in_one_piece and one.local is None and access.can_map(one.reads[0][0][0]):
                    views.append((key, one))
                else:
                    copied.append(one)
            rest.append((key, copied))
        if not views:
            return rest
        mappings = access.map_privately([(key, one.reads[0][0]) for key, one in views])
        # Kept here too, for the copies that follow.
        self._hold, self._held = Hold(self.client, self._ticket), True
        for mapping in mappings.values():
            mapping.hold = self._hold
        for _, one in views:
            [((_, segment, _, start), offset, held, block)] = one.reads
            view = over(mappings[segment], start + offset, one.form, held)
            one.value = view if block is None else cut(view, block[0], block[2])
        access.backends.add("view")
        return rest
