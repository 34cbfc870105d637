"""Lists what is installed in a Python, and the native files of each package."""

import ast
import csv
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ferrule_tools.audit.headers import Headers, read_headers
from ferrule_tools.audit.torch_manifest import MANIFEST, Choice, read_manifest
from ferrule_tools.doctor.process import Disk, Library
from ferrule_tools.elf import ElfError

_NATIVE = re.compile(r"\.so(?:\.\d+)*$")
_METADATA = (".dist-info", ".egg-info")
_EDITABLE_FINDER = re.compile(r"__editable___\w+_finder\.py")


@dataclass(frozen=True)
class Python:
    """What the doctor has to know of an interpreter that runs on this machine."""

    executable: Path
    abi: str  # as in a wheel's tag, such as "cp312"
    search: Sequence[Path]  # sys.path
    markers: Mapping[str, str]
    libc: tuple[int, ...] | None  # the release of glibc


@dataclass(frozen=True)
class File:
    root: Path  # the folder on sys.path that it is imported from
    name: str  # its path from there

    @property
    def place(self) -> Path:
        return self.root / self.name


@dataclass(eq=False)
class Package:
    """A distribution, or a module on sys.path that no distribution owns."""

    name: str
    version: str | None
    root: Path
    disk: Disk
    search: Sequence[Path]
    info: Path | None = None  # its .dist-info or .egg-info
    _mentions: dict[tuple[bytes, ...], bool] = field(default_factory=dict)

    def __str__(self) -> str:
        return " ".join(filter(None, (self.name, self.version)))

    @cached_property
    def files(self) -> list[File]:
        """Its Python and native files. A listed file may since have been deleted."""
        if self.info is None:
            return list(_walk(self.root, self.name))
        names = []
        with suppress(csv.Error):  # then it counts as having no RECORD
            rows = csv.reader(self._read("RECORD").splitlines())
            names = [row[0] for row in rows if row and _is_code(row[0]) and "\0" not in row[0]]
        found = [File(self.root, name) for name in names]
        for finder in [file for file in found if _EDITABLE_FINDER.fullmatch(file.name)]:
            for folder in _editable_folders(finder.place):
                found += _walk(folder.parent, folder.name)
        # With no RECORD, or one that lists only a .pth, its code is wherever sys.path has it.
        if not names:
            for top in self._read("top_level.txt").split() or [self.name.replace("-", "_")]:
                walks = (list(_walk(root, top)) for root in (self.root, *self.search))
                found += next(filter(None, walks), [])
        return found

    @cached_property
    def native_files(self) -> list[File]:
        return [file for file in self.files if not file.name.endswith(".py")]

    @cached_property
    def libraries(self) -> dict[File, Library]:
        """Those of its native files that are there, and whose symbols can be read."""
        found = {}
        for file in self.native_files:
            with suppress(ElfError, OSError):
                if (library := self.disk.open(file.place)) and library.symbols:
                    found[file] = library
        return found

    @cached_property
    def requirements(self) -> list[str]:
        return _headers(self.info)["requires-dist"] if self.info else []

    @cached_property
    def choices(self) -> list[Choice]:
        """Its builds for several releases of torch. The audit reports a malformed list."""
        with suppress(ValueError):
            return read_manifest(self._read(MANIFEST))
        return []

    @cached_property
    def tags(self) -> list[str]:
        """Those of the wheel that it was installed from."""
        return read_headers(self._read("WHEEL").splitlines())["tag"]

    @cached_property
    def source(self) -> list[str]:
        """An installer's arguments for the folder or repository that it was built from, if any."""
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            origin = json.loads(self._read("direct_url.json"))
            if vcs := origin.get("vcs_info"):
                inside = (
                    f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
                )
                return [f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}{inside}"]
            editable = ["-e"] if origin["dir_info"].get("editable") else []
            return [*editable, unquote(urlsplit(origin["url"]).path)]
        return []

    def text_of(self, file: File) -> bytes:
        with suppress(OSError):
            return (self.disk.file_of(file.place) or file.place).read_bytes()
        return b""

    def mentions(self, *words: bytes) -> bool:
        """Whether any of its Python files holds one of these."""
        if words not in self._mentions:
            sources = (self.text_of(file) for file in self.files if file.name.endswith(".py"))
            self._mentions[words] = any(word in source for source in sources for word in words)
        return self._mentions[words]

    def _read(self, name: str) -> str:
        with suppress(OSError):
            return (self.info / name).read_text("utf-8", "replace") if self.info else ""
        return ""


