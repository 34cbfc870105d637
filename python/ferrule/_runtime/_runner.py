"""One running actor: its instance, its inbox, and what it does with each message.

The actor's own thread calls `construct`, `handle`, `begin_cleanup` and `finish`, from `serve` here
or from `_async_loop`. Other threads call `supervise`, `request_stop` and `abort`, and read the
fields that `status()` shows.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pickle import loads
from time import monotonic
from types import CoroutineType
from typing import Any, NamedTuple, Protocol, cast

from ferrule._errors import SerializationError, SupervisionError
from ferrule._future import Future, set_result
from ferrule._messaging import (
    PING,
    Address,
    ExitInfo,
    Link,
    current_actor,
    handling,
    job,
    link_to,
    too_large,
)
from ferrule._native.channel import DROPPED, Conn
from ferrule._runtime._actor import endpoints_of
from ferrule._runtime._responses import Responder, ResponsePort, reply_raised
from ferrule._runtime._shared_arguments import SHARED_CALL, TAKE, SharedCalls
from ferrule._runtime._stopping import STOP, WAKE_UP, describe_losses, stop_children
from ferrule._runtime._supervision import EndpointFault, FaultQueue, MeshFailure
from ferrule._serialize import RaisedException, capture
from ferrule._shape import Extent, Point
from ferrule._text import complain

#: The dispatch table has an entry for each endpoint and sender. It is emptied when it outgrows
#: this many, plus this many for each sender that is still connected.
_DISPATCH_ENTRIES, _DISPATCH_ENTRIES_PER_SENDER = 128, 16


#: The most bytes of waiting messages that are read just to count them.
_COUNT_LIMIT = 1 << 20
#: The runtime's own messages, which that count leaves out. `SHARED_CALL` stands for a user's.
_UNCOUNTED = (PING, STOP, WAKE_UP, TAKE)


class Creator(NamedTuple):
    """Who spawned an actor."""

    name: str
    point: Point
    proc: Address
    #: `None` outside any actor.
    inbox: str | None


class Recipe(NamedTuple):
    """How to construct an actor."""

    cls: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class ProcServices(Protocol):
    """What a runner needs of its `Proc`."""

    address: Address
    point: Point
    exit_info: ExitInfo

    def exit(self, code: object) -> None: ...

    def last_output(self) -> list[str]: ...

    def on_actor_finished(self, inbox_name: str) -> None: ...

    def on_faults_drained(self, inbox_name: str) -> None: ...


class Scheduler(Protocol):
    """What a runner needs of its event loop, if it has one."""

    def start_call(
        self,
        coroutine: Any,
        entry: DispatchEntry,
        conn: Conn,
        call_id: int,
        port: ResponsePort[Any] | None,
    ) -> None: ...

    def run_next(self, action: Callable[[], None], after: Future[Any]) -> None: ...

    def wake(self) -> None: ...

    def blocked_for(self) -> float: ...


class DispatchEntry:
    """A message's head, unpickled and looked up once."""

    __slots__ = ("concurrent", "explicit_port", "extent", "method", "name", "sender", "what")

    def __init__(self, runner: ActorRunner, head: bytes) -> None:
        self.name: str
        self.sender: Address | None
        self.name, extent, self.sender = loads(head)
        self.extent: Extent = runner.point.extent if extent is None else extent
        self.what = f"the result of {runner.name}.{self.name}"
        declared = runner.endpoints.get(self.name)
        #: `None` for the runtime's own messages, and for all if the actor failed to start.
        self.method = declared.__get__(runner.instance) if declared else None
        self.explicit_port = bool(declared and declared.explicit_port)
        self.concurrent = bool(declared and declared.concurrent)


