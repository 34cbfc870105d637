"""Finds symbols that the linker hid, but that the wheel itself turns out to need."""

import re
from pathlib import Path

from ferrule_tools.progress import Step
from ferrule_tools.toolchain.programs import Programs
from ferrule_tools.wheel.finish import binaries

_FOREIGN_CALLS = re.compile(r"^\s*(import|from)\s.*\b(ctypes|cffi|ctypeslib)\b", re.MULTILINE)


def dynamic_symbols(current: Step, programs: Programs, binary: Path, which: str) -> set[str]:
    """`which` is "defined" or "undefined"."""
    listing = current.run([programs.llvm("nm"), "-Dj", "--quiet", f"--{which}-only", binary])
    return {name.partition("@")[0] for name in listing.split()}


def wanted_by(current: Step, programs: Programs, tree: Path) -> set[str]:
    """What the wheel's libraries import from outside themselves and nothing else there exports,
    and every word in its Python files that use ctypes or cffi."""
    wanted, exported = set(), set()
    for binary in binaries(tree):
        wanted |= dynamic_symbols(current, programs, binary, "undefined")
        exported |= dynamic_symbols(current, programs, binary, "defined")
    for file in tree.rglob("*.py"):
        text = file.read_text(errors="replace")
        if _FOREIGN_CALLS.search(text):
            wanted |= set(re.findall(r"[A-Za-z_]\w*", text))
    return wanted - exported
