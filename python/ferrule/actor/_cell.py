"""One running actor: a thread that sleeps on the actor's sockets and runs its endpoints."""

from __future__ import annotations

import sys
from _pickle import loads
from _thread import get_ident
from itertools import count
from time import monotonic
from types import CoroutineType

from ferrule._errors import SerializationError, SupervisionError
from ferrule._future import Future
from ferrule.actor._actor import endpoints_of, is_async
from ferrule.actor._context import NOWHERE, handling
from ferrule.actor._job import job, start_thread
from ferrule.actor._link import link_to
from ferrule.actor._pickling import pack
from ferrule.actor._ports import ResponsePort
from ferrule.actor._raised import capture, reply_with
from ferrule.actor._stopping import CHORES, PING, STOP
from ferrule.actor._supervision import Faults, MeshFailure

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ferrule._native.channel import Conn
    from ferrule._shape import Extent, Point
    from ferrule.actor._actor_mesh import ActorMesh
    from ferrule.actor._async_cell import Server
    from ferrule.actor._control import Proc
    from ferrule.actor._job import Address
    from ferrule.actor._link import Link
    from ferrule.actor._proc_mesh import ProcMesh
    from ferrule.actor._raised import Raised
    from ferrule.actor._receiver import PortReceiver

#: A head names its sender, so the plans that are kept are in proportion to the senders that live.
_PLANS, _PLANS_PER_SENDER = 128, 16


class Plan:
    """A message's head, unpickled and looked up once."""

    __slots__ = ("concurrent", "explicit_port", "extent", "method", "name", "sender", "what")

    def __init__(self, cell: Cell, head: bytes) -> None:
        self.name: str
        self.sender: Address | None
        self.name, extent, self.sender = loads(head)
        self.extent: Extent = cell.point.extent if extent is None else extent
        self.what = f"the result of {cell.name}.{self.name}"
        declared = cell.endpoints.get(self.name)
        #: `None` for the runtime's own messages, and for all if the actor failed to start.
        self.method = declared.__get__(cell.instance) if declared else None
        self.explicit_port = bool(declared and declared.explicit_port)
        self.concurrent = bool(declared and declared.concurrent)


