"""The finished runtime wheel, and every way of asking for it."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from old_glibc import install_for_old_glibc, run_on_old_glibc

from ferrule_tools import pins
from ferrule_tools.cache import file_digest
from ferrule_tools.conda import conda_environment
from ferrule_tools.progress import step
from ferrule_tools.venvs import make_venv
from ferrule_tools.wheel.snapshot import take_snapshot

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def test_it_is_small_and_abi3audit_is_content(runtime_wheel):
    assert runtime_wheel.stat().st_size < 5_000_000
    assert re.search(r"-cp310-abi3-manylinux2014_(\w+)\.manylinux_2_17_\1.whl", runtime_wheel.name)
    run(sys.executable, "-m", "abi3audit", "--strict", runtime_wheel)


def test_it_moves_bytes_on_real_glibc_2_17(runtime_wheel, checkout, tmp_path):
    site = install_for_old_glibc(tmp_path, runtime_wheel)
    code = (
        f"import runpy; runpy.run_path({str(checkout / 'ci/smoke_test.py')!r}, run_name='__main__')"
    )
    assert "another process read and wrote" in run_on_old_glibc(site, code)


@pytest.mark.parametrize("kind", ["system", "conda"])
def test_it_works_in_an_empty_environment(kind, runtime_wheel, checkout, tmp_path):
    if kind == "conda":
        base = conda_environment("python", ["python=3.11"]) / "bin/python"
    elif not (base := shutil.which("python3", path="/usr/bin")):
        pytest.skip("needs a system Python")
    with step("install") as current:
        python = make_venv(current, tmp_path / "venv", base, [runtime_wheel])
    script = shutil.copy(checkout / "ci/smoke_test.py", tmp_path)
    assert "another process read and wrote" in run(python, script, env={}, cwd=tmp_path)


def test_it_holds_no_path_of_the_machine_that_built_it(runtime_wheel, checkout):
    with zipfile.ZipFile(runtime_wheel) as wheel:
        everything = b"".join(map(wheel.read, wheel.namelist()))
    for path in (f"{checkout}/", f"{Path.home()}/.", "/ferrule/work/", "/registry/src/"):
        assert path.encode() not in everything


@pytest.fixture(scope="module")
def clone(checkout, tmp_path_factory):
    """The working tree as a repository of its own, under a path with spaces."""
    folder = tmp_path_factory.mktemp("clone") / "my projects" / "ferrule copy"
    take_snapshot(checkout).copy_to(folder)
    run("git", "init", folder)
    run("git", "add", "-A", cwd=folder)
    run("git", "-c", "user.name=t", "-c", "user.email=t@localhost", "commit", "-m", "t", cwd=folder)
    return folder


def pip_wheel(what, out, **options):
    run(
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "--no-cache-dir",
        "-w",
        out,
        what,
        **options,
    )
    (wheel,) = out.glob("*.whl")
    return wheel


def test_pip_install_of_the_folder_gives_the_portable_build(clone, runtime_wheel, tmp_path):
    hostile = {"CC": "false", "CFLAGS": "-march=native", "RUSTFLAGS": "-Ctarget-cpu=native"}
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path, "."]
    run(*command, cwd=clone, env={**os.environ, **hostile})
    module = "ferrule/_native.abi3.so"
    assert (tmp_path / module).read_bytes() == zipfile.ZipFile(runtime_wheel).read(module)
    assert run("git", "status", "--porcelain", cwd=clone) == ""


def test_a_git_url_gives_the_same_wheel(clone, runtime_wheel, tmp_path):
    assert file_digest(pip_wheel(f"git+{clone.as_uri()}", tmp_path)) == file_digest(runtime_wheel)


def test_the_sdist_stands_alone_and_gives_the_same_wheel(clone, runtime_wheel, tmp_path):
    run(sys.executable, "-m", "build", "--sdist", "-o", tmp_path, clone)
    (sdist,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as tar:
        names = {name.partition("/")[2] for name in tar.getnames()}
    sources = [pins.source(name).file_name for name in ("rdma-core", "libzmq", "libsodium")]
    assert {
        "PKG-INFO",
        "build/libzmq/CMakeLists.txt",
        *(f"third-party/{s}" for s in sources),
    } <= names
    assert file_digest(pip_wheel(sdist, tmp_path / "out")) == file_digest(runtime_wheel)


def test_nox_leaves_no_wheel_when_the_gate_fails(clone, runtime_wheel, tmp_path):
    broken = shutil.copytree(clone, tmp_path / "broken checkout")
    (broken / "ci/smoke_test.py").write_text("raise SystemExit('no bytes moved')\n")
    (broken / "dist").mkdir()
    shutil.copy(runtime_wheel, broken / "dist")
    done = subprocess.run([broken / "ci/nox", "-s", "wheel"], capture_output=True, text=True)
    assert done.returncode == 1
    assert "no bytes moved" in done.stderr
    assert "libgcc_s.so.1 => " in done.stderr
    assert list((broken / "dist").iterdir()) == []
