"""Actors.

A job is a script that calls actors in other processes of its host. One script runs on Ferrule and
on Monarch by changing its import. Ray runs the call as a compiled graph, and its start includes
`ray.init`. xoscar runs on uvloop, and its calls are always awaited. torch is installed, and
the workers of Ray and xoscar then import it, which counts in their memory and start.

The floors are `pickle` over a Unix socket between bare interpreters, the same with an asyncio loop
at each end, and iceoryx2, which passes one integer through shared memory while both ends poll
without rest. Pipelined calls are made 2,000 at a time (Ray 10, the socket 200); xoscar's `batch`
sends them all as one message. A worker's memory is its resident size, and a mesh's is the sum of
its procs' proportional sizes.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from benchmarks import released
from benchmarks.harness import Row
from benchmarks.offline_ray import offline_environ

ISOLATED = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def run() -> Iterable[Row]:
    """Runs `cases.py` in a network namespace that has only loopback."""
    command = [*ISOLATED, sys.executable, "-m", "benchmarks.bench_actors.cases"]
    with tempfile.TemporaryDirectory(prefix="bench") as home:
        environ = offline_environ(home)
        if wheel := released.find():
            released.unpack(wheel, Path(home, released.FOLDER))
        root = Path(__file__).parents[2]
        with subprocess.Popen(command, cwd=root, env=environ, stdout=subprocess.PIPE) as cases:
            assert cases.stdout is not None
            yield from map(Row.from_json, cases.stdout)
    if cases.returncode:
        raise subprocess.CalledProcessError(cases.returncode, command)
