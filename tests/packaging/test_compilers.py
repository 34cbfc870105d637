"""What each compiler gives a project, and which of them a project gets."""

import json
import os
import platform
import re
import subprocess
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile
from old_glibc import SERIES
from test_small_projects import answer, cmake_project, exports, module, pyproject, setup_py, write

from ci.manual import block
from ferrule_tools.cache import cache_root, evict, file_digest
from ferrule_tools.elf import open_elf
from ferrule_tools.toolchain.environment import assemble
from ferrule_tools.toolchain.setup import Setup
from ferrule_tools.toolchain.target import ARCHES, Target
from ferrule_tools.wheel import statics

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
either = pytest.mark.parametrize("compiler", ["gcc", "clang"])

OTHER_ARCH = next(arch for arch in ARCHES if arch != platform.machine())
WHICH = "#ifdef __clang__\n#define WHICH 2\n#else\n#define WHICH 1\n#endif\n"
GCC, CLANG = 1, 2
OPENMP = "extra_compile_args=['-fopenmp'], extra_link_args=['-fopenmp']"
THREADS = """#include <omp.h>
static int threads(void) {
    int seen = 0;
    #pragma omp parallel num_threads(3) reduction(|:seen)
    seen |= 1 << omp_get_thread_num();
    return seen;
}"""
FORTRAN = """function digits_of(n) bind(c)
    integer, value :: n
    integer :: digits_of
    character(20) :: text
    write (text, '(i0)') n
    digits_of = len_trim(text)
end function
"""


def c_project(value, top="", options="", **more):
    return {"setup.py": setup_py(options=options), "demo.c": module(value, top), **more}


def needed(binary):
    with open_elf(binary) as elf:
        return set(elf.needed)


def forget_wheels(name):
    for entry in (cache_root() / "wheels").glob(f"{name}-*/"):
        evict(entry)


@pytest.mark.parametrize(
    ("table", "arguments", "expected"),
    [
        ("", [], GCC),
        ("strict = true", [], CLANG),
        (block("compilers.md", "compiler =").lines[1], [], CLANG),
        ("strict = true\ncompiler = 'clang'", ["--compiler=gcc"], GCC),
    ],
)
def test_which_compiler_a_project_gets(build, table, arguments, expected):
    files = c_project("WHICH", WHICH, **{"pyproject.toml": f"[tool.ferrule]\n{table}"})
    assert answer(build(files, *arguments)) == expected


def test_clang_builds_what_only_it_can_unless_gcc_was_named(build, tools, tmp_path):
    site = build(
        c_project("((four){1, 2, 3, 4}).w", "typedef int four __attribute__((ext_vector_type(4)));")
    )
    assert answer(site) == 4
    assert "demo was built with clang" in site.said
    named = tools("wheel", tmp_path / "demo", "--compiler=gcc", "-o", tmp_path / "gcc", status=1)
    assert "clang" not in named.stderr
    again = tools("wheel", tmp_path / "demo", "-o", tmp_path, "--python", SERIES, "--json")
    assert json.loads(again.stdout)["compiler"] == "clang"


@pytest.mark.parametrize("others", ["", "Extension('other', ['other.c']),"], ids=["only", "one"])
def test_clang_builds_an_optional_extension_that_gcc_cannot(build, others):
    script = (
        "from setuptools import *\nsetup(name='demo', version='1',"
        f" ext_modules=[{others} Extension('demo', ['demo.c'], optional=True)])"
    )
    source = module("42", "#ifndef __clang__\n#error needs clang\n#endif")
    site = build({"setup.py": script, "demo.c": source, "other.c": module(name="other")})
    assert answer(site) == 42
    assert "demo was built with clang" in site.said


def test_a_setup_script_finds_in_usr_what_the_compiler_has(build):
    script = """import os, pathlib
assert not any(os.path.exists("/usr/include/" + name) for name in ("zlib.h", "threads.h", "c++"))
assert not pathlib.Path("/usr/lib/x86_64-linux-gnu/libz.so").exists()
assert os.path.isfile("/usr/lib64/libm.so")
assert "__GLIBC_MINOR__\t17" in open("/usr/include/features.h").read()
"""
    assert answer(build({**c_project("1"), "setup.py": script + setup_py()})) == 1


