"""Writes the tables of glibc: `python -m ferrule_tools.audit.glibc_table`, with ziglang installed.

zig carries a digest of glibc's ABI lists for every release. The audit reads the short table made
from it, so that it needs no compiler and does not depend on the glibc of the machine it runs on.
The lists do not say when a symbol moved into libc or was retired, so those two facts are read from
real releases, in conda-forge's sysroots.
"""

import importlib.resources
import io
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ferrule_tools.audit.policy import Version, dotted
from ferrule_tools.conda import SUBDIRS, conda_environment
from ferrule_tools.elf import Symbol, open_elf

TABLE = Path(__file__).parent / "glibc_symbols.txt"
PLACES = Path(__file__).parent / "glibc_places.txt"
_SYSROOTS = ("2.17", "2.28", "2.34", "2.39")
_BESIDE_LIBC = (
    "libm.so.6", "libpthread.so.0", "libdl.so.2", "libutil.so.1", "librt.so.1", "libresolv.so.2",
    "libanl.so.1",
)  # fmt: skip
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
    """The text of `glibc_symbols.txt`: each symbol under the release that brought it."""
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
        lines += _rows(dotted(release), names)
    return "\n".join(lines) + "\n"


def places() -> str:
    homes: dict[str, str] = {}
    for release, following in zip(_SYSROOTS, (*_SYSROOTS[1:], "99"), strict=True):
        in_libc = {symbol.name for symbol in _exports("x86_64", release, "libc.so.6")}
        for library in reversed(_BESIDE_LIBC):
            for symbol in _exports("x86_64", release, library):
                if symbol.name not in in_libc:
                    homes[symbol.name] = f"{library} {following}"
    groups = defaultdict(list)
    for name, home in sorted(homes.items()):
        groups[home].append(name)
    for cpu in SUBDIRS:
        libraries = ("libc.so.6", *_BESIDE_LIBC)
        symbols = [s for library in libraries for s in _exports(cpu, _SYSROOTS[-1], library)]
        current = {symbol.name for symbol in symbols if not symbol.retired}
        groups[f"retired {cpu}"] = sorted({symbol.name for symbol in symbols} - current)
    lines = [
        "# A library and a release of glibc, then symbols that libc lacks before that release.",
        "# Or `retired` and a CPU, then symbols that no longer bind without a version.",
        "# Written by glibc_table.py.",
        *(row for head, names in sorted(groups.items()) for row in _rows(head, names)),
    ]
    return "\n".join(lines) + "\n"


def _rows(head: str, names: list[str]) -> list[str]:
    return [f"{head} {row}" for row in textwrap.wrap(" ".join(names), 400, break_long_words=False)]


def _exports(cpu: str, release: str, library: str) -> list[Symbol]:
    specs = [f"sysroot_{SUBDIRS[cpu]}={release}"]
    prefix = conda_environment(f"sysroot-{release}", specs, without=["kernel-headers*", "tzdata"])
    (path,) = prefix.glob(f"*-conda-linux-gnu/sysroot/lib64/{library}")
    with open_elf(path) as elf:
        return [symbol for symbol in elf.defined() if symbol.version != "GLIBC_PRIVATE"]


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
    PLACES.write_text(places())
