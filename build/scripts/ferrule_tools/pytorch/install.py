"""Gets the index's own torch, small enough to keep many releases.

A whole installation is 5.6 GB, most of it NVIDIA's libraries, which a build never calls. Here one
small library stands in for all of them and reports no GPU. Without `--cuda` it also stands in for
torch's own CUDA kernels, which are two thirds of the wheel and are not downloaded.
"""

import ctypes
import email.parser
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ferrule_tools.audit.torch_abi import is_nvidia_library
from ferrule_tools.cache import cached, digest, file_digest
from ferrule_tools.elf import open_elf
from ferrule_tools.errors import ToolError
from ferrule_tools.package_index import IndexWheel, open_wheel
from ferrule_tools.progress import Step, StepError, say, step
from ferrule_tools.pytorch.stand_ins import FILES, Tools, link_stand_in
from ferrule_tools.venvs import make_venv, uv

KERNELS = "libtorch_cuda.so"

_NO_GPU = "libferrule_no_gpu.so"
_NEVER_NEEDED = re.compile(r"torch/test/|torch/lib/libtorch_cuda_linalg\.so")
_GPU_PACKAGES = re.compile(r"nvidia-|cuda-|(pytorch-)?triton")
# Raise this when a change here alters the installed folder.
_LAYOUT = 1


def _name(requirement: str) -> str:
    return canonicalize_name(Requirement(requirement).name)


def is_nvidia(library: str) -> bool:
    """Whether a soname is the driver's, or one of the toolkit's."""
    return library == "libcuda.so.1" or is_nvidia_library(library)


class ImportFailedError(ToolError):
    """`import torch` fails in the environment that was made for it."""


@dataclass(frozen=True)
class Torch:
    """One installed release. `site` holds what its wheel would put in site-packages."""

    wheel: IndexWheel
    site: Path

    @property
    def package(self) -> Path:
        return self.site / "torch"

    def libraries(self) -> dict[str, Path]:
        """By the name under which each is needed."""
        return _libraries(self.site)

    def requirements(self) -> list[str]:
        """What `import torch` needs besides."""
        (metadata,) = self.site.glob("torch-*.dist-info/METADATA")
        fields = email.parser.BytesHeaderParser().parsebytes(metadata.read_bytes())
        return [
            text
            for text in fields.get_all("Requires-Dist", [])
            if "extra" not in str(Requirement(text).marker) and not _GPU_PACKAGES.match(_name(text))
        ]


def cuda_version(wheel: IndexWheel) -> str | None:
    """The CUDA, such as "12.8", that this torch was built with. Only one file is downloaded."""

    def make(folder: Path) -> None:
        with open_wheel(wheel) as archive:
            (folder / "version.py").write_bytes(archive.read("torch/version.py"))

    text = (cached("torch-versions", wheel.filename, make) / "version.py").read_text()
    found = re.search(r"^cuda\b.*= *['\"](\d+\.\d+)", text, re.MULTILINE)
    return found[1] if found else None


def install_torch(wheel: IndexWheel, variables: Mapping[str, str], *, kernels: bool) -> Torch:
    """The release in the cache.

    Args:
        wheel: The release.
        variables: Those of a toolchain for the wheel's CPU.
        kernels: Whether it gets torch's real CUDA kernels.
    """

    def make(site: Path) -> None:
        with (
            step(f"download torch {wheel.version}{' with its kernels' * kernels}") as current,
            tempfile.TemporaryDirectory(dir=site) as scratch,
        ):
            _download(wheel, site, kernels)
            _stand_in_for_cuda(Tools(current, variables, Path(scratch)), site)
        if (config := site / "torch/share/cmake/Caffe2/public/cuda.cmake").exists():
            config.write_bytes((FILES / "no_cuda.cmake").read_bytes() + config.read_bytes())

    made_from = [file_digest(FILES / name) for name in ("stand_in.cpp", "no_cuda.cmake")]
    key = digest(wheel.filename, kernels, _LAYOUT, made_from)
    return Torch(wheel, cached("torch", f"{wheel.version}{'-kernels' * kernels}-{key}", make))


def importable_torch(
    wheel: IndexWheel, variables: Mapping[str, str], python: Path, *, kernels: bool
) -> Torch:
    """As `install_torch`, for this machine's CPU, and with the kernels if its import needs them.

    Raises:
        ToolError: It cannot be downloaded, or does not import on this machine.
    """
    torch = install_torch(wheel, variables, kernels=kernels)
    if not (marker := torch.site / ".needs-kernels").exists():
        try:
            torch_environment(torch, python)
            return torch
        except ImportFailedError:
            if kernels:
                raise
        say(f"  torch {wheel.version} does not import without its kernels, so it gets them")
    torch = importable_torch(wheel, variables, python, kernels=True)
    marker.touch()
    return torch


