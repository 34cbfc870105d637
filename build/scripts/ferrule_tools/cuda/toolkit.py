"""Installs a release of NVIDIA's toolkit from conda-forge, laid out as build systems expect it."""

import os
import platform
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ferrule_tools import pins
from ferrule_tools.cache import cached, digest, file_digest
from ferrule_tools.conda import SUBDIRS, conda_environment
from ferrule_tools.elf import open_elf
from ferrule_tools.errors import UsageError

WRAPPER = Path(__file__).parent / "files" / "nvcc.py"

# torch's headers include these libraries' own. Each package also has a stub to link against.
_LIBRARIES = ("libcublas", "libcufft", "libcurand", "libcusolver", "libcusparse", "cuda-nvrtc")
_PROFILE = """\
TOP = $(_HERE_)/..
CICC_PATH = $(TOP)/nvvm/bin
NVVMIR_LIBRARY_DIR = $(TOP)/nvvm/libdevice
PATH += $(CICC_PATH):$(_HERE_):
INCLUDES += "-I$(TOP)/include" $(_SPACE_)
LIBRARIES =+ $(_SPACE_) "-L$(TOP)/lib64/stubs" "-L$(TOP)/lib64"
"""
# From CUDA 13 on, Thrust and CUB have a folder of their own.
_CCCL = 'SYSTEM_INCLUDES += "-isystem" "$(TOP)/include/cccl" $(_SPACE_)\n'


@dataclass(frozen=True)
class Toolkit:
    """One installed release.

    Attributes:
        release: Such as "12.9".
        home: What `CUDA_HOME` names.
        packages: The conda environment that `home` links into.
    """

    release: str
    home: Path
    packages: Path

    @property
    def static_runtime(self) -> Path:
        return self.home / "lib64/libcudart_static.a"

    def ask_nvcc(self, option: str) -> str:
        return subprocess.check_output([self.home / "libexec/nvcc", option], text=True)

    def shared_libraries(self) -> dict[str, Path]:
        """Stubs of cuBLAS, the driver and so on, by the name under which each is needed."""
        found = {}
        for path in sorted(self.home.glob("lib64/stubs/*.so")):
            with open_elf(path) as elf:
                found[elf.soname or path.name] = path
        return found


def cuda_release(text: str) -> str:
    """The pinned release that `text` names. A major version alone means its newest.

    Raises:
        UsageError: None is pinned.
    """
    known = list(pins.cuda())
    if matching := [each for each in known if text.strip() in (each, each.partition(".")[0])]:
        return matching[-1]
    raise UsageError(
        f"Cannot build with CUDA {text!r}.",
        f"The releases are: {', '.join(known)}. With --torch, `auto` takes each torch's own.",
    )


def install_toolkit(release: str) -> Toolkit:
    pin, subdir = pins.cuda()[release], SUBDIRS[platform.machine()]
    compiler = ("cuda-nvcc-tools", f"cuda-nvcc-dev_{subdir}", "cuda-nvvm-impl")
    runtime = (f"cuda-{part}_{subdir}" for part in ("cudart-static", "cudart-dev", "driver-dev"))
    specs = [
        f"cuda-version={release}",
        *(f"{name}=={pin['nvcc']}" for name in compiler),
        *(f"{name}=={pin['cudart']}" for name in runtime),
        *(f"{name}-dev" for name in _LIBRARIES),
        *["cuda-nvtx-dev"] * pin.get("nvtx", True),
        *("cuda-cuobjdump", "cuda-profiler-api"),
    ]
    packages = conda_environment(f"cuda-{release}", specs, without=[*_LIBRARIES, "libnvjitlink"])
    key = digest(packages, file_digest(Path(__file__)), file_digest(WRAPPER))
    home = cached("cuda", f"{release}-{key}", partial(_lay_out, packages, pin["nvcc"]))
    return Toolkit(release, home, packages)


def _lay_out(packages: Path, version: str, home: Path) -> None:
    (target,) = packages.glob("targets/*")
    for name in ("bin", "libexec", "lib64/stubs"):
        (home / name).mkdir(parents=True)
    (home / "include").symlink_to(target / "include")
    (home / "nvvm").symlink_to(packages / "nvvm")
    (home / "lib").symlink_to("lib64")
    # meson looks only here, and reads the release from this file.
    (home / "targets" / target.name).mkdir(parents=True)
    for name in ("include", "lib", "lib64"):
        (home / "targets" / target.name / name).symlink_to(home / name)
    (home / "version.txt").write_text(f"CUDA Version {version}\n")
    for program in (packages / "bin").iterdir():
        if not program.name.startswith("nvcc"):
            (home / "bin" / program.name).symlink_to(program)
            (home / "libexec" / program.name).symlink_to(program)
    # nvcc reads the profile beside its own file, so a symbolic link would not do.
    os.link(packages / "bin/nvcc", home / "libexec/nvcc")
    (home / "libexec/nvcc.profile").write_text(_PROFILE + _CCCL * (home / "include/cccl").exists())
    shutil.copy(WRAPPER, home / "libexec")
    command = shlex.join(str(home / "libexec" / name) for name in (WRAPPER.name, "nvcc"))
    (home / "bin/nvcc").write_text(f'#!/bin/sh\nexec "$FERRULE_CUDA_PYTHON" -IS {command} "$@"\n')
    (home / "bin/nvcc").chmod(0o755)
    for archive in target.glob("lib/*.a"):
        (home / "lib64" / archive.name).symlink_to(archive)
    for stub in target.glob("lib/stubs/*.so"):
        (home / "lib64/stubs" / stub.name).symlink_to(stub)
        (home / "lib64" / stub.name).symlink_to(stub)
    # NVTX has only headers now, and torch 2.7's CMake package still looks for the old files.
    (home / "nvToolsExt.h").write_text("#include <nvtx3/nvToolsExt.h>\n")
    (home / "lib64/libnvToolsExt.so").write_text("/* Nothing to link. */\n")
    # Whoever asks for the shared runtime gets the static one.
    (home / "lib64/libcudart.so").write_text(f"INPUT({home}/lib64/libcudart_static.a)\n")


def parse_arches(text: str) -> list[str]:
    """Reads `--cuda-arch`. Each is such as "80" or "90a", oldest first.

    Raises:
        UsageError: An item is not a GPU architecture.
    """
    arches = set()
    for item in re.split(r"\s*[,;]\s*|\s+", text.strip()):
        match = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d[af]?)(?:\+PTX)?", item, re.ASCII)
        if not match:
            raise UsageError(
                f"--cuda-arch holds {item!r}, which is not a GPU architecture.",
                "Write it as 80,90: the compute capabilities, such as 80 for an A100.",
            )
        arches.add(match[1] + match[2])
    return sorted(arches, key=lambda arch: (int(arch.rstrip("af")), arch))
