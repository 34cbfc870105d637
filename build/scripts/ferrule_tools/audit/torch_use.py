"""How a package uses torch: its parts, and the versions that they can load on together.

The audit fills this in from a wheel, and the doctor from installed files.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from ferrule_tools.audit import torch_abi
from ferrule_tools.audit.torch_manifest import Choice
from ferrule_tools.audit.torch_table import release_of
from ferrule_tools.audit.torch_verdict import (
    Imports,
    Loads,
    admitted_by,
    family_of,
    named_in,
    versions,
)


@dataclass(frozen=True, eq=False)
class Part:
    """A file that Python loads, and that brings torch's libraries with it."""

    file: str
    imports: Imports
    libraries: frozenset[str]  # all that it needs from outside the package
    choice: Choice | None = None

    @property
    def made_for(self) -> str | None:
        """The release that its selector, or else its path, names."""
        return self.choice.release if self.choice else named_in(self.file)

    @property
    def family(self) -> str:
        return self.choice.selector if self.choice else family_of(self.file)

    def serves(self, version: Version) -> bool:
        """Whether its selector, if it has one, would offer it to that version."""
        return self.choice is None or self.choice.serves(version)

    def loads_on(self, version: Version) -> Loads:
        return self.imports.verdicts[version].loads if self.serves(version) else Loads.NO


@dataclass(frozen=True)
class TorchUse:
    parts: Sequence[Part]
    requirement: SpecifierSet | None  # None if the package does not require torch

    @cached_property
    def families(self) -> list[list[Part]]:
        """The package needs one part of each family to load."""
        found: dict[str, list[Part]] = {}
        for part in self.parts:
            found.setdefault(part.family, []).append(part)
        return list(found.values())

    @cached_property
    def builds(self) -> list[str]:
        """The releases that it has a build for, if it has several."""
        found = sorted(filter(None, {part.made_for for part in self.parts}), key=Version)
        return found if len(found) > 1 else []

    def meant_for(self, family: Sequence[Part], version: Version) -> list[Part]:
        """The parts of a family that the package would choose from beside that version."""
        if family[0].choice or not self.builds:
            return [part for part in family if part.serves(version)]
        return [part for part in family if part.made_for in (None, release_of(version))]

    def loads_on(self, family: Sequence[Part], version: Version) -> Loads:
        meant = self.meant_for(family, version)
        if not (meant or family[0].choice) and release_of(version) in self.builds:
            return Loads.MAYBE  # the build for that release has no such file
        if any(part.loads_on(version) == Loads.MAYBE for part in meant):
            return Loads.MAYBE
        # Whether a package falls back on the build for another release is up to its Python.
        return min(Loads.UNKNOWN, max(part.loads_on(version) for part in family))

    @cached_property
    def verdicts(self) -> dict[Version, Loads]:
        return {v: min(self.loads_on(family, v) for family in self.families) for v in versions()}

    @cached_property
    def admitted(self) -> list[Version]:
        """The versions in the table that an installer may put beside it."""
        return admitted_by(self.requirement or SpecifierSet())

    @cached_property
    def abi(self) -> torch_abi.Abi:
        names = (name for part in self.parts for name in part.imports.symbols)
        return torch_abi.abi_of_symbols(names) or "stable"

    @property
    def serves_later_releases(self) -> bool:
        """Whether it, or its newest build, is on the stable ABI."""
        return self.abi == "stable" or any(p.choice and p.choice.stable for p in self.parts)

    @property
    def string_abi(self) -> torch_abi.StringAbi | None:
        found = {part.imports.string_abi for part in self.parts} - {None}
        return found.pop() if len(found) == 1 else None

    @property
    def needs_cuda_torch(self) -> bool:
        return any(all(part.imports.needs_cuda for part in family) for family in self.families)


def torch_requirement(texts: Iterable[str], markers: Mapping[str, str]) -> SpecifierSet | None:
    """What `Requires-Dist` lines ask of torch where `markers` hold, with no extra chosen."""
    applying = []
    for text in (text for text in texts if text[:5].lower() == "torch"):
        with suppress(ValueError):  # installers refuse a malformed line or marker themselves
            wanted = Requirement(text)
            holds = not wanted.marker or wanted.marker.evaluate({**markers, "extra": ""})
            if holds and canonicalize_name(wanted.name) == "torch":
                applying.append(str(wanted.specifier))
    return SpecifierSet(",".join(applying)) if applying else None
