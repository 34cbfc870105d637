"""One adapter for each backend, which gives them all one interface, in order of preference."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

from ferrule._errors import FerruleValueError
from ferrule._future import Future, resolved
from ferrule._native import devices, transfer
from ferrule.buffer import _rdma, _settings
from ferrule.buffer._errors import AbsentError, UnavailableError
from ferrule.buffer._futures import NativeFuture


class Adapter:
    """A backend as `Peer` uses it. It is skipped if any method raises `UnavailableError`."""

    name: str
    #: Why it was chosen, for `explain()`.
    reason: str
    #: Whether only a transfer shows that it works.
    lazy = False
    #: Whether each buffer needs a ticket of its own in the handle.
    ticketed = False
    #: Whether it is tried again some time after it was passed over, since links come back.
    retried = False

    def for_buffer(self, tickets: Container[str]) -> Adapter:
        """The form of this backend that serves a buffer with those tickets."""
        return self

    def serve(self) -> None:
        """In the owner, for each new buffer."""

    def connect(self, owner: transfer.Owner) -> None:
        """In a reader, before the first transfer with an owner. It does not wait for the owner."""

    def transport(self, owner: transfer.Owner, on_device: bool) -> transfer.Transport:
        raise NotImplementedError

    def submit(
        self,
        owner: transfer.Owner,
        on_device: bool,
        items: Sequence[transfer.Item],
        tickets: Sequence[Any],
        timeout: float | None,
    ) -> Future[None]:
        """Starts a transfer with one owner. If it is `ticketed`, each item has a ticket."""
        operation = self.transport(owner, on_device).submit(items, timeout)
        return resolved(None) if operation is None else NativeFuture(operation)


class Local(Adapter):
    name = "local"
    reason = "the owner is on this host, so the bytes are copied once"
    _host_memory = transfer.Transport.local()

    def for_buffer(self, tickets: Container[str]) -> Adapter:
        return MAPPED if self.name in tickets else self

    def connect(self, owner: transfer.Owner) -> None:
        if owner.host != transfer.host_id():
            raise AbsentError("the owner is on another host, or in another container")
        owner.connect_local(mapped=self is MAPPED)

    def transport(self, owner: transfer.Owner, on_device: bool) -> transfer.Transport:
        if on_device:
            return devices.cuda_transport(_settings.CUDA_IPC_CACHE.get())
        return self._host_memory


class Mapped(Local):
    """`local` for memory from `allocate`, whose ticket says where that is. It needs no permission
    to trace, so it may work with an owner for which `Local` has been passed over."""

    reason = "the owner is on this host and used allocate(), so its memory is mapped"


class Rdma(Adapter):
    name = "rdma"
    reason = "both processes have an RDMA device, and connected"
    lazy = retried = True

    def serve(self) -> None:
        _rdma.serve()

    def connect(self, owner: transfer.Owner) -> None:
        _rdma.connect()

    def transport(self, owner: transfer.Owner, on_device: bool) -> transfer.Transport:
        transfer.set_peer_timeout(_settings.PEER_TIMEOUT.get())
        return _rdma.transport()


class Tcp(Adapter):
    name = "tcp"
    reason = "it works wherever the owner can be reached"

    def __init__(self) -> None:
        self._transports: dict[int | None, transfer.Transport] = {}

    def transport(self, owner: transfer.Owner, on_device: bool) -> transfer.Transport:
        if _settings.ENCRYPT.get() and not owner.encrypted:
            raise UnavailableError(
                "This process requires encryption (tcp_encrypt), but the buffer's owner serves it "
                "in the clear. Set FERRULE_TCP_ENCRYPT=1 there before the buffer is made."
            )
        transfer.set_peer_timeout(_settings.PEER_TIMEOUT.get())
        streams = _settings.STREAMS.get()
        if streams not in self._transports:
            self._transports[streams] = transfer.Transport.tcp(streams)
        return self._transports[streams]


LOCAL, MAPPED, TCP = Local(), Mapped(), Tcp()
# Nothing comes after tcp, which is never passed over.
automatic: list[Adapter] = [LOCAL, Rdma(), TCP]
by_name = {adapter.name: adapter for adapter in automatic}


def named(name: str) -> Adapter:
    try:
        return by_name[name]
    except (KeyError, TypeError):
        raise FerruleValueError(
            f"There is no backend {name!r} in this process. Choose from {', '.join(by_name)}, or "
            "call register_backend() in both the owner and the reader."
        ) from None


def is_rdma_available() -> bool:
    """Checks for an RDMA device. The first call opens every device to find out.

    Returns:
        Whether this process has one that the rdma backend can use.
    """
    try:
        _rdma.transport()
    except UnavailableError:
        return False
    return True


def is_ibverbs_available() -> bool:
    """Monarch's name for `is_rdma_available`.

    Returns:
        Whether this process has an RDMA device that the rdma backend can use.
    """
    return is_rdma_available()


def get_rdma_backend() -> str:
    """Says what carries bytes between hosts, in Monarch's words.

    Returns:
        "ibverbs" or "tcp".
    """
    return "ibverbs" if is_rdma_available() else "tcp"
