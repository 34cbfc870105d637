"""The journal: which version lies in which of the volumes' slots, kept for the next controller.

A change is written to the journal before any client or volume hears of it. The journal is shared
memory that a `JournalHolder` holds, in the process that restarts the controller. So a write costs
no message, and no volume can hold it up. It never leaves the running job, so its layout may change
with any release.

Its content is sections of named records; `recovery.py` lists them. It takes turns between two
files. Each begins with a snapshot, which is followed by one frame of entries for each request.
"""

from __future__ import annotations

import os
import resource
import struct
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import chain
from pickle import dumps, loads
from typing import Any, TypeAlias

from ferrule._native import segment
from ferrule.actor import Actor, endpoint
from ferrule.store._settings import TIMEOUT
from ferrule.store._volume import SegmentServer, fetch_descriptors

#: A section, a name and a record. A record of `None` removes that name, and a name of `None` the
#: whole section.
Entry: TypeAlias = tuple[Hashable, Hashable, Any]
Sections: TypeAlias = dict[Any, dict[Any, Any]]

#: The first items of the sections' names, or the whole of them.
STORE, VOLUMES, SESSIONS, OUTCOMES, HISTORY, DRAFT, ROUNDS = range(7)

_LENGTH = struct.Struct("Q")
#: The files are sparse, so only what is written takes memory.
_FILE_SIZE = 1 << 36
#: A new snapshot is due when the file has grown to this many times its own, or to `_LEAST_BYTES`.
_GROWTH = 4
_LEAST_BYTES = 256 << 10


class JournalHolder(Actor):
    """Holds the journal's files open, and hands them to each new controller."""

    def __init__(self) -> None:
        limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        size = _FILE_SIZE if limit == resource.RLIM_INFINITY else min(limit, _FILE_SIZE)
        self._files = [segment.create(size), segment.create(size)]
        self._server = SegmentServer(lambda index: os.dup(self._files[index]))

    @endpoint
    def socket(self) -> str:
        return self._server.name

    def __cleanup__(self, exc: BaseException | None) -> None:
        self._server.stop()
        while self._files:
            os.close(self._files.pop())


class Journal:
    def __init__(self, socket: str) -> None:
        self._files = list(fetch_descriptors(socket, (0, 1), TIMEOUT.get()))
        #: Counts the snapshots. The current one is in the file `_generation % 2`.
        self._generation = 0
        self._end = self._limit = 0

    def read(self) -> Sections:
        """What earlier controllers recorded. The next `write` then begins with a snapshot."""
        files = [_frames(file) for file in self._files]
        generations = [next(frames, (0, ())) for frames in files]
        self._generation, snapshot = max(generations, key=lambda first: first[0])
        return replay(chain(snapshot, *files[self._generation % 2]))

    def write(self, entries: list[Entry], snapshot: Callable[[], list[Entry]]) -> None:
        """Records all of `entries` or, if this process is killed, perhaps none.

        `snapshot` gives the whole state, with these changes in it.
        """
        if self._end < self._limit:
            self._end += _write_frame(self._files[self._generation % 2], self._end, entries)
            return
        generation = self._generation + 1
        file = self._files[generation % 2]
        segment.discard(file, os.fstat(file).st_size)
        self._end = _write_frame(file, 0, (generation, snapshot()))
        self._generation, self._limit = generation, max(_GROWTH * self._end, _LEAST_BYTES)


def replay(entries: Iterable[Entry]) -> Sections:
    sections: Sections = {}
    for section, name, record in entries:
        if name is None:
            sections.pop(section, None)
        elif record is None:
            sections.get(section, {}).pop(name, None)
        else:
            sections.setdefault(section, {})[name] = record
    return sections


def _write_frame(file: int, offset: int, content: object) -> int:
    pickled = dumps(content, 5)
    frame = _LENGTH.pack(len(pickled)) + pickled
    written = os.pwrite(file, frame, offset)
    while written < len(frame):
        written += os.pwrite(file, memoryview(frame)[written:], offset + written)
    return written


def _frames(file: int) -> Iterator[Any]:
    """Each whole frame. Unwritten bytes are zero, and a pickle's last byte is not."""
    with open(file, "rb", closefd=False) as stream:
        stream.seek(0)
        while length := _LENGTH.unpack(stream.read(_LENGTH.size))[0]:
            pickled = stream.read(length)
            if not pickled[-1]:
                return
            yield loads(pickled)
