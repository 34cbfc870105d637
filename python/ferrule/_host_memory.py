"""How much more memory this process may take.

A memfd has no size limit of its own: asking for too much wakes the kernel's out-of-memory killer
and gives no error. So whoever fills one looks first.
"""

from __future__ import annotations

import os
from collections.abc import Iterator

# For each version of cgroups: the files of the limit and the usage, and the prefix in memory.stat.
_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
_V2 = "memory.max", "memory.current", ""


def _read(path: str) -> str:
    with open(path) as file:
        return file.read()


def _table(path: str) -> dict[str, int]:
    rows = map(str.split, _read(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1}


def _groups(root: str) -> Iterator[tuple[str, tuple[str, str, str]]]:
    """This process's memory cgroup and those above it. A container sees only the last few."""
    try:
        lines = _read(f"{root}/proc/self/cgroup").splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            mount, files = ("/memory", _V1) if controllers else ("", _V2)
            while True:
                yield f"{root}/sys/fs/cgroup{mount}{path}", files
                if path == "/":
                    break
                path = os.path.dirname(path)


def headroom(root: str = "") -> tuple[int, str]:
    """The bytes that may be taken, less a margin for everyone else, and what limits them."""
    host = _table(f"{root}/proc/meminfo")
    total = host["MemTotal"] << 10
    limits = [(host.get("MemAvailable", host["MemFree"]) << 10, total, "the host")]
    for folder, (limit_file, usage_file, prefix) in _groups(root):
        try:
            limit = int(_read(f"{folder}/{limit_file}"))
            if limit < total:
                stat = _table(f"{folder}/memory.stat")
                cache = stat[f"{prefix}inactive_file"] + stat[f"{prefix}active_file"]
                used = int(_read(f"{folder}/{usage_file}")) - cache
                limits.append((limit - used, limit, "its cgroup"))
        except (OSError, ValueError, KeyError):
            continue  # The group is not visible here, or its limit is "max".
    return min((max(0, free - min(size // 32, 1 << 30)), name) for free, size, name in limits)
