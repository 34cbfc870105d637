"""Tries each native file as Python would load it, and decides which failures matter."""

import glob
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name
from packaging.version import Version

from ferrule_tools.audit import torch_abi
from ferrule_tools.audit.report import Finding
from ferrule_tools.audit.scan import LOADING_CALLS
from ferrule_tools.audit.torch_verdict import family_of, named_in
from ferrule_tools.config import suggest
from ferrule_tools.doctor.causes import Explainer, Fault
from ferrule_tools.doctor.imports import imported_at_once
from ferrule_tools.doctor.installed_torch import InstalledTorch, find_torch
from ferrule_tools.doctor.numpy_abi import built_for_numpy_1
from ferrule_tools.doctor.packages import File, Installation, Package, Python
from ferrule_tools.doctor.process import Attempt, Disk, Library, Process
from ferrule_tools.elf import ElfError
from ferrule_tools.errors import UsageError

_FOR_ONE_PYTHON = re.compile(r"\.cpython-(\d+[a-z]*)(?:-[\w-]+)?\.so$")
_MODULE = re.compile(r"\.(?:abi3t?|(?:abi3t?|cpython)-[\w-]+)\.so$")
_OPENS_ANY_LIBRARY = (b"CDLL(", b"LoadLibrary(", b"dlopen(", b"load_nvidia_dynamic_lib(")


@dataclass(frozen=True)
class Diagnosis:
    """What was found in one package.

    Attributes:
        findings: Errors for what cannot load, and warnings for what loads but may crash.
        optional: Warnings for files that cannot load, but that the package seems to do without.
        shadows: A sentence for each copy, later on sys.path, that this one hides.
    """

    package: str
    version: str | None
    findings: tuple[Finding, ...] = ()
    optional: tuple[Finding, ...] = ()
    shadows: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        findings = [finding.to_json() for finding in (*self.findings, *self.optional)]
        return {
            "package": self.package,
            "version": self.version,
            "ok": self.ok,
            "findings": findings,
            "shadows": list(self.shadows),
        }


def examine(
    python: Python,
    names: Sequence[str] = (),
    *,
    stage: Path | None = None,
    never_loaded: Collection[str] = (),
    dependencies: bool = False,
) -> list[Diagnosis]:
    """Finds the installed native files that cannot load. It reads them, and runs none.

    Args:
        python: The interpreter.
        names: The packages to examine. The default is each one that has native files.
        stage: A folder that mirrors the root, and whose files count as installed.
        never_loaded: Files to pass over, by their path from site-packages.
        dependencies: Whether to add those that the named packages require and that cannot load.

    Returns:
        One diagnosis for each package, in the order of their names.

    Raises:
        UsageError: A named package is not installed, or the interpreter is not an ELF program.
    """
    doctor = _Doctor(Installation(python, Disk(stage)), never_loaded)
    if names:
        packages = list(dict.fromkeys(map(doctor.named, names)))
    else:
        packages = [p for p in doctor.installation.packages.values() if p.native_files]
    found = [_Examination(doctor, package).diagnosis() for package in packages]
    if names and dependencies:
        required = {d for p in packages for d in doctor.installation.dependencies(p, extras=False)}
        required = set(map(doctor.installation.visible, required))
        others = (_Examination(doctor, p).diagnosis() for p in required.difference(packages))
        found += [diagnosis for diagnosis in others if not diagnosis.ok]
    return sorted(found, key=lambda diagnosis: diagnosis.package)


class _Doctor:
    """What the examinations of all packages share."""

    def __init__(self, installation: Installation, never_loaded: Collection[str]) -> None:
        self.installation, self.never_loaded = installation, never_loaded

    def named(self, name: str) -> Package:
        """By the name that it is installed under, or else by the one that it is imported by."""
        installation, key = self.installation, canonicalize_name(name)
        if found := installation.distributions.get(key) or installation.packages.get(key):
            return installation.visible(found)
        for package in installation.packages.values():
            if any(re.match(rf"{re.escape(name)}[/.]", file.name) for file in package.files):
                return package
        native = [key for key, package in installation.packages.items() if package.native_files]
        raise UsageError(
            f"{name} is not installed in {installation.python.executable}.",
            suggest(key, native, "native packages") if native else "Check --python.",
        )

    @cached_property
    def process(self) -> Process:
        executable = self.installation.python.executable
        try:
            return Process.start(self.installation.disk, executable)
        except ElfError as error:
            raise UsageError(
                f"Cannot tell which libraries {executable} has: {error}.",
                "Name the interpreter that this script starts.",
            ) from None

    @cached_property
    def torch(self) -> InstalledTorch | None:
        listed = self.installation.distributions.get("torch")
        by_hand = partial(self.loaded_by_hand, listed) if listed else lambda _: None
        return find_torch(self.installation, self.process, by_hand)

    def loaded_by_hand(self, package: Package, name: str) -> Library | None:
        """A library off the search path, which may be loaded by the time that it is needed."""
        for owner, file in self.installation.owners(name):
            if owner is package:
                likely = package.mentions(*LOADING_CALLS, *_OPENS_ANY_LIBRARY) or any(
                    self._finds(other, name) for other in package.native_files
                )
            else:
                required = owner in self.installation.dependencies(package)
                likely = required or package.mentions(*_OPENS_ANY_LIBRARY)
            if likely and (library := self.readable(file)):
                return library
        return None

    def readable(self, file: File) -> Library | None:
        with suppress(ElfError, OSError):
            library = self.installation.disk.open(file.place)
            return library if library and library.cpu == self.process.program.cpu else None
        return None

    def _finds(self, file: File, name: str) -> bool:
        library, disk = self.readable(file), self.installation.disk
        folders = [*library.rpath, *library.runpath] if library and name in library.needed else []
        return any(disk.file_of(Path(folder, name)) for folder in folders)


