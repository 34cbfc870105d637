"""Reads what the dynamic loader reads from an ELF file, for any CPU and in bounded memory.

pyelftools takes tens of microseconds for each symbol and holds whole tables, so the few
structures that matter here are unpacked directly. The tests compare the two readers.
"""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import repeat
from typing import NamedTuple, Protocol

MAGIC = b"\x7fELF"
ET_EXEC, ET_DYN = 2, 3
PT_LOAD, PT_DYNAMIC, PT_INTERP, PT_NOTE, PT_GNU_STACK = 1, 2, 3, 4, 0x6474E551

_NEEDED, _PLTRELSZ, _HASH, _STRTAB, _SYMTAB, _RELA, _RELASZ, _STRSZ = 1, 2, 4, 5, 6, 7, 8, 10
_SONAME, _RPATH, _REL, _RELSZ, _PLTREL, _JMPREL, _RUNPATH, _FLAGS = 14, 15, 17, 18, 20, 23, 29, 30
_GNU_HASH, _VERSYM, _RELACOUNT, _RELCOUNT = 0x6FFFFEF5, 0x6FFFFFF0, 0x6FFFFFF9, 0x6FFFFFFA
_FLAGS_1, _VERDEF, _VERNEED = 0x6FFFFFFB, 0x6FFFFFFC, 0x6FFFFFFE
_DF_STATIC_TLS, _DF_1_PIE, _SHT_DYNSYM = 0x10, 0x08000000, 11
_NT_GNU_PROPERTY, _X86_ISA_NEEDED = 5, 0xC0008002

# (e_machine, bits, byte order): the name that wheel tags use.
_CPUS = {
    (62, 64, "<"): "x86_64",
    (3, 32, "<"): "i686",
    (183, 64, "<"): "aarch64",
    (40, 32, "<"): "armv7l",
    (21, 64, "<"): "ppc64le",
    (21, 64, ">"): "ppc64",
    (22, 64, ">"): "s390x",
    (243, 64, "<"): "riscv64",
    (258, 64, "<"): "loongarch64",
}
KNOWN_CPUS = frozenset(_CPUS.values())
# Hexagon, CUDA, Intel graphics, AMD GPUs and BPF: ELF files that a driver loads.
_DEVICES = frozenset({164, 190, 205, 224, 247})
# Each CPU's relocations for an offset from the thread pointer. Not every linker that emits one
# also sets DF_STATIC_TLS.
_STATIC_TLS_RELOCATIONS = {
    62: (18,), 3: (14, 37), 183: (1030,), 40: (19,), 21: (73,), 22: (56,), 243: (11,), 258: (11,),
}  # fmt: skip

_BLOCK = 1 << 18
_STRINGS_IN_MEMORY = 8 << 20
_LONGEST_NAME = 4096
_LONGEST_SEARCH_PATH = 1 << 18  # Bazel writes an entry for each library that a file links
_LONGEST_LIST = 4096


class ElfError(ValueError):
    """The file is not a well-formed ELF file."""


class Stream(Protocol):
    """A binary file that can seek."""

    def seek(self, offset: int, whence: int = 0, /) -> int: ...
    def read(self, size: int, /) -> bytes: ...


class Segment(NamedTuple):
    """One program header."""

    type: int
    flags: int
    offset: int
    address: int
    size: int
    align: int

    @property
    def executable(self) -> bool:
        """Whether it has the flag PF_X."""
        return bool(self.flags & 1)

    @property
    def writable(self) -> bool:
        """Whether it has the flag PF_W."""
        return bool(self.flags & 2)


class Symbol(NamedTuple):
    """One entry of the dynamic symbol table."""

    name: str
    defined: bool
    weak: bool
    version: str | None
    library: str | None  # where an undefined symbol's version must come from
    number: int  # its place in the table, by which relocations name it
    # Defined only for references that name its version, as glibc keeps the functions it retires.
    retired: bool = False


@dataclass(frozen=True)
class Relocations:
    """What a file's relocations ask of the loader."""

    symbols: set[int]  # the numbers of the symbols that the loader has to find
    static_tls: bool


