"""Many transfers as one operation."""

from __future__ import annotations

from ferrule._errors import FerruleTypeError
from ferrule.buffer import _memory
from ferrule.buffer._handle import RDMABuffer
from ferrule.buffer._start import check_timeout, make_step, start

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from ferrule._future import Future
    from ferrule.buffer._memory import Finish
    from ferrule.buffer._paths import Step


class RDMAAction:
    """A batch of reads and writes, on any buffers of any owners. They run in no set order.

    With `shape` and `strides`, the remote side is a strided block of elements of `itemsize`
    bytes that starts at `offset`. Offsets and strides count bytes. The block and the local
    memory are paired in row-major order, so only their sizes must agree.

    `nbytes` is the total to be moved, and `backends` names those that the last submit used.
    """

    __slots__ = ("_finishes", "_steps", "_writes", "backends", "nbytes")

    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._finishes: list[Finish] = []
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
        """Adds a read from the buffer `src` that fills `dst`."""
        _check_handle(src, "read_remote(dst, src), src")
        block, finish = _memory.for_destination(dst)
        self._add(make_step(src, block, False, offset, _memory.strided(shape, strides, itemsize)))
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
        """Adds a write of all of `src` to the buffer `dst`."""
        _check_handle(dst, "write_remote(dst, src), dst")
        block = _memory.for_source(src)
        self._add(make_step(dst, block, True, offset, _memory.strided(shape, strides, itemsize)))
        self._writes = True
        return self

    def _add(self, step: Step) -> None:
        self._steps.append(step)
        self.nbytes += step[1].nbytes

    def submit(self, timeout: float | None = 60) -> Future[None]:
        """Starts everything. The future ends when all of it has, with the first error if any."""
        check_timeout(timeout)
        last = None
        for handle, item in self._steps:
            item.check_storage()
            if handle is not last:
                last = handle
                handle._check()
        self.backends = set()
        return start(self._steps, timeout, self._writes, tuple(self._finishes), self.backends)

    def __len__(self) -> int:
        return len(self._steps)


def _check_handle(buffer: object, argument: str) -> None:
    if not isinstance(buffer, RDMABuffer):
        raise FerruleTypeError(
            f"In {argument} must be an RDMABuffer or TCPBuffer, not {type(buffer).__name__}. "
            "The destination comes first."
        )
