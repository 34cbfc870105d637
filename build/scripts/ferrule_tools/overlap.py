"""Runs independent parts of a build at once, each on a thread, and stops them together.

The threads share only the cache, whose locks keep threads apart as they do processes. A task
notices that it must stop wherever it waits: for a command (`progress.py`) or a lock (`cache.py`).
"""

import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from typing import TypeVar

T = TypeVar("T")

# Seconds that a task may wait for something before it calls `raise_if_stopped` again.
POLL_INTERVAL = 0.1

# One for each call of `together` that the current task is inside.
_stops: ContextVar[tuple[threading.Event, ...]] = ContextVar("stops", default=())


class Stopped(BaseException):
    """Unwinds a task after another's failure, or Ctrl-C. Like the latter, it is no `Exception`."""


def is_overlapped() -> bool:
    """Whether the caller is one of several tasks, and so must not block for long."""
    return bool(_stops.get())


def raise_if_stopped() -> None:
    if any(stop.is_set() for stop in _stops.get()):
        raise Stopped


def together(tasks: Sequence[Callable[[], T]], *, at_once: int | None = None) -> list[T]:
    """Runs the tasks at the same time. However this ends, none of them is still running.

    Args:
        tasks: They start in this order, with the caller's context variables.
        at_once: The most that run at a time. The default is all of them.

    Returns:
        Their results, in their order.

    Raises:
        BaseException: That of the task that failed first. The others were stopped.
    """
    workers = min(len(tasks), at_once or len(tasks))
    if workers <= 1:
        return [task() for task in tasks]
    # These bring in logging and more, which a command that builds nothing has no time for.
    import sysconfig
    from concurrent.futures import ThreadPoolExecutor

    # uv and packaging read these. Before Python 3.12, a thread finds them empty while another
    # is loading them.
    sysconfig.get_config_vars()
    stop = threading.Event()
    failures: list[BaseException] = []

    def run(task: Callable[[], T]) -> T:
        _stops.set((*_stops.get(), stop))
        try:
            raise_if_stopped()
            return task()
        except BaseException as error:
            failures.append(error)
            stop.set()
            raise

    with ThreadPoolExecutor(workers) as pool:
        try:
            futures = [pool.submit(copy_context().run, run, task) for task in tasks]
            # Not by joining the threads: after Ctrl-C in a join, Python before 3.13 takes that
            # thread for ended, and would not wait for it again.
            for future in futures:
                future.exception()
        finally:
            stop.set()
    if failures:
        raise failures[0]
    return [future.result() for future in futures]
