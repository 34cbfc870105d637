"""Ports: addresses that any proc can send values to, and the way an endpoint answers late."""

from __future__ import annotations

from _pickle import dumps, loads
from _thread import allocate_lock
from time import monotonic

from ferrule._errors import FerruleTypeError, FerruleValueError
from ferrule._future import Future
from ferrule._hints import Generic, TypeVar
from ferrule.actor._context import current_rank
from ferrule.actor._errors import SerializationError
from ferrule.actor._job import job, new_id, start_thread
from ferrule.actor._link import link_to, make_room, queue_limit
from ferrule.actor._pickling import pack, size_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator
    from typing import Any

    from ferrule._native.channel import Conn
    from ferrule.actor._cell import Cell
    from ferrule.actor._job import Address
    from ferrule.actor._link import Link
    from ferrule.actor._raised import Raised

R = TypeVar("R")

_ERROR = b"!"


class Port(Generic[R]):
    """The sending end of a channel. It can be passed to any actor of the job."""

    __slots__ = ()

    def send(self, value: R) -> None:
        """Sends a value, which the caller may change once this returns."""
        self._deliver(False, value, None)

    def exception(self, error: BaseException) -> None:
        """Makes the receiver raise `error`."""
        if not isinstance(error, BaseException):
            raise FerruleTypeError(f"Port.exception takes an exception, not {error!r}.")
        self._deliver(True, error, None)

    def _deliver(self, raised: bool, value: Any, rank: int | None) -> None:
        raise NotImplementedError


class _ChannelPort(Port[R]):
    __slots__ = ("_address", "_inbox", "_link")

    def __init__(self, address: Address, inbox: str) -> None:
        self._address, self._inbox = address, inbox
        self._link: Link | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _ChannelPort, (self._address, self._inbox)

    def _deliver(self, raised: bool, value: Any, rank: int | None) -> None:
        payload, buffers = pack(value, "a port's value")
        link = self._link
        if link is None or link.job.forked:
            link = self._link = link_to(self._address, self._inbox, "The port", is_port=True)
        if link.ended._done:
            raise link.error(link.fate().get())
        head, rank = _ERROR if raised else b"", current_rank().rank if rank is None else rank
        while not link.conn.post(head, rank, payload, buffers, queue_limit()):
            make_room([link], len(head) + size_of(payload, buffers))


class ResponsePort(Port[R]):
    """Answers one call, over the connection that it came by."""

    __slots__ = ("_cell", "_conn", "_endpoint", "_id", "answered")

    def __init__(self, cell: Cell, conn: Conn, id: int, endpoint: str) -> None:
        self._cell, self._conn, self._id, self._endpoint = cell, conn, id, endpoint
        self.answered = False

    def _deliver(self, raised: bool, value: Any, rank: int | None) -> None:
        if self.answered:
            raise FerruleValueError(f"This call of {self._endpoint} has been answered already.")
        self._close()
        if raised:
            self._cell.fail(self._conn, self._id, self._endpoint, value)
        else:
            self._cell.answer(self._conn, self._id, self._endpoint, value)

    def _close(self) -> None:
        self.answered = True
        self._cell.unanswered.pop((self._conn, self._id), None)

    def fail_with(self, raised: Raised) -> None:
        self._close()
        self._conn.reply(self._id, True, *pack(raised, "an error", limited=False))

    def __reduce__(self) -> Any:
        """Another proc answers through a channel that ends here."""
        port: Port[R]
        port, receiver = Channel.open(once=True)

        def relay(got: Future[R]) -> None:
            if not self.answered:
                self._deliver(got._error is not None, got._error or got._value, None)

        receiver.recv().add_done_callback(relay)
        return port.__reduce__()

    def __del__(self, _dumps: Any = dumps) -> None:
        if self._id and not self.answered and not self._cell.stop_requests:
            self._close()
            text = f"{self._endpoint} dropped its response port without answering."
            # Without `pack`, as this may run while the interpreter is being torn down.
            self._conn.reply(self._id, True, _dumps((text, text, None, None)), None)


