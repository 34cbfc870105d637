"""Restarts and the timeline.

A restart is timed from SIGKILL to the first reply of the restarted actor, through its old handle.
Beside it is spawning a proc and an actor on a host that is already in use. The timeline's cost is a
mean, so that it includes the time in which events are collected.
"""

import os
import signal
import statistics
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from time import perf_counter
from unittest.mock import patch

import ferrule.actor
from benchmarks.bench_actors.jobs import FERRULE, Job
from benchmarks.harness import OverStarts, Row
from ferrule.actor import Actor, endpoint
from ferrule.alloc import ProcessAllocator


def _restart() -> Row:
    class Echo(Actor):
        @endpoint
        def pid(self) -> int:
            return os.getpid()

    spawns, restarts = [], []
    quiet = patch.object(ferrule.actor, "unhandled_fault_hook", lambda failure: None)
    with quiet, ProcessAllocator().allocate() as hosts:
        hosts.initialized.get()
        for _ in range(15):
            start = perf_counter()
            with hosts.spawn_procs(max_restarts=1) as procs:
                echo = procs.spawn("echo", Echo)
                pid = echo.pid.call_one().get()
                spawns.append(perf_counter() - start)
                start = perf_counter()
                os.kill(pid, signal.SIGKILL)
                while (reply := echo.pid.call_one()).exception() or reply.get() == pid:
                    pass
                restarts.append(perf_counter() - start)
    spawn, restart = (OverStarts(seen).times(1e3) for seen in (spawns, restarts))
    case, goal = "From a kill to the restarted actor's first reply", "within 100 ms of a spawn"
    return Row(case, "ms", restart, {"a fresh spawn": spawn}, goal, restart <= spawn + 100)


def _tracing() -> Iterable[Row]:
    starts: dict[bool, list[list[float]]] = {False: [], True: []}
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(15):
            with ExitStack() as stack:
                jobs = {}
                for traced in starts:
                    # The limit only shortens the writing of the file, which is not timed.
                    settings = {"FERRULE_TRACE": f"{folder}/trace.json" * traced}
                    with patch.dict(os.environ, settings, FERRULE_TRACE_EVENTS="20000"):
                        jobs[traced] = Job(FERRULE, 1)
                    stack.callback(jobs[traced].stop)
                    starts[traced].append([])
                for _ in range(10):
                    for traced, job in jobs.items():
                        starts[traced][-1] += job.run("round_trip", 1500)
    averages: dict[str, Callable[[list[float]], float]]
    averages = {"median": statistics.median, "mean": statistics.fmean}
    for name, average in averages.items():
        off, on = (OverStarts(map(average, starts[traced])).times(1e6) for traced in starts)
        case = f"Round trip with the timeline on, {name}"
        goal, met = "under 15% more", on < 1.15 * off
        yield Row(case, "µs", on, {"with it off": off}, goal, met, on_page=name == "mean")


def run() -> Iterable[Row]:
    yield _restart()
    yield from _tracing()
