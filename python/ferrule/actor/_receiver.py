"""The receiving end of a channel, and the line of those who wait for its values."""

from __future__ import annotations

from _pickle import loads
from _thread import RLock, allocate_lock
from time import monotonic

from ferrule._errors import FerruleTypeError, FerruleValueError, SerializationError
from ferrule._future import Future
from ferrule._hints import Generic, TypeVar
from ferrule.actor._job import job, new_id, start_thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator
    from typing import Any

R = TypeVar("R")

#: The head of a message whose value is to be raised.
ERROR = b"!"
#: What stands for a message once the channel is closed.
_CLOSED = ()


class _Turn(Future[None]):
    """Done when a place in the line has been given a message."""

    __slots__ = ("_receiver",)

    def __init__(self, receiver: PortReceiver[Any]) -> None:
        super().__init__()
        self._receiver = receiver

    def _watch(self) -> None:
        self._receiver._serve_in_background()


class _Next(Future[R]):
    """A place in a receiver's line.

    It is given a message, and takes it only while someone waits. If the last of those gives up
    first, it leaves the line and gives the message back, so no value is lost.
    """

    __slots__ = ("_message", "_receiver", "_taken", "_turn", "_waiters")

    def __init__(self, receiver: PortReceiver[R]) -> None:
        super().__init__()
        self._receiver, self._turn = receiver, _Turn(receiver)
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
            self._turn.add_done_callback(lambda _: self._receiver._take(self))

    def __await__(self) -> Generator[Any, None, R]:
        self._receiver._join(self, 1)
        try:
            while not self._receiver._serve(self, 0):
                yield from self._turn.__await__()
        finally:
            self._receiver._leave(self)
        return (yield from super().__await__())


class PortReceiver(Generic[R]):
    """The receiving end of a channel. The channel closes when this is closed or collected."""

    def __init__(self, once: bool, ranked: bool) -> None:
        self._job, self._name, self._once, self._ranked = job(), new_id(), once, ranked
        self._inbox = self._job.node.open_inbox(self._name)
        self._line: list[_Next[R]] = []
        #: Messages that nobody was in line for. There are none while anyone is.
        self._spare: list[Any] = []
        # The collector may end an abandoned wait in a thread that holds `_changing`.
        self._reading, self._changing = allocate_lock(), RLock()
        self._background = False

    def recv(self) -> Future[R]:
        """The next value. Values from one process arrive in the order sent."""
        return _Next(self)

    def close(self) -> None:
        """Discards the values not yet received, and makes further sends fail."""
        if not self._job.forked:
            self._job.node.close_inbox(self._name, "its receiver is closed", False)

    __del__ = close

    def __reduce__(self) -> Any:
        raise FerruleTypeError("A PortReceiver stays in its process. Send the Port instead.")

    def _join(self, place: _Next[R], waiters: int) -> None:
        if self._job.forked:
            raise FerruleValueError(
                "This channel was opened before the process forked, so its values go to the "
                "parent. Open another in this process."
            )
        with self._changing:
            place._waiters += waiters
            if place._taken or place._message is not None or place in self._line:
                return
            if self._spare:
                place._message = self._spare.pop(0)
            else:
                self._line.append(place)

    def _leave(self, place: _Next[R]) -> None:
        with self._changing:
            place._waiters -= 1
            if place._waiters or place._taken:
                return
            message, place._message, place._turn = place._message, None, _Turn(self)
            if place in self._line:
                self._line.remove(place)
        if message is not None:
            self._give(message, returned=True)

    def _give(self, message: Any, returned: bool = False) -> None:
        with self._changing:
            if not self._line:
                self._spare.insert(0 if returned else len(self._spare), message)
                return
            place = self._line.pop(0)
            place._message, turn = message, place._turn
        turn._resolve(None)

    def _serve(self, place: _Next[R], timeout: float | None) -> bool:
        """Gives messages to those first in line until `place` has one, and takes that."""
        deadline = float("inf") if timeout is None else monotonic() + timeout
        while not self._take(place):
            left = max(0.0, deadline - monotonic())
            # If another thread is reading, it may serve this place too.
            if self._reading.acquire(timeout=min(left, 0.002)):
                try:
                    if place._taken or place._message is not None or self._read(min(left, 0.1)):
                        continue
                finally:
                    self._reading.release()
            if not left:
                return self._take(place)
        return True

    def _serve_in_background(self) -> None:
        def serve() -> None:
            while True:
                with self._changing:
                    self._background = any(place._turn._callbacks for place in self._line)
                    if not self._background:
                        return
                with self._reading:
                    self._read(0.5)

        with self._changing:
            idle, self._background = not self._background, True
        if idle:
            start_thread("port", serve)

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

    def _take(self, place: _Next[R]) -> bool:
        """Settles `place` if it has a message. Returns whether this thread or another has."""
        with self._changing:
            message, place._message = place._message, None
            if message is None:
                return place._taken
            place._taken = True
        if message is _CLOSED:
            place._fail(FerruleValueError("The channel is closed, so no value can come."))
            return True
        _, _, rank, head, payload, buffers, _ = message
        try:
            value = loads(payload, buffers=buffers)
        except Exception as error:
            place._fail(SerializationError(f"Cannot unpickle a port's value: {error!r}"))
            return True
        if head == ERROR:
            place._fail(value)
        else:
            place._resolve((rank, value) if self._ranked else value)  # type: ignore[arg-type]
        return True
