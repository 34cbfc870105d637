"""The tutorial, followed on the example: a stable-ABI operator with a CPU and a CUDA kernel."""

import shlex
import shutil
from xml.etree import ElementTree

import pytest
from torch_kit import admitted, builds_of

from ci.manual import ROOT, block
from ferrule_tools.audit import audit_wheel
from ferrule_tools.config import load_config
from ferrule_tools.elf import open_elf
from ferrule_tools.wheel.finish import binaries, extract

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
EXAMPLE = "examples/torch-extension"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / EXAMPLE, folder / EXAMPLE)
    return folder


@pytest.fixture(scope="module")
def said(tools, folder):
    command = shlex.split(block("torch-tutorial.md", "--cuda 12.9").text)
    return tools(*command[1:], cwd=folder).stderr


@pytest.fixture(scope="module")
def wheel(folder, said):
    (wheel,) = folder.glob("dist/*")
    return wheel


def test_the_tutorial_quotes_the_example(said, wheel, tmp_path):
    assert (
        block("torch-tutorial.md", "extension = (").text
        in (ROOT / EXAMPLE / "setup.py").read_text()
    )
    pyproject = (ROOT / EXAMPLE / "pyproject.toml").read_text()
    assert block("torch-tutorial.md", "smoke-test =").text in pyproject
    assert block("torch-tutorial.md", "the wheel has kernels").shows(said), said
    assert wheel.name == "softclip-1.0-cp310-abi3-manylinux_2_28_x86_64.whl"
    (tmp_path / "pyproject.toml").write_text(block("torch-tutorial.md", "cuda-arch =").text)
    config = load_config(tmp_path / "pyproject.toml")
    assert (config.torch, config.cuda, config.cuda_arch) == ("2.7-2.16", "auto", "80,90")


def test_one_build_serves_every_later_release(wheel):
    assert [each["release"] for each in builds_of(wheel)] == ["2.10"]
    assert admitted(wheel) == [f"2.{minor}" for minor in range(10, 20)]


def test_it_holds_the_kernels_with_a_hidden_static_runtime_and_its_licence(wheel, tmp_path):
    assert list(audit_wheel(wheel).gpu_architectures) == ["sm_80", "sm_90", "compute_90"]
    extract(wheel, tmp_path)
    for binary in binaries(tmp_path):
        with open_elf(binary) as elf:
            assert [name for name in elf.needed if "cuda" in name] == []
            assert [s.name for s in elf.symbols() if s.name.lstrip("_").startswith("cuda")] == []
    (licence,) = tmp_path.glob("*.dist-info/licenses/cuda-cudart-static*/LICENSE")
    assert "NVIDIA" in licence.read_text()


def test_its_tests_pass_beside_cpu_only_builds_of_torch(tools, folder, wheel):
    words = shlex.split(block("torch-tutorial.md", "ferrule-tools matrix").text)
    tools(*(wheel if word.endswith(".whl") else word for word in words[1:]), cwd=folder)
    suites = ElementTree.parse(folder / "reports/matrix/junit.xml").getroot()
    assert [suite.get("name") for suite in suites] == ["2.10/3.12", "2.13/3.12"]
    assert len(suites.findall("*/*[@name='test_bad_input_raises']")) == 2
