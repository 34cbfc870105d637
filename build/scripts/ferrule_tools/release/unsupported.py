"""Names each part of a cibuildwheel configuration that a release does not honour."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ferrule_tools.config import suggest
from ferrule_tools.release import cibuildwheel
from ferrule_tools.release.cibuildwheel import Layer, Table, read_value
from ferrule_tools.toolchain.target import ARCHES
from ferrule_tools.wheel.shell import SYSTEM_TOOLS

NATIVE = ("auto", "auto64", "native")
_KEEP = "Keep cibuildwheel for those."
_HONOURED = (
    *cibuildwheel.COMMANDS,
    *cibuildwheel.ASSIGNMENTS,
    *cibuildwheel.SELECTION,
    *cibuildwheel.WORDS,
    "config-settings",
)
_AUDITED = "is not run.", "Each wheel passes `ferrule-tools audit`, whose rules include abi3's."
_REPLACED = {
    "repair-wheel-command": (
        "is not run.",
        "The build bundles what --library names. For --exclude, use --torch, or `allow` in "
        "[tool.ferrule].",
    ),
    "audit-command": _AUDITED,
    "audit-requires": _AUDITED,
    "build-verbosity": ("has no effect.", "Use -v. Each build's log is kept in any case."),
    "container-engine": ("has no effect: no container is used.", "Nothing replaces it."),
    "dependency-versions": ("has no effect.", "Pin versions in `requires` of [build-system]."),
    "test-runtime": ("has no effect: tests run on this machine.", "Use `test-environment`."),
    "free-threaded-support": ("has no effect.", "Add the Python with --python 3.13t."),
}
# These concern only the builds that a note on the selection already names.
_NOT_OURS = re.compile(r"xbuild-\w+|pyodide-version|platform|(musl|many)linux-\w+-image")
_IMAGE = re.compile(
    r"(?:quay\.io/pypa/)?manylinux(?:2014|_2_(\d\d))(?:_(?:x86_64|aarch64))?(?:[:@]\S+)?"
)
_SYSTEM_COMMAND = re.compile(rf"(?<![\w./-])({'|'.join(SYSTEM_TOOLS)})\s([^;&|\n)]*)")


@dataclass(frozen=True)
class Note:
    """Something that the release does otherwise than its configuration or its user may expect."""

    key: str
    message: str
    fix: str

    def __str__(self) -> str:
        return f"`{self.key}` {self.message} {self.fix}"


def glibc_of_image(image: Any) -> str | None:
    """The glibc that one of PyPA's manylinux images builds for; None for any other image."""
    match = _IMAGE.fullmatch(str(image))
    return f"2.{match[1] or 17}" if match else None


def unsupported(table: Table, identifiers: Sequence[str]) -> list[Note]:
    """The notes on a configuration.

    Args:
        table: The configuration.
        identifiers: The builds of this release. Overrides for none of them are passed over.

    Returns:
        Each note once, with what to use instead.
    """
    notes = list(_selection(table, identifiers)) if table.layers or table.other_platforms else []
    for layer in table.layers:
        if any(map(layer.applies_to, identifiers)):
            notes += [note for key in layer.values for note in _key(layer, key)]
    return list(dict.fromkeys(notes))


def _selection(table: Table, identifiers: Sequence[str]) -> Iterator[Note]:
    pythons = [f"cp3{minor}" for minor in range(8, 17)]
    if any(table.selects(f"{python}-musllinux_{arch}") for python in pythons for arch in ARCHES):
        yield Note(
            "build",
            "selects musllinux wheels, which are not built: Ferrule builds for glibc.",
            f'{_KEEP} skip = "*-musllinux*" drops them.',
        )
    archs = table.items("archs")
    if others := [arch for arch in archs if arch not in (*ARCHES, *NATIVE)]:
        named = ", ".join(others)
        yield Note("archs", f"has {named}, but only x86_64 and aarch64 are built.", _KEEP)
    if set(archs) & set(NATIVE) and len({name.split("_", 1)[1] for name in identifiers}) == 1:
        both = ",".join(ARCHES)
        yield Note("archs", "selects this machine's CPU alone.", f"--arch {both} builds both here.")
    other_pythons = [g for g in table.items("enable") if g.startswith(("pypy", "graalpy", "all"))]
    if other_pythons:
        yield Note("enable", f"has {', '.join(other_pythons)}, but only CPython is built.", _KEEP)
    if any(re.match("[pg]p", pattern) for pattern in table.items("build")):
        yield Note("build", "selects PyPy or GraalPy, but only CPython is built.", _KEEP)
    if table.other_platforms:
        yield Note(", ".join(table.other_platforms), "not built: only Linux is.", _KEEP)


def _key(layer: Layer, key: str) -> Iterator[Note]:
    value = layer.values[key]
    if key in cibuildwheel.COMMANDS:
        for match in _SYSTEM_COMMAND.finditer("\n".join(read_value(layer, key))):
            yield Note(key, f"has `{match[0].strip()}`, which is not run.", _instead(match[2]))
    elif key in [f"manylinux-{arch}-image" for arch in ARCHES]:
        if value and not glibc_of_image(value):
            yield Note(
                key,
                f"is {value}, but no container is used.",
                "Ask for what that image adds with --glibc, --library, --torch or --cuda.",
            )
    elif key == "build-frontend":
        if "args" in value if isinstance(value, dict | str) else True:
            yield Note(
                key,
                "has arguments, which are not passed: the backend is called directly.",
                "Put settings in `config-settings`, and what the build imports in [build-system].",
            )
    elif key in _REPLACED:
        if value:
            yield Note(key, *_REPLACED[key])
    elif key not in _HONOURED and not _NOT_OURS.fullmatch(key):
        fix = suggest(key, _HONOURED, "keys that are read")
        yield Note(key, f"in {layer.where} is not known, and has no effect.", fix)


def _instead(arguments: str) -> str:
    libraries = re.findall(r"(?<!\S)([\w.+-]+)-(?:devel|dev|static)\b(?!-)", arguments)
    flags = " ".join(f"--library {name}" for name in dict.fromkeys(libraries)) or "--library NAME"
    return f"Use {flags}, with conda-forge's name for it. Compilers, cmake and Rust are provided."
