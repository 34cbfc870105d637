"""The `abi3` rule: extension modules keep the promise of the wheel's Python and ABI tags."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from ferrule_tools.audit.binary import Binary
from ferrule_tools.audit.policy import Version, dotted
from ferrule_tools.audit.report import Finding, some
from ferrule_tools.audit.subject import Subject

_CPYTHON = re.compile(r"cp3(\d{1,3})")
_SUFFIX = re.compile(r"(.*)\.cpython-(\d+[a-z]*)(?:-[\w-]+)?\.so")
_STABLE_SUFFIX = re.compile(r"(.*)\.(abi3t?)(?:-[\w-]+)?\.so")
_FIRST_ABI3T = 15


def abi3(subject: Subject) -> Iterator[Finding]:
    """A module named for another Python than the tag's, or a symbol outside its stable ABI."""
    yield from _suffixes(subject)
    stable = [tag for tag in subject.tags if tag.abi in ("abi3", "abi3t")]
    minors = [int(match[1]) for tag in stable if (match := _CPYTHON.fullmatch(tag.interpreter))]
    if minors:
        yield from _stable_suffixes(subject, {tag.abi for tag in stable}, min(minors))
        yield from _symbols(subject, (3, min(minors)))


def _suffixes(subject: Subject) -> Iterator[Finding]:
    """A module whose file name hides it from a Python that the tag admits."""
    abis = {tag.abi for tag in subject.tags if tag.abi.startswith(("cp3", "abi3"))}
    builds: dict[str, dict[str, Binary]] = defaultdict(dict)
    for binary in subject.binaries:
        if binary.is_extension and (match := _SUFFIX.fullmatch(binary.name)):
            builds[match[1]][f"cp{match[2]}"] = binary
    names = {binary.name for binary in subject.binaries}
    stable = {match[1] for name in names if (match := _STABLE_SUFFIX.fullmatch(name))}
    for module, found in builds.items():
        if abis - set(found) and f"{module}.so" not in names and module not in stable:
            abi, binary = next(iter(found.items()))
            yield Finding(
                "abi3",
                "error",
                binary.name,
                f"is named for {abi} alone, but the wheel is tagged {some(sorted(abis))}: "
                "other Pythons install it and then do not find the module",
                "Build for the ABI that the tag names (a stable-ABI module ends in .abi3.so), "
                "or correct the tag.",
            )


def _stable_suffixes(subject: Subject, abis: set[str], oldest: int) -> Iterator[Finding]:
    """A free-threaded Python loads no .abi3.so, and a Python before 3.15 finds no .abi3t.so."""
    builds: dict[str, dict[str, Binary]] = defaultdict(dict)
    for binary in subject.binaries:
        if binary.is_extension and (match := _STABLE_SUFFIX.fullmatch(binary.name)):
            builds[match[1]][match[2]] = binary
    for found in builds.values():
        if "abi3t" in abis and "abi3t" not in found:
            abi, admitted = "abi3", "free-threaded Pythons"
        elif "abi3" in abis and oldest < _FIRST_ABI3T and "abi3" not in found:
            abi, admitted = "abi3t", f"Pythons before 3.{_FIRST_ABI3T}"
        else:
            continue
        yield Finding(
            "abi3",
            "error",
            found[abi].name,
            f"is named for {abi}, but the tag admits {admitted}, which cannot load it",
            "Build for the stable ABI that the tag names, or correct the tag.",
        )


def _symbols(subject: Subject, baseline: Version) -> Iterator[Finding]:
    """Imports from outside the stable ABI, or from a later version of it."""
    loaded = {b for load in subject.loads if load.root.is_extension for b in load.binaries}
    suspects = {
        binary: {
            symbol.name
            for symbol in binary.required
            if symbol.name.startswith(("Py", "_Py"))
            and _stable_abi().get(symbol.name, (99,)) > baseline
        }
        for binary in subject.binaries
        # A module named for one Python is loaded by that one alone, and may use all of its API.
        if binary in loaded and not _SUFFIX.fullmatch(binary.name)
    }
    wanted = set().union(*suspects.values())
    if not wanted:
        return
    own = {name for binary in subject.binaries for name in binary.exports() if name in wanted}
    added = _stable_abi()
    for binary, suspect in suspects.items():
        if names := tuple(sorted(suspect - own)):
            shown = [f"{n} (since {dotted(added[n])})" if n in added else n for n in names]
            # A library from another wheel may define names like these, as PySide's do.
            foreign = [
                library
                for library in subject.outside.intersection(binary.needed)
                if not (subject.platform.has_library(library) or library.startswith("libpython"))
            ]
            yield Finding(
                "abi3",
                "warning" if foreign and added.keys().isdisjoint(names) else "error",
                binary.name,
                f"uses {some(shown, 6)}, outside the stable ABI of Python {dotted(baseline)}: "
                "it can fail to load, or crash, on other Pythons that the tag admits",
                f"Compile with Py_LIMITED_API=0x{baseline[0]:02x}{baseline[1]:02x}0000, "
                "or tag the wheel for the Python that it needs.",
                names,
            )


@cache
def _stable_abi() -> dict[str, Version]:
    """abi3audit's table: each symbol of the stable ABI, and the Python that added it."""
    import abi3info  # slow to import, and few wheels need it

    return {
        symbol.name: (item.added.major, item.added.minor)
        for table in (abi3info.FUNCTIONS, abi3info.DATAS)
        for symbol, item in table.items()
    }
