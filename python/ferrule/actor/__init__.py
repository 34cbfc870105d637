"""Meshes of processes, and of the actors that live in them."""

from importlib import import_module
from typing import TYPE_CHECKING

from ferrule._errors import (
    ActorError,
    ActorStartError,
    MessageTooLargeError,
    NoSuchDimensionError,
    OutOfRangeError,
    SendQueueFullError,
    SerializationError,
    StopWarning,
    SupervisionError,
    UnreachableError,
)
from ferrule._future import Future
from ferrule._messaging import current_rank
from ferrule._public import publish
from ferrule._runtime import (
    Accumulator,
    Actor,
    ActorMesh,
    ActorStatus,
    Channel,
    Endpoint,
    MeshFailure,
    MeshStatus,
    Port,
    PortReceiver,
    ProcStatus,
    Stream,
    concurrent_endpoint,
    endpoint,
    route_unhandled_faults,
    send,
    unhandled_fault_hook,
)
from ferrule._shape import Extent, Point, ValueMesh
from ferrule.actor._command import BootstrapCommand, default_bootstrap_cmd
from ferrule.actor._context import Context, Instance, context, current_actor_name, current_size
from ferrule.actor._controllers import find_controller, get_or_spawn_controller
from ferrule.actor._distributed import (
    SPMDActor,
    setup_torch_elastic_env,
    setup_torch_elastic_env_async,
)
from ferrule.actor._meshes import HostMesh, ProcMesh, shutdown_context, this_host, this_proc

__all__ = [
    "Accumulator",
    "Actor",
    "ActorError",
    "ActorMesh",
    "ActorStartError",
    "ActorStatus",
    "BootstrapCommand",
    "Channel",
    "Context",
    "Endpoint",
    "Extent",
    "Future",
    "HostMesh",
    "Instance",
    "MeshFailure",
    "MeshStatus",
    "MessageTooLargeError",
    "NoSuchDimensionError",
    "OutOfRangeError",
    "Point",
    "Port",
    "PortReceiver",
    "ProcMesh",
    "ProcStatus",
    "SPMDActor",
    "SendQueueFullError",
    "SerializationError",
    "StopWarning",
    "Stream",
    "SupervisionError",
    "UnreachableError",
    "ValueMesh",
    "attach_to_workers",
    "concurrent_endpoint",
    "context",
    "current_actor_name",
    "current_rank",
    "current_size",
    "default_bootstrap_cmd",
    "endpoint",
    "find_controller",
    "get_or_spawn_controller",
    "send",
    "setup_torch_elastic_env",
    "setup_torch_elastic_env_async",
    "shutdown_context",
    "this_host",
    "this_proc",
    "unhandled_fault_hook",
]

# Programs written for Monarch look for this function here, though it belongs to a higher layer.
if TYPE_CHECKING:
    from ferrule.alloc import attach_to_workers
else:

    def __getattr__(name):
        if name != "attach_to_workers":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module("ferrule.alloc").attach_to_workers


publish(globals())
# The name is looked up for each failure, so that a program can assign its own hook to it.
route_unhandled_faults(lambda failure: unhandled_fault_hook(failure))