class ActorRunner:
    def __init__(
        self, proc: ProcServices, inbox_name: str, name: str, point: Point, is_service: bool = False
    ) -> None:
        self.proc, self.inbox_name, self.name, self.point = proc, inbox_name, name, point
        self.inbox = job().node.open_inbox(inbox_name)
        self.faults = FaultQueue(lambda: proc.on_faults_drained(inbox_name))
        self.responder = Responder(name, self.faults, is_service)
        self.instance: Any = None
        self.endpoints: dict[str, Any] = {}
        self.endpoint_names: tuple[str, ...] = ()
        self.start_failure: RaisedException | None = None
        #: Set for an actor with any `async def`.
        self.scheduler: Scheduler | None = None
        #: Failures of the meshes that it owns, which wait for `__supervise__`.
        self.failures: list[MeshFailure] = []
        #: The connection and call id of each request to stop.
        self.stop_requests: list[tuple[Conn, int]] = []
        #: The endpoint of each concurrent broadcast that stopping has cancelled.
        self.cancelled: list[str] = []
        #: Whether its proc waits for `finished`, and passes the losses on.
        self.is_awaited = False
        #: Gives what stopping it lost, each as the rest of a sentence that begins with its name.
        self.finished: Future[list[str]] = Future()
        #: Done when `__init__` has returned or raised, or the actor has ended without that.
        self.constructed: Future[None] = Future()
        self.creator: Creator | None = None
        self.keeper: Address | None = None

        # For `status()`: the method that is running, since when, on which thread; and the async
        # calls that are under way, each with its endpoint and start.
        self.running: str | None = "__init__"
        self.since = monotonic()
        self.thread = self.native_thread = 0
        self.tasks: dict[Any, tuple[str, float]] = {}

        self._dispatch_table: dict[bytes, DispatchEntry] = {}
        self.shared_calls = SharedCalls(self)
        self._child_stops: set[Callable[[], Future[None]]] = set()
        self._aborted: ExitInfo | None = None
        self._abort_error: SupervisionError | None = None

    def enter(self) -> None:
        """Marks what runs next as this actor's own work, outside any message."""
        handling.set((self, self.point.extent, self.point.rank, None))

    def construct(self, recipe: Recipe) -> None:
        try:
            self.instance = recipe.cls(*recipe.args, **recipe.kwargs)
            self.endpoints = endpoints_of(type(self.instance))
        except BaseException as error:
            self.fail_to_start(error)
        set_result(self.constructed, None)

    def fail_to_start(self, error: BaseException) -> None:
        """The inbox stays open, and answers every call with this error."""
        self.start_failure = capture(error, self.proc.last_output())
        self.faults.add(EndpointFault("__init__", self.start_failure))
        set_result(self.constructed, None)

    def serve(self) -> None:
        """The life of an actor with no `async def`, once it is constructed."""
        receive, handle = self.inbox.receive, self.handle
        self.running = None
        with suppress(EOFError):
            while not self.stop_requests:
                handle(receive(None))
        cleanup_error = None
        try:
            self.begin_cleanup()
        except BaseException as error:
            cleanup_error = error
        self.finish(cleanup_error)

    def handle(self, message: Any) -> None:
        """Runs one message and replies. An async endpoint is handed to the scheduler instead."""
        if message is None:
            return
        conn, call_id, rank, head, payload, buffers, kind = message
        entry = self._dispatch_table.get(head)
        if entry is None:
            try:
                if kind == DROPPED:
                    raise too_large(f"A message for {self.name}", payload)
                entry = self._add_dispatch_entry(head)
            except Exception as error:
                self.responder.fail(conn, call_id, "<message>", error)
                return
        method = entry.method
        if method is None:
            self._handle_builtin(conn, call_id, entry.name, message)
            return
        handling.set((self, entry.extent, rank, entry.sender))
        self.running, self.since = entry.name, monotonic()
        responder = self.responder
        port: ResponsePort[Any] | None = None
        try:
            try:
                args, kwargs = loads(payload, buffers=buffers) if buffers else loads(payload)
            except Exception as error:
                raise SerializationError(f"Cannot unpickle the arguments: {error!r}") from error
            if entry.explicit_port:
                port = ResponsePort(responder, conn, call_id, entry.name)
                if call_id:
                    responder.unanswered[conn, call_id] = entry.name
                result = method(port, *args, **kwargs)
            else:
                result = method(*args, **kwargs)
            if type(result) is CoroutineType:
                if self.scheduler is None:
                    result.close()
                    raise TypeError(
                        f"{entry.name} returned a coroutine. Declare it with `async def`."
                    )
                self.scheduler.start_call(result, entry, conn, call_id, port)
            elif call_id and port is None:
                payload, buffers = responder.pack(result, entry.what)
                conn.reply(call_id, False, payload, buffers)
        except BaseException as error:
            self.on_error(port or ResponsePort(responder, conn, call_id, entry.name), error)
        finally:
            self.running = None

    def _add_dispatch_entry(self, head: bytes) -> DispatchEntry:
        limit = _DISPATCH_ENTRIES + _DISPATCH_ENTRIES_PER_SENDER * self.inbox.senders
        if len(self._dispatch_table) >= limit:
            self._dispatch_table.clear()
        entry = self._dispatch_table[head] = DispatchEntry(self, head)
        return entry

    def _handle_builtin(self, conn: Conn, call_id: int, name: str, message: Any) -> None:
        if name == STOP:
            self._begin_stopping(conn, call_id)
        elif name == WAKE_UP:
            while self.failures:
                self._supervise(self.failures.pop(0))
        elif self.start_failure is not None:
            if call_id:
                reply_raised(conn, call_id, self.start_failure)
        elif name in (SHARED_CALL, TAKE):
            self.shared_calls.handle(name, message)
        elif name == PING:
            self.responder.answer(conn, call_id, name, None)
        else:
            error = AttributeError(f"{self.name} has no endpoint {name!r}.")
            self.responder.fail(conn, call_id, name, error)

    def on_error(self, port: ResponsePort[Any], error: BaseException) -> None:
        """An endpoint raised. `sys.exit` ends the proc, and any other error only that call."""
        if isinstance(error, SystemExit):
            port.answered = True
            self.proc.exit(error.code)
        else:
            port.endpoint_raised(error)

    def adopt(self, stop: Callable[[], Future[None]], ended: Future[None]) -> None:
        """Has `stop` called when this actor ends, unless the mesh has `ended` by then."""
        self._child_stops.add(stop)
        ended.add_done_callback(lambda _: self._child_stops.discard(stop))

    def supervise(self, failure: MeshFailure) -> None:
        """A mesh that this actor owns has failed."""
        if self.instance is not None and not hasattr(self.instance, "__supervise__"):
            self.faults.add(failure)
            return
        self.failures.append(failure)
        if (scheduler := self.scheduler) is not None:
            scheduler.wake()
        else:
            self._own_link().tell(WAKE_UP)

    def begin_supervising(self, failure: MeshFailure) -> Any:
        """Calls `__supervise__`, whose result may need awaiting."""
        self.enter()
        hook = getattr(self.instance, "__supervise__", None)
        return hook(failure) if hook else False

    def _supervise(self, failure: MeshFailure) -> None:
        self.running, self.since, handled = "__supervise__", monotonic(), False
        try:
            handled = self.begin_supervising(failure)
        except BaseException as error:
            self.faults.add(EndpointFault("__supervise__", capture(error)))
        self.running = None
        if not handled:
            self.faults.add(failure)

    def _own_link(self) -> Link:
        return link_to(self.proc.address, self.inbox_name, self.name, self.point.rank)

    def request_stop(self) -> None:
        """Stops the actor after the messages that this process has already sent to it."""
        self._own_link().tell(STOP)

    def _begin_stopping(self, conn: Conn, call_id: int) -> None:
        self.responder.stopping = True
        self.stop_requests.append((conn, call_id))

    def abort(self, reason: str) -> None:
        """Ends the actor as a failure, ahead of any queued message."""
        if self._aborted is not None:
            return
        self._aborted = ExitInfo(f"it aborted: {reason}")
        self._abort_error = self._aborted.to_error(self.name, self.point.rank, self.proc.address.id)
        self.faults.add(MeshFailure(self.name, self.point.rank, self._abort_error))
        self._begin_stopping(self._own_link().conn, 0)
        # This message only wakes an actor that is idle.
        self.request_stop()

    def begin_cleanup(self) -> Any:
        """Calls `__cleanup__`, whose result may need awaiting."""
        self.enter()
        self.running, self.since = "__cleanup__", monotonic()
        hook = getattr(self.instance, "__cleanup__", None)
        return hook(self._abort_error) if hook else None

    def finish(self, cleanup_error: BaseException | None) -> None:
        """Stops what the actor spawned, answers the requests to stop, and closes the inbox."""
        losses = stop_children(self._child_stops.copy())
        self.instance = self.scheduler = None
        self._dispatch_table.clear()
        if not self._aborted:
            losses += describe_losses(self._discard_waiting(), self.cancelled)
        if not (self.is_awaited or any(call_id for _, call_id in self.stop_requests)):
            # It stopped itself, or with its owner, so its proc's output is the place to say so.
            for loss in losses:
                complain(f"ferrule: in stopping, {self.name} {loss}")
        self.proc.on_actor_finished(self.inbox_name)
        for conn, call_id in self.stop_requests:
            if cleanup_error is None:
                self.responder.answer(conn, call_id, STOP, losses)
            else:
                self.responder.fail(conn, call_id, "__cleanup__", cleanup_error)
        self._end(self._aborted or self.proc.exit_info, losses)

    def crash(self, error: BaseException) -> None:
        """The runtime's own code failed on the actor's thread, which is about to end."""
        why = ExitInfo(f"its thread ended with {type(error).__name__}")
        with suppress(Exception):
            why = ExitInfo(f"its thread ended with this error:\n{capture(error).traceback}")
        self.end_without_cleanup(why)

    def end_without_cleanup(self, why: ExitInfo) -> None:
        """Tells every caller and the owner."""
        self.responder.stopping = True
        self.close_inbox(why)
        self.proc.on_actor_finished(self.inbox_name)
        self.faults.add(
            MeshFailure(
                self.name,
                self.point.rank,
                why.to_error(self.name, self.point.rank, self.proc.address.id),
            )
        )
        self._end(why, [])

    def _end(self, why: ExitInfo, losses: list[str]) -> None:
        self.close_inbox(why)
        set_result(self.finished, losses)
        self.responder.close()
        self.faults.close(why.stopped)

    def count_waiting(self) -> int:
        """At least this many calls and broadcasts wait. More may be queued in their senders."""
        self.inbox.read_ahead(_COUNT_LIMIT)
        heads = Counter(self.inbox.waiting_heads())
        return sum(n for head, n in heads.items() if not head or loads(head)[0] not in _UNCOUNTED)

    def _discard_waiting(self) -> int:
        """Counts the broadcasts that will never run. A call's sender is told by the inbox."""
        dropped = self.shared_calls.count_broadcasts()
        with suppress(EOFError):
            for _ in range(self.inbox.read_ahead(_COUNT_LIMIT)):
                if message := self.inbox.receive(0):
                    conn, call_id, _, head, *_ = message
                    name = loads(head)[0] if head else ""
                    if name == STOP:
                        self.stop_requests.append((conn, call_id))
                    dropped += not call_id and (name in self.endpoints or name == SHARED_CALL)
        return dropped

    def close_inbox(self, why: ExitInfo) -> None:
        """Fails every call that has no reply yet, and all later ones."""
        job().node.close_inbox(self.inbox_name, why.to_goodbye(), True)


def current_runner() -> ActorRunner | None:
    return cast("ActorRunner | None", current_actor())
