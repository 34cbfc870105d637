"""What a platform tag promises about a machine. The lists are auditwheel's."""

import importlib.util
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from packaging.tags import Tag

Version = tuple[int, ...]

LEGACY_TAGS = {"manylinux1": (2, 5), "manylinux2010": (2, 12), "manylinux2014": (2, 17)}
_TAG = re.compile(r"(?:(many|musl)linux_(\d{1,4})_(\d{1,4})|(manylinux\d+)|linux)_(\w+)")
_LOADER = re.compile(r"ld-linux[\w.-]*\.so\.\d|ld64\.so\.[12]")
_MUSL = re.compile(r"libc\.so|(?:libc\.|ld-)musl-\w+\.so\.1")
_NUMBERED = re.compile(r"GLIBC_(\d{1,4}(?:\.\d{1,4})+)")


@dataclass(frozen=True)
class Platform:
    """The least machine that a tag admits. `linux_*` and `any` state no version."""

    tag: str
    cpu: str | None
    musl: bool = False
    version: Version | None = None

    @property
    def _policy(self) -> dict[str, Any]:
        return _policy(self.musl, self.version, self.cpu)

    def has_library(self, name: str) -> bool:
        """Whether every such machine has the library with this soname."""
        if _MUSL.fullmatch(name):
            return self.musl or self.version is None
        if _LOADER.fullmatch(name):
            return not self.musl
        return name in self._policy["lib_whitelist"]

    def has_loader(self, path: str) -> bool:
        """Whether every such machine has a dynamic loader at `path`."""
        folder, _, name = path.rpartition("/")
        return folder in ("/lib", "/lib64") and self.has_library(name)

    def has_version(self, version: str) -> bool:
        """Whether every such machine has a symbol version, such as `GLIBCXX_3.4.21`."""
        if self.musl or self.version is None:
            return True
        if number := glibc_release(version):
            return number[:2] <= self.version
        family, _, rest = version.partition("_")
        known = self._policy["symbol_versions"].get(self.cpu, {}).get(family)
        if known is None or rest in known:
            return True
        # A tag newer than every policy may have libraries newer than any listed.
        return self.version > _policies(False)[-1][0] and rest != "PRIVATE"

    def lacks_symbol(self, library: str, name: str) -> bool:
        """Some machines with this tag have the symbol in this library, and others do not."""
        return self.version is not None and name in self._policy["blacklist"].get(library, ())

    def home_of(self, name: str) -> str | None:
        """The library that has one of glibc's symbols here, where that is not libc itself."""
        library, moved = _glibc_places()[0].get(name, (None, ()))
        return library if not self.musl and self.version and self.version < moved else None

    def has_retired(self, name: str) -> bool:
        """Whether newer machines keep one of glibc's symbols only for versioned references."""
        return not self.musl and (self.cpu, name) in _glibc_places()[1]


def platforms(tags: Iterable[Tag]) -> list[Platform]:
    """For each C library and CPU among the Linux tags, the oldest machine."""
    oldest: dict[tuple[bool, str | None], Platform] = {}
    for platform in filter(None, map(_parse, sorted({tag.platform for tag in tags}))):
        key = (platform.musl, platform.cpu)
        if key not in oldest or (platform.version or (99,)) < (oldest[key].version or (99,)):
            oldest[key] = platform
    return list(oldest.values())


def _parse(tag: str) -> Platform | None:
    if tag == "any":
        return Platform(tag, None)
    if not (match := _TAG.fullmatch(tag)):
        return None
    family, major, minor, legacy, cpu = match.groups()
    version = (int(major), int(minor)) if family else LEGACY_TAGS.get(legacy)
    return Platform(
        tag, "armv7l" if cpu in ("armv6l", "armv8l") else cpu, family == "musl", version
    )


def glibc_release(version: str) -> Version | None:
    """The release of glibc that brought a symbol version, such as `GLIBC_2.28`."""
    if version == "GLIBC_ABI_DT_RELR":
        return (2, 36)
    match = _NUMBERED.fullmatch(version)
    return tuple(map(int, match[1].split("."))) if match else None


def dotted(version: Version) -> str:
    """`(2, 17)` as `2.17`."""
    return ".".join(map(str, version))


@cache
def glibc_symbols() -> dict[str, Version]:
    """Each of glibc's symbols, with the release that brought it."""
    symbols: dict[str, Version] = {}
    for line in (Path(__file__).parent / "glibc_symbols.txt").read_text().splitlines():
        if not line.startswith("#"):
            release, *names = line.split()
            symbols.update(dict.fromkeys(names, tuple(map(int, release.split(".")))))
    return symbols


@cache
def _glibc_places() -> tuple[dict[str, tuple[str, Version]], set[tuple[str, str]]]:
    """Symbols outside libc, each with its library and until when; and each CPU's retired ones."""
    homes: dict[str, tuple[str, Version]] = {}
    retired: set[tuple[str, str]] = set()
    for line in (Path(__file__).parent / "glibc_places.txt").read_text().splitlines():
        first, second, *names = line.split()
        if first == "retired":
            retired.update((second, name) for name in names)
        elif first != "#":
            homes.update(dict.fromkeys(names, (first, tuple(map(int, second.split("."))))))
    return homes, retired


@cache
def _policy(musl: bool, version: Version | None, cpu: str | None) -> dict[str, Any]:
    known = _policies(musl)
    known = [entry for entry in known if cpu in entry[1]["symbol_versions"]] or known
    fitting = [policy for floor, policy in known if version is None or floor <= version]
    return fitting[-1] if fitting else known[0][1]


@cache
def _policies(musl: bool) -> list[tuple[Version, dict[str, Any]]]:
    # Found without importing auditwheel.policy, which would load pyelftools and much else.
    spec = importlib.util.find_spec("auditwheel")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("The audit needs auditwheel: reinstall ferrule-tools.")
    file = Path(spec.origin).parent / "policy" / f"{'musl' if musl else 'many'}linux-policy.json"
    policies = [policy for policy in json.loads(file.read_bytes()) if policy["name"] != "linux"]
    numbered = [(tuple(map(int, policy["name"].split("_")[1:])), policy) for policy in policies]
    return sorted(numbered, key=lambda entry: entry[0])
