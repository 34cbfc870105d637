"""The resharding planner: pure functions from two layouts to the copies between them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple, TypeAlias

Shape: TypeAlias = tuple[int, ...]
#: The indices that a shard holds of one dimension, in its own order: (first, count) for each
#: run. A plain shard has one run, and a strided shard several.
Runs: TypeAlias = tuple[tuple[int, int], ...]
Region: TypeAlias = tuple[Runs, ...]


class Copy(NamedTuple):
    """A block to copy: its first index in the source and in the destination, and its shape."""

    source: Shape
    target: Shape
    shape: Shape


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


def _overlaps(held: Runs, wanted: Runs) -> list[tuple[int, int, int]]:
    """Each common run, as its local index in `held`, that in `wanted`, and its length."""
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
        return [] if wanted else [Copy((), (), ())]
    along = []
    for have, want in zip(held, wanted, strict=True):
        overlaps = _overlaps(have, want)
        if not overlaps:
            return []
        along.append(overlaps)
    return [Copy(*zip(*block, strict=True)) for block in product(*along)]
