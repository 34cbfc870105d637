"""Which torch an installed package was built for, by the audit's table.

The package is judged as a whole. Each of its files alone would fit another range of releases.
"""

from collections.abc import Iterator

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ferrule_tools.audit import torch_abi
from ferrule_tools.audit.torch_rule import misfit
from ferrule_tools.audit.torch_table import Build, release_of
from ferrule_tools.audit.torch_use import Part, TorchUse
from ferrule_tools.audit.torch_verdict import Imports, Loads, releases, spans, versions
from ferrule_tools.doctor.installed_torch import InstalledTorch
from ferrule_tools.doctor.packages import Package


class TorchFit:
    """The versions that have a package's symbols, and that it admits if it admits any of them."""

    def __init__(self, package: Package, requirement: SpecifierSet | None) -> None:
        self.use = use = TorchUse(list(_parts(package)), requirement)
        good = [v for v, loads in use.verdicts.items() if loads == Loads.MAYBE] if use.parts else []
        self._versions = [version for version in good if version in use.admitted] or good

    def built_for(self, torch: InstalledTorch) -> str | None:
        """The cause, if it was built for another release than this one."""
        built = list(dict.fromkeys(map(release_of, self._versions)))
        later = self.use.abi == "stable" and built[-1:] == releases()[-1:]
        if not built or torch.release in built or (later and torch.version > max(versions())):
            return None
        which = f"torch {' or '.join(built)}" if len(built) <= 2 else f"a torch from {spans(built)}"
        if later:
            which = f"torch {built[0]} or later"
        strings = self._other_strings(torch)
        also = f" with {strings}" if strings else ""
        return f"it was built for {which}{also}, and this is {torch.release}"

    def mismatch(self, torch: InstalledTorch) -> str:
        """The cause of symbols that this torch lacks."""
        if cause := self.built_for(torch):
            return cause
        if strings := self._other_strings(torch):
            return f"it was built with {strings}, and this torch with the other"
        if not self._versions:
            known = f"{releases()[0]} to {releases()[-1]}"
            return f"it was built for no published torch from {known}, and this is {torch.release}"
        if torch.version in versions() and torch.version not in self._versions:
            return f"it was built for torch {self._versions[-1]}, and this is {torch.version}"
        return f"it was built for another build of torch than this {torch.stated}"

    def on_pypi(self) -> list[Version]:
        """Those whose build on PyPI serves it, oldest first."""
        builds = (build for version in self._versions for build in versions()[version].values())
        return [build.version for build in builds if build.source == "pypi" and self._fits(build)]

    def _fits(self, build: Build) -> bool:
        meant = (self.use.meant_for(family, build.version) for family in self.use.families)
        return all(any(not misfit(part, build) for part in parts) for parts in meant if parts)

    def _other_strings(self, torch: InstalledTorch) -> str | None:
        if self.use.string_abi != ("old" if torch.new_strings else "new"):
            return None
        flag = f"_GLIBCXX_USE_CXX11_ABI={int(not torch.new_strings)}"
        return f"the {self.use.string_abi} string ABI ({flag})"


def _parts(package: Package) -> Iterator[Part]:
    own = {file.place.name: library for file, library in package.libraries.items()}
    for file, library in package.libraries.items():
        needed = frozenset(library.needed) - own.keys()
        wanted = frozenset(filter(torch_abi.is_torch_symbol, library.symbols.imports))
        wanted = wanted.difference(*(own[n].symbols.exports for n in library.needed if n in own))
        linked = frozenset(filter(torch_abi.is_torch_library, needed))
        if wanted or linked:
            choice = next((c for c in package.choices if file.name in c.files), None)
            yield Part(file.name, Imports(library.cpu, wanted, linked), needed, choice)
