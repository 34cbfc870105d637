import contextlib
import os
import signal
import subprocess
import sys
import textwrap

import pytest
from actor_kit import LONG, Worker, is_running, read_proc

import ferrule
import ferrule.actor
from ferrule.alloc import LocalAllocator, ProcessAllocator


@pytest.fixture
def configure():
    names = set()

    def change(**values):
        names.update(values)
        ferrule.configure(**values)

    yield change
    ferrule.configure(**dict.fromkeys(names))


@pytest.fixture(scope="session")
def host():
    with ProcessAllocator().allocate() as hosts:
        yield hosts


@pytest.fixture(scope="session")
def procs(host):
    """Four processes that no test may harm."""
    with host.spawn_procs({"dp": 2, "tp": 2}, name="shared") as mesh:
        yield mesh


@pytest.fixture(scope="session")
def proc(procs):
    return procs.slice(dp=0, tp=0)


@pytest.fixture(scope="module", params=["process", "local"])
def any_procs(request, procs):
    if request.param == "process":
        yield procs
    else:
        with LocalAllocator().allocate() as hosts:
            yield hosts.spawn_procs({"dp": 2, "tp": 2})


@pytest.fixture
def spawn():
    """`ProcMesh.spawn`, for actors that stop with the test."""
    meshes = []

    def start(where, cls=Worker, /, *args, **kwargs):
        meshes.append(where.spawn(cls.__name__.lower(), cls, *args, **kwargs))
        return meshes[-1]

    yield start
    for mesh in reversed(meshes):
        ferrule.actor.ActorMesh.stop(mesh).get(LONG)


@pytest.fixture
def latch(tmp_path, spawn):
    """A file that `Worker.hold` waits for. It is made at the latest before the actors stop."""
    yield tmp_path / "latch"
    (tmp_path / "latch").touch()


class Programs:
    """Runs clients, and finds every process that descends from them."""

    HEADER = "import os, signal, sys, time\nfrom ferrule.actor import *\nfrom actor_kit import *\n"

    def __init__(self, folder):
        self.folder = folder
        self._mark = os.urandom(8).hex()

    def start(self, source, *, file=None, env=(), **options):
        source = self.HEADER + textwrap.dedent(source)
        if file:
            (self.folder / file).write_text(source)
        path = filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")])
        environ = {**os.environ, "PYTHONPATH": os.pathsep.join(path), "TEST_MARK": self._mark}
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        return subprocess.Popen(
            [sys.executable, *([file] if file else ["-c", source])],
            cwd=self.folder,
            env={**environ, **dict(env)},
            encoding="utf-8",
            **{**pipes, **options},
        )

    def run(self, source, *, status=0, **options):
        """The program's output and errors. Nothing that it started may outlast it."""
        client = self.start(source, **options)
        out, err = client.communicate(timeout=LONG)
        assert client.returncode == status, err
        assert self.alive() == []
        return out, err

    def alive(self):
        mark = f"TEST_MARK={self._mark}".encode()
        pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
        return [pid for pid in pids if mark in read_proc(pid, "environ") and is_running(pid)]


@pytest.fixture
def programs(tmp_path):
    runner = Programs(tmp_path)
    yield runner
    for pid in runner.alive():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
