"""Finds what a build that succeeded has left out of its wheel.

Many projects catch a failure and go on with less. The evidence is the build's log, the compiler
and pkg-config calls that failed (which a project often runs with their output hidden), and the
wheel itself.
"""

import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from ferrule_tools.wheel.explain import explain_output
from ferrule_tools.wheel.loss import Loss
from ferrule_tools.wheel.project import Project
from ferrule_tools.wheel.variables import build_scripts

LOG = "build.log"
PROBES = "probes.log"
"""Beside a wheel in the cache: the backend's output, and the calls that failed."""

_NATIVE = (b"\x7fELF", b"!<arch>\n")
_OPENMP_CODE = (b"GOMP_", b"__kmpc_", b"omp_get_")
_CUDA_CODE = (b".nv_fatbin", b"nvFatBinSegment")

_EXTENSION = re.compile(
    r"""building (?:extension )?['"]([\w.]+)['"] (?:extension|failed)"""
    r"|optional Rust extension ([\w.]+) failed"
)
# How build scripts word it, after the name of what they looked for.
_ABSENT = (
    r" (?:\w+ )?(?:(?:is|was|were) )?(?:not (?:found|available|detected)|unavailable|missing)\b"
)
_OPENMP_FAILED = re.compile(
    r"^failed: .*-[fq]?openmp\b|omp\.h(: No such|' file not)|Could NOT find OpenMP"
    rf"|dependency OpenMP.* found: NO|\bOpenMP{_ABSENT}|(without|does not support) OpenMP",
    re.IGNORECASE | re.MULTILINE,
)
_OPENMP_FOUND = re.compile(r"Found OpenMP|dependency OpenMP.* found: YES")
_CUDA_FAILED = re.compile(
    r"CUDA compiler - NOTFOUND|Could NOT find CUDA|(Program nvcc|dependency cuda.*) found: NO"
    rf"|\b(CUDA|nvcc){_ABSENT}|(building|compiling) without CUDA"
    r"|nvcc: (command )?not found|cuda\w*\.h(: No such|' file not)",
    re.IGNORECASE,
)
_ASKS_FOR_CUDA = re.compile(r"nvcc|CUDA_(HOME|PATH)|CUDAExtension|cuda\.is_available")
# Each gives the name that was looked for, with the words for its kind.
_PROBES = {
    # With a line number: without one, it is a source file that is missing.
    r"\d: fatal error: (?:([^\s:']+): No such file|'([^']+)' file not found)": "the header {}",
    r'Has header "([^"]+)".*: NO': "the header {}",
    r"(?:cannot find|unable to find library) -l([\w.+-]+)": "the library lib{}",
    r"Could NOT find (\w+)|package configuration file provided by \"([^\"]+)\"": "the package {}",
    r"(?:[Dd]ependency|Library) ([\w.+-]+)(?: for \w+ machine)? found: NO": "the package {}",
    r"Package '?([\w.+-]+)'?(?:, required by '[^']*',| was)? not found": "the package {}",
    r"\b(\w[\w.-]*[-_]config)(?:: (?:command )?not found|'? (?:executable )?not found)"
    r"|No such file or directory: '(\w[\w.-]*[-_]config)'": "the program {}",
    rf"(?i)\b(\w[\w.+-]*){_ABSENT}\W+(?:\w+ ){{0,3}}(?:disabl|skipp|without|falling back)"
    r"|\b(?:building|compiling|continuing) without (\w[\w+-]*) support"
    r"|\b(\w[\w+-]*)(?: \([^)]*\))? support (?:is )?not available": "{}",
}
# What a portability check looks for: the parts of other systems, CPUs and compilers, and tools
# that add nothing to a wheel. No Linux build has the former, so their absence is no loss.
_NOT_A_LIBRARY = re.compile(
    r"(sys|machine|mach|mach-o|linux|asm|net|netinet6?|arpa|minix|vm|os|libkern|uvm|bits|tr1|"
    r"experimental|Core\w+|Accelerate|vecLib|CommonCrypto|Security|dispatch|kernel|valgrind)/.*"
    r"|(windows|win\w+|ws2\w+|w\w*crypt|bcrypt|io|direct|process|conio|crtdbg|crtdefs|share|"
    r"basetsd|\w*intrin|arm_\w+|altivec|riscv_\w+|cpuid|wasm_\w+|ac_nonexistent|ieeefp|xlocale|"
    r"port|procfs|libproc|kstat|OS|TargetConditionals|Availability\w*|crt_externs|libutil|util|"
    r"stropts|sockio|ndir|nlist|standards|floatingpoint|sunmath|copyfile|pthread_np|threads|"
    r"stdbit|stdckdint|\w*conftest\w*|dl|dld|vfork|unix|libc|osreldate|alloc|mem|fp_class)\.h"
    r"|socket|nsl|nsl_s|network|ws2_32|wsock32|iphlpapi|dld|svld|pthreads|c_r|posix4|gen|kstat|"
    r"sendfile|kvm|xnet|inet|execinfo|log|mingw\w*|cposix|bsd|intl"
    # glibc's own are missed only by libtool's test of whether `-static` works.
    r"|c|pthread"
    r"|Git|Doxygen|Sphinx|AsciiDoc|PkgConfig|Python\w*|Perl|LATEX|ClangFormat|Valgrind|GTest|"
    r"Catch2|ccache|(pkg|llvm|python[\d.]*|pybind11|numpy)-config|threads|appleframeworks",
    re.IGNORECASE,
)
_FOUND = re.compile(r"(?:[Dd]ependency|Library) (\S+).* found: YES|-- Found (\w+):")
_OWN_RULE = re.compile(r"(?i)g?omp(\.h)?|iomp5|OpenMP\w*|nvcc|CUDA\w*(\.h)?")
_LIBRARY_FIX = "If the wheel should use it, supply it with --library."
_EPOCH_DATE = re.compile(r"(?<!\d)(19800101|1980\.1)")
_ERROR = re.compile(r"^.*\berror(\[\w+\])?: .*$", re.MULTILINE)


