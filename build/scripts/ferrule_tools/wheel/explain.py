"""Says why a portable build failed, where the cause is one that portability brings."""

import re
from collections.abc import Iterable

LIBTORCH = (
    "The project links libtorch. libtorch passes libstdc++ objects (std::string, std::vector, "
    "exceptions) through its interface, and a static libc++ lays those out differently, so it "
    "cannot serve this project. Reach torch through its Python API or DLPack, or build with GCC "
    "once for each torch version."
)
LIBSTDCXX = (
    "The project shares C++ objects with code that was compiled against libstdc++. A static libc++ "
    "lays them out differently and names them differently, so it cannot serve this project. Build "
    "that code from source within the project, or call it through a C interface."
)

_TORCH = re.compile(
    r"'(torch|ATen|c10)/[^']*' file not found|library -l(torch|c10)|No module named 'torch'"
    r"|provided by \"Torch\"|\blib(torch|c10)\w*\.so"
)
_GNU_CXX = re.compile(
    r"undefined symbol: .*(std::(?!__1)|__gnu_cxx)|'(bits/(?!std)[\w+]+|ext/\w+)\.h' file not found"
    r"|\b_Z\w*(St7__cxx11|St3__1|9__gnu_cxx)|\b_Z(T[VIS])?N?K?S[ts]|libstdc\+\+\.so"
)
_MISSING = {
    r"fatal error: '([^']+)' file not found": "the header {}",
    r"unable to find library -l(\S+)": "the library lib{}",
    r"links this machine's library (\S+)": "the library {}",
    r"CMake Error[^\n]*\n\s+Could NOT find (\w+)": "the package {}",
    r"Could not find a package configuration file provided by \"([^\"]+)\"": "the package {}",
    r"ERROR: (?:Dependency|C\+* (?:shared or static )?library|C\+* header) [\"']([^\"']+)": "{}",
    r"The system library `([^`]+)` required by": "the package {}",
    r"Package '?([\w.+-]+)'?(?:, required by '[^']*',| was)? not found": "the package {}",
}


def explain_cxx(lines: Iterable[str]) -> str:
    text = "\n".join(lines)
    return LIBTORCH if _TORCH.search(text) else LIBSTDCXX if _GNU_CXX.search(text) else ""


def explain_output(output: str) -> str:
    """The next step after a failed build, or nothing."""
    errors = [line for line in output.splitlines() if re.search("(?i)error|provided by", line)]
    if reason := explain_cxx(errors):
        return reason
    for pattern, subject in _MISSING.items():
        if names := re.findall(pattern, output):
            return (
                f"The project needs {subject.format(names[-1])}, and a portable build sees none of "
                "this machine's headers or libraries. Supply it as a static library: pass "
                "`--static` (or list in `static` of [tool.ferrule]) a project, wheel or "
                "requirement that holds its lib*.a and include folder. Or turn on the project's "
                "own bundled copy, with `-C KEY=VALUE`."
            )
    return ""
