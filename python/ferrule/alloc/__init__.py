"""Allocators: where procs run. Each one's `allocate()` gives a `HostMesh`."""

from ferrule.alloc._allocator import Allocator, Placement
from ferrule.alloc._errors import AllocationError
from ferrule.alloc._local import LocalAllocator
from ferrule.alloc._process import ProcessAllocator

__all__ = ["AllocationError", "Allocator", "LocalAllocator", "Placement", "ProcessAllocator"]
