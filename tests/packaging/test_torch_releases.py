"""One wheel for several releases on torch's C++ ABI, run beside conda-forge's CPU builds."""

import re
import textwrap
import zipfile
from pathlib import Path

import pytest
from torch_kit import admitted, beside, builds_of, run_python

from ci.manual import block
from ferrule_tools.audit import audit_wheel

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
PROJECT = Path(__file__).parent / "programs/torch_probe"
OPTIONS = block("torch-tutorial.md", "my-project").text.split()[3:]
LOAD = "import torch, probe\ntorch.ops.load_library(probe.OPERATORS)\n"


@pytest.fixture(scope="module")
def built(tools, tmp_path_factory):
    return tools("wheel", PROJECT, "-o", tmp_path_factory.mktemp("dist"), *OPTIONS)


@pytest.fixture(scope="module")
def wheel(built):
    return Path(built.stdout.strip())


@pytest.fixture(scope="module", params=["2.7", "2.10"])
def supported(request, wheel, tmp_path_factory):
    """Runs a program beside one of the wheel's releases, which it gets as RELEASE."""
    folder = tmp_path_factory.mktemp("cwd")
    with beside(f"{request.param}/3.12", wheel) as python:
        yield lambda code: run_python(
            python, "-c", f"RELEASE = '{request.param}'\n{textwrap.dedent(code)}", cwd=folder
        )


def test_the_wheel_admits_exactly_its_releases(wheel):
    assert wheel.name == "probe-1.0-cp312-cp312-manylinux_2_28_x86_64.whl"
    assert admitted(wheel) == [each["release"] for each in builds_of(wheel)] == ["2.7", "2.10"]
    assert list(audit_wheel(wheel).torch.may_load) == ["2.7", "2.10"]


def test_each_way_of_loading_gets_the_build_for_that_torch(supported):
    supported("""
        import probe._module  # before torch
        import ctypes, torch
        from probe import built
        torch.ops.load_library(probe.OPERATORS)
        minor = int(RELEASE[2:])
        assert probe._module.MINOR == torch.ops.probe.minor() == minor
        assert probe._module.__name__ == "probe._module"
        assert ctypes.CDLL(probe.OPERATORS).probe_minor() == minor
        assert (built.RELEASE, built.__doc__) == (RELEASE, "Generated.")
        assert built.HERE == probe.__path__[0] + "/built.py"
        assert [name for name in vars(built) if name[:2] != "__"] == ["RELEASE", "HERE"]
    """)


def test_exceptions_keep_their_type_and_message(supported):
    said = supported(
        LOAD + "for how in range(4):\n"
        "    try: torch.ops.probe.fail(how)\n"
        "    except Exception as error: print(repr(error))"
    )
    assert said.splitlines()[-4:] == [
        "RuntimeError('checked 0')",
        "IndexError('no such index')",
        "TypeError('no such type')",
        "ValueError('from the standard library')",
    ]


def test_the_one_openmp_is_torchs(supported):
    assert "the one OpenMP is" in supported((PROJECT / "smoke_test.py").read_text())


def test_the_gate_runs_beside_each_release_whatever_it_calls_its_openmp(built):
    assert re.findall(r"the one OpenMP is (\S+)", re.sub(r"-\w{8}", "-HASH", built.stderr)) == [
        "libgomp-HASH.so.1",
        "libgomp.so.1",
    ]


REFUSED = """
import ctypes, probe, threading, torch
def attempt(action):
    try:
        action()
    except Exception as error:
        while error.__cause__: error = error.__cause__
        print(f"{type(error).__name__}: {error}")
for _ in range(2):
    attempt(lambda: __import__("probe._module"))
    attempt(lambda: torch.ops.load_library(probe.OPERATORS))
attempt(lambda: __import__("probe.built"))
thread = threading.Thread(target=attempt, args=[lambda: ctypes.CDLL(probe.OPERATORS)])
thread.start(); thread.join()
assert "probe.torch/" not in open("/proc/self/maps").read()
"""


def test_another_release_is_refused_by_name(wheel, tmp_path):
    with beside("2.13/3.12", wheel) as python:
        said = run_python(python, "-c", REFUSED, cwd=tmp_path).splitlines()[-6:]
    assert block("torch-tutorial.md", "ImportError").shows(said[0])
    kinds = ["ImportError", "OSError", "ImportError", "OSError", "ImportError", "OSError"]
    for line, kind in zip(said, kinds, strict=True):
        assert line.startswith(
            f"{kind}: probe was built for torch 2.7, 2.10, and this is torch 2.13"
        )


def test_a_nightly_of_a_supported_release_is_refused(supported):
    said = supported("""
        import torch
        torch.version.__version__ = RELEASE + ".0.dev20260101+cpu"
        try: import probe._module
        except ImportError as error: print(error)
    """)
    assert ".0.dev20260101+cpu, a nightly or source build" in said


def test_a_release_that_does_not_compile_is_named_and_the_others_are_kept(tools, tmp_path):
    options = [PROJECT, "-o", tmp_path / "dist", "--python", "3.12", "--env", "FAIL_ON=2.10"]
    said = tools("wheel", *options, "--torch", "2.7,2.10", status=1).stderr
    assert "For torch 2.10: Could not build" in said
    assert "not on this release" in said
    assert "for torch 2.7, are kept" in said
    assert not list(tmp_path.glob("dist/*"))
    said = tools("wheel", *options, "--torch", "2.7").stderr
    assert "nothing has changed since it was built" in said
    (wheel,) = tmp_path.glob("dist/probe-1.0+torch2.7-*")
    assert admitted(wheel) == ["2.7"]
    with zipfile.ZipFile(wheel) as archive:
        assert b'RELEASE = "2.7"' in archive.read("probe/built.py")
