"""The doctor.

`ferrule-tools doctor` from start to exit, three times, on a sound environment in the page cache:
PyPI's torch 2.8 with its NVIDIA libraries, and packages for vision, audio, data and notebooks.
`ldd -r` has the real loader link each extension module.
"""

import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.bench_audit import INSTALLED
from benchmarks.harness import Row, commands_in_turns
from ferrule_tools.toolchain.python import install_python
from ferrule_tools.venvs import cached_venv

PACKAGES = (
    "torch==2.8.0", "torchaudio==2.8.0", "torchvision==0.23.0", "cryptography", "datasets",
    "grpcio", "h5py", "ipykernel", "lightgbm", "lxml", "matplotlib", "numba", "onnxruntime",
    "opencv-python-headless", "pandas", "pydantic", "scikit-learn", "scipy", "transformers",
)  # fmt: skip


def environment() -> Path:
    """It takes 8 GB of the cache."""
    return cached_venv("doctor", install_python("3.12") / "bin/python", PACKAGES)


def _doctor(python: Path) -> None:
    command = [sys.executable, "-m", "ferrule_tools", "doctor", "--python", str(python)]
    said = subprocess.run(command, capture_output=True, text=True, env=INSTALLED, check=True).stdout
    if len(said.splitlines()) != 1:
        raise RuntimeError(f"A sound environment should get one line:\n{said}")


def run() -> Iterator[Row]:
    folder = environment()
    python, count = folder / "bin/python", len(list(folder.glob("lib/*/site-packages/*.dist-info")))
    modules = list(folder.glob("lib/*/site-packages/**/*.cpython-*.so"))
    works: dict[str, Callable[[], object]] = {
        "ferrule": partial(_doctor, python),
        "import torch": partial(
            subprocess.check_call, [python, "-c", "import torch"], env=INSTALLED
        ),
        "ldd -r": partial(subprocess.run, ["ldd", "-r", *modules], capture_output=True),
    }
    times = commands_in_turns(works, repeat=3)
    seconds = times.pop("ferrule")
    met = count >= 100 and seconds < 10
    yield Row(f"Check an environment of {count} packages", "s", seconds, times, "10 s", met)
