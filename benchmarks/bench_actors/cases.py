"""Runs the jobs in turns, and prints each row as a line of JSON.

Run it on an idle machine. Beside other work the peers' calls slow down far more than Ferrule's.
"""

import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from statistics import fmean, median

from benchmarks.bench_actors.jobs import (
    ASYNCIO,
    FERRULE,
    ICEORYX,
    MONARCH,
    RAY,
    RELEASED,
    SOCKET,
    XOSCAR,
    Job,
    every_core_busy,
    installed,
)
from benchmarks.harness import OverStarts, Row, commands_in_turns

STARTS = 11
#: The rounds that also have the cases that take seconds.
LONG_ROUNDS = (0, 5, 10)
#: The rounds of the systems that take seconds to start. The others are in every round.
ROUNDS = {RAY: LONG_ROUNDS, XOSCAR: (0, 2, 5, 8, 10)}
PEERS = (MONARCH, RAY, XOSCAR)
BATCH = "xoscar's `batch`"

#: For each case and system, one figure from each start.
Figures = defaultdict[str, defaultdict[str, list[float]]]


def _figures() -> Figures:
    return defaultdict(lambda: defaultdict(list))


def _row(case: str, unit: str, figures: Mapping[str, list[float]]) -> Row:
    """The figures are seconds, or MiB."""
    scale = {"µs": 1e6, "ms": 1e3}.get(unit, 1)
    others = {
        system: OverStarts(1 / f if unit == "a second" else f * scale for f in each)
        for system, each in figures.items()
    }
    return Row(case, unit, others.pop(FERRULE), others)


def _beating(row: Row, goal: str, factors: Mapping[str, float]) -> Row:
    """The goal is to be that many times faster than each. With one absent there is no verdict."""
    if not factors.keys() <= row.others.keys():
        return replace(row, goal=goal)
    met = all(
        row.ferrule >= factor * row.others[system]
        if row.unit == "a second"
        else row.ferrule * factor <= row.others[system]
        for system, factor in factors.items()
    )
    return replace(row, goal=goal, met=met)


def _race(row: Row, factor: int) -> Row:
    return _beating(row, f"{factor} times faster than Monarch", {MONARCH: factor})


def _at_most(row: Row, limit: float) -> Row:
    return replace(row, goal=f"at most {limit:g} {row.unit}", met=row.ferrule <= limit)


def _one_start(system: str, long: bool) -> Iterator[tuple[str, float]]:
    """Each case that this system has, and its figure. No other job is alive meanwhile."""
    job, whole = Job(system, 1), system in (FERRULE, *PEERS, SOCKET)
    if system != ASYNCIO:
        yield "round_trip", median(job.run_for("round_trip", 0.2))
        with every_core_busy():
            times = job.run_for("round_trip", 0.25)
        yield from (("busy", median(times)), ("busy mean", fmean(times)))
    if whole and long:
        time.sleep(0.3)
        before = job.cpu_seconds()
        time.sleep(1)
        yield from (("idle", job.cpu_seconds() - before), ("memory", job.mib("Rss")))
    if whole:
        yield "pipelined", median(job.run("pipelined", 1 if system == MONARCH else 3))
    if system == XOSCAR:
        yield "batched", median(job.run("batched", 5))
    if system in (FERRULE, *PEERS, ASYNCIO):
        yield "awaited", median(job.run_for("awaited", 0.15))
    if whole and long:
        yield "large", median(job.run("large", 5)[2:])
    seconds = job.stop()
    if whole:
        yield from (("start", job.start_seconds), ("stop", seconds))