def test_gcc_builds_a_strict_project_that_needs_openmp(build):
    allow = "allow = [{ rule = 'static-tls', file = '*/libgomp*', reason = 'as GCC built it' }]"
    table = {"pyproject.toml": f"[tool.ferrule]\nstrict = true\n{allow}"}
    site = build(c_project("threads()", THREADS, OPENMP, **table))
    assert answer(site) == 0b111
    assert "demo was built with gcc" in site.said


def test_no_second_compiler_is_tried_for_want_of_a_library_which_is_named(tools, tmp_path):
    script = "import os, sys\nsys.exit(os.system('pkg-config --exists libxml-2.0') and 'No XML')"
    project = write(tmp_path / "demo", {"setup.py": script})
    said = tools("wheel", project, "-o", tmp_path / "out", "--python", SERIES, status=1).stderr
    assert "`--library libxml2`" in said
    assert "clang" not in said.replace(str(tmp_path), "")


def test_a_project_that_neither_can_build_gets_the_first_ones_error(tools, tmp_path):
    project = write(tmp_path / "demo", c_project("undeclared"))
    done = tools("wheel", project, "-o", tmp_path / "out", "--python", SERIES, status=1)
    error = done.stderr[done.stderr.index("error: Could not") :]
    assert "Nor can clang" in error
    assert "undeclared (first use in this function)" in error
    assert not (tmp_path / "out").exists()


def test_openmp_and_fortran_run_on_glibc_2_17_with_their_runtimes_bundled(build):
    cmake = """enable_language(Fortran)
    find_package(OpenMP REQUIRED COMPONENTS C)
    python_add_library(demo MODULE demo.c digits.f90 WITH_SOABI)
    target_link_libraries(demo PRIVATE OpenMP::OpenMP_C)
    install(TARGETS demo DESTINATION .)"""
    source = module("threads() * 10 + digits_of(12345)", THREADS + "\nint digits_of(int);")
    files = cmake_project(cmake, **{"demo.c": source, "digits.f90": FORTRAN})
    files["pyproject.toml"] += "[tool.ferrule]\nsbom = true"
    site = build(files)
    assert answer(site) == 75
    bundled = {path.name.partition("-")[0] for path in site.glob("demo.libs/*")}
    assert bundled - {"libquadmath"} == {"libgomp", "libgfortran"}
    sbom = json.loads(next(site.glob("*.dist-info/sboms/ferrule.cdx.json")).read_text())
    assert {part["name"] for part in sbom["components"]} == {"gcc-runtime", *bundled}
    texts = b"".join(text.read_bytes() for text in site.glob("*.dist-info/licenses/libgomp-*/*"))
    assert b"GNU GENERAL PUBLIC LICENSE" in texts
    assert b"GCC RUNTIME LIBRARY EXCEPTION" in texts
    assert not [p for p in site.rglob("*.so*") if str(cache_root()).encode() in p.read_bytes()]


def test_a_bundled_wheel_has_the_same_bytes_in_another_folder_and_without_the_cache(
    tools, tmp_path
):
    hashes = set()
    for name in ("same-bytes", "same-bytes-elsewhere"):
        forget_wheels(name)
        top = f"/* {tmp_path} {os.getpid()} */\n{THREADS}"
        project = write(tmp_path / name, c_project("threads() + sizeof __FILE__", top, OPENMP))
        done = tools("wheel", project, "-o", project / "dist", "--python", SERIES)
        hashes.add(file_digest(Path(done.stdout.strip())))
    assert len(hashes) == 1


