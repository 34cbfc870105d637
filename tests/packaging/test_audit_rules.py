"""Each rule, on a wheel compiled to trip it alone, and on the sound wheels that resemble it."""

import io
import os
import struct
import subprocess
import sys
import zipfile

import pytest
from fixture_wheels import (
    CPU,
    EXTENSION,
    MODULE,
    compile_c,
    extension,
    library,
    make_wheel,
    native_wheel,
)

from ferrule_tools.audit import RULES, audit_wheel
from ferrule_tools.audit.glibc_table import TABLE, table
from ferrule_tools.elf import PT_DYNAMIC, PT_GNU_STACK, Header
from ferrule_tools.errors import ToolError

OTHER_CPU = "aarch64" if CPU == "x86_64" else "x86_64"
CALLS_HELPER = extension("helper()", "int helper(void);")
CALLS_MEMFD = extension('memfd_create("", 0)', "int memfd_create(const char *, int);")


def edit_stack(data, *, kind=PT_GNU_STACK, flags=7):
    """zig's linker driver has no switch for these, so the program header is edited."""
    header = struct.pack("<II", PT_GNU_STACK, 6)
    assert header in data
    return data.replace(header, struct.pack("<II", kind, flags), 1)


def linked_to(soname, *flags, source=CALLS_HELPER):
    return compile_c(source, *flags, link=[library(soname)])


def torch_module(symbols, libraries=("libtorch.so",), **options):
    """An extension that imports these symbols from stand-ins for torch's libraries."""
    declarations = "".join(f"void {name}(void);" for name in symbols)
    table = f"void (*volatile used[])(void) = {{{', '.join([*symbols, '0'])}}};"
    source = extension("(void)used[0]", f"{declarations} static {table}")
    return compile_c(source, link=[library(name, **options) for name in libraries], **options)


def found(wheel, **options):
    return [(f.rule, f.severity) for f in audit_wheel(wheel, **options).findings]


