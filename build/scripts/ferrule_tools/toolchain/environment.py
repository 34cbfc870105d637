"""The variables and the PATH that a build runs with. Nothing else of the machine is on them."""

import os
import re
import shlex
import shutil
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from ferrule_tools import pins
from ferrule_tools.cache import cache_root, digest, file_digest
from ferrule_tools.errors import ToolError
from ferrule_tools.toolchain import gcc, rust
from ferrule_tools.toolchain.cargo import cargo_variables
from ferrule_tools.toolchain.cross import add_cross_files
from ferrule_tools.toolchain.launchers import FILES, HERE, SCRIPTS, Launchers
from ferrule_tools.toolchain.parallel import compile_jobs, run_all, within_jobs
from ferrule_tools.toolchain.programs import Programs, install_programs, install_zig
from ferrule_tools.toolchain.python import install_python
from ferrule_tools.toolchain.setup import Compiler, Setup
from ferrule_tools.toolchain.sysroot import build_sysroot, clang_compiler
from ferrule_tools.toolchain.target import Target

# 1980-01-01, the earliest time that a zip file can hold.
EPOCH = 315532800

_ONE_COMPILER = {"gcc": ("gcc.py", "glibc.py"), "clang": ("sysroot.py", "old_headers.py")}
_JOB_VARIABLES = ("FERRULE_JOBS", "MAX_JOBS", "CMAKE_BUILD_PARALLEL_LEVEL", "CARGO_BUILD_JOBS")
_NEEDED_UTILITIES = "awk cat cp expr grep ls mkdir mv rm sed sh sort tr uname"
# Not getconf: libzmq, for one, would compile in the cache line size of this machine.
_OTHER_UTILITIES = (
    "basename bash chmod cmp comm cut date dd diff dirname echo egrep env false fgrep find "
    "git gzip head id install ln mktemp nproc od paste patch perl printf pwd readlink realpath "
    "rmdir sleep ssh stat tail tar tee test touch true uniq wc which xargs"
)
INHERITED = re.compile(
    r"(?i)(https?|all|no)_proxy|SSL_CERT_\w+|\w+_CA_BUNDLE|GIT_SS\w+|SSH_AUTH_SOCK"
)
# As a compiler's, a failed probe is also written to FERRULE_PROBES.
_PKG_CONFIG = """#!/bin/sh
{real} "$@" && exit
status=$?
[ -z "$FERRULE_PROBES" ] || {real} --print-errors "$@" >>"$FERRULE_PROBES" 2>&1
exit $status
"""


@dataclass(frozen=True)
class Toolchain:
    """The programs of one build, and the variables that lead to them."""

    programs: Programs
    python: Path
    variables: dict[str, str]
    compiler: Compiler
    setup: Setup

    @property
    def shared(self) -> list[Path]:
        """The folders of the shared libraries that a wheel may have to bundle."""
        own = [self.compiler.shared] if self.compiler.shared else []
        return [*own, *(prefix / "lib" for prefix in self.setup.prefixes)]


@cache
def toolchain_digest(compiler: str = "clang") -> str:
    """Changes whenever a pinned tool that `compiler` uses, or the way that it is run, changes."""
    others = _ONE_COMPILER["clang" if compiler == "gcc" else "gcc"]
    files = [file for file in Path(__file__).parent.glob("*.py") if file.name not in others]
    files += [*FILES.iterdir(), *SCRIPTS.values()]
    own = pins.gcc() if compiler == "gcc" else pins.source("libc++")
    return digest(pins.tools(), own, sorted(map(file_digest, files)))


