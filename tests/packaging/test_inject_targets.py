"""Targets that refuse a wheel, and targets that can only be read."""

import sys

import pytest
from fixture_targets import Venv, names, pure_wheel, run_inject, tree
from fixture_wheels import CPU, EXTENSION, compile_c, extension, library, make_wheel, native_wheel
from test_audit_rules import CALLS_MEMFD, FAULTS, OTHER_CPU

from ferrule_tools.inject import interpreter


def make_image(root, *, version="3.12", cpu=CPU, glibc="2.28", prefix="usr/local"):
    """The files of a container image that tell which Python it holds. `glibc=None` is musl."""
    libc = library("libc.so.6" if glibc else "libc.musl.so.1", cpu=cpu)
    files = {
        f"{prefix}/bin/python{version}": compile_c(EXTENSION, "-nostdlib", cpu=cpu, link=[libc]),
        f"{prefix}/lib/python{version}/os.py": b"",
        "lib64/libc.so.6" if glibc else f"lib/ld-musl-{cpu}.so.1": (
            libc + f"GNU C Library stable release version {glibc}.".encode()
        ),
    }
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    (root / prefix / "bin/python3").symlink_to(f"/{prefix}/bin/python{version}")
    return root


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"tag": f"cp399-abi3-manylinux2014_{CPU}"}, "needs Python 3.99 or later"),
        ({"tag": f"cp39-cp39-manylinux2014_{CPU}"}, "built for cp39-cp39"),
        ({"metadata": "Requires-Python: >=3.99\n"}, "needs Python >=3.99"),
        ({"tag": f"cp310-abi3-manylinux_2_99_{CPU}"}, "needs glibc 2.99"),
        ({"tag": f"cp310-abi3-manylinux2014_{OTHER_CPU}"}, "another CPU"),
        ({"tag": f"cp310-abi3-musllinux_1_2_{CPU}"}, "musl, not glibc"),
        ({"tag": "cp310-abi3-win_amd64"}, "not for Linux"),
    ],
)
def test_a_wheel_for_another_python_is_refused_before_any_write(options, said, tmp_path, capsys):
    env, wheel = Venv(tmp_path / "env"), native_wheel(tmp_path, **options)
    stamped = tree(env.prefix, times=True)
    assert said in run_inject(capsys, wheel, "--python", env.python, status=1)["error"]
    assert tree(env.prefix, times=True) == stamped


@pytest.mark.parametrize(
    ("version", "tag", "refusal"),
    [
        ("3.15", "cp315-abi3.abi3t", None),
        ("3.15t", "cp315-abi3.abi3t", None),
        ("3.16t", "cp315-abi3.abi3t", None),
        ("3.14", "cp315-abi3.abi3t", "needs Python 3.15 or later"),
        ("3.14t", "cp315-abi3.abi3t", "needs Python 3.15 or later"),
        ("3.15t", "cp310-abi3", "for Pythons with the GIL"),
        ("3.14t", "cp314-cp314t", None),
        ("3.14", "cp314-cp314t", "built for cp314-cp314t"),
    ],
)
def test_which_wheels_a_free_threaded_image_takes(version, tag, refusal, tmp_path, capsys):
    root = make_image(tmp_path / "image", version=version, cpu=OTHER_CPU)
    (site := root / f"usr/local/lib/python{version}/site-packages").mkdir()
    suffix = "cpython-314t" if "cp314t" in tag else tag.replace("-", ".").rpartition(".")[2]
    files = {f"demo/_native.{suffix}.so": compile_c(EXTENSION, cpu=OTHER_CPU)}
    wheel = make_wheel(tmp_path, files, tag=f"{tag}-manylinux_2_28_{OTHER_CPU}")
    result = run_inject(capsys, wheel, "--python", root, "--no-index", status=int(bool(refusal)))
    assert (site / "demo").exists() == (refusal is None)
    assert refusal is None or refusal in result["error"]


@pytest.mark.parametrize(
    ("override", "status"),
    [
        ("def manylinux_compatible(major, minor, cpu): return minor != 17", 1),
        ("def manylinux_compatible(major, minor, cpu): return None", 0),
        ("manylinux2014_compatible = False", 1),
        ("manylinux1_compatible = False", 0),
    ],
)
def test_a_python_may_turn_down_a_manylinux_tag(override, status, tmp_path, capsys):
    env = Venv(tmp_path / "env")
    (env.site / "_manylinux.py").write_text(override)
    result = run_inject(capsys, native_wheel(tmp_path), "--python", env.python, status=status)
    assert ("turns down manylinux_2_17" in result["said"]) == bool(status)
    run_inject(capsys, pure_wheel(tmp_path, "pure"), "--python", env.python)


