"""What an import may leave behind that a fork would lose, or that all the forks would share."""

from __future__ import annotations

import gc
import os
import signal
import sys
import threading
import warnings
from contextlib import suppress
from typing import Any

from ferrule._messaging import job_if_started
from ferrule._threads import await_thread_exits

#: Files that have no state for their holders to share.
_STATELESS = ("/dev/null", "/dev/random", "/dev/urandom")
_CUDA_ERROR_NOT_INITIALIZED = 3
_TIMERS = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)


class Unfit(Exception):
    """Why a fork of this process would differ from a fresh proc."""


def open_files() -> dict[str, str]:
    """What each descriptor leads to."""
    found = {}
    for fd in os.listdir("/proc/self/fd"):
        # One of them was the listing's own, and is closed already.
        with suppress(FileNotFoundError):
            found[fd] = os.readlink(f"/proc/self/fd/{fd}")
    return found


def instances_of(cls: type) -> list[Any]:
    # Not `isinstance`, which asks each object for its `__class__`, and so wakes lazy ones.
    return [each for each in gc.get_objects() if issubclass(type(each), cls)]


def _check_cuda(library: str) -> None:
    import ctypes

    count = ctypes.c_int()
    if ctypes.CDLL(library).cuDeviceGetCount(ctypes.byref(count)) != _CUDA_ERROR_NOT_INITIALIZED:
        raise Unfit("the import initialises CUDA, which does not survive a fork")


def _check_memory() -> None:
    with open("/proc/self/maps", errors="replace") as file:
        mappings = {(row[1], row[-1]) for line in file if (row := line.strip().split(None, 5))}
    for path in {path for _, path in mappings if os.path.basename(path).startswith("libcuda.so")}:
        _check_cuda(path)
    for access, path in mappings:
        if access[1] == "w" and access[3] == "s":
            raise Unfit(f"the import maps {path} as shared memory, which all forks would write to")


def _check_files(before: dict[str, str]) -> None:
    now = open_files()
    for fd, path in before.items():
        if now.get(fd) != path:
            raise Unfit(f"the import closes or replaces descriptor {fd}")
    for fd, path in now.items():
        if fd not in before and path not in _STATELESS:
            raise Unfit(f"the import leaves {path} open, which all forks would share")


def _check_temporary_folders() -> None:
    tempfile = sys.modules.get("tempfile")
    for folder in instances_of(tempfile.TemporaryDirectory) if tempfile else ():
        if os.path.exists(vars(folder).get("name", "")):
            raise Unfit("the import makes a temporary folder, which one fork would remove for all")


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _try_a_fork() -> None:
    """Threads are counted after it, since OpenBLAS ends its own before a fork, for the time being.

    torch marks a fork as unable to use CUDA once the parent has asked for it, even in vain.
    """
    with warnings.catch_warnings():
        # Python 3.12 warns of the very threads that this is to find.
        warnings.simplefilter("ignore")
        pid = os.fork()
    if not pid:
        try:
            is_marked = getattr(sys.modules.get("torch._C"), "_cuda_isInBadFork", bool)
            os._exit(is_marked())
        finally:
            os._exit(1)
    await_thread_exits(map(int, os.listdir("/proc/self/task")))
    if len(os.listdir("/proc/self/task")) > 1:
        raise Unfit("the import starts a native thread, which a fork would lack")
    with suppress(ChildProcessError):
        if os.waitpid(pid, 0)[1]:
            raise Unfit("the import has torch look for GPUs, after which a fork cannot use them")


def check_forkable(files_before: dict[str, str]) -> None:
    """`files_before` is what `open_files` gave before the import.

    Raises:
        Unfit: A fork would differ from a fresh proc.
    """
    if job_if_started() is not None:
        raise Unfit("the import uses actors, for which it must be in its own proc")
    _check_memory()
    for thread in threading.enumerate():
        if thread is not threading.main_thread():
            raise Unfit(f"the import starts the thread {thread.name!r}, which a fork would lack")
    if _has_children():
        raise Unfit("the import starts a process, which all forks would share")
    if any(signal.getitimer(timer)[0] for timer in _TIMERS):
        raise Unfit("the import sets an alarm, which a fork would lack")
    _check_files(files_before)
    _check_temporary_folders()
    _try_a_fork()
