"""The control service: the actor through which other processes spawn into a proc and watch it."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from time import time_ns
from typing import TYPE_CHECKING, Any

from ferrule._errors import FerruleTypeError
from ferrule._future import Future, error_of
from ferrule._messaging import (
    STOPPED,
    Address,
    Job,
    JobLocal,
    Link,
    Member,
    advertise,
    control_of,
    current_proc,
    current_rank,
    job,
    link_to,
    new_id,
    on_job_start,
    set_members,
)
from ferrule._public import LazyModule
from ferrule._runtime._actor import Actor, endpoint, endpoints_of
from ferrule._runtime._actor_mesh import ActorMesh, inbox_of
from ferrule._runtime._debugger import Answer, sessions
from ferrule._runtime._fanout import send_spawn
from ferrule._runtime._inspection import inspect_proc
from ferrule._runtime._ports import Port
from ferrule._runtime._proc import Proc, SpawnRequest
from ferrule._runtime._respawn import SpawnedMesh, spawned_meshes
from ferrule._runtime._responses import ResponsePort
from ferrule._runtime._runner import ActorRunner, Creator, current_runner
from ferrule._runtime._status import actor_report, describe_proc
from ferrule._runtime._supervision import Fault, supervise_actor
from ferrule._runtime._trace import Batch, recorder
from ferrule._serialize import Packed, RaisedException, UserValue, capture, pack
from ferrule._shape import NO_DIMENSIONS, Extent, Point

if TYPE_CHECKING:
    import logging
else:
    logging = LazyModule("logging")


def start_control(proc: Proc) -> ActorRunner:
    return proc.start_service(proc.address.id, "control", lambda: _Control(proc))


def _start_main_proc(here: Job) -> Proc:
    proc = Proc(here.address, here.point)
    control = start_control(proc)
    if here.address.agent is not None:
        # If its thread fails, the proc can be neither watched nor stopped, so it ends.
        control.finished.add_done_callback(lambda _: proc.die(1))
    else:
        # No spawner will send this process a bootstrap function, or tell it to quit.
        proc.boot(None)
        here.at_exit(proc.shut_down)
    return proc


#: The proc that is this whole process.
main_proc = JobLocal(_start_main_proc).get
on_job_start(main_proc)


class _Control(Actor):
    """Its endpoints never wait, so it answers whatever the proc's actors are doing."""

    def __init__(self, proc: Proc) -> None:
        self.proc = proc
        self.controllers: dict[str, tuple[ActorMesh, ActorRunner]] = {}
        #: By the proc and inbox of an actor in another proc: the actors here that it spawned.
        self._owned: dict[tuple[str, str], set[ActorRunner]] = {}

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
    def spawn(self, request: SpawnRequest) -> None:
        point, creator = current_rank(), request.creator
        runner = self.proc.spawn(inbox_of(request.mesh_id, point.rank), point, request)
        if runner and creator.inbox and creator.proc.id != self.proc.address.id:
            self._stop_with_owner(runner, creator.proc, creator.inbox)

    def _stop_with_owner(self, runner: ActorRunner, proc: Address, inbox: str) -> None:
        """An owner that stops also stops its actors. This is for one that dies."""
        is_new = (proc.id, inbox) not in self._owned
        owned = self._owned.setdefault((proc.id, inbox), set())
        owned.add(runner)
        runner.finished.add_done_callback(lambda _: owned.discard(runner))

        def stop_orphans(_: object) -> None:
            for orphan in self._owned.pop((proc.id, inbox)).copy():
                orphan.request_stop()

        if is_new:
            link_to(proc, inbox, "The owner").when_gone().add_done_callback(stop_orphans)

    @endpoint(explicit_response_port=True)
    def faults(self, port: Port[list[Fault] | bool], inbox: str) -> None:
        """Answers with an actor's next faults, or once it has ended with whether it was stopped."""
        queue = self.proc.faults.get(inbox)
        if queue is None:
            port.send(True)
        else:
            queue.collect(port)

    @endpoint
    def controller(
        self, name: str, endpoints: Sequence[str], recipe: Packed | None
    ) -> ActorMesh | None:
        """The actor of this name, spawned here if there is none and `recipe` says how."""
        if name in self.controllers:
            mesh, runner = self.controllers[name]
            if runner.start_failure is None and not runner.responder.stopping:
                return mesh
            del self.controllers[name]
        if recipe is None:
            return None
        address, mesh_id = self.proc.address, new_id()
        inbox, here = inbox_of(mesh_id, 0), Creator("client", self.proc.point, address, None)
        request = SpawnRequest(mesh_id, name, recipe, here)
        spawned = self.proc.spawn(inbox, Point(0, NO_DIMENSIONS), request)
        mesh = ActorMesh(name, mesh_id, endpoints, NO_DIMENSIONS, [(address, 0)])
        if spawned is not None:
            self.controllers[name] = mesh, spawned
        supervise_actor(None, control_of(address, "client"), inbox, name, 0)
        return mesh

    @endpoint
    def activity(self) -> dict[str, Any]:
        proc = self.proc
        return describe_proc(list(proc.runners.values()), proc.booted, proc.main_thread)

    @endpoint
    def inspect(self) -> dict[str, Any]:
        return inspect_proc(self.proc)

    @endpoint
    def introduce(self, source: str, members: list[Member]) -> None:
        set_members(source, members)

    @endpoint(explicit_response_port=True)
    def debug(self, port: Port[Answer], thread: int, terminal: str, line: str | None) -> None:
        """Passes a terminal's line to a thread that waits in `breakpoint()`."""
        if (session := sessions.get(thread)) is None:
            port.send(Answer("", "resumed"))
        else:
            session.exchange(port, terminal, line)

    @endpoint
    def clock(self) -> int:
        return time_ns()

    @endpoint
    def add_events(self, batches: list[Batch], dropped: int, limit: int, shift: int) -> None:
        recorder().ring.add(batches, dropped, limit, shift)

    @endpoint
    def traced_events(self) -> tuple[list[Batch], int]:
        return recorder().ring.contents()

    @endpoint
    def describe(self, inbox: str) -> tuple[bool, str]:
        """Whether an actor is still starting, and what it is doing."""
        runner = self.proc.runners.get(inbox)
        if runner is None:
            return False, "it has ended"
        return runner.running == "__init__", actor_report(runner)

    @endpoint
    def read_ahead(self, inbox: str) -> None:
        """A sender is about to end, so what it has sent to `inbox` is taken into memory."""
        with suppress(OSError):
            job().node.open_inbox(inbox).read_ahead(2 * sys.maxsize + 1)

    @endpoint
    def procs_of(self, mesh_id: str) -> tuple[Extent, Sequence[Address]]:
        """Where this process spawned a mesh of actors, some of which still run."""
        mesh = spawned_meshes()[mesh_id]
        return mesh.extent, mesh.procs

    @endpoint(explicit_response_port=True)
    def respawn(self, port: Port[Any], mesh_id: str, rank: int, process: Address) -> None:
        """Constructs an actor that this process spawned again.

        Answers with whether it is back, or with the error that its start ended in.
        """
        mesh = spawned_meshes().get(mesh_id)
        if mesh is None:
            port.send(False)
        else:
            mesh.respawn(rank, process, port.send)

    @endpoint(explicit_response_port=True)
    def constructed(self, port: Port[RaisedException | None], inbox: str) -> None:
        """Answers with what an actor's `__init__` raised. Unlike a ping, it waits for no call."""
        if (runner := self.proc.runners.get(inbox)) is None:
            port.send(None)
        else:
            runner.constructed.add_done_callback(lambda _: port.send(runner.start_failure))

    @endpoint
    def drop_actor(self, mesh_id: str, rank: int) -> None:
        """An actor that this process spawned will never be constructed again."""
        if (mesh := spawned_meshes().get(mesh_id)) is not None:
            mesh.drop(rank)

    @endpoint
    def close_inboxes(self, inboxes: list[str]) -> None:
        """After a restart: these actors do not come back, so no call may wait for them."""
        for inbox in inboxes:
            job().node.close_inbox(inbox, STOPPED.to_goodbye(), True)

    @endpoint
    def script_global(self, name: str) -> list[UserValue]:
        """For a child from multiprocessing: a name in this proc's `__main__`, if it is there."""
        namespace = vars(sys.modules["__main__"])
        return [UserValue(namespace[name])] if name in namespace else []

    @endpoint
    def set_log_level(self, level: int) -> None:
        logging.getLogger().setLevel(level)

    @endpoint
    def advertise(self, ip: str) -> None:
        """The job has gained other hosts, which reach this one at `ip`."""
        advertise(ip)

    @endpoint
    def quit(self, grace: float) -> None:
        self.proc.quit(grace)


