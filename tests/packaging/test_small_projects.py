"""Tiny projects, each with one thing that a portable build must get right."""

import json
import os
import shutil
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from fixture_wheels import compile_c
from old_glibc import SERIES, run_on_old_glibc
from packaging.metadata import Metadata

from ferrule_tools.cache import cache_root, evict, file_digest
from ferrule_tools.elf import open_elf
from ferrule_tools.progress import step
from ferrule_tools.sources.archive import unpack
from ferrule_tools.venvs import make_venv
from ferrule_tools.wheel.sdist import build_sdist
from ferrule_tools.wheel.snapshot import take_snapshot

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def module(value="1", top="", name="demo"):
    """The source, in C or C++, of a module whose `answer` is the expression `value`."""
    return f"""#include <Python.h>
{top}
static struct PyModuleDef definition = {{PyModuleDef_HEAD_INIT, "{name}"}};
PyMODINIT_FUNC PyInit_{name}(void) {{
    PyObject *module = PyModule_Create(&definition);
    PyModule_AddIntConstant(module, "answer", {value});
    return module;
}}
"""


def setup_py(sources="['demo.c']", options="", more=""):
    return (
        "from setuptools import Extension, setup\n"
        f"setup(name='demo', version='1',"
        f" ext_modules=[Extension('demo', {sources}, {options})], {more})"
    )


def pyproject(requires, backend, more=""):
    return (
        f"[build-system]\nrequires = {requires}\nbuild-backend = '{backend}'\n"
        f"[project]\nname = 'demo'\nversion = '1'\n{more}"
    )


def cmake_project(text, **files):
    return {
        "pyproject.toml": pyproject(["scikit-build-core"], "scikit_build_core.build"),
        "CMakeLists.txt": "cmake_minimum_required(VERSION 3.26)\nproject(demo C CXX)\n"
        "find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)\n" + text,
        **files,
    }


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder


def exports(library):
    with open_elf(library) as elf:
        return {symbol.name for symbol in elf.defined()}


@pytest.fixture
def refusal(tools, tmp_path):
    def run(files):
        done = tools("wheel", write(tmp_path / "demo", files), "-o", tmp_path / "out", status=1)
        assert not (tmp_path / "out").exists()
        return " ".join(done.stderr.split())

    return run


def answer(site, name="demo"):
    return int(run_on_old_glibc(site, f"import {name}; print({name}.answer)"))


def test_cxx_is_linked_statically_hidden_and_stripped(build, tmp_path):
    top = """#include <stdexcept>
    #include <string>
    int helper() { try { throw std::runtime_error("42"); }
                   catch (const std::exception &e) { return std::stoi(e.what()); } }"""
    options = "extra_compile_args=['-g', '-march=native'], runtime_library_dirs=['/srv/lib']"
    files = {"setup.py": setup_py("['demo.cc']", options), "demo.cc": module("helper()", top)}
    site = build(files)
    (library,) = site.glob("*.so")
    assert answer(site) == 42
    assert exports(library) == {"PyInit_demo"}
    for absent in (b".debug_info", b".symtab", b"libstdc++", b"/srv/lib"):
        assert absent not in library.read_bytes()
    assert sorted(os.listdir(tmp_path / "demo")) == sorted(files)


def test_two_builds_give_the_same_bytes_whatever_the_shell_has_set(tools, tmp_path):
    source = module(
        "sizeof(__FILE__ __DATE__ __TIME__) + VALUE", "#ifndef VALUE\n#define VALUE 0\n#endif"
    )
    files = {"setup.py": setup_py(), "demo.c": source}
    hashes = []
    for name, flags in (("one", ""), ("two two", "-DVALUE=7")):
        project = write(tmp_path / name, files)
        done = tools("wheel", project, "-o", project / "dist", CFLAGS=flags)
        assert "nothing has changed" not in done.stderr
        hashes.append(file_digest(Path(done.stdout.strip())))
        again = tools("wheel", project, "-o", project / "dist")
        assert "nothing has changed" in again.stderr
        for entry in (cache_root() / "wheels").glob(f"{name.replace(' ', '-')}-*/"):
            evict(entry)
    assert hashes[0] == hashes[1]


def test_the_hosts_headers_stay_out_even_when_named(build):
    headers = [
        path for path in Path("/usr/include").glob("*.h") if path.name in ("zlib.h", "bzlib.h")
    ]
    if not headers:
        pytest.skip("needs a library's header in /usr/include")
    options = "include_dirs=['/usr/include'], library_dirs=['/usr/lib']"
    source = module(
        "FOUND",
        f"#if __has_include(<{headers[0].name}>)\n#define FOUND 1\n#else\n#define FOUND 0\n#endif",
    )
    assert answer(build({"setup.py": setup_py(options=options), "demo.c": source})) == 0


