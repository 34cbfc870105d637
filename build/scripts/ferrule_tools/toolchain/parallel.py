"""How many compiles run at once: no more than the cores, and no more than fit in memory."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TypeVar

from ferrule_tools.cache import cache_root, use
from ferrule_tools.errors import UsageError
from ferrule_tools.overlap import together
from ferrule_tools.toolchain.setup import Setup

T = TypeVar("T")

_CGROUPS = Path("/sys/fs/cgroup")
# The files of a memory limit and of its use, in versions 2 and 1 of control groups.
_LIMITS = (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss"))
_shared_slots: ContextVar[Path | None] = ContextVar("shared_slots", default=None)


def compile_jobs(memory_per_compile: int = Setup.memory_per_compile) -> int:
    """At least one. FERRULE_JOBS outranks the machine.

    Raises:
        UsageError: FERRULE_JOBS is not a positive number.
    """
    if named := os.environ.get("FERRULE_JOBS"):
        if not re.fullmatch(r"[1-9][0-9]{0,3}", named):
            raise UsageError(
                f"FERRULE_JOBS is {named!r}.", "Set it to the number of compiles to run at once."
            )
        return int(named)
    return max(1, min(len(os.sched_getaffinity(0)), free_memory() // memory_per_compile))


def within_jobs(tasks: Sequence[Callable[[], T]]) -> list[T]:
    """As `together`, but no more at once than compiles may be. With one job, they take turns."""
    return together(tasks, at_once=compile_jobs())


def run_all(*tasks: Callable[[], object]) -> None:
    """As `within_jobs`, for tasks that leave their results in the cache."""
    within_jobs(tasks)


@contextmanager
def on_cores(count: int) -> Iterator[None]:
    """Within it, this thread and the commands that it starts use no more than `count` cores."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


@contextmanager
def sharing_slots() -> Iterator[None]:
    """Within it, builds that run at once have one limit on their compiles between them."""
    if _shared_slots.get():
        yield
        return
    # Also makes the cache's folder, and keeps pruning away from what is unlocked in it.
    use(cache_root() / "slots")
    with tempfile.TemporaryDirectory(dir=cache_root(), prefix="slots-") as name:
        token = _shared_slots.set(Path(name))
        try:
            yield
        finally:
            _shared_slots.reset(token)


def slots_folder(scratch: Path) -> Path:
    """FERRULE_SLOTS for a build: its own `scratch`, unless it is within `sharing_slots`."""
    return _shared_slots.get() or scratch


def free_memory(proc: Path = Path("/proc"), cgroups: Path = _CGROUPS) -> int:
    """The bytes that can be had without swapping, within the limits of a container or a job."""
    available = _field((proc / "meminfo").read_text(), "MemAvailable:") * 1024
    return min([available, *_room_in_cgroups(proc, cgroups)])


def _room_in_cgroups(proc: Path, cgroups: Path) -> Iterator[int]:
    membership = proc / "self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, name = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        limit_file, used = _LIMITS[bool(controllers)]
        group = Path(name.lstrip("/"))
        for folder in (cgroups / controllers / each for each in (group, *group.parents)):
            limit = (folder / limit_file).read_text() if (folder / limit_file).exists() else ""
            if limit.strip().isdigit():
                stat = folder / "memory.stat"
                yield int(limit) - (_field(stat.read_text(), used) if stat.exists() else 0)


def _field(text: str, name: str) -> int:
    found = re.search(rf"(?m)^{name}\s+(\d+)", text)
    return int(found[1]) if found else 0