def assemble(
    target: Target,
    series: str,
    *,
    source: Path,
    project: Path,
    static: Path,
    with_rust: bool,
    setup: Setup | None = None,
) -> Toolchain:
    """Installs what is missing, and returns the programs and variables of a build.

    Args:
        target: The machines that the build is for.
        series: The Python that it is for, such as "3.12".
        source: The root of the files that are compiled, which is kept out of the binaries.
        project: The folder to build, at or below `source`.
        static: The prefix of its static libraries.
        with_rust: Whether it gets cargo and rustc.
        setup: Its compiler, by default clang, and what is added to that.

    Raises:
        ToolError: The machine lacks a POSIX utility, or a tool cannot be installed.
    """
    setup = setup or Setup()
    _check_machine()
    jobs = compile_jobs(setup.memory_per_compile)
    installs = [partial(_install_compiler, target, setup), partial(install_python, series)]
    if with_rust:
        installs.append(partial(rust.rust_for, source, project, target))
    _, python, *rust_prefix = within_jobs(installs)
    programs = install_programs()
    links = {**_utilities(), **programs.by_name(), **setup.programs}
    prefixes = [static, *setup.prefixes]
    links |= {tool.name: tool for each in setup.prefixes for tool in each.glob("bin/*")}
    files = Launchers(programs, python, source, setup)
    compiler = _add_compilers(files, target, series, prefixes)
    files.texts["toolchain.cmake"] = _cmake_file(target)
    _add_sysconfig(files, series)
    for name in ("pkg-config", "pkgconf"):
        files.texts[name] = _PKG_CONFIG.format(real=shlex.quote(str(links.pop(name))))
    searched = ":".join(map(str, [*prefixes, compiler.sysroot / "usr"]))
    variables = {
        **{name: value for name, value in os.environ.items() if INHERITED.fullmatch(name)},
        **{tool.upper(): f"{HERE}/{tool}" for tool in ("ar", "nm", "ranlib", "strip")},
        **dict.fromkeys(_JOB_VARIABLES, str(jobs)),
        "PATH": HERE,
        "CC": f"{HERE}/cc",
        "CXX": f"{HERE}/c++",
        "LDSHARED": f"{HERE}/cc -shared",
        "LDCXXSHARED": f"{HERE}/c++ -shared",
        "CCACHE_DIR": str(cache_root() / "ccache"),
        "CCACHE_CONFIGPATH": f"{HERE}/ccache.conf",
        "CMAKE_GENERATOR": "Ninja",
        "CMAKE_PREFIX_PATH": searched,
        "CMAKE_TOOLCHAIN_FILE": f"{HERE}/toolchain.cmake",
        "FERRULE_PREFIXES": searched,
        "PKG_CONFIG_LIBDIR": ":".join(f"{each}/lib/pkgconfig" for each in prefixes),
        "PKG_CONFIG_ALLOW_CROSS": "1",
        "SOURCE_DATE_EPOCH": str(EPOCH),
        "PYTHONPATH": f"{HERE}/site",
        "PYTHONHASHSEED": "0",
        "PYTHONNOUSERSITE": "1",
        "LC_ALL": "C.UTF-8",
        "TZ": "UTC",
    }
    files.texts["ccache.conf"] = "compiler_check = content\nmax_size = 2G\n"
    if "fortran" in compiler.commands:
        variables |= dict.fromkeys(("FC", "F77", "F90"), f"{HERE}/gfortran")
    if target.is_cross:
        variables |= add_cross_files(files, target, links["uname"])
        if series.endswith("t"):
            # pyo3 would compile for the abi3 of its features, under maturin's free-threaded tag.
            variables["PYO3_CROSS_PYTHON_VERSION"] = series
    if setup.debug:
        # The wheel's binaries are stripped in the end, once their debug files are written.
        files.add_command("strip", [links["true"]])
    if with_rust:
        links |= {name: rust_prefix[0] / "bin" / name for name in rust.PROGRAMS}
        files.texts["rustc-wrapper"] = f"#!/bin/sh\n{rust.rustc_wrapper(source, setup.debug)}"
    folder = files.write(links)
    variables = {name: value.replace(HERE, str(folder)) for name, value in variables.items()}
    if with_rust:
        variables |= cargo_variables(source, project, folder / "rustc", target.triple)
        variables |= _rust_variables(folder, target)
    variables |= setup.variables
    return Toolchain(programs, python / "bin/python", variables, compiler, setup)


def _install_compiler(target: Target, setup: Setup) -> Path:
    """Installs the target's compiler beside the other programs, and returns its folder."""
    if setup.compiler == "gcc":
        install_gcc = partial(gcc.install_gcc, target, setup.gcc_release)
        run_all(install_gcc, install_programs)
        return install_gcc().prefix
    run_all(install_zig, install_programs)
    return build_sysroot(install_programs(), target)


def _add_compilers(files: Launchers, target: Target, series: str, prefixes: list[Path]) -> Compiler:
    """Adds the target's compiler, which it returns, and one for programs that the build runs."""
    setup, host = files.setup, Target(glibc=target.glibc)
    if setup.compiler == "gcc":
        compiler = gcc.gcc_compiler(target, setup)
        for_host = gcc.gcc_compiler(host, Setup()) if target.is_cross else compiler
    else:
        compiler, for_host = (clang_compiler(files.programs, each) for each in (target, host))
    options = []
    if target.is_cross:
        options.append(f"-I{install_python(series, target.arch)}/include/python{series}")
    files.add_compiler("", compiler, options=options, libraries=prefixes, link_last=setup.link_last)
    files.add_compiler("host-", for_host)
    for name, command in compiler.tools.items():
        files.add_command(name, command)
    return compiler


def _add_sysconfig(files: Launchers, series: str) -> None:
    """Shadows the module that holds the interpreter's compiler flags."""
    template = (FILES / "sysconfigdata.py.in").read_text()
    for module in files.python.glob(f"lib/python{series}/_sysconfigdata_*_linux_*.py"):
        files.texts[f"site/{module.name}"] = template.replace("@ORIGINAL@", repr(str(module)))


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
