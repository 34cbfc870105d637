"""Makes a member of the wheel seekable, while writing little of it to disk.

Code, constants and debug information are most of a library, and no rule seeks in them. Writing
them out can cost half as much as inflating them.
"""

import io
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ferrule_tools.elf import PT_LOAD, ElfError, Header

# Linkers put the tables first. Where they run past this, inflating the start again is cheap.
_HEAD = 2 << 20


class Layout:
    """Where an ELF file is likely to keep its tables and its code, judging by its first chunk."""

    def __init__(self, first: bytes) -> None:
        self._tables: list[tuple[int, float]] = [(0, _HEAD)]
        self._code: list[tuple[int, float]] = []
        try:
            header = Header(io.BytesIO(first))
        except ElfError:  # the program headers were moved to the end, or the file is broken
            return
        self._tables.append((header.sections_at or 1 << 64, float("inf")))
        # The dynamic section is writable, and so are the segments to which patchelf moves tables.
        for segment in header.of_type(PT_LOAD)[:64]:
            span = (segment.offset, segment.offset + segment.size)
            if segment.writable:
                self._tables.append(span)
            elif segment.executable and segment.offset:
                self._code.append(span)

    def has_tables(self, start: int, end: int) -> bool:
        """Whether these bytes of the file overlap a table that the audit reads."""
        return any(low < end and start < high for low, high in self._tables)

    def is_code(self, start: int, end: int) -> bool:
        """Whether these bytes of the file lie wholly in machine code."""
        return any(low <= start and end <= high for low, high in self._code)


class Spool:
    """A sparse copy. A read of a part that was left out inflates the member `again`, up to there.

    It holds no descriptor between reads, since a wheel may have thousands of libraries.
    """

    def __init__(self, path: Path, size: int, again: Callable[[], Iterator[bytes]]) -> None:
        self._path, self._size, self._again, self._at = path, size, again, 0
        self._gaps: list[tuple[int, int]] = []
        self._second_pass: Iterator[bytes] | None = None
        self._reached = 0  # by the second pass

    def fill(self, layout: Layout, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Passes the chunks on, and keeps those that are likely to be read."""
        start, gaps = 0, self._gaps
        with self._path.open("wb") as file:
            for chunk in chunks:
                end = start + len(chunk)
                if layout.has_tables(start, end):
                    file.seek(start)
                    file.write(chunk)
                elif gaps and gaps[-1][1] == start:
                    gaps[-1] = (gaps[-1][0], end)
                else:
                    gaps.append((start, end))
                yield chunk
                start = end

    def rest(self) -> None:
        """Frees the second pass's buffers."""
        self._second_pass, self._reached = None, 0

    def seek(self, offset: int, whence: int = 0, /) -> int:
        """Moves to `offset` from the start, or with `os.SEEK_END` from the end, and returns the
        place.
        """
        self._at = offset + (self._size if whence == os.SEEK_END else 0)
        return self._at

    def read(self, size: int, /) -> bytes:
        """Up to `size` bytes from the present place, unpacking any that were passed over."""
        descriptor = os.open(self._path, os.O_RDWR)
        try:
            while any(low < self._at + size and self._at < high for low, high in self._gaps):
                self._fetch_next(descriptor)
            return os.pread(descriptor, size, self._at)
        finally:
            os.close(descriptor)

    def _fetch_next(self, descriptor: int) -> None:
        self._second_pass = self._second_pass or self._again()
        chunk, start = next(self._second_pass), self._reached
        self._reached = end = start + len(chunk)
        if self._gaps[0][0] < end:
            with open(descriptor, "r+b", closefd=False) as file:
                file.seek(start)
                file.write(chunk)
            self._gaps = [(max(low, end), high) for low, high in self._gaps if high > end]
