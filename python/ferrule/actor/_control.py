"""A proc as seen from inside, and the actor through which others spawn into it and watch it."""

from __future__ import annotations

import os
import sys
from _thread import get_ident

from ferrule._future import Future
from ferrule._shape import Point
from ferrule.actor._actor import Actor, endpoint
from ferrule.actor._actor_mesh import ActorMesh, inbox_of
from ferrule.actor._cell import Cell
from ferrule.actor._context import NOWHERE, current_rank
from ferrule.actor._job import new_id
from ferrule.actor._link import STOPPED, agent_of, link_to
from ferrule.actor._ports import ResponsePort
from ferrule.actor._raised import capture
from ferrule.actor._status import describe_proc
from ferrule.actor._stopping import settle
from ferrule.actor._supervision import supervise_actor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ferrule.actor._job import Address
    from ferrule.actor._pickling import Packed
    from ferrule.actor._ports import Port


class Proc:
    def __init__(self, address: Address, point: Point) -> None:
        self.address, self.point = address, point
        self.cells: dict[str, Cell] = {}
        #: The same cells, each until its owner has heard its last fault.
        self.supervised: dict[str, Cell] = {}
        #: The bootstrap function, or `None`, once the spawner has sent it.
        self.bootstrap: Future[Packed | None] = Future()
        self.booted: Future[None] = Future()
        self.stop_requested: Future[None] = Future()
        #: Ends the proc at once with this status, after `sys.exit` in an endpoint.
        self.die: Callable[[int], object] = os._exit
        self.main_thread = 0
        #: What callers are told when one of its actors has ended.
        self.end_reason = STOPPED
        self.control = self.start_service(address.id, "control", lambda: _Control(self))

    def start_service(self, inbox: str, name: str, make: Callable[[], object]) -> Cell:
        """Starts one of the runtime's own actors, which `status()` and stopping pass over."""
        cell = Cell(self, inbox, name, self.point)
        cell.limited = False
        cell.start(lambda: (make, (), {}))
        return cell

    def boot(self, bootstrap: Packed | None) -> None:
        try:
            result = bootstrap.open()() if bootstrap else None
            if hasattr(result, "__await__"):
                import asyncio

                async def finish() -> None:
                    await result  # type: ignore[misc]

                asyncio.run(finish())
        except BaseException as error:
            self.booted._fail(error)
        else:
            self.booted._resolve(None)

    def serve(self) -> None:
        """A started proc's main thread, until its actors have stopped."""

        self.main_thread = get_ident()
        self.boot(self.bootstrap.get())
        self.stop_requested.get()
        self.stop_actors(None)

    def stop_actors(self, timeout: float | None) -> None:
        """Last spawned, first stopped: an actor's cleanup may call those that it was given."""
        for cell in reversed(list(self.cells.values())):
            cell.request_stop()
            settle([cell.finished], timeout)

    def forget(self, cell: Cell) -> None:
        self.cells.pop(cell.inbox_name, None)

    def exit(self, code: object) -> None:
        if code is not None and not isinstance(code, int):
            print(code, file=sys.stderr)
        self.die(code if isinstance(code, int) else int(code is not None))

    def last_output(self) -> list[str]:
        if self.address.agent is None:
            return []
        asked = agent_of(self.address).ask("last_output", self.address.id)
        return asked._value if asked._wait(5) and asked._error is None else []


class _Control(Actor):
    """Its endpoints never wait, so it answers whatever the proc's actors are doing."""

    def __init__(self, proc: Proc) -> None:
        self.proc = proc
        self.controllers: dict[str, tuple[ActorMesh, Cell]] = {}

    @endpoint
    def boot(self, bootstrap: Packed | None) -> None:
        if not self.proc.bootstrap._done:
            self.proc.bootstrap._resolve(bootstrap)

    @endpoint(explicit_response_port=True)
    def ready(self, port: Port[None]) -> None:
        def answer(booted: Future[None]) -> None:
            if booted._error is None:
                port.send(None)
            else:
                assert isinstance(port, ResponsePort)
                port.fail_with(capture(booted._error, self.proc.last_output()))

        self.proc.booted.add_done_callback(answer)

    @endpoint
    def spawn(self, mesh_id: str, name: str, recipe: Packed) -> None:
        self._spawn(mesh_id, name, current_rank(), recipe)

    def _spawn(self, mesh_id: str, name: str, point: Point, recipe: Packed) -> Cell:
        proc, inbox, held = self.proc, inbox_of(mesh_id, point.rank), [recipe]
        cell = proc.cells[inbox] = proc.supervised[inbox] = Cell(proc, inbox, name, point)

        def make() -> Any:
            proc.booted.get()
            return held.pop().open()

        cell.start(make)
        return cell

    @endpoint(explicit_response_port=True)
    def faults(self, port: Port[list[Any] | None], inbox: str) -> None:
        cell = self.proc.supervised.get(inbox)
        if cell is None:
            port.send(None)
        else:
            cell.faults.offer(port)

    @endpoint
    def controller(self, name: str, endpoints: Any, recipe: Packed | None) -> ActorMesh | None:
        """The actor of this name, spawned here if there is none and `recipe` says how."""

        if name in self.controllers:
            mesh, cell = self.controllers[name]
            if cell.start_failure is None and not cell.stop_requests:
                return mesh
            del self.controllers[name]
        if recipe is None:
            return None
        address, mesh_id = self.proc.address, new_id()
        cell = self._spawn(mesh_id, name, Point(0, NOWHERE), recipe)
        mesh = ActorMesh(name, mesh_id, endpoints, NOWHERE, [(address, 0)])
        self.controllers[name] = mesh, cell
        supervise_actor(None, link_to(address, address.id, "client"), cell.inbox_name, name, 0)
        return mesh

    @endpoint
    def activity(self) -> dict[str, Any]:
        return describe_proc(self.proc)

    @endpoint
    def set_log_level(self, level: int) -> None:
        import logging

        logging.getLogger().setLevel(level)

    @endpoint
    def advertise(self, ip: str) -> None:
        """The job has gained other hosts, which reach this one at `ip`."""
        from ferrule.alloc._network import advertise

        advertise(ip)

    @endpoint
    def quit(self) -> None:
        if not self.proc.bootstrap._done:
            self.proc.bootstrap._resolve(None)
        self.proc.stop_requested._resolve(None)
