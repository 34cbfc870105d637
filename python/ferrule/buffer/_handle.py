"""Buffers and their handles."""

from __future__ import annotations

from ferrule._errors import FerruleError, FerruleValueError
from ferrule._future import failed, resolved
from ferrule._native import transfer
from ferrule.buffer import _memory, _owner, _paths, _process, _settings
from ferrule.buffer._errors import BufferDroppedError, ForkError
from ferrule.buffer._futures import Joined, Native
from ferrule.buffer._route import route_to
from ferrule.buffer._start import check_timeout, make_step, start, start_one

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, TypeVar

    from ferrule._future import Future
    from ferrule.buffer._owner import Grant
    from ferrule.buffer._route import Contact

    Self = TypeVar("Self", bound="RDMABuffer")


class RDMABuffer:
    """Memory that any process holding this handle can read and write, with no help from ours.

    `data` is a contiguous tensor, numpy array or other buffer-protocol object. It is shared, not
    copied, and stays alive until `drop()`. The handle travels by pickle. Each pair of processes
    uses the fastest backend that works, unless `backend` forces one.
    """

    __slots__ = (
        "__weakref__",
        "_forced",
        "_grant",
        "_process",
        "_refused",
        "_remote",
        "_route",
        "_tickets",
    )

    def __init__(self, data: object, backend: str | None = None, readonly: bool = False) -> None:
        block = _memory.for_buffer(data, not readonly)
        forced = _settings.BACKEND.get() if backend in (None, "auto") else backend
        if forced is not None:
            _paths.named(forced)
        self._attach(*_owner.offer(block, not readonly, forced), forced)

    def _attach(
        self, contact: Contact, grant: Grant, tickets: dict[str, Any], forced: str | None
    ) -> None:
        self._process = _process.current
        self._route = route_to(contact, grant[4])
        self._remote = transfer.Remote(self._route.owner, *grant)
        self._grant = grant
        self._tickets = tickets
        self._forced = forced
        # Why, by the name of each backend that has refused this one buffer.
        self._refused: dict[str, str] = {}

    def __getstate__(self) -> tuple[Contact, Grant, dict[str, Any], str | None]:
        self._check()
        return self._route.contact, self._grant, self._tickets, self._forced

    def __setstate__(self, state: tuple[Contact, Grant, dict[str, Any], str | None]) -> None:
        self._attach(*state)

    def _check(self) -> None:
        if self._process is not _process.current:
            raise ForkError
        if self._route.is_own:
            try:
                self._remote.check_storage()
            except FerruleValueError:
                # The memory is already gone; this at least keeps further transfers off it.
                self._remote.drop(None)
                raise

    def size(self) -> int:
        """The size of the buffer in bytes."""
        return self._grant[2]

    @property
    def readonly(self) -> bool:
        """Whether the buffer refuses writes."""
        return not self._grant[3]

    def read_into(self, dst: object, offset: int = 0, timeout: float | None = 60) -> Future[None]:
        """Fills `dst`, which may have any strides, with the bytes from `offset` on."""
        self._check()
        check_timeout(timeout)
        block, finish = _memory.for_destination(dst)
        step = make_step(self, block, False, offset)
        if finish is None:
            return start_one(step, timeout, False)
        return start([step], timeout, False, [finish])

    def write_from(self, src: object, offset: int = 0, timeout: float | None = 60) -> Future[None]:
        """Writes all of `src` at byte `offset`. Leave `src` unchanged until the future is done."""
        self._check()
        check_timeout(timeout)
        return start_one(make_step(self, _memory.for_source(src), True, offset), timeout, True)

    def drop(self, timeout: float | None = 60) -> Future[None]:
        """Ends all access, and lets go of the memory once no transfer touches it.

        A transfer that is under way ends first, or fails. Any holder of the handle may call this,
        any number of times. After a timeout the memory is still held: call it again.
        """
        check_timeout(timeout)
        try:
            self._check()
        except FerruleValueError as error:
            resized = failed(error)
            return Joined([resized, self._drop(timeout)])
        return self._drop(timeout)

    def _drop(self, timeout: float | None) -> Future[None]:
        transfer.set_peer_timeout(_settings.PEER_TIMEOUT.get())
        try:
            operation = self._remote.drop(timeout)
        except FerruleError as error:
            return failed(error)
        return resolved(None) if operation is None else Native(operation)

    @property
    def backend(self) -> str:
        """The backend by which this process reaches the buffer. Finding out may connect."""
        self._check()
        if self._route.choose(self._forced, self._tickets, self._refused).lazy:
            try:  # noqa: SIM105 - importing contextlib would slow every start
                self.read_into(bytearray()).get()
            except BufferDroppedError:
                pass
        return self._route.choose(self._forced, self._tickets, self._refused).name

    def explain(self) -> str:
        """Which backend this process uses, and why each faster one is passed over."""
        chosen = _paths.named(self.backend)
        if self._forced or _settings.BACKEND.get():
            return f"{chosen.name}: forced by TCPBuffer, backend= or FERRULE_BUFFER_BACKEND"
        lines = [f"{chosen.name}: {chosen.merit}"]
        reasons = {**self._refused, **self._route.passed_over}
        for path in _paths.automatic[: _paths.automatic.index(chosen)]:
            why = reasons.get(path.name, "the owner does not offer it")
            lines.append(f"not {path.name}: {why}")
        return "\n".join(lines)

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.drop().get()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RDMABuffer) and self._grant == other._grant

    def __hash__(self) -> int:
        return hash(self._grant[1:])

    def __repr__(self) -> str:
        """Leaves out the capability, since reprs end up in logs."""
        owner = self._route.owner
        return (
            f"<{type(self).__name__} of {self.size()} bytes in pid {owner.pid} at {owner.address}>"
        )


class TCPBuffer(RDMABuffer):
    """A buffer whose bytes always move over ZMQ."""

    __slots__ = ()

    def __init__(self, data: object, readonly: bool = False) -> None:
        super().__init__(data, "tcp", readonly)
