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
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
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
    ahead: Sequence[Path] = ()  # what precedes its own site-packages: PYTHONPATH, the user's site


@dataclass(frozen=True)
class File:
    root: Path  # the folder on sys.path that it is imported from
    name: str  # its path from there

    @property
    def place(self) -> Path:
        return self.root / self.name


@dataclass(frozen=True)
class Origin:
    """The file, folder or repository that a package was installed from, in place of an index."""

    place: str  # a path or a URL, as an installer takes it
    editable: bool = False
    is_gone: bool = False

    @property
    def is_wheel(self) -> bool:
        return self.place.partition("?")[0].endswith(".whl")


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
    def origin(self) -> Origin | None:
        if self._read("INSTALLER").strip() == "conda":  # it records its build machine's folder
            return None
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            record = json.loads(self._read("direct_url.json"))
            url, parts = record["url"], urlsplit(record["url"])
            path = unquote(parts.path) if parts.scheme == "file" else None
            inside = f"#subdirectory={record['subdirectory']}" if "subdirectory" in record else ""
            if vcs := record.get("vcs_info"):
                place = f"{vcs['vcs']}+{url}@{vcs['commit_id']}{inside}"
            else:
                place = path if path and not inside else url + inside
            editable = bool(record.get("dir_info", {}).get("editable"))
            return Origin(place, editable, path is not None and not os.path.exists(path))
        return None

    def admits(self, python: Python) -> bool:
        """Whether an installer would take this release for that Python."""
        with suppress(ValueError, KeyError):
            stated = ",".join(_headers(self.info)["requires-python"]) if self.info else ""
            return SpecifierSet(stated).contains(python.markers["python_full_version"], True)
        return True

    @cached_property
    def modules(self) -> dict[str, Path]:
        """The top-level names of its native code, or else of its Python, each with its folder."""
        tops = {_top(file): file.root for file in self.native_files or self.files}
        return {top: root for top, root in tops.items() if top.isidentifier()}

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
        self._copied: dict[str, Package] = {}  # those with no metadata that hide a distribution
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
        seen = map(self.visible, self.distributions.values())
        found: dict[str, Package] = {canonicalize_name(p.name): p for p in seen}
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

    def visible(self, package: Package) -> Package:
        """What an import finds in its place: itself, unless earlier folders have all its names."""
        found = [self._earlier(top, root) for top, root in package.modules.items()]
        return found[0] if found and found[0] and all(found) else package

    def shadows(self, package: Package) -> list[Package]:
        """The distributions that an import would find, but for this package."""
        copies = [other for other in self._hidden if other.name == package.name]
        if package.root in self.python.ahead:
            copies += [
                other
                for other in self.distributions.values()
                if other is not package and self.visible(other) is package
            ]
        return [other for other in copies if other.root != package.root]

    def _earlier(self, top: str, root: Path) -> Package | None:
        for folder in takewhile(lambda folder: folder != root, self.python.ahead):
            modules = (folder / top / "__init__.py", folder / f"{top}.py")
            if any(map(os.path.isfile, modules)) or any(folder.glob(f"{top}.*so")):
                for other in self.distributions.values():
                    if other.root == folder and any(_top(file) == top for file in other.files):
                        return other
                copied = Package(top, None, folder, self.disk, self.python.search)
                return self._copied.setdefault(top, copied)
        return None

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


def _top(file: File) -> str:
    folder, inside, _ = file.name.partition("/")
    return folder if inside else folder.partition(".")[0]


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
