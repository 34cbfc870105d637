"""One-sided buffers: another process reads and writes your memory while your code runs on.

    handle = RDMABuffer(weights)          # in the owner; send it anywhere by pickle
    handle.read_into(mine).get()          # in any other process

This package uses no actor, so it works between any two processes.
"""

# A map of this package:
#   _handle, _action, _memory          the public classes, and the caller's objects as memory
#   _allocate                          memory that peers on this host map
#   _owner                             registering memory, and listening
#   _target, _peer                     a reader's view of one buffer and of its owner
#   _start, _futures                   starting transfers, falling back, and waiting
#   _adapters, _backend, _rdma, _gpu   the backends; the bytes move in crates/transfer
#   _process                           state that a fork resets, and the callback thread
#   _traffic                           the counters that `ferrule check` reads
# Names imported as themselves are for `ferrule info` and `ferrule check`, and are not public.

from ferrule._errors import UnavailableError
from ferrule._public import publish
from ferrule.buffer._action import RDMAAction
from ferrule.buffer._adapters import get_rdma_backend, is_ibverbs_available, is_rdma_available
from ferrule.buffer._allocate import allocate
from ferrule.buffer._backend import Backend, register_backend
from ferrule.buffer._errors import (
    AbsentError,
    BufferDroppedError,
    BufferRefusedError,
    FallbackWarning,
    ForkError,
    OwnerLostError,
    RangeError,
    ReadOnlyError,
    TransferError,
    TransferTimeoutError,
)
from ferrule.buffer._handle import RDMABuffer, TCPBuffer
from ferrule.buffer._memory import GpuMemory as GpuMemory
from ferrule.buffer._memory import RawMemory
from ferrule.buffer._owner import host_id, stats
from ferrule.buffer._rdma_settings import nccl_variables as nccl_variables
from ferrule.buffer._rdma_settings import rdma_overrides as rdma_overrides
from ferrule.buffer._traffic import Traffic as Traffic
from ferrule.buffer._traffic import traffic_with as traffic_with

__all__ = [
    "AbsentError",
    "Backend",
    "BufferDroppedError",
    "BufferRefusedError",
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
    "allocate",
    "get_rdma_backend",
    "host_id",
    "is_ibverbs_available",
    "is_rdma_available",
    "register_backend",
    "stats",
]

publish(globals())
