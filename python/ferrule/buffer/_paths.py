"""The ways in which bytes can travel, in order of preference."""

from __future__ import annotations

from ferrule._errors import FerruleValueError
from ferrule._future import resolved
from ferrule._native import transfer
from ferrule.buffer import _settings
from ferrule.buffer._errors import AbsentError, UnavailableError
from ferrule.buffer._futures import Native

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from ferrule._future import Future
    from ferrule.buffer._handle import RDMABuffer
    from ferrule.buffer._route import Route

    Step = tuple[RDMABuffer, transfer.Item]


class Path:
    """What the router needs of a backend. `UnavailableError` from any method passes it over."""

    name: str
    # Why it is the one, in `explain()`.
    merit: str
    # Whether only a transfer shows that it works.
    lazy = False
    # Whether each buffer needs a ticket of its own in the handle.
    ticketed = False

    def serve(self) -> None:
        """In the owner, for each new buffer."""

    def connect(self, route: Route) -> None:
        """In a reader, before the first transfer with an owner. It does not wait for the owner."""

    def transport(self, route: Route) -> transfer.Transport:
        raise NotImplementedError

    def submit(self, route: Route, steps: Sequence[Step], timeout: float | None) -> Future[None]:
        operation = self.transport(route).submit([item for _, item in steps], timeout)
        return resolved(None) if operation is None else Native(operation)


class Local(Path):
    name = "local"
    merit = "the owner is on this host, so the bytes are copied once"
    _host_memory = transfer.Transport.local()

    def connect(self, route: Route) -> None:
        if route.owner.host != transfer.host_id():
            raise AbsentError("the owner is on another host, or in another container")
        route.owner.connect_local()

    def transport(self, route: Route) -> transfer.Transport:
        if route.on_device:
            from ferrule.buffer import _gpu

            return _gpu.ipc_transport()
        return self._host_memory


class Rdma(Path):
    name = "rdma"
    merit = "both processes have an RDMA device, and connected"
    lazy = True

    def serve(self) -> None:
        from ferrule.buffer import _rdma

        _rdma.serve()

    def connect(self, route: Route) -> None:
        from ferrule.buffer import _rdma

        _rdma.connect()

    def transport(self, route: Route) -> transfer.Transport:
        from ferrule.buffer import _rdma

        transfer.set_peer_timeout(_settings.PEER_TIMEOUT.get())
        return _rdma.transport()


class Tcp(Path):
    name = "tcp"
    merit = "it works wherever the owner can be reached"

    def __init__(self) -> None:
        self._transports: dict[int | None, transfer.Transport] = {}

    def transport(self, route: Route) -> transfer.Transport:
        if _settings.ENCRYPT.get() and not route.owner.encrypted:
            raise UnavailableError(
                "This process requires encryption (tcp_encrypt), but the buffer's owner serves it "
                "in the clear. Set FERRULE_TCP_ENCRYPT=1 there before the buffer is made."
            )
        transfer.set_peer_timeout(_settings.PEER_TIMEOUT.get())
        streams = _settings.STREAMS.get()
        if streams not in self._transports:
            self._transports[streams] = transfer.Transport.tcp(streams)
        return self._transports[streams]


TCP = Tcp()
# Nothing comes after tcp, which is never passed over.
automatic: list[Path] = [Local(), Rdma(), TCP]
by_name = {path.name: path for path in automatic}


def named(name: str) -> Path:
    try:
        return by_name[name]
    except (KeyError, TypeError):
        raise FerruleValueError(
            f"There is no backend {name!r} in this process. Choose from {', '.join(by_name)}, or "
            "call register_backend() in both the owner and the reader."
        ) from None


def is_rdma_available() -> bool:
    """Whether this process has an RDMA device that the rdma backend can use."""
    from ferrule.buffer import _rdma

    try:
        _rdma.transport()
    except UnavailableError:
        return False
    return True


def is_ibverbs_available() -> bool:
    """Monarch's name for `is_rdma_available`."""
    return is_rdma_available()


def get_rdma_backend() -> str:
    """What carries bytes between hosts, in Monarch's words: "ibverbs" or "tcp"."""
    return "ibverbs" if is_rdma_available() else "tcp"
