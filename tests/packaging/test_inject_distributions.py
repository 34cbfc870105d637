"""The runtime, injected into Pythons that other people made, moves bytes and spawns actors."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from fixture_targets import CLEAN, Venv, names, pure_wheel, run_inject, tree
from fixture_wheels import CPU, published_wheel
from old_glibc import old_python
from system_packages import need
from test_audit_rules import OTHER_CPU

from ci.manual import block
from ferrule_tools.conda import conda_environment
from ferrule_tools.venvs import cached_venv

pytestmark = pytest.mark.slow

DEBIAN = Path("/usr/bin/python3")
# Imports by name, so that PyInstaller bundles nothing on the runtime's behalf.
WORK = """
import importlib, os, sys
parts = ("ferrule.actor", "ferrule.alloc", "ferrule.buffer", "ferrule.store")
actor, alloc, buffer, store = map(importlib.import_module, parts)

class Holder(actor.Actor):
    @actor.endpoint
    def share(self):
        self.data = bytearray(b"from the actor" * 1000)
        self.buffer = (buffer.TCPBuffer, buffer.RDMABuffer)[actor.current_rank().rank](self.data)
        return self.buffer

    @actor.endpoint
    def report(self):
        return bytes(self.data[:4]), os.getpid(), sys.prefix, os.confstr("CS_GNU_LIBC_VERSION")

named = os.environ.get("PROC_PYTHON")
host = alloc.ProcessAllocator(python=named).allocate() if named else actor.this_host()
with host.spawn_procs(per_host={"procs": 2}) as procs:
    holders = procs.spawn("holders", Holder)
    for remote in holders.share.call().get(timeout=120).values():
        copy = bytearray(remote.size())
        remote.read_into(copy).get()
        assert copy == b"from the actor" * 1000
        remote.write_from(b"back").get()
    heads, pids, prefixes, libcs = zip(*holders.report.call().get(timeout=120).values())
    sys.modules["ferrule"].configure(python=named)
    store.initialize(mesh=procs).get(timeout=120)
    store.put("key", b"stored" * 100_000).get(timeout=120)
    assert store.get("key").get(timeout=120) == b"stored" * 100_000
    store.shutdown().get(timeout=120)
assert heads == (b"back", b"back") and len({*pids, os.getpid()}) == 3
print(f"worked in {prefixes[0]} on {libcs[0]}")
"""


@pytest.fixture
def inject(runtime_wheel, capsys):
    return lambda *options, status=0: run_inject(capsys, runtime_wheel, *options, status=status)


def run(*command, **variables):
    env = {**CLEAN, **{name: str(value) for name, value in variables.items()}}
    return subprocess.run(command, env=env, cwd="/", capture_output=True, text=True, timeout=240)


def works(*command, **variables):
    """The prefix and the C library of the actors' Python."""
    done = run(*command, **variables)
    match = re.search("worked in (.*) on (.*)", done.stdout)
    assert done.returncode == 0 and match, done.stdout + done.stderr
    return Path(match[1]), match[2]


def private_copy(prefix, folder):
    """Only what a Python needs to run, since the original is not ours to write."""
    bulk = shutil.ignore_patterns("test", "*.a", "share", "site-packages", "*.opt-?.pyc")
    return shutil.copytree(prefix, folder, symlinks=True, ignore=bulk)


def conda_python(version):
    return conda_environment(f"python-{version}", [f"python={version}"])


def test_a_venv_without_pip(inject, capsys, tmp_path):
    env = Venv(tmp_path / "env")
    before = env.tree()
    result = inject("--python", env.python)
    assert [package["name"] for package in result["installed"]] == ["ferrule", "cloudpickle"]
    assert works(env.python, "-c", WORK)[0] == env.prefix
    assert inject("--python", env.python)["changed"] is False
    run_inject(capsys, "--remove", "ferrule", "--python", env.python)
    assert env.tree() == before


def test_pyenv(inject, tmp_path):
    """The one Python that cannot be fetched here: pyenv compiles it, from outside any index."""
    root = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    found = sorted(p for p in root.glob("versions/*") if re.fullmatch(r"3\.1\d\.\d+", p.name))
    if not found:
        pytest.skip("needs a Python from pyenv, 3.10 or later")
    prefix = private_copy(found[-1], tmp_path / "pyenv")
    inject("--python", prefix / "bin/python")
    assert works(prefix / "bin/python", "-c", WORK)[0] == prefix