@either
def test_the_result_computes_what_a_plain_gcc_build_would(build, compiler):
    top = """#include <sys/syscall.h>
    #if __has_include(<sys/random.h>) || defined MFD_CLOEXEC
    #error glibc 2.17 has neither
    #endif
    static pid_t gettid(void) { return syscall(SYS_gettid); }

    #define ENTRY(n) static const int entry##n __attribute__((used, section("table"))) = n;
    ENTRY(10) ENTRY(20)
    extern const int __start_table[], __stop_table[];
    static int table(void) {
        int sum = 0;
        for (const int *entry = __start_table; entry < __stop_table; entry++) sum += *entry;
        return sum;
    }
    static const char note[] __attribute__((used, section(".plugins"))) = "read from the file";

    #ifdef __x86_64__
    #define HAS(feature) (__builtin_cpu_init(), !!__builtin_cpu_supports(feature))
    #define CPU (HAS("sse2") + 2 * HAS("avx2"))
    __attribute__((target_clones("avx2", "default"))) int cloned(int n) { return n + 1; }
    #else
    #define cloned(n) (n + 1)
    #define CPU 1
    #endif"""
    files = c_project(
        "table() + CPU + cloned(99) * (gettid() > 0)", top, "extra_compile_args=['-Werror']"
    )
    site = build(files, "--compiler", compiler)
    assert answer(site) == 131 + 2 * ("avx2" in Path("/proc/cpuinfo").read_text().split())
    assert b"read from the file" in next(site.glob("*.so")).read_bytes()


def test_nested_functions_and_link_time_optimisation_work(build):
    top = """int apply(int (*f)(int));
    static int outer(int base) { int inner(int n) { return base + n; } return apply(inner); }"""
    script = (
        "import os, subprocess\n"
        "subprocess.check_call('$CC -flto -c apply.c && $AR rcs libapply.a apply.o', shell=True)\n"
    ) + setup_py(options="extra_objects=['libapply.a'], extra_link_args=['-flto']")
    files = {
        "setup.py": script,
        "demo.c": module("outer(40)", top),
        "apply.c": "int apply(int (*f)(int)) { return f(2); }",
    }
    assert answer(build(files)) == 42


def test_a_program_keeps_the_data_appended_to_it(build):
    script = (
        "import subprocess, setuptools\n"
        "subprocess.check_call('$CC main.c -o pkg/tool; printf PAYLOAD >>pkg/tool', shell=True)\n"
        "setuptools.setup(name='demo', version='1', packages=['pkg'], package_data={'': ['tool']})"
    )
    site = build({"setup.py": script, "main.c": "int main(void) {}", "pkg/__init__.py": ""})
    assert (site / "pkg/tool").read_bytes().endswith(b"PAYLOAD")


def test_a_glibc_between_two_sysroots_gets_the_older_one(build):
    top = "#include <sys/random.h>\nstatic char bytes[4];"
    site = build(c_project("getrandom(bytes, 4, 0)", top), "--glibc=2.31")
    assert "manylinux_2_31" in site.wheel.name
    with open_elf(next(site.glob("*.so"))) as elf:
        assert ("getrandom", "GLIBC_2.25") in {(s.name, s.version) for s in elf.undefined()}


def test_a_cross_build_tells_python_uname_configure_and_meson_the_target(build):
    meson = f"""project('demo', 'c', 'fortran')
    python = import('python').find_installation(pure: false)
    said = run_command(python, '-c', 'import platform; print(platform.machine())', check: true)
    assert(said.stdout().strip() == '{OTHER_ARCH}')
    assert(run_command('uname', '-m', check: true).stdout().strip() == '{OTHER_ARCH}')
    site = '. "$CONFIG_SITE"; echo $host_alias $cross_compiling'
    said = run_command('sh', '-c', site, check: true)
    assert(said.stdout().strip() == '{OTHER_ARCH}-unknown-linux-gnu yes')
    assert(host_machine.cpu_family() == '{OTHER_ARCH}')
    python.extension_module('demo', 'demo.c', 'digits.f90', install: true,
                            dependencies: dependency('openmp'))"""
    files = {
        "pyproject.toml": pyproject(["meson-python"], "mesonpy"),
        "meson.build": meson,
        "demo.c": module("threads() + digits_of(1)", THREADS + "\nint digits_of(int);"),
        "digits.f90": FORTRAN,
    }
    site = build(files, "--arch", OTHER_ARCH)
    assert list(site.glob(f"demo.cpython-*-{OTHER_ARCH}-linux-gnu.so"))
    assert list(site.glob("demo.libs/libgomp-*"))
    for binary in site.rglob("*.so*"):
        with open_elf(binary) as elf:
            assert elf.cpu == OTHER_ARCH