class _Next(Future[R]):
    """A place in a receiver's line. One that gives up leaves the line, so no value is lost."""

    __slots__ = ("_receiver",)

    def __init__(self, receiver: PortReceiver[R]) -> None:
        super().__init__()
        self._receiver = receiver
        receiver._join(self)

    def done(self) -> bool:
        return self._done or self._receiver._serve(self, 0)

    def _wait(self, timeout: float | None) -> bool:
        try:
            return self._receiver._serve(self, timeout)
        finally:
            self._leave()

    def _leave(self) -> None:
        if not self._done and not self._callbacks:
            self._receiver._leave(self)

    def _watch(self) -> None:
        if not self.done():
            self._receiver._serve_in_background()

    def __await__(self) -> Generator[Any, None, R]:
        others = len(self._callbacks)
        try:
            return (yield from super().__await__())
        finally:
            del self._callbacks[others:]
            self._leave()


class PortReceiver(Generic[R]):
    """The receiving end of a channel. The channel closes when this is closed or collected."""

    def __init__(self, once: bool, ranked: bool) -> None:
        self._job, self._name, self._once, self._ranked = job(), new_id(), once, ranked
        self._inbox = self._job.node.open_inbox(self._name)
        self._line: list[_Next[R]] = []
        #: Values read for a waiter that had left by the time they came.
        self._spare: list[Any] = []
        self._reading, self._changing = allocate_lock(), allocate_lock()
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

    def _join(self, waiter: _Next[R]) -> None:
        with self._changing:
            if not waiter._done and waiter not in self._line:
                self._line.append(waiter)

    def _leave(self, waiter: _Next[R]) -> None:
        with self._changing:
            if waiter in self._line:
                self._line.remove(waiter)

    def _serve(self, waiter: _Next[R], timeout: float | None) -> bool:
        """Hands values to those first in line until `waiter` has one."""
        deadline = float("inf") if timeout is None else monotonic() + timeout
        self._join(waiter)
        while not waiter._done:
            left = max(0.0, deadline - monotonic())
            # If another thread is reading, it may serve this waiter too.
            if self._reading.acquire(timeout=min(left, 0.002)):
                try:
                    served = waiter._done or self._read(min(left, 0.1))
                finally:
                    self._reading.release()
                if served:
                    continue
            if not left:
                break
        return waiter._done

    def _serve_in_background(self) -> None:
        def serve() -> None:
            while True:
                with self._changing:
                    self._background = any(waiter._callbacks for waiter in self._line)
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
            message = self._spare.pop(0) if self._spare else self._inbox.receive(timeout)
        except EOFError:
            message = ()
        if message is None:
            return False
        with self._changing:
            if not self._line:
                self._spare.append(message)
                return False
            waiter = self._line.pop(0)
        if not message:
            waiter._fail(FerruleValueError("The channel is closed, so no value can come."))
            return True
        if self._once:
            self.close()
        _, _, rank, head, payload, buffers, _ = message
        try:
            value = loads(payload, buffers=buffers)
        except Exception as error:
            waiter._fail(SerializationError(f"Cannot unpickle a port's value: {error!r}"))
            return True
        if head == _ERROR:
            waiter._fail(value)
        else:
            waiter._resolve((rank, value) if self._ranked else value)  # type: ignore[arg-type]
        return True


class Channel(Generic[R]):
    """A queue of values from any procs of the job to the one that opened it."""

    @staticmethod
    def open(once: bool = False) -> tuple[Port[R], PortReceiver[R]]:
        """A port and its receiver. With `once` the channel closes after one value."""
        receiver: PortReceiver[R] = PortReceiver(once, ranked=False)
        return _ChannelPort(job().address, receiver._name), receiver

    @staticmethod
    def open_ranked(once: bool = False) -> tuple[Port[R], PortReceiver[tuple[int, R]]]:
        """Like `open`, but each value comes with its sender's `current_rank().rank`."""
        receiver: PortReceiver[tuple[int, R]] = PortReceiver(once, ranked=True)
        return _ChannelPort(job().address, receiver._name), receiver
