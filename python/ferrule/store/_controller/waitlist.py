"""Requests that cannot be answered yet. The controller never blocks, so they wait here."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Callable
from itertools import count
from math import inf
from typing import Any, NamedTuple, TypeAlias

#: A key, a segment's id, or a negative number that `saving.py` or `reloading.py` defines.
Topic: TypeAlias = str | int


class NotYet(Exception):
    """Raised by a handler, to have `retry` called later in its place.

    That happens once `topic` reaches `level` or `deadline` passes, unless the client has released
    `ticket`. A key's level is its newest version. Any change of a segment has level 0.
    """

    def __init__(
        self, ticket: int, topic: Topic, level: int, deadline: float, retry: Callable[[], Any]
    ) -> None:
        self.ticket, self.topic, self.level = ticket, topic, level
        self.deadline, self.retry = deadline, retry


class _Waiter(NamedTuple):
    client: int
    ticket: int
    topic: Topic
    level: int
    deadline: float
    resume: Callable[[], None]


class Waitlist:
    """It is indexed three ways, so that no event looks at a waiter that it does not concern."""

    def __init__(self) -> None:
        self._ids = count()
        self._waiters: dict[int, _Waiter] = {}
        #: Sorted lists of (level, waiter's id) and of (deadline, waiter's id).
        self._by_topic: dict[Topic, list[tuple[float, int]]] = {}
        self._by_deadline: list[tuple[float, int]] = []
        #: Waiters' ids, by client and ticket.
        self._by_client: dict[int, dict[int, int]] = {}

    def add(self, client: int, wait: NotYet, resume: Callable[[], None]) -> None:
        id = next(self._ids)
        self._waiters[id] = _Waiter(
            client, wait.ticket, wait.topic, wait.level, wait.deadline, resume
        )
        insort(self._by_topic.setdefault(wait.topic, []), (wait.level, id))
        insort(self._by_deadline, (wait.deadline, id))
        self._by_client.setdefault(client, {})[wait.ticket] = id

    def next_deadline(self) -> float:
        return self._by_deadline[0][0] if self._by_deadline else inf

    def wake(self, topic: Topic, level: int) -> None:
        """Resumes the requests that wait for `topic` to reach `level` or less."""
        if topic in self._by_topic:
            self._resume_up_to(self._by_topic[topic], level)

    def expire(self, now: float) -> None:
        self._resume_up_to(self._by_deadline, now)

    def cancel(self, client: int, ticket: int) -> None:
        tickets = self._by_client.get(client)
        if tickets and ticket in tickets:
            self._remove(tickets[ticket])

    def take_all(self, client: int) -> list[Callable[[], None]]:
        """Removes a client's requests, and returns the function that resumes each."""
        return [self._remove(id).resume for id in list(self._by_client.get(client, {}).values())]

    def _resume_up_to(self, index: list[tuple[float, int]], limit: float) -> None:
        for _, id in index[: bisect_left(index, (limit, inf))]:
            self._remove(id).resume()

    def _remove(self, id: int) -> _Waiter:
        waiter = self._waiters.pop(id)
        levels, tickets = self._by_topic[waiter.topic], self._by_client[waiter.client]
        del levels[bisect_left(levels, (waiter.level, id))]
        del self._by_deadline[bisect_left(self._by_deadline, (waiter.deadline, id))]
        del tickets[waiter.ticket]
        if not levels:
            del self._by_topic[waiter.topic]
        if not tickets:
            del self._by_client[waiter.client]
        return waiter
