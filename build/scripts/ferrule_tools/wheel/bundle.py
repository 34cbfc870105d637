"""Copies the shared libraries that a wheel needs into it, with auditwheel."""

import os
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from ferrule_tools.audit.policy import Platform
from ferrule_tools.elf import ElfError, open_elf
from ferrule_tools.progress import Step
from ferrule_tools.toolchain.environment import Toolchain
from ferrule_tools.toolchain.target import Target


def _needed(binary: Path) -> list[str]:
    with suppress(ElfError), open_elf(binary) as elf:  # the audit reports a broken one
        return elf.needed
    return []


def libraries_for(binaries: Iterable[Path], toolchain: Toolchain, target: Target) -> list[Path]:
    """What the binaries need, even indirectly, that the toolchain has and users' machines lack."""
    machine = Platform(target.policy, target.arch, version=target.glibc_release)
    waiting = list(binaries)
    seen = {binary.name for binary in waiting}
    found = []
    while waiting:
        for name in set(_needed(waiting.pop())) - seen:
            seen.add(name)
            provided = any(fnmatchcase(name, glob) for glob in toolchain.setup.provided)
            paths = [folder / name for folder in toolchain.shared if (folder / name).exists()]
            if paths and not provided and not machine.has_library(name):
                found.append(paths[0])
                waiting.append(paths[0])
    return sorted(found)


def repair(
    current: Step, toolchain: Toolchain, wheel: Path, binaries: list[Path], libraries: list[Path]
) -> bytes:
    """The bytes of `wheel` with `libraries` in it. Its other needs are left for the gate."""
    needs = {name for binary in (*binaries, *libraries) for name in _needed(binary)}
    others = needs - {library.name for library in libraries}
    with tempfile.TemporaryDirectory(dir=wheel.parent) as out:
        options = ["--no-update-tags", "--disable-isa-ext-check", "-z0", f"--wheel-dir={out}"]
        options.append(f"--ldpaths={':'.join(map(str, toolchain.shared))}")
        options += [f"--exclude={name}" for name in sorted(others)]
        # With the build's PATH it finds our patchelf, and no package manager of this machine.
        env = {name: value for name, value in os.environ.items() if name.startswith("PYTHON")}
        env |= {"PATH": toolchain.variables["PATH"], "TMPDIR": out}
        current.run([sys.executable, "-m", "auditwheel", "repair", *options, wheel], env=env)
        return next(Path(out).glob("*.whl")).read_bytes()
