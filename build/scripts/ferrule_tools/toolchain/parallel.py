"""How many compiles run at once: no more than the cores, and no more than fit in memory."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ferrule_tools.errors import UsageError

_CGROUPS = Path("/sys/fs/cgroup")
# The files of a memory limit and of its use, in versions 2 and 1 of control groups.
_LIMITS = (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss"))


def compile_jobs(memory_per_compile: int) -> int:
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
