"""Distributions: one in a wheel, and those that the target already has."""

import csv
import hashlib
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ferrule_tools.audit import record
from ferrule_tools.audit.archive import CHUNK, Archive, in_data
from ferrule_tools.audit.binary import SITE, installed_at
from ferrule_tools.audit.headers import Headers, read_headers
from ferrule_tools.errors import ToolError
from ferrule_tools.inject.stored import DamagedError, Receipt, read_receipt
from ferrule_tools.inject.target import Target

INSTALLER = "ferrule-tools"
RECEIPT = "ferrule-inject.json"
_MODULE = re.compile(r"(?!__main__)\w+\.(py|[\w-]+\.so)|(?!lib)\w+\.so")
_NOT_THE_PRODUCT = frozenset({"benchmarks", "doc", "docs", "examples", "setup", "test", "tests"})


class Wheel:
    """A wheel's name, tags, requirements and RECORD. Raises `UsageError` if it cannot be read."""

    def __init__(self, path: Path, *, from_index: bool = False) -> None:
        self.path, self.from_index = path, from_index
        with Archive(path) as archive:
            self.name, self.version = str(archive.project), str(archive.version)
            self.tags, self.record = archive.tags, archive.record or {}
            headers = archive.headers("METADATA")
        self.requires_python = ",".join(headers["requires-python"])
        try:
            self.requirements = [Requirement(text) for text in headers["requires-dist"]]
        except InvalidRequirement as error:
            raise ToolError(
                f"{path.name} has a malformed requirement: {error}", "Mend its metadata."
            ) from None

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the file, as RECORD writes one."""
        return file_hash(self.path, "sha256")

    @property
    def modules(self) -> list[str]:
        """What a user would import: the package named like the project, or else each one."""
        places = [installed_at(name) for name in self.record]
        files = {place[len(SITE) + 1 :] for place in places if place.startswith(f"{SITE}/")}
        names = sorted({name for file in files if (name := _importable(file, files))})
        own = [name for name in names if canonicalize_name(name) == self.name]
        return own or [name for name in names if name.partition(".")[0] not in _NOT_THE_PRODUCT]


class Installed:
    """A package in the target, known by its metadata folder `info`."""

    def __init__(self, name: str, version: str, info: Path) -> None:
        self.name, self.version, self.info = name, version, info

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    @cached_property
    def requirements(self) -> list[Requirement]:
        """What it requires. A line that cannot be parsed is passed over."""
        found, texts = [], _headers(self.info)["requires-dist"]
        if (self.info / "requires.txt").is_file():  # an .egg-info, as Debian's packages have
            from importlib.metadata import PathDistribution

            with suppress(OSError, ValueError):
                texts = PathDistribution(self.info).requires or []
        for text in texts:
            with suppress(InvalidRequirement):  # somebody else's package: not ours to judge
                found.append(Requirement(text))
        return found

    @cached_property
    def receipt(self) -> Receipt | None:
        """None for a package that another tool installed."""
        try:
            return read_receipt(self.info / RECEIPT)
        except (OSError, DamagedError):
            # RECORD still tells which files are ours, so it can be mended or removed.
            return Receipt() if self.installer == INSTALLER else None

    @property
    def requested(self) -> bool:
        """Whether a user asked for it by name, so that it is no mere dependency."""
        return (self.info / "REQUESTED").exists()

    @property
    def installer(self) -> str:
        """The tool that installed it, for messages."""
        with suppress(OSError):
            return (self.info / "INSTALLER").read_text(errors="replace").strip() or "another tool"
        return "another tool"

    @cached_property
    def files(self) -> dict[Path, str]:
        """Each file in its RECORD, with its hash.

        Raises:
            ToolError: Its RECORD is missing or damaged.
        """
        try:
            with (self.info / "RECORD").open(encoding="utf-8", newline="") as stream:
                rows = [row for row in csv.reader(stream) if len(row) == 3 and "\0" not in row[0]]
        except (OSError, ValueError, csv.Error) as error:
            raise ToolError(
                f"Cannot tell which files are {self}'s: {error}.",
                f"Delete its files and {self.info} by hand.",
            ) from None
        return {Path(os.path.normpath(self.info.parent / row[0])): row[1] for row in rows}

    def claims(self, names: set[str]) -> set[str]:
        """Those of `names` that its RECORD lists. Quicker than `files`, and never an error."""
        with (
            suppress(OSError, csv.Error),
            (self.info / "RECORD").open(encoding="utf-8", errors="replace", newline="") as stream,
        ):
            return names.intersection(row[0] for row in csv.reader(stream) if row)
        return set()

    def is_same(self, wheel: Wheel) -> bool:
        """Whether this is that wheel, with every file intact."""
        if self.receipt:
            intact = (self.info / "RECORD").exists() and _intact(self.files.items())
            return self.receipt.wheel == wheel.digest and intact
        return self.version == wheel.version and _intact(
            (self.info.parent / name, digest)
            for name, (digest, _) in wheel.record.items()
            if not in_data(name)[0]
        )


def installed(target: Target) -> dict[str, Installed]:
    """By name. Where there are two, the one that an import would find."""
    found: dict[str, Installed] = {}
    for folder in target.search:
        with suppress(OSError):
            for entry in sorted(os.listdir(folder)):
                if entry.endswith((".dist-info", ".egg-info")):
                    name, version = _identify(folder / entry)
                    found.setdefault(name, Installed(name, version, folder / entry))
    return found


def _identify(info: Path) -> tuple[str, str]:
    """From the folder's name where that is in today's form, which saves reading hundreds."""
    match = re.fullmatch(r"([\w.]+)-(\d[a-z\d.+!]*)\.dist-info", info.name)
    if match:
        return canonicalize_name(match[1]), match[2]
    headers, (stem, _, rest) = _headers(info), info.stem.partition("-")
    return canonicalize_name([*headers["name"], stem][0]), [*headers["version"], rest][0]


def file_hash(path: Path, algorithm: str) -> str:
    """The file's hash by a `hashlib` algorithm, as RECORD writes one."""
    digest = hashlib.new(algorithm)
    with path.open("rb") as stream:
        while chunk := stream.read(CHUNK):
            digest.update(chunk)
    return record.spelled(digest)


def _importable(file: str, files: set[str]) -> str | None:
    """The outermost package that holds `file`, below any namespace; else the module itself."""
    *folders, last = file.split("/")
    packages = (folders[:depth] for depth in range(1, len(folders) + 1))
    parts = next((path for path in packages if "/".join([*path, "__init__.py"]) in files), None)
    if parts is None and _MODULE.fullmatch(last):
        parts = [*folders, last.partition(".")[0]]
    return ".".join(parts) if parts and all(part.isidentifier() for part in parts) else None


def _intact(files: Iterable[tuple[Path, str]]) -> bool:
    try:
        return all(file_hash(path, h.partition("=")[0]) == h for path, h in files if h)
    except (OSError, ValueError):
        return False


def _headers(info: Path) -> Headers:
    for file in (info / "METADATA", info / "PKG-INFO", info):
        with suppress(OSError), file.open(encoding="utf-8", errors="replace") as stream:
            return read_headers(stream)
    return read_headers([])
