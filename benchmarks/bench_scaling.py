"""Ten times the size.

Each case gives the CPU time of one item at two sizes: the same figure at both means that the cost
is linear. The writers are processes that each put a row of 30 arrays, and the time is the store's
controller's. Each waiting get wants another version of one key. The actors share one proc. For the
gets and the actors, the time is that of both ends.
"""

import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from benchmarks.harness import OverStarts, Row
from ferrule import store
from ferrule.actor import Actor, this_host
from ferrule.store._client import client_for

_ENTRIES = 30
#: Caches, and the kernel's tables, make each item a little dearer among more.
_ALLOWED = 1.5


def _cpu(*pids: int) -> float:
    """Seconds that these processes have used. The clock's id is `clock_getcpuclockid`'s."""
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def _start_store() -> int:
    """Gives the controller's process id."""
    store.initialize(keep=10**6).get()
    store.put("warm", np.zeros(1)).get()
    pid = client_for("store").store.procs[0].status().get()[0].pid
    assert pid is not None
    return pid


def _write(rank: int, count: int, done: int, release: int) -> NoReturn:
    """A writer's process. It reports on `done`, and lives until `release` is closed."""
    try:
        place = store.TensorSlice((rank, 0), (1, 4), (count, 4))
        rows = [store.LocalShard(np.full((1, 4), rank), place) for _ in range(_ENTRIES)]
        store.put_state_dict(dict(enumerate(rows)), "model", version=1).get()
    finally:
        os.write(done, b".")
        os.read(release, 1)
        os._exit(0)


def writers(count: int) -> float:
    controller = _start_store()
    (written, done), (release, releaser) = os.pipe(), os.pipe()
    start, children = _cpu(controller), []
    for rank in range(count):
        if not (pid := os.fork()):
            os.close(releaser)
            _write(rank, count, done, release)
        children.append(pid)
        os.read(written, 1)
    whole = store.get_state_dict("model").get()
    for fd in (written, done, release, releaser):
        os.close(fd)
    for pid in children:
        os.waitpid(pid, 0)
    store.keys().get()
    seconds = _cpu(controller) - start
    assert all((array[:, 0] == np.arange(count)).all() for array in whole.values())
    store.shutdown().get()
    return seconds


def waiting_gets(count: int) -> float:
    pids = _start_store(), os.getpid()
    start = _cpu(*pids)
    gets = [store.get("key", version=number + 1, wait=600) for number in range(count)]
    for number in range(count):
        store.put("key", str(number).encode()).get()
    assert [int(get.get()) for get in gets] == list(range(count))
    seconds = _cpu(*pids) - start
    store.shutdown().get()
    return seconds


class Idle(Actor):
    pass


def _spawn(count: int) -> tuple[Any, list[Any], int]:
    procs = this_host().spawn_procs()
    actors = [procs.spawn("idle", Idle) for _ in range(count)]
    for actor in actors:
        actor.initialized.get()
    pid = procs.status().get()[0].pid
    assert pid is not None
    return procs, actors, pid


def actors_stopping(count: int) -> float:
    procs, actors, pid = _spawn(count)
    start = _cpu(pid, os.getpid())
    for stopping in [actor.stop() for actor in actors]:
        stopping.get()
    seconds = _cpu(pid, os.getpid()) - start
    procs.stop().get()
    return seconds


def _stat(pid: int) -> list[str]:
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def proc_stopping(count: int) -> float:
    procs, _, pid = _spawn(count)
    agent = int(_stat(pid)[1])

    def reaped() -> float:
        """The proc's time goes to its agent's count of dead children."""
        return sum(map(int, _stat(agent)[13:15])) / os.sysconf("SC_CLK_TCK")

    start = reaped() + _cpu(pid, os.getpid())
    procs.stop(timeout=600).get()
    return reaped() + _cpu(os.getpid()) - start


def run() -> Iterable[Row]:
    cases: list[tuple[str, Callable[[int], float], int]] = [
        ("writers of one version", writers, 100),
        ("waiting gets", waiting_gets, 1000),
        ("actors, each stopped by `stop()`", actors_stopping, 500),
        ("actors, stopped with their proc", proc_stopping, 500),
    ]
    for title, work, few in cases:
        small = OverStarts(work(few) / few * 1e6 for _ in range(3))
        large = work(10 * few) / (10 * few) * 1e6
        goal, met = f"at most {_ALLOWED} times", large <= _ALLOWED * small
        yield Row(f"{10 * few:,} {title}", "µs each", large, {"a tenth as many": small}, goal, met)