class Header:
    """The file header and the segments, which a linker puts at the start of the file."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.size = stream.seek(0, os.SEEK_END)
        ident = self._read(0, 16, "the header")
        if ident[:4] != MAGIC or ident[4] not in (1, 2) or ident[5] not in (1, 2):
            raise ElfError("it does not start with an ELF header")
        self.bits = 32 * ident[4]
        self._order = "<>"[ident[5] - 1]
        self.type, machine, table, self.sections_at, entry, count, self._sections = self._one(
            16, self._by_class("HH8xII6xHH2xH", "HH12xQQ6xHH2xH"), "the header"
        )
        self._machine = machine
        self.cpu = _CPUS.get((machine, self.bits, self._order), f"ELF machine {machine}")
        self.loadable = self.type in (ET_EXEC, ET_DYN) and machine not in _DEVICES
        self.segments: list[Segment] = []
        if not self.loadable:
            return
        if entry != (56 if self.bits == 64 else 32) or not count:
            raise ElfError("its program headers are missing or have the wrong size")
        layout = self._by_class("III4xI4xII", "IIQQ8xQ8xQ")
        for row in self._table(table, count, layout, "the program headers"):
            if self.bits == 32:
                row = (row[0], row[4], *row[1:4], row[5])
            self.segments.append(Segment(*row))

    def of_type(self, kind: int) -> list[Segment]:
        """The segments whose type is `kind`, one of the PT_ numbers."""
        return [segment for segment in self.segments if segment.type == kind]

    def _by_class(self, narrow: str, wide: str) -> str:
        return wide if self.bits == 64 else narrow

    def _check(self, offset: int, size: int, what: str) -> None:
        if size < 0 or offset + size > self.size:
            raise ElfError(f"{what} would end at byte {offset + size:,} of {self.size:,}")

    def _read(self, offset: int, size: int, what: str) -> bytes:
        self._check(offset, size, what)
        self._stream.seek(offset)
        return self._stream.read(size)

    def _one(self, offset: int, layout: str, what: str) -> tuple[int, ...]:
        layout = self._order + layout
        return struct.unpack(layout, self._read(offset, struct.calcsize(layout), what))

    def _table(self, offset: int, count: int, layout: str, what: str) -> Iterator[tuple[int, ...]]:
        row = struct.Struct(self._order + layout)
        self._check(offset, count * row.size, what)
        step = _BLOCK // row.size
        for first in range(0, count, step):
            size = min(step, count - first) * row.size
            yield from row.iter_unpack(self._read(offset + first * row.size, size, what))


class Elf(Header):
    """The dynamic section. Symbols and relocations are streamed: keep the stream open for them."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self._loads = self.of_type(PT_LOAD)
        if len(self._loads) > _LONGEST_LIST:
            raise ElfError("it has an absurd number of segments")
        for segment in self._loads:
            if segment.size:
                self._check(segment.offset, segment.size, "a segment")
        entries = list(self._dynamic())
        self._tags = tags = dict(entries)
        self._strings_size = tags.get(_STRSZ, 0)
        self._strings_at = self._offset(tags[_STRTAB]) if _STRTAB in tags else 0
        self._check(self._strings_at, self._strings_size, "the string table")
        self._strings = None
        if self._strings_size <= _STRINGS_IN_MEMORY:
            self._strings = self._read(self._strings_at, self._strings_size, "the string table")

        self.needed = [self._string(value) for tag, value in entries if tag == _NEEDED]
        self.soname = self._string(tags[_SONAME]) if _SONAME in tags else None
        self.rpath, self.runpath = self._paths(_RPATH), self._paths(_RUNPATH)
        self.is_program = (
            self.type == ET_EXEC
            or bool(tags.get(_FLAGS_1, 0) & _DF_1_PIE)
            or (bool(self.of_type(PT_INTERP)) and self.soname is None)
        )
        self._versions: dict[int, tuple[str | None, str | None]] = {}
        # (library, version) pairs. The loader checks each, whether or not a symbol uses it.
        self.versions_needed: list[tuple[str, str]] = []
        self.versions_defined: set[str] = set()
        self._read_needed_versions()
        self._read_defined_versions()

    def symbols(self) -> Iterator[Symbol]:
        """The global and weak dynamic symbols."""
        if _SYMTAB not in self._tags:
            return
        count, versions, string = self._symbol_count(), self._versions, self._string
        rows = self._symbol_rows(count)
        marks: Iterator[tuple[int, ...]] = repeat((0,))
        if _VERSYM in self._tags:
            marks = self._table(self._offset(self._tags[_VERSYM]), count, "H", "the version table")
        for number, ((name, info, other, section), (mark,)) in enumerate(
            zip(rows, marks, strict=False)
        ):
            binding, hidden = info >> 4, other & 3 in (1, 2)
            if binding and name and not hidden:
                version, library = versions.get(mark & 0x7FFF, (None, None))
                # STB_GNU_UNIQUE (10) counts as weak: both mark a copy that others may replace.
                weak = binding != 1
                # An unversioned reference takes the default version, or the file's first (2).
                retired = mark > 0x8002
                yield Symbol(string(name), section != 0, weak, version, library, number, retired)

    def defined(self) -> Iterator[Symbol]:
        """The dynamic symbols that the file defines."""
        # A version's own name is listed as a symbol too.
        return (s for s in self.symbols() if s.defined and s.name != s.version)

    def defined_names(self) -> Iterator[str]:
        """Faster than `defined`, for looking names up."""
        if _SYMTAB in self._tags:
            for name, info, other, section in self._symbol_rows(self._symbol_count()):
                if section and info >> 4 and other & 3 not in (1, 2):
                    yield self._string(name)

    def undefined(self) -> Iterator[Symbol]:
        """The dynamic symbols that the file needs from others."""
        return (symbol for symbol in self.symbols() if not symbol.defined)

    def relocations(self, among: set[int]) -> Relocations:
        """Which of the symbols numbered `among` are really used, and whether TLS is static."""
        static_tls = bool(self._tags.get(_FLAGS, 0) & _DF_STATIC_TLS)
        kinds = _STATIC_TLS_RELOCATIONS.get(self._machine, ())
        used = set()
        for symbol, kind in self._relocations():
            if symbol in among:
                used.add(symbol)
            if kind in kinds:
                static_tls = True
        return Relocations(used, static_tls)

    def interpreter(self) -> str | None:
        """The loader that a program names."""
        for segment in self.of_type(PT_INTERP)[:1]:
            path = self._read(segment.offset, min(segment.size, _LONGEST_NAME), "the interpreter")
            return path.partition(b"\0")[0].decode("utf-8", "backslashreplace") or None
        return None

    def x86_level(self) -> int:
        """The x86-64 level, 1 to 4, that the file declares it needs. glibc 2.33 enforces it."""
        if self.cpu != "x86_64":
            return 1
        # Properties are the only notes that are aligned to 8, and the first in their segment.
        for segment in [note for note in self.of_type(PT_NOTE) if note.align == 8][:1]:
            note = self._read(segment.offset, min(segment.size, _LONGEST_NAME), "a note")
            if note[8:16] != struct.pack("<I4s", _NT_GNU_PROPERTY, b"GNU"):
                break
            at, end = 16, min(len(note), 16 + int.from_bytes(note[4:8], "little"))
            while at + 12 <= end:
                kind, size, value = struct.unpack_from("<III", note, at)
                if kind == _X86_ISA_NEEDED:
                    return max(1, int(value & 15).bit_length())
                at += 8 + (size + 7) // 8 * 8
        return 1

    def _symbol_rows(self, count: int) -> Iterator[tuple[int, ...]]:
        layout = self._by_class("I8xBBH", "IBBH16x")
        return self._table(self._offset(self._tags[_SYMTAB]), count, layout, "the symbol table")

    def _relocations(self) -> Iterator[tuple[int, int]]:
        tags, word = self._tags, self.bits // 8
        shift = 32 if self.bits == 64 else 8
        mask = (1 << shift) - 1
        for table, size, relative, addend in (
            (_RELA, _RELASZ, tags.get(_RELACOUNT, 0), True),
            (_REL, _RELSZ, tags.get(_RELCOUNT, 0), False),
            (_JMPREL, _PLTRELSZ, 0, tags.get(_PLTREL) == _RELA),
        ):
            if table not in tags or not tags.get(size):
                continue
            layout = f"{word}x{self._by_class('I', 'Q')}{word * addend}x"
            row = word * (2 + addend)
            # Relative relocations come first, name no symbol, and are nearly all of the table.
            start, count = self._offset(tags[table]) + relative * row, tags[size] // row - relative
            for (info,) in self._table(start, count, layout, "the relocations"):
                yield info >> shift, info & mask

    def _dynamic(self) -> Iterator[tuple[int, int]]:
        for segment in self.of_type(PT_DYNAMIC)[-1:]:
            count = min(segment.size // (self.bits // 4), _LONGEST_LIST)
            if not count:  # a file of debug information keeps the header alone
                return
            layout = self._by_class("II", "QQ")
            for tag, value in self._table(segment.offset, count, layout, "the dynamic section"):
                if not tag:
                    return
                yield tag, value
            if count == _LONGEST_LIST:
                raise ElfError("its dynamic section does not end")

    def _offset(self, address: int) -> int:
        for segment in self._loads:
            if 0 <= address - segment.address < segment.size:
                return segment.offset + address - segment.address
        raise ElfError(f"its dynamic section points to {address:#x}, which no segment holds")

    def _string(self, start: int, limit: int = _LONGEST_NAME) -> str:
        if start >= self._strings_size:
            raise ElfError("a name lies outside its string table")
        if self._strings is not None:
            end = self._strings.find(0, start, start + limit)
            name = self._strings[start : end if end >= 0 else start + limit]
        else:
            size = min(limit, self._strings_size - start)
            name = self._read(self._strings_at + start, size, "a name").partition(b"\0")[0]
        return name.decode("utf-8", "backslashreplace")

    def _paths(self, tag: int) -> list[str]:
        text = self._string(self._tags[tag], _LONGEST_SEARCH_PATH) if tag in self._tags else ""
        if len(text) >= _LONGEST_SEARCH_PATH:
            raise ElfError("its search path is absurdly long")
        return text.split(":") if text else []

    def _chain(self, offset: int, layout: str) -> Iterator[tuple[int, tuple[int, ...]]]:
        """Records whose last field is the distance to the next."""
        for _ in range(_LONGEST_LIST):
            *fields, step = self._one(offset, layout, "a version record")
            yield offset, tuple(fields)
            if not step:
                return
            offset += step
        raise ElfError("its version records do not end")

    def _read_needed_versions(self) -> None:
        if _VERNEED not in self._tags:
            return
        seen = 0
        for at, (file, first) in self._chain(self._offset(self._tags[_VERNEED]), "4xIII"):
            library = self._string(file)
            for _, (flags, mark, name) in self._chain(at + first, "4xHHII"):
                if (seen := seen + 1) > _LONGEST_LIST:
                    raise ElfError("it needs an absurd number of symbol versions")
                version = self._string(name)
                self._versions[mark & 0x7FFF] = (version, library)
                if not flags & 2:  # VER_FLG_WEAK
                    self.versions_needed.append((library, version))

    def _read_defined_versions(self) -> None:
        if _VERDEF not in self._tags:
            return
        for at, (flags, mark, first) in self._chain(self._offset(self._tags[_VERDEF]), "2xHH6xII"):
            if not flags & 1:  # VER_FLG_BASE names the file, not a version
                (name,) = self._one(at + first, "I", "a version record")
                version = self._string(name)
                self._versions[mark & 0x7FFF] = (version, None)
                self.versions_defined.add(version)

    def _symbol_count(self) -> int:
        """The dynamic section does not state it. Section headers do, where they were kept."""
        tags = self._tags
        if self.sections_at and self._sections:
            layout = self._by_class("4xI4xI4xI16x", "4xI8xQ8xQ24x")
            rows = self._table(self.sections_at, self._sections, layout, "the section headers")
            for kind, address, size in rows:
                if kind == _SHT_DYNSYM and address == tags[_SYMTAB]:
                    return size // (24 if self.bits == 64 else 16)
        count = max((symbol for symbol, _ in self._relocations()), default=0) + 1
        if _GNU_HASH in tags:
            return max(count, self._hashed_symbols(self._offset(tags[_GNU_HASH])))
        if _HASH in tags:
            layout = "8xQ" if self.cpu == "s390x" else "4xI"
            return self._one(self._offset(tags[_HASH]), layout, "the hash table")[0]
        return count

    def _hashed_symbols(self, at: int) -> int:
        """Follows the GNU hash table's last chain to its end."""
        buckets, first, blooms = self._one(at, "III", "the hash table")
        at += 16 + blooms * self.bits // 8
        last = max(self._table(at, buckets, "I", "the hash table"), default=(0,))[0]
        if last < first:
            return first
        at += 4 * (buckets + last - first)
        chain = self._table(at, (self.size - at) // 4, "I", "the hash table")
        for number, (value,) in enumerate(chain, last):
            if value & 1:
                return number + 1
        raise ElfError("its hash table does not end")


@contextmanager
def open_elf(source: str | os.PathLike[str] | Stream) -> Iterator[Elf]:
    """Reads a path, or a seekable binary stream. Raises `ElfError` for a malformed file."""
    if isinstance(source, (str, os.PathLike)):
        with open(source, "rb") as stream:
            yield Elf(stream)
    else:
        yield Elf(source)
