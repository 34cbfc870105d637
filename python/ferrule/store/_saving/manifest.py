"""`manifest.json`: which versions a folder holds, in which files, and their checksums."""

from __future__ import annotations

import json
import re
from typing import Any, NamedTuple, TypeAlias
from zlib import crc32

from ferrule.store._errors import DamagedFileError, SaveError

NAME = "manifest.json"
_FORMAT = "ferrule-store"
#: Raise it only for a change that an older release would misread. Added fields need none.
FORMAT_VERSION = 1

TENSORS, STRUCTURE = "safetensors", "pickle"
#: The names of the files that a store makes, and so may remove.
DATA_FILE = re.compile(rf"[\w.-]*\.v\d+\.[0-9a-f]{{16}}\.({TENSORS}|{STRUCTURE})", re.ASCII)


class SavedFile(NamedTuple):
    name: str
    bytes: int
    #: Eight hexadecimal digits.
    crc32: str


class SavedVersion(NamedTuple):
    version: int
    id: str
    #: Its arrays, and the pickle of everything else. It has at least one of the two.
    tensors: SavedFile | None
    structure: SavedFile | None

    def files(self) -> list[SavedFile]:
        return [file for file in (self.tensors, self.structure) if file]


#: Each key's versions, oldest first.
Contents: TypeAlias = dict[str, list[SavedVersion]]


def _checksum(keys: object) -> str:
    return f"{crc32(json.dumps(keys, sort_keys=True, separators=(',', ':')).encode()):08x}"


def _plain(saved: SavedVersion) -> dict[str, Any]:
    fields = saved._asdict().items()
    return {name: it._asdict() if isinstance(it, SavedFile) else it for name, it in fields}


def encode(contents: Contents) -> bytes:
    keys = {key: list(map(_plain, contents[key])) for key in sorted(contents)}
    head = {"format": _FORMAT, "format_version": FORMAT_VERSION, "crc32": _checksum(keys)}
    # One line for each key. json's own `indent` would take its slow encoder.
    lines = ",".join(f"\n{json.dumps(key)}: {json.dumps(it)}" for key, it in keys.items())
    return f'{json.dumps(head)[:-1]}, "keys": {{{lines}\n}}}}\n'.encode()


def decode(data: bytes, path: str) -> Contents:
    """`path` names the file in errors."""
    try:
        found = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise _damaged(path, f"it is not JSON ({error})") from None
    if not isinstance(found, dict) or found.get("format") != _FORMAT:
        raise SaveError(f"{path} is not the manifest of a store. Give path= a folder of its own.")
    if found.get("format_version") != FORMAT_VERSION:
        raise SaveError(
            f"{path} has format version {found.get('format_version')!r}, and this release of "
            f"Ferrule reads {FORMAT_VERSION}. Use the release that wrote it, or a later one."
        )
    if found.get("crc32") != _checksum(found.get("keys")):
        raise _damaged(path, "its content does not match its checksum")
    try:
        return {key: _versions(entries) for key, entries in found["keys"].items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise _damaged(path, f"an entry is malformed ({error!r})") from None


def _versions(entries: list[dict[str, Any]]) -> list[SavedVersion]:
    versions = [
        SavedVersion(it["version"], str(it["id"]), _file(it["tensors"]), _file(it["structure"]))
        for it in entries
    ]
    numbers = [saved.version for saved in versions]
    if numbers != sorted(set(numbers)) or not all(type(n) is int and n >= 0 for n in numbers):
        raise ValueError(f"the versions {numbers}")
    if not all(saved.files() for saved in versions):
        raise ValueError("a version with no file")
    return versions


def _file(entry: dict[str, Any] | None) -> SavedFile | None:
    if entry is None:
        return None
    if not DATA_FILE.fullmatch(entry["name"]):
        raise ValueError(f"the file name {entry['name']!r}")
    return SavedFile(entry["name"], int(entry["bytes"]), str(entry["crc32"]))


def _damaged(path: str, why: str) -> DamagedFileError:
    return DamagedFileError(
        f"{path} is damaged: {why}. The folder was left as it is. Restore that file, or read the "
        "tensors with the safetensors library and start the store on another folder."
    )
