"""What the rules need to know of one ELF file: its imports, and only a sample of its exports."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from ferrule_tools.audit.archive import in_data
from ferrule_tools.elf import PT_GNU_STACK, PT_LOAD, Elf, ElfError, Stream, Symbol

# Where files land, relative to one another. The names above site-packages vary by machine.
PREFIX = "/prefix"
SITE = f"{PREFIX}/lib/python/site-packages"

ENTRY_POINTS = ("PyInit_", "PyInitU_", "PyModExport_", "PyModExportU_")
# GNU ld used to export these from every library, whatever the author asked for.
_LINKER_MARKS = frozenset(
    {"_init", "_fini", "_end", "_edata", "__bss_start", "__bss_start__", "__bss_end__"}
    | {"_bss_end__", "__end__"}
)
_RUNTIME_CORE = re.compile(r"__cxa_|__gxx_personality|_Unwind_|_Z(?:T[VIS])?NK?10__cxxabiv1")
# Weak std:: symbols are the templates that any C++ file instantiates. Strong ones are the library.
# The exceptions are one-line shims that the manylinux images' compiler adds to every C++ file.
_RUNTIME_STD = re.compile(
    r"(?!_ZdlPvm|_ZSt28__throw_bad_array_new_length|_ZSt21ios_base_library_init|.*_Function_handler)"
    r"(?:_ZN?K?S[tsaiod]|_Zn[wa][mj]|_Zd[la]Pv)"
)
_SAMPLE = 200
_MOST_IMPORTED_TEXT = 16 << 20


@dataclass
class Sample:
    """The first names of a list that may be too long to keep."""

    names: list[str] = field(default_factory=list)
    count: int = 0

    def add(self, name: str) -> None:
        """Counts `name`, and keeps it if it is among the first few."""
        self.count += 1
        if self.count <= _SAMPLE:
            self.names.append(name)


class Binary:
    """What the rules need to know about one ELF file of a wheel."""

    def __init__(self, name: str, stream: Stream) -> None:
        elf = Elf(stream)
        self.name = name
        self.basename = posixpath.basename(name)
        self.place = installed_at(name)
        self._stream = stream
        self.cpu, self.x86_level = elf.cpu, elf.x86_level()
        self.needed, self.soname = elf.needed, elf.soname
        self.rpath, self.runpath = elf.rpath, elf.runpath
        self.versions_needed = elf.versions_needed
        self.loads, self.stacks = elf.of_type(PT_LOAD), elf.of_type(PT_GNU_STACK)
        # GNU ld pads each segment to a page. That is not debug information.
        gaps = ((b.offset - a.offset - a.size, b.align) for a, b in pairwise(self.loads))
        padding = sum(gap for gap, align in gaps if 0 < gap < align)
        self.unloaded = max(0, elf.size - padding - sum(segment.size for segment in self.loads))
        self.is_extension = False
        self.imports: list[Symbol] = []
        self.other_exports, self.runtime_exports = Sample(), Sample()
        self._sort_symbols(elf)
        self.is_program = elf.is_program and not self.is_extension
        self.interpreter = elf.interpreter() if self.is_program else None
        relocations = elf.relocations({symbol.number for symbol in self.imports})
        self.static_tls = relocations.static_tls
        # The loader looks up only what a relocation names, and a weak symbol may be absent.
        self.required = [s for s in self.imports if not s.weak and s.number in relocations.symbols]

    def exports(self) -> Iterator[str]:
        """The names that it defines, read from the file again on each call."""
        return Elf(self._stream).defined_names()

    def _sort_symbols(self, elf: Elf) -> None:
        text = 0
        for symbol in elf.symbols():
            name = symbol.name
            if not symbol.defined:
                self.imports.append(symbol)
                if (text := text + len(name) + 64) > _MOST_IMPORTED_TEXT:
                    raise ElfError("it imports an absurd number of symbols")
            elif name.startswith(ENTRY_POINTS):
                self.is_extension = True
            elif name not in _LINKER_MARKS and name != symbol.version:
                self.other_exports.add(name)
                if name.startswith("_") and (
                    _RUNTIME_CORE.match(name) or (not symbol.weak and _RUNTIME_STD.match(name))
                ):
                    self.runtime_exports.add(name)


def installed_at(name: str) -> str:
    """The path that the member `name` gets in an environment, under `SITE` or `PREFIX`."""
    scheme, rest = in_data(name)
    folder = SITE
    if rest:
        others = {"scripts": f"{PREFIX}/bin", "data": PREFIX, "headers": f"{PREFIX}/include"}
        folder, name = others.get(scheme, SITE), rest
    return posixpath.normpath(f"{folder}/{name}")
