"""The wall time of a command, and the CPU time of every process that it starts."""

import ctypes
import multiprocessing
import os
import resource
import subprocess
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

_PR_SET_CHILD_SUBREAPER = 36


@dataclass(frozen=True)
class Times:
    """In seconds. `cpu` is user and system time together."""

    wall: float
    cpu: float


def time_tree(command: Sequence[str | Path], env: Mapping[str, str], *, cores: int) -> Times:
    """Runs `command` on at most `cores` cores. A daemon that outlives it is counted, and killed.

    Raises:
        subprocess.CalledProcessError: The command failed.
    """
    # In a process of its own, which has no other children.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_time_as_reaper, command, dict(env), cores).result()


def _time_as_reaper(command: Sequence[str | Path], env: Mapping[str, str], cores: int) -> Times:
    """Only a process that is reaped adds to its parent's count, so this one adopts all orphans."""
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), "cannot adopt orphans")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    start = time.perf_counter()
    try:
        subprocess.run(command, env=env, check=True)
        wall = time.perf_counter() - start
    finally:
        while orphans := psutil.Process().children():
            for orphan in orphans:
                with suppress(psutil.NoSuchProcess):
                    orphan.kill()
                os.waitpid(orphan.pid, 0)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return Times(wall, used.ru_utime + used.ru_stime)
