"""The one place that knows how torch's versions and builds differ. Nothing here imports torch."""

from __future__ import annotations

import sys


def is_rocm() -> bool:
    """Whether the imported torch says "cuda" for AMD's GPUs, which NVIDIA's driver cannot serve."""
    version = getattr(sys.modules.get("torch"), "version", None)
    return getattr(version, "hip", None) is not None


def current_stream(device_index: int) -> int:
    """The driver's handle of the calling thread's current stream on a CUDA device."""
    return int(sys.modules["torch"].cuda.current_stream(device_index).cuda_stream)
