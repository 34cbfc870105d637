"""Tells from names alone what belongs to torch, and to which of its ABIs."""

import os
import re
from collections.abc import Iterable
from typing import Literal

from ferrule_tools.audit.demangle import demangled
from ferrule_tools.elf import open_elf

Abi = Literal["stable", "c++"]
StringAbi = Literal["old", "new"]

# Each library that extensions link, and those of this list that it loads in a CUDA build.
LOADS = {
    "libc10.so": (),
    "libc10_cuda.so": ("libc10.so",),
    "libtorch_cpu.so": ("libc10.so",),
    "libtorch_cuda.so": ("libc10_cuda.so", "libtorch_cpu.so"),
    "libtorch.so": ("libtorch_cuda.so",),
    "libtorch_python.so": ("libtorch.so",),
}
CUDA_LIBRARIES = frozenset({"libc10_cuda.so", "libtorch_cuda.so"})
OPENMP = "libgomp.so.1"

_TORCH_LIBRARY = re.compile(
    r"lib(?:shm|torch|c10|(?:torch|c10)_(?:cpu|python|global_deps|nvshmem|cuda\w*|hip|xpu))\.so"
)
_NVIDIA_LIBRARY = re.compile(
    r"lib(?:cudart|cublas(?:Lt)?|cudnn\w*|cufft|curand|cusolver|cusparse(?:Lt)?|cufile|cupti"
    r"|nccl|nvrtc|nvJitLink|nvToolsExt|nvshmem_host)\.so\.\d+(?:\.\d+)*"
)
# These are numbered like CUDA itself. A bundled copy has a hash in its name.
_CUDA_NUMBERED = re.compile(r"lib(?:cudart|cublas(?:Lt)?|nvrtc)(?:[-.]\w+)?\.so\.(\d{1,2})[.\d]*")
_STABLE = ("aoti_torch_", "torch_")
# A function, variable, vtable, type or thunk whose outermost namespace is one of torch's.
_CXX = re.compile(
    r"_Z(?:T[VITHW]|T[hv][\dn_]+)?N[rVK]*[RO]?(?:3c10|2at|5torch|6caffe2|4c10d)"
    r"|_ZN8pybind116detail11type_casterIN(?:3c10|2at)|(?:_Z\d+)?THP[A-Z]"
)
_OLD_STRING = re.compile(r"std::string\b")
_LIBCXX = re.compile(r"St(?:3__[12]|6__ndk1)")


def is_torch_library(name: str) -> bool:
    """Whether a soname is one of torch's own, in any build of it."""
    return bool(_TORCH_LIBRARY.fullmatch(name))


def is_nvidia_library(name: str) -> bool:
    """Whether a soname is one that a CUDA build of torch brings. The driver's is not."""
    return bool(_NVIDIA_LIBRARY.fullmatch(name))


def comes_with_torch(name: str) -> bool:
    return is_torch_library(name) or is_nvidia_library(name)


def exports_are_known(library: str) -> bool:
    """Whether the table has all that the library could define in torch's namespaces."""
    return library in (*LOADS, OPENMP) or is_nvidia_library(library) or "libpython" in library


def cuda_major(libraries: Iterable[str]) -> int | None:
    """The release of CUDA that these sonames belong to, if any of them tells."""
    found = (_CUDA_NUMBERED.fullmatch(name) for name in libraries)
    return max((int(match[1]) for match in found if match), default=None)


def loaded_with(libraries: Iterable[str]) -> set[str]:
    """These libraries, and those of torch that they load."""
    return {found for name in libraries for found in (name, *loaded_with(LOADS.get(name, ())))}


def is_torch_symbol(name: str) -> bool:
    """Whether a symbol is named as torch names its own. It need not exist."""
    return name.startswith(_STABLE) or bool(_CXX.match(name))


def has_new_strings(name: str) -> bool:
    """Whether a symbol exists only under libstdc++'s new string ABI."""
    return "cxx11" in name


def has_old_strings(name: str) -> bool:
    """Whether a symbol takes a string of libstdc++'s old ABI."""
    return "Ss" in name and _OLD_STRING.search(demangled(name)) is not None


def has_libcxx_types(name: str) -> bool:
    """Whether a symbol was compiled against libc++, which no Linux build of torch uses."""
    return bool(_LIBCXX.search(name))


def abi_of_symbols(names: Iterable[str]) -> Abi | None:
    """The ABI of torch that a file with these imports uses, or None if it imports none of torch."""
    torch = [name for name in names if is_torch_symbol(name)]
    if not torch:
        return None
    return "stable" if all(name.startswith(_STABLE) for name in torch) else "c++"


def abi_of(path: str | os.PathLike[str]) -> Abi | None:
    """The ABI of torch that a library uses, or None if it imports none of torch.

    Raises:
        ElfError: The file is not a well-formed ELF file.
    """
    with open_elf(path) as elf:
        return abi_of_symbols(symbol.name for symbol in elf.undefined() if not symbol.weak)
