"""Which compiler a build gets, and what is added to it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

GIB = 1 << 30


@dataclass(frozen=True)
class Setup:
    """Every field is part of a wheel's cache key, so its paths must be named by their contents.

    Attributes:
        compiler: `gcc` or `clang`.
        gcc_release: A major release from pins.toml, such as "13". None is the target's default.
        system_libstdcxx: GCC links the machine's libstdc++.so.6 for every symbol that the
            target's manylinux policy allows, and a hidden static copy for newer ones.
        provided: Globs of shared libraries that the process will already have, such as
            "libgomp.so.1". They stay in the binaries' needs, and are not bundled.
        prefixes: Folders with `include`, `lib` and `bin`, which compilers, CMake and pkg-config
            search. The shared libraries in them that the wheel needs are bundled.
        programs: More programs on the PATH, by name. One that compiles should run through
            `ferrule-launch PROGRAM ARGUMENTS`, which applies the memory limit and the cache.
        variables: More environment variables.
        link_last: Words for the linker, after the project's own in every link. The symbols of
            archives among them are hidden.
        memory_per_compile: The bytes that one compile is expected to take.
        debug: Compile with debug information, and give each binary a build id.
    """

    compiler: str = "clang"
    gcc_release: str | None = None
    system_libstdcxx: bool = False
    provided: tuple[str, ...] = ()
    prefixes: tuple[Path, ...] = ()
    programs: Mapping[str, Path] = field(default_factory=dict)
    variables: Mapping[str, str] = field(default_factory=dict)
    link_last: tuple[str, ...] = ()
    memory_per_compile: int = 3 * GIB // 2
    debug: bool = False


@dataclass(frozen=True)
class Compiler:
    """An installed compiler for one target, as the launcher scripts need it.

    Attributes:
        commands: For `c`, `c++` and perhaps `fortran`, the command that compiles it.
        names: For each of those, the names that it has on the PATH.
        linker: The command of the real linker.
        sysroot: Holds glibc's headers and libraries.
        archives: The names of its static runtime libraries, whose symbols are never exported.
        tools: Binary tools that replace LLVM's.
        prefix: The conda-forge environment that it comes from, if it does.
        shared: A folder with its shared runtime libraries, which a wheel must bundle.
        unsearched: Folders that the compiler passes to the linker, and that hold libraries of
            the compiler's own programs.
    """

    commands: Mapping[str, list[str]]
    names: Mapping[str, tuple[str, ...]]
    linker: list[str]
    sysroot: Path
    archives: tuple[str, ...]
    tools: Mapping[str, list[str]] = field(default_factory=dict)
    prefix: Path | None = None
    shared: Path | None = None
    unsearched: tuple[Path, ...] = ()
