"""Meshes of processes, and of the actors that live in them."""

from ferrule._errors import (
    ActorError,
    ActorStartError,
    MessageTooLargeError,
    SendQueueFullError,
    SerializationError,
    SupervisionError,
)
from ferrule._future import Future
from ferrule._shape import Extent, Point, ValueMesh
from ferrule.actor._actor import Actor, concurrent_endpoint, endpoint
from ferrule.actor._actor_mesh import ActorMesh
from ferrule.actor._attach import attach_to_workers
from ferrule.actor._context import (
    Context,
    context,
    current_actor_name,
    current_rank,
    current_size,
)
from ferrule.actor._controllers import find_controller, get_or_spawn_controller
from ferrule.actor._distributed import setup_torch_elastic_env, setup_torch_elastic_env_async
from ferrule.actor._endpoint import Accumulator, Endpoint, send
from ferrule.actor._host_mesh import HostMesh, shutdown_context, this_host
from ferrule.actor._ports import Channel, Port
from ferrule.actor._proc_mesh import ProcMesh, this_proc
from ferrule.actor._receiver import PortReceiver
from ferrule.actor._status import ActorStatus, ProcStatus
from ferrule.actor._supervision import MeshFailure, unhandled_fault_hook

__all__ = [
    "Accumulator",
    "Actor",
    "ActorError",
    "ActorMesh",
    "ActorStartError",
    "ActorStatus",
    "Channel",
    "Context",
    "Endpoint",
    "Extent",
    "Future",
    "HostMesh",
    "MeshFailure",
    "MessageTooLargeError",
    "Point",
    "Port",
    "PortReceiver",
    "ProcMesh",
    "ProcStatus",
    "SendQueueFullError",
    "SerializationError",
    "SupervisionError",
    "ValueMesh",
    "attach_to_workers",
    "concurrent_endpoint",
    "context",
    "current_actor_name",
    "current_rank",
    "current_size",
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
