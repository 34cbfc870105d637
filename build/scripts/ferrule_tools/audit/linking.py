"""The rules about libraries and symbols: can the loader find everything that a file asks for?"""

import re
from collections import defaultdict
from collections.abc import Iterator

from ferrule_tools.audit import torch_abi, torch_rule, torch_verdict
from ferrule_tools.audit.binary import PREFIX, SITE, Binary
from ferrule_tools.audit.demangle import demangled, some_symbols
from ferrule_tools.audit.loader import from_origin
from ferrule_tools.audit.policy import Platform, Version, dotted, glibc_release, glibc_symbols
from ferrule_tools.audit.report import Finding, Severity, some
from ferrule_tools.audit.subject import Subject

_ALLOW = "allow the finding in [tool.ferrule], with the reason"
_DOES_NOT_LOAD = "it fails to load unless something else has loaded that first"
_DOES_NOT_START = "it does not start unless LD_LIBRARY_PATH names that folder"
_ADVICE = (
    (r"libpython", "Do not link libpython: the interpreter has its symbols, and may be static."),
    (r"lib(cuda|nvidia-ml)\.", "Load the driver with dlopen on first use."),
    (r"libc\.(so|musl)", "Build against the C library that the tag names, or change the tag."),
    (
        r"",
        "Link any other library statically, or bundle it (`auditwheel repair`). "
        f"If a dependency of the wheel supplies it, {_ALLOW}.",
    ),
)
# Only glibc's symbols are listed one by one. The other libraries that a tag allows are known by
# how they name things.
_NAMING = {
    "libstdc++.so.6": (
        r"_Z(T[VISTC]|Th.*?_|Tv.*?_.*?_|GTt|GV)?N?K?(S[tsabiod]|\d+__gnu_|10__cxxabiv1)"
        r"|_Z(n[wa]|d[la]|T[IS]P?K?[a-zD]\w?$)|__(cxa|gxx|dynamic_cast|once_proxy)"
        r"|_Unwind_|__\w+[dstx][icf]\d?$"
    ),
    "libgcc_s.so.1": r"_Unwind_|__\w+[dstx][icf]\d?$|__(gcc|emutls|aeabi|(de)?register_frame)",
    "libatomic.so.1": r"__atomic_|atomic_",
    "libz.so.1": r"(in|de)flate|gz|crc32|adler32|(un)?compress|zlib|zError|get_crc_table",
    "libexpat.so.1": r"XML_",
    "libGL.so.1": r"gl[A-Z]",
    "libX11.so.6": r"_?X",
    "libXext.so.6": r"_?X|DPMS",
    "libXrender.so.1": r"_?X",
    "libICE.so.6": r"_?Ice",
    "libSM.so.6": r"_?(Sm|Ice)",
    "libglib-2.0.so.0": r"g_|glib_",
    "libgobject-2.0.so.0": r"g_|glib_",
    "libgthread-2.0.so.0": r"g_|glib_",
    "libmvec.so.1": r"_ZGV",
    "libnsl.so.1": r"yp|nis_|xdr_",
}
# CPython links these, so an extension finds them loaded.
_PYTHON_LINKS = frozenset({"libm.so.6", "libpthread.so.0", "libdl.so.2", "libutil.so.1"})
# From GCC 13 on, <iostream> imports this. A link against an older libstdc++ leaves it unversioned.
_IOS_INIT = "_ZSt21ios_base_library_initv"


def needed(subject: Subject) -> Iterator[Finding]:
    """A library that is neither in the wheel nor on every machine with the tag."""
    yield from _loaders(subject)
    absent: dict[Binary, dict[str, None]] = defaultdict(dict)
    astray: dict[Binary, dict[str, bool]] = defaultdict(dict)
    reached = {b for load in subject.loads for b in load.binaries[1:]}
    for load in subject.loads:
        for binary, name in load.outside:
            if subject.platform.has_library(name) or subject.comes_with_torch(name):
                continue
            if name not in subject.bundled:
                absent[binary][name] = None
                continue
            # The loader also takes a library that is already loaded, wherever it came from.
            rescued = subject.contents.preloads or subject.bundled[name] in reached
            fatal = load.root.is_extension and not rescued
            if load.root.is_program:  # it starts in a process of its own, where nothing is loaded
                fatal = not subject.contents.sets_search_path
            astray[binary][name] = astray[binary].get(name, False) or fatal
    machines = subject.platform.tag if subject.platform.cpu else "every machine"
    for binary, wanted in absent.items():
        names = tuple(wanted)
        fixes = (_advice(name, subject) for name in names)
        message = (
            f"needs {some(names, 6)}, which neither the wheel nor {machines} "
            "provides: it fails to load on a machine that lacks one"
        )
        yield Finding(
            "needed", "error", binary.name, message, "\n".join(dict.fromkeys(fixes)), names
        )
    for binary, fatality in astray.items():
        yield Finding(
            "needed",
            "error" if any(fatality.values()) else "warning",
            binary.name,
            f"needs {some(tuple(fatality))}, in the wheel but not on this file's search path: "
            + (_DOES_NOT_START if binary.is_program else _DOES_NOT_LOAD),
            "Add the library's folder to the file's RUNPATH, starting at $ORIGIN.",
            tuple(fatality),
        )


