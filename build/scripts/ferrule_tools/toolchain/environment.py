"""The variables and the PATH that a build runs with. Nothing else of the machine is on them."""

import os
import re
import shlex
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ferrule_tools import pins
from ferrule_tools.cache import cache_root, cached, digest, file_digest
from ferrule_tools.errors import ToolError
from ferrule_tools.toolchain import rust
from ferrule_tools.toolchain.cargo import cargo_variables
from ferrule_tools.toolchain.programs import Programs, install_programs
from ferrule_tools.toolchain.python import install_python
from ferrule_tools.toolchain.sysroot import FILES, build_sysroot, clang_options
from ferrule_tools.toolchain.target import Target

# 1980-01-01, the earliest time that a zip file can hold.
EPOCH = 315532800

_LINKER = Path(__file__).parent.parent / "scripts" / "linker.py"
_NEEDED_UTILITIES = "awk cat cp expr grep ls mkdir mv rm sed sh sort tr uname"
# Not getconf: libzmq, for one, would compile in the cache line size of this machine.
_OTHER_UTILITIES = (
    "basename bash chmod cmp comm cut date dd diff dirname echo egrep env false fgrep find "
    "git gzip head id install ln mktemp nproc od paste patch perl printf pwd readlink realpath "
    "rmdir sleep ssh stat tail tar tee test touch true uniq wc which xargs"
)
_INHERITED = re.compile(
    r"(?i)(https?|all|no)_proxy|SSL_CERT_\w+|\w+_CA_BUNDLE|GIT_SS\w+|SSH_AUTH_SOCK"
)


@dataclass(frozen=True)
class Toolchain:
    programs: Programs
    python: Path
    variables: dict[str, str]


@cache
def toolchain_digest() -> str:
    """Changes whenever a pinned tool, or the way that it is run, changes."""
    files = [*Path(__file__).parent.glob("*.py"), *FILES.iterdir(), _LINKER]
    return digest(pins.tools(), pins.source("libc++"), sorted(map(file_digest, files)))


def assemble(
    target: Target, series: str, *, source: Path, project: Path, static: Path, with_rust: bool
) -> Toolchain:
    """Installs what is missing. `project` is the folder to build, at or below `source`."""
    _check_machine()
    programs = install_programs()
    python = install_python(series)
    links = {**_utilities(), **programs.by_name()}
    files = _Scripts(programs, python, source, static)
    files.add_compiler("", target, static, series)
    files.add_compiler("host-", Target(glibc=target.glibc), None, series)
    sysroot = build_sysroot(programs, target)
    files.texts["toolchain.cmake"] = _cmake_file(target)
    if with_rust:
        rust_bin = rust.install_rust(target) / "bin"
        links |= {name: rust_bin / name for name in rust.PROGRAMS}
        files.texts["rustc-wrapper"] = f"#!/bin/sh\n{rust.rustc_wrapper(source)}"
    folder = files.write(links)
    cc, cxx = folder / "cc", folder / "c++"
    variables = {
        **{name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)},
        **{tool.upper(): str(folder / tool) for tool in ("ar", "nm", "ranlib", "strip")},
        "PATH": str(folder),
        "CC": str(cc),
        "CXX": str(cxx),
        "LDSHARED": f"{cc} -shared",
        "LDCXXSHARED": f"{cxx} -shared",
        "CMAKE_GENERATOR": "Ninja",
        "CMAKE_PREFIX_PATH": f"{static}:{sysroot / 'usr'}",
        "CMAKE_TOOLCHAIN_FILE": str(folder / "toolchain.cmake"),
        "PKG_CONFIG_LIBDIR": str(static / "lib/pkgconfig"),
        "PKG_CONFIG_ALLOW_CROSS": "1",
        "SOURCE_DATE_EPOCH": str(EPOCH),
        "PYTHONHASHSEED": "0",
        "PYTHONNOUSERSITE": "1",
        "LC_ALL": "C.UTF-8",
        "TZ": "UTC",
    }
    if target.is_cross:
        variables["_PYTHON_HOST_PLATFORM"] = f"linux-{target.arch}"
    if with_rust:
        variables |= cargo_variables(source, project, folder / "rustc", target.triple)
        variables |= _rust_variables(folder, target)
    return Toolchain(programs, python / "bin/python", variables)


def _rust_variables(folder: Path, target: Target) -> dict[str, str]:
    def linker(triple: str) -> str:
        return f"CARGO_TARGET_{triple.upper().replace('-', '_')}_LINKER"

    variables = {
        linker(Target().triple): str(folder / "host-cc"),
        linker(target.triple): str(folder / "cc"),
        "CARGO_BUILD_TARGET": target.triple,
        "RUSTC": str(folder / "rustc"),
        "RUSTC_WRAPPER": str(folder / "rustc-wrapper"),
        "MATURIN_NO_INSTALL_RUST": "1",
    }
    if target.is_cross:
        variables |= {"HOST_CC": str(folder / "host-cc"), "HOST_CXX": str(folder / "host-c++")}
    return variables


