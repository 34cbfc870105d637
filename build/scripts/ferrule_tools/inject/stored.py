"""The two records that an injection leaves on disk. Every later release must open them.

A new key that an older release may ignore keeps the number. Any other change raises it, and adds
a branch here for the old form.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ferrule_tools.errors import ToolError

VERSION = 1


class DamagedError(ValueError):
    """The record is not one that any release wrote."""


@dataclass(frozen=True)
class Receipt:
    """In the .dist-info folder, for the next run. Paths are relative to site-packages."""

    wheel: str = ""  # the wheel's hash
    empty_before: list[str] = field(default_factory=list)  # folders that removal leaves
    made: list[str] = field(default_factory=list)  # site-packages and its parents, if they are new


@dataclass(frozen=True)
class Moves:
    """The journal of an unfinished change. Relative too, so that the tree can move meanwhile."""

    remove: list[str]
    add: list[str]


def encode(record: Receipt | Moves) -> bytes:
    """The record as JSON, with the format's version."""
    return json.dumps({"version": VERSION, **vars(record)}).encode()


def read_receipt(path: Path) -> Receipt:
    """The receipt at `path`. Raises `DamagedError` if it is not one."""
    fields = _read(path, ("empty_before", "made"))
    if not isinstance(fields.get("wheel"), str):
        raise DamagedError
    return Receipt(fields["wheel"], fields["empty_before"], fields["made"])


def read_moves(path: Path) -> Moves:
    """The journal at `path`. Raises `DamagedError` if it is not one."""
    fields = _read(path, ("remove", "add"))
    return Moves(fields["remove"], fields["add"])


def _read(path: Path, lists: Sequence[str]) -> Mapping[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        raise DamagedError from None
    version = fields.get("version") if isinstance(fields, dict) else None
    if type(version) is not int or version < 1:
        raise DamagedError
    if version > VERSION:
        raise ToolError(
            f"{path} has format {version}, and this ferrule-tools reads up to {VERSION}.",
            "Nothing was changed. Upgrade ferrule-tools.",
        )
    for names in map(fields.get, lists):
        if not isinstance(names, list) or not all(map(_is_path, names)):
            raise DamagedError
    return dict(fields)


def _is_path(name: object) -> bool:
    try:
        return isinstance(name, str) and b"\0" not in name.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return False
