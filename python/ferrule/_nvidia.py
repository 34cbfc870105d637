"""Finding NCCL. Nothing is loaded until it is asked for."""

from __future__ import annotations

import os
import sys

from ferrule._errors import FerruleError
from ferrule._native.devices import Nccl
from ferrule._settings import Setting

_SONAME = "libnccl.so.2"

NCCL_LIBRARY: Setting[str | None] = Setting(
    "nccl_library",
    None,
    str,
    f"The path of {_SONAME}, for a process that has not loaded one. By default NVIDIA's pip "
    "package, and then the system's.",
)


class CudaError(FerruleError, RuntimeError):
    """A call into the CUDA driver or NCCL failed."""


def nccl() -> Nccl:
    """The copy that the process has loaded, or else the best that it can load."""
    if named := NCCL_LIBRARY.get():
        return Nccl([named])
    # pip's comes first: a torch that is imported later binds to whichever copy is loaded, and
    # that is the one it was built for.
    packaged = (os.path.join(entry or ".", "nvidia/nccl/lib", _SONAME) for entry in sys.path)
    return Nccl([*filter(os.path.exists, packaged), _SONAME])
