"""Puts a failed load into words: what is missing, the cause, and the command that mends it."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ferrule_tools.audit import torch_abi, torch_table
from ferrule_tools.audit.demangle import demangled
from ferrule_tools.audit.policy import dotted, glibc_release, glibc_symbols
from ferrule_tools.audit.report import Finding, some
from ferrule_tools.audit.torch_rule import misfit
from ferrule_tools.audit.torch_use import Part, TorchUse, torch_requirement
from ferrule_tools.audit.torch_verdict import Imports, Loads, releases, spans, versions
from ferrule_tools.doctor.installed_torch import InstalledTorch
from ferrule_tools.doctor.packages import Installation, Package
from ferrule_tools.doctor.process import Attempt, Library


@dataclass(frozen=True)
class Fault:
    finding: Finding
    # Whether sound packages also have such files, for hardware or libraries that a user may lack.
    may_be_optional: bool = False


class Explainer:
    """For the files of one package."""

    def __init__(
        self, package: Package, installation: Installation, torch: InstalledTorch | None
    ) -> None:
        self._package, self._installation, self._torch = package, installation, torch

    @cached_property
    def requirement(self) -> SpecifierSet | None:
        return torch_requirement(self._package.requirements, self._installation.python.markers)

    def attempt(self, file: str, attempt: Attempt) -> Fault:
        for place, why in attempt.damaged.items():
            return self.damaged(file, place, why)
        if attempt.absent:
            return self._absent(file, attempt)
        for library, lacking in attempt.too_old.items():
            return self._too_old(file, library, lacking)
        names = sorted({s.name for symbols in attempt.undefined.values() for s in symbols})
        if self._torch and (of_torch := list(filter(torch_abi.is_torch_symbol, names))):
            return self._torch_symbols(file, attempt, of_torch, self._torch)
        return self._undefined(file, attempt, names)

    def damaged(self, file: str, place: Path, why: str) -> Fault:
        message = f"cannot be loaded: {place.name} is damaged ({why})"
        return Fault(_error("machine", file, message, f"Run {self._reinstall}.", [place.name]))

    def foreign(self, file: str, made_for: str, this: str) -> Fault:
        """A file for another CPU or another Python."""
        message = f"cannot be loaded: it was built for {made_for}, and this is {this}"
        return Fault(_error("machine", file, message, f"Run {self._reinstall}."), True)

    def executable_stack(self, file: str, library: Library) -> Fault:
        message = f"needs an executable stack for {library.place.name}: glibc 2.41 and later refuse"
        fix = f"Run {_quoted('patchelf', '--clear-execstack', str(library.place))}."
        return Fault(_error("execstack", file, message, fix, [library.place.name]))

    def broken_torch(self, file: str) -> Fault:
        message = "needs torch, which cannot load itself"
        return Fault(_error("torch", file, message, "Mend torch first: `doctor torch` says how."))

    def no_build(self, file: str, built: Sequence[str]) -> Fault:
        """For a wheel with a build for each of several releases."""
        found = f"this is {self._torch.release}" if self._torch else "torch is not installed"
        message = f"has no library to load: it was built for torch {spans(built)}, and {found}"
        fix = f"Run {self._install(f'torch=={built[-1]}.*')}."
        return Fault(_error("torch", file, message, fix))

    def unproven(self, file: str, torch: InstalledTorch) -> Finding:
        message = (
            f"uses torch's C++ ABI and requires torch{self.requirement}, but this is "
            f"{torch.stated}: its symbols resolve, and it can still crash"
        )
        fix = f"Run {self._install(f'torch{self.requirement}')}."
        return Finding("torch", "warning", file, message, fix)

    def _absent(self, file: str, attempt: Attempt) -> Fault:
        names, torch = list(attempt.absent), self._torch
        major, rule = torch_abi.cuda_major(names), "torch"
        of_torch = list(filter(torch_abi.is_torch_library, names))
        links_torch = any(map(torch_abi.is_torch_library, self._linked(attempt)))
        is_torch = self._package.name == "torch"
        if of_torch and torch is None:
            cause, fix = "torch is not installed", self._change_torch(attempt)
        elif torch and not is_torch and not torch.has_cuda and torch_abi.CUDA_LIBRARIES & {*names}:
            cause = f"it needs CUDA torch, and this {torch.stated} is a build without CUDA"
            fix = self._change_torch(attempt)
        elif torch and links_torch and major and major != torch.cuda and not is_torch:
            brought = f"CUDA {torch.cuda}" if torch.cuda else "no CUDA"
            cause = f"it was built for CUDA {major}, and this torch brings {brought}"
            fix = self._change_torch(attempt)
        elif "libcuda.so.1" in names:
            rule, cause = "needed", "NVIDIA's driver is not installed"
            fix = "Install the driver, or start the container with `--gpus all`."
        else:
            rule, cause = "needed", "no such library is on its search path"
            fix = self._find_library(names[0])
        return Fault(_error(rule, file, f"needs {some(names)}: {cause}", fix, names), True)

    def _find_library(self, name: str) -> str:
        for owner, file in self._installation.owners(name):
            if file.place.exists():
                return f"Run {_quoted('export', f'LD_LIBRARY_PATH={file.place.parent}')}."
            return f"It was deleted from {owner}. Run {self._restore(owner)}."
        return (
            f"Run {self._install(self._pinned(self._package))} for any dependency that is missing. "
            f"If it belongs to the system, {_quoted('apt-file', 'search', name)} or "
            f"{_quoted('dnf', 'provides', f'*/{name}')} names the package to install."
        )

    def _too_old(self, file: str, library: Library, lacking: list[str]) -> Fault:
        name, libc = library.soname or library.place.name, self._installation.python.libc
        lacking = sorted(set(lacking), key=_numbers, reverse=True)
        fix = f"Run {self._rebuild}."
        if (release := glibc_release(lacking[0])) and libc:
            cause = f"it was built for glibc {dotted(release)}, and this is {dotted(libc)}"
        else:
            family = lacking[0].rpartition("_")[0]
            known = [v for v in library.versions_defined if v.rpartition("_")[0] == family]
            ends = f", and ends at {max(known, key=_numbers)}" if known else ""
            cause = f"{library.place.resolve()} is too old{ends}"
            prefix = library.place.resolve().parent.parent
            if name == "libstdc++.so.6" and (prefix / "conda-meta").is_dir():
                words = ["conda", "install", "-p", str(prefix), "-c", "conda-forge", "libstdcxx"]
                fix = f"Run {_quoted(*words)}, or {self._rebuild}."
        return Fault(_error("glibc", file, f"needs {lacking[0]} of {name}: {cause}", fix, lacking))

    def _torch_symbols(
        self, file: str, attempt: Attempt, names: list[str], torch: InstalledTorch
    ) -> Fault:
        use, optional = self._use(attempt), False
        exports = [torch_table.TABLE.look_up(name) for name in names]
        loaded = (torch.process.by_name.get(name) for name in torch_abi.LOADS)
        holders = [lib for lib in loaded if lib and lib.symbols.exports.issuperset(names)]
        fix = self._change_torch(attempt)
        if any(map(torch_abi.has_libcxx_types, names)):
            cause = "it was compiled against libc++, and torch against libstdc++"
            fix = f"Build it with GCC: run {self._rebuild}."
        elif holders:
            cause = f"it does not link {holders[0].place.name}, which has that"
            fix = f"Add that library to its link, and run {self._rebuild}."
        elif not torch.has_cuda and all(export.needs_cuda for export in exports):
            cause = f"it needs CUDA torch, and this {torch.stated} is a build without CUDA"
            optional = True
        else:
            cause = self._mismatch(use, torch)
        return Fault(
            _error("torch", file, f"needs {_symbols(names)}: {cause}", fix, names), optional
        )

    def _mismatch(self, use: TorchUse, torch: InstalledTorch) -> str:
        fitting = self._fitting(use)
        built = list(dict.fromkeys(map(torch_table.release_of, fitting)))
        strings = ""
        if use.string_abi == ("old" if torch.new_strings else "new"):
            flag = f"_GLIBCXX_USE_CXX11_ABI={int(not torch.new_strings)}"
            strings = f"the {use.string_abi} string ABI ({flag})"
        if built and torch.release not in built:
            later = use.abi == "stable" and built[-1] == releases()[-1]
            made_for = f"{built[0]} or later" if later else _one_of(built)
            also = f" with {strings}" if strings else ""
            return f"it was built for torch {made_for}{also}, and this is {torch.release}"
        if strings:
            return f"it was built with {strings}, and this torch with the other"
        if fitting and torch.version not in fitting and torch.version in versions():
            return f"it was built for torch {fitting[-1]}, and this is {torch.version}"
        if fitting:
            return f"it was built for another build of torch {torch.release} than {torch.stated}"
        return (
            f"it was built for no published torch from {releases()[0]} to {releases()[-1]}, "
            f"and this is {torch.release}"
        )

    def _undefined(self, file: str, attempt: Attempt, names: list[str]) -> Fault:
        libc = self._installation.python.libc
        newest = max((glibc_symbols().get(name, ()) for name in names), default=())
        versioned = [s for symbols in attempt.undefined.values() for s in symbols if s.library]
        rule = "undefined"
        if libc and newest > libc:
            names = [name for name in names if glibc_symbols().get(name, ()) > libc]
            rule = "glibc"
            cause = f"it was built for glibc {dotted(newest)}, and this is {dotted(libc)}"
        elif any(name.startswith(("Py", "_Py")) for name in names):
            cause = "it was built for another version of Python"
        elif versioned:
            cause = f"the {versioned[0].library} that it finds is not the one it was built against"
        else:
            cause = "none of the libraries that it links has that here"
        message = f"needs {_symbols(names)}: {cause}"
        finding = _error(rule, file, message, f"Run {self._rebuild}.", names)
        return Fault(finding, rule == "undefined" and not attempt.root.symbols.is_extension)

    def _linked(self, attempt: Attempt) -> set[str]:
        return {name for library in attempt.new for name in library.needed}

    def _use(self, attempt: Attempt) -> TorchUse:
        """What the package's own files in this load ask of torch, to look up in the table."""
        own = {file.place.name for file in self._package.native_files}
        ours = [library for library in attempt.new if library.place.name in own]
        wanted = {name for library in ours for name in library.symbols.imports}
        wanted = wanted.difference(*(library.symbols.exports for library in ours))
        needed = frozenset(name for library in ours for name in library.needed) - own
        imports = Imports(
            attempt.root.cpu,
            frozenset(filter(torch_abi.is_torch_symbol, wanted)),
            frozenset(filter(torch_abi.is_torch_library, needed)),
        )
        return TorchUse([Part(attempt.root.place.name, imports, needed)], self.requirement)

    def _fitting(self, use: TorchUse) -> list[Version]:
        """The versions that have its symbols, and that it admits if it admits any of them."""
        good = [version for version, loads in use.verdicts.items() if loads == Loads.MAYBE]
        return [version for version in good if version in use.admitted] or good

    def _change_torch(self, attempt: Attempt) -> str:
        use, torch = self._use(attempt), self._torch
        (part,) = use.parts
        offered = [
            version
            for version in self._fitting(use)
            for build in versions()[version].values()
            if build.source == "pypi" and build.arch == part.imports.cpu and not misfit(part, build)
        ]
        if torch is None:
            return f"Run {self._install(f'torch=={offered[-1]}' if offered else 'torch')}."
        # An installer finds the release of a pinned package that goes with this torch.
        pinned = self.requirement is not None and torch.version not in self.requirement
        keep = self._rebuild
        if pinned and torch.has_cuda >= part.imports.needs_cuda:
            keep = self._install("--upgrade", self._package.name, f"torch=={torch.version}")
        if not offered:
            return f"Run {keep}."
        if torch.version in offered:
            change = self._install("--force-reinstall", f"torch=={torch.version}")
        else:
            change = self._install(f"torch=={offered[-1]}")
        return f"Run {change}. Or, to keep this torch, {keep}."

    @property
    def _reinstall(self) -> str:
        return self._restore(self._package)

    def _restore(self, package: Package) -> str:
        return self._install("--force-reinstall", "--no-deps", self._pinned(package))

    @property
    def _rebuild(self) -> str:
        name = self._package.name
        options = ["--force-reinstall", "--no-deps", "--no-cache-dir", f"--no-binary={name}"]
        if self._torch and (self.requirement is not None or self._package.mentions(b"torch")):
            options.append("--no-build-isolation")  # so that it is built against this torch
        return self._install(*options, name)

    def _pinned(self, package: Package) -> str:
        return f"{package.name}=={package.version}" if package.version else package.name

    def _install(self, *arguments: str) -> str:
        python = str(self._installation.python.executable)
        if "pip" in self._installation.distributions:
            return _quoted(python, "-m", "pip", "install", *arguments)
        return _quoted("uv", "pip", "install", "--python", python, *arguments)


def _error(rule: str, file: str, message: str, fix: str, names: Sequence[str] = ()) -> Finding:
    return Finding(rule, "error", file, message, fix, tuple(names))


def _quoted(*words: str) -> str:
    return f"`{shlex.join(words)}`"


def _symbols(names: Sequence[str]) -> str:
    return demangled(min(names, key=len))[:400] + f" and {len(names) - 1:,} more" * (len(names) > 1)


def _one_of(built: Sequence[str]) -> str:
    return " or ".join(built) if len(built) <= 2 else spans(built)


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.rpartition("_")[2].split(".") if part.isdecimal()]
