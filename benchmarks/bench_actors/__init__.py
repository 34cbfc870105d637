"""Actors.

One program, whose actor class is in `__main__`, runs on Ferrule and on Monarch by changing its
import. The floor is `pickle` over a Unix socket between bare interpreters; "with asyncio" it has
an event loop at each end. They take turns, and each figure is a median. Pipelined calls are made
2,000 at a time (200 for the floor, whose sockets would fill). An idle worker's memory is its
resident size; a mesh's is the sum of its procs' proportional sizes. With Monarch installed, all
run in a network namespace of their own.
"""

import json
import subprocess
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from benchmarks.harness import Row


def run() -> Iterable[Row]:
    command = [sys.executable, "-m", "benchmarks.bench_actors.cases"]
    if find_spec("monarch") is None:
        print("Monarch is not installed, so its figures are left out.", file=sys.stderr)
    else:
        isolated = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        command = [*isolated, *command]
    root = Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True) as cases:
        assert cases.stdout is not None
        for line in cases.stdout:
            yield Row(**json.loads(line))
    if cases.returncode:
        raise subprocess.CalledProcessError(cases.returncode, command)
