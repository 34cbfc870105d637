"""A wheel as the rules see it: its binaries, on the least machine that one tag admits."""

from functools import cached_property

from packaging.tags import Tag

from ferrule_tools.audit import loader
from ferrule_tools.audit.binary import Binary
from ferrule_tools.audit.policy import Platform
from ferrule_tools.audit.scan import Contents

_PYTHON = ("Py", "_Py", "PY_", "GraalPy")


class Subject:
    def __init__(
        self, contents: Contents, tags: frozenset[Tag], platform: Platform, strict: bool
    ) -> None:
        self.contents, self.tags, self.platform, self.strict = contents, tags, platform, strict
        # A file for another CPU gets that one finding, not a list of its consequences.
        self.binaries = [b for b in contents.binaries if platform.cpu in (None, b.cpu)]
        self.libraries = [binary for binary in self.binaries if not binary.is_program]

    @cached_property
    def loads(self) -> list[loader.Load]:
        return loader.loads(self.binaries)

    @cached_property
    def bundled(self) -> dict[str, Binary]:
        """The wheel's libraries, by each name that another file may ask for."""
        return {name: b for b in self.libraries for name in (b.basename, b.soname) if name}

    @cached_property
    def outside(self) -> set[str]:
        """The libraries that the machine has to supply."""
        unfound = {name for load in self.loads for _, name in load.outside}
        return {n for n in unfound if n not in self.bundled or self.platform.has_library(n)}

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
        return set().union(*self.offers.values())

    def system_versions(self, binary: Binary) -> list[tuple[str, str]]:
        return [
            (library, version)
            for library, version in binary.versions_needed
            if library in self.outside and self.platform.has_library(library)
        ]
