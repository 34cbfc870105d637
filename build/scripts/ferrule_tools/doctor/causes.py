"""Puts a failed load into words: what is missing, the cause, and the command that mends it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packaging.specifiers import SpecifierSet

from ferrule_tools.audit import torch_abi, torch_table
from ferrule_tools.audit.demangle import demangled, some_symbols
from ferrule_tools.audit.policy import dotted, glibc_release, glibc_symbols
from ferrule_tools.audit.report import Finding, some
from ferrule_tools.audit.torch_manifest import Choice
from ferrule_tools.audit.torch_use import torch_requirement
from ferrule_tools.audit.torch_verdict import spans
from ferrule_tools.doctor.fixes import Commands, quoted
from ferrule_tools.doctor.installed_torch import InstalledTorch
from ferrule_tools.doctor.packages import Installation, Package
from ferrule_tools.doctor.process import Attempt, Library
from ferrule_tools.doctor.torch_fit import TorchFit

_DRIVER = "libcuda.so.1"
_LONGEST_SYMBOL = 120  # past this, a function is shown without its parameters


@dataclass(frozen=True)
class Fault:
    finding: Finding
    # Whether sound packages also have such files, for hardware or libraries that a user may lack.
    may_be_optional: bool = False
    foreign: bool = False  # whether the file is for another Python or CPU


class Explainer:
    """For the files of one package."""

    def __init__(
        self, package: Package, installation: Installation, torch: InstalledTorch | None
    ) -> None:
        self._package, self._installation, self._torch = package, installation, torch

    @cached_property
    def requirement(self) -> SpecifierSet | None:
        return torch_requirement(self._package.requirements, self._installation.python.markers)

    @cached_property
    def _fit(self) -> TorchFit:
        return TorchFit(self._package, self.requirement)

    @cached_property
    def _commands(self) -> Commands:
        return Commands(self._package, self._installation, self._torch, self._fit)

    def attempt(self, file: str, attempt: Attempt) -> Fault:
        for place, why in attempt.damaged.items():
            return self.damaged(file, place, why)
        if attempt.absent:
            return self._absent(file, attempt)
        for library, lacking in attempt.too_old.items():
            return self._too_old(file, library, lacking)
        names = sorted({s.name for symbols in attempt.undefined.values() for s in symbols})
        if self._torch and (of_torch := list(filter(torch_abi.is_torch_symbol, names))):
            return self._torch_symbols(file, of_torch, self._torch)
        return self._undefined(file, attempt, names)

    def damaged(self, file: str, place: Path, why: str) -> Fault:
        message = f"cannot be loaded: {self._shown(place)} is damaged ({why})"
        return Fault(
            _error(
                "machine",
                file,
                message,
                f"Run {self._commands.reinstall(self._package)}.",
                [place.name],
            )
        )

    def missing(self, file: str, place: Path) -> Fault:
        message = f"cannot be loaded: {self._shown(place)} is missing"
        fix = f"Run {self._commands.reinstall(self._package)}."
        return Fault(_error("machine", file, message, fix, [place.name]))

    def _shown(self, place: Path) -> str:
        return os.path.normpath(place).removeprefix(f"{self._package.root}/")

    def old_numpy(self, file: str, numpy: Package) -> Finding:
        message = (
            f"was built against NumPy 1, and this is {numpy.version}: expect "
            '"numpy.dtype size changed" or "_ARRAY_API not found"'
        )
        commands = self._commands
        older = commands.replace(numpy, "numpy<2")
        fix = f"Run {commands.upgrade()}. Or, to keep this build, {older}."
        return Finding("numpy", "warning", file, message, fix)

    def deleted(self, file: str) -> Fault:
        message = "is in the package's RECORD, but was deleted"
        fix = f"Run {self._commands.reinstall(self._package)}."
        return Fault(_error("record", file, message, fix))

    def no_folder(self, file: str, built: Sequence[str], torch: InstalledTorch) -> Finding:
        """For a package that picks among its builds in its own Python."""
        message = (
            f"is one of its builds for torch {spans(built)}, and this is {torch.release}: "
            "the package may refuse to import, or load one and crash"
        )
        return Finding("torch", "warning", file, message, self._commands.change_torch())

    def foreign(self, file: str, made_for: str, this: str) -> Fault:
        """A file for another CPU or another Python."""
        message = f"cannot be loaded: it was built for {made_for}, and this is {this}"
        python, fix = self._installation.python, f"Run {self._commands.reinstall(self._package)}."
        tags = (tag.split("-") for tag in self._package.tags)
        ours = ("any", python.markers.get("platform_machine", ""))
        abis = (["abi3t" if python.abi.endswith("t") else "abi3"], ["none"], [python.abi])
        origin = self._package.origin
        if origin and origin.is_wheel:
            fix = f"Install a wheel of it that was built for {this}, in place of {origin.place}."
        elif not origin and any(t[1:2] in abis and t[-1].endswith(ours) for t in tags):
            upgrade = self._commands.upgrade()
            fix = (
                f"Its wheel is tagged for this Python all the same. Try another release: {upgrade}."
            )
        return Fault(_error("machine", file, message, fix), may_be_optional=True, foreign=True)

    def executable_stack(self, file: str, library: Library) -> Fault:
        message = f"needs an executable stack for {library.place.name}: glibc 2.41 and later refuse"
        fix = f"Run {quoted('patchelf', '--clear-execstack', str(library.place))}."
        return Fault(_error("execstack", file, message, fix, [library.place.name]))

    def broken_torch(self, file: str) -> Fault:
        message = "needs torch, which cannot load itself"
        return Fault(_error("torch", file, message, "Mend torch first: `doctor torch` says how."))

    def no_build(self, file: str, offered: Sequence[Choice]) -> Fault:
        """For a wheel whose selector refuses this torch."""
        torch, last = self._torch, offered[-1]
        found = f"this is {torch.release}" if torch else "torch is not installed"
        built = spans(choice.release for choice in offered) + " or later" * last.stable
        for choice in (choice for choice in offered if torch and choice.release == torch.release):
            built, found, last = str(choice.torch), f"this is {torch and torch.version}", choice
        message = f"has no library to load: it was built for torch {built}, and {found}"
        fix = f"Run {self._commands.install_torch(f'torch=={last.torch}')}."
        if torch:
            releases = dict.fromkeys([*(choice.release for choice in offered), torch.release])
            option = quoted("--torch", ",".join(releases))
            fix += f" Or, to keep this torch, build the wheel again with {option}."
        return Fault(_error("torch", file, message, fix))

    def unproven(self, file: str, torch: InstalledTorch) -> Finding:
        message = (
            f"uses torch's C++ ABI and requires torch{self.requirement}, but this is "
            f"{torch.stated}: its symbols resolve, and it can still crash"
        )
        fix = f"Run {self._commands.install_torch(f'torch{self.requirement}')}."
        return Finding("torch", "warning", file, message, fix)

    def _absent(self, file: str, attempt: Attempt) -> Fault:
        names, torch = list(attempt.absent), self._torch
        for name in names:
            for owner, listed in self._installation.owners(name):
                if not owner.disk.file_of(listed.place):
                    message = f"needs {name}: it was deleted from {owner}"
                    fix = f"Run {self._commands.reinstall(owner)}."
                    return Fault(_error("needed", file, message, fix, [name]))
        if self._package.name != "torch" and (cause := self._torch_lacks(attempt)):
            others = [name for name in names if not torch_abi.comes_with_torch(name)]
            causes = [self._fit.built_for(torch) if torch else None, cause]
            fixes = [self._commands.change_torch()]
            if others:
                causes.append(f"it also finds no {some(others)}")
                if not self._commands.excludes_torch:  # the matching release may not need it
                    fixes.append(self._commands.find_library(others[0]))
            shown = some([name for name in names if name not in others])
            message = f"needs {shown}: {'; '.join(filter(None, causes))}"
            return Fault(_error("torch", file, message, "\n".join(fixes), names), True)
        cause = "no such library is on its search path"
        if _DRIVER in names:
            cause = "NVIDIA's driver is not installed"
            fix = "Install the driver, or start the container with `--gpus all`."
        elif torch and self._commands.excludes_torch and self._fit.built_for(torch):
            fix = self._commands.change_torch()  # no library would make it load beside this one
        else:
            fix = self._commands.find_library(names[0])
        return Fault(_error("needed", file, f"needs {some(names)}: {cause}", fix, names), True)

    def _torch_lacks(self, attempt: Attempt) -> str | None:
        """Why the absent libraries are absent, if torch should have brought them."""
        torch = self._torch
        if torch is None:
            wanted = any(map(torch_abi.is_torch_library, attempt.absent))
            return "torch is not installed" if wanted else None
        if not torch.has_cuda and torch_abi.CUDA_LIBRARIES.intersection(attempt.absent):
            return _needs_cuda(torch)
        major = torch_abi.cuda_major(attempt.absent)
        if major and major != torch.cuda and self._fit.use.parts:
            brought = f"CUDA {torch.cuda}" if torch.cuda else "no CUDA"
            return f"it was built for CUDA {major}, and this torch brings {brought}"
        return None

    def _too_old(self, file: str, library: Library, lacking: list[str]) -> Fault:
        name, libc = library.soname or library.place.name, self._installation.python.libc
        lacking = sorted(set(lacking), key=_numbers, reverse=True)
        fix = f"Run {self._commands.rebuild()}."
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
                fix = f"Run {quoted(*words)}. Or run {self._commands.rebuild()}."
        return Fault(_error("glibc", file, f"needs {lacking[0]} of {name}: {cause}", fix, lacking))

    def _torch_symbols(self, file: str, names: list[str], torch: InstalledTorch) -> Fault:
        optional = False
        exports = [torch_table.TABLE.look_up(name) for name in names]
        loaded = (torch.process.by_name.get(name) for name in torch_abi.LOADS)
        holders = [lib for lib in loaded if lib and lib.symbols.exports.issuperset(names)]
        fix = self._commands.change_torch()
        if any(map(torch_abi.has_libcxx_types, names)):
            cause = "it was compiled against libc++, and torch against libstdc++"
            fix = f"Build it with GCC: run {self._commands.rebuild()}."
        elif holders:
            cause = f"it does not link {holders[0].place.name}, which has that"
            fix = f"Add that library to its link, and run {self._commands.rebuild()}."
        elif not torch.has_cuda and all(export.needs_cuda for export in exports):
            cause, optional = _needs_cuda(torch), True
        else:
            cause = self._fit.mismatch(torch)
        return Fault(
            _error("torch", file, f"needs {_symbols(names)}: {cause}", fix, names), optional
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
        finding = _error(rule, file, message, f"Run {self._commands.rebuild()}.", names)
        return Fault(finding, rule == "undefined" and not attempt.root.symbols.is_extension)


def _error(rule: str, file: str, message: str, fix: str, names: Sequence[str] = ()) -> Finding:
    return Finding(rule, "error", file, message, fix, tuple(names))


def _symbols(names: Sequence[str]) -> str:
    shortest = min(names, key=len)
    shown = demangled(shortest)
    if len(shown) > _LONGEST_SYMBOL:
        shown = some_symbols([shortest], 1)
    return shown + f" and {len(names) - 1:,} more" * (len(names) > 1)


def _needs_cuda(torch: InstalledTorch) -> str:
    return f"it needs CUDA torch, and this {torch.stated} is a build without CUDA"


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.rpartition("_")[2].split(".") if part.isdecimal()]
