"""The doctor's verdicts, each beside the real import, with the tests' own torch."""

import json
import os
import re
import shlex
import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest
from fixture_targets import CLEAN, Venv, run_inject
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
from old_glibc import old_python
from test_audit_rules import (
    CALLS_HELPER,
    CALLS_MEMFD,
    OTHER_CPU,
    edit_stack,
    linked_to,
    torch_module,
)
from test_audit_torch import (
    CXX_2_10,
    CXX_UNTIL_2_12,
    IN_PYTHON,
    INVENTED,
    LIBCXX_STRINGS,
    OLD_STRINGS,
    ON_CUDA,
    STABLE_2_10,
    several_builds,
)
from uv import find_uv_bin

from ci.manual import block
from ferrule_tools.cli import main
from ferrule_tools.doctor import Python, examine

TORCH_FIRST = {"demo/__init__.py": "import torch\nfrom demo import _native\n"}


@pytest.fixture
def env(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("PATH", str(Path(find_uv_bin()).parent), prepend=os.pathsep)
    return Venv(tmp_path / "env")


@pytest.fixture
def with_torch(env):
    """conda-forge's CPU build of 2.13."""
    (env.site / "torch.pth").write_text(str(Path(find_spec("torch").origin).parents[1]))
    return env


@pytest.fixture
def install(env, tmp_path):
    def run(module=None, files=(), **options):
        with zipfile.ZipFile(native_wheel(tmp_path, module, files, **options)) as wheel:
            wheel.extractall(env.site)

    return run


@pytest.fixture
def doctor(env, capsys):
    def run(*arguments, status):
        capsys.readouterr()
        ended = main(["doctor", "--python", str(env.python), *arguments])
        said = capsys.readouterr()
        assert ended == status, said
        return json.loads(said.out) if "--json" in arguments else said.out + said.err

    return run


def import_error(env, code="import demo", **variables):
    command = [env.python, "-c", code]
    done = subprocess.run(command, env=CLEAN | variables, capture_output=True, text=True)
    return done.stderr if done.returncode else None


def only_finding(doctor):
    (diagnosis,) = doctor("demo", "--json", status=1)
    assert (diagnosis["package"], diagnosis["ok"]) == ("demo", False)
    (finding,) = diagnosis["findings"]
    assert set(finding) == {"rule", "severity", "file", "message", "fix", "names"}
    return finding


def versioned(soname, version, folder):
    script = folder / f"{version}.map"
    script.write_text(f"{version} {{ global: helper; }};")
    source = "int helper(void) { return 1; }"
    stub = library(soname, source, "-nostdlib", f"-Wl,--version-script={script}")
    return compile_c(CALLS_HELPER, "-nostdlib", link=[stub])


def test_a_sound_environment_gets_one_line_and_nothing_is_imported(with_torch, install, doctor):
    marker = with_torch.site / "imported"
    files = {"demo/__init__.py": f"open({str(marker)!r}, 'w'); import torch, demo._native"}
    install(torch_module([STABLE_2_10, CXX_2_10]), files, requires=["torch==2.13.*"])
    said = doctor(status=0).replace(str(with_torch.python), "env/bin/python")
    assert len(said.splitlines()) == 1 and block("doctor.md", ": ok, ").shows(said)
    assert {"demo", "torch", "numpy"} <= {each["package"] for each in doctor("--json", status=0)}
    assert not marker.exists()
    assert import_error(with_torch) is None and marker.exists()


@pytest.mark.parametrize(
    ("symbols", "libraries", "requires", "said", "command"),
    [
        (
            [CXX_UNTIL_2_12], ["libtorch.so"], ["torch==2.8.0"],
            "(c10::StorageImpl&): it was built for torch 2.8, and this is 2.13",
            "torch==2.8.0",
        ),
        ([OLD_STRINGS], ["libc10.so"], ["torch"], "old string ABI", "torch==2.6.0"),
        ([], ["libtorch_cuda.so"], ["torch"], "needs CUDA", "--force-reinstall torch==2.13.0"),
        ([ON_CUDA], ["libtorch.so"], [], "needs CUDA torch", "--force-reinstall torch==2.13.0"),
        ([], ["libc10.so", "libcudart.so.11.0"], [], "built for CUDA 11", "torch==2.0.1"),
        ([LIBCXX_STRINGS], ["libc10.so"], [], "libc++", "--no-build-isolation demo==1.0"),
        ([IN_PYTHON], ["libc10.so"], [], "does not link libtorch_python.so", "--no-binary=demo"),
        ([INVENTED], ["libc10.so"], [], "at::invented(): it was built for no", "--no-binary=demo"),
    ],
)  # fmt: skip
def test_an_extension_for_another_torch(
    with_torch, install, doctor, symbols, libraries, requires, said, command
):
    install(torch_module(symbols, libraries), TORCH_FIRST, requires=requires)
    finding = only_finding(doctor)
    assert (finding["rule"], finding["file"]) == ("torch", MODULE)
    assert said in finding["message"]
    assert command in finding["fix"].split("`")[1]
    assert finding["names"][0] in import_error(with_torch)


def test_the_manual_shows_what_is_printed(with_torch, install, doctor):
    install(torch_module([CXX_UNTIL_2_12]), TORCH_FIRST, requires=["torch==2.8.0"])
    said = doctor(status=1).replace(str(with_torch.python), "env/bin/python")
    assert block("doctor.md", "cannot load").shows(said)
    usage = doctor_usage()
    assert all(word in usage for word in re.findall("--\\w+", block("doctor.md", "PACKAGE").text))


def doctor_usage():
    return subprocess.check_output(
        [sys.executable, "-m", "ferrule_tools", "doctor", "-h"], text=True
    )


def test_all_files_of_a_package_get_one_cause_and_one_fix(with_torch, install, doctor):
    files = {"demo/libops.so": torch_module([CXX_2_10, CXX_UNTIL_2_12], ["libtorch_cuda.so"])}
    install(torch_module([CXX_UNTIL_2_12]), files)
    said = doctor("demo", status=1)
    assert said.count("built for a torch from 2.10 to 2.12, and this is 2.13") == 2
    assert said.count("fix:") == 1 and "torch==2.12.1" in said


@pytest.mark.parametrize(
    ("tag", "origin", "keep"),
    [
        ("manylinux_2_28", None, "install the release of demo that was made for torch 2.13"),
        ("linux", None, "--no-binary=demo --no-build-isolation demo==1.0`"),
        ("linux", {"url": "file:///us%72", "dir_info": {"editable": True}}, "-e /usr`"),
        (
            "linux",
            {"url": "ssh://h/d", "vcs_info": {"vcs": "git", "commit_id": "1"}},
            "git+ssh://h/d@1`",
        ),
    ],
)
def test_a_rebuild_is_offered_where_there_is_source(with_torch, install, doctor, tag, origin, keep):
    files = {"demo-1.0.dist-info/direct_url.json": json.dumps(origin)} if origin else {}
    install(torch_module([CXX_UNTIL_2_12]), files, tag=f"cp310-abi3-{tag}_{CPU}")
    assert keep in only_finding(doctor)["fix"].partition("to keep this torch")[2]


def test_resolving_beside_a_torch_that_it_excludes_is_a_warning(with_torch, install, doctor):
    install(torch_module([CXX_2_10]), TORCH_FIRST, requires=["torch==2.10.0"])
    assert "demo 1.0: may crash" in doctor("demo", status=0)


def test_a_folder_for_each_release(with_torch, install, doctor):
    good, bad = torch_module([CXX_2_10]), torch_module([CXX_UNTIL_2_12])
    install(files={"demo/torch-2.10/libops.so": good, "demo/torch-2.11/libops.so": good})
    said = doctor("demo", status=0)
    assert "builds for torch 2.10, 2.11, and this is 2.13" in said and "1 may crash" in said
    install(files={"demo/torch-2.10/libops.so": good, "demo/torch-2.13/libops.so": bad})
    assert only_finding(doctor)["file"] == "demo/torch-2.13/libops.so"


def test_a_library_that_no_torch_brings_is_named_apart(with_torch, install, doctor):
    install(torch_module([], ["libtorch_cuda.so", "libhelper.so"]))
    finding = only_finding(doctor)
    assert finding["message"].endswith("without CUDA; it also finds no libhelper.so")
    assert "apt-file search libhelper.so" in finding["fix"]


def test_a_pinned_package_is_swapped_for_its_matching_release(with_torch, install, doctor):
    with_torch.preinstall("pip", "26")
    install(torch_module([CXX_UNTIL_2_12]), requires=["torch==2.8.0"])
    assert "-m pip install --upgrade demo torch==2.13.0`" in only_finding(doctor)["fix"]


def test_a_torch_that_was_cut_short(env, install, doctor):
    files = {
        "torch/__init__.py": "from torch import _C",
        "torch/_C.abi3.so": linked_to("libtorch_python.so", "-Wl,-rpath,$ORIGIN/lib"),
        "torch/lib/libtorch_python.so": library("libtorch_python.so")[:200],
    }
    with zipfile.ZipFile(make_wheel(env.prefix, files, name="torch", version="2.10.0")) as wheel:
        wheel.extractall(env.site)
    install(torch_module([STABLE_2_10]))
    demo, torch = (each["findings"][0]["message"] for each in doctor("--json", status=1))
    assert "torch, which cannot load itself" in demo and "libtorch_python.so is damaged" in torch


def test_without_torch(install, doctor):
    install(torch_module([STABLE_2_10], ["libtorch_cuda.so"]))
    assert "torch is not installed" in only_finding(doctor)["message"]


def test_a_wheel_with_builds_for_other_releases(with_torch, doctor, tmp_path):
    with zipfile.ZipFile(several_builds(tmp_path, "torch")) as wheel:
        wheel.extractall(with_torch.site)
    finding = only_finding(doctor)
    assert "built for torch 2.6, 2.10, and this is 2.13" in finding["message"]
    assert "several GB" in finding["fix"] and "`--torch 2.6,2.10,2.13`" in finding["fix"]
    manifest = with_torch.site / "demo-1.0.dist-info/ferrule-torch.json"
    manifest.write_text(manifest.read_text().replace('"2.10.0"', '"2.13.0"'))
    doctor("demo", status=0)
    (build,) = with_torch.site.glob("**/2.10/**/*.so")
    build.unlink()
    assert f"{build.relative_to(with_torch.site)} is missing" in only_finding(doctor)["message"]


@pytest.mark.parametrize(
    ("module", "said"),
    [
        (lambda _: linked_to("libhelper.so"), "needs libhelper.so: no such library"),
        (lambda _: compile_c(CALLS_HELPER), "needs helper: none of the libraries"),
        (
            lambda _: compile_c(extension("PyNew()", "void PyNew(void);")),
            "another version of Python",
        ),
        (
            lambda to: versioned("libc.so.6", "GLIBC_2.99", to),
            "built for glibc 2.99, and this is 2.",
        ),
        (
            lambda to: versioned("libstdc++.so.6", "GLIBCXX_3.4.99", to),
            "is too old, and ends at GL",
        ),
        (
            lambda _: compile_c(EXTENSION, cpu=OTHER_CPU),
            f"built for {OTHER_CPU}, and this is {CPU}",
        ),
        (lambda _: compile_c(EXTENSION)[:100], "is damaged"),
    ],
)
def test_other_causes(env, install, doctor, tmp_path, module, said):
    install(module(tmp_path))
    finding = only_finding(doctor)
    assert said in finding["message"]
    assert re.search(f"`(uv pip install --python {env.python}|apt-file search) ", finding["fix"])
    assert import_error(env)


@pytest.mark.parametrize(("glibc", "loads"), [((2, 40), True), ((2, 41), False)])
def test_an_executable_stack(env, install, glibc, loads):
    install(edit_stack(compile_c(EXTENSION)))
    (diagnosis,) = examine(Python(env.python, "cp311", [env.site], {}, glibc))
    assert diagnosis.ok == loads


@pytest.mark.parametrize(
    ("source", "glibc", "said"),
    [
        (EXTENSION, "2.17", None),
        (
            CALLS_MEMFD,
            "2.28",
            "GLIBC_2.27 of libc.so.6: it was built for glibc 2.27, and this is 2.17",
        ),
        (CALLS_MEMFD, "2.17", "memfd_create: it was built for glibc 2.27, and this is 2.17"),
    ],
    ids=["sound", "versioned", "unversioned"],
)
def test_on_a_real_old_glibc(tmp_path, tools, source, glibc, said):
    subprocess.run([old_python(), "-m", "venv", "--without-pip", tmp_path], env=CLEAN, check=True)
    with zipfile.ZipFile(native_wheel(tmp_path, compile_c(source, glibc=glibc))) as wheel:
        wheel.extractall(*tmp_path.glob("lib/*/site-packages"))
    python = tmp_path / "bin/python"
    assert (said or "ok") in tools("doctor", "--python", python, status=int(bool(said))).stdout
    assert bool(subprocess.run([python, "-c", "import demo"], env=CLEAN).returncode) == bool(said)


def test_a_module_for_another_python(env, install, doctor):
    install(files={f"demo/_old.cpython-38-{CPU}-linux-gnu.so": compile_c(EXTENSION)})
    assert "1 optional file" in doctor(status=0)
    (env.site / "demo/__init__.py").write_text("from . import _old")
    finding = only_finding(doctor)
    assert "built for Python cp38" in finding["message"]
    assert "another release" in finding["fix"]  # the wheel is for this Python, and would come again


def test_the_loaders_search(env, install, doctor, tmp_path, monkeypatch):
    helper = {"demo.libs/libhelper.so": library("libhelper.so")}
    install(linked_to("libhelper.so", "-Wl,-rpath,$ORIGIN/../demo.libs"), helper)
    assert import_error(env) is None and doctor(status=0)
    install(linked_to("libhelper.so"), helper)
    assert import_error(env)
    _, setting = shlex.split(only_finding(doctor)["fix"].split("`")[1])
    name, _, folder = setting.partition("=")
    monkeypatch.setenv(name, folder)
    assert import_error(env, **{name: folder}) is None and doctor(status=0)
    os.unlink(env.site / "demo.libs/libhelper.so")
    assert "it was deleted from demo 1.0" in only_finding(doctor)["message"]


@pytest.mark.parametrize(
    ("module", "mode"),
    [(lambda: linked_to("libhelper.so"), "0"), (lambda: compile_c(CALLS_HELPER), "c.RTLD_GLOBAL")],
)
def test_a_library_that_python_loads_first_is_no_fault(env, install, doctor, module, mode):
    init = f"import ctypes as c\nc.CDLL(__path__[0] + '/libhelper.so', {mode})\nimport demo._native"
    install(module(), {"demo/libhelper.so": library("libhelper.so"), "demo/__init__.py": init})
    assert import_error(env) is None
    assert len(doctor(status=0).splitlines()) == 1


@pytest.mark.parametrize(
    ("core", "loads"),
    [
        ("try:\n    from .gpu import _native\nexcept ImportError:\n    pass", True),
        ("def later():\n    import demo.gpu._native", True),
        ("try:\n    from .gpu import _native\nexcept ImportError:\n    raise OSError", False),
        ("from .gpu import _native", False),
        ("import demo.gpu._native", False),
    ],
)
def test_a_file_that_the_package_does_without_is_optional(env, install, doctor, core, loads):
    files = {
        "demo/__init__.py": "from demo import _native, core",
        "demo/core.py": core,
        "demo/gpu/_native.abi3.so": linked_to("libcuda.so.1"),
    }
    install(files=files)
    assert (import_error(env) is None) == loads
    assert (len(doctor(status=int(not loads)).splitlines()) == 1) == loads
    assert "NVIDIA's driver is not installed" in doctor("--all", status=int(not loads))


@pytest.mark.parametrize("deleted", ["demo.libs/libhelper.so", "demo/lazy/_native.abi3.so"])
def test_what_was_deleted_is_never_optional(env, install, doctor, deleted):
    files = {
        "demo/lazy/_native.abi3.so": linked_to(
            "libhelper.so", "-Wl,-rpath,$ORIGIN/../../demo.libs"
        ),
        "demo.libs/libhelper.so": library("libhelper.so"),
    }
    install(files=files)
    os.unlink(env.site / deleted)
    assert import_error(env, "import demo.lazy._native")
    assert "--force-reinstall --no-deps demo==1.0" in only_finding(doctor)["fix"]
    env.preinstall("app", "1", ["demo"])
    assert [(d["package"], d["ok"]) for d in doctor("app", "--json", status=1)] == [
        ("app", True),
        ("demo", False),
    ]


def test_a_missing_dependency_is_named(install, doctor):
    install(linked_to("libhelper.so"), requires=["helper>=2", "other; extra == 'all'"])
    assert " 'helper>=2'`, which it requires" in only_finding(doctor)["fix"]


def test_a_library_that_ctypes_opens(env, install, doctor):
    init = "import ctypes; ctypes.CDLL(__path__[0] + '/libengine.so')"
    engine = compile_c("int helper(void); int f() { return helper(); }", link=[library("libno.so")])
    install(files={"demo/__init__.py": init, "demo/libengine.so": engine})
    os.unlink(env.site / MODULE)
    (env.site / "demo-1.0.dist-info/RECORD").write_text("demo/__init__.py,,\ndemo/libengine.so,,")
    assert only_finding(doctor)["names"] == ["libno.so"] and import_error(env)
    os.unlink(env.site / "demo/libengine.so")
    assert "was deleted" in only_finding(doctor)["message"]


@pytest.mark.parametrize("how", ["copied", "pth", "finder", "egg-info"])
def test_packages_that_no_record_lists(env, doctor, tmp_path, how):
    folder = (env.site if how in ("copied", "egg-info") else tmp_path / "my project") / "demo"
    folder.mkdir(parents=True)
    (folder / "__init__.py").write_text("from demo import _native")
    (folder / "_native.abi3.so").write_bytes(compile_c(CALLS_HELPER))
    if how == "pth":
        (env.site / "demo.pth").write_text(str(folder.parent))
    elif how == "finder":
        finder = "__editable___demo_1_0_finder.py"
        (env.site / finder).write_text(f"MAPPING: dict[str, str] = {{'demo': {str(folder)!r}}}\n")
        (env.site / "demo-1.0.dist-info").mkdir()
        (env.site / "demo-1.0.dist-info/RECORD").write_text(f"{finder},,\n")
    elif how == "egg-info":
        (env.site / "demo.egg-info").write_text("Name: demo\nVersion: 1.0\n")
    assert only_finding(doctor)["names"] == ["helper"]
    assert f"{MODULE} needs helper" in doctor(status=1)


def test_names_and_bad_usage(env, install, doctor, tools):
    install(name="Demo_Project")
    for name in ("demo", "demo.project"):
        assert doctor(name, "--json", status=0)[0]["package"] == "demo-project"
    assert "Did you mean 'demo-project'?" in doctor("demo-projcet", status=2)
    assert "There is no /absent" in tools("doctor", "--python", "/absent", status=2).stderr
    assert tools("doctor", "--python", env.prefix).stdout.endswith("ok, 1 package examined\n")


def test_names_from_a_package_stay_text(install, doctor):
    install(linked_to("lib\x1b[2J$(x).so"))
    said = doctor(status=1)
    assert "\x1b" not in said and "apt-file search 'lib" in said


@pytest.mark.parametrize("options", [[], ["--dry-run"]])
def test_inject_makes_the_same_check_before_it_writes(with_torch, tmp_path, capsys, options):
    lazy = {"demo/__init__.py": ""}  # so that trying the import would not notice
    wheel = native_wheel(tmp_path, torch_module([CXX_UNTIL_2_12]), lazy)
    before, arguments = with_torch.tree(), [wheel, "--python", with_torch.python, *options]
    assert "and this is 2.13" in run_inject(capsys, *arguments, status=1)["said"]
    assert with_torch.tree() == before
    assert run_inject(capsys, *arguments, "--allow", MODULE)["changed"]


def test_inject_searches_from_where_the_files_will_be(env, tmp_path, capsys):
    (env.prefix / "lib/libhelper.so").write_bytes(library("libhelper.so"))
    wheel = native_wheel(tmp_path, linked_to("libhelper.so", "-Wl,-rpath,$ORIGIN/../../.."))
    assert run_inject(capsys, wheel, "--python", env.python)["imported"] == ["demo"]
