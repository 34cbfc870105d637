"""The one place that knows how torch's versions and builds differ. Nothing here imports torch."""

from __future__ import annotations

import sys

from ferrule._native.tensor import copy

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def is_rocm() -> bool:
    """Whether the imported torch says "cuda" for AMD's GPUs, which NVIDIA's driver cannot serve."""
    version = getattr(sys.modules.get("torch"), "version", None)
    return getattr(version, "hip", None) is not None


def current_stream(device_index: int) -> int:
    """The driver's handle of the calling thread's current stream on a CUDA device."""
    return int(sys.modules["torch"].cuda.current_stream(device_index).cuda_stream)


def deferred_copy(dst: Any, src: Any) -> Callable[[], None]:
    """A copy to be made later, on any thread, but in the order of this thread's current stream."""
    backend = getattr(sys.modules["torch"], dst.device.type, None)
    if backend is None or not hasattr(backend, "current_stream"):
        return lambda: copy(dst, src)
    stream = backend.current_stream(dst.device)

    def run() -> None:
        with backend.stream(stream):
            copy(dst, src)
        stream.synchronize()

    return run
