"""The ELF reader, against pyelftools and against damaged files."""

import io
import os
import struct
import sys
from contextlib import suppress

import pytest
from elftools.elf.elffile import ELFFile
from fixture_wheels import compile_c
from fuzzing import EDITS, edited, fuzz
from hypothesis import given
from hypothesis import strategies as st

from ferrule_tools import elf as reader
from ferrule_tools.elf import ElfError, open_elf

SOURCE = """
int puts(const char *);
__attribute__((weak)) int optional(void);
__attribute__((visibility("hidden"))) int secret(void) { return 1; }
int first(void) { return puts("") + optional(); }
int second = 2;
"""
TARGETS = {
    "x86_64": "x86_64-linux-gnu.2.17",
    "aarch64": "aarch64-linux-gnu.2.17",
    "i686": "x86-linux-gnu",
    "armv7l": "arm-linux-gnueabihf",
    "ppc64le": "powerpc64le-linux-gnu",
    "s390x": "s390x-linux-gnu",
}


def sample(cpu="x86_64", *flags):
    # The rarer CPUs go without a C library, which zig would take seconds to prepare.
    bare = [] if cpu in ("x86_64", "aarch64") else ["-nostdlib"]
    named = ["-Wl,-soname,libsample.so.1", "-Wl,-rpath,$ORIGIN:/lib"]
    return compile_c(SOURCE, *named, *bare, *flags, cpu=TARGETS[cpu])


def read_all(source):
    with open_elf(source) as elf:
        symbols = list(elf.symbols())
        elf.interpreter(), elf.x86_level()
        return symbols, elf.relocations({symbol.number for symbol in symbols})


def by_pyelftools(stream):
    file = ELFFile(stream)
    needs = file.get_section_by_name(".gnu.version_r")
    marks = file.get_section_by_name(".gnu.version")
    for number, symbol in enumerate(file.get_section_by_name(".dynsym").iter_symbols()):
        if symbol.name and symbol["st_info"]["bind"] != "STB_LOCAL":
            need = needs and needs.get_version(marks.get_symbol(number)["ndx"])
            origin = (need[1].name, need[0].name) if need else (None, None)
            yield symbol.name, symbol["st_shndx"] != "SHN_UNDEF", *origin


@pytest.mark.parametrize("cpu", TARGETS)
def test_every_class_and_byte_order(cpu):
    with open_elf(io.BytesIO(sample(cpu))) as elf:
        assert (elf.cpu, elf.soname) == (cpu, "libsample.so.1")
        assert elf.runpath + elf.rpath == ["$ORIGIN", "/lib"]
        assert {symbol.name for symbol in elf.defined()} == {"first", "second"}
        assert {(s.name, s.weak) for s in elf.undefined()} >= {("puts", False), ("optional", True)}
    symbols, relocations = read_all(io.BytesIO(sample(cpu)))
    assert {"puts", "optional"} <= {s.name for s in symbols if s.number in relocations.symbols}
    ours = [(s.name, s.defined, s.version, s.library) for s in symbols]
    assert ours == list(by_pyelftools(io.BytesIO(sample(cpu))))


def test_this_python_reads_as_pyelftools_reads_it():
    ours = [(s.name, s.defined, s.version, s.library) for s in read_all(sys.executable)[0]]
    with open(sys.executable, "rb") as stream:
        assert ours == list(by_pyelftools(stream))
    with open_elf(sys.executable) as elf:
        assert elf.is_program
        assert os.path.exists(elf.interpreter())
        assert "libc.so.6" in elf.needed


@pytest.mark.parametrize("style", ["gnu", "sysv"])
def test_a_file_without_section_headers(style):
    whole = sample("x86_64", f"-Wl,--hash-style={style}")
    stripped = bytearray(whole)
    struct.pack_into("<Q", stripped, 40, 0)
    assert read_all(io.BytesIO(stripped)) == read_all(io.BytesIO(whole))


def test_a_string_table_too_large_to_hold(monkeypatch):
    expected = read_all(io.BytesIO(sample()))
    monkeypatch.setattr(reader, "_STRINGS_IN_MEMORY", 8)
    assert read_all(io.BytesIO(sample())) == expected


def test_every_cut_is_an_error():
    whole = sample()
    for length in range(0, len(whole), 7):
        with pytest.raises(ElfError):
            read_all(io.BytesIO(whole[:length]))


@fuzz(1000)
@given(st.sampled_from(["x86_64", "i686", "s390x"]), EDITS, st.booleans())
def test_a_fuzzed_file_raises_nothing_but_elf_error(cpu, edits, sectionless):
    edits = edits + [(40 if cpu != "i686" else 32, bytes(8 if cpu != "i686" else 4))] * sectionless
    with suppress(ElfError):
        symbols, _ = read_all(io.BytesIO(edited(sample(cpu), edits)))
        assert all(len(symbol.name) <= 4 * 4096 for symbol in symbols)
