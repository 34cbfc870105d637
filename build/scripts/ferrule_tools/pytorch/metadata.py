"""Joins the dist-info folders of several builds, and states which torch the wheel needs."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from ferrule_tools.errors import ToolError
from ferrule_tools.progress import say

_REQUIRES = "Requires-Dist: "
_VERSION = "Version: "
_LICENCE = "License-File: "


def _asks_for_torch(line: str) -> bool:
    if not line.startswith(_REQUIRES):
        return False
    requirement = Requirement(line.removeprefix(_REQUIRES))
    return canonicalize_name(requirement.name) == "torch" and "extra" not in str(requirement.marker)


def _split(info: Path) -> tuple[list[str], str]:
    head, _, body = (info / "METADATA").read_text("utf-8").partition("\n\n")
    return head.rstrip("\n").split("\n"), body


def _version(lines: list[str]) -> Version:
    return next(Version(x.removeprefix(_VERSION)) for x in lines if x.startswith(_VERSION))


def join_metadata(infos: Mapping[str, Path], specifier: str) -> Version:
    """Makes the first of `infos`, which are by release, describe them all.

    Returns:
        The wheel's version. It has no local part, such as `+torch2.9`, if the builds' differ.

    Raises:
        ToolError: The builds differ in something that a wheel can state only once.
    """
    (first, info), *others = infos.items()
    lines, body = _split(info)
    version = _version(lines)

    def shared(lines: list[str]) -> set[str]:
        own = {
            x for x in lines if not _asks_for_torch(x) and not x.startswith((_VERSION, _LICENCE))
        }
        return own | {_VERSION + _version(lines).public}

    for release, other in others:
        other_lines, _ = _split(other)
        if differing := sorted(shared(lines) ^ shared(other_lines)):
            raise _refusal("METADATA", first, release, "\n".join(f"  {x}" for x in differing))
        if _version(other_lines) != version:
            version = Version(version.public)
        lines += [x for x in other_lines if x.startswith(_LICENCE) and x not in lines]
        _add_files(other, info, first, release)
    for line in filter(_asks_for_torch, lines):
        if (own := line.removeprefix(_REQUIRES)) != "torch":
            say(f"  the wheel requires torch{specifier}, in place of the project's {own}")
    lines = [
        f"{_VERSION}{version}" if line.startswith(_VERSION) else line
        for line in lines
        if not _asks_for_torch(line)
    ]
    # Before a description that older backends write as the last field.
    at = 1 + next(number for number, line in enumerate(lines) if line.startswith(_VERSION))
    lines.insert(at, f"{_REQUIRES}torch{specifier}")
    (info / "METADATA").write_text("\n".join(lines) + "\n\n" + body, "utf-8")
    return version


def _add_files(other: Path, info: Path, first: str, release: str) -> None:
    for path in sorted(path for path in other.rglob("*") if path.is_file()):
        name = path.relative_to(other)
        ours = info / name
        if str(name) in ("METADATA", "RECORD"):
            continue
        if ours.exists() and ours.read_bytes() == path.read_bytes():
            continue
        if name.parts[0] not in ("licenses", "sboms"):
            raise _refusal(str(name), first, release)
        ours.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, ours.with_name(f"torch-{release}.{ours.name}") if ours.exists() else ours)


def _refusal(name: str, first: str, other: str, detail: str = "") -> ToolError:
    return ToolError(
        f"The wheel's {name} differs between the builds for torch {first} and {other}.",
        "Make it the same for each release, or build a wheel for each.",
        detail=detail,
    )