@pytest.mark.parametrize("version", ["2.7", "3.9"])
def test_an_old_python_is_refused(version, inject, tmp_path):
    result = inject("--python", conda_python(version), "--target", tmp_path, status=1)
    assert "needs Python >=3.10" in result["error"]


def test_debians_system_python(inject, tmp_path):
    need(list(Path("/usr/lib").glob("python3*/EXTERNALLY-MANAGED")), "python3")
    refusal = inject("--python", DEBIAN, "--dry-run", status=1)
    assert "externally managed" in refusal["error"]
    assert "--target DIR" in refusal["fix"] and "PYTHONPATH=DIR" in refusal["fix"]
    inject("--python", DEBIAN, "--target", tmp_path)
    assert works(DEBIAN, "-B", "-c", WORK, PYTHONPATH=tmp_path)[0] == Path("/usr")


def test_conda_forge(inject, tmp_path):
    prefix = private_copy(conda_python("3.15"), tmp_path / "conda")
    inject("--python", prefix)
    assert works(prefix / "bin/python", "-c", WORK)[0] == prefix


def test_a_relocated_conda_pack_environment(inject, tmp_path):
    packer = cached_venv("conda-pack", sys.executable, ["conda-pack==0.9.2"]) / "bin/conda-pack"
    packed, prefix = tmp_path / "env.tar", tmp_path / "moved here"
    done = run(packer, "-q", "-p", conda_python("3.10"), "-o", packed, "--ignore-missing-files")
    assert done.returncode == 0, done.stderr
    with tarfile.open(packed) as archive:
        archive.extractall(prefix, **({"filter": "tar"} if hasattr(tarfile, "tar_filter") else {}))
    assert run(prefix / "bin/python", prefix / "bin/conda-unpack").returncode == 0
    inject("--python", prefix / "bin/python")
    assert works(prefix / "bin/python", "-c", WORK)[0] == prefix


def test_glibc_2_17(inject, capsys, tmp_path):
    assert "glibc 2.17" in inject("--python", old_python(), "--target", tmp_path)["python"]
    assert works(old_python(), "-c", WORK, PYTHONPATH=tmp_path)[1] == "glibc 2.17"
    if CPU == "x86_64":
        liar = published_wheel("torchmonarch==0.7.0")
        options = ["--python", old_python(), "--target", tmp_path]
        assert "statx@GLIBC_2.28" in run_inject(capsys, liar, *options, status=1)["said"]


def test_a_glibc_2_17_root(inject, tmp_path):
    """Injected from outside, as into an unpacked image, and then entered."""
    need(shutil.which("bwrap"), "bubblewrap")
    # Ubuntu 24.04 refuses it to all but root.
    need(not run("bwrap", "--bind", "/", "/", "true").returncode, "bubblewrap, and user namespaces")
    source, root = (old_python().parents[1] / "lib").resolve().parent, tmp_path / "root"
    (sysroot,) = source.glob("*-conda-linux-gnu/sysroot")
    shutil.copytree(sysroot / "lib64", root / "lib64", symlinks=True)
    (root / "lib").symlink_to("lib64")
    for part in ("bin", "lib"):
        private_copy(source / part, root / "opt/conda" / part)
    result = inject("--python", root)
    assert "glibc 2.17" in result["python"]
    assert "import was not tried" in result["notes"][0]
    enter = ["bwrap", "--bind", root, "/", "--dev", "/dev", "--proc", "/proc", "--tmpfs", "/tmp"]
    python = ["/opt/conda/bin/python", "-c", WORK]
    assert works(*enter, *python, TMPDIR="/tmp") == (Path("/opt/conda"), "glibc 2.17")


def test_gdbs_embedded_python(inject, tmp_path):
    gdb, folder = Path("/usr/bin/gdb"), tmp_path / "site"
    need(gdb.exists() and DEBIAN.exists(), "gdb and python3")
    refusal = inject("--python", gdb, status=2)
    (python,) = re.findall(r"\((python3\.\d+)\)", refusal["fix"])
    inject("--python", DEBIAN.with_name(python), "--target", folder)
    (script := tmp_path / "work.py").write_text(
        f"import sys\nsys.path.insert(0, {str(folder)!r})\n{WORK}"
    )
    assert works(gdb, "-nx", "-batch", "-x", script)[0] == Path("/usr")


