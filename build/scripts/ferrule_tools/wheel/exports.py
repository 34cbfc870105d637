"""Finds symbols that the linker hid, but that the wheel itself turns out to need."""

import re
from contextlib import suppress
from pathlib import Path

from ferrule_tools.elf import ElfError, open_elf
from ferrule_tools.wheel.finish import binaries

_FOREIGN_CALLS = re.compile(r"^\s*(import|from)\s.*\b(ctypes|cffi|ctypeslib)\b", re.MULTILINE)


def wanted_by(tree: Path) -> set[str]:
    """What the wheel's libraries import from outside themselves and nothing else there exports,
    and every word in its Python files that use ctypes or cffi."""
    wanted: set[str] = set()
    exported: set[str] = set()
    for binary in binaries(tree):
        with suppress(ElfError), open_elf(binary) as elf:  # the audit reports a broken one
            wanted.update(symbol.name for symbol in elf.undefined())
            exported.update(symbol.name for symbol in elf.defined())
    for file in tree.rglob("*.py"):
        text = file.read_text(errors="replace")
        if _FOREIGN_CALLS.search(text):
            wanted |= set(re.findall(r"[A-Za-z_]\w*", text))
    return wanted - exported