class _Examination:
    def __init__(self, doctor: _Doctor, package: Package) -> None:
        self._doctor, self._package = doctor, package
        self._python = doctor.installation.python
        self._reached: set[Library] = set()
        self._doubts: list[Finding] = []

    @cached_property
    def _explain(self) -> Explainer:
        return Explainer(self._package, self._doctor.installation, self._doctor.torch)

    def diagnosis(self) -> Diagnosis:
        families: dict[str, list[tuple[File, Fault | None]]] = {}
        for family, file, fault in self._outcomes():
            families.setdefault(family, []).append((file, fault))
        # A package with several builds of one library needs only one of them to load.
        failed = [
            min(
                faults,
                key=lambda pair: (
                    pair[1].foreign,
                    pair[1].may_be_optional,
                    len(pair[1].finding.names),
                ),
            )
            for tried in families.values()
            if len(faults := [(file, fault) for file, fault in tried if fault]) == len(tried)
        ]
        errors, optional = [], []
        # Python never looks at a file for another Python or CPU, if it has any other.
        has_own = any(not fault.foreign for _, fault in failed)
        for file, fault in failed:
            others = len(failed) < len(families) or (fault.foreign and has_own)
            spare = fault.may_be_optional and others
            if spare and not imported_at_once(self._package, file):
                optional.append(replace(fault.finding, severity="warning"))
            else:
                errors.append(fault.finding)
        package, installation = self._package, self._doctor.installation
        findings = tuple(errors or self._doubts[:1] or self._numpy_doubts())
        shadows = tuple(
            f"{package} in {package.root} shadows {other} in {other.root}"
            for other in installation.shadows(package)
        )
        return Diagnosis(package.name, package.version, findings, tuple(optional), shadows)

    def _numpy_doubts(self) -> Iterator[Finding]:
        package, installation = self._package, self._doctor.installation
        numpy = installation.distributions.get("numpy")
        version = numpy and installation.visible(numpy).version
        if not (numpy and version) or version.startswith("1.") or package is numpy:
            return
        if package.info is None or "numpy" in installation.required_by(package, extras=True):
            modules = {
                file.name: library.file
                for file, library in package.libraries.items()
                if library.symbols.is_extension and file.name not in self._doctor.never_loaded
            }
            if name := built_for_numpy_1(modules):
                yield self._explain.old_numpy(name, numpy)

    def _outcomes(self) -> Iterator[tuple[str, File, Fault | None]]:
        """Each file that Python itself may open, with its family and what goes wrong."""
        package = self._package
        files = {f.name: f for f in package.native_files if f.name not in self._doctor.never_loaded}
        yield from self._selected(files)
        # With a build for this release of torch, it has no use for the others.
        named = {name: release for name in files if (release := named_in(name))}
        built = sorted(set(named.values()), key=Version)
        if len(built) > 1 and (torch := self._doctor.torch):
            if torch.release in built:
                files = {n: f for n, f in files.items() if named.get(n) in (None, torch.release)}
            else:
                self._doubts.append(self._explain.no_folder(min(named), built, torch))
        plain: list[tuple[File, Library]] = []
        for file in files.values():
            try:
                library = self._doctor.installation.disk.open(file.place)
                if library is None and self._is_missed(file):
                    yield file.name, file, self._explain.deleted(file.name)
                if library is None or not library.loadable:
                    continue
                if library.symbols.is_extension or _links_torch(library):
                    yield family_of(file.name), file, self._try(file, library)
                else:
                    plain.append((file, library))
            except (ElfError, OSError) as error:
                # Any other `.so` may be a linker script. One that a module needs is reported there.
                if _MODULE.search(file.name) or imported_at_once(package, file):
                    yield file.name, file, self._explain.damaged(file.name, file.place, str(error))
        for file, library in plain:
            if library not in self._reached and not library.is_program and self._opens(file):
                fault = self._try(file, library)
                yield family_of(file.name), file, fault and replace(fault, may_be_optional=True)

    def _selected(self, files: dict[str, File]) -> Iterator[tuple[str, File, Fault | None]]:
        """The libraries that selectors would load. Takes all their builds out of `files`."""
        choices = [choice for choice in self._package.choices if choice.selector in files]
        torch = self._doctor.torch if choices else None
        for selector in dict.fromkeys(choice.selector for choice in choices):
            offered = [choice for choice in choices if choice.selector == selector]
            fitting = [choice for choice in offered if torch and choice.serves(torch.version)]
            for name in fitting[0].files if fitting else ():
                file = File(self._package.root, name)
                if library := self._doctor.readable(file):
                    yield selector, files[selector], self._try(file, library)
                elif not self._package.disk.file_of(file.place):
                    yield selector, file, self._explain.missing(selector, file.place)
                else:
                    why = "it cannot be read as a library for this CPU"
                    yield selector, file, self._explain.damaged(selector, file.place, why)
            if not fitting:
                yield selector, files[selector], self._explain.no_build(selector, offered)
        for name in {name for choice in choices for name in (choice.selector, *choice.files)}:
            files.pop(name, None)

    def _is_missed(self, file: File) -> bool:
        """For a listed file that is absent. Images drop folders, and Debian renames modules."""
        folder, stem = file.place.parent, file.place.name.partition(".")[0]
        if not folder.is_dir() or any(folder.glob(f"{glob.escape(stem)}.*so*")):
            return False
        return bool(_MODULE.search(file.name)) or self._opens(file)

    def _opens(self, file: File) -> bool:
        """Whether the package's Python seems to open a library that is not a module."""
        stem = file.place.name.partition(".")[0].removeprefix("lib").lstrip("_")
        package = self._package
        return package.mentions(*_OPENS_ANY_LIBRARY) and package.mentions(stem.encode())

    def _try(self, file: File, library: Library) -> Fault | None:
        doctor, python, name = self._doctor, self._python, file.name
        if library.cpu != doctor.process.program.cpu:
            return self._explain.foreign(name, library.cpu, doctor.process.program.cpu)
        named = _FOR_ONE_PYTHON.search(name)
        if named and f"cp{named[1]}" != python.abi:
            return self._explain.foreign(name, f"Python cp{named[1]}", python.abi)
        by_hand = partial(doctor.loaded_by_hand, self._package)
        torch = None
        if self._package.name != "torch" and self._uses_torch(library):
            torch = doctor.torch
        if torch and not torch.loads:
            return self._explain.broken_torch(name)
        attempt = (torch.process if torch else doctor.process).fork().load(library, by_hand)
        self._reached.update(attempt.scope)
        self._forgive_globals(attempt)
        if not attempt.loads:
            return self._explain.attempt(name, attempt)
        if (python.libc or ()) >= (2, 41) and not doctor.process.program.executable_stack:
            for loaded in (loaded for loaded in attempt.new if loaded.executable_stack):
                return self._explain.executable_stack(name, loaded)
        if torch and torch_abi.abi_of_symbols(library.symbols.imports) == "c++":
            requirement = self._explain.requirement
            if requirement and not any(v in requirement for v in (torch.version, torch.stated)):
                self._doubts.append(self._explain.unproven(name, torch))
        return None

    def _uses_torch(self, library: Library) -> bool:
        """Whether torch is imported before it, as every extension of torch needs."""
        return self._package_links_torch or any(
            map(torch_abi.is_torch_symbol, library.symbols.imports)
        )

    @cached_property
    def _package_links_torch(self) -> bool:
        return any(map(_links_torch, self._package.libraries.values()))

    def _forgive_globals(self, attempt: Attempt) -> None:
        """Drops the symbols of libraries that Python code may have loaded with RTLD_GLOBAL."""
        if not attempt.undefined:
            return
        package = self._package
        related = [package, *self._doctor.installation.dependencies(package)]
        sharing = [
            library
            for other in related
            # What torch loads globally is followed exactly.
            if other.native_files and other.name != "torch" and other.mentions(b"RTLD_GLOBAL")
            for library in other.libraries.values()
        ]
        for user, symbols in list(attempt.undefined.items()):
            left = [s for s in symbols if not any(s.name in lib.symbols.exports for lib in sharing)]
            if left:
                attempt.undefined[user] = left
            else:
                del attempt.undefined[user]


def _links_torch(library: Library) -> bool:
    return any(map(torch_abi.is_torch_library, library.needed))
