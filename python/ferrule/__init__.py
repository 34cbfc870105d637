"""Actor meshes, one-sided buffers and a tensor store, on any torch or none.

| Package | For |
|---|---|
| `ferrule.actor` | meshes of processes and actors, calls, ports and supervision |
| `ferrule.alloc` | where procs run: threads, this host, ssh, Slurm, Ray, workers or torchrun |
| `ferrule.buffer` | one-sided reads and writes of another process's memory |
| `ferrule.collective` | NCCL collectives between actors |
| `ferrule.store` | a versioned tensor store, for syncing weights |

docs/architecture.md maps the private packages below these.
"""

from ferrule import _interpreter

_interpreter.check()

from ferrule._errors import (  # noqa: E402
    FerruleError,
    FerruleTimeoutError,
    FerruleTypeError,
    FerruleValueError,
    ResourceLimitError,
    UnavailableError,
)
from ferrule._future import Future  # noqa: E402
from ferrule._native import VERSION as __version__  # noqa: E402
from ferrule._nvidia import CudaError  # noqa: E402
from ferrule._public import publish  # noqa: E402
from ferrule._settings import configure  # noqa: E402

__all__ = [
    "CudaError",
    "FerruleError",
    "FerruleTimeoutError",
    "FerruleTypeError",
    "FerruleValueError",
    "Future",
    "ResourceLimitError",
    "UnavailableError",
    "__version__",
    "configure",
]

publish(globals())
