"""The receiving end of a channel.

Each `recv()` takes a waiter in a queue of waiters, and messages go to them in order. Whichever
waiter holds `_reading` reads the socket for all. `_changing` guards the two queues, and may be
taken while `_reading` is held, never the other way round.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Generator
from pickle import loads
from threading import Lock, RLock
from time import sleep
from typing import Any, Generic, TypeVar

from ferrule._errors import (
    FerruleTypeError,
    FerruleValueError,
    ResourceLimitError,
    SerializationError,
)
from ferrule._future import Future, deadline_after, set_exception, set_result, time_left
from ferrule._messaging import job, new_id, too_large
from ferrule._native.channel import DROPPED
from ferrule._text import report_error
from ferrule._threads import start_thread

R = TypeVar("R")

#: The head of a message whose value is to be raised.
ERROR = b"!"
#: What stands for a message once the channel is closed.
_CLOSED = ()


class _Delivery(Future[None]):
    """Done when a waiter has been given a message."""

    __slots__ = ("_receiver",)

    def __init__(self, receiver: PortReceiver[Any]) -> None:
        super().__init__()
        self._receiver = receiver

    def is_watched(self) -> bool:
        return bool(self._callbacks)

    def _watch(self) -> None:
        self._receiver._serve_in_background()


class _Receive(Future[R]):
    """The future of one `recv()`.

    It is given a message, and keeps it only if someone is still waiting. If the last wait times out
    or is cancelled first, it leaves the queue and hands the message back, so no value is lost.
    """

    __slots__ = ("_delivery", "_message", "_receiver", "_taken", "_waiters")

    def __init__(self, receiver: PortReceiver[R]) -> None:
        super().__init__()
        self._receiver, self._delivery = receiver, _Delivery(receiver)
        self._message: Any = None
        self._taken, self._waiters = False, 0
        receiver._join(self, 0)

    def done(self) -> bool:
        if not self._done:
            self._receiver._join(self, 0)
            self._receiver._serve(self, 0)
        return self._done

    def _wait(self, timeout: float | None) -> bool:
        self._receiver._join(self, 1)
        try:
            # The thread that took the message may be another, which is still unpickling it.
            return self._receiver._serve(self, timeout) and (self._done or super()._wait(timeout))
        finally:
            self._receiver._leave(self)

    def _watch(self) -> None:
        self._receiver._join(self, 1)
        if not self._receiver._serve(self, 0):
            self._delivery.add_done_callback(lambda _: self._receiver._take(self))

    def __await__(self) -> Generator[Any, None, R]:
        self._receiver._join(self, 1)
        try:
            while not self._receiver._serve(self, 0):
                yield from self._delivery.__await__()
        finally:
            self._receiver._leave(self)
        return (yield from super().__await__())


class PortReceiver(Generic[R]):
    """The receiving end of a channel. The channel closes when this is closed or collected."""

    def __init__(self, once: bool, ranked: bool) -> None:
        self._job, self._inbox_name, self._once, self._ranked = job(), new_id(), once, ranked
        self._inbox = self._job.node.open_inbox(self._inbox_name)
        self._waiting: OrderedDict[_Receive[R], None] = OrderedDict()
        #: Messages that no waiter was there for. It is empty while `_waiting` is not.
        self._unclaimed: deque[Any] = deque()
        # Reentrant: the garbage collector may end an abandoned wait in a thread that holds it.
        self._reading, self._changing = Lock(), RLock()
        self._background = False

    def recv(self) -> Future[R]:
        """Takes the next value. Values from one process arrive in the order sent.

        Returns:
            A future of the value. It fails with what a sender passed to `Port.exception`, or with
            `ValueError` if the channel is closed.

        Raises:
            ValueError: The channel was opened before this process forked.
        """
        return _Receive(self)

    def close(self) -> None:
        """Discards the values not yet received, and makes further sends fail."""
        if not self._job.forked:
            self._job.node.close_inbox(self._inbox_name, "its receiver is closed", False)

    __del__ = close

    def __reduce__(self) -> Any:
        raise FerruleTypeError("A PortReceiver stays in its process. Send the Port instead.")

    def _join(self, waiter: _Receive[R], waiters: int) -> None:
        if self._job.forked:
            raise FerruleValueError(
                "This channel was opened before the process forked, so its values go to the "
                "parent. Open another in this process."
            )
        with self._changing:
            waiter._waiters += waiters
            if waiter._taken or waiter._message is not None or waiter in self._waiting:
                return
            if self._unclaimed:
                waiter._message = self._unclaimed.popleft()
            else:
                self._waiting[waiter] = None

    def _leave(self, waiter: _Receive[R]) -> None:
        with self._changing:
            waiter._waiters -= 1
            if waiter._waiters or waiter._taken:
                return
            message, waiter._message, waiter._delivery = waiter._message, None, _Delivery(self)
            self._waiting.pop(waiter, None)
        if message is not None:
            self._give(message, returned=True)

    def _give(self, message: Any, returned: bool = False) -> None:
        with self._changing:
            if not self._waiting:
                (self._unclaimed.appendleft if returned else self._unclaimed.append)(message)
                return
            waiter, _ = self._waiting.popitem(last=False)
            waiter._message, delivery = message, waiter._delivery
        set_result(delivery, None)

    def _serve(self, waiter: _Receive[R], timeout: float | None) -> bool:
        """Hands out messages in order until `waiter` has one, and settles it with that."""
        deadline = deadline_after(float("inf") if timeout is None else timeout)
        while not self._take(waiter):
            left = time_left(deadline)
            # If another thread is reading, it may serve this waiter too.
            if self._reading.acquire(timeout=min(left, 0.002)):
                try:
                    if waiter._taken or waiter._message is not None or self._read(min(left, 0.1)):
                        continue
                finally:
                    self._reading.release()
            if not left:
                return self._take(waiter)
        return True

    def _serve_in_background(self) -> None:
        def serve() -> None:
            while True:
                with self._changing:
                    self._background = any(
                        waiter._delivery.is_watched() for waiter in self._waiting
                    )
                    if not self._background:
                        return
                try:
                    with self._reading:
                        self._read(0.5)
                except BaseException as error:
                    # Its waiters have no other reader, so the thread must go on.
                    report_error("reading a channel", error)
                    sleep(0.1)

        with self._changing:
            idle, self._background = not self._background, True
        try:
            if idle:
                start_thread("port", serve)
        except ResourceLimitError:
            self._background = False
            raise

    def _read(self, timeout: float) -> bool:
        try:
            message: Any = self._inbox.receive(timeout)
        except EOFError:
            message = _CLOSED
        if message is None:
            return False
        if self._once:
            self.close()
        self._give(message)
        return True

    def _take(self, waiter: _Receive[R]) -> bool:
        """Settles `waiter` if it has a message. Returns whether this thread or another has."""
        with self._changing:
            message, waiter._message = waiter._message, None
            if message is None:
                return waiter._taken
            waiter._taken = True
        if message is _CLOSED:
            set_exception(waiter, FerruleValueError("The channel is closed, so no value can come."))
            return True
        _, _, rank, head, payload, buffers, kind = message
        if kind == DROPPED:
            set_exception(waiter, too_large("A port's value", payload))
            return True
        try:
            value = loads(payload, buffers=buffers)
        except Exception as error:
            set_exception(waiter, SerializationError(f"Cannot unpickle a port's value: {error!r}"))
            return True
        if head == ERROR:
            set_exception(waiter, value)
        else:
            result: Any = (rank, value) if self._ranked else value
            set_result(waiter, result)
        return True
