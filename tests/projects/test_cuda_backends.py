"""Small projects through each backend: with kernels and no torch, and with torch through CMake."""

import platform
import shutil
import textwrap
from pathlib import Path

import pytest
from old_glibc import SERIES
from torch_kit import beside, build, builds_of, run_python

from ferrule_tools.audit import audit_wheel
from ferrule_tools.cache import file_digest
from ferrule_tools.toolchain.python import install_python
from ferrule_tools.wheel.finish import extract

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
GPUS = ["--cuda-arch", "80,90"]

KERNEL = """
    #include <cuda_runtime.h>
    namespace { __global__ void fill(int *out) { *out = 42; } }
    extern "C" int launch() {
        int *out, value = 0;
        if (cudaError_t status = cudaMalloc(&out, sizeof value)) return -status;
        fill<<<1, 1>>>(out);
        cudaMemcpy(&value, out, sizeof value, cudaMemcpyDeviceToHost);
        return value;
    }
"""
MODULE = """
    #include <Python.h>
    int launch(void);
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "demo", NULL, -1, NULL};
    PyMODINIT_FUNC PyInit_demo(void) {
        PyObject *module = PyModule_Create(&definition);
        PyModule_AddIntConstant(module, "RESULT", launch());
        return module;
    }
"""
BACKENDS = {
    "scikit-build-core": "scikit_build_core.build",
    "meson-python": "mesonpy",
    "setuptools": "setuptools.build_meta",
}
WITHOUT_TORCH = {
    "scikit-build-core": {
        "CMakeLists.txt": """
            cmake_minimum_required(VERSION 3.24)
            project(demo LANGUAGES C CXX CUDA)
            find_package(Python COMPONENTS Development.Module REQUIRED)
            find_package(CUDAToolkit REQUIRED)
            Python_add_library(demo MODULE WITH_SOABI module.c kernel.cu)
            set_target_properties(demo PROPERTIES CUDA_ARCHITECTURES 70)
            target_link_libraries(demo PRIVATE CUDA::cudart)
            install(TARGETS demo DESTINATION .)
        """
    },
    "meson-python": {
        "meson.build": """
            project('demo', 'c', 'cpp', 'cuda')
            import('python').find_installation(pure: false).extension_module(
                'demo', 'module.c', 'kernel.cu', dependencies: dependency('cuda'), install: true)
        """
    },
}


def project(folder, backend, files):
    pyproject = f"""
        build-system = {{ requires = ["{backend}"], build-backend = "{BACKENDS[backend]}" }}
        project = {{ name = "demo-ops", version = "1.0" }}
    """
    (folder / "demo").mkdir()
    for name, text in {"pyproject.toml": pyproject, **files}.items():
        (folder / "demo" / name).write_text(textwrap.dedent(text))
    return folder / "demo"


def kernel_project(folder, backend, kernel=KERNEL):
    return project(
        folder, backend, {"module.c": MODULE, "kernel.cu": kernel, **WITHOUT_TORCH[backend]}
    )


def result_of(wheel, folder):
    extract(wheel, folder / "site")
    python = install_python(SERIES) / "bin/python"
    return int(run_python(python, "-c", "import demo; print(demo.RESULT)", cwd=folder / "site"))


@pytest.mark.parametrize(
    ("backend", "cuda"),
    [
        ("scikit-build-core", "12.9"),
        ("meson-python", "12.9"),
        ("scikit-build-core", "12.4"),
        ("scikit-build-core", "13.0"),
        ("meson-python", "12.6"),
        ("meson-python", "13.1"),
        ("meson-python", "13.2"),
    ],
)
def test_kernels_without_torch(tools, tmp_path, backend, cuda):
    options = ["--python", SERIES, "--cuda", cuda, *GPUS]
    wheel = build(tools, kernel_project(tmp_path, backend), tmp_path, *options)
    assert "manylinux2014" in wheel.name
    assert list(audit_wheel(wheel).gpu_architectures) == ["sm_80", "sm_90", "compute_90"]
    # 35 is the static runtime's own answer where there is no driver.
    assert result_of(wheel, tmp_path) == (42 if shutil.which("nvidia-smi") else -35)


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA GPU")
def test_a_kernel_runs(tools, tmp_path):
    folder = kernel_project(tmp_path, "scikit-build-core")
    options = ["--python", SERIES, "--cuda", "12.9", "--cuda-arch", "75"]
    assert result_of(build(tools, folder, tmp_path, *options), tmp_path) == 42


