"""Comparing two versions of some blocks, for a reader on another host that has the older one."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple, TypeAlias

from ferrule._native import delta
from ferrule._native.tensor import View, describe
from ferrule.buffer import RDMAAction, RDMABuffer
from ferrule.store._settings import TIMEOUT


class Extent(NamedTuple):
    """Runs of bytes in a segment. It travels as a plain tuple."""

    segment: int
    offset: int
    run: int
    #: The count and the stride of each dimension around a run, outermost first.
    outer: tuple[tuple[int, int], ...]

    def add_read(self, action: RDMAAction, into: object, buffer: RDMABuffer) -> None:
        """Has `action` pack these runs of `buffer` into local memory."""
        if self.outer:
            shape, strides = zip(*self.outer, (self.run, 1), strict=True)
            action.read_remote(into, buffer, self.offset, shape, strides)
        else:
            action.read_remote(into, buffer, self.offset)


#: The old extent if there is one, the new one, and the size of an element.
Comparison: TypeAlias = tuple[tuple[Any, ...] | None, tuple[Any, ...], int]


def compare(
    comparisons: list[Comparison], elsewhere: dict[int, RDMABuffer], view_of: Callable[[int], View]
) -> list[tuple[int, bytes | None]]:
    """Each new extent's checksum, and its delta unless it should be read whole.

    A replicated shard is stored by whichever rank comes first, so the old version may be on another
    volume. `elsewhere` has such segments.
    """
    action = RDMAAction()

    def source(fields: tuple[Any, ...]) -> Any:
        extent = Extent(*fields)
        if extent.segment not in elsewhere:
            return view_of(extent.segment), extent.offset, extent.run, extent.outer
        fetched = bytearray(extent.run * prod(count for count, _ in extent.outer))
        extent.add_read(action, fetched, elsewhere[extent.segment])
        return describe(fetched), 0, len(fetched), ()

    pairs = [(old and source(old), source(new), itemsize) for old, new, itemsize in comparisons]
    if len(action):
        action.submit(TIMEOUT.get()).get()
    return delta.find(pairs)
