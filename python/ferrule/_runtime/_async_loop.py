"""An actor with any `async def` runs in an event loop, which sleeps on the actor's sockets."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable
from contextvars import Context, copy_context
from inspect import isawaitable
from time import monotonic
from typing import Any

from ferrule._future import Future, call_in_loop
from ferrule._native.channel import Conn
from ferrule._runtime._responses import ResponsePort
from ferrule._runtime._runner import ActorRunner, DispatchEntry, Recipe
from ferrule._runtime._settings import MAX_CONCURRENT_CALLS
from ferrule._runtime._supervision import EndpointFault, MeshFailure
from ferrule._serialize import capture

#: Messages handled in a row before other tasks get a turn.
_BATCH = 64
#: From Python 3.12 a task can run its first step at once, which is all that many endpoints need.
_EAGER = sys.version_info >= (3, 12)
_TASK_OPTIONS: dict[str, Any] = {"eager_start": True} if _EAGER else {}


class _Scheduler:
    """Takes messages from the inbox whenever the running endpoints let more in."""

    def __init__(self, runner: ActorRunner) -> None:
        self.runner = runner
        self.loop = asyncio.get_running_loop()
        self.stopped = asyncio.Event()
        #: Every message starts in this context, so what a plain `def` sets in it lasts.
        self.context = Context()
        #: The call that holds back the next message: one of a plain `@endpoint` until it ends,
        #: or a concurrent one until it has begun. Or the wait for a call's arguments.
        self._blocking: DispatchEntry | Future[Any] | None = None
        #: Whether that call's task has yet to take its first step.
        self._starting = False
        #: When `blocked_for` last asked the loop for a sign of life, until it gives one.
        self._probed_at: float | None = None
        self._listening = self._resuming = False

    def _may_receive(self) -> bool:
        return (
            self._blocking is None
            and not self.runner.stop_requests
            and len(self.runner.tasks) < MAX_CONCURRENT_CALLS.get()
        )

    def listen(self, wanted: bool) -> None:
        if wanted and not self._listening:
            self.loop.add_reader(self.runner.inbox.fileno(), self.context.run, self.receive)
        elif self._listening and not wanted:
            self.loop.remove_reader(self.runner.inbox.fileno())
        self._listening = wanted

    def receive(self) -> None:
        if self._starting:
            return
        if self._may_receive():
            if not self._listening:
                self.listen(True)
            self._handle_batch()
        else:
            # The loop stops watching the inbox only when a message arrives during a call. Doing so
            # as each call begins would cost two system calls a message.
            self.listen(False)
        if self.runner.stop_requests and self._blocking is None:
            self.stopped.set()

    def _handle_batch(self) -> None:
        runner = self.runner
        try:
            for _ in range(_BATCH):
                message = runner.inbox.receive(0)
                runner.handle(message)
                # What is still in a socket wakes the loop by itself.
                if not (runner.inbox.has_backlog and self._may_receive()):
                    return
                if message is None:
                    # The inbox is spinning, which it does one turn of the loop at a time.
                    break
        except EOFError:
            self.listen(False)
            self.stopped.set()
        else:
            self._resume()

    def _resume(self) -> None:
        """Goes on with the messages that would not wake the loop by themselves."""
        if not self._resuming and (not self._listening or self.runner.inbox.has_backlog):
            self._resuming = True
            self.loop.call_soon(self._receive_unless_stopped, context=self.context)

    def _receive_unless_stopped(self) -> None:
        self._resuming = False
        if not self.stopped.is_set():
            self.receive()

    def start_call(
        self,
        coroutine: Any,
        entry: DispatchEntry,
        conn: Conn,
        call_id: int,
        port: ResponsePort[Any] | None,
    ) -> None:
        self._blocking, self._starting = entry, True
        call = self._run_call(coroutine, entry, conn, call_id, port)
        asyncio.Task(call, loop=self.loop, name=entry.name, **_TASK_OPTIONS)

    async def _run_call(
        self,
        coroutine: Any,
        entry: DispatchEntry,
        conn: Conn,
        call_id: int,
        port: ResponsePort[Any] | None,
    ) -> None:
        runner, task = self.runner, asyncio.current_task()
        runner.tasks[task], self._starting = (entry.name, runner.since), False
        if entry.concurrent:
            self._blocking = None
            self._resume()
        try:
            result = await coroutine
            if call_id and port is None:
                payload, buffers = runner.responder.pack(result, entry.what)
                conn.reply(call_id, False, payload, buffers)
        except BaseException as error:
            port = port or ResponsePort(runner.responder, conn, call_id, entry.name)
            if isinstance(error, asyncio.CancelledError) and self.stopped.is_set():
                # Closing the inbox tells the caller that the actor was stopped.
                port.answered = True
                if not call_id:
                    runner.cancelled.append(entry.name)
            else:
                runner.on_error(port, error)
        finally:
            del runner.tasks[task]
            if not entry.concurrent:
                self._blocking = None
            if not _EAGER and runner.inbox.has_backlog and not self.stopped.is_set():
                # The next call's task then starts in the next turn of the loop, not the one after.
                self.context.run(self.receive)
            else:
                self._resume()

    def run_next(self, action: Callable[[], None], after: Future[Any]) -> None:
        """Holds back the next message, but not the loop, until `action` has followed `after`."""

        def run() -> None:
            self._blocking = None
            if not self.stopped.is_set():
                action()
                self.receive()

        self._blocking = after
        after.add_done_callback(lambda _: call_in_loop(self.loop, lambda: self.context.run(run)))

    def blocked_for(self) -> float:
        """From any thread: at least how long the loop has not turned, going by earlier calls."""
        if (probed_at := self._probed_at) is not None:
            return monotonic() - probed_at
        self._probed_at = monotonic()
        call_in_loop(self.loop, lambda: setattr(self, "_probed_at", None))
        return 0.0

    def wake(self) -> None:
        call_in_loop(self.loop, self._start_supervising)

    def _start_supervising(self) -> None:
        while self.runner.failures:
            task = self.loop.create_task(self._supervise(self.runner.failures.pop(0)))
            self.runner.tasks[task] = "__supervise__", monotonic()
            task.add_done_callback(self._supervised)

    def _supervised(self, task: asyncio.Task[None]) -> None:
        del self.runner.tasks[task]
        self._resume()

    async def _supervise(self, failure: MeshFailure) -> None:
        handled = False
        try:
            handled = self.runner.begin_supervising(failure)
            if isawaitable(handled):
                handled = await handled
        except Exception as error:
            handled = False
            self.runner.faults.add(EndpointFault("__supervise__", capture(error)))
        if not handled:
            self.runner.faults.add(failure)


async def _main(runner: ActorRunner, recipes: list[Recipe]) -> BaseException | None:
    scheduler = runner.scheduler = _Scheduler(runner)
    # Inside the loop, so that __init__ can create tasks.
    runner.construct(recipes.pop())
    runner.running = None
    scheduler.context = copy_context()
    scheduler.loop.call_soon(scheduler.receive, context=scheduler.context)
    await scheduler.stopped.wait()
    scheduler.listen(False)
    for task in runner.tasks:
        task.cancel()
    await asyncio.gather(*runner.tasks, return_exceptions=True)
    try:
        cleaning = runner.begin_cleanup()
        if isawaitable(cleaning):
            await cleaning
    except BaseException as error:
        return error
    return None


def serve(runner: ActorRunner, recipes: list[Recipe]) -> None:
    """The life of the actor. Its recipe is taken out of the list, which frees the arguments."""
    cleanup_error = None
    try:
        cleanup_error = asyncio.run(_main(runner, recipes))
    except SystemExit as error:
        runner.proc.exit(error.code)
    except BaseException as error:
        if runner.scheduler is None:
            # The loop itself could not be made, for lack of descriptors.
            runner.fail_to_start(error)
            runner.serve()
            return
        # The actor's own code stopped the loop, or cancelled every task.
        runner.abort(f"its event loop ended with {error!r}")
    runner.finish(cleanup_error)
