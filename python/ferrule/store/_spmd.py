"""One store for ranks that torchrun has already started."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable
from contextlib import suppress

from ferrule._errors import FerruleError, FerruleTimeoutError
from ferrule._future import Future
from ferrule._messaging import job
from ferrule.actor import Actor, Port, ProcMesh, SupervisionError, endpoint, get_or_spawn_controller
from ferrule.store._checks import DEFAULT_NAME
from ferrule.store._errors import SaveError, StoreError, listing
from ferrule.store._last_save import save_at_exit, save_now_for_exit
from ferrule.store._lifecycle import (
    assemble,
    collective_stops,
    dismantle,
    find_store,
    in_turn,
)
from ferrule.store._options import Options
from ferrule.store._strategy import Strategy

#: A rank that exits takes its volume along, so it first gives the others this long to finish. It
#: is short because a rank may be exiting with an error that the others are waiting on.
_SECONDS_AT_EXIT = 30.0
#: By store: how often this process has started it.
_starts: dict[str, int] = {}


class Barriers(Actor):
    """In rank 0. Each topic is one barrier, which is used once and has one outcome."""

    def __init__(self) -> None:
        self._arrived: dict[str, dict[int, Port[None]]] = {}
        self._outcomes: dict[str, Exception | None] = {}
        self._listeners: dict[str, list[Port[Exception | None]]] = {}

    @endpoint(explicit_response_port=True)
    def arrive(self, port: Port[None], topic: str, rank: int, size: int) -> None:
        arrived = self._arrived.setdefault(topic, {})
        arrived[rank] = port
        if len(arrived) == size:
            # Rank 0 last, since it may exit as soon as it has the reply.
            for waiter in sorted(arrived, reverse=True):
                arrived[waiter].send(None)

    @endpoint
    def absent(self, topic: str, size: int) -> list[int]:
        return sorted(set(range(size)) - self._arrived[topic].keys())

    @endpoint
    def announce(self, topic: str, outcome: Exception | None) -> None:
        self._outcomes[topic] = outcome
        for port in self._listeners.pop(topic, ()):
            port.send(outcome)

    @endpoint(explicit_response_port=True)
    def await_outcome(self, port: Port[Exception | None], topic: str) -> None:
        if topic in self._outcomes:
            port.send(self._outcomes[topic])
        else:
            self._listeners.setdefault(topic, []).append(port)


class _Ranks:
    """The life of one store, as one rank sees it."""

    def __init__(self, options: Options, mesh: ProcMesh, timeout: float) -> None:
        self._options, self._mesh, self._timeout = options, mesh, timeout
        self._rank, self._pid = job().point.rank, os.getpid()
        #: How often a shutdown has failed to save, and so left the store running.
        self._failed_stops = 0
        self._start = _starts[options.name] = _starts.get(options.name, 0) + 1

    def _topic(self, call: str) -> str:
        return f"{call} {self._options.name} {self._start} {self._failed_stops}"

    def _arrive(self, call: str, timeout: float) -> Barriers:
        barriers = get_or_spawn_controller("ferrule.store.barriers", Barriers).get()
        topic, size = self._topic(call), len(self._mesh)
        try:
            barriers.arrive.call_one(topic, self._rank, size).get(timeout)
        except FerruleTimeoutError:
            absent = listing(map(str, barriers.absent.call_one(topic, size).get()))
            raise FerruleTimeoutError(
                f"After {timeout:g} s these ranks have not called {call}(): {absent}. Every rank "
                "must call it."
            ) from None
        return barriers

    def _run_on_rank_zero(self, call: str, work: Callable[[], None]) -> None:
        """Once all have arrived, rank 0 does the work and all get its outcome."""
        barriers, topic = self._arrive(call, self._timeout), self._topic(call)
        outcome: Exception | None = None
        if self._rank == 0:
            try:
                work()
            except Exception as error:
                outcome = error
            barriers.announce.call_one(topic, outcome).get()
        else:
            try:
                outcome = barriers.await_outcome.call_one(topic).get()
            except SupervisionError as error:
                if call != "shutdown":
                    outcome = StoreError(f"Rank 0 ended before it had started the store. {error}")
        if outcome is not None:
            raise outcome

    def start(self) -> None:
        options = self._options
        self._run_on_rank_zero("initialize_spmd", lambda: assemble(options, self._mesh, []))
        collective_stops[options.name] = self._stop
        atexit.register(self._wait_at_exit)
        if options.path:
            save_at_exit(options.name, find_store(options.name))

    def _stop(self, save: bool) -> None:
        name, goes_on = self._options.name, False
        try:
            self._run_on_rank_zero("shutdown", lambda: dismantle(name, save))
        except SaveError:
            self._failed_stops, goes_on = self._failed_stops + 1, True
            raise
        finally:
            if not goes_on:
                atexit.unregister(self._wait_at_exit)
                collective_stops.pop(name, None)

    def _wait_at_exit(self) -> None:
        if self._pid == os.getpid() and getattr(sys, "last_value", None) is None:
            save_now_for_exit(self._options.name)
            with suppress(FerruleError):
                self._arrive("shutdown", min(self._timeout, _SECONDS_AT_EXIT))


def initialize_spmd(
    strategy: Strategy | None = None,
    capacity: int | str | None = None,
    keep: int = 1,
    *,
    replicas: int = 1,
    path: str | os.PathLike[str] | None = None,
    timeout: float = 300.0,
    store_name: str = DEFAULT_NAME,
) -> Future[None]:
    """Gives the ranks that torchrun started one store, with a volume in each rank.

    Every rank calls it, before any other use of actors, and later `shutdown()`. Across hosts, all
    need the same `FERRULE_KEY_FILE`.

    Args:
        strategy: Chooses the volume for each writer. By default, `HostStrategy()`.
        capacity: The most bytes in all volumes together, as a number or as `"20GiB"`.
        keep: How many of each key's versions stay readable.
        replicas: The copies of each value, on different hosts where there are enough.
        path: A folder on rank 0's host, which the store is loaded from and saved to.
        timeout: Seconds that each rank waits for the others, here and in `shutdown()`.
        store_name: A name, by which several stores can run side by side.

    Returns:
        A future that is done once the store runs.

    Raises:
        TypeError, ValueError: At the call, for a bad argument.
        AllocationError: At the call, if the ranks cannot be joined into one job.
        TimeoutError: Some ranks did not call it. The message names them.
        StoreError: A store of this name is already running, or rank 0 ended.
        SaveError: The folder cannot be used.
    """
    from ferrule.alloc import join_ranks  # Only this call needs the launchers.

    options = Options(store_name, strategy, capacity, keep, replicas, path)
    ranks = join_ranks(timeout)
    options.check_volumes(len(ranks))
    return in_turn(store_name, _Ranks(options, ranks, timeout).start)
