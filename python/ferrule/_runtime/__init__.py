"""Running actors in this process, and calling them.

| Module | Holds |
|---|---|
| `_actor` | `Actor` and `@endpoint`, which users write against |
| `_actor_mesh`, `_endpoint` | the caller's side: handles, and the five ways to call |
| `_runner`, `_async_loop` | the callee's side: one actor's thread, and its event loop |
| `_fanout`, `_argument_cache` | sending large arguments once to each host; keeping them there |
| `_shared_arguments` | an actor taking them from there |
| `_responses` | sending a result or an error back |
| `_ports`, `_receiver` | channels |
| `_proc`, `_control` | the actors of one proc, and the service that spawns and watches them |
| `_respawn` | what a spawner keeps, to construct an actor again |
| `_import_lock` | actors taking turns to import |
| `_supervision` | passing failures to owners |
| `_stopping`, `_status` | stopping in order; what `status()` shows |
| `_stacks`, `_inspection` | stacks and waits; what `ferrule status` is told |
| `_debugger`, `_pdb` | `breakpoint()` in a proc |
| `_trace`, `_traced_runner`, `_trace_file` | the timeline |
"""

from ferrule._runtime._actor import Actor, concurrent_endpoint, endpoint
from ferrule._runtime._actor_mesh import ActorMesh, inbox_of
from ferrule._runtime._argument_cache import ArgumentCache
from ferrule._runtime._control import main_proc, pack_recipe, spawn_actors, start_control
from ferrule._runtime._debugger import serve_breakpoints
from ferrule._runtime._endpoint import Accumulator, Endpoint, Stream, send
from ferrule._runtime._import_lock import take_turns_to_import
from ferrule._runtime._inspection import resident_bytes, status_sections
from ferrule._runtime._ports import Channel, Port
from ferrule._runtime._proc import Proc
from ferrule._runtime._receiver import PortReceiver
from ferrule._runtime._runner import ActorRunner, Creator, current_runner
from ferrule._runtime._shared_arguments import CACHE_INBOX
from ferrule._runtime._status import (
    ACTIVITY_TIMEOUT,
    ActorStatus,
    MeshStatus,
    ProcStatus,
    interpret_activity,
)
from ferrule._runtime._stopping import STOP, check_timeout, flush_messages, warn_of_losses
from ferrule._runtime._supervision import (
    MeshFailure,
    Supervisor,
    route_unhandled_faults,
    supervise_proc,
    tell_owner,
    unhandled_fault_hook,
)
from ferrule._runtime._trace import STAMPED, Ring, is_tracing, recorder, stamper, write_ring

__all__ = [
    "ACTIVITY_TIMEOUT",
    "CACHE_INBOX",
    "STAMPED",
    "STOP",
    "Accumulator",
    "Actor",
    "ActorMesh",
    "ActorRunner",
    "ActorStatus",
    "ArgumentCache",
    "Channel",
    "Creator",
    "Endpoint",
    "MeshFailure",
    "MeshStatus",
    "Port",
    "PortReceiver",
    "Proc",
    "ProcStatus",
    "Ring",
    "Stream",
    "Supervisor",
    "check_timeout",
    "concurrent_endpoint",
    "current_runner",
    "endpoint",
    "flush_messages",
    "inbox_of",
    "interpret_activity",
    "is_tracing",
    "main_proc",
    "pack_recipe",
    "recorder",
    "resident_bytes",
    "route_unhandled_faults",
    "send",
    "serve_breakpoints",
    "spawn_actors",
    "stamper",
    "start_control",
    "status_sections",
    "supervise_proc",
    "take_turns_to_import",
    "tell_owner",
    "unhandled_fault_hook",
    "warn_of_losses",
    "write_ring",
]