def pack_recipe(name: str, cls: type, args: Any, kwargs: Any) -> tuple[tuple[str, ...], Packed]:
    """The names of an actor's endpoints, and what it takes to construct it."""
    if not isinstance(name, str) or not name:
        raise FerruleTypeError(f"An actor's name comes first, as a string; got {name!r}.")
    if not (isinstance(cls, type) and issubclass(cls, Actor)):
        raise FerruleTypeError(f"Cannot spawn {cls!r}: pass a subclass of ferrule.actor.Actor.")
    recipe = pack((cls, args, kwargs), f"the class or the arguments of {name}")
    return tuple(endpoints_of(cls)), Packed(*recipe)


def spawn_actors(
    places: Sequence[Address],
    controls: Sequence[Link],
    extent: Extent,
    name: str,
    cls: type[Actor],
    args: Any,
    kwargs: Any,
) -> ActorMesh:
    """Starts an actor in each of these procs, owned by the running actor. It does not wait."""
    endpoints, recipe = pack_recipe(name, cls, args, kwargs)
    mesh_id, owner, proc = new_id(), current_runner(), current_proc()
    if owner is None:
        creator = Creator("client", proc.point, proc.address, None)
    else:
        creator = Creator(owner.name, owner.point, proc.address, owner.inbox_name)
    on_main_thread, keeper = bool(cls.run_on_main_thread), places[0].keeper
    request = SpawnRequest(mesh_id, name, recipe, creator, on_main_thread, keeper)
    spawned = spawned_meshes()[mesh_id] = SpawnedMesh(request, extent, places, controls, owner)
    send_spawn(
        controls, extent, recipe, lambda r: request._replace(recipe=r), partial(inbox_of, mesh_id)
    )
    members = [(address, rank) for rank, address in enumerate(places)]
    mesh = ActorMesh(name, mesh_id, endpoints, extent, members)
    spawned.start(controls)
    if owner is not None:
        owner.adopt(partial(ActorMesh.stop, mesh), spawned.ended)
    return mesh
