"""The thread that runs Python code when a reply arrives that no thread is waiting for.

Supervision, log forwarding and the news of lost hosts all pass through it, so a callback must
never block.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import count
from threading import get_ident

from ferrule._native.channel import Node, Ticket
from ferrule._text import report_error
from ferrule._threads import start_thread


class CallbackThread:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._callbacks: dict[int, Callable[[], object]] = {}
        # Without the GIL two threads may get one item from most iterators, but not from `count`.
        self._tokens = count(1)
        self._ident = 0
        start_thread("callbacks", self._run)

    def watch(self, ticket: Ticket, callback: Callable[[], object]) -> None:
        """Calls back once the ticket is settled. A ticket can be watched only once."""
        token = next(self._tokens)
        self._callbacks[token] = callback
        ticket.watch(token)

    def is_current(self) -> bool:
        """Whether the caller runs on this thread."""
        return get_ident() == self._ident

    def _run(self) -> None:
        self._ident = get_ident()
        while True:
            for token in self._node.announcements():
                try:
                    self._callbacks.pop(token)()
                except BaseException as error:
                    report_error("a callback", error)
