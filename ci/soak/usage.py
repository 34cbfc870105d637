"""The processes below this one, and what each holds."""

import ctypes
import gc
import os
import re
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

#: Allocators keep some freed memory even after a trim, in pages that are partly in use: up to 4 MiB
#: in a process with 16 heaps. So a small leak shows only in what is allocated.
MEMORY_SLACK = 8 << 20
#: For the caches of recent peers, which are bounded. Twenty minutes have 13,000 scenarios or
#: more, so one object or 160 bytes left by each is too much.
MALLOC_SLACK, OBJECT_SLACK = 2 << 20, 10_000
_SET_CHILD_SUBREAPER = 36
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3


@dataclass(frozen=True)
class Usage:
    command: str
    #: Resident bytes, but for those of mapped files.
    memory: int
    threads: Counter[str]
    descriptors: Counter[str]


class Allocated(NamedTuple):
    from_malloc: int
    small_objects: int


class _MallocInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_int * 10),)


def adopt_orphans() -> None:
    """So that a process whose parent has died is still found below this one."""
    if ctypes.CDLL(None, use_errno=True).prctl(_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot adopt orphans")


def unmap_what_is_freed() -> None:
    """glibc would keep tens of MiB for each thread. This way a late write also faults."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_MMAP_THRESHOLD, 256 << 10)
    # malloc_trim leaves the free top of each thread's heap alone.
    mallopt(_TRIM_THRESHOLD, 0)
    mallopt(_TOP_PAD, 0)


def give_back_memory() -> Allocated:
    """Gives what this process still has in use."""
    gc.collect()
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    libc.mallinfo.restype = _MallocInfo
    _, _, _, _, mapped, _, _, in_heaps, _, _ = libc.mallinfo().counts
    return Allocated(mapped + in_heaps, sys.getallocatedblocks())


def gains(before: dict[str, Allocated], after: dict[str, Allocated]) -> dict[str, Allocated]:
    return {
        who: Allocated(*(now - then for now, then in zip(after[who], earlier, strict=True)))
        for who, earlier in before.items()
    }


def kept(gained: dict[str, Allocated]) -> list[str]:
    return [
        f"{who} has {more.from_malloc >> 10} KiB more from malloc, and {more.small_objects} more "
        "small objects"
        for who, more in gained.items()
        if more.from_malloc > MALLOC_SLACK or more.small_objects > OBJECT_SLACK
    ]


def _usage(folder: Path) -> Usage:
    kib = re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", (folder / "status").read_text())
    names = [(task / "comm").read_text().strip() for task in (folder / "task").iterdir()]
    # The descriptor of the listing itself is in the list, and closed by now.
    links = [os.readlink(path) for path in list((folder / "fd").iterdir()) if path.is_symlink()]
    return Usage(
        (folder / "cmdline").read_text().replace("\0", " ")[-60:].strip(),
        sum(map(int, kib)) << 10,
        Counter(names),
        Counter(re.sub(r"[0-9a-f]*\d[0-9a-f]*", "", link) for link in links),
    )


def take() -> dict[int, Usage]:
    """By pid, this process included. A zombie counts unless it is ours to reap."""
    children: dict[int, list[int]] = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, parent = stat.read_text().rpartition(") ")[2].split()[:2]
        except (OSError, ValueError):
            continue
        if (state, int(parent)) != ("Z", os.getpid()):
            children.setdefault(int(parent), []).append(int(stat.parent.name))
    family = [os.getpid()]
    for pid in family:
        family += children.get(pid, [])
    usages = {}
    for pid in family:
        # A thread or a descriptor that goes while it is read spoils that reading.
        while pid not in usages and os.path.exists(f"/proc/{pid}"):
            try:
                usages[pid] = _usage(Path(f"/proc/{pid}"))
            except (FileNotFoundError, ProcessLookupError):
                continue
    return usages


def leaks(before: dict[int, Usage], after: dict[int, Usage], names: dict[int, str]) -> list[str]:
    """What is there after, and was not before."""
    found = []
    for pid, now in after.items():
        who = f"{names.get(pid, now.command)} (pid {pid})"
        if pid not in before:
            found.append(f"{who} is an orphan")
            continue
        then = before[pid]
        if now.memory > then.memory + MEMORY_SLACK:
            found.append(f"{who} has {(now.memory - then.memory) >> 20} MiB more memory")
        if now.threads.total() > then.threads.total():
            found.append(f"{who} has more threads: {dict(now.threads - then.threads)}")
        if now.descriptors.total() > then.descriptors.total():
            found.append(f"{who} has more descriptors: {dict(now.descriptors - then.descriptors)}")
    return found


def summary(usages: dict[int, Usage]) -> str:
    every = usages.values()
    return (
        f"{len(every)} processes, {sum(each.memory for each in every) / 2**20:.1f} MiB, "
        f"{sum(each.threads.total() for each in every)} threads, "
        f"{sum(each.descriptors.total() for each in every)} descriptors"
    )


def growth(before: dict[int, Usage], after: dict[int, Usage], names: dict[int, str]) -> str:
    grown = {pid: after[pid].memory - before[pid].memory for pid in after.keys() & before.keys()}
    most = sorted(grown, key=grown.__getitem__, reverse=True)[:4]
    return "; ".join(f"{names.get(pid, after[pid].command)} {grown[pid] >> 10} KiB" for pid in most)
