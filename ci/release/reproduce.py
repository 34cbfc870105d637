"""Builds again, elsewhere and from nothing, and compares the bytes."""

import hashlib
import io
import os
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from elftools.elf.elffile import ELFFile

from ferrule_tools.cache import file_digest
from ferrule_tools.errors import ToolError
from ferrule_tools.progress import say, step
from ferrule_tools.wheel.snapshot import take_snapshot


def rebuild_and_compare(checkout: Path, wheel: Path) -> None:
    """`wheel` was built in the user's cache. The second build has an empty one of its own."""
    with tempfile.TemporaryDirectory(prefix="ferrule-reproduce-") as name:
        copy, out = Path(name, "another checkout"), Path(name, "out")
        take_snapshot(checkout).copy_to(copy)
        env = {**os.environ, "XDG_CACHE_HOME": f"{name}/cache", "TZ": "Asia/Kathmandu"}
        env["PYTHONPATH"] = str(copy / "build/scripts")
        with step("build again, in another folder with an empty cache") as current:
            command = [sys.executable, "-m", "ferrule_tools", "wheel", "--python=3.12", "-o"]
            current.run([*command, out], env=env, cwd=copy)
        (second,) = out.glob("*.whl")
        compare(wheel, second, "The second build")


def compare(ours: Path, theirs: Path, subject: str) -> None:
    if ours.name == theirs.name and file_digest(ours) == file_digest(theirs):
        say(f"{subject} gave the same bytes: sha256 {file_digest(ours)}")
        return
    lines = list(differences(ours, theirs)) or ["the zip's own fields: order, times or compression"]
    raise ToolError(
        f"{subject} does not match {ours.name}. They differ in:",
        "Look there for a path, a time or something else of the machine's.",
        detail="\n".join(f"  {line}" for line in lines),
    )


def differences(ours: Path, theirs: Path) -> Iterator[str]:
    if ours.name != theirs.name:
        yield f"the name: {theirs.name}"
    first, second = _members(ours), _members(theirs)
    for name in _unequal(first, second):
        if name not in first or name not in second:
            yield f"{name}: only in the {'first' if name in first else 'second'}"
        elif first[name][:4] == second[name][:4] == b"\x7fELF":
            sections = _unequal(_sections(first[name]), _sections(second[name]))
            yield f"{name}: {', '.join(sections) or 'outside its sections'}"
        else:
            pairs = zip(first[name].splitlines(), second[name].splitlines(), strict=False)
            line = next((n for n, (a, b) in enumerate(pairs, 1) if a != b), None)
            yield f"{name}: {f'from line {line}' if line else 'at its end'}"


def _unequal(first: Mapping[str, bytes], second: Mapping[str, bytes]) -> list[str]:
    return sorted(name for name in {*first, *second} if first.get(name) != second.get(name))


def _members(wheel: Path) -> dict[str, bytes]:
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def _sections(binary: bytes) -> dict[str, bytes]:
    sections = ELFFile(io.BytesIO(binary)).iter_sections()
    return {section.name: hashlib.sha256(section.data()).digest() for section in sections}
