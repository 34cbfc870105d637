"""Judges what a file needs of torch against each version in the table.

A version is ruled out only if a symbol is in none of its builds, for any CPU. It is admitted only
if one build for the file's CPU has everything. Whatever lies between is unknown.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, cached_property
from itertools import groupby

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ferrule_tools.audit import torch_abi, torch_table
from ferrule_tools.audit.torch_table import Build, Export, release_of

# What tells apart the builds of one library, in wheels that carry several and choose at run time.
_VARIANT = re.compile(r"\d+(?:[._]\d+)*|cpu|cuda|cu(?=\d)|rocm|xpu")
_NAMED_RELEASE = re.compile(r"(?:torch|pt)[-_.]?2[._]?(\d{1,2})(?!\d)")


class Loads(IntEnum):
    NO = 0
    UNKNOWN = 1
    MAYBE = 2


@dataclass(frozen=True)
class Verdict:
    loads: Loads
    missing: tuple[str, ...] = ()  # the symbols that rule the version out
    builds: tuple[Build, ...] = ()  # those that have every symbol


@dataclass(frozen=True)
class Imports:
    """What loading one file asks of torch."""

    cpu: str
    symbols: frozenset[str]  # strong and unversioned, and defined by nothing that comes with it
    libraries: frozenset[str]  # torch's own
    # Whether it also links a library whose exports are unknown, such as ROCm's libtorch_hip.
    has_other_sources: bool = False

    @cached_property
    def exports(self) -> dict[str, Export]:
        """Its symbols that are torch's, with the builds that have each."""
        found = {name: torch_table.TABLE.look_up(name) for name in sorted(self.symbols)}
        return {
            name: export
            for name, export in found.items()
            # torch also exports libraries that it contains, such as fmt.
            if torch_abi.is_torch_symbol(name)
            or (export.builds and torch_table.would_list(name) and not self.has_other_sources)
        }

    @cached_property
    def needs_cuda(self) -> bool:
        """Whether it needs a CUDA build of torch."""
        return bool(self.libraries & torch_abi.CUDA_LIBRARIES) or any(
            export.needs_cuda for export in self.exports.values()
        )

    @cached_property
    def string_abi(self) -> torch_abi.StringAbi | None:
        """None if no symbol tells."""
        if any(map(torch_abi.has_new_strings, self.exports)):
            return "new"
        return "old" if any(map(torch_abi.has_old_strings, self.exports)) else None

    @cached_property
    def verdicts(self) -> dict[Version, Verdict]:
        everything = -1
        for export in self.exports.values():
            everything &= export.builds
        return {version: self._judge(builds, everything) for version, builds in versions().items()}

    def _judge(self, builds: Mapping[int, Build], everything: int) -> Verdict:
        fitting = tuple(
            build
            for bit, build in builds.items()
            if bit & everything and build.arch == self.cpu and self.libraries <= build.libraries
        )
        if fitting:
            return Verdict(Loads.MAYBE, builds=fitting)
        any_build = sum(builds)
        missing = tuple(
            name
            for name, export in self.exports.items()
            if not export.builds & any_build and self._is_proof(name, export, builds.values())
        )
        return Verdict(Loads.NO if missing else Loads.UNKNOWN, missing)

    def _is_proof(self, name: str, export: Export, builds: Iterable[Build]) -> bool:
        """Whether a symbol that these builds lack is missing from any other of their version."""
        if not torch_abi.is_torch_symbol(name):  # another build may bring another fmt
            return False
        if torch_abi.has_libcxx_types(name):
            return True
        if not export.builds and self.has_other_sources:
            return False
        if not torch_abi.has_new_strings(name):
            return True
        # Only a build with the new string ABI can tell, and only one with the symbol's library.
        return any(
            export.is_in(build.libraries) if export.builds else self.libraries <= build.libraries
            for build in builds
            if build.new_strings
        )