@dataclass(frozen=True)
class _Contents:
    """Of a wheel: its members' names, and what kinds of native code it has."""

    names: list[str]
    native: bool
    openmp: bool
    cuda: bool


def find_losses(wheel: Path, project: Project) -> list[Loss]:
    """What the build meant to put into the wheel, or looked for, and went on without.

    Args:
        wheel: In the cache, beside the logs of its build.
        project: What it was built from.

    Returns:
        Every loss, whether or not the project's `allow` accepts it.
    """
    text = "\n".join(
        log.read_text("utf-8", "replace") for log in map(wheel.with_name, (LOG, PROBES))
    )
    contents = _read(wheel)
    losses = [*_extensions(text, contents), *_features(text, contents, project), *_probes(text)]
    if _EPOCH_DATE.search(version := wheel.name.split("-")[1]):
        message = f"The version {version} holds the fixed date that makes builds reproducible."
        fix = "For today's date, add --env SOURCE_DATE_EPOCH=$(date +%s)."
        losses.append(Loss("version", version, message, fix))
    if not contents.native and not wheel.name.endswith("-any.whl"):
        message = f"{wheel.name} is tagged for a platform, but holds no native code."
        fix = explain_output(text) or "Find in the log why the project fell back to pure Python."
        losses.insert(0, Loss("binary", wheel.name, message, fix))
    return list({(loss.rule, loss.name): loss for loss in losses}.values())


def is_allowed(loss: Loss, project: Project) -> bool:
    """Whether an entry of the project's `allow` accepts this loss."""
    return any(
        entry.rule == loss.rule and fnmatchcase(loss.name, entry.file)
        for entry in project.config.allow
    )


