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
from ferrule.store._tracker import Trace, active

T = TypeVar("T")

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ferrule._future import Future
    from ferrule.store._client import Client
    from ferrule.store._operation import Steps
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
        try:
            versions = yield from client.ask(trace, "open", self._ticket, keys, *options)
            if trace:
                trace.end("metadata")
            for request, parts in zip(requests, versions, strict=True):
                request.learn(parts)
            pickles = {}
            if any(request.skeleton for request in requests):
                pickles = yield from self._read_skeletons()
            for request in requests:
                request.match(pickles.pop(request, None))
            if trace:
                trace.end("planning")
            yield from self._read([(r.key, w) for r in requests for w in r.wanted], copy)
        finally:
            if not self._held:
                client.finish(trace, self._ticket)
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

    def _read(self, arrays: list[tuple[str, Wanted]], copy: bool) -> Steps[None]:
        access, allocated = self._access, 0
        if not copy:
            yield None
            arrays = self._make_views(arrays)
        yield from access.reach([(key, read[0]) for key, w in arrays for read in w.reads])
        for _, wanted in arrays:
            local, form = wanted.local, wanted.form
            if local is None:
                nbytes = prod(wanted.shape) * form[2]
                if nbytes >= LONG_FROM or _MODULES.get(form[0], "sys") not in sys.modules:
                    yield None
                local = empty(form, wanted.shape)
                wanted.value, allocated = local.data, allocated + nbytes
            for place, offset, held, block in wanted.reads:
                access.read(local, place, offset, form, held, block)
        if self._trace:
            self._trace.end("allocation", allocated)
        yield from self._transfer(allocated > 0)

    def _transfer(self, fresh: bool) -> Steps[None]:
        nbytes = yield from self._access.run(False, fresh, self._streams)
        with self.client.lock:
            self.client.bytes_read += nbytes
        if self._trace:
            self._trace.end("transfer", nbytes, self._access.backend())
            self._access.backends.clear()

    def _make_views(self, arrays: list[tuple[str, Wanted]]) -> list[tuple[str, Wanted]]:
        """Gives the arrays that must be copied: those in several pieces, or on another host."""
        access, views, rest = self._access, [], []
        for key, wanted in arrays:
            in_one_piece = len(wanted.reads) == 1 and wanted.form[0] in _MODULES
            if in_one_piece and wanted.local is None and access.can_map(wanted.reads[0][0][0]):
                views.append((key, wanted))
            else:
                rest.append((key, wanted))
        if not views:
            return rest
        mappings = access.map_privately([(key, wanted.reads[0][0]) for key, wanted in views])
        # Kept here too, for the copies that follow.
        self._hold, self._held = Hold(self.client, self._ticket), True
        for mapping in mappings.values():
            mapping.hold = self._hold
        for _, wanted in views:
            [((_, segment, _, start), offset, held, block)] = wanted.reads
            view = over(mappings[segment], start + offset, wanted.form, held)
            wanted.value = view if block is None else cut(view, block[0], block[2])
        access.backends.add("view")
        return rest
