"""Buffers and their handles."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, TypeAlias, TypeVar

from ferrule._errors import FerruleError, FerruleValueError
from ferrule._future import Future, failed, resolved
from ferrule._native import transfer
from ferrule._native.tensor import is_tensor
from ferrule._torch.tensors import mark_written
from ferrule.buffer import _adapters, _memory, _owner, _settings
from ferrule.buffer._errors import BufferDroppedError
from ferrule.buffer._futures import JoinedFuture, NativeFuture
from ferrule.buffer._peer import OwnerInfo
from ferrule.buffer._start import check_timeout, copy_small, start, start_one
from ferrule.buffer._target import RegionInfo, Target

Self = TypeVar("Self", bound="RDMABuffer")
#: `OwnerInfo` and `RegionInfo` as plain tuples, which pickle faster, then the tickets and backend.
_State: TypeAlias = tuple[tuple[Any, ...], tuple[Any, ...], dict[str, Any], str | None]


class RDMABuffer:
    """Memory that any process holding this handle can read and write, with no help from ours.

    The handle travels by pickle. As a context manager, it drops the buffer at the end.

    Args:
        data: A contiguous tensor, numpy array, `RawMemory` or other buffer-protocol object. It is
            shared, not copied, and stays alive until `drop()`.
        backend: "local", "rdma", "tcp" or a registered name. By default each pair of processes
            uses the fastest that works.
        readonly: Refuses writes from every holder of the handle.

    Raises:
        TypeError: `data` is not memory.
        ValueError: It is not contiguous, or an argument or setting is wrong.
        UnavailableError: The backend cannot serve it.

    Example:
        with RDMABuffer(weights, readonly=True) as handle:
            readers.load.call(handle).get()    # there: handle.read_into(mine).get()
    """

    __slots__ = ("__weakref__", "_target")

    def __init__(self, data: object, backend: str | None = None, readonly: bool = False) -> None:
        block = _memory.for_buffer(data, not readonly)
        forced = _settings.BACKEND.get() if backend in (None, "auto") else backend
        if forced is not None:
            _adapters.named(forced)
        self._target = _owner.offer(block, not readonly, forced)

    def __getstate__(self) -> _State:
        target = self._target
        target.check()
        return tuple(target.peer.info), tuple(target.region), target.tickets, target.forced

    def __setstate__(self, state: _State) -> None:
        owner, region, tickets, forced = state
        self._target = Target(OwnerInfo._make(owner), RegionInfo._make(region), tickets, forced)

    def size(self) -> int:
        """Gives the buffer's size, with no message to its owner.

        Returns:
            The number of bytes.
        """
        return self._target.region.nbytes

    @property
    def readonly(self) -> bool:
        """Whether the buffer refuses writes."""
        return not self._target.region.writable

    def read_into(self, dst: object, offset: int = 0, timeout: float | None = 60) -> Future[None]:
        """Copies from the buffer into local memory.

        Args:
            dst: A tensor, array or other writable memory, with any strides. All of it is filled.
            offset: Where to start in the buffer, in bytes.
            timeout: Seconds after which the transfer is given up, or `None` for no limit.

        Returns:
            A future. Once it is done, whether or not it failed, nothing touches `dst` any more.

        Raises:
            RangeError: At the call, if the range leaves the buffer.
            ReadOnlyError: At the call, if the destination is read-only.
            TypeError, ValueError: At the call, for memory that cannot be used.
            BufferDroppedError: The buffer has been dropped.
            OwnerLostError: Its owner has ended, or cannot be reached.
            TransferTimeoutError: The time ran out. The destination may be partly written.
            UnavailableError: A backend that was forced cannot be used.
        """
        self._target.check()
        check_timeout(timeout)
        if copy_small(self._target, dst, False, offset):
            if is_tensor(dst):
                mark_written((dst,))
            return resolved(None)
        block, finish = _memory.for_destination(dst)
        item = self._target.item(block, False, offset)
        if is_tensor(dst):
            mark_written((dst,))
        if finish is None:
            return start_one(self._target, item, timeout, False)
        return start([(self._target, item)], timeout, False, [finish])

    def write_from(self, src: object, offset: int = 0, timeout: float | None = 60) -> Future[None]:
        """Copies local memory into the buffer.

        Args:
            src: A tensor, array or other memory, with any strides. Leave it unchanged until the
                future is done.
            offset: Where to start in the buffer, in bytes.
            timeout: Seconds after which the transfer is given up, or `None` for no limit.

        Returns:
            A future that is done once the bytes are in the owner's memory.

        Raises:
            RangeError: At the call, if the range leaves the buffer.
            ReadOnlyError: At the call, if the destination is read-only.
            TypeError, ValueError: At the call, for memory that cannot be used.
            BufferDroppedError: The buffer has been dropped.
            OwnerLostError: Its owner has ended, or cannot be reached.
            TransferTimeoutError: The time ran out. The destination may be partly written.
            UnavailableError: A backend that was forced cannot be used.
        """
        self._target.check()
        check_timeout(timeout)
        if copy_small(self._target, src, True, offset):
            return resolved(None)
        item = self._target.item(_memory.for_source(src), True, offset)
        return start_one(self._target, item, timeout, True)

    def drop(self, timeout: float | None = 60) -> Future[None]:
        """Ends all access, and lets go of the memory once no transfer touches it.

        A transfer that is under way ends first, or fails. Any holder of the handle may call this,
        any number of times.

        Args:
            timeout: Seconds to wait for transfers and for the owner, or `None` for no limit.

        Returns:
            A future that is done once the owner may reuse the memory.

        Raises:
            TransferTimeoutError: The memory is still held. Call `drop` again.
            OwnerLostError: The owner has ended, or cannot be reached.
            ValueError: The tensor's storage was resized while it was a buffer.
        """
        check_timeout(timeout)
        try:
            self._target.check()
        except FerruleValueError as error:
            resized = failed(error)
            return JoinedFuture([resized, self._drop(timeout)])
        return self._drop(timeout)

    def _drop(self, timeout: float | None) -> Future[None]:
        transfer.set_peer_timeout(_settings.PEER_TIMEOUT.get())
        try:
            operation = self._target.remote.drop(timeout)
        except FerruleError as error:
            return failed(error)
        return resolved(None) if operation is None else NativeFuture(operation)

    @property
    def backend(self) -> str:
        """The backend by which this process reaches the buffer. Finding out may connect."""
        self._target.check()
        if self._target.adapter().lazy:
            with suppress(BufferDroppedError):
                self.read_into(bytearray()).get()
        return self._target.adapter().name

    def explain(self) -> str:
        """Explains this process's choice of backend. Finding out may connect to the owner.

        Returns:
            A line for the backend in use, and one for each faster backend that was skipped.

        Raises:
            UnavailableError: A backend that was forced cannot be used.
            OwnerLostError: The owner has ended.
        """
        chosen = _adapters.named(self.backend)
        if self._target.forced or _settings.BACKEND.get():
            return f"{chosen.name}: forced by TCPBuffer, backend= or FERRULE_BUFFER_BACKEND"
        target = self._target
        lines = [f"{chosen.name}: {chosen.for_buffer(target.tickets).reason}"]
        for adapter in _adapters.automatic[: _adapters.automatic.index(chosen)]:
            why = target.peer.passed_over.get(adapter.for_buffer(target.tickets))
            why = why or target.refused.get(adapter.name, "the owner does not offer it")
            lines.append(f"not {adapter.name}: {why}")
        return "\n".join(lines)

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.drop().get()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RDMABuffer) and self._target.region == other._target.region

    def __hash__(self) -> int:
        return hash(self._target.region._replace(key=0))

    def __repr__(self) -> str:
        """Leaves out the capability, since reprs end up in logs."""
        owner = self._target.peer.owner
        return (
            f"<{type(self).__name__} of {self.size()} bytes in pid {owner.pid} at {owner.address}>"
        )


class TCPBuffer(RDMABuffer):
    """A buffer whose bytes always move over tcp, in ZMQ's protocol.

    Args:
        data: A contiguous tensor, numpy array, `RawMemory` or other buffer-protocol object. It is
            shared, not copied, and stays alive until `drop()`.
        readonly: Refuses writes from every holder of the handle.

    Raises:
        TypeError: `data` is not memory.
        ValueError: It is not contiguous, or an argument or setting is wrong.
        UnavailableError: The backend cannot serve it.
    """

    __slots__ = ()

    def __init__(self, data: object, readonly: bool = False) -> None:
        super().__init__(data, "tcp", readonly)
