"""NCCL collectives between the procs of a mesh.

`_communicator` is the public handle, `_group` sets it up over its procs, `_member` is its actor in
each, and `_rank` runs and watches that proc's operations.
"""

from ferrule._nvidia import CudaError
from ferrule._public import publish
from ferrule.collective._communicator import Communicator
from ferrule.collective._rank import CollectiveError, CollectiveTimeoutError

__all__ = ["CollectiveError", "CollectiveTimeoutError", "Communicator", "CudaError"]

publish(globals())
