"""The rules about libraries and symbols: can the loader find everything that a file asks for?"""

import re
from collections import defaultdict
from collections.abc import Iterator

from ferrule_tools.audit.binary import PREFIX, SITE, Binary
from ferrule_tools.audit.loader import Load, from_origin
from ferrule_tools.audit.policy import Platform, Version, dotted, glibc_release, glibc_symbols
from ferrule_tools.audit.report import Finding, Severity, some
from ferrule_tools.audit.subject import Subject

_ALLOW = "allow the finding in [tool.ferrule], with the reason"
_ADVICE = (
    (r"libpython", "Do not link libpython: the interpreter has its symbols, and may be static."),
    (
        r"lib(torch|c10|shm)",
        f"Reach torch through its Python API; or, for a torch extension, pin torch and {_ALLOW}.",
    ),
    (r"lib(cuda|nvidia-ml)\.", "Load the driver with dlopen on first use."),
    (r"libc\.(so|musl)", "Build against the C library that the tag names, or change the tag."),
    (
        r"",
        "Link it statically or bundle it (`auditwheel repair`). "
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


def needed(subject: Subject) -> Iterator[Finding]:
    """A library that is neither in the wheel nor on every machine with the tag."""
    yield from _loaders(subject)
    absent: dict[Binary, dict[str, None]] = defaultdict(dict)
    astray: dict[Binary, dict[str, bool]] = defaultdict(dict)
    reached = {b for load in subject.loads for b in load.binaries[1:]}
    for load in subject.loads:
        for binary, name in load.outside:
            if subject.platform.has_library(name):
                continue
            if name not in subject.bundled:
                absent[binary][name] = None
                continue
            # The loader also takes a library that is already loaded, wherever it came from.
            rescued = subject.contents.preloads or subject.bundled[name] in reached
            fatal = load.root.is_extension and not rescued
            astray[binary][name] = astray[binary].get(name, False) or fatal
    for binary, wanted in absent.items():
        names = tuple(wanted)
        fixes = (next(fix for like, fix in _ADVICE if re.match(like, name)) for name in names)
        message = (
            f"needs {some(names, 6)}, which neither the wheel nor {subject.platform.tag} "
            "provides: it fails to load on a machine that lacks one"
        )
        yield Finding(
            "needed", "error", binary.name, message, " ".join(dict.fromkeys(fixes)), names
        )
    for binary, fatality in astray.items():
        yield Finding(
            "needed",
            "error" if any(fatality.values()) else "warning",
            binary.name,
            f"needs {some(tuple(fatality))}, in the wheel but not on this file's search path: "
            "it fails to load unless something else has loaded that first",
            "Add the library's folder to the file's RUNPATH, starting at $ORIGIN.",
            tuple(fatality),
        )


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
            f"uses {some(names, 6)}, newer than {platform.tag} allows: it fails to load on {where}",
            f"Build with `ferrule-tools wheel --glibc {dotted(platform.version)}`, "
            "or give the wheel a newer tag.",
            tuple(names),
        )


def undefined(subject: Subject) -> Iterator[Finding]:
    """A strong symbol with no version, and so no library's promise, that nothing provides.

    Linkers let these through in a shared library. It is how a function from a newer glibc gets
    into a file built against an older one, and a check of symbol versions does not see it.
    """
    missing: dict[tuple[Binary, bool], set[str]] = defaultdict(set)
    for load in subject.loads:
        scope = _scope(load, subject)
        provided = set().union(*(subject.offers[binary] for binary in scope))
        outside = {name for binary in scope for name in binary.needed} & subject.outside
        for binary in load.binaries:
            for name in subject.unversioned[binary] - provided:
                if not _may_provide(outside, name, subject.platform):
                    shared = subject.contents.loads_globally or not load.root.is_extension
                    missing[binary, shared and name in subject.offered].add(name)
    for (binary, nearby), names in missing.items():
        yield _undefined_finding(binary, sorted(names), nearby, subject.platform)


def _scope(load: Load, subject: Subject) -> list[Binary]:
    """The load's files, and the bundled ones that it cannot find, which `needed` reports."""
    scope, seen = list(load.binaries), set(load.binaries)
    for binary in scope:
        for name in binary.needed:
            if (library := subject.bundled.get(name)) and library not in seen:
                seen.add(library)
                scope.append(library)
    return scope


def _may_provide(libraries: set[str], name: str, platform: Platform) -> bool:
    if name in glibc_symbols():
        return platform.musl or glibc_symbols()[name] <= (platform.version or (99,))
    return any(
        not platform.has_library(library)  # its symbols are unknown, and `needed` reports it
        or (
            library in _NAMING
            and re.match(_NAMING[library], name)
            and not platform.lacks_symbol(library, name)
        )
        for library in libraries
    )


def _undefined_finding(
    binary: Binary, names: list[str], nearby: bool, platform: Platform
) -> Finding:
    known = glibc_symbols()
    names.sort(key=lambda name: name not in known)
    shown = some([f"{n} (glibc {dotted(known[n])})" if n in known else n for n in names], 6)
    fix = "Link the library that defines it."
    if names[0] in known:
        fix += " For a newer glibc function, make the system call directly or declare it weak."
    if nearby:
        why = "which only a file that it does not link defines: it loads only after that one"
    else:
        why = f"which nothing on a {platform.tag} machine provides: it fails to load there"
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
    releases = [
        glibc_release(version)
        for binary in subject.binaries
        for _, version in subject.system_versions(binary)
    ]
    if not subject.platform.musl:
        unbound = set().union(*subject.unversioned.values()) - subject.offered
        releases += [glibc_symbols().get(name) for name in unbound]
    return max(filter(None, releases), default=None)