def one_proc() -> Iterator[Row]:
    seen = _figures()
    systems = list(filter(installed, (FERRULE, *PEERS, RELEASED, SOCKET, ASYNCIO, ICEORYX)))
    for turn in range(STARTS):
        for system in systems:
            if turn in ROUNDS.get(system, [turn]):
                for case, figure in _one_start(system, turn in LONG_ROUNDS):
                    seen[case][system].append(figure)
    if XOSCAR in systems:
        seen["pipelined"][BATCH] = seen["batched"][XOSCAR]

    trip = _row("Round trip to another process", "µs", seen["round_trip"])
    yield _race(trip, 30)
    ahead = "faster than the socket and every peer", dict.fromkeys((*PEERS, SOCKET), 1)
    yield _beating(replace(trip, case="Round trip, the median start", on_page=False), *ahead)
    slowest = max(seen["round_trip"][FERRULE]) * 1e6
    worst = replace(trip, case="Round trip, the worst start", ferrule=slowest, on_page=False)
    yield from (_race(worst, 20), _beating(worst, *ahead))
    for case, key in ("", "busy"), (", mean", "busy mean"):
        busy = _row(f"Round trip with every core busy{case}", "µs", seen[key])
        yield _beating(busy, "no slower than the last release", {RELEASED: 1})
    awaited = _row("Awaited round trip", "µs", seen["awaited"])
    yield _beating(awaited, "within 1.2 times the asyncio floor", {ASYNCIO: 1 / 1.2})
    yield _race(_row("Pipelined calls", "a second", seen["pipelined"]), 60)
    yield _row("Call with a 64 MiB array", "ms", seen["large"])
    yield _at_most(_row("Idle worker, CPU in one second", "µs", seen["idle"]), 10)
    yield _at_most(_row("Idle worker, memory", "MiB", seen["memory"]), 25)
    yield _race(_row("Interpreter start to first reply", "ms", seen["start"]), 3)
    yield _race(_row("Stop and exit", "ms", seen["stop"]), 10)


def importing() -> Iterator[Row]:
    # os._exit leaves the interpreter's teardown out of it.
    modules = {FERRULE: "ferrule.actor", MONARCH: "monarch.actor", SOCKET: "os"}
    sources = {s: f"import os, {m}; os._exit(0)" for s, m in modules.items() if installed(s)}
    run = partial(subprocess.run, check=True)
    works = {s: partial(run, [sys.executable, "-c", source]) for s, source in sources.items()}
    seconds = commands_in_turns(works, repeat=STARTS)
    bare = seconds.pop(SOCKET)
    extra = {system: [each - bare for each in seen.each] for system, seen in seconds.items()}
    yield _at_most(_row("Import, above a bare interpreter", "ms", extra), 50)


def eight_procs() -> Iterator[Row]:
    seen = _figures()
    for turn in range(3):
        for system in filter(installed, (FERRULE, MONARCH, SOCKET)):
            job = Job(system, 8)
            seen["call"][system].append(median(job.run_for("fan_out", 0.3)))
            # Monarch takes seconds to see a death.
            if system != MONARCH or turn == 0:
                seen["death"][system].append(max(job.run("death", 1 if system == MONARCH else 8)))
            job.stop()
    yield _race(_row("Call to 8 procs", "µs", seen["call"]), 8)
    case = "From killing a proc to its caller's error, at worst"
    yield _at_most(_row(case, "ms", seen["death"]), 100)


def scaling() -> Iterator[Row]:
    def measure(procs: int, systems: list[str]) -> Iterator[Row]:
        seen = _figures()
        for system in filter(installed, systems):
            job = Job(system, procs)
            seen["start"][system].append(job.start_seconds / procs)
            seen["memory"][system].append(job.mib("Pss") / procs)
            job.stop()
        yield _row(f"{procs} procs, start time for each", "ms", seen["start"])
        yield _row(f"{procs} procs, memory for each", "MiB", seen["memory"])

    # 128 of Monarch's procs would take most of a small host's memory.
    few, many = measure(16, [FERRULE, MONARCH, SOCKET] * 3), measure(128, [FERRULE, SOCKET])
    for at_16, at_128 in zip(few, many, strict=True):
        yield at_16
        # The page has 128 procs beside those from a template.
        linear = at_128.ferrule <= 1.2 * at_16.ferrule
        yield replace(at_128, goal="at most 1.2 times that of 16", met=linear, on_page=False)


GROUPS: list[Callable[[], Iterator[Row]]] = [one_proc, importing, eight_procs, scaling]

if __name__ == "__main__":
    for absent in (system for system in (*PEERS, ICEORYX) if not installed(system)):
        print(f"{absent} is not installed, so its figures are left out.", file=sys.stderr)
    for group in GROUPS:
        for row in group():
            print(row.to_json(), flush=True)