class Installation:
    """The packages of one Python. Where a name is there twice, the one that an import finds."""

    def __init__(self, python: Python, disk: Disk) -> None:
        self.python, self.disk = python, disk
        self.distributions: dict[str, Package] = {}
        self._hidden: list[Package] = []
        for root in python.search:
            for info in (info for view in disk.views(root) for info in _entries(view)):
                if info.name.endswith(_METADATA):
                    package = Package(*_identify(info), root, disk, python.search, info)
                    if self.distributions.setdefault(package.name, package) is not package:
                        self._hidden.append(package)

    @cached_property
    def packages(self) -> dict[str, Package]:
        """The distributions, and whatever else is importable outside the standard library."""
        everything = (*self.distributions.values(), *self._hidden)
        owned = {f.name.split("/")[0].split(".")[0] for p in everything for f in p.files}
        found = dict(self.distributions)
        for root in self.python.search:
            if root.name == "lib-dynload" or (root / "os.py").exists():
                continue
            for entry in _entries(root):
                name = entry.name.partition(".")[0]
                is_code = _NATIVE.search(entry.name) or os.path.isfile(entry / "__init__.py")
                if is_code and name.isidentifier() and name not in owned:
                    package = Package(name, None, root, self.disk, self.python.search)
                    found.setdefault(canonicalize_name(name), package)
        return found

    def required_by(self, package: Package, *, extras: bool = False) -> dict[str, str]:
        """Its requirements by name: those that apply here, or with `extras` every one."""
        found: dict[str, str] = {}
        for text in package.requirements:
            with suppress(ValueError):  # somebody else's malformed line
                wanted, markers = Requirement(text), {**self.python.markers, "extra": ""}
                if extras or not wanted.marker or wanted.marker.evaluate(markers):
                    found[canonicalize_name(wanted.name)] = f"{wanted.name}{wanted.specifier}"
        return found

    def dependencies(self, package: Package, *, extras: bool = True) -> list[Package]:
        """The installed packages that it requires, directly or not."""
        found = [package]
        for user in found:
            others = map(self.distributions.get, self.required_by(user, extras=extras))
            found += [other for other in others if other and other not in found]
        return found[1:]

    def owners(self, library: str) -> Iterator[tuple[Package, File]]:
        """The packages that have a native file of that name."""
        for package in self.packages.values():
            for file in package.native_files:
                if file.name.rpartition("/")[2] == library:
                    yield package, file


def _is_code(name: str) -> bool:
    return name.endswith(".py") or (".so" in name and bool(_NATIVE.search(name)))


def _entries(folder: Path) -> list[Path]:
    with suppress(OSError):
        return sorted(folder.iterdir())
    return []


def _walk(root: Path, top: str) -> Iterator[File]:
    for entry in _entries(root):
        if entry.name.partition(".")[0] == top and _is_code(entry.name):
            yield File(root, entry.name)
    for folder, _, names in os.walk(root / top):
        for name in sorted(filter(_is_code, names)):
            yield File(root, os.path.relpath(os.path.join(folder, name), root))


def _editable_folders(finder: Path) -> list[Path]:
    """The source folders that setuptools' finder for an editable install points to."""
    with suppress(OSError, ValueError, SyntaxError):
        if match := re.search(r"^MAPPING\b.*?= (\{.*\})$", finder.read_text(), re.MULTILINE):
            return [Path(folder) for folder in ast.literal_eval(match[1]).values()]
    return []


def _identify(info: Path) -> tuple[str, str | None]:
    name, _, version = info.stem.partition("-")
    if info.suffix == ".egg-info" or "-" in version:
        headers = _headers(info)
        name, version = [*headers["name"], name][0], [*headers["version"], version][0]
    return canonicalize_name(name), version or None


def _headers(info: Path) -> Headers:
    for file in (info / "METADATA", info / "PKG-INFO", info):
        with suppress(OSError), file.open(encoding="utf-8", errors="replace") as stream:
            return read_headers(stream)
    return read_headers([])
