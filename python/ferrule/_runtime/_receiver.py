"""The receiving end of a channel.

Each `recv()` takes a place in a queue of places, and messages go to them in order. Whichever
waiter holds `_reading` reads the socket for all. `_changing` guards the two queues, and may be
taken while `_reading` is held, never the other way round.
"""

from __future__ import annotations

from bisect import insort
from collections import OrderedDict, deque
from collections.abc import Generator
from itertools import count
from pickle import loads
from threading import Lock, RLock
from time import sleep
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar
from weakref import proxy

from ferrule._errors import (
    FerruleTypeError,
    FerruleValueError,
    ResourceLimitError,
    SerializationError,
)
from ferrule._future import Future, deadline_after, set_exception, set_result, time_left
from ferrule._messaging import job, new_id, too_large
from ferrule._native.channel import DROPPED
from ferrule._public import LazyModule
from ferrule._text import report_error
from ferrule._threads import start_thread

if TYPE_CHECKING:
    import asyncio
else:
    asyncio = LazyModule("asyncio")

R = TypeVar("R")

#: The head of a message whose value is to be raised.
ERROR = b"!"
#: What stands for a message once the channel is closed.
_CLOSED = ()
#: A message, after its number in the order of arrival.
_Numbered = tuple[int, Any]


class _Delivery(Future[None]):
    """Done when a place has been given a message."""

    __slots__ = ("_receiver",)

    def __init__(self, receiver: PortReceiver[Any]) -> None:
        super().__init__()
        # Weak, since the receiver holds this, and must close as soon as it is dropped.
        self._receiver = proxy(receiver)

    def is_watched(self) -> bool:
        return bool(self._callbacks)

    def _watch(self) -> None:
        self._receiver._serve_in_background()


def _announce(deliveries: list[_Delivery]) -> None:
    """This runs callbacks, so call it without `_changing`."""
    for delivery in deliveries:
        set_result(delivery, None)


class _Place:
    """What the receiver keeps of a `recv()`. It does not keep the future itself alive."""

    __slots__ = ("delivery", "message", "taken", "waiters")

    def __init__(self, receiver: PortReceiver[Any]) -> None:
        self.delivery = _Delivery(receiver)
        self.message: _Numbered | None = None
        self.taken, self.waiters = False, 0


class _Receive(Future[R]):
    """The future of one `recv()`.

    It is given a message, and keeps it only if someone is still waiting. If the last wait times out
    or is cancelled first, or the future is collected, it leaves the queue and hands the message
    back, so no value is lost.

    With `send`, `throw` and `close`, asyncio takes it for a coroutine. Otherwise it would be
    wrapped in one, and never hear of a task that is cancelled before it starts.
    """

    __slots__ = ("_place", "_receiver", "_tasks")

    def __init__(self, receiver: PortReceiver[R]) -> None:
        super().__init__()
        self._receiver, self._place = receiver, _Place(receiver)
        #: The wait of each task that is suspended in `send`.
        self._tasks: dict[object, Generator[Any, None, R]] = {}
        receiver._join(self._place, 0)

    def __del__(self) -> None:
        # This may run in the middle of any change to the queues, so it only leaves a note.
        if not self._place.taken:
            self._receiver._abandoned.append(self._place)

    def done(self) -> bool:
        if not self._done:
            self._receiver._join(self._place, 0)
            self._receiver._serve(self, 0)
        return self._done

    def _wait(self, timeout: float | None) -> bool:
        self._receiver._join(self._place, 1)
        try:
            # The thread that took the message may be another, which is still unpickling it.
            return self._receiver._serve(self, timeout) and (self._done or super()._wait(timeout))
        finally:
            self._receiver._leave(self._place, 1)

    def _watch(self) -> None:
        self._receiver._join(self._place, 1)
        if not self._receiver._serve(self, 0):
            self._place.delivery.add_done_callback(lambda _: self._receiver._take(self))

    def __await__(self) -> Generator[Any, None, R]:
        self._receiver._join(self._place, 1)
        try:
            while not self._receiver._serve(self, 0):
                yield from self._place.delivery.__await__()
        finally:
            self._receiver._leave(self._place, 1)
        return (yield from super().__await__())

    def send(self, value: None) -> Any:
        task = asyncio.current_task()
        wait = self._tasks.pop(task, None) or self.__await__()
        suspension = next(wait)
        self._tasks[task] = wait
        return suspension

    def throw(self, error: BaseException | type[BaseException], *details: object) -> NoReturn:
        if wait := self._tasks.pop(asyncio.current_task(), None):
            wait.close()
        self.close()
        raise error

    def close(self) -> None:
        self._receiver._leave(self._place, 0)


