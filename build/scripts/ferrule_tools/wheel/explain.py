"""Says why a portable build failed, where the cause is one that portability brings."""

import re
from collections.abc import Iterable

from ferrule_tools.libraries.names import package_for

LIBTORCH = "The project links libtorch. Name the releases to build for, as in `--torch 2.10`."
LIBSTDCXX = (
    "The project shares C++ objects with code that was compiled against libstdc++. Build it with "
    "`--compiler gcc`, and link it as C++ (or with -lstdc++): clang's static libc++ lays those "
    "objects out differently."
)
GCC_ONLY = "The project needs OpenMP or Fortran, which only `--compiler gcc` has."

_TORCH = re.compile(
    r"'(torch|ATen|c10)/[^']*' file not found|error: (torch|ATen|c10)/\S+: No such file"
    r"|(library|find) -l(torch|c10)|No module named 'torch'"
    r"|provided by \"Torch\"|\blib(torch|c10)\w*\.so"
)
_GNU_CXX = re.compile(
    r"undefined symbol: .*(std::(?!__1)|__gnu_cxx)|'(bits/(?!std)[\w+]+|ext/\w+)\.h' file not found"
    r"|\b_Z\w*(St7__cxx11|St3__1|9__gnu_cxx)|\b_Z(T[VIS])?N?K?S[ts]|libstdc\+\+\.so"
)
_OPENMP_OR_FORTRAN = re.compile(
    r"'omp\.h' file not found|library -l(g?omp|gfortran)|Could NOT find OpenMP"
    r"|No CMAKE_Fortran_COMPILER|Unknown compiler\(s\): .*gfortran|Dependency .openmp. not found"
    r"|gfortran'?: (not found|No such)|No such file or directory: 'gfortran'"
)
# What clang's sysroot and libraries have, and GCC's may not: newer Linux and glibc, and LLVM's own.
_CLANG_MAY_HAVE = re.compile(
    r"(linux|asm|asm-generic|sys|bits|drm|rdma|sound|misc)/.*|c\+\+.*|unwind|__\w+"
    r"|(threads|stdbit|crypt|proc_service|\w*intrin|arm_\w+)\.h"
)
_PROGRAM = "the program {}"
_MISSING = {
    r"fatal error: (\S+): No such file or directory": "the header {}",
    r"cannot find -l([^\s:]+)": "the library lib{}",
    r"fatal error: '([^']+)' file not found": "the header {}",
    r"unable to find library -l(\S+)": "the library lib{}",
    r"links this machine's library (\S+)": "the library {}",
    r"CMake Error[^\n]*\n\s+Could NOT find (\w+)": "the package {}",
    r"Could not find a package configuration file provided by \"([^\"]+)\"": "the package {}",
    r"ERROR: (?:Dependency|C\+* (?:shared or static )?library|C\+* header) [\"']([^\"']+)": "{}",
    r"The system library `([^`]+)` required by": "the package {}",
    r"\b((?!pkg-)\w[\w.-]*[-_]config)(?:: (?:command )?|'? (?:executable )?)not found": _PROGRAM,
    r"No such file or directory: '((?!pkg-)\w[\w.-]*[-_]config)'": _PROGRAM,
    r"Package '?([\w.+-]+)'?(?:, required by '[^']*',| was)? not found": "the package {}",
}


def explain_cxx(lines: Iterable[str]) -> str:
    """The advice for symbols or errors that show a clash of C++ libraries, or nothing."""
    text = "\n".join(lines)
    return LIBTORCH if _TORCH.search(text) else LIBSTDCXX if _GNU_CXX.search(text) else ""


def needs_gcc(output: str) -> bool:
    return bool(_OPENMP_OR_FORTRAN.search(output))


def missing_from_both_compilers(output: str) -> bool:
    """Whether the build stopped for want of a library, which no compiler brings."""
    found = (re.findall(pattern, output) for pattern in _MISSING)
    names = next((names for names in found if names), None)
    return bool(_TORCH.search(output) or (names and not _CLANG_MAY_HAVE.fullmatch(names[-1])))


def explain_output(output: str) -> str:
    """The next step after a failed build, or nothing."""
    errors = [line for line in output.splitlines() if re.search("(?i)error|provided by", line)]
    if reason := explain_cxx(errors):
        return reason
    if needs_gcc(output):
        return GCC_ONLY
    for pattern, subject in _MISSING.items():
        if names := re.findall(pattern, output):
            package = package_for(names[-1])
            supply = (
                f"Add `--library {package}`, which takes it from conda-forge"
                if package
                else "Add `--library NAME`, with the conda-forge package or the prefix that has it"
            )
            return (
                f"The project needs {subject.format(names[-1])}, and a portable build sees none of "
                f"this machine's headers or libraries. {supply}. Or name a wheel of its static "
                "archives with `--static`, or turn on the project's own copy with `-C KEY=VALUE`."
            )
    return ""
