"""Starting the runtime's threads. docs/architecture.md lists them, and what may block on each."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextvars import Context
from typing import TypeVar

from ferrule._future import Future, set_exception, set_result

T = TypeVar("T")


def start_thread(name: str, target: Callable[[], object]) -> None:
    """Runs `target` on a new daemon thread called `ferrule-<name>`."""
    # In an empty context: free-threaded Pythons would give the thread its starter's, and with it
    # that thread's current actor.
    threading.Thread(
        target=Context().run, args=[target], name=f"ferrule-{name}", daemon=True
    ).start()


def in_thread(name: str, work: Callable[[], T]) -> Future[T]:
    """Runs a short sequence of blocking calls on a new thread, and gives its outcome."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            result = work()
        except Exception as error:
            set_exception(future, error)
        else:
            set_result(future, result)

    try:
        start_thread(name, run)
    except RuntimeError:
        # Python 3.12 starts no thread once it has begun to exit, and stopping must work then too.
        run()
    return future
