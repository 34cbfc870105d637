"""NVIDIA's own NCCL, headers and stub driver, downloaded once into the user's cache."""

import sys

from ferrule_tools.cache import cached
from ferrule_tools.conda import conda_environment
from ferrule_tools.progress import step
from ferrule_tools.venvs import uv

NCCL_VERSION = "2.32.7"


def nccl_site():
    """A site-packages folder that holds the NCCL wheel."""
    wanted = f"nvidia-nccl-cu12=={NCCL_VERSION}"

    def make(folder):
        with step("download NCCL") as download:
            options = ["--python", sys.executable, "--target", folder, "--no-deps"]
            uv(download, ["pip", "install", *options, wanted])

    return cached("nvidia", f"nccl-{NCCL_VERSION}", make)


def toolkit():
    """Holds include/cuda.h, and lib/stubs/libcuda.so, which exports all that a driver does."""
    parts = ("cuda-cudart-dev", "cuda-driver-dev", "cuda-crt-dev")
    specs = [f"{part}_linux-64=12.9" for part in parts]
    return conda_environment("cuda-headers", specs, arch="x86_64") / "targets/x86_64-linux"
