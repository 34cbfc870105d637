"""Writes glibc_symbols.txt: `python -m ferrule_tools.audit.glibc_table`, with ziglang installed.

zig carries a digest of glibc's ABI lists for every release. The audit reads the short table made
from it, so that it needs no compiler and does not depend on the glibc of the machine it runs on.
"""

import importlib.resources
import io
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ferrule_tools.audit.policy import Version, dotted

TABLE = Path(__file__).parent / "glibc_symbols.txt"
# A symbol dates from its first release on the first of these CPUs that has it.
_TARGETS = (
    "x86_64-linux-gnu",
    "aarch64-linux-gnu",
    "x86-linux-gnu",
    "arm-linux-gnueabihf",
    "powerpc64le-linux-gnu",
    "s390x-linux-gnu",
    "riscv64-linux-gnu",
)


def table() -> str:
    data = (importlib.resources.files("ziglang") / "lib/libc/glibc/abilists").read_bytes()
    first: dict[str, tuple[int, Version]] = {}
    for name, target, release in _inclusions(io.BytesIO(data)):
        if target in _TARGETS:
            candidate = (_TARGETS.index(target), release)
            first[name] = min(first.get(name, candidate), candidate)
    releases = defaultdict(list)
    for name, (_, release) in sorted(first.items()):
        releases[release[:2]].append(name)
    lines = ["# A release of glibc, then symbols that it brought. Written by glibc_table.py."]
    for release, names in sorted(releases.items()):
        rows = textwrap.wrap(" ".join(names), 400, break_long_words=False)
        lines += [f"{dotted(release)} {row}" for row in rows]
    return "\n".join(lines) + "\n"


def _inclusions(data: io.BytesIO) -> Iterator[tuple[str, str, Version]]:
    def byte() -> int:
        return data.read(1)[0]

    def text() -> str:
        return bytes(iter(byte, 0)).decode()

    def leb128() -> int:
        low = byte()
        return low if low < 128 else low - 128 + (leb128() << 7)

    for _ in range(byte()):
        text()  # the libraries' names
    releases = [tuple(data.read(3)) for _ in range(byte())]
    targets = [text() for _ in range(byte())]
    for sized in (False, True):  # functions, then objects
        name = ""
        for _ in range(int.from_bytes(data.read(2), "little")):
            name = name or text()
            mask = leb128()
            if sized:
                leb128()
            last_of_name = byte() & 128
            indices = [byte()]
            while not indices[-1] & 128:
                indices.append(byte())
            oldest = min(releases[index & 127] for index in indices)
            yield from ((name, t, oldest) for bit, t in enumerate(targets) if mask >> bit & 1)
            name = "" if last_of_name else name


if __name__ == "__main__":
    TABLE.write_text(table())
