"""Decides how each library of a prefix is linked, and finds those that are too new for a target.

A library is linked statically where its archive can go into a shared object with nothing left
undefined. Its `libname.so` then becomes a linker script that names the archive and what that
needs, so a project's plain `-lname` is enough.
"""

import re
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ferrule_tools.audit.policy import Platform, glibc_symbols
from ferrule_tools.elf import MAGIC, ElfError, open_elf
from ferrule_tools.errors import ToolError, UsageError
from ferrule_tools.libraries.prefix import LIBRARY
from ferrule_tools.progress import Step, say
from ferrule_tools.toolchain.gcc import gcc_compiler, install_gcc
from ferrule_tools.toolchain.programs import install_programs
from ferrule_tools.toolchain.setup import Setup
from ferrule_tools.toolchain.target import Target

_MACHINES = {"x86_64": 62, "aarch64": 183}
_NEWEST_GLIBC = 60


class TooNewError(ToolError):
    """A library needs more of a machine than the wheel's tag promises. `file` is its name."""

    def __init__(self, file: str, needs: str, target: Target, glibc: int | None) -> None:
        newer = f"Build with --glibc 2.{glibc}, or supply" if glibc else "Supply"
        super().__init__(
            f"{file} needs {needs}, which a machine with glibc {target.glibc} may not have.",
            f"{newer} an older build of it, or pin its source in [tool.ferrule.library-source].",
        )
        self.file = file


@dataclass
class _Library:
    """The files of `-lname`. `needs` are the sonames that the shared one needs."""

    archive: Path | None = None
    shared: Path | None = None
    needs: Sequence[str] = ()
    versions: Sequence[tuple[str, str]] = ()


def name_of(file: str) -> str:
    """`pq` for libpq.a, libpq.so and libpq.so.5."""
    return re.sub(r"^lib|\.(a|so(\..*)?)$", "", file)


def choose_linkage(
    current: Step, prefix: Path, wanted: Iterable[str], target: Target, others: Sequence[Path]
) -> list[str]:
    """Makes the `wanted` files of the prefix, and what they need, ready to link or to bundle.

    Args:
        current: The step that the commands belong to.
        prefix: It is changed in place.
        wanted: Names of files in its `lib`.
        target: The machines that the wheel is for.
        others: Prefixes with further libraries that these may need.

    Returns:
        The names of the archives that will be linked.

    Raises:
        TooNewError: One of the libraries would raise the wheel's glibc.
        UsageError: One is for another CPU.
    """
    lib = prefix / "lib"
    libraries = _read(lib, target)
    reached = _reached(libraries, map(name_of, wanted))
    machine = Platform(target.policy, target.arch, version=target.glibc_release)
    static = {name for name in reached if _links_whole(lib, name, libraries, target, others)}
    for name in sorted(reached - static):
        if libraries[name].archive and libraries[name].shared:
            say(f"  lib{name}.a cannot go into a module by itself, so lib{name}.so takes its place")
    # A bundled library brings its own needs, and a second copy of those would split their state.
    while doubled := static & {
        name_of(need)
        for name in reached - static
        for need in libraries[name].needs
        if not machine.has_library(need) and (lib / need).exists()
    }:
        static -= doubled
    for name in sorted(reached - static):
        if shared := libraries[name].shared:
            _check_versions(shared, libraries[name].versions, machine, target)
            _tidy(current, shared, target)
    scripts = {name: _inputs(lib, name, libraries) for name in static}
    for name, inputs in scripts.items():
        (lib / f"lib{name}.so").unlink(missing_ok=True)
        (lib / f"lib{name}.so").write_text(f"GROUP({lib}/lib{name}.a {inputs})\n")
    archives = static | {name for name in reached if not libraries[name].shared}
    return sorted(f"lib{name}.a" for name in archives)


def _tidy(current: Step, shared: Path, target: Target) -> None:
    """Strips a library that may be bundled, and has it look for its needs only beside itself."""
    current.run([install_gcc(target).program("strip"), "--strip-unneeded", shared])
    with open_elf(shared) as elf:
        paths = [*(elf.rpath or ()), *(elf.runpath or ())]
    if not all(path.startswith("$ORIGIN") for path in paths):
        current.run([install_programs().by_name()["patchelf"], "--set-rpath", "$ORIGIN", shared])


