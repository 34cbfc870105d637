"""Makes torch describe the build that was asked for, and not the machine that runs it.

Every Python of a torch build's environment imports this as it starts. Projects decide whether to
build kernels from `cpp_extension.CUDA_HOME` and `torch.cuda.is_available()`.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import SimpleNamespace
from typing import Any


def _answer_projects(module: Any, name: str, answer: Callable[..., object]) -> None:
    """torch's own code still gets the truth, or it would go on to start the driver."""
    real = getattr(module, name)

    def function(*arguments: Any, **keywords: Any) -> object:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        return (real if caller.partition(".")[0] == "torch" else answer)(*arguments, **keywords)

    setattr(module, name, function)


def _adjust_torch(torch: Any) -> None:
    torch.version.cuda = os.environ.get("FERRULE_CUDA_VERSION")
    if target := os.environ.get("FERRULE_TARGET_TORCH"):
        torch.utils.cmake_prefix_path = f"{target}/share/cmake"
    if not torch.version.cuda:
        return
    arches = [int(arch.rstrip("af")) for arch in os.environ["FERRULE_CUDA_ARCHES"].split()]

    def capability(device: object = None) -> tuple[int, int]:
        return divmod(arches[device if isinstance(device, int) else 0], 10)

    def properties(device: object = None) -> SimpleNamespace:
        major, minor = capability(device)
        return SimpleNamespace(major=major, minor=minor, name=f"sm_{major}{minor}")

    _answer_projects(torch.cuda, "get_device_properties", properties)
    _answer_projects(torch.cuda, "get_device_name", lambda device=None: properties(device).name)
    _answer_projects(torch.cuda, "get_arch_list", lambda: [f"sm_{arch}" for arch in arches])
    _answer_projects(torch.cuda, "is_available", lambda: True)
    _answer_projects(torch.cuda, "device_count", lambda: len(arches))
    _answer_projects(torch.cuda, "current_device", lambda: 0)
    _answer_projects(torch.cuda, "get_device_capability", capability)


def _adjust_cpp_extension(module: Any) -> None:
    # Left alone, it would find a toolkit in this machine's /usr/local/cuda or /opt/rocm.
    module.CUDA_HOME = os.environ.get("CUDA_HOME")
    module.ROCM_HOME = None
    if target := os.environ.get("FERRULE_TARGET_TORCH"):
        module._TORCH_PATH, module.TORCH_LIB_PATH = target, f"{target}/lib"


_ADJUSTMENTS = {"torch": _adjust_torch, "torch.utils.cpp_extension": _adjust_cpp_extension}


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name in _ADJUSTMENTS else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_adjust(module: Any) -> None:
            execute(module)
            _ADJUSTMENTS[name](module)

        spec.loader.exec_module = execute_and_adjust
        found: ModuleSpec = spec
        return found


sys.meta_path.insert(0, _Finder())
