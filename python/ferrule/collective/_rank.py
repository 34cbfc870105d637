"""One proc's part in a communicator: it queues operations, and watches them to their end.

NCCL's kernels wait for ever for a peer that is dead or has called something else, and only an
abort ends them. So each operation has a deadline, and any failure ends the communicator.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ferrule._errors import FerruleError
from ferrule._future import Future, set_exception, set_result
from ferrule._native.devices import Call, Communicator, Event
from ferrule._native.tensor import View
from ferrule._threads import start_thread


class CollectiveError(FerruleError, RuntimeError):
    """The communicator has failed or is closed. Make a new one."""


class CollectiveTimeoutError(CollectiveError, TimeoutError):
    """An operation ran out of time, which also ended the communicator."""


@dataclass(eq=False)
class _Operation:
    name: str
    timeout: float | None
    #: They keep torch's allocator from reusing memory that a kernel has yet to reach.
    views: Sequence[View] = ()
    #: Set once the operation is on its stream.
    event: Event | None = None

    def __post_init__(self) -> None:
        self.started = time.monotonic()
        self.future: Future[None] = Future()

    def poll_interval(self) -> float:
        """Neither NCCL nor CUDA signals completion, so they are polled: often, then less so."""
        return min(max((time.monotonic() - self.started) / 8, 20e-6), 2e-3)

    def check_deadline(self) -> None:
        if self.timeout is not None and time.monotonic() - self.started > self.timeout:
            raise CollectiveTimeoutError(
                f"{self.name} did not finish in {self.timeout:g} s. Every rank must make the same "
                "calls in the same order, with tensors of one size; if a rank is only slow, pass a "
                "longer timeout."
            )


class Rank:
    """Its own thread makes, watches and aborts the communicator; callers' threads queue on it."""

    def __init__(
        self, rank: int, gpu: int, join: Callable[[], Communicator], timeout: float | None
    ) -> None:
        self.rank, self.gpu = rank, gpu
        joining = _Operation("Joining the communicator", timeout)
        self.joined = joining.future
        #: Done once NCCL has let go of every tensor.
        self.ended: Future[None] = Future()
        self._native: Communicator | None = None
        self._pending = [joining]
        self._failure: CollectiveError | None = None
        #: Guards the two above.
        self._changed = threading.Condition()
        #: Held from a call into NCCL until it is idle again, since it takes no other meanwhile.
        #: Lock order: this one, then `_changed`.
        self._calling = threading.Lock()
        start_thread("nccl", lambda: self._run(join))

    def start(
        self,
        name: str,
        calls: Sequence[Call],
        views: Sequence[View],
        stream: int,
        timeout: float | None,
    ) -> Future[None]:
        """Returns once `calls` are on `stream`, so that the caller's next kernel follows them."""
        assert self._native
        operation = _Operation(name, timeout, views)
        with self._calling:
            with self._changed:
                if self._failure:
                    raise CollectiveError(f"{name} was not started. {self._failure}")
                self._pending.append(operation)
                self._changed.notify()
            try:
                self._queue(self._native, operation, calls, stream)
                return operation.future
            except BaseException as error:
                self.abort(error if isinstance(error, Exception) else f"{name} was interrupted.")
                # Up to NCCL 2.18, an abort stops only the work that its own thread began.
                self._native.abort()
                if not isinstance(error, Exception):
                    raise
        self.ended.get()
        return operation.future

    def _queue(
        self, native: Communicator, operation: _Operation, calls: Sequence[Call], stream: int
    ) -> None:
        native.start(calls, stream)
        while not native.idle():
            if self._failure:
                raise CollectiveError(str(self._failure))
            time.sleep(operation.poll_interval())
        operation.event = native.record(stream)

    def pending(self) -> list[Future[None]]:
        with self._changed:
            return [operation.future for operation in self._pending]

    def abort(self, why: Exception | str) -> None:
        """Begins to end the communicator. The first reason given is the one reported."""
        kind = type(why) if isinstance(why, CollectiveError) else CollectiveError
        with self._changed:
            if self._failure is None:
                self._failure = kind(f"Rank {self.rank}'s communicator has ended: {why}")
            self._changed.notify()

    def _run(self, join: Callable[[], Communicator]) -> None:
        try:
            self._native = join()
            self._await_peers(self._native)
            while self._await_work():
                self._poll(self._native)
        except Exception as error:
            self.abort(error)
        assert self._failure
        try:
            if self._native:
                # A caller that is inside NCCL aborts for itself, and then lets go of the lock.
                with self._calling:
                    self._native.abort()
        finally:
            # Only now may the callers have their memory back.
            for operation in list(self._pending):
                self._finish(operation, type(self._failure)(*self._failure.args))
            set_result(self.ended, None)

    def _await_peers(self, native: Communicator) -> None:
        (joining,) = self._pending
        while not self._failure:
            if native.idle():
                return self._finish(joining, None)
            joining.check_deadline()
            time.sleep(joining.poll_interval())

    def _await_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._pending or self._failure)
            if not self._failure:
                self._changed.wait(self._pending[-1].poll_interval())
            return not self._failure

    def _poll(self, native: Communicator) -> None:
        # A caller that is inside NCCL sees its errors for itself.
        if self._calling.acquire(blocking=False):
            try:
                native.idle()
            finally:
                self._calling.release()
        for operation in list(self._pending):
            if operation.event and operation.event.reached():
                self._finish(operation, None)
            else:
                operation.check_deadline()

    def _finish(self, operation: _Operation, error: Exception | None) -> None:
        with self._changed:
            self._pending.remove(operation)
        operation.views = ()
        if error:
            set_exception(operation.future, error)
        else:
            set_result(operation.future, None)
