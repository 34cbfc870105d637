"""What each published build of torch exports.

`python -m ferrule_tools.audit.torch_table` writes the two files. `builds.json` lists the builds.
`exports.xz` has each symbol's CRC-32, with the builds and the libraries that export it. Two symbols
with one CRC share an entry, which can make a missing symbol look present, and never the reverse.
"""

import json
import lzma
import re
import struct
import zlib
from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from ferrule_tools.audit.torch_abi import CUDA_LIBRARIES, LOADS, is_torch_symbol

FOLDER = Path(__file__).parent
# A C++ function, variable, vtable or type outside the standard library.
_NAMED_CXX = re.compile(r"_Z(?:T[VI])?N?K?\d+[A-Za-z]")


@dataclass(frozen=True)
class Build:
    version: Version
    arch: str
    source: str  # "pypi" or "conda-forge"
    new_strings: bool  # whether it was compiled with _GLIBCXX_USE_CXX11_ABI=1
    cuda: int | None
    libraries: frozenset[str]  # its own, and those of NVIDIA and OpenMP that it links


class Export(NamedTuple):
    builds: int = 0  # bit N stands for build N of the table
    libraries: int = 0  # bit N stands for library N of `LOADS`

    @property
    def needs_cuda(self) -> bool:
        """Whether only the libraries of a CUDA build have it."""
        return bool(self.builds) and not self.is_in(LOADS.keys() - CUDA_LIBRARIES)

    def is_in(self, libraries: Collection[str]) -> bool:
        return any(self.libraries >> n & 1 for n, name in enumerate(LOADS) if name in libraries)


def release_of(version: Version) -> str:
    """Such as "2.10", for 2.10.1."""
    return f"{version.major}.{version.minor}"


def would_list(name: str) -> bool:
    """Whether it is of a kind that the table holds: torch's own, or C++ that torch may contain."""
    return is_torch_symbol(name) or bool(_NAMED_CXX.match(name))


def key_of(name: str) -> int:
    return zlib.crc32(name.encode())


class Table:
    """Reads the two files in `folder`, each when it is first needed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @cached_property
    def builds(self) -> tuple[Build, ...]:
        """Oldest first."""
        rows = json.loads((self._folder / "builds.json").read_bytes())
        for row in rows:
            row.update(version=Version(row["version"]), libraries=frozenset(row["libraries"]))
        return tuple(Build(**row) for row in rows)

    def look_up(self, name: str) -> Export:
        """The builds and libraries that export a symbol. Both are 0 if none does."""
        keys, numbers, exports = self._columns
        at = bisect_left(keys, key := key_of(name))
        return exports[numbers[at]] if at < len(keys) and keys[at] == key else Export()

    @cached_property
    def _columns(self) -> tuple[list[int], tuple[int, ...], list[Export]]:
        packed = (self._folder / "exports.xz").read_bytes()
        kinds, _, data = lzma.decompress(packed).partition(b"\n")
        count = len(data) // 6
        gaps = bytearray(4 * count)
        for n in range(4):
            gaps[n::4] = data[n * count : (n + 1) * count]
        keys = list(accumulate(struct.unpack(f"<{count}I", gaps)))
        numbers = struct.unpack_from(f"<{count}H", data, 4 * count)
        return keys, numbers, [Export(*kind) for kind in json.loads(kinds)]


TABLE = Table(FOLDER)


def write(folder: Path, listed: Sequence[Build], exports: Mapping[int, Export]) -> None:
    """Writes the table. `exports` is by `key_of`."""
    rows = (
        json.dumps(vars(b) | {"version": str(b.version), "libraries": sorted(b.libraries)})
        for b in listed
    )
    (folder / "builds.json").write_text("[\n" + ",\n".join(rows) + "\n]\n")
    keys = sorted(exports)
    kinds = {export: number for number, export in enumerate(sorted(set(exports.values())))}
    gaps = struct.pack(f"<{len(keys)}I", *(b - a for a, b in pairwise([0, *keys])))
    numbers = struct.pack(f"<{len(keys)}H", *(kinds[exports[key]] for key in keys))
    # The gaps' high bytes are nearly all zero, so they pack best side by side.
    data = json.dumps(list(kinds)).encode() + b"\n" + b"".join(gaps[n::4] for n in range(4))
    (folder / "exports.xz").write_bytes(lzma.compress(data + numbers))