def _check_machine() -> None:
    if not re.fullmatch(r"[\w/.+@~-]+", str(cache_root())):
        raise ToolError(
            f"The cache folder {cache_root()} has a space or punctuation in its path, which make "
            "and configure scripts cannot work in.",
            "Set XDG_CACHE_HOME to a folder with a plain path. The project's path can be anything.",
        )
    if missing := sorted(set(_NEEDED_UTILITIES.split()) - _utilities().keys()):
        raise ToolError(
            f"Builds need these POSIX utilities, which are not on the PATH: {', '.join(missing)}.",
            "Install them with the system's package manager (coreutils, sed, grep, gawk).",
        )


def _utilities() -> dict[str, Path]:
    names = f"{_NEEDED_UTILITIES} {_OTHER_UTILITIES}".split()
    found = {name: shutil.which(name) for name in names}
    # The system's own copy comes first: a wrapper further up the PATH may need the rest of it.
    return {n: Path(shutil.which(n, path=os.defpath) or path) for n, path in found.items() if path}


def _cmake_file(target: Target) -> str:
    settings = {
        "CMAKE_FIND_USE_CMAKE_SYSTEM_PATH": "OFF",
        "CMAKE_FIND_USE_PACKAGE_REGISTRY": "OFF",
        "CMAKE_FIND_USE_SYSTEM_PACKAGE_REGISTRY": "OFF",
        # Scanning for C++ modules needs clang-scan-deps, which zig lacks.
        "CMAKE_CXX_SCAN_FOR_MODULES": "OFF",
        "CMAKE_BUILD_RPATH_USE_ORIGIN": "ON",
    }
    if target.is_cross:
        settings |= {"CMAKE_SYSTEM_NAME": "Linux", "CMAKE_SYSTEM_PROCESSOR": target.arch}
    return "".join(f"set({name} {value})\n" for name, value in settings.items())


class _Scripts:
    """The scripts and option files of the folder that is the build's whole PATH."""

    _HERE = "@HERE@"

    def __init__(self, programs: Programs, python: Path, source: Path, static: Path) -> None:
        self.programs, self.python, self.source = programs, python, source
        linker = [python / "bin/python", "-IS", f"{self._HERE}/linker.py"]
        archives = ["libc++.a", "libgcc.a", *sorted(a.name for a in (static / "lib").glob("*.a"))]
        linker += [
            programs.zig,
            programs.llvm("nm"),
            python,
            f"--exclude-libs={':'.join(archives)}",
        ]
        self.texts = {"linker.py": _LINKER.read_text()}
        for name in ("ld", "ld.lld"):
            self.texts[name] = f'#!/bin/sh\nexec {shlex.join(map(str, linker))} "$@"\n'

    def add_compiler(self, prefix: str, target: Target, static: Path | None, series: str) -> None:
        options = clang_options(self.programs, target, build_sysroot(self.programs, target))
        if static:
            options += [f"-isystem{static}/include", f"-L{static}/lib"]
        if target.is_cross:
            options.append(f"-I{install_python(series, target.arch)}/include/python{series}")
        options += [
            f"-ffile-prefix-map={cache_root()}=ferrule",
            f"-ffile-prefix-map={self.source}=.",
            f"--ld-path={self._HERE}/ld.lld",
        ]
        self.texts[f"{prefix}clang.cfg"] = "".join(
            '"' + re.sub(r'(["\\])', r"\\\1", option) + '"\n' for option in options
        )
        for mode, names in (("gcc", ("cc", "gcc", "clang")), ("g++", ("c++", "g++", "clang++"))):
            settings = {
                "zig": self.programs.zig,
                "config": f"{self._HERE}/{prefix}clang.cfg",
                "mode": mode,
                "cache": cache_root(),
                "source": self.source,
                "python": self.python,
            }
            head = "".join(f"{key}={shlex.quote(str(value))}\n" for key, value in settings.items())
            for name in names:
                self.texts[prefix + name] = (
                    f"#!/bin/sh\n{head}{(FILES / 'compiler.sh').read_text()}"
                )

    def write(self, links: dict[str, Path]) -> Path:
        def make(folder: Path) -> None:
            for name, text in self.texts.items():
                (folder / name).write_text(text.replace(self._HERE, str(folder)))
                (folder / name).chmod(0o755)
            for name, program in links.items():
                (folder / name).symlink_to(program)

        return cached("paths", digest(self.texts, links), make)
