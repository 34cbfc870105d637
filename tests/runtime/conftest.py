"""These tests run against the installed wheel, with any torch or none."""

import importlib.util
import inspect
import os
import queue
import subprocess
import sys
import time

import pytest
from hypothesis import HealthCheck, settings

import ferrule
import ferrule.actor

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    lacking = {}
    if importlib.util.find_spec("torch") is None:
        lacking["torch"] = "needs torch"
    if not os.path.exists("/dev/nvidiactl"):
        lacking["gpu"] = "needs an NVIDIA GPU"
    for item in items:
        for marker, reason in lacking.items():
            if item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(scope="module", autouse=True)
def keep_buffer_address():
    """A process that meets other hosts sets this, and later files' programs would inherit it."""
    before = os.environ.get("FERRULE_BUFFER_ADDRESS")
    yield
    if os.environ.get("FERRULE_BUFFER_ADDRESS") != before:
        ferrule.configure(buffer_address=before)


@pytest.fixture(autouse=True)
def faults(monkeypatch, request):
    """The failures that reach the client, which so stay off the terminal."""
    if "faults" in inspect.signature(request.function).parameters:
        # An earlier test may have killed a proc and not waited for the report of that.
        time.sleep(0.2)
    found = queue.Queue()
    monkeypatch.setattr(ferrule.actor, "unhandled_fault_hook", found.put)
    return found


@pytest.fixture(scope="session")
def torch():
    return pytest.importorskip("torch", reason="needs torch")


FORK_THEN_THREAD = """
import os, threading
first, second = threading.Event(), threading.Event()
threads = [threading.Thread(target=event.wait, daemon=True) for event in (first, second)]
for thread in threads:
    thread.start()
if child := os.fork():
    os._exit(bool(os.waitpid(child, 0)[1]))
threading.Thread(target=first.wait, daemon=True).start()
threading.Thread(target=int).start()
os._exit(0)
"""


@pytest.fixture(scope="session")
def threads_after_fork():
    """qemu-user 7.2 aborts when the fork of a process with threads starts one."""
    if subprocess.run([sys.executable, "-c", FORK_THEN_THREAD], capture_output=True).returncode:
        pytest.skip("needs clone() to start a thread after fork(), which crashes this emulator")


@pytest.fixture(scope="session")
def subreapers():
    """Under qemu-user no process can adopt orphans, so no proc is forked from a template."""
    adopt = "from ferrule._native.channel import adopt_orphans; adopt_orphans()"
    if b"OSError" in subprocess.run([sys.executable, "-c", adopt], capture_output=True).stderr:
        pytest.skip("needs prctl(PR_SET_CHILD_SUBREAPER), which this emulator lacks")


@pytest.fixture(scope="session")
def memory_limits():
    probe = "import mmap, resource as r; r.setrlimit(r.RLIMIT_AS, (1 << 29,) * 2)"
    probe += "; mmap.mmap(-1, 1 << 30)"
    if not subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode:
        pytest.skip("needs RLIMIT_AS, which qemu-user ignores")