class Cell:
    def __init__(self, proc: Proc, inbox_name: str, name: str, point: Point) -> None:
        self.proc, self.inbox_name, self.name, self.point = proc, inbox_name, name, point
        self.inbox = job().node.open_inbox(inbox_name)
        self.instance: Any = None
        self.endpoints: dict[str, Any] = {}
        self.endpoint_names: tuple[str, ...] = ()
        #: The runtime's own actors are free of the user's limit on the size of messages.
        self.limited = True
        self.plans: dict[bytes, Plan] = {}
        self.start_failure: Raised | None = None
        #: What is running and since when, for `status()`.
        self.doing: str | None = "__init__"
        self.since = monotonic()
        self.thread = 0
        self.tasks: dict[Any, tuple[str, float]] = {}
        #: Calls whose response port has not been used yet.
        self.unanswered: dict[object, str] = {}
        #: The channels through which other procs may answer some of those calls.
        self.relays: set[PortReceiver[Any]] = set()
        #: The procs that it has spawned, until they end.
        self.children: set[ProcMesh] = set()
        self.failures: list[MeshFailure] = []
        #: The event loop's side of an actor with any `async def`.
        self.server: Server | None = None
        self.stop_requests: list[tuple[Conn, int]] = []
        self.aborted: SupervisionError | None = None
        self._end_reason = ""
        self.finished: Future[None] = Future()
        self.faults = Faults(lambda: proc.supervised.pop(inbox_name, None))

    def start(self, make: Callable[[], tuple[Any, Any, Any]]) -> None:
        """`make` runs on the actor's thread, and gives a class or function, and arguments."""
        start_thread(self.name, lambda: self._run(make))

    def _run(self, make: Callable[[], tuple[Any, Any, Any]]) -> None:
        self.thread = get_ident()
        self.enter()
        try:
            cls, args, kwargs = make()
        except BaseException as error:
            self.fail_to_start(error)
        else:
            declared = endpoints_of(cls) if isinstance(cls, type) else {}
            self.endpoint_names = tuple(declared)
            hooks = [getattr(cls, hook, None) for hook in ("__supervise__", "__cleanup__")]
            if any(map(is_async, [*hooks, *(e.function for e in declared.values())])):
                from ferrule.actor._async_cell import serve

                # The list is emptied there, so that nothing here keeps the arguments alive.
                recipe = [cls, args, kwargs]
                del args, kwargs
                serve(self, recipe)
                return
            self.construct(cls, args, kwargs)
            del args, kwargs
        self._serve()

    def construct(self, cls: Any, args: Any, kwargs: Any) -> None:
        try:
            self.instance = cls(*args, **kwargs)
            self.endpoints = endpoints_of(type(self.instance))
        except BaseException as error:
            self.fail_to_start(error)

    def enter(self) -> None:
        """Marks what runs next as this actor's own work, outside any message."""
        handling.set((self, self.point.extent, self.point.rank, None))

    def fail_to_start(self, error: BaseException) -> None:
        self.start_failure = capture(error, self.proc.last_output())
        self.faults.add(("__init__", self.start_failure))

    def _serve(self) -> None:
        receive, handle = self.inbox.receive, self.handle
        self.doing = None
        try:
            while not self.stop_requests:
                handle(receive(None))
        except EOFError:
            pass
        error = None
        try:
            self.begin_cleanup()
        except BaseException as problem:
            error = problem
        self.finish(error)

    def handle(self, message: Any) -> None:
        """Runs one message. An async endpoint runs until it first waits, and goes on as a task."""
        if message is None:
            return
        conn, id, rank, head, payload, buffers, _ = message
        plan = self.plans.get(head) or self._plan(head)
        method = plan.method
        if method is None:
            self._handle_own(conn, id, plan.name)
            return
        handling.set((self, plan.extent, rank, plan.sender))
        self.doing, self.since = plan.name, monotonic()
        port: ResponsePort[Any] | None = None
        try:
            try:
                args, kwargs = loads(payload, buffers=buffers)
            except Exception as error:
                raise SerializationError(f"Cannot unpickle the arguments: {error!r}") from error
            if plan.explicit_port:
                port = ResponsePort(self, conn, id, plan.name)
                if id:
                    self.unanswered[conn, id] = plan.name
                result = method(port, *args, **kwargs)
            else:
                result = method(*args, **kwargs)
            if type(result) is CoroutineType:
                if self.server is None:
                    result.close()
                    raise TypeError(
                        f"{plan.name} returned a coroutine. Declare it with `async def`."
                    )
                self.server.resume(result, plan, conn, id, port)
            elif id and port is None:
                payload, buffers = pack(result, plan.what, self.limited)
                conn.reply(id, False, payload, buffers)
        except BaseException as error:
            self.raised(port or ResponsePort(self, conn, id, plan.name), error)
        finally:
            self.doing = None

    def _plan(self, head: bytes) -> Plan:
        if len(self.plans) >= _PLANS + _PLANS_PER_SENDER * self.inbox.senders:
            self.plans.clear()
        plan = self.plans[head] = Plan(self, head)
        return plan

    def _handle_own(self, conn: Conn, id: int, name: str) -> None:
        if name == STOP:
            self.stop_requests.append((conn, id))
        elif name == CHORES:
            while self.failures:
                self._supervise(self.failures.pop(0))
        elif self.start_failure is not None:
            if id:
                reply_with(conn, id, self.start_failure)
        elif name == PING:
            self.answer(conn, id, name, None)
        else:
            self.fail(conn, id, name, AttributeError(f"{self.name} has no endpoint {name!r}."))

    def answer(self, conn: Conn, id: int, endpoint: str, value: object) -> None:
        if id:
            try:
                payload, buffers = pack(value, f"the result of {endpoint}", self.limited)
            except Exception as error:
                self.fail(conn, id, endpoint, error)
            else:
                conn.reply(id, False, payload, buffers)

    def raised(self, port: ResponsePort[Any], error: BaseException) -> None:
        if isinstance(error, SystemExit):
            port.answered = True
            self.proc.exit(error.code)
        elif port.answered:
            self.fail(port._conn, 0, port._endpoint, error)
        else:
            port.exception(error)

    def fail(self, conn: Conn, id: int, endpoint: str, error: BaseException) -> None:
        raised = capture(error)
        if id:
            reply_with(conn, id, raised)
        else:
            # The owner gets the traceback. This line stays in the logs even if the owner is gone.
            print(
                f"{self.name}.{endpoint} failed with nobody waiting: {raised[0]}", file=sys.stderr
            )
            self.faults.add((endpoint, raised))

    def adopt(self, procs: ProcMesh) -> None:
        """Has `procs` stop with this actor."""
        self.children.add(procs)
        ends = count(1)

        def ended(_: Future[None]) -> None:
            if next(ends) == len(procs):
                self.children.discard(procs)

        for control in procs._controls():
            control.ended.add_done_callback(ended)

    def supervise(self, failure: MeshFailure) -> None:
        """From any thread: a mesh that this actor owns has failed."""
        if self.instance is not None and not hasattr(self.instance, "__supervise__"):
            self.faults.add(failure)
            return
        self.failures.append(failure)
        if (server := self.server) is not None:
            server.wake()
        else:
            self._own_link().tell(CHORES)

    def _own_link(self) -> Link:
        return link_to(self.proc.address, self.inbox_name, self.name, self.point.rank)

    def request_stop(self) -> None:
        self._own_link().tell(STOP)

    def abort(self, reason: str) -> None:
        if self.aborted is not None:
            return
        link, self._end_reason = self._own_link(), f"it aborted: {reason}"
        self.aborted = link.error({"reason": self._end_reason})
        self.faults.add(MeshFailure(self.name, self.point.rank, self.aborted))
        # The request jumps the queue. The message only wakes an actor that is idle.
        self.stop_requests.append((link.conn, 0))
        self.request_stop()

    def begin_supervising(self, failure: MeshFailure) -> Any:
        self.enter()
        hook = getattr(self.instance, "__supervise__", None)
        return hook(failure) if hook else False

    def _supervise(self, failure: MeshFailure) -> None:
        self.doing, self.since, handled = "__supervise__", monotonic(), False
        try:
            handled = self.begin_supervising(failure)
        except BaseException as error:
            self.faults.add(("__supervise__", capture(error)))
        self.doing = None
        if not handled:
            self.faults.add(failure)

    def begin_cleanup(self) -> Any:
        self.enter()
        self.doing, self.since = "__cleanup__", monotonic()
        hook = getattr(self.instance, "__cleanup__", None)
        return hook(self.aborted) if hook else None

    def finish(self, cleanup_error: BaseException | None) -> None:
        for stopping in [child.stop() for child in self.children.copy()]:
            stopping._wait(None)
        self.instance = self.server = None
        self.plans.clear()
        self.proc.forget(self)
        for conn, id in self.stop_requests:
            if cleanup_error is None:
                self.answer(conn, id, STOP, None)
            else:
                self.fail(conn, id, "__cleanup__", cleanup_error)
        job().node.close_inbox(self.inbox_name, self._end_reason or self.proc.end_reason, True)
        self.finished._resolve(None)
        for relay in self.relays.copy():
            relay.close()
        self.faults.close()

    def own_mesh(self) -> ActorMesh:
        from ferrule.actor._actor_mesh import ActorMesh

        mesh_id, member = self.inbox_name.rpartition(".")[0], (self.proc.address, self.point.rank)
        return ActorMesh(self.name, mesh_id, self.endpoint_names, NOWHERE, [member])
