"""The systems that are compared, and a running job on one of them."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

from benchmarks import released

FERRULE, RELEASED = "Ferrule", "Ferrule's last release"
MONARCH, RAY, XOSCAR = "Monarch", "Ray's compiled graph", "xoscar"
SOCKET, ASYNCIO, ICEORYX = "pickle over a socket", "pickle with asyncio", "iceoryx2"

_SCRIPTS = {
    FERRULE: ["client.py", "ferrule.actor"],
    RELEASED: ["client.py", "ferrule.actor"],
    MONARCH: ["client.py", "monarch.actor"],
    RAY: ["ray_peer.py"],
    XOSCAR: ["xoscar_peer.py"],
    SOCKET: ["floor.py"],
    ASYNCIO: ["loops.py"],
    ICEORYX: ["iceoryx_floor.py"],
}
_PACKAGES = {MONARCH: "monarch", RAY: "ray", XOSCAR: "xoscar", ICEORYX: "iceoryx2"}
# It ends with its parent.
_SPIN = """
import os, sys
os.sched_setaffinity(0, [int(sys.argv[1])])
print(flush=True)
while os.getppid() == int(sys.argv[2]):
    sum(range(100_000))
"""


def _released_folder() -> Path:
    return Path.home() / released.FOLDER


def installed(system: str) -> bool:
    if system == RELEASED:
        return _released_folder().exists()
    return system not in _PACKAGES or find_spec(_PACKAGES[system]) is not None


class Job:
    """A running script of this folder. `client.py` says what they all answer to."""

    def __init__(self, system: str, procs: int) -> None:
        script, *args = _SCRIPTS[system]
        command = [sys.executable, str(Path(__file__).with_name(script)), *args, str(procs)]
        environ = dict(os.environ)
        if system == RELEASED:
            environ["PYTHONPATH"] = str(_released_folder())
        start = time.perf_counter()
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environ
        )
        self.pids = [int(pid) for pid in self._answer()]
        self.start_seconds = time.perf_counter() - start
        if system == RELEASED:
            for pid in self._process.pid, *self.pids:
                if environ["PYTHONPATH"] not in Path(f"/proc/{pid}/maps").read_text():
                    raise RuntimeError(f"Process {pid} has not loaded the last release.")

    def _answer(self) -> list[str]:
        for line in self._process.stdout or ():
            if line.startswith("= "):
                return line.split()[1:]
        raise RuntimeError(f"{self._process.args!r} ended without an answer")

    def run(self, case: str, count: int) -> list[float]:
        print(case, count, file=self._process.stdin, flush=True)
        return [float(seconds) for seconds in self._answer()]

    def run_for(self, case: str, seconds: float) -> list[float]:
        """After 20 runs to warm up, as many as take about that long."""
        each = fmean(self.run(case, 20)[5:])
        return self.run(case, min(max(int(seconds / each), 50), 20_000))

    def mib(self, field: str) -> float:
        pages = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in self.pids)
        return sum(int(page.split(f"\n{field}:")[1].split()[0]) for page in pages) / 1024

    def cpu_seconds(self) -> float:
        """The clock is `clock_getcpuclockid`'s, which also counts threads that have ended."""
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in self.pids)

    def stop(self) -> float:
        start = time.perf_counter()
        self._process.communicate()
        if self._process.returncode:
            raise subprocess.CalledProcessError(self._process.returncode, self._process.args)
        return time.perf_counter() - start


@contextmanager
def every_core_busy() -> Iterator[None]:
    with ExitStack() as stack:
        for core in os.sched_getaffinity(0):
            command = [sys.executable, "-S", "-c", _SPIN, str(core), str(os.getpid())]
            spinner = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(spinner.kill)
            assert spinner.stdout is not None and spinner.stdout.readline()
        yield