def test_a_python_that_never_answers_is_ended(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(interpreter, "TIMEOUT", 0.1)
    (python := tmp_path / "python").write_text("#!/bin/sh\nexec sleep 600")
    python.chmod(0o755)
    result = run_inject(capsys, pure_wheel(tmp_path, "pure"), "--python", python, status=1)
    assert "did not finish in 0.1 s" in result["error"]


@pytest.mark.parametrize("rule", ["glibc", "undefined", "machine", "abi3"])
def test_a_tag_that_the_binary_does_not_honour_is_refused(rule, tmp_path, capsys):
    _, named, arguments = FAULTS[rule]
    wheel, folder = native_wheel(tmp_path, **arguments()), tmp_path / "target"
    result = run_inject(capsys, wheel, "--python", sys.executable, "--target", folder, status=1)
    assert named in result["said"]
    assert not folder.exists()


@pytest.mark.parametrize(
    ("image", "wheel", "said"),
    [
        ({"version": "3.9"}, dict, "needs Python 3.10 or later"),
        ({"version": "3.13t"}, dict, "Pythons with the GIL"),
        ({"glibc": None}, dict, "glibc, not musl"),
        ({"cpu": OTHER_CPU}, dict, "another CPU"),
        ({"glibc": "2.12"}, dict, "needs glibc 2.17"),
        ({"glibc": "2.41"}, FAULTS["execstack"][2], "executable stack"),
        (
            {"glibc": "2.17"},
            lambda: {"module": compile_c(CALLS_MEMFD), "tag": f"cp310-abi3-linux_{CPU}"},
            "glibc 2.27",
        ),
    ],
)
def test_an_image_refuses_what_cannot_load_in_it(image, wheel, said, tmp_path, capsys):
    root, wheel = make_image(tmp_path / "image", **image), native_wheel(tmp_path, **wheel())
    stamped = tree(root, times=True)
    assert said in run_inject(capsys, wheel, "--python", root, status=1)["said"]
    assert tree(root, times=True) == stamped


@pytest.mark.parametrize("named", [".", "usr/local", "usr/local/bin/python3"])
def test_an_image_is_written_without_being_run(named, tmp_path, capsys):
    root = make_image(tmp_path / "image", cpu=OTHER_CPU)
    (root / "usr/local/lib/python3.12/site-packages").mkdir()
    before = tree(root)
    wheel = native_wheel(
        tmp_path,
        compile_c(EXTENSION, cpu=OTHER_CPU),
        {"demo-1.0.data/scripts/tool": "#!python\n"},
        tag=f"cp310-abi3-manylinux_2_28_{OTHER_CPU}",
        requires=[f"absent; platform_machine == '{CPU}' or python_version != '3.12'"],
    )
    result = run_inject(capsys, wheel, "--python", root / named, "--no-index")
    assert result["python"] == f"CPython 3.12.0 on {OTHER_CPU}, glibc 2.28"
    assert "import was not tried" in result["notes"][0]
    assert (root / "usr/local/lib/python3.12/site-packages/demo/_native.abi3.so").exists()
    assert (root / "usr/local/bin/tool").read_text() == "#!/usr/local/bin/python3\n"
    run_inject(capsys, "--remove", "demo", "--python", root / named)
    assert tree(root) == before


def test_a_venv_in_an_image_is_not_taken_for_this_machines_python(tmp_path, capsys):
    root = make_image(tmp_path / "image", prefix="usr", version="3.10")
    for folder in ("app/bin", "app/lib/python3.10/site-packages"):
        (root / folder).mkdir(parents=True)
    (root / "app/bin/python").symlink_to("/usr/bin/python3")
    (root / "app/pyvenv.cfg").write_text("home = /usr/bin\nversion = 3.10.4\n")
    result = run_inject(capsys, pure_wheel(tmp_path, "app"), "--python", root / "app")
    assert result["python"].startswith("CPython 3.10.4")
    assert result["site"] == str(root / "app/lib/python3.10/site-packages")


def test_a_debian_image_has_its_own_layout_and_may_be_managed(tmp_path, capsys):
    root, wheel = (
        make_image(tmp_path / "image", prefix="usr"),
        pure_wheel(tmp_path, "app", "1", ["six"]),
    )
    (root / "usr/lib/python3/dist-packages/six-1.16.0.dist-info").mkdir(parents=True)
    (marker := root / "usr/lib/python3.12/EXTERNALLY-MANAGED").touch()
    assert "--target DIR" in run_inject(capsys, wheel, "--python", root, status=1)["fix"]
    marker.unlink()
    result = run_inject(capsys, wheel, "--python", root)
    assert result["site"] == str(root / "usr/local/lib/python3.12/dist-packages")
    assert names(result["kept"]) == ["six 1.16.0"]


def test_an_absolute_link_in_an_image_stays_in_the_image(tmp_path, capsys):
    root, outside = make_image(tmp_path / "image"), tmp_path / "outside"
    outside.mkdir()
    (root / "usr/local/lib/python3.12/site-packages").symlink_to(outside)
    run_inject(capsys, pure_wheel(tmp_path, "app"), "--python", root)
    assert tree(outside) == {}
    assert (root / outside.relative_to("/") / "app.py").exists()


def test_what_the_audit_doubts_is_said_where_no_import_can_settle_it(tmp_path, capsys):
    wheel = native_wheel(tmp_path, compile_c(extension("absent()", "void absent(void);")))
    result = run_inject(capsys, wheel, "--python", make_image(tmp_path / "image"))
    assert "uses absent" in result["notes"][1]


def test_a_program_that_is_not_python_is_never_started(tmp_path, capsys):
    (program := tmp_path / "server").write_text(f"#!/bin/sh\ntouch {tmp_path}/started\n")
    program.chmod(0o755)
    result = run_inject(capsys, pure_wheel(tmp_path, "app"), "--python", program, status=2)
    assert "not started" in result["error"]
    assert not (tmp_path / "started").exists()


@pytest.mark.parametrize(
    "source",
    [
        "int Py_BytesMain(void) { return 0; }",
        "int Py_BytesMain(), Py_Initialize(); int f() { return Py_Initialize() + Py_BytesMain(); }",
    ],
    ids=["static libpython", "shared libpython"],
)
def test_a_host_that_holds_pythons_main_is_not_started(source, tmp_path, capsys):
    (program := tmp_path / "blender").write_bytes(compile_c(source))
    result = run_inject(capsys, pure_wheel(tmp_path, "app"), "--python", program, status=2)
    assert "not started" in result["error"]
