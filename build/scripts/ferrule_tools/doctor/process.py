"""Follows the dynamic loader through the files of this machine, without running any of them."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path

from ferrule_tools.audit.binary import ENTRY_POINTS
from ferrule_tools.elf import PT_GNU_STACK, ElfError, Symbol, open_elf

_ORIGIN = re.compile(r"\$(?:ORIGIN\b|\{ORIGIN\})")
_DEFAULT_FOLDERS = ("/lib64", "/usr/lib64", "/lib", "/usr/lib", "/usr/local/lib")
_LOADER_CACHE = Path("/etc/ld.so.cache")


@dataclass
class _Symbols:
    exports: set[str] = field(default_factory=set)  # as `name`, and as `name@version`
    any_version: set[str] = field(default_factory=set)  # exported with no version
    imports: dict[str, Symbol] = field(default_factory=dict)  # the strong ones, spelled likewise
    is_extension: bool = False


class Library:
    """One ELF file. Its symbols are read when they are first needed.

    Attributes:
        place: The path by which the loader finds it.
        file: Where its bytes are. That differs for a file that is about to be installed.
    """

    def __init__(self, place: Path, file: Path) -> None:
        self.place, self.file = place, file
        with open_elf(file) as elf:
            self.cpu, self.soname, self.needed = elf.cpu, elf.soname, elf.needed
            self.loadable, self.is_program = elf.loadable, elf.is_program
            self.rpath = [] if elf.runpath else self._folders(elf.rpath)
            self.runpath = self._folders(elf.runpath)
            self.versions_needed, self.versions_defined = elf.versions_needed, elf.versions_defined
            self.executable_stack = any(stack.executable for stack in elf.of_type(PT_GNU_STACK))
            self.loader = elf.interpreter()

    @cached_property
    def symbols(self) -> _Symbols:
        found = _Symbols()
        with open_elf(self.file) as elf:
            for symbol in elf.symbols():
                name, version = symbol.name, symbol.version
                if not symbol.defined:
                    if not symbol.weak:
                        found.imports[f"{name}@{version}" if version else name] = symbol
                elif version:
                    found.exports.add(f"{name}@{version}")
                    if not symbol.retired:
                        found.exports.add(name)
                else:
                    found.any_version.add(name)
        found.exports |= found.any_version
        found.is_extension = any(name.startswith(ENTRY_POINTS) for name in found.exports)
        return found

    def unresolved(self, scope: Iterable["Library"]) -> list[Symbol]:
        """The symbols that the loader has to find for this file, and does not in `scope`."""
        imports, scope = self.symbols.imports, list(scope)
        wanted = set(imports)
        for library in scope:
            if not (wanted := wanted - library.symbols.exports):
                return []
        left = [
            imports[key]
            for key in sorted(wanted)
            if not any(imports[key].name in library.symbols.any_version for library in scope)
        ]
        if not left:
            return []
        with open_elf(self.file) as elf:  # it looks up only what a relocation names
            used = elf.relocations({symbol.number for symbol in left}).symbols
        return [symbol for symbol in left if symbol.number in used]

    def _folders(self, entries: Iterable[str]) -> list[str]:
        return [_ORIGIN.sub(lambda _: str(self.place.parent), entry) for entry in entries]


class Disk:
    """Opens each file once. Files under `stage`, which mirrors the root, count as installed."""

    def __init__(self, stage: Path | None = None) -> None:
        self._stage = stage
        self._opened: dict[tuple[int, int], Library] = {}

    def views(self, place: Path) -> list[Path]:
        """Where what will be at `place` can be now, the first choice first."""
        if self._stage is None:
            return [place]
        direct = os.path.abspath(place)  # `place` may lead through a folder that is not there yet
        return [self._stage / direct.lstrip("/"), Path(direct)]

    def file_of(self, place: Path) -> Path | None:
        return next((file for file in self.views(place) if os.path.isfile(file)), None)

    def open(self, place: Path) -> Library | None:
        """None if there is no such file. Raises `ElfError` or `OSError` if it cannot be read."""
        if (file := self.file_of(place)) is None:
            return None
        status = file.stat()
        if (identity := (status.st_dev, status.st_ino)) not in self._opened:
            self._opened[identity] = Library(place, file)
        return self._opened[identity]


@dataclass
class Attempt:
    """What `dlopen` of one file would meet. It stops at the first kind of fault."""

    root: Library
    scope: list[Library] = field(default_factory=list)  # it and all that it links, breadth first
    new: list[Library] = field(default_factory=list)  # those that were not loaded before
    damaged: dict[Path, str] = field(default_factory=dict)
    absent: dict[str, Library] = field(default_factory=dict)  # each with a file that needs it
    too_old: dict[Library, list[str]] = field(default_factory=dict)  # with the versions it lacks
    undefined: dict[Library, list[Symbol]] = field(default_factory=dict)

    @property
    def loads(self) -> bool:
        return not (self.damaged or self.absent or self.too_old or self.undefined)


@dataclass
class Process:
    """The libraries that a process has loaded."""

    disk: Disk
    program: Library
    by_name: dict[str, Library] = field(default_factory=dict)
    links: dict[Library, dict[str, Library]] = field(default_factory=dict)
    everywhere: list[Library] = field(default_factory=list)  # the global scope

    @classmethod
    def start(cls, disk: Disk, executable: Path) -> "Process":
        """A process that has just started, with this one's LD_PRELOAD and LD_LIBRARY_PATH."""
        real = executable.resolve()
        process = cls(disk, Library(real, real))
        # A program with a loader of its own has that one, whatever the search would find.
        preloaded = [process.program.loader or "", *re.split("[: ]", os.getenv("LD_PRELOAD", ""))]
        process.program.needed = [*filter(None, preloaded), *process.program.needed]
        process.everywhere = process._map(process.program, lambda _: None).scope
        return process

    def fork(self) -> "Process":
        return replace(
            self,
            by_name=dict(self.by_name),
            links=dict(self.links),
            everywhere=list(self.everywhere),
        )

    def load(self, root: Library, by_hand: Callable[[str], Library | None]) -> Attempt:
        """Opens `root` with RTLD_NOW, as Python does.

        Args:
            root: The file.
            by_hand: Gives a library that the search does not find, if Python may have loaded it.
        """
        attempt = self._map(root, by_hand)
        if attempt.loads:
            for library in attempt.new:
                for name, version in library.versions_needed:
                    source = self.links[library].get(name)
                    defined = source.versions_defined if source else None
                    if source and defined and version not in defined:
                        attempt.too_old.setdefault(source, []).append(version)
        if attempt.loads:
            for library in attempt.new:
                if symbols := library.unresolved([*self.everywhere, *attempt.scope]):
                    attempt.undefined[library] = symbols
        return attempt

    def _map(self, root: Library, by_hand: Callable[[str], Library | None]) -> Attempt:
        attempt = Attempt(root, [root])
        queue = deque([(root, self.program.rpath)])
        while queue:
            library, inherited = queue.popleft()
            # DT_RPATH also serves the libraries further down. DT_RUNPATH serves its own file alone,
            # and turns every DT_RPATH off for that file.
            rpath = [*library.rpath, *inherited]
            if library not in self.links:
                attempt.new.append(library)
                self.links[library] = links = {}
                self.by_name.setdefault(library.soname or str(library.place), library)
                for name in library.needed:
                    found = self.by_name.get(name) or self._search(name, library, rpath, attempt)
                    if found := found or by_hand(name):
                        links[name] = self.by_name[name] = found
                        self.by_name.setdefault(found.soname or name, found)
                    else:
                        attempt.absent.setdefault(name, library)
            for linked in self.links[library].values():
                if linked not in attempt.scope:
                    attempt.scope.append(linked)
                    queue.append((linked, rpath))
        return attempt

    def _search(
        self, name: str, user: Library, rpath: list[str], attempt: Attempt
    ) -> Library | None:
        for place in _candidates(name, user, rpath):
            try:
                found = self.disk.open(place)
            except ElfError as error:
                attempt.damaged[place] = str(error)
                return None
            except OSError:
                continue
            if found and found.cpu == self.program.cpu:
                return found
        return None


def _candidates(name: str, user: Library, rpath: list[str]) -> Iterator[Path]:
    if "/" in name:
        yield Path(_ORIGIN.sub(lambda _: str(user.place.parent), name))
        return
    variable = filter(None, re.split("[:;]", os.getenv("LD_LIBRARY_PATH", "")))
    for folder in (*([] if user.runpath else rpath), *variable, *user.runpath):
        yield Path(folder, name)
    yield from _cached_libraries().get(name, ())
    for folder in (*_multiarch_folders(), *_DEFAULT_FOLDERS):
        yield Path(folder, name)


@cache
def _cached_libraries() -> dict[str, list[Path]]:
    """What ldconfig has listed. Every format of its cache ends in a table of whole paths."""
    found: dict[str, list[Path]] = {}
    with suppress(FileNotFoundError):
        for match in re.findall(rb"/[^\0]+\.so[^\0]*", _LOADER_CACHE.read_bytes()):
            path = Path(os.fsdecode(match))
            found.setdefault(path.name, []).append(path)
    return found


@cache
def _multiarch_folders() -> list[str]:
    return [str(path) for top in ("/lib", "/usr/lib") for path in Path(top).glob("*-linux-*")]
