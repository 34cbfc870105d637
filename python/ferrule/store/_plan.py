"""The resharding planner: pure functions from two layouts to the copies between them."""

from __future__ import annotations

from itertools import product

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import TypeAlias

    Shape: TypeAlias = tuple[int, ...]
    #: The indices that a shard holds of one dimension, in its own order: (first, count) for each
    #: run. A plain shard has one run, and a strided shard several.
    Runs: TypeAlias = tuple[tuple[int, int], ...]
    Region: TypeAlias = tuple[Runs, ...]
    #: A block's first index within the source, its first within the destination, and its shape.
    Copy: TypeAlias = tuple[Shape, Shape, Shape]


def box(offsets: Sequence[int], shape: Sequence[int]) -> Region:
    return tuple((run,) for run in zip(offsets, shape, strict=True))


def whole(shape: Sequence[int]) -> Region:
    return tuple(((0, length),) for length in shape)


def shape_of(region: Region) -> Shape:
    return tuple(sum(count for _, count in runs) for runs in region)


def packed_strides(shape: Sequence[int], itemsize: int) -> list[int]:
    strides = [itemsize] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * shape[dim]
    return strides


def _meetings(held: Runs, wanted: Runs) -> list[tuple[int, int, int]]:
    found = []
    source = 0
    for start, count in held:
        target = 0
        for first, length in wanted:
            low, high = max(start, first), min(start + count, first + length)
            if low < high:
                found.append((source + low - start, target + low - first, high - low))
            target += length
        source += count
    return found


def plan(held: Region, wanted: Region) -> list[Copy]:
    """The copies that bring each element of `wanted` that `held` has, once, and no other."""
    if not held:
        return [] if wanted else [((), (), ())]
    along = []
    for have, want in zip(held, wanted, strict=True):
        meetings = _meetings(have, want)
        if not meetings:
            return []
        along.append(meetings)
    return [tuple(zip(*block, strict=True)) for block in product(*along)]  # type: ignore[misc]
