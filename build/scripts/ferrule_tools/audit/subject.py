"""A wheel as the rules see it: its binaries, on the least machine that one tag admits."""

import re
from functools import cached_property

from packaging.specifiers import SpecifierSet
from packaging.tags import Tag

from ferrule_tools.audit import loader, torch_abi
from ferrule_tools.audit.binary import Binary
from ferrule_tools.audit.policy import Platform
from ferrule_tools.audit.scan import Contents
from ferrule_tools.audit.torch_use import Part, TorchUse, torch_requirement
from ferrule_tools.audit.torch_verdict import Imports

_PYTHON = ("Py", "_Py", "PY_", "GraalPy")


class Subject:
    """A wheel's contents, with one machine that its tags admit: what each rule examines."""

    def __init__(
        self, contents: Contents, tags: frozenset[Tag], platform: Platform, strict: bool
    ) -> None:
        self.contents, self.tags, self.platform, self.strict = contents, tags, platform, strict
        # A file for another CPU gets that one finding, not a list of its consequences.
        self.binaries = [b for b in contents.binaries if platform.cpu in (None, b.cpu)]
        self.libraries = [binary for binary in self.binaries if not binary.is_program]

    @cached_property
    def loads(self) -> list[loader.Load]:
        """What the loader would do for each binary that can be loaded first."""
        return loader.loads(self.binaries)

    @cached_property
    def bundled(self) -> dict[str, Binary]:
        """The wheel's libraries, by each name that another file may ask for."""
        return {name: b for b in self.libraries for name in (b.basename, b.soname) if name}

    @cached_property
    def outside(self) -> set[str]:
        """The libraries that the machine has to supply."""
        unfound = {name for load in self.loads for _, name in load.outside}
        return {
            name
            for name in unfound
            if name not in self.bundled
            or self.platform.has_library(name)
            or (torch_abi.is_nvidia_library(name) and self.comes_with_torch(name))
        }

    @cached_property
    def unversioned(self) -> dict[Binary, set[str]]:
        """Each file's strong imports that name no library, less those that Python provides."""
        return {
            binary: {
                s.name for s in binary.required if not (s.version or s.name.startswith(_PYTHON))
            }
            for binary in self.binaries
        }

    @cached_property
    def offers(self) -> dict[Binary, set[str]]:
        """Which of those each file defines. All of its exports might not fit in memory."""
        wanted = set().union(*self.unversioned.values())
        return {b: wanted.intersection(b.exports()) if wanted else set() for b in self.binaries}

    @cached_property
    def offered(self) -> set[str]:
        """Every symbol that the wheel's own binaries offer."""
        return set().union(*self.offers.values())

    @cached_property
    def torch_requirement(self) -> SpecifierSet | None:
        """As an installer reads it on this platform, for the oldest Python that a tag names."""
        markers = {"platform_machine": self.platform.cpu} if self.platform.cpu else {}
        named = (re.fullmatch(r"[a-z]+3(\d{1,3})", tag.interpreter) for tag in self.tags)
        if minors := [int(match[1]) for match in named if match]:
            markers["python_version"] = markers["python_full_version"] = f"3.{min(minors)}"
        return torch_requirement(self.contents.requirements, markers)

    @cached_property
    def torch(self) -> TorchUse | None:
        """None if no file links torch."""
        if not any(map(torch_abi.is_torch_library, self.outside)):
            return None
        parts = [part for load in self.loads if (part := self._torch_part(load))]
        return TorchUse(parts, self.torch_requirement)

    def comes_with_torch(self, library: str) -> bool:
        """Whether the wheel's requirement on torch supplies the library."""
        is_openmp = library == torch_abi.OPENMP and self.torch is not None
        return (
            is_openmp or torch_abi.comes_with_torch(library)
        ) and self.torch_requirement is not None

    def scope(self, load: loader.Load) -> list[Binary]:
        """The load's files, and the bundled ones that it cannot find, which `needed` reports."""
        scope, seen = list(load.binaries), set(load.binaries)
        for binary in scope:
            for name in binary.needed:
                if (library := self.bundled.get(name)) and library not in seen:
                    seen.add(library)
                    scope.append(library)
        return scope

    def _torch_part(self, load: loader.Load) -> Part | None:
        scope = self.scope(load)
        outside = {name for binary in scope for name in binary.needed} & self.outside
        if not (torch := frozenset(filter(torch_abi.is_torch_library, outside))):
            return None
        symbols = set().union(*(self.unversioned[binary] for binary in scope))
        for binary in self.binaries if self.contents.loads_globally else scope:
            symbols -= self.offers[binary]
        others = any(
            not (self.platform.has_library(name) or torch_abi.exports_are_known(name))
            for name in outside
        )
        name = load.root.name
        return Part(
            name,
            Imports(load.root.cpu, frozenset(symbols), torch, others),
            frozenset(outside),
            next((choice for choice in self.contents.choices if name in choice.files), None),
        )

    def system_versions(self, binary: Binary) -> list[tuple[str, str]]:
        """Each library and symbol version that `binary` needs of the machine's libraries."""
        return [
            (library, version)
            for library, version in binary.versions_needed
            if library in self.outside and self.platform.has_library(library)
        ]
