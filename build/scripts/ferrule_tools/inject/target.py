"""What is known of the Python that wheels go into."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from packaging import tags

from ferrule_tools.audit.policy import LEGACY_TAGS, Version, dotted


@dataclass(frozen=True)
class Target:
    """A Python to inject into: which wheels it can load, and where their files go."""

    name: str  # as the user gave it
    version: Version
    implementation: str
    abi: str
    cpu: str
    musl: bool
    libc: Version | None  # None where no C library came with the files
    scheme: Mapping[str, Path]  # purelib, platlib, scripts, data and headers
    search: tuple[Path, ...]  # where installed packages are, first to last
    shebang: str
    executable: Path | None  # None if it cannot run here
    externally_managed: bool = False
    # Each N for which its `_manylinux` module turns down manylinux_2_N, as PEP 600 lets it.
    disowned: frozenset[int] = frozenset()
    reported_markers: Mapping[str, str] = field(default_factory=dict)
    redirected: bool = False  # by --target
    frozen: bool = False

    @property
    def site(self) -> Path:
        """The folder that its packages are installed in."""
        return self.scheme["purelib"]

    @property
    def free_threaded(self) -> bool:
        """Whether it is a CPython without the GIL."""
        return self.implementation == "cpython" and "t" in self.abi

    @property
    def libc_name(self) -> str:
        """Such as `glibc 2.17`, or `musl` where the version is not known."""
        name = "musl" if self.musl else "glibc"
        return f"{name} {dotted(self.libc)}" if self.libc else name

    def __str__(self) -> str:
        kind = (
            "free-threaded " * self.free_threaded + self.markers["platform_python_implementation"]
        )
        return f"{kind} {dotted(self.version)} on {self.cpu}, {self.libc_name}"

    @cached_property
    def markers(self) -> dict[str, str]:
        """Its values for the environment markers of requirements."""
        names = {"cpython": "CPython", "pypy": "PyPy", "graalpy": "GraalVM"}
        return {
            "implementation_name": self.implementation,
            "implementation_version": dotted(self.version),
            "os_name": "posix",
            "platform_machine": self.cpu,
            "platform_python_implementation": names.get(self.implementation, self.implementation),
            "platform_release": "0",
            "platform_system": "Linux",
            "platform_version": "",
            "python_full_version": dotted(self.version),
            "python_version": dotted(self.version[:2]),
            "sys_platform": "linux",
            **self.reported_markers,
        }

    def platforms(self, libc: Version) -> list[str]:
        """The platform tags that this release of the C library admits, best first."""
        names = []
        for minor in range(libc[1], -1 if self.musl else 4, -1):
            if minor not in self.disowned:
                names.append(f"{'musl' if self.musl else 'many'}linux_{libc[0]}_{minor}")
                names += [old for old, glibc in LEGACY_TAGS.items() if glibc == (libc[0], minor)]
        return [f"{name}_{self.cpu}" for name in (*names, "linux")]

    @cached_property
    def pythons(self) -> set[tuple[str, str]]:
        """The pairs of interpreter and ABI tags that it loads."""
        release = self.version[:2]
        short = tags.INTERPRETER_SHORT_NAMES.get(self.implementation, self.implementation)
        interpreter = f"{short}{release[0]}{release[1]}"
        if self.implementation == "cpython":
            native = tags.cpython_tags(release, [self.abi, self.abi.replace("d", "")], ["any"])
        else:
            native = tags.generic_tags(interpreter, [self.abi], ["any"])
        every = (*native, *tags.compatible_tags(release, interpreter, ["any"]))
        return {(tag.interpreter, tag.abi) for tag in every}

    def into(self, folder: Path) -> "Target":
        """The same Python, installing into `folder`."""
        folder = folder.resolve()
        scheme = dict.fromkeys(("purelib", "platlib", "data"), folder)
        scheme |= {"scripts": folder / "bin", "headers": folder / "include"}
        # A frozen app sees nothing of the Python that it was made from.
        frozen = is_frozen_app(folder)
        search = (folder,) if frozen else (folder, *self.search)
        return replace(self, scheme=scheme, search=search, redirected=True, frozen=frozen)

    def holds(self, path: Path) -> bool:
        """Whether `path`, with the links above it followed, is ours to write or delete."""
        real = Path(os.path.realpath(path.parent), path.name)
        return path.name != ".." and any(root in real.parents for root in self.scheme.values())


def is_frozen_app(folder: Path) -> bool:
    """Whether `folder` holds the files of a program that PyInstaller froze."""
    return (folder / "base_library.zip").is_file()


def normal_cpu(machine: str, bits: int) -> str:
    """A 32-bit Python on a 64-bit kernel reports the kernel's CPU."""
    narrow = {"x86_64": "i686", "aarch64": "armv7l", "armv8l": "armv7l"}
    return narrow.get(machine, machine) if bits == 32 else machine
