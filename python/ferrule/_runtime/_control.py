"""The control service: the actor through which other processes spawn into a proc and watch it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ferrule._errors import FerruleTypeError
from ferrule._future import Future, error_of
from ferrule._messaging import (
    UNLIMITED,
    Address,
    Job,
    JobLocal,
    Link,
    advertise,
    current_rank,
    link_to,
    make_head,
    new_id,
    on_job_start,
)
from ferrule._native.channel import send_all
from ferrule._public import LazyModule
from ferrule._runtime._actor import Actor, endpoint, endpoints_of
from ferrule._runtime._actor_mesh import ActorMesh, inbox_of
from ferrule._runtime._ports import Port
from ferrule._runtime._proc import Proc
from ferrule._runtime._responses import ResponsePort
from ferrule._runtime._runner import ActorRunner, current_runner
from ferrule._runtime._status import describe_proc
from ferrule._runtime._supervision import Fault, supervise_actor
from ferrule._serialize import Packed, capture, pack, pack_internal
from ferrule._shape import NO_DIMENSIONS, Extent, Point

if TYPE_CHECKING:
    import logging
else:
    logging = LazyModule("logging")


def control_of(proc: Address, name: str, rank: int = -1) -> Link:
    """The link to a proc's control service. `name` and `rank` are what errors call the proc."""
    return link_to(proc, proc.id, name, rank)


def start_control(proc: Proc) -> ActorRunner:
    return proc.start_service(proc.address.id, "control", lambda: _Control(proc))


def _start_main_proc(here: Job) -> Proc:
    proc = Proc(here.address, here.point)
    start_control(proc)
    if here.address.agent is None:
        # No spawner will send this process a bootstrap function, or tell it to quit.
        proc.boot(None)
        here.at_exit(proc.stop_actors)
    return proc


#: The proc that is this whole process.
main_proc = JobLocal(_start_main_proc).get
on_job_start(main_proc)


class _Control(Actor):
    """Its endpoints never wait, so it answers whatever the proc's actors are doing."""

    def __init__(self, proc: Proc) -> None:
        self.proc = proc
        self.controllers: dict[str, tuple[ActorMesh, ActorRunner]] = {}

    @endpoint
    def boot(self, bootstrap: Packed | None) -> None:
        self.proc.set_bootstrap(bootstrap)

    @endpoint(explicit_response_port=True)
    def ready(self, port: Port[None]) -> None:
        """Answers once the bootstrap function has run."""

        def answer(booted: Future[None]) -> None:
            if (error := error_of(booted)) is None:
                port.send(None)
            else:
                assert isinstance(port, ResponsePort)
                port.fail_with(capture(error, self.proc.last_output()))

        self.proc.booted.add_done_callback(answer)

    @endpoint
    def spawn(self, mesh_id: str, name: str, recipe: Packed) -> None:
        point = current_rank()
        self.proc.spawn(inbox_of(mesh_id, point.rank), name, point, recipe)

    @endpoint(explicit_response_port=True)
    def faults(self, port: Port[list[Fault] | None], inbox: str) -> None:
        """Answers with an actor's next faults, or with `None` once it has ended."""
        queue = self.proc.faults.get(inbox)
        if queue is None:
            port.send(None)
        else:
            queue.collect(port)

    @endpoint
    def controller(
        self, name: str, endpoints: Sequence[str], recipe: Packed | None
    ) -> ActorMesh | None:
        """The actor of this name, spawned here if there is none and `recipe` says how."""
        if name in self.controllers:
            mesh, runner = self.controllers[name]
            if runner.start_failure is None and not runner.stop_requests:
                return mesh
            del self.controllers[name]
        if recipe is None:
            return None
        address, mesh_id = self.proc.address, new_id()
        runner = self.proc.spawn(inbox_of(mesh_id, 0), name, Point(0, NO_DIMENSIONS), recipe)
        mesh = ActorMesh(name, mesh_id, endpoints, NO_DIMENSIONS, [(address, 0)])
        self.controllers[name] = mesh, runner
        supervise_actor(None, control_of(address, "client"), runner.inbox_name, name, 0)
        return mesh

    @endpoint
    def activity(self) -> dict[str, Any]:
        return describe_proc(self.proc)

    @endpoint
    def set_log_level(self, level: int) -> None:
        logging.getLogger().setLevel(level)

    @endpoint
    def advertise(self, ip: str) -> None:
        """The job has gained other hosts, which reach this one at `ip`."""
        advertise(ip)

    @endpoint
    def quit(self) -> None:
        self.proc.quit()


def pack_recipe(name: str, cls: type, args: Any, kwargs: Any) -> tuple[tuple[str, ...], Packed]:
    """The names of an actor's endpoints, and what it takes to construct it."""
    if not isinstance(name, str) or not name:
        raise FerruleTypeError(f"An actor's name comes first, as a string; got {name!r}.")
    if not (isinstance(cls, type) and issubclass(cls, Actor)):
        raise FerruleTypeError(f"Cannot spawn {cls!r}: pass a subclass of ferrule.actor.Actor.")
    recipe = pack((cls, args, kwargs), f"the class or the arguments of {name}")
    return tuple(endpoints_of(cls)), Packed(*recipe)


def spawn_actors(
    controls: Sequence[Link], extent: Extent, name: str, cls: type, args: Any, kwargs: Any
) -> ActorMesh:
    """Starts an actor in each of these procs, owned by the running actor. It does not wait."""
    endpoints, recipe = pack_recipe(name, cls, args, kwargs)
    mesh_id, owner = new_id(), current_runner()
    payload, buffers = pack_internal(((mesh_id, name, recipe), {}), "an actor")
    head = make_head("spawn", extent)
    send_all([link.conn for link in controls], head, payload, buffers, UNLIMITED, False)
    for rank, control in enumerate(controls):
        supervise_actor(owner, control, inbox_of(mesh_id, rank), name, rank)
    members = [(control.address, rank) for rank, control in enumerate(controls)]
    return ActorMesh(name, mesh_id, endpoints, extent, members)