def may_provide(libraries: Collection[str], name: str) -> bool:
    """Whether some version of torch may give the symbol to a file that links these libraries."""
    # torch also brings C libraries, which vary by build: OpenMP, a BLAS, and NVIDIA's.
    if not torch_abi.LOADS.keys() >= set(libraries) or not torch_table.would_list(name):
        return True
    export = torch_table.TABLE.look_up(name)
    if torch_abi.is_torch_symbol(name):  # if no version has it, the `torch` rule says so
        return not export.builds or export.is_in(torch_abi.loaded_with(libraries))
    return bool(export.builds)


@cache
def versions() -> dict[Version, dict[int, Build]]:
    """Each version in the table, oldest first, with its builds by their bit in an `Export`."""
    found: dict[Version, dict[int, Build]] = {}
    for number, build in enumerate(torch_table.TABLE.builds):
        found.setdefault(build.version, {})[1 << number] = build
    return found


def releases() -> list[str]:
    return list(dict.fromkeys(map(release_of, versions())))


def family_of(path: str) -> str:
    """The same for `_C_torch27.so` and `_C_torch28.so`, of which a package loads only one."""
    return _VARIANT.sub("", path)


def named_in(path: str) -> str | None:
    """The release in a path such as `torch-2.10/libops.so` or `_C_torch27.so`."""
    match = _NAMED_RELEASE.search(path)
    return f"2.{int(match[1])}" if match else None


def by_release(verdicts: Mapping[Version, Loads]) -> dict[str, Loads]:
    """A release is as good as the best of its patch releases."""
    grouped = groupby(verdicts.items(), lambda item: release_of(item[0]))
    return {release: max(loads for _, loads in items) for release, items in grouped}


def admitted_by(requirement: SpecifierSet) -> list[Version]:
    """The versions in the table that it admits, in any build: `==2.8.0+cpu` admits 2.8.0."""
    public = SpecifierSet(",".join(str(part).partition("+")[0] for part in requirement))
    return [version for version in versions() if version in public]


def admits_later(requirement: SpecifierSet) -> bool:
    """Whether it admits the release after the table's last."""
    last = max(versions())
    return f"{last.major}.{last.minor + 1}.0" in requirement


def requirement_for(
    verdicts: Mapping[Version, Loads], open_ended: bool, among: Collection[Version] = ()
) -> str | None:
    """The widest requirement that admits nothing ruled out. It stays within `among` if it can."""
    good = [version for version, loads in verdicts.items() if loads == Loads.MAYBE]
    good = [version for version in good if version in among] or good
    if not good:
        return None
    first, last, whole = good[0], good[-1], by_release(verdicts)
    if open_ended and last == max(verdicts):
        parts, spanned = [f">={release_of(first)}"], None
    elif release_of(first) == release_of(last):
        parts, spanned = [f"=={release_of(first)}.*"], last
    else:
        parts, spanned = [f">={release_of(first)}", f"<{last.major}.{last.minor + 1}"], last
    for version, loads in verdicts.items():
        inside = first.release[:2] <= version.release[:2] <= (spanned or version).release[:2]
        if inside and loads == Loads.NO:
            release = release_of(version)
            parts.append(f"!={release}.*" if whole[release] == Loads.NO else f"!={version}")
    return "torch" + ",".join(dict.fromkeys(parts))


def spans(chosen: Iterable[str]) -> str:
    """Such as "2.0 to 2.7, 2.9", for releases in order."""
    runs: list[list[str]] = []
    for release in chosen:
        major, minor = Version(release).release[:2]
        if runs and runs[-1][-1] == f"{major}.{minor - 1}" and release.count(".") == 1:
            runs[-1].append(release)
        else:
            runs.append([release])
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(run) for run in runs)


def spelled(chosen: Collection[Version]) -> str:
    """Releases, or single versions where only a part of a release is meant."""
    partial = {release_of(version) for version in versions() if version not in chosen}
    names = (str(v) if release_of(v) in partial else release_of(v) for v in sorted(chosen))
    return spans(dict.fromkeys(names))
