"""Runs the jobs in turn, and prints each row as a line of JSON."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from benchmarks.harness import Row, interleaved

FERRULE, MONARCH, FLOOR, LOOPS = "Ferrule", "Monarch", "floor", "floor with asyncio"
SCRIPTS = {FLOOR: "floor.py", LOOPS: "loops.py"}
MODULES = {FERRULE: "ferrule.actor"} | ({MONARCH: "monarch.actor"} if find_spec("monarch") else {})
SYSTEMS = [*MODULES, FLOOR]
IDLE_SECONDS = 2


class Job:
    """A running `client.py`, `floor.py` or `loops.py`."""

    def __init__(self, system: str, procs: int) -> None:
        script, *args = [SCRIPTS[system]] if system in SCRIPTS else ["client.py", MODULES[system]]
        command = [sys.executable, str(Path(__file__).with_name(script)), *args, str(procs)]
        start = time.perf_counter()
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.pids = [int(pid) for pid in self._answer()]
        self.start_seconds = time.perf_counter() - start

    def _answer(self) -> list[str]:
        for line in self._process.stdout or ():
            if line.startswith("= "):
                return line.split()[1:]
        raise RuntimeError(f"{self._process.args!r} ended without an answer")

    def run(self, case: str, count: int) -> list[float]:
        print(case, count, file=self._process.stdin, flush=True)
        return [float(seconds) for seconds in self._answer()]

    def mib(self, field: str) -> float:
        pages = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in self.pids)
        return sum(int(page.split(f"\n{field}:")[1].split()[0]) for page in pages) / 1024

    def cpu_seconds(self) -> float:
        threads = (t for pid in self.pids for t in Path(f"/proc/{pid}/task").glob("*/schedstat"))
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9

    def stop(self) -> float:
        start = time.perf_counter()
        self._process.communicate()
        if self._process.returncode:
            raise subprocess.CalledProcessError(self._process.returncode, self._process.args)
        return time.perf_counter() - start


@contextmanager
def _running(procs: int, systems: Sequence[str] = SYSTEMS) -> Iterator[dict[str, Job]]:
    with ExitStack() as stack:
        jobs = {}
        for system in systems:
            jobs[system] = Job(system, procs)
            stack.callback(jobs[system].stop)
        yield jobs


def _in_turns(jobs: Mapping[str, Job], case: str, count: int, turns: int = 9) -> dict[str, float]:
    """Median seconds. Monarch makes a tenth of the runs, which take it as long."""
    times: dict[str, list[float]] = {system: [] for system in jobs}
    for _ in range(turns):
        for system, job in jobs.items():
            times[system] += job.run(case, max(1, count // 10) if system == MONARCH else count)
    return {system: median(seen) for system, seen in times.items()}


def _row(
    case: str,
    unit: str,
    figures: Mapping[str, float],
    goal: str = "",
    test: Callable[[float], bool] | None = None,
) -> Row:
    scale = {"µs": 1e6, "ms": 1e3}.get(unit, 1)
    others = {system: figure * scale for system, figure in figures.items()}
    ours = others.pop(FERRULE)
    return Row(case, unit, ours, others, goal, test(ours) if test else None)


def _race(case: str, unit: str, seconds: Mapping[str, float], factor: int) -> Row:
    met = seconds[FERRULE] * factor <= seconds[MONARCH] if MONARCH in seconds else None
    figures = {system: 1 / s for system, s in seconds.items()} if unit == "a second" else seconds
    goal = f"{factor} times faster than Monarch"
    return _row(case, unit, figures, goal, None if met is None else lambda _: met)


def one_proc() -> Iterator[Row]:
    with _running(1) as jobs:
        yield _race("Round trip to another process", "µs", _in_turns(jobs, "round_trip", 1000), 12)
        yield _race("Pipelined calls", "a second", _in_turns(jobs, "pipelined", 5), 20)

        time.sleep(0.5)
        before = {system: job.cpu_seconds() for system, job in jobs.items()}
        time.sleep(IDLE_SECONDS)
        spent = {s: (job.cpu_seconds() - before[s]) / IDLE_SECONDS for s, job in jobs.items()}
        yield _row("Idle worker, CPU each second", "µs", spent, "under 10 µs", lambda us: us < 10)
        sizes = {system: job.mib("Rss") for system, job in jobs.items()}
        yield _row("Idle worker, memory", "MiB", sizes, "at most 25 MiB", lambda mib: mib <= 25)

        with _running(1, [LOOPS]) as loops:
            awaited = _in_turns(jobs | loops, "awaited", 500)
        yield _row("Awaited round trip to an async endpoint", "µs", awaited)
        yield _row("Call with a 64 MiB array", "ms", _in_turns(jobs, "large", 2, turns=4))


def against_the_floor() -> Iterator[Row]:
    # One start of a job can be a quarter slower than the next for as long as it runs.
    starts = []
    for _ in range(11):
        with _running(1, [FERRULE, FLOOR]) as jobs:
            starts.append(_in_turns(jobs, "round_trip", 1000))
    trip = {system: median(start[system] for start in starts) for system in (FERRULE, FLOOR)}
    case, goal = "Round trip, over 11 starts of each", "at most 1.5 times the floor"
    yield _row(case, "µs", trip, goal, lambda us: us <= 1.5e6 * trip[FLOOR])


def eight_procs() -> Iterator[Row]:
    with _running(8) as jobs:
        yield _race("Call to 8 procs", "µs", _in_turns(jobs, "fan_out", 400), 8)
        worst = {s: max(job.run("death", 1 if s == MONARCH else 8)) for s, job in jobs.items()}
        case = "From killing a proc to its caller's error, at worst"
        yield _row(case, "ms", worst, "within 100 ms", lambda ms: ms <= 100)


def start_and_exit() -> Iterator[Row]:
    starts: dict[str, list[float]] = {system: [] for system in SYSTEMS}
    stops: dict[str, list[float]] = {system: [] for system in SYSTEMS}
    for _ in range(9):
        for system in SYSTEMS:
            job = Job(system, 1)
            starts[system].append(job.start_seconds)
            stops[system].append(job.stop())
    for case, times, factor in (
        ("Interpreter start to first reply", starts, 3),
        ("Stop and exit", stops, 10),
    ):
        yield _race(case, "ms", {system: median(seen) for system, seen in times.items()}, factor)


def importing() -> Iterator[Row]:
    # os._exit leaves the interpreter's teardown out of it.
    sources = {s: f"import os, {m}; os._exit(0)" for s, m in {**MODULES, FLOOR: "os"}.items()}
    run = partial(subprocess.run, check=True)
    works = {s: partial(run, [sys.executable, "-c", source]) for s, source in sources.items()}
    seconds = interleaved(works, repeat=11)
    extra = {system: seconds[system] - seconds[FLOOR] for system in MODULES}
    case = "Import, above a bare interpreter"
    yield _row(case, "ms", extra, "at most 50 ms", lambda ms: ms <= 50)


def scaling() -> Iterator[Row]:
    def measure(procs: int, systems: list[str]) -> tuple[dict[str, float], dict[str, float]]:
        seconds, sizes = {}, {}
        for system in systems:
            job = Job(system, procs)
            seconds[system], sizes[system] = job.start_seconds / procs, job.mib("Pss") / procs
            job.stop()
        return seconds, sizes

    # 128 of Monarch's procs would take most of a small host's memory.
    few, many = measure(16, SYSTEMS), measure(128, [FERRULE, FLOOR])
    for what, unit, at_16, at_128 in zip(
        ("start time", "memory"), ("ms", "MiB"), few, many, strict=True
    ):
        linear = at_128[FERRULE] <= 1.2 * at_16[FERRULE]
        yield _row(f"16 procs, {what} for each", unit, at_16)
        row = _row(f"128 procs, {what} for each", unit, at_128)
        yield Row(row.case, unit, row.ferrule, row.others, "at most 1.2 times that of 16", linear)


if __name__ == "__main__":
    groups = [against_the_floor, one_proc, eight_procs, start_and_exit, importing, scaling]
    for group in groups:
        if not sys.argv[1:] or group.__name__ in sys.argv[1:]:
            for row in group():
                print(json.dumps(asdict(row)), flush=True)
