"""The ways to get hosts that come with Ferrule, and the commands `worker` and `keygen`."""

from ferrule.alloc._launchers._attach import attach_to_workers
from ferrule.alloc._launchers._ray import Ray
from ferrule.alloc._launchers._slurm import Slurm
from ferrule.alloc._launchers._ssh import SSH
from ferrule.alloc._launchers._static import Static
from ferrule.alloc._launchers._torchrun import join_ranks

__all__ = ["SSH", "Ray", "Slurm", "Static", "attach_to_workers", "join_ranks"]
