"""Ports: addresses that any proc of the job can send values to."""

from __future__ import annotations

from typing import Any, Generic, TypeVar

from ferrule._errors import FerruleTypeError
from ferrule._messaging import (
    Address,
    Link,
    apply_backpressure,
    current_rank,
    job,
    link_to,
    queue_limit,
)
from ferrule._runtime._receiver import ERROR, PortReceiver
from ferrule._serialize import pack, size_of

R = TypeVar("R")


class Port(Generic[R]):
    """The sending end of a channel. It can be passed to any actor of the job."""

    __slots__ = ()

    def send(self, value: R) -> None:
        """Sends a value, which the caller may change once this returns.

        Args:
            value: Anything that can be pickled.

        Raises:
            SerializationError: The value cannot be pickled.
            SupervisionError: The receiver is known to be closed or gone.
            ValueError: This is a call's response port, and has been used already.
        """
        self._deliver(False, value, None)

    def exception(self, error: BaseException) -> None:
        """Makes the receiver raise `error`.

        Args:
            error: The exception.

        Raises:
            TypeError: `error` is no exception. The other errors are those of `send`.
        """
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
        if link is None or link.job.forked or link.broken:
            link = self._link = link_to(self._address, self._inbox, "The port", is_port=True)
        if link.end_seen:
            raise link.exit_info().get().to_error(link.name, link.rank)
        head, rank = ERROR if raised else b"", current_rank().rank if rank is None else rank
        while not link.conn.post(head, rank, payload, buffers, queue_limit()):
            apply_backpressure([link], len(head) + size_of(payload, buffers))


class Channel(Generic[R]):
    """A queue of values from any procs of the job to the one that opened it."""

    @staticmethod
    def open(once: bool = False) -> tuple[Port[R], PortReceiver[R]]:
        """Opens a channel that ends in this process.

        Args:
            once: Whether the channel closes after one value.

        Returns:
            The port, to pass to the senders, and its receiver.

        Example:
            port, receiver = Channel.open()
            workers.report_to.broadcast(port)
            first = receiver.recv().get()
        """
        receiver: PortReceiver[R] = PortReceiver(once, ranked=False)
        return _ChannelPort(job().address, receiver._inbox_name), receiver

    @staticmethod
    def open_ranked(once: bool = False) -> tuple[Port[R], PortReceiver[tuple[int, R]]]:
        """Like `open`, but each value comes with its sender's `current_rank().rank`.

        Args:
            once: Whether the channel closes after one value.

        Returns:
            The port, and a receiver of `(rank, value)` pairs.
        """
        receiver: PortReceiver[tuple[int, R]] = PortReceiver(once, ranked=True)
        return _ChannelPort(job().address, receiver._inbox_name), receiver