@either
def test_a_one_line_change_compiles_one_file(build, tmp_path, compiler):
    script = (
        "import os\nos.environ['CCACHE_STATSLOG'] = " + repr(str(tmp_path / "stats")) + "\n"
    ) + setup_py("['demo.c', 'a.c', 'b.c']")
    unique = f'const char *NAME = "{tmp_path} {os.getpid()}";\n'
    files = {
        "setup.py": script,
        "demo.c": module("a() + b()", "int a(void), b(void);" + unique.replace("NAME", "one")),
        "a.c": unique.replace("NAME", "two") + "int a(void) { return 40; }",
        "b.c": unique.replace("NAME", "three") + "int b(void) { return 1; }",
    }

    def compiled():
        log = (tmp_path / "stats").read_text()
        (tmp_path / "stats").unlink()
        entries = (entry.split() for entry in log.split("# ")[1:])
        return {words[0] for words in entries if "cache_miss" in words}

    build(files, "--compiler", compiler)
    assert compiled() == {"demo.c", "a.c", "b.c"}
    files["b.c"] = files["b.c"].replace("return 1", "return 2")
    assert answer(build(files, "--compiler", compiler)) == 42
    assert compiled() == {"b.c"}


@either
def test_debug_files_are_tied_to_the_stripped_binaries_by_build_id(build, compiler):
    def build_id(elf):
        return next(elf.get_section_by_name(".note.gnu.build-id").iter_notes())["n_desc"]

    site = build(
        c_project("42", options="extra_link_args=['-s']"),
        block("compilers.md", "--keep-debug").text.split()[2],
        "--compiler",
        compiler,
    )
    assert answer(site) == 42
    with next(site.glob("*.so")).open("rb") as file:
        assert not ELFFile(file).get_section_by_name(".debug_info")
        name = build_id(ELFFile(file))
    folder = site.wheel.with_suffix(".debug")
    with (folder / f".build-id/{name[:2]}/{name[2:]}.debug").open("rb") as file:
        units = ELFFile(file).get_dwarf_info().iter_CUs()
        assert b"demo.c" in [unit.get_top_DIE().attributes["DW_AT_name"].value for unit in units]


def test_the_systems_libstdcxx_serves_only_what_the_tag_promises(tmp_path):
    source = """#include <charconv>
    #include <filesystem>
    #include <iostream>
    #include <sstream>
    extern "C" void report() {
        char text[32] = {};
        std::to_chars(text, text + 32, 1.5);
        std::ostringstream out;
        try { std::stoi("x"); } catch (const std::invalid_argument &) { out << "caught "; }
        std::cout << out.str() << text << std::filesystem::exists("/") << std::endl;
    }"""
    write(tmp_path, {"lib.cc": source, "main.c": "void report(void); int main() { report(); }"})
    variables = assemble(
        Target(glibc="2.28"),
        SERIES,
        source=tmp_path,
        project=tmp_path,
        static=statics.merge([]),
        with_rust=False,
        setup=Setup("gcc", system_libstdcxx=True),
    ).variables
    script = "c++ -O1 -shared lib.cc -o lib.so && cc main.c ./lib.so -o main && ./main"
    assert (
        subprocess.check_output(script, shell=True, cwd=tmp_path, env=variables) == b"caught 1.51\n"
    )
    assert "libstdc++.so.6" in needed(tmp_path / "lib.so")
    with open_elf(tmp_path / "lib.so") as elf:
        wanted = [s for s in elf.undefined() if s.name.startswith("_Z") and not s.weak]
    assert all(symbol.version for symbol in wanted)
    minors = [int(m[1]) for s in wanted if (m := re.fullmatch(r"GLIBCXX_3\.4\.(\d+)", s.version))]
    assert 21 <= max(minors) <= 24
    assert not [name for name in exports(tmp_path / "lib.so") if "to_chars" in name]
