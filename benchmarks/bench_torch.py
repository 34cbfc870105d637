"""Torch extensions.

A small extension on the C++ ABI is built for torch 2.7 and 2.10 into one wheel, whose selector
loads the right build. A load is the best of 40, each in a fork of a process that has imported
torch. A build is `ferrule-tools wheel` with torch cached and the compiler cache off.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Row
from ferrule_tools.matrix import cells
from ferrule_tools.matrix.environments import environment

PROJECT = Path(__file__).parent.parent / "tests/packaging/programs/torch_probe"
RELEASES = ("2.7", "2.10")

_LOADS = """
import ctypes, importlib.util, json, os, pathlib, time, timeit, torch, probe

package = pathlib.Path(probe.__path__[0])
builds = package.parent / "probe.torch/2.10"

def import_from(path):
    importlib.util.module_from_spec(importlib.util.spec_from_file_location("probe._module", path))

def in_a_fork(load, path):
    reader, writer = os.pipe()
    if not os.fork():
        start = time.perf_counter()
        load(path)
        os.write(writer, str(time.perf_counter() - start).encode())
        os._exit(0)
    os.close(writer)
    os.wait()
    with open(reader) as answer:
        return float(answer.read())

def best(measure, name):
    paths = [str(next(folder.glob(name + "*.so"))) for folder in (package, builds)]
    return list(map(min, zip(*([measure(path) for path in paths] for _ in range(40)))))

def call(path):
    return timeit.timeit(ctypes.CDLL(path).probe_minor, number=20_000) / 20_000

def address(path):
    return ctypes.cast(ctypes.CDLL(str(path)).probe_minor, ctypes.c_void_p).value

print(json.dumps({
    "import": best(lambda path: in_a_fork(import_from, path), "_module"),
    "path": best(lambda path: in_a_fork(torch.ops.load_library, path), "_operators"),
    "call": best(call, "_operators"),
    "same": address(probe.OPERATORS) == address(next(builds.glob("_operators*"))),
}))
"""


def _build(out: Path, run: str) -> tuple[Path, float, float]:
    """The wheel, the seconds that it took, and those of the project's backend."""
    command = [sys.executable, "-m", "ferrule_tools", "wheel", str(PROJECT), "-o", str(out)]
    command += ["--python", "3.12", "--torch", ",".join(RELEASES)]
    command += ["--env", "CCACHE_DISABLE=1", "--env", f"RUN={out}/{run}"]
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    seconds = time.perf_counter() - start
    own = re.findall(r"build \S+: done in ([\d.]+) s", done.stderr)
    return Path(done.stdout.strip()), seconds, sum(map(float, own))


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        _build(Path(scratch), "warm-up")
        wheel, seconds, own = _build(Path(scratch), "measured")
        with environment(cells.select("2.10/3.12")[0], [wheel]) as made:
            command = [str(made.executable), "-c", _LOADS]
            times = json.loads(subprocess.check_output(command, env=made.variables(), cwd=scratch))
    for key, case in (("import", "Load by `import`"), ("path", "Load by `torch.ops.load_library`")):
        ours, direct = (1e3 * each for each in times[key])
        yield Row(case, "ms", ours, {"no selector": direct}, "under 5 ms more", ours - direct < 5)
    ours, direct = (1e9 * each for each in times["call"])
    goal = "the same address"
    yield Row("A call through ctypes", "ns", ours, {"no selector": direct}, goal, times["same"])
    ours, direct = seconds / len(RELEASES), own / len(RELEASES)
    beside = {"the project's backend": direct}
    yield Row(
        "Build for one release of torch",
        "s",
        ours,
        beside,
        "at most 15 s more",
        ours - direct <= 15,
    )