@pytest.mark.parametrize(
    ("files", "needs"),
    [
        ({"setup.py": setup_py(), "demo.c": module(top="#include <zlib.h>")}, "the header zlib.h"),
        ({"setup.py": setup_py(options="libraries=['z']"), "demo.c": module()}, "the library libz"),
        (cmake_project("find_package(ZLIB REQUIRED)"), "the package ZLIB"),
    ],
    ids=["header", "library", "cmake"],
)
def test_a_missing_system_library_is_named_with_how_to_supply_it(refusal, files, needs):
    said = refusal(files)
    assert f"The project needs {needs}" in said
    assert "--static" in said


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": pyproject(["setuptools", "torch"], "setuptools.build_meta")},
        {"setup.py": "from torch.utils import cpp_extension"},
        {"setup.py": setup_py(), "demo.c": "#include <torch/extension.h>"},
    ],
    ids=["requires", "imports", "includes"],
)
def test_a_libtorch_project_is_told_why_not(refusal, files):
    assert "links libtorch" in refusal(files)


def test_sharing_objects_with_libstdcxx_code_is_refused(refusal):
    # What an object compiled by GCC leaves undefined when it appends to a std::string.
    append = "_ZNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEE9_M_appendEPKcm"
    files = {"setup.py": setup_py(), "demo.c": module(f"{append}()", f"int {append}(void);")}
    assert "compiled against libstdc++" in refusal(files)


def test_a_function_newer_than_the_glibc_is_not_delivered(refusal):
    source = module('memfd_create("", 0)', "int memfd_create(const char *, unsigned);")
    assert "memfd_create" in refusal({"setup.py": setup_py(), "demo.c": source})


def test_a_wheels_own_libraries_see_each_other_and_catch_each_others_exceptions(build):
    cmake = """add_library(core SHARED core.cc)
    python_add_library(demo MODULE demo.cc WITH_SOABI)
    target_link_libraries(demo PRIVATE core)
    set_target_properties(demo PROPERTIES INSTALL_RPATH "$ORIGIN")
    install(TARGETS core demo DESTINATION .)"""
    core = """#include <stdexcept>
    #include <string>
    int from_module();
    void fail() { throw std::out_of_range(std::to_string(from_module())); }"""
    top = """#include <stdexcept>
    void fail();
    int from_module() { return 42; }
    int unused() { return 0; }
    static int ask() {
        try { fail(); } catch (const std::exception &e) { return atoi(e.what()); }
        return 0;
    }"""
    site = build(cmake_project(cmake, **{"core.cc": core, "demo.cc": module("ask()", top)}))
    assert answer(site) == 42
    assert exports(site / "libcore.so") == {"_Z4failv"}
    assert exports(next(site.glob("demo*.so"))) == {"PyInit_demo", "_Z11from_modulev"}


def test_functions_that_the_wheel_calls_through_ctypes_stay_visible(build):
    files = {
        "setup.py": setup_py(more="py_modules=['user']"),
        "demo.c": module(
            top="".join(f"int {n}(void) {{ return 42; }}\n" for n in ("used", "listed", "inner"))
        ),
        "user.py": "import ctypes, demo\nanswer = ctypes.CDLL(demo.__file__).used()",
        "pyproject.toml": "[tool.ferrule]\nexport = ['list*']",
    }
    site = build(files)
    assert answer(site, "user") == 42
    assert exports(next(site.glob("*.so"))) == {"PyInit_demo", "used", "listed"}


def test_setuptools_rust(build):
    table = "[[tool.setuptools-rust.ext-modules]]\ntarget = 'demo'\nbinding = 'NoBinding'\n"
    files = {
        "pyproject.toml": pyproject(
            ["setuptools", "setuptools-rust"], "setuptools.build_meta", table
        ),
        "Cargo.toml": "[package]\nname = 'demo'\nversion = '1.0.0'\nedition = '2021'\n"
        "[lib]\ncrate-type = ['cdylib']\npath = 'lib.rs'",
        ".cargo/config.toml": "[target.'cfg(unix)']\n"
        "rustflags = ['-C', 'target-cpu=native', '--cfg', 'wanted']",
        "lib.rs": '#[cfg(wanted)] #[no_mangle] pub extern "C" fn caught() -> i32 '
        "{ std::panic::catch_unwind(|| -> i32 { panic!() }).unwrap_or(42) }",
    }
    site = build(files)
    code = "import ctypes, glob; print(ctypes.CDLL(glob.glob('./demo*.so')[0]).caught())"
    assert run_on_old_glibc(site, code) == "42\n"


def test_gpu_code_is_not_stripped(build):
    kernel = bytearray(compile_c("int kernel(void) { return 1; }") + b"more than its sections")
    struct.pack_into("<H", kernel, 18, 190)  # EM_CUDA
    files = {
        "setup.py": setup_py(more="packages=['gpu'], package_data={'gpu': ['*.cubin']}"),
        "demo.c": module(),
        "gpu/__init__.py": "",
        "gpu/kernel.cubin": bytes(kernel),
    }
    assert (build(files) / "gpu/kernel.cubin").read_bytes() == kernel


