"""A build never says "ok" for a lesser wheel, and shows its variables and its output."""

import json
import os
import platform
import subprocess
import sys
import uuid
import zipfile
from pathlib import Path

import pytest
from old_glibc import SERIES
from test_small_projects import cmake_project, module, setup_py, write

from ci.manual import block
from ferrule_tools.audit.engine import check_allowances
from ferrule_tools.options import Options
from ferrule_tools.wheel import variables
from ferrule_tools.wheel.loss import Loss
from ferrule_tools.wheel.losses import LOG, PROBES, find_losses, is_allowed
from ferrule_tools.wheel.pipeline import with_options
from ferrule_tools.wheel.project import load_project

STRICT = "[tool.ferrule]\nstrict = true\n"


@pytest.fixture
def build(tools, tmp_path):
    def run(files, *arguments, status=0, **shell):
        project = write(tmp_path / "demo", files)
        options = ["-o", tmp_path / "out", "--json", *arguments]
        done = tools("wheel", project, *options, status=status, **shell)
        return json.loads(done.stdout), done.stderr

    return run


def names(entries):
    return [(entry["rule"], entry["name"]) for entry in entries]


@pytest.mark.slow
def test_a_platform_wheel_with_no_binary_fails_with_the_cause(build, tmp_path):
    files = {"setup.py": setup_py(options="optional=True"), "demo.c": "#include <yaml.h>"}
    result, said = build(files, status=1)
    assert "holds no native code" in result["error"]
    assert "yaml.h" in result["fix"]
    assert "The build's log is" in said
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_feature_behind_has_include_is_named(build):
    headers = ["zstd.h", "stdio.h", "windows.h", "lz4.h"]
    asks = "".join(f"#if __has_include(<{header}>)\n#endif\n" for header in headers)
    result, _ = build({"setup.py": setup_py(), "demo.c": asks + module(), "vendor/lz4.h": ""})
    assert names(result["losses"]) == [("probe", "zstd.h")]
    assert "--library zstd" in result["losses"][0]["fix"]


HALF = """
import os, subprocess
from setuptools import Extension, setup
for header in ("lzma.h", "windows.h", "stdio.h"):
    subprocess.run([os.environ["CC"], "-E", "-xc", "-"], input=f"#include <{header}>".encode(),
                   capture_output=True)
subprocess.run(["pkg-config", "--exists", "libzstd"])
# Neither is a loss: libtool's trial of -static, and a tool for manual pages.
print("ld.lld: error: unable to find library -lpthread\\n-- Could NOT find AsciiDoc")
setup(name="demo", version="1", ext_modules=[
    Extension("demo", ["demo.c"]), Extension("pkg.fast", ["fast.c"], optional=True)])
"""


@pytest.mark.slow
def test_a_lost_extension_and_hidden_probes_are_named_and_fail_under_strict(build):
    # The comment keeps an earlier run's wheel from being reused.
    files = {"setup.py": HALF, "demo.c": module(), "fast.c": f"int broken = ; // {uuid.uuid4()}"}
    lost = [("extension", "pkg.fast"), ("probe", "lzma.h"), ("probe", "libzstd")]
    for reused in (False, True):
        result, said = build(files)
        assert names(result["losses"]) == lost
        assert ("nothing has changed" in said) == reused
        assert "fast.c:1:14: error" in result["losses"][0]["message"]
        assert "lzma.h" in result["losses"][1]["fix"]
        assert "[extension] The extension pkg.fast did not compile" in said
        assert "building 'pkg.fast' extension" in Path(result["log"]).read_text()
    allow = "allow = [{ rule = 'extension', reason = 'r' }, "
    allow += "{ rule = 'probe', file = 'lzma.h', reason = 'r' }]"
    result, said = build({"pyproject.toml": STRICT + allow}, status=1)
    assert "lacks libzstd" in result["error"]
    assert "pkg.fast" not in said


@pytest.mark.slow
@pytest.mark.parametrize(("compiler", "lost"), [("gcc", []), ("clang", [("probe", "OpenMP")])])
def test_cmakes_probes(build, compiler, lost):
    text = """find_package(OpenMP COMPONENTS C)
    find_package(ZLIB)
    python_add_library(demo MODULE demo.c WITH_SOABI)
    install(TARGETS demo DESTINATION .)"""
    result, _ = build(cmake_project(text, **{"demo.c": module()}), "--compiler", compiler)
    assert names(result["losses"]) == [*lost, ("probe", "ZLIB")]


