"""One pass over a wheel's bytes: hashes everything, and sets aside what the rules will read."""

import re
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from ferrule_tools.audit import record
from ferrule_tools.audit.archive import Archive
from ferrule_tools.audit.binary import Binary
from ferrule_tools.audit.gpu_code import GpuCode
from ferrule_tools.audit.paths import BuildPaths
from ferrule_tools.audit.schedule import read_all
from ferrule_tools.audit.spool import Layout, Spool
from ferrule_tools.audit.torch_manifest import MANIFEST, Choice, read_manifest
from ferrule_tools.elf import MAGIC, ElfError, Header
from ferrule_tools.errors import UsageError

LOADING_CALLS = (b"CDLL(", b"LoadLibrary(", b"ops.load_library(")
_BUILD_TEXT = (".pc", ".cmake", ".la", ".cdx.json", ".spdx.json")
_LIBRARY_NAME = re.compile(r"\.so(?:\.\d+)*$")
_MODULE_NAME = re.compile(r"\.(?:abi3t?|(?:abi3t?|cpython-\d+\w*)-[\w-]*linux[\w-]*)\.so$")


@dataclass
class Contents:
    """What one pass over a wheel's members has found."""

    digests: dict[str, str] = field(default_factory=dict)
    binaries: list[Binary] = field(default_factory=list)
    build_paths: dict[str, list[str]] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)  # ELF-like data, and why
    # Whether the wheel's Python may load libraries by hand, before the loader looks for them.
    preloads: bool = False
    loads_globally: bool = False
    sets_search_path: bool = False  # for the programs that it starts
    gpu_code: dict[str, GpuCode] = field(default_factory=dict)
    requirements: list[str] = field(default_factory=list)
    choices: list[Choice] = field(default_factory=list)  # among several builds for torch
    manifest_fault: str | None = None


class _Scan:
    def __init__(self, archive: Archive, scratch: Path) -> None:
        self.archive, self.scratch = archive, scratch
        self.contents = Contents()

    def read(self, member: zipfile.ZipInfo, chunks: Iterator[bytes]) -> Iterator[None]:
        """Pauses after each chunk."""
        name, contents = member.filename, self.contents
        chunks = self._hashed(name, chunks)
        first = next(chunks, b"")
        if first.startswith(MAGIC):
            yield from self._read_elf(member, first, chunks)
            return
        if _MODULE_NAME.search(name):
            raise self._broken(name, "it does not start with an ELF header")
        if name.endswith(".py"):
            contents.preloads |= any(call in first for call in LOADING_CALLS)
            contents.loads_globally |= b"RTLD_GLOBAL" in first
            contents.sets_search_path |= b"LD_LIBRARY_PATH" in first
        elif name.endswith(_BUILD_TEXT):
            contents.build_paths[name] = BuildPaths(anywhere=True).finish(first)
        for _ in chain([first], chunks):
            yield

    def _hashed(self, name: str, chunks: Iterable[bytes]) -> Iterator[bytes]:
        digest = record.hasher(self.archive, name)
        for chunk in chunks:
            digest.update(chunk)
            yield chunk
        self.contents.digests[name] = record.spelled(digest)

    def _read_elf(
        self, member: zipfile.ZipInfo, first: bytes, rest: Iterable[bytes]
    ) -> Iterator[None]:
        name, layout, paths, start = member.filename, Layout(first), BuildPaths(), 0
        path = self.scratch / str(id(member))
        spool = Spool(path, member.file_size, lambda: self.archive.chunks(member))
        gpu_code = self.contents.gpu_code[name] = GpuCode()
        for chunk in spool.fill(layout, chain([first], rest)):
            if not layout.is_code(start, start + len(chunk)):
                paths.feed(chunk)
                gpu_code.feed(chunk, start)
            start += len(chunk)
            yield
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
            self.contents.build_paths[name] = [p for p in paths.finish() if p not in used]

    def _broken(self, name: str, why: str) -> UsageError:
        return UsageError(
            f"{name} in {self.archive.name} is a broken ELF file: {why}.",
            "Build it again, and check any step that strips or patches it.",
        )


def scan(archive: Archive, scratch: Path) -> Contents:
    """The binaries in the result read from `scratch`, so keep it until the rules have run."""
    _ = archive.record  # read once, before the threads start
    work = _Scan(archive, scratch)
    read_all(archive, work.read)
    work.contents.binaries.sort(key=lambda binary: binary.name)
    work.contents.requirements = archive.headers("METADATA")["requires-dist"]
    if (manifest := f"{''.join(archive.dist_infos)}/{MANIFEST}") in archive.by_name:
        try:
            work.contents.choices = read_manifest(archive.text(manifest))
        except ValueError as error:
            work.contents.manifest_fault = str(error)
    return work.contents
