"""Finds the CUDA kernels in a binary: the GPUs that they are for, and the CUDA that made them."""

import os
import re
import struct
from collections.abc import Iterable

from ferrule_tools.audit.archive import CHUNK

# nvcc puts each source file's code in a "fat binary": this header and its size, then entries.
_MAGIC = struct.pack("<IHH", 0xBA55ED50, 1, 16)
_HEADER = struct.Struct("<8xQ")
# Kind, size of the entry's header, size of its code, PTX major version, architecture, flags.
_ENTRY = struct.Struct("<H2xIQ10xHI8xQ")
_KINDS = {1: "compute", 2: "sm"}
_SUFFIXES = {1 << 20: "a", 1 << 21: "f"}
_LONGEST_HEADER = 4096
_MOST_ARCHITECTURES = 200
# A cubin of ABI 7 has CUDA's version, such as 128, as its ELF version. Later ones have a note.
_OLD_CUBIN = re.compile(rb"\x7fELF\x02\x01\x01\x33\x07.{11}(.)", re.DOTALL)
_NOTE = re.compile(rb"Cuda compilation tools, release (\d\d)\.")


class GpuCode:
    """Reads a binary as a stream of chunks.

    Attributes:
        architectures: Such as "sm_80" for machine code, and "compute_90" for PTX.
        cuda: The major release of CUDA. None if all the code is compressed machine code.
    """

    def __init__(self) -> None:
        self.architectures: set[str] = set()
        self.cuda: int | None = None
        self._tail = b""
        self._next = 0  # the offset in the file of the next thing to look at
        self._end = 0  # of the fat binary that is being read

    def feed(self, chunk: bytes, offset: int) -> None:
        """`offset` is the chunk's place in the file. Chunks of machine code may be left out."""
        data, start = self._tail + chunk, offset - len(self._tail)
        at, in_kernels = max(0, self._next - start), start < self._end
        while at + _ENTRY.size <= len(data):
            if start + at < self._end:
                at += self._read_entry(data, at)
                in_kernels = True
            elif (found := data.find(_MAGIC, at, len(data) - _HEADER.size + len(_MAGIC))) >= 0:
                at = found + _HEADER.size
                self._end = start + at + _HEADER.unpack_from(data, found)[0]
            else:
                at = len(data) - _HEADER.size
        self._tail, self._next = data[at:], start + at
        if in_kernels and self.cuda is None and (note := _NOTE.search(data)):
            self.cuda = int(note[1])

    def _read_entry(self, data: bytes, at: int) -> int:
        """Returns how many bytes to move on."""
        kind, header, size, ptx, number, flags = _ENTRY.unpack_from(data, at)
        if not _ENTRY.size <= header <= _LONGEST_HEADER:  # other data that looked like the header
            self._end = 0
            return 1
        if kind in _KINDS and len(self.architectures) < _MOST_ARCHITECTURES:
            suffix = "".join(letter for flag, letter in _SUFFIXES.items() if flags & flag)
            self.architectures.add(f"{_KINDS[kind]}_{number}{suffix}")
        if _KINDS.get(kind) == "compute":
            self.cuda = max(self.cuda or 0, ptx + 4)  # PTX 8 came with CUDA 12
        elif cubin := _OLD_CUBIN.match(data, at + header):
            self.cuda = max(self.cuda or 0, cubin[1][0] // 10)
        return int(header + size)


def in_order(architectures: Iterable[str]) -> list[str]:
    """Machine code before PTX, and the oldest GPU first."""
    return sorted(
        set(architectures),
        key=lambda name: (name.startswith("compute"), int(re.sub(r"\D", "", name)), name),
    )


def gpu_architectures(path: str | os.PathLike[str]) -> list[str]:
    """The GPUs that a binary has code for, such as `["sm_80", "sm_90a", "compute_90"]`."""
    code, offset = GpuCode(), 0
    with open(path, "rb") as stream:
        while chunk := stream.read(CHUNK):
            code.feed(chunk, offset)
            offset += len(chunk)
    return in_order(code.architectures)