def _read(lib: Path, target: Target) -> dict[str, _Library]:
    libraries: dict[str, _Library] = {}
    for file in sorted(file for file in lib.iterdir() if LIBRARY.fullmatch(file.name)):
        with file.open("rb") as stream:
            head = stream.read(1 << 22 if file.suffix == ".a" else 64)
        if (start := head.find(MAGIC)) < 0 and file.suffix != ".a":
            continue  # a linker script
        machine = int.from_bytes(head[start + 18 : start + 20], "little")
        if start >= 0 and machine != _MACHINES[target.arch]:
            raise UsageError(f"{file.name} is not for {target.arch}.", "Name a build that is.")
        library = libraries.setdefault(name_of(file.name), _Library())
        if file.suffix == ".a":
            library.archive = file
        elif not library.shared:
            try:
                with open_elf(file) as elf:
                    library.needs, library.versions = elf.needed, elf.versions_needed
            except ElfError as error:
                raise UsageError(f"{file.name} is damaged: {error}.", "Get it again.") from None
            library.shared = file.resolve()
    return libraries


def _reached(libraries: dict[str, _Library], wanted: Iterable[str]) -> set[str]:
    reached, waiting = set(), list(wanted)
    while waiting:
        if (name := waiting.pop()) in libraries and name not in reached:
            reached.add(name)
            waiting += map(name_of, libraries[name].needs)
    return reached


def _inputs(lib: Path, name: str, libraries: dict[str, _Library]) -> str:
    """What the archive needs, as words of a linker script: the needs of its shared twin, and
    what pkg-config lists for a static link."""
    names = [name_of(need) for need in libraries[name].needs]
    for description in sorted(lib.glob("pkgconfig/*.pc")):
        text = description.read_text("latin-1")
        if re.search(rf"(?m)^Libs:.*-l{re.escape(name)}(\s|$)", text):
            lines = " ".join(re.findall(r"(?m)^Libs(?:\.private)?:.*", text))
            names += re.findall(r"\s-l(\S+)", lines)
    others = [each for each in dict.fromkeys(names) if each != name]
    # The libraries of glibc come with every link, but for libm and libresolv.
    known = [each for each in others if each in ("m", "resolv", "stdc++") or _has(lib, each)]
    return f"AS_NEEDED({' '.join(f'-l{each}' for each in known)})" if known else ""


def _has(lib: Path, name: str) -> bool:
    return any((lib / f"lib{name}.{kind}").exists() for kind in ("a", "so"))


def _links_whole(
    lib: Path, name: str, libraries: dict[str, _Library], target: Target, others: Sequence[Path]
) -> bool:
    library = libraries[name]
    if not library.archive:
        return False
    compiler = gcc_compiler(target, Setup())
    with tempfile.TemporaryDirectory(dir=lib.parent) as scratch:
        Path(scratch, "needs").write_text(f"GROUP(-lc {_inputs(lib, name, libraries)})")
        command = [*compiler.commands["c"], "-shared", "-Wl,--no-undefined,--exclude-libs=ALL"]
        command += [f"-L{folder}" for folder in (lib, *(other / "lib" for other in others))]
        command += ["-Wl,--whole-archive", str(library.archive), "-Wl,--no-whole-archive", "needs"]
        done = subprocess.run(
            command, cwd=scratch, env={"TMPDIR": scratch}, capture_output=True, text=True
        )
    if not library.shared:
        _check_symbols(library.archive, done.stderr, target)
    return done.returncode == 0


def _check_symbols(archive: Path, errors: str, target: Target) -> None:
    """Refuses an archive that calls a newer glibc's function, unless another one supplies it."""
    undefined = set(re.findall(r"undefined reference to [`'](\w+)", errors))
    if newer := {
        name for name in undefined if glibc_symbols().get(name, ()) > target.glibc_release
    }:
        nm = str(install_gcc(target).program("nm"))
        command = [nm, "-jgU", *map(str, archive.parent.glob("*.a"))]
        newer -= set(subprocess.run(command, capture_output=True, text=True).stdout.split())
    if newer:
        since, name = max((glibc_symbols()[name], name) for name in newer)
        raise TooNewError(archive.name, f"glibc's {name}", target, since[1])


def _check_versions(
    shared: Path, needs: Iterable[tuple[str, str]], machine: Platform, target: Target
) -> None:
    versions = {version for library, version in needs if machine.has_library(library)}
    if lacking := [version for version in versions if not machine.has_version(version)]:
        minors = range(target.glibc_release[1], _NEWEST_GLIBC)
        machines = {minor: Platform("", target.arch, version=(2, minor)) for minor in minors}
        enough = (minor for minor, each in machines.items() if all(map(each.has_version, lacking)))
        newest = max(lacking, key=lambda version: list(map(int, re.findall(r"\d+", version))))
        raise TooNewError(shared.name, newest, target, next(enough, None))
