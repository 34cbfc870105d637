"""One-sided buffers: another process reads and writes your memory while your code runs on."""

from ferrule._errors import UnavailableError
from ferrule.buffer._action import RDMAAction
from ferrule.buffer._backend import Backend, register_backend
from ferrule.buffer._errors import (
    BufferDroppedError,
    FallbackWarning,
    ForkError,
    OwnerLostError,
    RangeError,
    ReadOnlyError,
    TransferError,
    TransferTimeoutError,
)
from ferrule.buffer._handle import RDMABuffer, TCPBuffer
from ferrule.buffer._memory import RawMemory
from ferrule.buffer._owner import host_id, stats
from ferrule.buffer._paths import get_rdma_backend, is_ibverbs_available, is_rdma_available

__all__ = [
    "Backend",
    "BufferDroppedError",
    "FallbackWarning",
    "ForkError",
    "OwnerLostError",
    "RDMAAction",
    "RDMABuffer",
    "RangeError",
    "RawMemory",
    "ReadOnlyError",
    "TCPBuffer",
    "TransferError",
    "TransferTimeoutError",
    "UnavailableError",
    "get_rdma_backend",
    "host_id",
    "is_ibverbs_available",
    "is_rdma_available",
    "register_backend",
    "stats",
]
