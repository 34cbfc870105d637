"""Awaiting replies. The event loop reads their sockets itself, so no other thread takes part."""

from __future__ import annotations

import asyncio
from asyncio import get_running_loop
from collections.abc import Generator, Sequence
from contextvars import Context
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from ferrule._future import Future, wait_for
from ferrule._messaging._job import Job
from ferrule._native.channel import Ticket

T = TypeVar("T")


class _Reader:
    """Reads replies for one event loop, which holds the only strong reference to it."""

    def __init__(self, loop: asyncio.AbstractEventLoop, job: Job) -> None:
        # Holding the loop keeps its id from being used again.
        self.loop, self.job = loop, job
        self.collector = job.node.collector()
        self.waiting: dict[int, asyncio.Future[None]] = {}
        self.last_token = 0
        # In the first caller's context, the loop would keep that caller's variables for good.
        Context().run(loop.add_reader, self.collector.fileno(), self.collect)

    def collect(self) -> None:
        if not self.job.forked:
            for token in self.collector.collect():
                woken = self.waiting.get(token)
                if woken is not None and not woken.done():
                    woken.set_result(None)


_readers: WeakValueDictionary[int, _Reader] = WeakValueDictionary()


def awaited(future: Future[T], job: Job, tickets: Sequence[Ticket]) -> Generator[Any, None, T]:
    """Awaits a future that needs a result for each of the tickets, or the first failure."""
    loop = get_running_loop()
    if len(tickets) == 1 and (spin := tickets[0].begin_spin()):
        # The loop turns between two looks, and at least once, so no other task waits for the spin.
        yield
        while tickets[0].spin(spin):
            yield
        if wait_for(future, 0):
            return future.get()
    reader = _readers.get(id(loop))
    if reader is None or reader.job is not job:
        reader = _readers[id(loop)] = _Reader(loop, job)
    token = reader.last_token = reader.last_token + 1
    woken = reader.waiting[token] = loop.create_future()
    expectation = reader.collector.expect(tickets, token)
    try:
        yield from woken
    finally:
        del reader.waiting[token], expectation
    if not wait_for(future, 0):
        # The connection has ended, and another thread is finding out why.
        yield from Future.__await__(future)
    return future.get()
