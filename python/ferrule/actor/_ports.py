"""Ports: addresses that any proc can send values to, and the way an endpoint answers late."""

from __future__ import annotations

from _pickle import dumps

from ferrule._errors import FerruleTypeError, FerruleValueError
from ferrule._hints import Generic, TypeVar
from ferrule.actor._context import current_rank
from ferrule.actor._job import job
from ferrule.actor._link import link_to
from ferrule.actor._pickling import pack, size_of
from ferrule.actor._raised import reply_with
from ferrule.actor._receiver import ERROR, PortReceiver
from ferrule.actor._room import make_room, queue_limit

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ferrule._future import Future
    from ferrule._native.channel import Conn
    from ferrule.actor._cell import Cell
    from ferrule.actor._job import Address
    from ferrule.actor._link import Link
    from ferrule.actor._raised import Raised

R = TypeVar("R")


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
        head, rank = ERROR if raised else b"", current_rank().rank if rank is None else rank
        while not link.conn.post(head, rank, payload, buffers, queue_limit()):
            make_room([link], len(head) + size_of(payload, buffers))


class ResponsePort(Port[R]):
    """Answers one call, over the connection that it came by."""

    __slots__ = ("_cell", "_conn", "_endpoint", "_id", "_relay", "answered")

    def __init__(self, cell: Cell, conn: Conn, id: int, endpoint: str) -> None:
        self._cell, self._conn, self._id, self._endpoint = cell, conn, id, endpoint
        self.answered = False
        self._relay: tuple[Port[R], PortReceiver[R]] | None = None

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
        if self._relay is not None:
            self._relay[1].close()

    def fail_with(self, raised: Raised) -> None:
        self._close()
        reply_with(self._conn, self._id, raised)

    def __reduce__(self) -> Any:
        """Another proc answers through a channel that ends here."""
        if self._relay is None:
            self._relay = Channel.open(once=True)
            self._cell.relays.add(self._relay[1])
            self._relay[1].recv().add_done_callback(self._relayed)
            if self.answered:
                self._close()
        return self._relay[0].__reduce__()

    def _relayed(self, got: Future[R]) -> None:
        assert self._relay is not None
        self._cell.relays.discard(self._relay[1])
        if not self.answered and not self._cell.finished._done:
            raised = got._error is not None
            self._deliver(raised, got._error if raised else got._value, None)

    def __del__(self, _dumps: Any = dumps) -> None:
        if self._id and not self.answered and not self._cell.stop_requests:
            self._close()
            text = f"{self._endpoint} dropped its response port without answering."
            # Without `pack`, as this may run while the interpreter is being torn down.
            self._conn.reply(self._id, True, _dumps((text, text, None, None)), None)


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
