"""A proc as seen from inside: its bootstrap, and a thread for each of its actors."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from threading import get_ident
from typing import TYPE_CHECKING, Any

from ferrule._future import Future, is_settled, set_exception, set_result, succeeded, wait_for
from ferrule._messaging import STOPPED, Address, agent_of
from ferrule._public import LazyModule
from ferrule._runtime._actor import endpoints_of, is_async
from ferrule._runtime._runner import ActorRunner, Recipe
from ferrule._runtime._supervision import FaultQueue
from ferrule._serialize import Packed
from ferrule._shape import Point
from ferrule._threads import start_thread

if TYPE_CHECKING:
    import asyncio

    from ferrule._runtime import _async_loop
else:
    asyncio = LazyModule("asyncio")
    _async_loop = LazyModule("ferrule._runtime._async_loop")

#: Seconds to wait for the agent's copy of this proc's last output.
_LAST_OUTPUT_TIMEOUT = 5.0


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
        self._quit: Future[None] = Future()

    def start_service(self, inbox: str, name: str, make: Callable[[], object]) -> ActorRunner:
        """Starts one of the runtime's own actors, which `status()` and stopping pass over."""
        runner = ActorRunner(self, inbox, name, self.point, is_service=True)
        start_thread(name, lambda: _run(runner, lambda: Recipe(make, (), {})))
        return runner

    def spawn(self, inbox: str, name: str, point: Point, recipe: Packed) -> ActorRunner:
        """Starts a user's actor. Its own thread waits for the bootstrap, and opens `recipe`."""
        runner = self.runners[inbox] = ActorRunner(self, inbox, name, point)
        self.faults[inbox] = runner.faults
        unopened = [recipe]

        def load() -> Recipe:
            self.booted.get()
            return Recipe(*unopened.pop().open())

        start_thread(name, lambda: _run(runner, load))
        return runner

    def set_bootstrap(self, bootstrap: Packed | None) -> None:
        """The spawner has sent the bootstrap function, or said that there is none."""
        if not is_settled(self._bootstrap):
            set_result(self._bootstrap, bootstrap)

    def quit(self) -> None:
        """Makes `serve` stop the actors and return."""
        self.set_bootstrap(None)
        set_result(self._quit, None)

    def serve(self) -> None:
        """The main thread of a spawned proc, until its actors have stopped."""
        self.main_thread = get_ident()
        self.boot(self._bootstrap.get())
        self._quit.get()
        self.stop_actors(None)

    def boot(self, bootstrap: Packed | None) -> None:
        try:
            result = bootstrap.open()() if bootstrap else None
            if hasattr(result, "__await__"):
                asyncio.run(_await(result))
        except BaseException as error:
            set_exception(self.booted, error)
        else:
            set_result(self.booted, None)

    def stop_actors(self, timeout: float | None) -> None:
        """Last spawned, first stopped: an actor's cleanup may call those that it was given."""
        for runner in reversed(list(self.runners.values())):
            runner.request_stop()
            wait_for(runner.finished, timeout)

    def on_actor_finished(self, inbox_name: str) -> None:
        self.runners.pop(inbox_name, None)

    def on_faults_drained(self, inbox_name: str) -> None:
        self.faults.pop(inbox_name, None)

    def exit(self, code: object) -> None:
        """Ends the proc as `sys.exit(code)` ends a script."""
        if code is not None and not isinstance(code, int):
            print(code, file=sys.stderr)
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
    runner.thread = get_ident()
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
