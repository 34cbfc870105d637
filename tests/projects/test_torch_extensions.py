"""PyPI's own sdists of torch extensions, built unedited and run beside whole installs of torch."""

import re
import zipfile

import pytest
from torch_kit import admitted, beside, build, builds_of, run_python

from ci.published import published_sdist
from ferrule_tools.audit import audit_wheel
from ferrule_tools.sources.archive import unpack

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]
FOR_A100_AND_H100 = ["--cuda", "12.9", "--cuda-arch", "80,90"]


def own_tests(requirement, folder):
    unpack(published_sdist(requirement), folder / "source")
    return (folder / "source/tests").rename(folder / "tests")


def passed(output):
    return int(re.search(r"(\d+) passed", output)[1])


@pytest.fixture(scope="module")
def torchdtw(tools, tmp_path_factory):
    options = ["--python", "3.12", "--torch", "2.10", *FOR_A100_AND_H100]
    sdist = published_sdist("torchdtw==0.4.2")
    return build(tools, sdist, tmp_path_factory.mktemp("dist"), *options)


@pytest.mark.parametrize("cell", ["2.10/3.12", "2.14/3.13", "pypi/3.13"])
def test_torchdtw_passes_its_cpu_tests(torchdtw, cell, tmp_path):
    assert admitted(torchdtw) == [f"2.{minor}" for minor in range(10, 20)]
    assert {"sm_80", "sm_90"} <= set(audit_wheel(torchdtw).gpu_architectures)
    tests = own_tests("torchdtw==0.4.2", tmp_path)
    with beside(cell, torchdtw, "hypothesis") as python:
        said = run_python(python, "-m", "pytest", "-q", "--hypothesis-seed=0", tests, cwd=tmp_path)
        # The package itself loads this one only beside a CUDA torch.
        run_python(python, "-c", "import torchdtw._C_cuda", cwd=tmp_path)
    print(said[-300:])
    assert passed(said) > 30


@pytest.fixture(scope="module")
def torchsort(tools, tmp_path_factory):
    options = ["--python", "3.13", "--torch", "2.7,2.10,2.14"]
    sdist = published_sdist("torchsort==0.1.10")
    return build(tools, sdist, tmp_path_factory.mktemp("dist"), *options)


@pytest.mark.parametrize("release", ["2.7", "2.10", "2.14"])
def test_torchsort_passes_its_tests(torchsort, release, tmp_path):
    assert admitted(torchsort) == ["2.7", "2.10", "2.14"]
    tests = own_tests("torchsort==0.1.10", tmp_path)
    # Its comparison with the paper's code needs a package that is only in a git repository. With
    # little regularisation the answers are known anyway: they are the hard ranks and order.
    (tmp_path / "fast_soft_sort.py").write_text(
        "class pytorch_ops:\n    soft_rank = soft_sort = None"
    )
    exact = """if True:
        import torch, torchsort
        x = torch.randn(8, 50, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        hard = {"regularization_strength": 1e-7}
        torch.testing.assert_close(torchsort.soft_sort(x, **hard), x.sort().values)
        ranks = x.argsort().argsort().double() + 1
        torch.testing.assert_close(torchsort.soft_rank(x, **hard), ranks)
    """
    with beside(f"{release}/3.13", torchsort) as python:
        said = run_python(python, "-m", "pytest", tests, "-k", "not vs_original", cwd=tmp_path)
        run_python(python, "-c", exact, cwd=tmp_path)
    assert passed(said) == 12


def test_torchsort_refuses_another_release(torchsort, tmp_path):
    with beside("2.9/3.13", torchsort) as python:
        said = run_python(python, "-c", "import torchsort", cwd=tmp_path, status=1)
    assert (
        "ImportError: torchsort was built for torch 2.7, 2.10, 2.14, and this is torch 2.9" in said
    )


@pytest.fixture(scope="module")
def torch_scatter(tools, tmp_path_factory):
    options = ["--python", "3.13", "--torch", "2.7,2.10"]
    sdist = published_sdist("torch-scatter==2.1.2")
    return build(tools, sdist, tmp_path_factory.mktemp("dist"), *options)


@pytest.mark.parametrize("release", ["2.7", "2.10"])
def test_torch_scatter_loads_its_libraries_by_path(torch_scatter, release, tmp_path):
    """Its sdist has no tests, so an operator of each library is compared with torch's own."""
    program = """if True:
        import torch, torch_scatter
        x, index = torch.randn(1000, requires_grad=True), torch.arange(1000) // 10
        largest = x.view(100, 10).amax(1)
        for got in (
            torch_scatter.scatter_max(x, index)[0],
            torch_scatter.segment_max_coo(x, index)[0],
            torch_scatter.segment_max_csr(x, torch.arange(0, 1001, 10))[0],
        ):
            torch.testing.assert_close(got, largest)
            gradients = (torch.autograd.grad(y.sum(), x, retain_graph=True) for y in (got, largest))
            torch.testing.assert_close(*gradients)
        print(open("/proc/self/maps").read())
    """
    assert [len(each["libraries"]) for each in builds_of(torch_scatter)] == [4, 4]
    with beside(f"{release}/3.13", torch_scatter) as python:
        maps = run_python(python, "-c", program, cwd=tmp_path)
    loaded = set(re.findall(r"torch_scatter\.torch/([\d.]+)/(\S+)", maps))
    assert [folder for folder, _ in loaded] == [release] * 4


def test_torch_scatter_refuses_another_release(torch_scatter, tmp_path):
    with beside("2.9/3.13", torch_scatter) as python:
        said = run_python(python, "-c", "import torch_scatter", cwd=tmp_path, status=1)
    assert "torch_scatter was built for torch 2.7, 2.10, and this is torch 2.9" in said


def test_vllm_gguf_plugin_holds_code_for_each_gpu(tools, tmp_path):
    options = ["--python", "3.12", "--torch", "2.10", *FOR_A100_AND_H100]
    wheel = build(tools, published_sdist("vllm-gguf-plugin==0.0.5"), tmp_path, *options)
    assert list(audit_wheel(wheel).gpu_architectures) == ["sm_80", "sm_90", "compute_90"]
    with zipfile.ZipFile(wheel) as archive:
        assert any("cudart" in name and name.endswith("/LICENSE") for name in archive.namelist())
    # Its package imports vLLM, so the library is loaded alone, beside a CPU-only torch.
    program = """if True:
        import glob, sysconfig, torch
        torch.ops.load_library(*glob.glob(sysconfig.get_path("platlib") + "/vllm_gguf_plugin/_C*"))
        print(torch.version.cuda, torch.ops._C_gguf.ggml_dequantize)
    """
    with beside("2.10/3.12", wheel) as python:
        assert "None _C_gguf.ggml_dequantize" in run_python(python, "-c", program, cwd=tmp_path)
