"""The rules about a file's own shape: its CPU, stack, TLS, pages, exports and leftovers."""

import re
from collections.abc import Iterator

from ferrule_tools.audit.binary import Sample
from ferrule_tools.audit.demangle import some_symbols
from ferrule_tools.audit.report import Finding, some
from ferrule_tools.audit.subject import Subject
from ferrule_tools.elf import KNOWN_CPUS

# Where glibc takes a library with no PT_GNU_STACK to want an executable stack.
_EXECUTABLE_BY_DEFAULT = frozenset({"x86_64", "i686", "armv7l", "s390x"})
_LARGE_PAGE = 1 << 16
_LARGE_PAGE_CPUS = frozenset({"aarch64", "ppc64le"})
_CXX_RUNTIME = re.compile(r"lib(stdc\+\+|c\+\+|gcc_s|unwind)")


def machine(subject: Subject) -> Iterator[Finding]:
    """A file for a CPU that the tag does not name."""
    platform, binaries = subject.platform, subject.contents.binaries
    wanted = {name for binary in subject.binaries for name in binary.needed} - set(subject.bundled)
    # Debuggers and the like carry a helper for each CPU, and choose one at run time.
    chooses = len({binary.cpu for binary in binaries}) > 1 and bool(subject.binaries)
    natives = {binary.basename.partition(".")[0] for binary in subject.binaries if platform.cpu}
    for binary in binaries:
        if binary.cpu == platform.cpu or not {binary.cpu, platform.cpu or "x86_64"} & KNOWN_CPUS:
            continue
        sole_module = binary.is_extension and binary.basename.partition(".")[0] not in natives
        spare = chooses and not sole_module and binary.basename not in wanted
        yield Finding(
            "machine",
            "warning" if spare else "error",
            binary.name,
            f"is built for {binary.cpu}, but the tag is {platform.tag}: "
            f"it fails to load on {platform.cpu or 'any other CPU'}",
            "Build for the CPU that the tag names, or correct the tag.",
            (binary.cpu,),
        )
    for binary in subject.binaries:
        if binary.x86_level > 1:
            level = f"x86-64-v{binary.x86_level}"
            yield Finding(
                "machine",
                "error",
                binary.name,
                f"needs {level}, but {platform.tag} admits any x86-64: "
                "it fails to load, or crashes, on older CPUs and on some virtual machines",
                "Compile with -march=x86-64, and choose faster code at run time.",
                (level,),
            )
    for name, why in subject.contents.unreadable.items():
        message = f"starts like an ELF file but was not audited: {why}"
        yield Finding("machine", "warning", name, message, "Unless it is data, build it again.")


def execstack(subject: Subject) -> Iterator[Finding]:
    """An executable stack. From 2.41 on, glibc's dlopen refuses to make one."""
    for binary in subject.binaries:
        if any(stack.executable for stack in binary.stacks):
            how = "asks for an executable stack (PT_GNU_STACK)"
        elif not (binary.stacks or binary.is_program) and binary.cpu in _EXECUTABLE_BY_DEFAULT:
            how = "has no PT_GNU_STACK header, which asks for an executable stack"
        else:
            continue
        loads = binary.is_program or subject.platform.musl
        effect = "that eases exploits" if loads else "glibc 2.41 and later refuse to load it"
        yield Finding(
            "execstack",
            "warning" if loads else "error",
            binary.name,
            f"{how}: {effect}",
            "Link with -Wl,-z,noexecstack, and give assembly files a .note.GNU-stack section.",
        )


def static_tls(subject: Subject) -> Iterator[Finding]:
    """Initial-exec TLS, which comes from a reserve of under 2 KiB shared by the whole process."""
    for binary in subject.libraries:
        if binary.static_tls:
            yield Finding(
                "static-tls",
                "warning",
                binary.name,
                "uses initial-exec TLS: after other such libraries, dlopen can fail with "
                '"cannot allocate memory in static TLS block"',
                "Compile with -ftls-model=global-dynamic, and drop tls_model attributes.",
            )


def page_size(subject: Subject) -> Iterator[Finding]:
    """Segments that a kernel with 64 KiB pages cannot map, as on RHEL 8 and Grace Hopper."""
    for binary in subject.binaries:
        if binary.cpu not in _LARGE_PAGE_CPUS:
            continue
        for segment in binary.loads:
            if segment.align % _LARGE_PAGE or (segment.address - segment.offset) % _LARGE_PAGE:
                yield Finding(
                    "page-size",
                    "error",
                    binary.name,
                    f"has a segment at {segment.address:#x}, aligned to {segment.align:,} bytes: "
                    f"it fails to load on {binary.cpu} kernels with 64 KiB pages",
                    "Link with -Wl,-z,max-page-size=65536, and give patchelf --page-size 65536.",
                )
                break


def exports(subject: Subject) -> Iterator[Finding]:
    """Symbols that another library in the process could bind to by accident."""
    for binary in subject.libraries:
        if binary.runtime_exports.count and not _CXX_RUNTIME.match(binary.basename):
            yield Finding(
                "exports",
                "warning",
                binary.name,
                f"exports C++ runtime symbols ({_sampled(binary.runtime_exports)}): beside "
                "another C++ runtime, such as torch's, calls can cross between the two and crash",
                "Link with -Wl,--exclude-libs,ALL, or with a version script.",
                tuple(binary.runtime_exports.names),
            )
        elif subject.strict and binary.is_extension and binary.other_exports.count:
            yield Finding(
                "exports",
                "warning",
                binary.name,
                f"exports more than PyInit_* ({_sampled(binary.other_exports)}): "
                "a library loaded with RTLD_GLOBAL can replace these, or bind to them",
                "Link with a version script: { global: PyInit_*; local: *; };",
                tuple(binary.other_exports.names),
            )


def _sampled(sample: Sample) -> str:
    more = sample.count - 3
    return some_symbols(sample.names[:3], 3) + (f" and {more:,} more" if more > 0 else "")


def build_paths(subject: Subject) -> Iterator[Finding]:
    """Paths of the machine that built the wheel."""
    for name, paths in subject.contents.build_paths.items():
        if paths:
            yield Finding(
                "build-paths",
                "warning",
                name,
                f"holds the builder's paths, such as {some(paths[:1])}: "
                "they show its folders to every user, and a build elsewhere gives other bytes",
                "Compile with -ffile-prefix-map (Rust: --remap-path-prefix), and strip the file.",
                tuple(paths),
            )
