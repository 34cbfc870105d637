"""`matrix` and `inject` on other people's wheels from PyPI."""

import json

import pytest
from fixture_targets import Venv
from fixture_wheels import published_wheel

from ci.published import published_sdist
from ferrule_tools.sources.archive import unpack

pytestmark = pytest.mark.timeout(1200)


def test_safetensors_suite_finds_its_data(tools, tmp_path):
    unpack(published_sdist("safetensors==0.8.0"), tmp_path / "source")
    tests = tmp_path / "source/bindings/python/tests"
    # These import other frameworks.
    others = "--ignore-glob=*_flax_* --ignore-glob=*_tf_* --ignore-glob=*_paddle_*"
    arguments = [
        "--tests",
        tests,
        "--torch=2.10/3.12",
        "--with=fsspec",
        f"--pytest-args={others}",
        "-o",
        tmp_path,
    ]
    done = tools("matrix", published_wheel("safetensors==0.8.0"), *arguments, "--json")
    (cell,) = json.loads(done.stdout)["cells"]
    assert cell["passed"] > 50
    assert [path.name for path in (tests / "data").iterdir()] == ["__init__.py"]


def test_a_wheel_for_cuda_torch_is_pointed_to_pypis_build(tools, tmp_path):
    (tmp_path / "test_import.py").write_text("def test_import(): import torchvision")
    wheel = published_wheel("torchvision==0.22.1", python="3.12")
    arguments = ["--tests", tmp_path, "--torch=2.7/3.12", "-o", tmp_path / "out"]
    assert "Use pypi-2.7/3.12." in tools("matrix", wheel, *arguments, status=1).stdout


def test_bitsandbytes_is_refused_until_its_unused_libraries_are_allowed(tools, tmp_path):
    env = Venv(tmp_path / "env")
    for name in ("torch", "numpy", "packaging"):
        env.preinstall(name, "2.10" if name == "torch" else "25")
    command = [
        "inject",
        published_wheel("bitsandbytes==0.50.2"),
        "--python",
        env.python,
        "--dry-run",
    ]
    assert "libbitsandbytes_xpu2025.so" in tools(*command, status=1).stderr
    assert "would install bitsandbytes" in tools(*command, "--allow=libbitsandbytes_xpu*").stdout
