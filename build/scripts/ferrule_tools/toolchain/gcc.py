"""conda-forge's GCC on a real glibc sysroot, with runtime libraries that suit a wheel.

GCC would link its own libstdc++.so and libgcc_s.so, which are newer than a user's. A folder of
linker scripts comes first in its search path, and puts something portable under each name.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from ferrule_tools import pins
from ferrule_tools.audit.policy import Platform
from ferrule_tools.cache import cached, digest, file_digest, remove_tree
from ferrule_tools.conda import SUBDIRS, conda_environment
from ferrule_tools.errors import UsageError
from ferrule_tools.progress import Step, step
from ferrule_tools.toolchain.glibc import sysroot_in, sysroot_spec
from ferrule_tools.toolchain.setup import Compiler, Setup
from ferrule_tools.toolchain.target import Target

# Their static archives are not position-independent, so a wheel carries the shared ones.
SHARED_RUNTIMES = ("libgomp.so.1", "libgfortran.so.5", "libquadmath.so.0")

_NAMES = {
    "c": ("cc", "gcc"),
    "c++": ("c++", "g++"),
    "fortran": ("gfortran", "f95", "f77"),
}
_DRIVERS = {"c": "gcc", "c++": "g++", "fortran": "gfortran"}
_ARCHIVES = ("stdc++", "stdc++fs", "stdc++exp", "supc++", "gcc", "gcc_eh", "atomic", "support")
# glibc 2.34 merged these into libc, so newer projects no longer ask for them.
_MERGED_INTO_LIBC = ("libpthread.so.0", "libdl.so.2", "librt.so.1", "libutil.so.1")
_SYMBOL = re.compile(r"\d+: \w+ +(\w+) (FUNC|OBJECT|TLS) +(\w+) +DEFAULT .*\d+ (\w+)@@([\w.]+)")

# From GCC 13 on, <iostream> refers to this name and leaves it to the library to set up the
# standard streams. An older libstdc++.so lacks the name, and waits to be asked.
_STREAMS = """
#include <ios>
namespace std { void ios_base_library_init() {} }
static std::ios_base::Init streams __attribute__((init_priority(101)));
"""


@dataclass(frozen=True)
class Gcc:
    """One installed release, for one target."""

    prefix: Path
    target: Target
    version: str

    def program(self, name: str) -> Path:
        return self.prefix / "bin" / f"{self.target.arch}-conda-linux-gnu-{name}"

    def library(self, name: str) -> Path | None:
        """A cross compiler keeps the target's libraries apart from this machine's in `lib`."""
        triple = f"{self.target.arch}-conda-linux-gnu"
        folders = [self.own_folder, self.prefix / triple / "lib", self.prefix / triple / "lib64"]
        folders += [] if self.target.is_cross else [self.prefix / "lib"]
        return next((folder / name for folder in folders if (folder / name).exists()), None)

    @property
    def own_folder(self) -> Path:
        return self.prefix / f"lib/gcc/{self.target.arch}-conda-linux-gnu/{self.version}"

    @property
    def major(self) -> int:
        return int(self.version.partition(".")[0])


def gcc_releases(arch: str) -> list[str]:
    """The major releases that are pinned for that CPU, oldest first."""
    return sorted(pins.gcc()[arch]["releases"])


def install_gcc(target: Target, release: str | None = None) -> Gcc:
    """Installs a pinned release, by default the target's.

    Raises:
        UsageError: That release is not pinned for the target's CPU.
    """
    table = pins.gcc()[target.arch]
    release = release or table["default"]
    if release not in table["releases"]:
        raise UsageError(
            f"GCC {release} is not available for {target.arch}.",
            f"The releases are: {', '.join(gcc_releases(target.arch))}.",
        )
    pin, subdir = table["releases"][release], SUBDIRS[target.arch]
    exact = f"=={pin['version']} *_{pin['build']}"
    specs = [f"gcc_impl_{subdir}{exact}", f"gxx_impl_{subdir}{exact}", sysroot_spec(target)]
    specs.append(f"binutils_impl_{subdir}=={pins.gcc()['binutils']}")
    if "fortran-build" in pin:
        specs.append(f"gfortran_impl_{subdir}=={pin['version']} *_{pin['fortran-build']}")
    if not target.is_cross:
        # A native compiler takes these from packages of their own, in any later version.
        specs += [f"{name}=={pins.gcc()['runtime']}" for name in ("libgomp", "libgfortran5")]
    prefix = conda_environment(f"gcc-{release}-{target.policy}", specs)
    return Gcc(prefix, target, pin["version"])


def gcc_compiler(target: Target, setup: Setup) -> Compiler:
    gcc = install_gcc(target, setup.gcc_release)
    runtime = _runtime(gcc, setup.system_libstdcxx)
    options = [f"-B{runtime}/", "-fPIC"]
    # Nested functions would need an executable stack, which glibc 2.41 refuses to a module.
    options.append("-ftrampoline-impl=heap" if gcc.major >= 14 else "-Werror=trampolines")
    commands = {
        language: [str(gcc.program(driver)), *options]
        for language, driver in _DRIVERS.items()
        if gcc.program(driver).exists()
    }
    if gcc.major >= 15:
        # Its default is C23, in which `bool` is a keyword and `f()` takes no arguments.
        commands["c"].append("-std=gnu17")
    # GCC's own archiver wrappers can index objects that were compiled with -flto.
    tools = {name: [str(gcc.program(f"gcc-{name}"))] for name in ("ar", "nm", "ranlib")}
    tools |= {f"gcc-{name}": command for name, command in tools.items()}
    return Compiler(
        commands=commands,
        names=_NAMES,
        # To link a program, ld also opens the libraries that its libraries need.
        linker=[str(gcc.program("ld")), f"-rpath-link={runtime}:{gcc.own_folder}"],
        sysroot=sysroot_in(gcc.prefix, target),
        archives=tuple(f"lib{name}.a" for name in _ARCHIVES),
        tools={**tools, "as": [str(gcc.program("as"))]},
        prefix=gcc.prefix,
        shared=runtime / "shared",
        unsearched=(gcc.prefix / "lib",),
    )


def _runtime(gcc: Gcc, system_libstdcxx: bool) -> Path:
    def make(folder: Path) -> None:
        with step(f"prepare GCC {gcc.major}'s libraries for {gcc.target.policy}") as current:
            _RuntimeBuilder(current, gcc, folder).build(system_libstdcxx)

    key = digest(gcc.prefix.name, gcc.target, system_libstdcxx, file_digest(Path(__file__)))
    return cached("gcc-runtimes", key, make)


class _RuntimeBuilder:
    def __init__(self, current: Step, gcc: Gcc, folder: Path) -> None:
        self.step, self.gcc, self.folder = current, gcc, folder
        self.scratch = folder / "scratch"

    def build(self, system_libstdcxx: bool) -> None:
        self.scratch.mkdir()
        self._libc()
        self._shared_runtimes()
        self._support(system_libstdcxx)
        support, library = self.folder / "libsupport.a", self.gcc.library
        # Only the unwinder is left to the machine's libgcc_s: a process must have just one.
        libgcc = f"{support} {library('libgcc.a')} AS_NEEDED({library('libgcc_s.so.1')})"
        self._script("libgcc_s.so", f"GROUP({libgcc})")
        self._script("libatomic.so", f"INPUT({library('libatomic.a')})")
        stub = f"{self._libstdcxx_stub()} {support} " if system_libstdcxx else ""
        self._script("libstdc++.so", f"GROUP({stub}{library('libstdc++.a')})")
        remove_tree(self.scratch)

    def _run(self, tool: str, *words: str | Path) -> str:
        env = {"TMPDIR": ".", "LC_ALL": "C"}
        return self.step.run([self.gcc.program(tool), *words], env=env, cwd=self.scratch)

    def _script(self, name: str, text: str) -> None:
        (self.folder / name).write_text(f"{text}\n")

    def _libc(self) -> None:
        root = sysroot_in(self.gcc.prefix, self.gcc.target)
        merged = [root / "lib64" / name for name in _MERGED_INTO_LIBC]
        merged += root.glob("usr/lib64/libpthread_nonshared.a")
        also = " ".join(str(path) for path in merged if path.exists())
        self._script("libc.so", f"GROUP({root}/usr/lib64/libc.so AS_NEEDED({also}))")

    def _shared_runtimes(self) -> None:
        shared = self.folder / "shared"
        shared.mkdir()
        for name in SHARED_RUNTIMES:
            if found := self.gcc.library(name):
                self._run("strip", "--strip-unneeded", found, "-o", shared / name)
                for folder in (shared, self.folder):
                    (folder / f"{name.partition('.')[0]}.so").symlink_to(shared / name)

    def _support(self, system_libstdcxx: bool) -> None:
        """An archive of what compiled code refers to, and only newer shared libraries have."""
        if self.gcc.major >= 14:
            self._run("ar", "x", str(self.gcc.library("libgcc_eh.a")), "heap-trampoline.o")
        if system_libstdcxx:
            (self.scratch / "streams.cc").write_text(_STREAMS)
            self._run("g++", "-O2", "-fPIC", "-c", "streams.cc")
        self._run("ar", "rcsD", self.folder / "libsupport.a", *sorted(self.scratch.glob("*.o")))

    def _libstdcxx_stub(self) -> Path:
        """A libstdc++.so.6 with no code, and only the symbols that every machine of the tag has."""
        target = self.gcc.target
        oldest = Platform(target.policy, target.arch, version=target.glibc_release)
        listing = self._run("readelf", "-W", "--dyn-syms", str(self.gcc.library("libstdc++.so")))
        code, versions = [], dict[str, list[str]]()
        for size, kind, binding, name, version in _SYMBOL.findall(listing):
            if oldest.has_version(version):
                versions.setdefault(version, []).append(name)
                code.append(_definition(name, kind, binding, int(size, 0)))
        (self.scratch / "stub.s").write_text("".join(code))
        (self.scratch / "stub.map").write_text(
            "".join(f"{v} {{ global: {'; '.join(names)}; }};\n" for v, names in versions.items())
        )
        stub = self.folder / "libstdc++.so.6"
        self._run("as", "--noexecstack", "stub.s", "-o", "stub")
        self._run(
            "ld", "-shared", f"-soname={stub.name}", "--version-script=stub.map", "stub", "-o", stub
        )
        return stub


def _definition(name: str, kind: str, binding: str, size: int) -> str:
    """Assembly for one symbol. A program copies a library's variables, so their sizes count."""
    section, type_name = {
        "FUNC": (".text", "function"),
        "OBJECT": (".bss", "object"),
        "TLS": ('.section .tbss,"awT",%nobits', "object"),
    }[kind]
    size = 4 if kind == "FUNC" else size
    return (
        f"{section}\n.balign 16\n{'.globl' if binding == 'GLOBAL' else '.weak'} {name}\n"
        f".type {name}, %{type_name}\n.size {name}, {size}\n{name}: .zero {size}\n"
    )
