"""Importing costs nothing that shows, faults in native code are exceptions, and exit is clean."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ferrule._native import _testing, devices

IMPORTS = """
import os, sys
threads = os.listdir("/proc/self/task")
import ferrule.buffer, ferrule.collective
assert os.listdir("/proc/self/task") == threads
assert not {"torch", "numpy", "asyncio", "cloudpickle"} & set(sys.modules)
with ferrule.buffer.RDMABuffer(b"x") as handle:
    handle.read_into(bytearray(1)).get()
with open("/proc/self/maps") as maps:
    assert not [line for line in maps if "libcuda" in line or "libnccl" in line]
"""

# CPython ends a daemon thread that wants the GIL back by unwinding through its native frames.
EXITS = """
import mmap, os, sys, threading
from ferrule._native import devices
from ferrule.buffer import TCPBuffer, rdma_overrides
os.environ["FERRULE_RDMA_DEVICES"] = "none"
handle = TCPBuffer(bytearray(1 << 16))
calls = [lambda: devices.rdma_survey(rdma_overrides())] * 2
calls += [lambda: handle.read_into(bytearray(1 << 16)).get()] * 2
# Freeing an mmap releases the GIL from inside Python, here below a Rust destructor.
calls += [lambda: handle.read_into(mmap.mmap(-1, 1 << 16)).get()]
calls += [lambda: TCPBuffer(mmap.mmap(-1, 1 << 16)).drop().get()] * 2
def loop(call, started):
    call()
    started.set()
    while True:
        call()
for call in calls:
    threading.Thread(target=loop, args=(call, started := threading.Event()), daemon=True).start()
    started.wait()
"""


def outcome(program):
    command = [sys.executable, "-W", "error", "-c", program]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_importing_starts_no_thread_loads_no_driver_and_prints_nothing():
    assert outcome(IMPORTS) == (0, "")


def test_a_rust_panic_becomes_a_python_exception():
    with pytest.raises(BaseException, match="provoked") as raised:
        _testing.provoke_panic()
    assert raised.type.__name__ == "PanicException"
    assert devices.linked()


@pytest.mark.parametrize("times", [6, pytest.param(200, marks=pytest.mark.slow)])
def test_exit_with_daemon_threads_inside_native_calls(times):
    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(outcome, [EXITS] * times)) == {(0, "")}