def _download(wheel: IndexWheel, site: Path, kernels: bool) -> None:
    with open_wheel(wheel) as archive:
        for member in sorted(archive.infolist(), key=lambda member: member.header_offset):
            name = member.filename
            if not _NEVER_NEEDED.match(name) and (kernels or name != f"torch/lib/{KERNELS}"):
                path = Path(archive.extract(member, site))
                if member.external_attr >> 16 & 0o100:
                    path.chmod(0o755)
    # CMake checks that each library of the package exists.
    (site / "torch/lib/libtorch_cuda_linalg.so").touch()


def _libraries(site: Path) -> dict[str, Path]:
    found = [*site.glob("torch.libs/*.so*"), *site.glob("torch/lib/*.so*")]
    return {path.name: path for path in found if path.stat().st_size}


def _stand_in_for_cuda(tools: Tools, site: Path) -> None:
    present, folder = _libraries(site), site / "torch/lib"
    # Only the kernels' library names these, and the bindings call them.
    helpers = [name for name in present if name.startswith("libtorch_nv")]
    loaded = ["libtorch_global_deps.so", "libtorch_python.so", *helpers]
    missing: set[str] = set()
    defined: set[str] = set()
    imported: dict[str, str | None] = {}
    for library in loaded:
        with open_elf(present[library]) as elf:
            loaded += [name for name in elf.needed if name in present and name not in loaded]
            defined.update(elf.defined_names())
            absent = {n for n in elf.needed if n == KERNELS or is_nvidia(n)} - present.keys()
            missing |= absent
            for symbol in elf.undefined() if absent else ():
                is_python = symbol.name.lstrip("_").startswith("Py")
                if symbol.library in absent or not (symbol.version or symbol.weak or is_python):
                    imported[symbol.name] = symbol.version or imported.get(symbol.name)
    # torch imports a few of the C++ library's symbols without a version, as it does its own.
    system = ctypes.CDLL("libstdc++.so.6")
    symbols = {n: v for n, v in imported.items() if n not in defined and not hasattr(system, n)}
    if KERNELS in missing:
        own = {name: symbols.pop(name) for name in list(symbols) if name.startswith("_Z")}
        options = [f"-Wl,-soname,{KERNELS},-rpath,$ORIGIN,--no-as-needed"]
        options += [str(present[name]) for name in helpers]
        link_stand_in(tools, own, folder / KERNELS, quiet=True, options=options)
    if nvidia := missing - {KERNELS}:
        link_stand_in(tools, symbols, folder / _NO_GPU, quiet=True)
        for name in nvidia:
            (folder / name).symlink_to(_NO_GPU)


def install_without_torch(current: Step, arguments: Sequence[str | Path]) -> None:
    """Runs `uv pip install`, which leaves out torch wherever a requirement asks for it."""
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as excludes:
        excludes.write("torch\n")
        excludes.flush()
        option = f"--excludes={Path(excludes.name).as_uri()}"
        uv(current, ["pip", "install", option, *arguments])


def torch_environment(
    torch: Torch, python: Path, requirements: Sequence[str] = (), hook: Path | None = None
) -> Path:
    """A shared virtual environment with that torch.

    Args:
        torch: It is linked into site-packages.
        python: The interpreter.
        requirements: More to install. Any on torch itself is left out.
        hook: A module that each Python of the environment imports as it starts.
    """
    # The project's choice of a package outranks torch's, which caps setuptools in some releases.
    named = set(map(_name, requirements))
    more = [text for text in (*torch.requirements(), "numpy") if _name(text) not in named]
    wanted = sorted({text for text in (*requirements, *more) if _name(text) != "torch"})

    title = "install build requirements" if hook else f"set up torch {torch.wheel.version}"

    def make(folder: Path) -> None:
        with step(title) as current:
            interpreter = make_venv(current, folder, python)
            install_without_torch(current, ["--python", interpreter, "--", *wanted])
            (packages,) = folder.glob("lib/python*/site-packages")
            for entry in torch.site.iterdir():
                (packages / entry.name).symlink_to(entry)
            if hook:
                shutil.copy(hook, packages)
                (packages / f"{hook.stem}.pth").write_text(f"import {hook.stem}\n")
            if not requirements and not hook:
                _check_import(current, interpreter)

    key = digest(torch.site, python, wanted, hook and file_digest(hook))
    return cached("venvs", f"torch-{torch.wheel.release}-{key}", make)


def _check_import(current: Step, interpreter: Path) -> None:
    try:
        current.run([interpreter, "-I", "-c", "import torch"], env={}, cwd=interpreter.parent)
    except StepError as error:
        raise ImportFailedError(
            error.message,
            "The index's torch needs glibc 2.28 or later, and the machine's libstdc++.so.6.",
            detail=error.detail,
        ) from None
