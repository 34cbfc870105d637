"""One pass over a wheel's bytes: hashes everything, and sets aside what the rules will read."""

import os
import re
import threading
import zipfile
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from ferrule_tools.audit import record
from ferrule_tools.audit.archive import CHUNK, Archive
from ferrule_tools.audit.binary import Binary
from ferrule_tools.audit.spool import Layout, Spool
from ferrule_tools.elf import MAGIC, ElfError, Header
from ferrule_tools.errors import UsageError

# Homes, and the folders that containers and CI services build in. /build and /rustc are absent:
# they are what reproducible builds map their paths to.
_BUILD_PATH = re.compile(
    rb"/(?:home|root|Users|tmp|var/tmp|io|project|work|workspace|builds|github|__w|mnt|scratch"
    rb"|opt(?!/rh/)|usr/local/cargo)/[\w.+@/-]{3,300}"
)
_PATH_CHARACTER = re.compile(rb"[\w.+@/}~)-]")
_SOURCE = re.compile(r"\.(?:[ch](?:c|h|pp|xx)?|cuh?|rs|pyx|pxd|[fF](?:90)?|go|zig|[sS]|inc|o|a)$")
_BUILD_TEXT = (".pc", ".cmake", ".la", ".cdx.json", ".spdx.json")
_ENOUGH_PATHS = 16
_LIBRARY_NAME = re.compile(r"\.so(?:\.\d+)*$")
_MODULE_NAME = re.compile(r"\.(?:abi3t?|cpython-\d+\w*-[\w-]*linux[\w-]*)\.so$")
_THREADS = 4


@dataclass
class Contents:
    digests: dict[str, str] = field(default_factory=dict)
    binaries: list[Binary] = field(default_factory=list)
    build_paths: dict[str, list[str]] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)  # ELF-like data, and why
    # Whether the wheel's Python may load libraries by hand, before the loader looks for them.
    preloads: bool = False
    loads_globally: bool = False


class _Scan:
    def __init__(self, archive: Archive, scratch: Path, hashing: ThreadPoolExecutor) -> None:
        self.archive, self.scratch, self.hashing = archive, scratch, hashing
        self.contents = Contents()
        self.stopped = threading.Event()

    def read(self, number: int, member: zipfile.ZipInfo) -> None:
        name, contents = member.filename, self.contents
        chunks = self._hashed(member)
        first = next(chunks, b"")
        if first.startswith(MAGIC):
            self._read_elf(self.scratch / str(number), member, first, chunks)
            return
        if _MODULE_NAME.search(name):
            raise self._broken(name, "it does not start with an ELF header")
        if name.endswith(".py"):
            contents.preloads |= b"CDLL(" in first or b"LoadLibrary(" in first
            contents.loads_globally |= b"RTLD_GLOBAL" in first
        elif name.endswith(_BUILD_TEXT):
            paths: list[str] = []
            _find_paths(first, paths, anywhere=True)
            contents.build_paths[name] = paths
        for _ in chunks:
            pass

    def _hashed(self, member: zipfile.ZipInfo) -> Iterator[bytes]:
        digest = record.hasher(self.archive, member.filename)
        pending: Future[None] | None = None
        for chunk in self.archive.chunks(member):
            if self.stopped.is_set():
                raise InterruptedError
            if member.file_size <= 8 * CHUNK:
                digest.update(chunk)
            else:  # one library can be most of a wheel: hash it beside the inflating
                if pending:
                    pending.result()
                pending = self.hashing.submit(digest.update, chunk)
            yield chunk
        if pending:
            pending.result()
        self.contents.digests[member.filename] = record.spelled(digest)

    def _read_elf(
        self, path: Path, member: zipfile.ZipInfo, first: bytes, rest: Iterable[bytes]
    ) -> None:
        name, layout = member.filename, Layout(first)
        spool = Spool(path, member.file_size, lambda: self.archive.chunks(member))
        paths = _paths_outside_code(layout, spool.fill(layout, chain([first], rest)))
        try:
            binary = Binary(name, spool) if Header(spool).loadable else None
        except ElfError as error:
            if _LIBRARY_NAME.search(name) or member.external_attr >> 16 & 0o111:
                raise self._broken(name, str(error)) from None
            self.contents.unreadable[name] = str(error)
            return
        finally:
            spool.rest()
        if binary:
            self.contents.binaries.append(binary)
            # The `rpath` and `needed` rules report the paths that the loader uses.
            searched = [*binary.rpath, *binary.runpath, *binary.needed, binary.interpreter or ""]
            used = ":".join(searched)
            self.contents.build_paths[name] = [path for path in paths if path not in used]

    def _broken(self, name: str, why: str) -> UsageError:
        return UsageError(
            f"{name} in {self.archive.name} is a broken ELF file: {why}.",
            "Build it again, and check any step that strips or patches it.",
        )


def scan(archive: Archive, scratch: Path) -> Contents:
    """The binaries in the result read from `scratch`, so keep it until the rules have run."""
    _ = archive.record  # read once, before the threads start
    members = sorted(enumerate(archive.members), key=lambda entry: -entry[1].file_size)
    threads = min(_THREADS, len(os.sched_getaffinity(0)))
    with ThreadPoolExecutor(threads) as hashing, ThreadPoolExecutor(threads) as readers:
        work = _Scan(archive, scratch, hashing)
        try:
            # Threads gain only where inflating, which releases the GIL, outweighs Python.
            large = [readers.submit(work.read, *m) for m in members if m[1].file_size > 4 * CHUNK]
            for entry in members[len(large) :]:
                work.read(*entry)
            for reading in large:
                reading.result()
        finally:
            work.stopped.set()
    work.contents.binaries.sort(key=lambda binary: binary.name)
    return work.contents


def _paths_outside_code(layout: Layout, chunks: Iterable[bytes]) -> list[str]:
    paths: list[str] = []
    start, tail = 0, b""
    for chunk in chunks:
        if len(paths) < _ENOUGH_PATHS and not layout.is_code(start, start + len(chunk)):
            # A path may straddle two chunks, so the last string of one joins the next.
            data = tail + chunk
            cut = max(data.rfind(0) + 1, len(data) - 512)
            _find_paths(data[:cut], paths)
            tail = data[cut:]
        start += len(chunk)
    _find_paths(tail, paths)
    return paths


def _find_paths(data: bytes, paths: list[str], *, anywhere: bool = False) -> None:
    for match in _BUILD_PATH.finditer(data):
        if len(paths) >= _ENOUGH_PATHS:
            return
        path, start = match[0].decode(), match.start()
        in_home = path.startswith(("/home/", "/root/", "/Users/")) and path.count("/") > 2
        # Rust packs its strings end to end, so a home counts even right after a letter.
        inner = start and _PATH_CHARACTER.match(data, start - 1)
        if inner and not (anywhere or "cargo/" in path):
            continue
        # Programs name /tmp/x and /mnt/x for their own use. A source file there is the builder's.
        if (anywhere or in_home or _SOURCE.search(path)) and path not in paths:
            paths.append(path)