def try_import(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    return subprocess.run(
        [sys.executable, "-c", "import demo"], env=env, capture_output=True, text=True
    )


# rule: (severity, what the message must name, the arguments of native_wheel)
FAULTS = {
    "needed": ("error", "libtorch.so", lambda: {"module": linked_to("libtorch.so")}),
    "glibc": (
        "error",
        "memfd_create@GLIBC_2.27",
        lambda: {"module": compile_c(CALLS_MEMFD, glibc="2.28")},
    ),
    "undefined": ("error", "memfd_create (glibc 2.27)", lambda: {"module": compile_c(CALLS_MEMFD)}),
    "torch": (
        "error",
        "cannot load on torch 2.9",
        lambda: {"module": torch_module(["torch_library_impl"]), "requires": ["torch>=2.9"]},
    ),
    "exports": (
        "warning",
        "__cxa_throw",
        lambda: {"module": compile_c(extension(top="void __cxa_throw(void) {}"))},
    ),
    "rpath": (
        "error",
        "/home/ci/lib",
        lambda: {"module": compile_c(EXTENSION, "-Wl,-rpath,/home/ci/lib")},
    ),
    "execstack": ("error", "2.41", lambda: {"module": edit_stack(compile_c(EXTENSION))}),
    "static-tls": (
        "warning",
        "initial-exec",
        lambda: {"module": compile_c(USES_TLS, "-ftls-model=initial-exec")},
    ),
    "page-size": (
        "error",
        "4,096",
        lambda: {
            "module": compile_c(EXTENSION, "-Wl,-z,max-page-size=4096", cpu="aarch64"),
            "tag": "cp310-abi3-manylinux_2_17_aarch64",
        },
    ),
    "abi3": (
        "error",
        "_PyObject_Dump",
        lambda: {"module": compile_c(extension("_PyObject_Dump()", "void _PyObject_Dump(void);"))},
    ),
    "machine": ("error", OTHER_CPU, lambda: {"module": compile_c(EXTENSION, cpu=OTHER_CPU)}),
    "record": (
        "error",
        "does not match",
        lambda: {"spoil": lambda members: members.update({MODULE: members[MODULE] + b"!"})},
    ),
    "build-paths": (
        "warning",
        "/home/ci/demo/native.c",
        lambda: {"module": compile_c(extension('puts("/home/ci/demo/native.c")', PUTS))},
    ),
}
USES_TLS = extension("calls++", "static __thread volatile int calls;")
PUTS = "int puts(const char *);"


def test_every_rule_has_a_fixture():
    assert set(FAULTS) == set(RULES)


def test_the_sound_wheel_imports_and_passes_strictly(tmp_path):
    wheel = native_wheel(tmp_path)
    assert found(wheel, strict=True) == []
    assert try_import(wheel, tmp_path).returncode == 0


@pytest.mark.parametrize("rule", FAULTS)
def test_a_fault_trips_its_rule_alone(rule, tmp_path):
    severity, named, arguments = FAULTS[rule]
    wheel = native_wheel(tmp_path, **arguments())
    report = audit_wheel(wheel)
    (finding,) = report.findings
    assert (finding.rule, finding.severity, finding.file) == (rule, severity, MODULE)
    assert named in finding.message
    assert finding.fix
    assert report.ok == (severity == "warning")
    assert not audit_wheel(wheel, strict=True).ok


@pytest.mark.parametrize(
    ("soname", "advice"),
    [
        ("libpython3.11.so.1.0", "Do not link libpython"),
        ("libcuda.so.1", "dlopen"),
        ("libtorch_cpu.so", "torch extension"),
        ("libssl.so.3", "statically"),
        ("/opt/build/libhelper.so", "statically"),
    ],
)
def test_needed_advises_by_library(soname, advice, tmp_path):
    (finding,) = audit_wheel(native_wheel(tmp_path, linked_to(soname))).findings
    assert finding.names == (soname,)
    assert advice in finding.fix


@pytest.mark.parametrize(
    ("flags", "loads"),
    [
        (["-Wl,-rpath,$ORIGIN/../demo.libs"], True),
        (["-Wl,-rpath,${ORIGIN}/../demo.libs/"], True),
        (["-Wl,-rpath,$ORIGIN"], False),
        ([], False),
    ],
)
def test_a_bundled_library_is_found_where_the_loader_finds_it(flags, loads, tmp_path):
    files = {"demo.libs/libhelper.so": library("libhelper.so")}
    wheel = native_wheel(tmp_path, linked_to("libhelper.so", *flags), files)
    assert (try_import(wheel, tmp_path).returncode == 0) == loads
    assert found(wheel) == ([] if loads else [("needed", "error")])


@pytest.mark.parametrize(("tag", "loads"), [(15, True), (29, False)], ids=["rpath", "runpath"])
def test_rpath_reaches_indirect_libraries_and_runpath_does_not(tag, loads, tmp_path):
    inner = library("libinner.so", "int inner(void) { return 1; }")
    outer = library(
        "libhelper.so", "int inner(void); int helper() { return inner(); }", link=[inner]
    )
    module = bytearray(compile_c(CALLS_HELPER, "-Wl,-rpath,$ORIGIN", link=[outer]))
    (dynamic,) = Header(io.BytesIO(module)).of_type(PT_DYNAMIC)
    struct.pack_into("<Q", module, module.index(struct.pack("<Q", 29), dynamic.offset), tag)
    files = {"demo/libinner.so": inner, "demo/libhelper.so": outer}
    wheel = native_wheel(tmp_path, bytes(module), files)
    assert (try_import(wheel, tmp_path).returncode == 0) == loads
    assert audit_wheel(wheel).ok == loads


@pytest.mark.parametrize(
    ("rule", "module", "mode"),
    [
        ("needed", lambda: linked_to("libhelper.so"), "0"),
        ("undefined", lambda: compile_c(CALLS_HELPER), "ctypes.RTLD_GLOBAL"),
    ],
)
def test_a_library_that_python_preloads_is_only_a_risk(rule, module, mode, tmp_path):
    init = f"import ctypes\nctypes.CDLL(__path__[0] + '/libhelper.so', {mode})\nimport demo._native"
    files = {"demo/libhelper.so": library("libhelper.so")}
    wheel = native_wheel(tmp_path, module(), {**files, "demo/__init__.py": init})
    assert try_import(wheel, tmp_path).returncode == 0
    assert found(wheel) == [(rule, "warning")]
    wheel = native_wheel(tmp_path, module(), files)
    assert try_import(wheel, tmp_path).returncode == 1
    assert found(wheel) == [(rule, "error")]


@pytest.mark.parametrize("glibc", ["2.17", "2.28"], ids=["unversioned", "versioned"])
def test_a_wheel_renamed_to_an_older_tag_fails(glibc, tmp_path):
    module = compile_c(CALLS_MEMFD, glibc=glibc)
    wheel = native_wheel(tmp_path, module, tag=f"cp310-abi3-manylinux_2_27_{CPU}")
    assert found(wheel) == []
    for tag in ("manylinux_2_26", "manylinux2014", f"manylinux_2_28_{CPU}.manylinux2014"):
        wheel = wheel.rename(tmp_path / f"demo-1.0-cp310-abi3-{tag}_{CPU}.whl")
        report = audit_wheel(wheel)
        assert (report.ok, report.glibc) == (False, "2.27")
        assert "memfd_create" in report.findings[0].message


def test_glibc_covers_libstdcxx_versions(tmp_path):
    script = tmp_path / "versions"
    script.write_text("GLIBCXX_3.4.21 { global: helper; };")
    stub = library("libstdc++.so.6", "int helper() { return 1; }", f"-Wl,--version-script={script}")
    module = compile_c(CALLS_HELPER, link=[stub])
    (finding,) = audit_wheel(native_wheel(tmp_path, module)).findings
    assert (finding.rule, finding.names) == ("glibc", ("helper@GLIBCXX_3.4.21",))
    assert found(native_wheel(tmp_path, module, tag=f"cp310-abi3-manylinux_2_28_{CPU}")) == []


@pytest.mark.parametrize(
    ("top", "body", "link"),
    [
        ("__attribute__((weak)) int absent(void);", "if (absent) absent()", None),
        ("int deflateEnd(void *);", "deflateEnd(0)", "libz.so.1"),
        ("void _ZSt9terminatev(void);", "_ZSt9terminatev()", "libstdc++.so.6"),
    ],
)
def test_undefined_passes_what_is_weak_or_provided(top, body, link, tmp_path):
    module = compile_c(extension(body, top), link=[library(link)] if link else [])
    assert found(native_wheel(tmp_path, module)) == []


def test_undefined_is_not_hidden_by_an_allowed_library(tmp_path):
    source = extension("_ZN2at5zerosEv()", "void _ZN2at5zerosEv(void);")
    wheel = native_wheel(tmp_path, linked_to("libstdc++.so.6", source=source))
    assert "undefined symbol" in try_import(wheel, tmp_path).stderr
    assert found(wheel) == [("undefined", "error")]


def test_an_unversioned_import_of_an_old_glibc_function_is_sound(tmp_path):
    wheel = native_wheel(tmp_path, compile_c(extension('puts("")', PUTS), "-nostdlib"))
    assert try_import(wheel, tmp_path).returncode == 0
    assert found(wheel) == []


@pytest.mark.parametrize(
    ("name", "link", "tag", "said"),
    [
        ("shm_open", None, "2_17_x86_64", "shm_open (in librt.so.1, which is not linked)"),
        ("shm_open", None, "2_28_aarch64", "shm_open (in librt.so.1, which is not linked)"),
        ("shm_open", "librt.so.1", "2_17_x86_64", None),
        ("shm_open", None, "2_34_x86_64", None),
        ("pthread_create", None, "2_17_x86_64", None),
        ("__pow_finite", None, "2_17_x86_64", "__pow_finite (retired from glibc)"),
        ("__pow_finite", None, "2_17_aarch64", None),
    ],
)
def test_a_glibc_symbol_has_a_library_and_may_be_retired(name, link, tag, said, tmp_path):
    cpu = tag.split("_", 2)[2]
    stubs = [library(link, "int helper;", "-nostdlib", cpu=cpu)] if link else []
    source = extension(f"{name}()", f"void {name}(void);")
    module = compile_c(source, "-nostdlib", "-w", cpu=cpu, link=stubs)
    report = audit_wheel(native_wheel(tmp_path, module, tag=f"cp310-abi3-manylinux_{tag}"))
    assert [(f.rule, said in f.message) for f in report.findings] == [("undefined", True)] * bool(
        said
    )


@pytest.mark.parametrize(
    ("name", "glibc", "sound"), [("scalbln", 17, False), ("shm_open", 34, True), ("puts", 17, True)]
)
def test_a_symbol_asked_of_libc_before_libc_had_it(name, glibc, sound, tmp_path):
    script = tmp_path / "versions"
    script.write_text(f"GLIBC_2.17 {{ global: {name}; }};")
    plain = ["-nostdlib", "-fno-builtin", "-w"]
    libc = library("libc.so.6", f"void {name}(void) {{}}", *plain, f"-Wl,--version-script={script}")
    module = compile_c(extension(f"{name}()", f"void {name}(void);"), *plain, link=[libc])
    wheel = native_wheel(tmp_path, module, tag=f"cp310-abi3-manylinux_2_{glibc}_{CPU}")
    assert found(wheel) == ([] if sound else [("glibc", "warning")])


@pytest.mark.parametrize(
    ("python", "severity"),
    [("import ctypes; ctypes.CDLL('x')", "error"), ("env['LD_LIBRARY_PATH'] = here", "warning")],
)
def test_nothing_can_load_a_programs_library_first(python, severity, tmp_path):
    program = compile_c(
        "int helper(void); int main(void) { return helper(); }",
        "-Wl,-rpath,$ORIGIN/../demo.libs",  # from bin/, where it is installed, this leads nowhere
        link=[library("libhelper.so")],
        shared=False,
    )
    files = {
        "demo-1.0.data/scripts/tool": program,
        "demo.libs/libhelper.so": library("libhelper.so"),
        "demo/run.py": python,
    }
    assert found(make_wheel(tmp_path, files)) == [("needed", severity)]


@pytest.mark.parametrize(
    ("tag", "suffixes", "sound"),
    [
        ("cp315-abi3.abi3t", ["abi3t"], True),
        ("cp315-abi3.abi3t", [f"abi3t-{CPU}-linux-gnu"], True),
        ("cp315-abi3.abi3t", ["abi3"], False),
        ("cp315-abi3", ["abi3t"], True),
        ("cp310-abi3", ["abi3t"], False),
        ("cp310-abi3.abi3t", ["abi3", "abi3t"], True),
    ],
)
def test_a_module_is_named_for_the_stable_abi_of_its_tag(tag, suffixes, sound, tmp_path):
    files = {f"demo/_native.{suffix}.so": compile_c(EXTENSION) for suffix in suffixes}
    wheel = make_wheel(tmp_path, files, tag=f"{tag}-manylinux_2_17_{CPU}")
    assert found(wheel) == ([] if sound else [("abi3", "error")])


def test_a_stable_abi_module_that_names_its_platform_must_be_a_binary(tmp_path):
    wheel = make_wheel(tmp_path, {f"demo/_native.abi3t-{CPU}-linux-gnu.so": "text"})
    with pytest.raises(ToolError, match="ELF header"):
        audit_wheel(wheel)


def test_the_table_of_glibc_symbols_is_what_its_script_writes():
    assert TABLE.read_text() == table()


def test_strict_allows_an_extension_no_other_export(tmp_path):
    module = compile_c(extension(top="int leaked(void) { return 1; }"))
    wheel = native_wheel(tmp_path, module, {"demo/libhelper.so": library("libhelper.so")})
    assert found(wheel) == []
    (finding,) = audit_wheel(wheel, strict=True).findings
    assert (finding.rule, finding.file, finding.names) == ("exports", MODULE, ("leaked",))


@pytest.mark.parametrize(
    ("entry", "sound"),
    [
        ("$ORIGIN/..", True),
        ("$ORIGIN/../nvidia/cublas/lib", True),
        ("$ORIGIN/../..", False),
        ("$ORIGIN/../../site-packages-old", False),
        ("$ORIGINAL", False),
        ("lib", False),
        ("$ORIGIN:", False),
    ],
)
def test_rpath_must_stay_in_site_packages(entry, sound, tmp_path):
    wheel = native_wheel(tmp_path, compile_c(EXTENSION, f"-Wl,-rpath,{entry}"))
    assert found(wheel) == ([] if sound else [("rpath", "error")])


def test_a_long_search_path_is_read_to_its_end(tmp_path):
    path = ":".join(f"$ORIGIN/../_solib/folder{number}" for number in range(400))
    assert found(native_wheel(tmp_path, compile_c(EXTENSION, f"-Wl,-rpath,{path}"))) == []
    wheel = native_wheel(tmp_path, compile_c(EXTENSION, f"-Wl,-rpath,{path}:/last"))
    assert [finding.names for finding in audit_wheel(wheel).findings] == [("/last",)]


def test_a_program_must_name_the_systems_loader(tmp_path):
    program = compile_c("int main(void) { return 0; }", shared=False)
    assert found(make_wheel(tmp_path, {"demo/tool": program})) == []
    wheel = make_wheel(tmp_path, {"demo/tool": program.replace(b"/lib", b"/nix", 1)})
    (finding,) = audit_wheel(wheel).findings
    assert (finding.rule, finding.names[0][:4]) == ("needed", "/nix")


@pytest.mark.parametrize(("bits", "names"), [(1, []), (7, [("x86-64-v3",)])])
def test_machine_reads_the_declared_x86_64_level(bits, names, tmp_path):
    """The note is what `-mneeded` makes GCC write. lld keeps it only under another name."""
    fields = f"4, 32, 5, 0x554e47, 0xc0000002, 4, 3, 0, 0xc0008002, 4, {bits}, 0"
    note = f'__asm__(".section .note.level, \\"a\\", @note; .p2align 3; .long {fields}; .text");'
    module = compile_c(extension(top=note), cpu="x86_64")
    wheel = native_wheel(tmp_path, module, tag="cp310-abi3-manylinux_2_17_x86_64")
    assert [finding.names for finding in audit_wheel(wheel).findings] == names


def test_rpath_is_judged_from_where_a_file_is_installed(tmp_path):
    module = compile_c(EXTENSION, "-Wl,-rpath,$ORIGIN/../..")
    wheel = make_wheel(tmp_path, {f"demo-1.0.data/platlib/{MODULE}": module})
    assert found(wheel) == [("rpath", "error")]


def test_a_missing_stack_header_means_executable_on_x86_64_only(tmp_path):
    for cpu, expected in (("x86_64", [("execstack", "error")]), ("aarch64", [])):
        module = edit_stack(compile_c(EXTENSION, cpu=cpu), kind=0)
        tag = f"cp310-abi3-manylinux_2_17_{cpu}"
        assert found(native_wheel(tmp_path, module, tag=tag)) == expected


def test_a_program_may_have_static_tls_and_starts_with_an_executable_stack(tmp_path):
    program = compile_c("__thread int n; int main(void) { return n++; }", shared=False)
    files = {"demo-1.0.data/scripts/tool": edit_stack(program)}
    assert found(make_wheel(tmp_path, files)) == [("execstack", "warning")]


def test_static_tls_is_seen_without_the_linkers_flag(tmp_path):
    module = compile_c(USES_TLS, "-ftls-model=initial-exec", cpu="aarch64")
    flagged = struct.pack("<QQ", 30, 0x18)
    assert flagged in module
    module = module.replace(flagged, struct.pack("<QQ", 30, 0x08))
    wheel = native_wheel(tmp_path, module, tag="cp310-abi3-manylinux_2_17_aarch64")
    assert found(wheel) == [("static-tls", "warning")]
    assert found(native_wheel(tmp_path, compile_c(USES_TLS))) == []


def test_abi3_knows_when_a_function_joined(tmp_path):
    module = compile_c(extension("PyBuffer_Release()", "void PyBuffer_Release(void);"))
    (finding,) = audit_wheel(native_wheel(tmp_path, module)).findings
    assert "PyBuffer_Release (since 3.11)" in finding.message
    for tag in ("cp311-abi3", "cp310-cp310"):
        assert found(native_wheel(tmp_path, module, tag=f"{tag}-manylinux2014_{CPU}")) == []


@pytest.mark.parametrize(
    ("tag", "sound"), [("cp311-cp311", True), ("cp312-cp312", False), ("cp311-abi3", False)]
)
def test_a_modules_name_must_match_the_tag(tag, sound, tmp_path):
    files = {f"demo/_native.cpython-311-{CPU}-linux-gnu.so": compile_c(EXTENSION)}
    wheel = make_wheel(tmp_path, files, tag=f"{tag}-manylinux2014_{CPU}")
    assert found(wheel) == ([] if sound else [("abi3", "error")])


def test_machine_tells_a_spare_helper_from_a_wrong_build(tmp_path):
    spare = {"demo/attach_other.so": library("attach.so", cpu=OTHER_CPU)}
    assert found(native_wheel(tmp_path, files=spare)) == [("machine", "warning")]
    assert found(make_wheel(tmp_path, spare)) == [("machine", "error")]
    assert found(native_wheel(tmp_path, tag="py3-none-any")) == [("machine", "error")]


def test_glibc_and_musl_builds_do_not_pass_for_each_other(tmp_path):
    source = extension('puts("")', PUTS)
    builds = {"manylinux_2_17": compile_c(source)}
    builds["musllinux_1_2"] = compile_c(source, "-nostdlib", link=[library("libc.so")])
    for built, module in builds.items():
        for tagged in builds:
            wheel = native_wheel(tmp_path, module, tag=f"cp310-abi3-{tagged}_{CPU}")
            assert found(wheel) == ([] if built == tagged else [("needed", "error")])


def test_build_paths_passes_paths_that_programs_use(tmp_path):
    paths = ["/tmp/demo-XXXXXX", "/usr/include/stdio.h", "/build/src/a.c", "src/home/x/y.c"]
    module = compile_c(extension(";".join(f'puts("{path}")' for path in paths), PUTS))
    assert found(native_wheel(tmp_path, module)) == []


def test_build_paths_reads_past_the_first_chunk_and_into_pc_files(tmp_path):
    module = compile_c(EXTENSION).ljust((2 << 20) - 9, b"\0") + b"/root/src/demo/native.c\0"
    files = {"demo/demo.pc": "prefix=/tmp/tmp1234/wheel\n"}
    findings = audit_wheel(native_wheel(tmp_path, module, files)).findings
    assert [f.names for f in findings] == [("/root/src/demo/native.c",), ("/tmp/tmp1234/wheel",)]


def test_abi3_only_doubts_a_name_that_another_wheels_library_may_define(tmp_path):
    source = extension("PyEnumMeta_Check()", "void PyEnumMeta_Check(void);")
    wheel = native_wheel(tmp_path, linked_to("libshiboken6.so", source=source))
    assert found(wheel) == [("needed", "error"), ("abi3", "warning")]