def _read(wheel: Path) -> _Contents:
    native = openmp = cuda = False
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            with archive.open(member) as stream:
                if not (data := stream.read(8)).startswith(_NATIVE):
                    continue
                native = True
                while more := stream.read(1 << 20):
                    data = data[-32:] + more
                    openmp = openmp or any(mark in data for mark in _OPENMP_CODE)
                    cuda = cuda or any(mark in data for mark in _CUDA_CODE)
        return _Contents(archive.namelist(), native, openmp, cuda)


def _extensions(text: str, contents: _Contents) -> Iterator[Loss]:
    """setuptools announces each extension that it starts on, however the project handles errors."""
    # By the last part alone: a project may move a module, and `ext_package` is not in the log.
    built = {
        re.sub(r"^lib|(\.|-[0-9a-f]{8}\.).*", "", Path(name).name)
        for name in contents.names
        if re.search(r"\.so($|\.)", name)
    }
    starts = list(_EXTENSION.finditer(text))
    for index, match in enumerate(starts):
        name = match[1] or match[2]
        if name.rpartition(".")[2].removeprefix("lib") in built:
            continue
        first = next(each for each in starts if name in each.groups())
        later = (each.start() for each in starts[index:] if name not in each.groups())
        own = text[first.start() : next(later, len(text))]
        if error := _ERROR.search(own):
            cause = f"did not compile ({error[0].strip()[-200:]})"
        elif re.search(r"(?i)\bfail|\berror", own):
            cause = "did not compile"
        else:
            continue  # It was built, for the build's own use or under another name.
        yield Loss(
            "extension",
            name,
            f"The extension {name} {cause}, and the project went on without it.",
            explain_output(own) or "Mend the error, which the log shows in full.",
        )


def _features(text: str, contents: _Contents, project: Project) -> Iterator[Loss]:
    """A project may try several ways, so a failed probe counts only if the wheel lacks the code."""
    if not contents.openmp and _OPENMP_FAILED.search(text) and not _OPENMP_FOUND.search(text):
        yield Loss(
            "probe",
            "OpenMP",
            "The build's test for OpenMP failed, so the wheel's code runs on one thread.",
            "Build with --compiler gcc, which has OpenMP. If that is in use, see why the test "
            f"failed in {PROBES}, beside the log.",
        )
    if not contents.cuda and (_CUDA_FAILED.search(text) or _skipped_kernels(contents, project)):
        yield Loss(
            "probe",
            "CUDA",
            "The build looks for CUDA, and the wheel has no GPU code.",
            "To compile the kernels, add --cuda with a version, such as --cuda 12.9, or `auto` "
            'with --torch. For a CPU wheel, `allow` the rule "probe" for the file "CUDA".',
        )


def _skipped_kernels(contents: _Contents, project: Project) -> bool:
    """A script that finds no nvcc on the PATH runs nothing and may print nothing."""
    shipped = {Path(name).name for name in contents.names}
    kernels = {Path(name).name for name in project.snapshot.files if name.endswith(".cu")}
    scripts = (text for _, text in build_scripts(project))
    return bool(kernels - shipped) and any(map(_ASKS_FOR_CUDA.search, scripts))


def _library(name: str) -> str:
    """One word for a library's header, package and file."""
    return re.sub(r"^lib|\.h$", "", name.lower())


def _probes(text: str) -> Iterator[Loss]:
    # CMake and meson try several ways to find one thing, and only their verdict counts.
    settled = {_library(match[1] or match[2]) for match in _FOUND.finditer(text)}
    for pattern, subject in _PROBES.items():
        for match in re.finditer(pattern, text):
            name = match[match.lastindex or 0]
            if _NOT_A_LIBRARY.fullmatch(name) or _OWN_RULE.fullmatch(name):
                continue
            if _library(name) in settled:
                continue
            settled.add(_library(name))
            start, end = text.rfind("\n", 0, match.start()) + 1, text.find("\n", match.end())
            yield Loss(
                "probe",
                name,
                f"The build looked for {subject.format(name)}, and went on without it.",
                explain_output(text[start : end if end > 0 else None]) or _LIBRARY_FIX,
            )
