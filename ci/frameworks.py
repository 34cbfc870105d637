"""`python -m ci.frameworks NAME [WHEEL]`: makes `.nox/NAME` and prints its interpreter.

It holds the wheel, pytest, and one outside framework from PyPI, on conda-forge's CPU torch. With
no arguments, it prints the names.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

from ci.bootstrap import ROOT
from ci.environments import TORCH, requirements
from ferrule_tools.cache import digest, remove_tree
from ferrule_tools.conda import conda_environment
from ferrule_tools.errors import without_traceback
from ferrule_tools.progress import step
from ferrule_tools.venvs import make_venv, uv

# conda-forge supplies torch. The others need CUDA, or PyPI's build of torch.
LEFT_OUT = (
    "fastsafetensors",
    "flashinfer-python",
    "humming-kernels",
    "instanttensor",
    "nvidia-cudnn-frontend",
    "nvidia-cutlass-dsl",
    "pynvvideocodec",
    "quack-kernels",
    "tilelang",
    "tokenspeed-mla",
    "torch",
    "torchaudio",
    "torchcodec",
    "torchvision",
    "triton",
)
_TORCH_2_14 = ("python=3.13", "pytorch ==2.14.1 cpu_mkl*")


@dataclass(frozen=True)
class Framework:
    requirement: str
    conda: tuple[str, ...]
    #: What it imports without declaring.
    extras: tuple[str, ...] = ()


FRAMEWORKS = {
    "vllm-0.36": Framework("vllm==0.36.0", _TORCH_2_14),
    "vllm-0.35": Framework("vllm==0.35.0", _TORCH_2_14),
    # It has no load plan, so the plug-in falls back to load_weights.
    "vllm-0.32": Framework("vllm==0.32.0", TORCH),
    "verl": Framework("verl==0.9.1", TORCH, ("cachetools", "fastapi", "pillow", "uvicorn")),
}


def make_environment(name: str, wheel: Path | None) -> Path:
    framework = FRAMEWORKS[name]
    base = conda_environment("torch", framework.conda)
    folder = ROOT / ".nox" / name
    python = folder / "bin/python"
    wanted = [framework.requirement, *framework.extras, *requirements("frameworks")]
    stamp = folder / digest(folder, base, wanted, LEFT_OUT)
    with step(f"prepare the {name} environment") as current:
        install = ["pip", "install", f"--python={python}"]
        if not stamp.exists():
            remove_tree(folder)
            make_venv(current, folder, base / "bin/python", system_site=True)
            (folder / "left-out.txt").write_text("\n".join(LEFT_OUT))
            uv(current, [*install, f"--excludes={folder / 'left-out.txt'}", *wanted])
            stamp.touch()
        if wheel:
            uv(current, [*install, "--reinstall-package=ferrule", wheel.absolute()])
    return python


if __name__ == "__main__":
    with without_traceback():
        if sys.argv[1:]:
            print(make_environment(sys.argv[1], Path(sys.argv[2]) if sys.argv[2:] else None))
        else:
            print(*FRAMEWORKS)