def test_kernels_are_the_same_bytes_each_time(tools, tmp_path):
    folder = kernel_project(tmp_path, "scikit-build-core")
    options = ["--cuda", "12.9", *GPUS, "--env", "CCACHE_DISABLE=1", "--env"]
    first, second = (
        build(tools, folder, tmp_path / n, *options, f"RUN={tmp_path / n}") for n in "ab"
    )
    assert file_digest(first) == file_digest(second)


def test_a_wheel_with_no_kernel_is_not_delivered(tools, tmp_path):
    folder = kernel_project(tmp_path, "meson-python", 'extern "C" int launch() { return 0; }')
    said = tools("wheel", folder, "-o", tmp_path / "dist", "--cuda", "12.9", status=1).stderr
    assert "holds no kernel" in said
    assert not (tmp_path / "dist").exists()


OPERATORS = """
    #include <torch/library.h>
    #include <torch/version.h>
    int64_t helper();
    TORCH_LIBRARY(demo, m) { m.def("minor", []() -> int64_t { return helper(); }); }
"""
HELPER = """
    #include <c10/util/Exception.h>
    #include <torch/version.h>
    int64_t helper() { TORCH_WARN("from the helper"); return TORCH_VERSION_MINOR; }
"""
ON_THE_GPU = """
    #include <c10/cuda/CUDAStream.h>
    #include <cublas_v2.h>
    #include <torch/library.h>
    __global__ void nothing() {}
    TORCH_LIBRARY_FRAGMENT(demo, m) {
        m.def("launch", [] { nothing<<<1, 1, 0, c10::cuda::getCurrentCUDAStream()>>>(); });
        m.def("blas", [] { cublasHandle_t handle; cublasCreate(&handle); });
    }
"""
WITH_TORCH = """
    cmake_minimum_required(VERSION 3.24)
    project(demo LANGUAGES CXX)
    find_package(Torch REQUIRED)
    add_library(helper SHARED helper.cpp)
    add_library(operators MODULE operators.cpp)
    target_link_libraries(helper PUBLIC ${TORCH_LIBRARIES})
    target_link_libraries(operators PRIVATE helper)
    if(CMAKE_CUDA_COMPILER)
      target_sources(operators PRIVATE gpu.cu)
      target_link_libraries(operators PRIVATE CUDA::cublas)
    endif()
    set_target_properties(operators PROPERTIES INSTALL_RPATH $ORIGIN/lib)
    install(TARGETS operators DESTINATION demo)
    install(TARGETS helper DESTINATION demo/lib)
    install(FILES __init__.py DESTINATION demo)
"""


@pytest.fixture
def cmake_project(tmp_path):
    load = "import torch\ntorch.ops.load_library(__path__[0] + '/liboperators.so')"
    sources = {"operators.cpp": OPERATORS, "helper.cpp": HELPER, "gpu.cu": ON_THE_GPU}
    files = {"CMakeLists.txt": WITH_TORCH, "__init__.py": load, **sources}
    return project(tmp_path, "scikit-build-core", files)


def test_find_package_torch_with_libraries_that_need_each_other(tools, cmake_project, tmp_path):
    wheel = build(tools, cmake_project, tmp_path, "--python", "3.12", "--torch", "2.10,2.16")
    assert [len(each["libraries"]) for each in builds_of(wheel)] == [2, 2]
    with beside("2.10/3.12", wheel) as python:
        program = "import demo, torch; assert torch.ops.demo.minor() == 10"
        assert "from the helper" in run_python(python, "-c", program, cwd=Path("/"))


def test_a_call_that_needs_cuda_raises_beside_a_cpu_only_torch(tools, cmake_project, tmp_path):
    options = ["--python", "3.12", "--torch", "2.7,2.10", "--cuda", "auto", *GPUS]
    wheel = build(tools, cmake_project, tmp_path, *options)
    assert [each["cuda"] for each in builds_of(wheel)] == ["12.6", "12.8"]
    program = """if True:
        import demo, pytest, torch
        assert torch.ops.demo.minor() == 10
        for operator in (torch.ops.demo.launch, torch.ops.demo.blas):
            with pytest.raises(RuntimeError, match="needs CUDA, and torch 2.10.0 was built"):
                operator()
    """
    with beside("2.10/3.12", wheel) as python:
        run_python(python, "-c", program, cwd=Path("/"))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="is a cross build from x86_64")
def test_a_cross_build(tools, checkout, tmp_path):
    options = ["--python", "3.12", "--torch", "2.10", "--arch", "aarch64"]
    wheel = build(tools, checkout / "tests/packaging/programs/torch_probe", tmp_path, *options)
    assert wheel.name.endswith("manylinux_2_28_aarch64.whl")
    assert list(audit_wheel(wheel).torch.may_load) == ["2.10"]
