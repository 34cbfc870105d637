"""Reads how a build's libraries use torch, and loosens their ties to CUDA and to OpenMP.

Afterwards no library names a CUDA or an OpenMP library. It reaches torch's own through
libtorch.so, in whichever build of torch is there, and under whatever name that build gave them.
"""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from ferrule_tools.audit.torch_abi import OPENMP, abi_of_symbols, is_torch_library, is_torch_symbol
from ferrule_tools.elf import open_elf
from ferrule_tools.pytorch.install import KERNELS, Torch, is_nvidia
from ferrule_tools.pytorch.stand_ins import Tools
from ferrule_tools.pytorch.unversion import unversion

_TORCH_CUDA = re.compile(r"lib(c10_cuda|torch_cuda\w*|torch_nv\w+|caffe2_nvrtc)\.so")


@dataclass
class Library:
    """One binary of one build.

    Attributes:
        path: Its file.
        needed: The libraries that it names.
        exports: What it defines.
        imports: What it cannot be loaded without.
        uses_torch: It names one of torch's libraries, or calls torch.
        uses_openmp: It calls OpenMP.
        cuda_imports: The imports that only a CUDA build of torch, or NVIDIA's libraries, define.
        nvidia: NVIDIA's shared libraries that it calls.
    """

    path: Path
    needed: list[str]
    exports: set[str]
    imports: set[str]
    uses_torch: bool
    uses_openmp: bool
    cuda_imports: set[str] = field(default_factory=set)
    nvidia: list[str] = field(default_factory=list)


@cache
def _exports(path: Path) -> frozenset[str]:
    with open_elf(path) as elf:
        return frozenset(elf.defined_names())


def read_library(path: Path, torch: Torch, nvidia: Mapping[str, Path]) -> Library:
    """`nvidia` has the toolkit's shared libraries, by the name under which each is needed."""
    with open_elf(path) as elf:
        needed = list(elf.needed)
        imports = {symbol.name for symbol in elf.undefined() if not symbol.weak}
        exports = {symbol.name for symbol in elf.defined()}
    abi = abi_of_symbols(imports)
    uses_torch = abi is not None or any(map(is_torch_library, set(needed) - {OPENMP}))
    library = Library(path, needed, exports, imports, uses_torch, OPENMP in needed)
    if not uses_torch:
        return library
    own = torch.libraries()
    for_cuda = [_exports(own[name]) for name in ("libc10_cuda.so", KERNELS) if name in own]
    if found := {name for name in imports if any(name in each for each in for_cuda)}:
        for_cpu = [_exports(own[name]) for name in ("libc10.so", "libtorch_cpu.so")]
        library.cuda_imports = {
            name
            for name in found
            if is_torch_symbol(name) and not any(name in each for each in for_cpu)
        }
    for name in needed:
        if name in nvidia and (called := imports & _exports(nvidia[name])):
            library.nvidia.append(name)
            library.cuda_imports |= called
    return library


def patchelf(tools: Tools, path: Path, *edits: Iterable[str]) -> None:
    """One run for each edit: patchelf can damage a file when it is given several at once."""
    for edit in edits:
        tools.run(["patchelf", *edit, path])


def loosen(tools: Tools, library: Library) -> None:
    """Makes the library name only those of torch's libraries that every build of torch has."""
    dropped = [
        name
        for name in library.needed
        if name == OPENMP
        or (
            library.uses_torch
            and (_TORCH_CUDA.fullmatch(os.path.basename(name)) or is_nvidia(name))
        )
    ]
    unversion(library.path, dropped)
    patchelf(tools, library.path, *(["--remove-needed", name] for name in dropped))
    library.needed = [name for name in library.needed if name not in dropped]
    if (library.uses_torch or library.uses_openmp) and "libtorch.so" not in library.needed:
        patchelf(tools, library.path, ["--add-needed", "libtorch.so"])
        library.needed.append("libtorch.so")