def _advice(library: str, subject: Subject) -> str:
    if subject.torch and torch_abi.comes_with_torch(library):
        advice = torch_rule.advice(subject.torch)
        return f"A torch extension gets torch's and NVIDIA's libraries from torch. {advice}"
    return next(fix for like, fix in _ADVICE if re.match(like, library))


def _loaders(subject: Subject) -> Iterator[Finding]:
    for binary in subject.binaries:
        if binary.interpreter and not subject.platform.has_loader(binary.interpreter):
            yield Finding(
                "needed",
                "error",
                binary.name,
                f"is started by {some([binary.interpreter])}, which {subject.platform.tag} does "
                'not provide: running it fails with "No such file or directory"',
                "Link it statically, or name the system's loader (`patchelf --set-interpreter`).",
                (binary.interpreter,),
            )


def glibc(subject: Subject) -> Iterator[Finding]:
    """A symbol of glibc, libstdc++, libgcc or zlib that is newer than the tag."""
    platform = subject.platform
    yield from _asked_of_libc(subject)
    for binary in subject.binaries:
        late = [
            (lib, v) for lib, v in subject.system_versions(binary) if not platform.has_version(v)
        ]
        late.sort(key=lambda need: (glibc_release(need[1]) or (), need[1]), reverse=True)
        users = defaultdict(list)
        for symbol in binary.imports:
            users[symbol.library, symbol.version].append(f"{symbol.name}@{symbol.version}")
        names = [name for need in late for name in sorted(users[need]) or [need[1]]]
        names += [
            f"{s.name}@{s.version}"
            for s in binary.required
            if s.library in subject.outside
            and (s.library, s.version) not in late
            and platform.lacks_symbol(s.library, s.name)
        ]
        if not names or platform.version is None:
            continue
        floor = max((glibc_release(version) or () for _, version in late), default=())
        where = f"glibc older than {dotted(floor)}" if floor else "the oldest such machines"
        yield Finding(
            "glibc",
            "error",
            binary.name,
            f"uses {some_symbols(names, 4)}, newer than {platform.tag} allows: "
            f"it fails to load on {where}",
            _build_for(platform.version, subject),
            tuple(names),
        )


def _build_for(version: Version, subject: Subject) -> str:
    option, oldest = f"--glibc {dotted(version)}", (2, 17)
    if subject.torch:
        option, oldest = "--torch RELEASE", (2, 28)
    if version < oldest:
        return "Give the wheel a newer tag."
    return f"Build with `ferrule-tools wheel {option}`, or give the wheel a newer tag."


def _asked_of_libc(subject: Subject) -> Iterator[Finding]:
    """A symbol whose version is old enough, but which was in another library at that time."""
    platform = subject.platform
    for binary in subject.binaries:
        homes = {
            f"{s.name}@{s.version}": home
            for s in binary.required
            if s.library == "libc.so.6" and s.version and platform.has_version(s.version)
            if (home := platform.home_of(s.name))
        }
        if homes:
            libraries = some(sorted(set(homes.values())))
            yield Finding(
                "glibc",
                "warning",
                binary.name,
                f"asks libc.so.6 for {some(sorted(homes), 6)}, which the oldest {platform.tag} "
                f"machines have only in {libraries}: it loads there only if that is searched first",
                "Link against that release of glibc itself, as `ferrule-tools wheel` does.",
                tuple(sorted(homes)),
            )


def undefined(subject: Subject) -> Iterator[Finding]:
    """A strong symbol with no version, and so no library's promise, that nothing provides.

    Linkers let these through in a shared library. It is how a function from a newer glibc gets
    into a file built against an older one, and a check of symbol versions does not see it.
    """
    missing: dict[tuple[Binary, bool], set[str]] = defaultdict(set)
    for load in subject.loads:
        scope = subject.scope(load)
        provided = set().union(*(subject.offers[binary] for binary in scope))
        outside = {name for binary in scope for name in binary.needed} & subject.outside
        for binary in load.binaries:
            for name in subject.unversioned[binary] - provided:
                if not _may_provide(outside, name, subject.platform):
                    shared = subject.contents.loads_globally or not load.root.is_extension
                    shared = shared and not load.root.is_program
                    missing[binary, shared and name in subject.offered].add(name)
    for (binary, nearby), names in missing.items():
        yield _undefined_finding(binary, sorted(names), nearby, subject.platform)