def test_a_pyinstaller_folder(inject, runtime_wheel, tmp_path):
    """The wheel's hook bundles all that the runtime needs, and nothing that is optional."""
    freeze, removal, injection = block("inject.md", "pyinstaller").lines
    # conda-forge's interpreter is static, and PyInstaller needs libpython.
    base = conda_environment("freezer", ["python=3.12", "pyinstaller", "binutils"])
    (tmp_path / "app.py").write_text(
        f"import os, sys\nif 'PROGRAM' in os.environ: sys.exit(exec(os.environ['PROGRAM']))\n{WORK}"
    )
    shutil.copy(runtime_wheel, tmp_path)

    def typed(*lines, **variables):
        path = f"{base / 'bin'}:{Path(sys.executable).parent}:{os.environ['PATH']}"
        script = "\n".join(['cd "$0"', *lines])
        variables |= {"PATH": path, "PYINSTALLER_CONFIG_DIR": tmp_path}
        done = run("sh", "-ec", script, tmp_path, **variables)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    inject("--python", base / "bin/python", "--target", tmp_path / "site")
    (tmp_path / "site/torch.py").touch()
    typed(freeze, PYTHONPATH=tmp_path / "site")
    shutil.rmtree(tmp_path / "site")
    app = tmp_path / "dist/app/app"
    assert works(app, PROC_PYTHON=base / "bin/python")[0] == base
    assert "No module named 'torch'" in run(app, PROGRAM="import torch").stderr

    typed(removal)
    assert "not started" in inject("--python", app, status=2)["error"]
    assert "No module named 'ferrule'" in run(app).stderr

    assert "CPython 3.12" in typed(injection)
    assert "ProcessAllocator(python=" in run(app).stderr
    assert works(app, PROC_PYTHON=base / "bin/python")[0] == base
    example = block("inject.md", "ProcessAllocator").text
    example = example.replace("/opt/python3.12", str(base)) + "procs.initialized.get()"
    done = run(app, PROGRAM=example)
    assert done.returncode == 0, done.stderr


def test_two_pythons_that_cannot_exchange_code_say_so_at_spawn(inject, tmp_path):
    old, new = (conda_python(version) / "bin/python" for version in ("3.10", "3.15"))
    inject("--python", old, "--target", tmp_path)
    done = run(old, "-B", "-c", WORK, PYTHONPATH=tmp_path, PROC_PYTHON=new)
    error = done.stderr.rpartition("Error: ")[2]
    assert done.returncode == 1 and "Python 3.10" in error and "Python 3.15" in error, done.stderr


def test_free_threaded_python_refuses_and_does_not_crash(inject, tmp_path):
    python = conda_environment("free-threaded", ["python-freethreading=3.14"]) / "bin/python"
    assert "with the GIL" in inject("--python", python, "--target", tmp_path, status=1)["error"]
    assert tree(tmp_path) == {}
    inject("--python", conda_python("3.15"), "--target", tmp_path)
    done = run(python, "-c", "import ferrule.buffer", PYTHONPATH=tmp_path)
    assert done.returncode == 1
    assert re.search("ImportError: .*free-threaded", done.stderr)


def test_pypy_takes_pure_wheels_only(inject, capsys, tmp_path):
    python = conda_environment("pypy", ["pypy3.9"]) / "bin/pypy3"
    options = ["--python", python, "--target", tmp_path / "site"]
    assert "built for CPython" in inject(*options, status=1)["error"]
    assert run_inject(capsys, pure_wheel(tmp_path, "app"), *options)["imported"] == ["app"]


def test_a_prefix_for_another_cpu(inject, capsys, tmp_path):
    foreign = conda_environment(f"python-{OTHER_CPU}", ["python=3.12"], arch=OTHER_CPU)
    prefix = private_copy(foreign, tmp_path / "foreign")
    assert "another CPU" in inject("--python", prefix, status=1)["error"]
    app = pure_wheel(tmp_path, "app", requires=["psutil==7.2.2"])
    result = run_inject(capsys, app, "--python", prefix)
    assert names(result["installed"]) == ["app 1.0", "psutil 7.2.2"]
    (wheel_file,) = prefix.glob("lib/python3.12/site-packages/psutil-*/WHEEL")
    assert OTHER_CPU in wheel_file.read_text()
