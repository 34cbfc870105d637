"""NCCL collectives between the procs of a mesh."""

from ferrule._nvidia import CudaError
from ferrule.collective._communicator import Communicator
from ferrule.collective._rank import CollectiveError, CollectiveTimeoutError

__all__ = ["CollectiveError", "CollectiveTimeoutError", "Communicator", "CudaError"]