def test_an_sdist_keeps_a_linked_folder_and_has_valid_metadata(tmp_path):
    more = "description = 'é'\n[tool.setuptools]\npackages = ['real']\n[tool.ferrule]\nsbom = true"
    table = pyproject(["setuptools"], "setuptools.build_meta", more)
    project = write(tmp_path / "demo", {"pyproject.toml": table, "real/__init__.py": "kept"})
    (project / "linked").symlink_to("real")
    sdist = build_sdist(project, tmp_path)
    assert sdist.name == "demo-1.tar.gz"
    unpack(sdist, tmp_path / "out")
    assert (tmp_path / "out/linked/__init__.py").read_text() == "kept"
    metadata = Metadata.from_email((tmp_path / "out/PKG-INFO").read_bytes())
    assert (metadata.summary, metadata.dynamic) == ("é", ["license-expression", "license-file"])


def test_a_version_from_git_survives_the_copy(tools, tmp_path):
    table = pyproject(
        ["setuptools", "setuptools-scm"], "setuptools.build_meta", "[tool.setuptools_scm]"
    )
    files = {
        "pyproject.toml": table.replace("version = '1'", "dynamic = ['version']"),
        "demo.py": "",
    }
    project = write(tmp_path / "demo", files)
    git = ["git", "-C", project, "-c", "user.name=t", "-c", "user.email=t@localhost"]
    for command in (["init"], ["add", "."], ["commit", "-m", "t"], ["tag", "v4.5"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    assert tools("wheel", project, "-o", tmp_path).stdout.endswith("demo-4.5-py3-none-any.whl\n")


def test_static_libzmq_serves_an_unedited_project(build, tools, checkout, tmp_path):
    libzmq = tools("wheel", checkout / "build/libzmq", "-o", tmp_path).stdout.strip()
    files = {
        "setup.py": setup_py(options="libraries=['zmq', 'sodium', 'stdc++']"),
        "demo.c": module('zmq_has("curve")', "#include <zmq.h>"),
    }
    site = build(files, "--static", libzmq)
    assert answer(site) == 1
    assert list(site.glob("*.dist-info/licenses/*/libzmq/COPYING.LESSER"))


def test_the_example_links_verbs_and_cudart_and_answers_without_a_driver(tools, checkout, tmp_path):
    done = tools("wheel", checkout / "examples/static-extension", "-o", tmp_path, "--json")
    result = json.loads(done.stdout)
    glibc = {"libc.so.6", "libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1"}
    needs = {name for name in result["audit"]["needs"]["libraries"] if not name.startswith("ld-")}
    assert needs <= {*glibc, "libgcc_s.so.1"}
    assert "ldd hardware_count.abi3.so" in done.stderr
    zipfile.ZipFile(result["wheel"]).extractall(tmp_path / "site")
    code = "import hardware_count as h, json; print(json.dumps([h.rdma_devices(), h.gpus()]))"
    command = [sys.executable, "-c", code]
    rdma, gpus = json.loads(subprocess.check_output(command, cwd=tmp_path / "site"))
    assert rdma[0] == len(list(Path("/sys/class/infiniband_verbs").glob("uverbs*")))
    if not Path("/dev/nvidiactl").exists():
        assert gpus in ([0, "cudaErrorInsufficientDriver"], [0, "cudaErrorNoDevice"])


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_toolchain_works_installed_alone(route, tools, checkout, tmp_path):
    if route == "wheel":
        requirement = tools("wheel", checkout / "build/scripts", "-o", tmp_path).stdout.strip()
    else:
        clone = tmp_path / "clone"
        take_snapshot(checkout).copy_to(clone)
        git = ["git", "-C", clone, "-c", "user.name=t", "-c", "user.email=t@localhost"]
        for command in (["init"], ["add", "."], ["commit", "-m", "t"]):
            subprocess.run([*git, *command], check=True, capture_output=True)
        requirement = f"git+{clone.as_uri()}#subdirectory=build/scripts"
    with step("install the toolchain") as current:
        python = make_venv(current, tmp_path / "venv", sys.executable, [requirement])
    shutil.rmtree(tmp_path / "clone", ignore_errors=True)
    project = write(tmp_path / "demo", {"setup.py": setup_py(), "demo.c": module(str(len(route)))})
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [python.with_name("ferrule-tools"), "wheel", "--python", SERIES]
    subprocess.run(command, cwd=project, env=env, check=True)
    zipfile.ZipFile(next(project.glob("dist/*.whl"))).extractall(tmp_path / "site")
    assert answer(tmp_path / "site") == len(route)