@pytest.mark.parametrize(
    ("log", "files", "lost"),
    [
        ("-- Looking for a CUDA compiler - NOTFOUND", {}, ["CUDA"]),
        ("", {"setup.py": "if shutil.which('nvcc'): pass", "a.cu": ""}, ["CUDA"]),
        ("", {"vendor/tests/a.cu": ""}, []),
        ("Run-time dependency openblas found: NO (tried pkgconfig)", {}, ["openblas"]),
        ("Run-time dependency OpenMP for c found: NO (tried system)", {}, ["OpenMP"]),
        ("sh: 1: xml2-config: not found", {}, ["xml2-config"]),
        ("ld: cannot find -lsocket\nld: cannot find -lsnappy: No such file", {}, ["snappy"]),
        ("a.c:1:10: fatal error: sys/event.h: No such file or directory", {}, []),
        ("cc1plus: fatal error: /cmake/C-DetectStdlib.h: No such file or directory", {}, []),
        ("Package 'numpy' not found\nRun-time dependency numpy found: YES 2.4", {}, []),
        ("Package 'zlib' not found\n-- Could NOT find ZLIB (missing: ZLIB_LIBRARY)", {}, ["ZLIB"]),
        ("WARNING: CUDA toolkit not found, building for the CPU", {}, ["CUDA"]),
        ("No CUDA runtime is found, using CUDA_HOME='/cuda'", {}, []),
        ("Your compiler does not support OpenMP", {}, ["OpenMP"]),
        ("libsnappy was not found; building without it", {}, ["libsnappy"]),
        ("*** ZLIB (PNG/ZIP) support not available\n--- JPEG support available", {}, ["ZLIB"]),
        ("warning: no files found matching '*.txt'\n-- Looking for f - not found", {}, []),
        ("optional Rust extension pkg._fast failed", {}, ["pkg._fast"]),
        ("building 'pkg.kept' extension\nerror: once\nbuilding 'pkg.kept' extension", {}, []),
    ],
)
def test_what_a_log_shows(tmp_path, log, files, lost):
    write(tmp_path, {LOG: log, PROBES: ""})
    with zipfile.ZipFile(wheel := tmp_path / "demo-1-cp312-cp312-linux_x86_64.whl", "w") as archive:
        archive.writestr("pkg/kept.abi3.so", b"\x7fELF and so on")
    project = load_project(write(tmp_path / "demo", {"setup.py": "", **files}))
    assert [loss.name for loss in find_losses(wheel, project)] == lost


@pytest.mark.parametrize(("version", "lost"), [("1980.1.1", 1), ("2+d19800101", 1), ("1.1980", 0)])
def test_a_version_made_from_the_fixed_date_is_named(tmp_path, version, lost):
    project = load_project(write(tmp_path, {LOG: "", PROBES: "", "setup.py": ""}))
    zipfile.ZipFile(wheel := tmp_path / f"demo-{version}-py3-none-any.whl", "w").close()
    assert [loss.rule for loss in find_losses(wheel, project)] == ["version"] * lost


@pytest.mark.slow
def test_env_reaches_the_build_and_its_key_and_what_is_withheld_is_named(build):
    script = "import os, setuptools\n"
    script += "setuptools.setup(name='demo', version=os.environ.get('DEMO_VERSION', '0'))"
    result, said = build({"setup.py": script}, DEMO_VERSION="1.2345", UNREAD="1")
    assert "demo-0-" in result["wheel"]
    assert names(result["withheld"]) == [("variable", "DEMO_VERSION")]
    assert "setup.py reads it" in said
    assert "1.2345" not in said
    for version in ("2", "3"):
        result, _ = build({}, "--env", f"DEMO_VERSION={version}", DEMO_VERSION="1")
        assert f"demo-{version}-" in result["wheel"]
        assert result["withheld"] == []
    _, said = build({"setup.py": "import os; os.environ['NEEDED']"}, status=1, NEEDED="1")
    assert '--env NEEDED="$NEEDED"' in said