def _may_provide(libraries: set[str], name: str, platform: Platform) -> bool:
    if name in glibc_symbols():
        return platform.musl or _glibc_fault(name, libraries, platform) is None
    if name == _IOS_INIT and not platform.has_version("GLIBCXX_3.4.32"):
        return False
    torch = set(filter(torch_abi.is_torch_library, libraries))
    if torch and torch_verdict.may_provide(torch, name):
        return True
    if name.startswith("_Z"):  # CUDA's runtime and OpenMP's have no C++ symbols
        libraries = {n for n in libraries if not torch_abi.cuda_major([n])} - {torch_abi.OPENMP}
    if torch:
        libraries = (libraries - torch) | {"libstdc++.so.6"}
    return any(
        not platform.has_library(library)  # its symbols are unknown, and `needed` reports it
        or (
            library in _NAMING
            and re.match(_NAMING[library], name)
            and not platform.lacks_symbol(library, name)
        )
        for library in libraries
    )


def _glibc_fault(name: str, libraries: set[str], platform: Platform) -> str | None:
    """Why an unversioned reference to one of glibc's symbols does not bind on every machine."""
    if (release := glibc_symbols()[name]) > (platform.version or (99,)):
        return f"glibc {dotted(release)}"
    if platform.has_retired(name):
        return "retired from glibc"
    home = platform.home_of(name)
    # A library from outside the policy may load that one in its turn.
    if home and home not in libraries | _PYTHON_LINKS and all(map(platform.has_library, libraries)):
        return f"in {home}, which is not linked"
    return None


def _undefined_finding(
    binary: Binary, names: list[str], nearby: bool, platform: Platform
) -> Finding:
    known = glibc_symbols()
    names.sort(key=lambda name: name not in known)
    faults = {name: _glibc_fault(name, set(), platform) for name in names if name in known}
    spelled = [f"{n} ({faults[n]})" if faults.get(n) else demangled(n) for n in names[:6]]
    shown = some(spelled + names[6:], 6)
    fix = "Link the library that defines it."
    if platform.has_retired(names[0]):
        fix = "Link with -lm and -lpthread, so that the reference names a version."
    elif names[0] in known and known[names[0]] > (platform.version or (99,)):
        fix += " For a newer glibc function, make the system call directly or declare it weak."
    if any(map(torch_abi.is_torch_symbol, names)):
        fix += " Tensors cross into Python through libtorch_python; the rest comes with libtorch."
    if nearby:
        why = "which only a file that it does not link defines: it loads only after that one"
    else:
        why = f"which nothing provides on some {platform.tag} machines: it fails to load there"
    # glibc's list only approximates musl's.
    severity: Severity = "warning" if nearby or platform.musl else "error"
    return Finding("undefined", severity, binary.name, f"uses {shown}, {why}", fix, tuple(names))


def rpath(subject: Subject) -> Iterator[Finding]:
    """A search path that the wheel does not control: whoever can write there can run code."""
    for binary in subject.binaries:
        bound = SITE if binary.place.startswith(f"{SITE}/") else PREFIX
        entries = tuple(
            entry or "."  # an empty entry means the working directory
            for entry in dict.fromkeys(binary.runpath + binary.rpath)
            if not f"{from_origin(binary, entry)}/".startswith(f"{bound}/")
        )
        if entries:
            yield Finding(
                "rpath",
                "error",
                binary.name,
                f"searches {some(entries, 3)} for libraries, outside site-packages: "
                "on any machine, a file put there is loaded instead of the real one",
                "Keep only entries that start at $ORIGIN and stay in site-packages "
                "(`patchelf --set-rpath`, or CMAKE_INSTALL_RPATH).",
                entries,
            )


def lowest_glibc(subject: Subject) -> Version | None:
    """The oldest glibc that has every symbol in use, or None if the wheel uses none."""
    releases = [
        glibc_release(version)
        for binary in subject.binaries
        for _, version in subject.system_versions(binary)
    ]
    if not subject.platform.musl:
        unbound = set().union(*subject.unversioned.values()) - subject.offered
        releases += [glibc_symbols().get(name) for name in unbound]
    return max(filter(None, releases), default=None)
