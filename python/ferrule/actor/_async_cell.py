"""An actor with any `async def` runs in an event loop, which sleeps on the actor's sockets."""

from __future__ import annotations

import asyncio
from inspect import isawaitable
from time import monotonic
from typing import TYPE_CHECKING, Any

from ferrule.actor._raised import capture
from ferrule.actor._settings import MAX_CONCURRENT_CALLS

if TYPE_CHECKING:
    from ferrule.actor._cell import Cell, Plan
    from ferrule.actor._ports import ResponsePort
    from ferrule.actor._supervision import MeshFailure

#: Messages handled in a row before other tasks get a turn.
_BATCH = 64


class _Server:
    def __init__(self, cell: Cell) -> None:
        self.cell = cell
        self.loop = asyncio.get_running_loop()
        self.stopped = asyncio.Event()
        self.exclusive: asyncio.Task[None] | None = None
        self.listening = False
        cell.resume = self.resume  # type: ignore[method-assign]
        cell.wake = self.wake

    def may_receive(self) -> bool:
        return (
            self.exclusive is None
            and not self.cell.stop_requests
            and len(self.cell.tasks) < MAX_CONCURRENT_CALLS.get()
        )

    def listen(self, wanted: bool) -> None:
        if wanted and not self.listening:
            self.loop.add_reader(self.cell.inbox.fileno(), self.receive)
        elif self.listening and not wanted:
            self.loop.remove_reader(self.cell.inbox.fileno())
        self.listening = wanted

    def receive(self) -> None:
        cell = self.cell
        if not self.may_receive():
            if cell.stop_requests and self.exclusive is None:
                self.stopped.set()
            # Only now, since most endpoints end before the next message: it saves system calls.
            self.listen(False)
            return
        self.listen(True)
        for _ in range(_BATCH):
            try:
                message = cell.inbox.receive(0)
            except EOFError:
                self.listen(False)
                self.stopped.set()
                return
            if message is None:
                return
            started = cell.handle(message)
            if cell.stop_requests:
                self.stopped.set()
                return
            if started:
                # The task must take its first step before the next message is handled.
                break
        if self.exclusive is None:
            self.loop.call_soon(self.receive)

    def resume(self, coroutine: Any, plan: Plan, port: ResponsePort[Any]) -> bool:
        task = self.loop.create_task(self.run(coroutine, plan, port))
        self.cell.tasks[task] = (plan.name, monotonic())
        if not plan.concurrent:
            self.exclusive = task
        return True

    async def run(self, coroutine: Any, plan: Plan, port: ResponsePort[Any]) -> None:
        try:
            result = await coroutine
            if not plan.explicit_port:
                port.send(result)
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError) and self.stopped.is_set():
                # Closing the inbox tells the caller that the actor was stopped.
                port.answered = True
            else:
                self.cell.raised(port, error)
        finally:
            task = asyncio.current_task()
            blocked = not self.may_receive()
            del self.cell.tasks[task]
            if task is self.exclusive:
                self.exclusive = None
            if blocked:
                self.loop.call_soon(self.receive)

    def wake(self) -> None:
        if not self.loop.is_closed():
            self.loop.call_soon_threadsafe(self.start_supervising)

    def start_supervising(self) -> None:
        while self.cell.failures:
            task = self.loop.create_task(self.supervise(self.cell.failures.pop(0)))
            self.cell.tasks[task] = ("__supervise__", monotonic())
            task.add_done_callback(self.cell.tasks.pop)

    async def supervise(self, failure: MeshFailure) -> None:
        handled = False
        try:
            handled = self.cell.begin_supervising(failure)
            if isawaitable(handled):
                handled = await handled
        except Exception as error:
            handled = False
            self.cell.add_fault(("__supervise__", capture(error)))
        if not handled:
            self.cell.add_fault(failure)


async def _main(cell: Cell, recipe: list[Any]) -> BaseException | None:
    server = _Server(cell)
    # Inside the loop, so that __init__ can create tasks.
    cell.construct(*recipe)
    recipe.clear()
    cell.doing = None
    server.loop.call_soon(server.receive)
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
    cell.finish(asyncio.run(_main(cell, recipe)))
