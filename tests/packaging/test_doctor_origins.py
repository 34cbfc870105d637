"""The doctor examines what an import finds, and its cures respect where that came from."""

import json
import os
import shlex
import subprocess
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import test_doctor
from fixture_wheels import CPU, EXTENSION, compile_c, extension, native_wheel
from test_audit_rules import CALLS_HELPER, torch_module
from test_audit_torch import CXX_UNTIL_2_12, INVENTED
from test_doctor import import_error, only_finding

from ferrule_tools.inject.discovery import find_target
from ferrule_tools.matrix.runner import _torch_misfit

env, install, doctor = test_doctor.env, test_doctor.install, test_doctor.doctor
with_torch = test_doctor.with_torch
ORIGIN = "demo-1.0.dist-info/direct_url.json"


@pytest.mark.parametrize("how", ["installed", "copied", "alone"])
def test_pythonpath_comes_first(env, install, doctor, tmp_path, monkeypatch, how):
    folder = tmp_path / "extra"
    with zipfile.ZipFile(native_wheel(tmp_path, compile_c(CALLS_HELPER), version="2.0")) as wheel:
        names = [name for name in wheel.namelist() if how != "copied" or "dist-info" not in name]
        wheel.extractall(folder, names)
    if how != "alone":
        install()
        doctor(status=0)
    monkeypatch.setenv("PYTHONPATH", str(folder))
    assert import_error(env, PYTHONPATH=str(folder))
    assert (f"in {folder} shadows demo 1.0 in {env.site}" in doctor(status=1)) == (how != "alone")
    # --target would delete a folder of source.
    assert (f"--target={folder}" in only_finding(doctor)["fix"]) == (how != "copied")


def test_the_users_site_is_examined(env, doctor, tmp_path, monkeypatch):
    (env.prefix / "pyvenv.cfg").write_text(
        (env.prefix / "pyvenv.cfg").read_text().replace("packages = false", "packages = true")
    )
    monkeypatch.delenv("PYTHONNOUSERSITE", raising=False)
    monkeypatch.setenv("PYTHONUSERBASE", str(tmp_path / "user"))
    with zipfile.ZipFile(native_wheel(tmp_path, compile_c(CALLS_HELPER))) as wheel:
        wheel.extractall(tmp_path / "user" / env.site.relative_to(env.prefix))
    assert only_finding(doctor)["names"] == ["helper"]


def test_a_wheel_from_a_file_is_reinstalled_from_it(env, install, doctor, tmp_path, monkeypatch):
    (tmp_path / "my wheels").mkdir()
    wheel = native_wheel(tmp_path / "my wheels")
    origin = {ORIGIN: json.dumps({"url": wheel.as_uri(), "archive_info": {}})}
    install(compile_c(CALLS_HELPER), origin)
    assert f"SOURCE is what {wheel} was built from" in only_finding(doctor)["fix"]
    install(compile_c(EXTENSION)[:100], origin)
    monkeypatch.setenv("PATH", str(tmp_path))  # which has no uv
    command = shlex.split(only_finding(doctor)["fix"].split("`")[1])
    assert command[-1] == str(wheel)
    subprocess.run([*command, "--offline", "--no-cache"], check=True)
    assert import_error(env) is None
    install(compile_c(EXTENSION)[:100], origin)
    wheel.unlink()
    assert f"{wheel}, which is gone" in only_finding(doctor)["fix"]


@pytest.mark.parametrize(("needs", "ending"), [(">=3.99", " demo`."), (">=3", " demo==1.0`.")])
def test_a_release_for_other_pythons_is_not_pinned(env, install, doctor, needs, ending):
    files = {f"demo/_{name}.cpython-399.so": compile_c(EXTENSION) for name in "ab"}
    files["demo/__init__.py"] = "from . import _a, _b"
    install(files=files, tag=f"cp399-cp399-linux_{CPU}", metadata=f"Requires-Python: {needs}\n")
    said = doctor(status=1)
    assert f"{ending}\n" in said
    assert "_a.cpython-399.so (like demo/_b.cpython-399.so) cannot be loaded: it was" in said


@pytest.mark.parametrize("symbol", [CXX_UNTIL_2_12, INVENTED])
def test_a_pinned_torch_is_the_cure_before_any_library(with_torch, install, doctor, symbol):
    install(torch_module([symbol], ["libtorch_cuda.so", "libsox.so"]), requires=["torch==2.7.0"])
    fix = only_finding(doctor)["fix"]
    assert "torch==2.7.0`" in fix and "made for torch 2.13, in a build without CUDA" in fix
    assert "apt-file" not in fix and "--no-binary" not in fix


@pytest.mark.parametrize(
    ("numpy", "core", "warned"),
    [("2.1.0", "core", True), ("2.1.0", "_core", False), ("1.26.4", "core", False)],
)
def test_a_module_for_numpy_1(env, install, doctor, numpy, core, warned):
    words = f'const char *words[] = {{"_ARRAY_API", "numpy.{core}._multiarray_umath"}};'
    install(compile_c(extension(top=words)), requires=["numpy"])
    env.preinstall("numpy", numpy)
    assert ("built against NumPy 1" in doctor(status=0)) == warned


def test_a_prefix_here_outranks_a_command(env, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert find_target("env", None).site == env.site.resolve()
    (tmp_path / "python").mkdir()  # source, and no prefix
    monkeypatch.setenv("PATH", str(env.python.parent), prepend=os.pathsep)
    assert find_target("python", None).site == env.site.resolve()


def test_the_matrix_gives_the_audits_whole_command(tmp_path):
    wheel = native_wheel(tmp_path, torch_module([CXX_UNTIL_2_12]))
    said = _torch_misfit(wheel, SimpleNamespace(torch="2.13"), Path("my dist/demo.whl"))
    assert "`ferrule-tools audit 'my dist/demo.whl'` says why" in said