def test_each_kind_of_build_file_is_searched_for_variables(tmp_path, monkeypatch):
    files = {
        "setup.py": "from tools.flags import flag\nflag('BY_HELPER')\nos.environ['HOME']",
        "tools/flags.py": "import os\ndef flag(name): return os.getenv(name)",
        "pkg/at_run_time.py": "os.environ['NOT_BY_THE_BUILD']",
        "cmake/options.cmake": "if(DEFINED ENV{BY_CMAKE})",
        "build.rs": 'std::env::var("BY_CARGO")',
        "Makefile": "all:\n\techo $(BY_MAKE)",
        "pyproject.toml": "[tool.scikit-build.cmake.define]\nA = { env = 'BY_TABLE' }\n"
        "[tool.ferrule]\nenv = { BY_MAKE = '1' }",
    }
    read = ["BY_CARGO", "BY_CMAKE", "BY_HELPER", "BY_TABLE"]
    shell = dict.fromkeys([*read, "BY_MAKE", "NOT_BY_THE_BUILD", "CFLAGS", "HOME"], "/")
    monkeypatch.setattr(os, "environ", {**shell, "PATH": os.environ["PATH"]})
    project = load_project(write(tmp_path, files))
    assert [loss.name for loss in variables.withheld(project, native=False)] == read
    project = with_options(project, Options(env={"BY_CARGO": ""}))
    assert [loss.name for loss in variables.withheld(project, native=True)] == [*read[1:], "CFLAGS"]


def test_paths_and_flags_add_to_the_builds_own():
    own = {"PATH": "/ours", "CARGO_ENCODED_RUSTFLAGS": "-Ca", "TZ": "UTC"}
    users = {"PATH": "/usr/bin", "RUSTFLAGS": "--cfg b", "TZ": "CET", "CFLAGS": "-O3"}
    assert variables.combined(own, users) == {
        "PATH": "/ours:/usr/bin",
        "CARGO_ENCODED_RUSTFLAGS": "-Ca\x1f--cfg\x1fb",
        "TZ": "CET",
        "CFLAGS": "-O3",
    }


@pytest.mark.parametrize(
    ("pairs", "said"),
    [(["A"], "KEY=VALUE"), (["A B=1"], "not a variable's name"), (["A=1", "A=2"], "one value")],
)
def test_a_bad_variable_is_refused(build, pairs, said):
    assert said in build({"setup.py": ""}, *(f"--env={pair}" for pair in pairs), status=2)[1]


@pytest.mark.slow
def test_verbose_shows_a_line_while_the_build_still_runs(tmp_path):
    script = "import os, setuptools, time\nprint('waiting \\x1b[2J')\n"
    script += f"while not os.path.exists({str(tmp_path / 'go')!r}): time.sleep(0.01)\n"
    project = write(tmp_path / "demo", {"setup.py": script + "setuptools.setup(name='demo')"})
    command = [sys.executable, "-m", "ferrule_tools", "wheel", "-v"]
    with subprocess.Popen(command, cwd=project, stderr=subprocess.PIPE, text=True) as build:
        line = next(line for line in build.stderr if "| waiting" in line)
        (tmp_path / "go").touch()
        build.stderr.read()
    assert (line, build.returncode) == ("  | waiting \\x1b[2J\n", 0)


def test_the_manuals_allow_entry_accepts_that_probe_alone(tmp_path):
    table = block("whole-wheels.md", "allow =").text
    project = load_project(write(tmp_path, {"pyproject.toml": table}))
    check_allowances(project.config.allow)
    assert is_allowed(Loss("probe", "lzma.h", "", ""), project)
    assert not is_allowed(Loss("probe", "zlib.h", "", ""), project)


@pytest.mark.slow
def test_a_release_names_the_header_that_its_sdist_lacks(tools, tmp_path):
    script = "import warnings; warnings.warn('one line\\n' + 'of many\\n' * 9)\n"
    files = {
        "setup.py": script + setup_py(options="optional=True, include_dirs=['inc']"),
        "demo.c": module("ANSWER", '#include "answer.h"'),
        "inc/answer.h": "#define ANSWER 42",
    }
    options = [f"--python={SERIES}", f"--arch={platform.machine()}"]
    said = tools("release", write(tmp_path / "demo", files), *options, status=1).stderr
    assert "inc/answer.h is not in the sdist" in said
    assert "warning: one line\n" in said
    assert [text for text in ("--library", "`allow`", "of many") if text in said] == []


@pytest.mark.slow
def test_a_release_names_the_data_that_a_glob_did_not_find_in_its_sdist(tools, tmp_path):
    more = "data_files=[('share', glob.glob('../common/*.json'))]"
    files = {"py/setup.py": "import glob\n" + setup_py(more=more), "py/demo.c": module()}
    write(tmp_path / "top", {**files, "common/schema.json": "{}"})
    options = [f"--python={SERIES}", f"--arch={platform.machine()}", "--root=.", "--no-tests"]
    done = tools("release", "py", *options, "--json", cwd=tmp_path / "top")
    (cell,) = json.loads(done.stdout)["cells"]
    assert names(cell["losses"]) == [("sdist", "data/share/schema.json")]
