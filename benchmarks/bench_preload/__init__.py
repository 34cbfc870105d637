"""Procs from a template.

With `preload`, procs are forked from a template process that has imported those modules. A job is
timed from its interpreter's start until an actor in each proc has replied, so the template's start
is included. Memory is the sum of the proportional sizes of the procs and their template. Each actor
that uses torch adds two tensors, and so does the one interpreter beside them.
"""

import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

from benchmarks.harness import OverStarts, Row

FORKED, AFRESH, ALONE = "forked", "without `preload`", "one `import torch`"
_ALONE = "import os, torch; torch.ones(4) + 1; print(os.getpid(), flush=True); input()"


class Cost(NamedTuple):
    seconds: OverStarts
    mib: OverStarts


def _once(arguments: Sequence[str]) -> tuple[float, float]:
    start, pipe = perf_counter(), subprocess.PIPE
    with subprocess.Popen([sys.executable, *arguments], stdin=pipe, stdout=pipe, text=True) as job:
        assert job.stdout is not None
        pids = job.stdout.readline().split()
        seconds = perf_counter() - start
        pages = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids]
        job.communicate("\n")
    if job.returncode:
        raise subprocess.CalledProcessError(job.returncode, job.args)
    return seconds, sum(int(page.split("\nPss:")[1].split()[0]) for page in pages) / 1024


def _in_turns(jobs: Mapping[str, Sequence[str]], repeat: int) -> dict[str, Cost]:
    turns = [{name: _once(job) for name, job in jobs.items()} for _ in range(repeat)]
    return {
        name: Cost(OverStarts(t[name][0] for t in turns), OverStarts(t[name][1] for t in turns))
        for name in jobs
    }


def _meshes(procs: int, *modules: str) -> dict[str, list[str]]:
    script = str(Path(__file__).with_name("client.py"))
    return {how: [script, str(procs), how, *modules] for how in (FORKED, AFRESH)}


def bare(procs: int = 128, repeat: int = 5) -> Iterable[Row]:
    costs = _in_turns(_meshes(procs), repeat)
    ms = {name: cost.seconds.times(1e3 / procs) for name, cost in costs.items()}
    mib = {name: cost.mib.times(1 / procs) for name, cost in costs.items()}
    case, ours = f"{procs} procs with `preload=[]`", ms.pop(FORKED)
    yield Row(f"{case}, start time for each", "ms", ours, ms, "under 5 ms", ours < 5)
    yield Row(f"{case}, memory for each", "MiB", mib.pop(FORKED), mib)


def with_torch(procs: int = 8, repeat: int = 5) -> Iterable[Row]:
    costs = _in_turns({ALONE: ["-c", _ALONE], **_meshes(procs, "torch")}, repeat)
    ours, case = costs.pop(FORKED), f"{procs} procs that use torch, with `preload`"
    seconds = {name: cost.seconds for name, cost in costs.items()}
    met = ours.seconds <= 1.5 * seconds[ALONE]
    yield Row(f"{case}: ready", "s", ours.seconds, seconds, f"within 1.5 times {ALONE}", met)
    mib = {name: cost.mib for name, cost in costs.items()}
    met = ours.mib < 2 * mib[ALONE]
    yield Row(f"{case}: memory", "MiB", ours.mib, mib, f"under twice that of {ALONE}", met)


def run() -> Iterable[Row]:
    yield from bare()
    if find_spec("torch") is None:
        print("torch is not installed, so its cases are left out.", file=sys.stderr)
    else:
        yield from with_torch()
