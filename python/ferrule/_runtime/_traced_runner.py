"""A runner that records each of its calls for the timeline."""

from __future__ import annotations

from collections.abc import Callable
from time import time_ns
from typing import Any

from ferrule._messaging import label
from ferrule._runtime._actor import is_async
from ferrule._runtime._runner import ActorRunner, DispatchEntry, ProcServices, Recipe
from ferrule._runtime._trace import STAMP, STAMPED
from ferrule._shape import Point
from ferrule._timeline import RUN, Label, events

_STAMP_AT = -STAMP.size


class TracedRunner(ActorRunner):
    def __init__(self, proc: ProcServices, inbox_name: str, name: str, point: Point) -> None:
        super().__init__(proc, inbox_name, name, point)
        self._record = events.extend
        self._track = label(name, point.rank if point.extent else -1)
        self._stamp = b""

    def construct(self, recipe: Recipe) -> None:
        start = time_ns()
        super().construct(recipe)
        self._record((Label(RUN, f"{self.name}.__init__", self._track), start, time_ns(), None))

    def handle(self, message: Any) -> None:
        if message is not None:
            self._stamp = message[4][_STAMP_AT:]
            ActorRunner.handle(self, message)

    def _add_dispatch_entry(self, head: bytes) -> DispatchEntry:
        entry = super()._add_dispatch_entry(head)
        if entry.method is not None:
            sender = entry.sender.id if entry.sender and head.endswith(STAMPED) else ""
            what = Label(RUN, f"{self.name}.{entry.name}", self._track, sender)
            is_coroutine = is_async(self.endpoints[entry.name].function)
            entry.method = (self._timed_async if is_coroutine else self._timed)(what, entry.method)
        return entry

    def _timed(self, what: Label, method: Callable[..., Any]) -> Callable[..., Any]:
        record = self._record

        def timed(*args: Any, **kwargs: Any) -> Any:
            start = time_ns()
            try:
                return method(*args, **kwargs)
            finally:
                record((what, start, time_ns(), self._stamp))

        return timed

    def _timed_async(self, what: Label, method: Callable[..., Any]) -> Callable[..., Any]:
        async def timed(stamp: bytes, args: Any, kwargs: Any) -> Any:
            start = time_ns()
            try:
                return await method(*args, **kwargs)
            finally:
                self._record((what, start, time_ns(), stamp))

        return lambda *args, **kwargs: timed(self._stamp, args, kwargs)