class PortReceiver(Generic[R]):
    """The receiving end of a channel. The channel closes when this is closed or collected."""

    def __init__(self, once: bool, ranked: bool) -> None:
        self._job, self._inbox_name, self._once, self._ranked = job(), new_id(), once, ranked
        self._inbox = self._job.node.open_inbox(self._inbox_name)
        self._waiting: OrderedDict[_Place, None] = OrderedDict()
        #: Messages that no place was there for, oldest first. It is empty while `_waiting` is not.
        self._unclaimed: deque[_Numbered] = deque()
        #: The places of collected futures, for `_reclaim`.
        self._abandoned: deque[_Place] = deque()
        self._arrivals = count()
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

    def _join(self, place: _Place, waiters: int) -> None:
        if self._job.forked:
            raise FerruleValueError(
                "This channel was opened before the process forked, so its values go to the "
                "parent. Open another in this process."
            )
        self._reclaim()
        with self._changing:
            place.waiters += waiters
            if place.taken or place.message is not None or place in self._waiting:
                return
            if self._unclaimed:
                place.message = self._unclaimed.popleft()
            else:
                self._waiting[place] = None

    def _leave(self, place: _Place, waiters: int) -> None:
        with self._changing:
            place.waiters -= waiters
            if place.waiters or place.taken:
                return
            self._vacate(place)
            place.delivery = _Delivery(self)
            deliveries = self._deal()
        _announce(deliveries)

    def _reclaim(self) -> None:
        """Passes on the messages of futures that were collected without taking them."""
        if not self._abandoned:
            return
        with self._changing:
            while self._abandoned:
                self._vacate(self._abandoned.popleft())
            deliveries = self._deal()
        _announce(deliveries)

    def _vacate(self, place: _Place) -> None:
        """Call it with `_changing` held, and `_deal` before that is released."""
        self._waiting.pop(place, None)
        message, place.message = place.message, None
        if message is not None:
            insort(self._unclaimed, message)

    def _deal(self) -> list[_Delivery]:
        """Gives unclaimed messages to waiting places. Call it with `_changing` held."""
        deliveries = []
        while self._waiting and self._unclaimed:
            place, _ = self._waiting.popitem(last=False)
            place.message = self._unclaimed.popleft()
            deliveries.append(place.delivery)
        return deliveries

    def _serve(self, waiter: _Receive[R], timeout: float | None) -> bool:
        """Hands out messages in order until `waiter` has one, and settles it with that."""
        deadline = deadline_after(float("inf") if timeout is None else timeout)
        place = waiter._place
        while not self._take(waiter):
            self._reclaim()
            left = time_left(deadline)
            # If another thread is reading, it may serve this waiter too.
            if self._reading.acquire(timeout=min(left, 0.002)):
                try:
                    if place.taken or place.message is not None or self._read(min(left, 0.1)):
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
                    self._background = any(place.delivery.is_watched() for place in self._waiting)
                    if not self._background:
                        return
                try:
                    with self._reading:
                        self._read(0.5)
                    self._reclaim()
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
        self._reclaim()
        with self._changing:
            self._unclaimed.append((next(self._arrivals), message))
            deliveries = self._deal()
        _announce(deliveries)
        return True

    def _take(self, waiter: _Receive[R]) -> bool:
        """Settles `waiter` if it has a message. Returns whether this thread or another has."""
        place = waiter._place
        with self._changing:
            numbered, place.message = place.message, None
            if numbered is None:
                return place.taken
            place.taken = True
        _, message = numbered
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
