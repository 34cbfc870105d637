"""A proc as seen from inside: its bootstrap, and a thread for each of its actors."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from threading import get_ident, get_native_id
from typing import TYPE_CHECKING, Any, NamedTuple

from ferrule._errors import FerruleValueError, ResourceLimitError
from ferrule._future import (
    Future,
    deadline_after,
    is_settled,
    set_exception,
    set_result,
    succeeded,
    time_left,
    wait_for,
)
from ferrule._messaging import STOPPED, Address, ExitInfo, agent_of, deliver_queued, job
from ferrule._public import LazyModule
from ferrule._runtime._actor import endpoints_of, is_async
from ferrule._runtime._fanout import hand_over_shared
from ferrule._runtime._import_lock import take_turns_to_import
from ferrule._runtime._runner import ActorRunner, Creator, Recipe
from ferrule._runtime._shared_arguments import Claim
from ferrule._runtime._status import actor_report
from ferrule._runtime._stopping import warn_of_losses
from ferrule._runtime._supervision import FaultQueue, MeshFailure
from ferrule._runtime._trace import is_tracing, recorder
from ferrule._runtime._traced_runner import TracedRunner
from ferrule._serialize import Packed
from ferrule._shape import Point
from ferrule._text import complain, report_error
from ferrule._threads import await_thread_exits, start_thread

if TYPE_CHECKING:
    import asyncio

    from ferrule._runtime import _async_loop
else:
    asyncio = LazyModule("asyncio")
    _async_loop = LazyModule("ferrule._runtime._async_loop")

#: Seconds to wait for the agent's copy of this proc's last output.
_LAST_OUTPUT_TIMEOUT = 5.0
#: This long before it would be killed, a proc reports what it has not finished.
_TIME_TO_REPORT = 0.6


class SpawnRequest(NamedTuple):
    """What each proc of a mesh is sent, to start one actor."""

    mesh_id: str
    name: str
    recipe: Packed | Claim
    creator: Creator
    on_main_thread: bool = False
    #: The process that can restart the procs, if the spawner's handle to them names one.
    keeper: Address | None = None


class Proc:
    """Usually a whole process. Under `LocalAllocator`, several share one."""

    def __init__(self, address: Address, point: Point) -> None:
        self.address, self.point = address, point
        #: The user's actors by inbox, in the order of their spawning.
        self.runners: dict[str, ActorRunner] = {}
        #: The same actors' faults, each until its owner has collected the last.
        self.faults: dict[str, FaultQueue] = {}
        #: Done when the bootstrap function has run. It fails with what that raised.
        self.booted: Future[None] = Future()
        #: Ends the proc at once with this status, after `sys.exit` in an endpoint.
        self.die: Callable[[int], object] = os._exit
        self.main_thread = 0
        #: What callers are told when one of its actors has ended.
        self.exit_info = STOPPED
        self._bootstrap: Future[Packed | None] = Future()
        self._quitting = False
        #: Describes the broadcasts that stopping its actors has dropped.
        self._dropped: list[str] = []
        #: What the main thread is to run next. `None` ends `serve`.
        self._main_queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._on_main: ActorRunner | None = None

    def start_service(self, inbox: str, name: str, make: Callable[[], object]) -> ActorRunner:
        """Starts one of the runtime's own actors, which `status()` and stopping pass over."""
        runner = ActorRunner(self, inbox, name, self.point, is_service=True)
        start_thread(name, lambda: _run(runner, lambda: Recipe(make, (), {})))
        return runner

    def spawn(self, inbox: str, point: Point, request: SpawnRequest) -> ActorRunner | None:
        """Starts a user's actor. Its own thread waits for the bootstrap, and opens the recipe.

        If there is no descriptor or thread for it, its callers and its owner are told so.
        """
        name = request.name
        try:
            runner = (TracedRunner if is_tracing() else ActorRunner)(self, inbox, name, point)
        except OSError as error:
            why = ExitInfo(f"{error}. The limit is ulimit -n", no_resources=True)
            job().node.close_inbox(inbox, why.to_goodbye(), True)
            faults = self.faults[inbox] = FaultQueue(lambda: self.on_faults_drained(inbox))
            faults.add(
                MeshFailure(name, point.rank, why.to_error(name, point.rank, self.address.id))
            )
            faults.close(stopped=False)
            return None
        self.runners[inbox], self.faults[inbox] = runner, runner.faults
        runner.creator, runner.keeper, unopened = request.creator, request.keeper, [request.recipe]
        # An actor that the bootstrap function spawns must not wait for that function.
        waits = request.creator.proc.id != self.address.id
        wants_main = request.on_main_thread
        refusal = self._why_main_is_taken() if wants_main else ""

        def load() -> Recipe:
            take_turns_to_import()
            if waits:
                self.booted.get()
            if refusal:
                raise FerruleValueError(f"{name} sets run_on_main_thread, but {refusal}.")
            return Recipe(*unopened.pop().open())

        if wants_main and not refusal:
            self._on_main = runner
            self._main_queue.put(lambda: copy_context().run(_run, runner, load))
            return runner
        try:
            start_thread(name, lambda: _run(runner, load))
        except ResourceLimitError as error:
            runner.end_without_cleanup(ExitInfo(str(error), no_resources=True))
            return None
        return runner

    def _why_main_is_taken(self) -> str:
        if self.address.agent is None or self.address.node != self.address.id:
            return "only a process from spawn_procs() has a main thread to give"
        if self._on_main is not None:
            return f"{self._on_main.name} has this proc's main thread. Use another proc"
        return ""

    def set_bootstrap(self, bootstrap: Packed | None) -> None:
        """The spawner has sent the bootstrap function, or said that there is none."""
        if not is_settled(self._bootstrap):
            set_result(self._bootstrap, bootstrap)

    def quit(self, grace: float) -> None:
        """Stops the actors and makes `serve` return. After `grace`, the agent kills the proc."""
        self.set_bootstrap(None)
        if self._quitting:
            return
        self._quitting = True
        stop = partial(self._wind_down, deadline_after(grace))
        if self._on_main is not None or not is_settled(self.booted):
            with suppress(ResourceLimitError):
                return start_thread("stop", stop)
        self._main_queue.put(stop)

    def serve(self) -> None:
        """The main thread of a spawned proc, until its actors have stopped."""
        self.main_thread = get_ident()
        take_turns_to_import()
        self.boot(self._bootstrap.get())
        while work := self._main_queue.get():
            work()

    def _wind_down(self, deadline: float) -> None:
        grace = time_left(deadline)
        report_at = deadline - min(_TIME_TO_REPORT, grace / 2)
        unfinished = self._stop_actors(report_at) + self._deliver(report_at)
        if unfinished or self._dropped:
            self._report(unfinished)
        if unfinished:
            # What is late may yet finish before the proc is killed, and is then no loss.
            self._report(self._stop_actors(None) + self._deliver((report_at + deadline) / 2))
        recorder().hand_over()
        self._main_queue.put(None)

    def _deliver(self, deadline: float) -> list[str]:
        if self.address.node != self.address.id:
            # It is a thread, so its process goes on sending.
            return []
        undelivered = deliver_queued(time_left(deadline))
        hand_over_shared(time_left(deadline))
        return undelivered

    def _report(self, unfinished: list[str]) -> None:
        losses = self._dropped + unfinished
        asked = agent_of(self.address).ask("set_losses", self.address.id, losses)
        wait_for(asked, _LAST_OUTPUT_TIMEOUT)

    def shut_down(self, grace: float) -> None:
        """The end of a process that no agent started, such as the client."""
        unfinished = self._stop_actors(deadline_after(grace)) + deliver_queued(grace)
        dropped, self._dropped = self._dropped, []
        warn_of_losses(dropped + unfinished)

    def boot(self, bootstrap: Packed | None) -> None:
        try:
            result = bootstrap.open()() if bootstrap else None
            if hasattr(result, "__await__"):
                asyncio.run(_await(result))
        except BaseException as error:
            set_exception(self.booted, error)
        else:
            set_result(self.booted, None)

    def _stop_actors(self, deadline: float | None) -> list[str]:
        """Last spawned, first stopped: an actor's cleanup may call those that it was given.

        Returns a description of each thing that would be lost if the proc ended now.
        """
        losses, runners, stopped = [], list(self.runners.values()), []
        while runners:
            runner = runners.pop()
            runner.is_awaited = True
            runner.request_stop()
            if not wait_for(runner.finished, time_left(deadline)):
                losses.append(actor_report(runner))
                losses += [
                    f"{other.name} did not get to run __cleanup__"
                    for other in runners
                    if hasattr(other.instance, "__cleanup__")
                ]
                losses += [actor_report(other) for other in runners if other.count_waiting()]
                break
            self._dropped += [f"{runner.name} {loss}" for loss in runner.finished.get()]
            stopped.append(runner.native_thread)
        await_thread_exits(stopped)
        return losses

    def on_actor_finished(self, inbox_name: str) -> None:
        if self.runners.pop(inbox_name, None) is self._on_main:
            self._on_main = None

    def on_faults_drained(self, inbox_name: str) -> None:
        self.faults.pop(inbox_name, None)

    def exit(self, code: object) -> None:
        """Ends the proc as `sys.exit(code)` ends a script."""
        if code is not None and not isinstance(code, int):
            complain(str(code))
        self.die(code if isinstance(code, int) else int(code is not None))

    def last_output(self) -> list[str]:
        if self.address.agent is None:
            return []
        asked = agent_of(self.address).ask("last_output", self.address.id)
        wait_for(asked, _LAST_OUTPUT_TIMEOUT)
        return asked.get() if succeeded(asked) else []


async def _await(awaitable: Any) -> None:
    await awaitable


def _run(runner: ActorRunner, load: Callable[[], Recipe]) -> None:
    """An actor's thread, from start to end."""
    try:
        _load_and_serve(runner, load)
    except BaseException as error:
        if runner.creator is None:
            # A service has no owner to tell.
            report_error(f"the thread {runner.name}", error)
        runner.crash(error)


def _load_and_serve(runner: ActorRunner, load: Callable[[], Recipe]) -> None:
    runner.thread, runner.native_thread = get_ident(), get_native_id()
    runner.enter()
    try:
        # In a list that is emptied, so that no frame keeps the arguments alive.
        recipes = [load()]
    except BaseException as error:
        runner.fail_to_start(error)
        runner.serve()
        return
    cls = recipes[0].cls
    declared = endpoints_of(cls) if isinstance(cls, type) else {}
    runner.endpoint_names = tuple(declared)
    hooks = [getattr(cls, hook, None) for hook in ("__supervise__", "__cleanup__")]
    if any(map(is_async, [*hooks, *(method.function for method in declared.values())])):
        _async_loop.serve(runner, recipes)
    else:
        runner.construct(recipes.pop())
        runner.serve()
