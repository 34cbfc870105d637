"""Suspends a process for a test. `kill` returns first, while the other threads may still serve."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PATIENCE = 60


def _runs(pid: int) -> bool:
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            if (thread / "stat").read_bytes().rpartition(b")")[2].split()[0] != b"T":
                return True
    return False


def suspend(pid: int) -> None:
    """Returns once every thread of the process has stopped."""
    os.kill(pid, signal.SIGSTOP)
    deadline = time.monotonic() + _PATIENCE
    while _runs(pid):
        assert time.monotonic() < deadline, f"process {pid} did not stop"
        time.sleep(0.001)


@contextmanager
def suspended(pid: int) -> Iterator[None]:
    try:
        suspend(pid)
        yield
    finally:
        os.kill(pid, signal.SIGCONT)
