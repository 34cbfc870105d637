"""Allocators: where procs run. Each one's `allocate()` gives a `HostMesh`."""

from importlib import import_module
from typing import TYPE_CHECKING

from ferrule._errors import AllocationError
from ferrule._hosts import Placement
from ferrule._public import publish
from ferrule.alloc._allocator import Allocator, LocalAllocator, ProcessAllocator

__all__ = [
    "SSH",
    "AllocationError",
    "Allocator",
    "Launcher",
    "LocalAllocator",
    "Placement",
    "ProcessAllocator",
    "Ray",
    "RemoteAllocator",
    "Reservation",
    "Slurm",
    "Static",
    "attach_to_workers",
    "join_ranks",
]

if TYPE_CHECKING:
    from ferrule.alloc._launchers import SSH, Ray, Slurm, Static, attach_to_workers, join_ranks
    from ferrule.alloc._remote import Launcher, RemoteAllocator, Reservation
else:

    def __getattr__(name):
        """Loads the names for other hosts on first use. A job on one host needs none of them."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        for package in map(import_module, ("ferrule.alloc._remote", "ferrule.alloc._launchers")):
            globals().update(
                {key: getattr(package, key) for key in package.__all__ if key in __all__}
            )
        publish(globals())
        return globals()[name]


publish(globals())
