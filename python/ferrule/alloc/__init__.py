"""Allocators: where procs run. Each one's `allocate()` gives a `HostMesh`."""

from ferrule._errors import AllocationError
from ferrule.alloc._allocator import Allocator, Placement
from ferrule.alloc._local import LocalAllocator
from ferrule.alloc._process import ProcessAllocator

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ferrule.alloc._ranks import join_ranks
    from ferrule.alloc._ray import Ray
    from ferrule.alloc._remote import RemoteAllocator
    from ferrule.alloc._slurm import Slurm
    from ferrule.alloc._ssh import SSH
    from ferrule.alloc._static import Static

__all__ = [
    "SSH",
    "AllocationError",
    "Allocator",
    "LocalAllocator",
    "Placement",
    "ProcessAllocator",
    "Ray",
    "RemoteAllocator",
    "Slurm",
    "Static",
    "join_ranks",
]

# Every agent and proc imports this package, and none of them needs these.
_ON_FIRST_USE = {
    "Ray": "_ray",
    "RemoteAllocator": "_remote",
    "SSH": "_ssh",
    "Slurm": "_slurm",
    "Static": "_static",
    "join_ranks": "_ranks",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(__import__(f"{__name__}.{_ON_FIRST_USE[name]}", fromlist=[name]), name)
