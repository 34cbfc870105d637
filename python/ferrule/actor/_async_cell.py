"""An actor with any `async def` runs in an event loop, which sleeps on the actor's sockets."""

from __future__ import annotations

import asyncio
import sys
from contextvars import Context, copy_context
from inspect import isawaitable
from time import monotonic
from typing import TYPE_CHECKING, Any

from ferrule._future import call_in_loop
from ferrule.actor._pickling import pack
from ferrule.actor._ports import ResponsePort
from ferrule.actor._raised import capture
from ferrule.actor._settings import MAX_CONCURRENT_CALLS

if TYPE_CHECKING:
    from collections.abc import Callable, Coroutine

    from ferrule._native.channel import Conn
    from ferrule.actor._cell import Cell, Plan
    from ferrule.actor._supervision import MeshFailure

#: Messages handled in a row before other tasks get a turn.
_BATCH = 64


def _start_at_once(
    loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, None], name: str
) -> asyncio.Task[None]:
    """Makes a task and runs its first step, which is all that many endpoints need."""
    if sys.version_info >= (3, 12):
        return asyncio.Task(coroutine, loop=loop, name=name, eager_start=True)
    # Older versions give that step to `call_soon`. So may a finalizer that runs meanwhile.
    steps: list[tuple[Callable[[], object], Context]] = []

    def divert(callback: Any, *args: object, context: Any = None) -> object:
        owner = getattr(callback, "__self__", None)
        if isinstance(owner, asyncio.Task) and owner.get_coro() is coroutine:
            steps.append((callback, context))
            return None
        return type(loop).call_soon(loop, callback, *args, context=context)

    vars(loop)["call_soon"] = divert
    try:
        task = asyncio.Task(coroutine, loop=loop, name=name)
    finally:
        del vars(loop)["call_soon"]
    step, context = steps.pop()
    context.run(step)
    return task


class Server:
    """Passes messages to the cell whenever its running endpoints let more in."""

    def __init__(self, cell: Cell) -> None:
        self.cell = cell
        self.loop = asyncio.get_running_loop()
        self.stopped = asyncio.Event()
        self.exclusive: asyncio.Task[None] | None = None
        self.listening = False
        #: Every message starts in this one, so what a plain `def` sets there lasts.
        self.context = Context()

    def may_receive(self) -> bool:
        return (
            self.exclusive is None
            and not self.cell.stop_requests
            and len(self.cell.tasks) < MAX_CONCURRENT_CALLS.get()
        )

    def listen(self, wanted: bool) -> None:
        if wanted and not self.listening:
            self.loop.add_reader(self.cell.inbox.fileno(), self.context.run, self.receive)
        elif self.listening and not wanted:
            self.loop.remove_reader(self.cell.inbox.fileno())
        self.listening = wanted

    def receive(self) -> None:
        cell = self.cell
        if self.may_receive():
            if not self.listening:
                self.listen(True)
            self.handle_batch()
        else:
            # Only now, since most endpoints end before the next message: it saves system calls.
            self.listen(False)
        if cell.stop_requests and self.exclusive is None:
            self.stopped.set()

    def handle_batch(self) -> None:
        cell = self.cell
        try:
            for _ in range(_BATCH):
                cell.handle(cell.inbox.receive(0))
                # What is still in a socket wakes the loop by itself.
                if not (cell.inbox.has_backlog and self.may_receive()):
                    return
        except EOFError:
            self.listen(False)
            self.stopped.set()
        else:
            self.loop.call_soon(self.receive, context=self.context)

    def resume(
        self, coroutine: Any, plan: Plan, conn: Conn, id: int, port: ResponsePort[Any] | None
    ) -> None:
        task = _start_at_once(self.loop, self.run(coroutine, plan, conn, id, port), plan.name)
        if not task.done():
            self.track(task, plan.name, self.cell.since)
            if not plan.concurrent:
                self.exclusive = task

    def track(self, task: asyncio.Task[None], name: str, since: float) -> None:
        self.cell.tasks[task] = name, since
        task.add_done_callback(self.ended, context=self.context)

    def ended(self, task: asyncio.Task[None]) -> None:
        del self.cell.tasks[task]
        if task is self.exclusive:
            self.exclusive = None
        if (not self.listening or self.cell.inbox.has_backlog) and not self.stopped.is_set():
            self.receive()

    async def run(
        self, coroutine: Any, plan: Plan, conn: Conn, id: int, port: ResponsePort[Any] | None
    ) -> None:
        try:
            result = await coroutine
            if id and port is None:
                payload, buffers = pack(result, plan.what, self.cell.limited)
                conn.reply(id, False, payload, buffers)
        except BaseException as error:
            port = port or ResponsePort(self.cell, conn, id, plan.name)
            if isinstance(error, asyncio.CancelledError) and self.stopped.is_set():
                # Closing the inbox tells the caller that the actor was stopped.
                port.answered = True
            else:
                self.cell.raised(port, error)

    def wake(self) -> None:
        call_in_loop(self.loop, self.start_supervising)

    def start_supervising(self) -> None:
        while self.cell.failures:
            task = self.loop.create_task(self.supervise(self.cell.failures.pop(0)))
            self.track(task, "__supervise__", monotonic())

    async def supervise(self, failure: MeshFailure) -> None:
        handled = False
        try:
            handled = self.cell.begin_supervising(failure)
            if isawaitable(handled):
                handled = await handled
        except Exception as error:
            handled = False
            self.cell.faults.add(("__supervise__", capture(error)))
        if not handled:
            self.cell.faults.add(failure)


async def _main(cell: Cell, recipe: list[Any]) -> BaseException | None:
    server = cell.server = Server(cell)
    # Inside the loop, so that __init__ can create tasks.
    cell.construct(*recipe)
    recipe.clear()
    cell.doing = None
    server.context = copy_context()
    server.loop.call_soon(server.receive, context=server.context)
    await server.stopped.wait()
    server.listen(False)
    for task in cell.tasks:
        task.cancel()
    await asyncio.gather(*cell.tasks, return_exceptions=True)
    try:
        cleaning = cell.begin_cleanup()
        if isawaitable(cleaning):
            await cleaning
    except BaseException as error:
        return error
    return None


def serve(cell: Cell, recipe: list[Any]) -> None:
    cleanup_error = None
    try:
        cleanup_error = asyncio.run(_main(cell, recipe))
    except SystemExit as error:
        cell.proc.exit(error.code)
    except BaseException as error:
        # The actor's own code stopped the loop, or cancelled every task.
        cell.abort(f"its event loop ended with {error!r}")
    cell.finish(cleanup_error)
