"""Many transfers as one operation."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule._errors import FerruleTypeError
from ferrule._future import Future
from ferrule._native.tensor import is_tensor
from ferrule._torch.tensors import mark_written
from ferrule.buffer import _memory
from ferrule.buffer._handle import RDMABuffer
from ferrule.buffer._memory import Finish
from ferrule.buffer._start import Step, check_timeout, start
from ferrule.buffer._target import Target


class RDMAAction:
    """A batch of reads and writes, on any buffers of any owners. They run in no set order.

    A strided block of a buffer and the local memory are paired in row-major order, so only their
    sizes must agree. An action can be submitted any number of times.

    Attributes:
        nbytes: The total to be moved.
        backends: The names of those that the last `submit` used.

    Example:
        action = RDMAAction().read_remote(top, first).read_remote(bottom, second)
        action.submit().get()
    """

    __slots__ = ("_finishes", "_steps", "_tensors", "_writes", "backends", "nbytes")

    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._finishes: list[Finish] = []
        #: The destinations that are tensors, whose changes autograd must be told of.
        self._tensors: list[object] = []
        self._writes = False
        self.nbytes = 0
        self.backends: set[str] = set()

    def read_remote(
        self,
        dst: object,
        src: RDMABuffer,
        offset: int = 0,
        shape: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        itemsize: int = 1,
    ) -> RDMAAction:
        """Adds a read from a buffer.

        Args:
            dst: The local memory to fill, with any strides.
            src: The buffer.
            offset: Where the range or block starts in the buffer, in bytes.
            shape: With `strides`, makes the buffer's side a strided block.
            strides: In bytes, one for each dimension.
            itemsize: The bytes in each element of that block.

        Returns:
            This action, so that calls can be chained.

        Raises:
            RangeError: The block leaves the buffer, or the two sides differ in size.
            ReadOnlyError: The destination is read-only.
            TypeError, ValueError: An argument cannot be used.
        """
        target = _target_of(src, "read_remote(dst, src), src")
        block, finish = _memory.for_destination(dst)
        item = target.item(block, False, offset, _memory.strided(shape, strides, itemsize))
        self._steps.append((target, item))
        self.nbytes += item.nbytes
        if is_tensor(dst):
            self._tensors.append(dst)
        if finish:
            self._finishes.append(finish)
        return self

    def write_remote(
        self,
        dst: RDMABuffer,
        src: object,
        offset: int = 0,
        shape: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        itemsize: int = 1,
    ) -> RDMAAction:
        """Adds a write to a buffer.

        Args:
            dst: The buffer.
            src: The local memory to write, with any strides.
            offset: Where the range or block starts in the buffer, in bytes.
            shape: With `strides`, makes the buffer's side a strided block.
            strides: In bytes, one for each dimension.
            itemsize: The bytes in each element of that block.

        Returns:
            This action, so that calls can be chained.

        Raises:
            RangeError: The block leaves the buffer, or the two sides differ in size.
            ReadOnlyError: The destination is read-only.
            TypeError, ValueError: An argument cannot be used.
        """
        target = _target_of(dst, "write_remote(dst, src), dst")
        block = _memory.for_source(src)
        item = target.item(block, True, offset, _memory.strided(shape, strides, itemsize))
        self._steps.append((target, item))
        self.nbytes += item.nbytes
        self._writes = True
        return self

    def submit(self, timeout: float | None = 60) -> Future[None]:
        """Starts every read and write.

        Args:
            timeout: Seconds after which the batch is given up, or `None` for no limit.

        Returns:
            A future that is done when all have ended. It has the first error, if there was one.

        Raises:
            ValueError: At the call, if a tensor's storage has been resized.
            BufferDroppedError: The buffer has been dropped.
            OwnerLostError: Its owner has ended, or cannot be reached.
            TransferTimeoutError: The time ran out. The destination may be partly written.
            UnavailableError: A backend that was forced cannot be used.
        """
        check_timeout(timeout)
        last = None
        for target, item in self._steps:
            item.check_storage()
            if target is not last:
                last = target
                target.check()
        if self._tensors:
            mark_written(self._tensors)
        self.backends = set()
        return start(self._steps, timeout, self._writes, tuple(self._finishes), self.backends)

    def __len__(self) -> int:
        return len(self._steps)


def _target_of(buffer: object, argument: str) -> Target:
    if not isinstance(buffer, RDMABuffer):
        raise FerruleTypeError(
            f"In {argument} must be an RDMABuffer or TCPBuffer, not {type(buffer).__name__}. "
            "The destination comes first."
        )
    return buffer._target
