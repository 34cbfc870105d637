"""NVIDIA's own NCCL, headers and stub driver, downloaded once into the user's cache."""

import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from ferrule_tools.cache import cached, file_digest
from ferrule_tools.conda import conda_environment
from ferrule_tools.progress import step
from ferrule_tools.venvs import uv

NCCL_VERSION = "2.32.7"


def nccl_site() -> Path:
    """A site-packages folder that holds the NCCL wheel."""
    wanted = f"nvidia-nccl-cu12=={NCCL_VERSION}"

    def make(folder: Path) -> None:
        with step("download NCCL") as download:
            options = ["--python", sys.executable, "--target", str(folder), "--no-deps"]
            uv(download, ["pip", "install", *options, wanted])

    return cached("nvidia", f"nccl-{NCCL_VERSION}", make)


def toolkit() -> Path:
    """Holds include/cuda.h, and lib/stubs/libcuda.so, which exports all that a driver does."""
    parts = ("cuda-cudart-dev", "cuda-driver-dev", "cuda-crt-dev")
    specs = [f"{part}_linux-64=12.9" for part in parts]
    return conda_environment("cuda-headers", specs, arch="x86_64") / "targets/x86_64-linux"


def simulated_driver(environ: Mapping[str, str] | None = None) -> Path:
    """libcuda.so.1 and NCCL in one, built from labs/simulated_gpu.cpp by `environ`'s `c++`."""
    source = Path(__file__).with_name("labs") / "simulated_gpu.cpp"

    def make(folder: Path) -> None:
        includes = [f"-I{toolkit()}/include", f"-I{nccl_site()}/nvidia/nccl/include"]
        options = ["-std=c++17", "-shared", "-fPIC", "-fvisibility=default"]
        output = ["-Wl,-soname,libcuda.so.1", "-o", str(folder / "libcuda.so.1")]
        subprocess.run(["c++", *options, *output, *includes, source], env=environ, check=True)

    name = f"simulated-{NCCL_VERSION}-{file_digest(source)[:16]}"
    return cached("nvidia", name, make) / "libcuda.so.1"
