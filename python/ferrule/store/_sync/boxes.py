"""Rectangular blocks of an array."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from ferrule.store._regions import Region, Shape, box


def plus(first: Sequence[int], second: Sequence[int]) -> Shape:
    return tuple(a + b for a, b in zip(first, second, strict=True))


def minus(first: Sequence[int], second: Sequence[int]) -> Shape:
    return tuple(a - b for a, b in zip(first, second, strict=True))


def offset_of(index: Sequence[int], strides: Sequence[int]) -> int:
    return sum(at * stride for at, stride in zip(index, strides, strict=True))


class Box(NamedTuple):
    start: Shape
    shape: Shape

    def region(self) -> Region:
        return box(self.start, self.shape)

    def overlap(self, other: Box) -> Box | None:
        start = tuple(map(max, self.start, other.start))
        shape = minus(tuple(map(min, plus(*self), plus(*other))), start)
        return Box(start, shape) if all(count > 0 for count in shape) else None

    def _along(self, dim: int, first: int, count: int) -> Box:
        start, shape = self
        return Box(
            (*start[:dim], first, *start[dim + 1 :]), (*shape[:dim], count, *shape[dim + 1 :])
        )

    def without(self, other: Box) -> Iterator[Box]:
        """Boxes that tile what is left of this one."""
        hole, rest = self.overlap(other), self
        if hole is None:
            yield self
            return
        for dim, (first, count) in enumerate(zip(*hole, strict=True)):
            before = first - rest.start[dim]
            if before:
                yield rest._along(dim, rest.start[dim], before)
            if after := rest.shape[dim] - before - count:
                yield rest._along(dim, first + count, after)
            rest = rest._along(dim, first, count)

    def split(self, most: int, dim: int = 0) -> Iterator[Box]:
        """Boxes of `most` elements at most, which lie one after another when this one is packed."""
        if prod(self.shape) <= max(most, 1):
            yield self
            return
        step, count = max(most // prod(self.shape[dim + 1 :]), 1), self.shape[dim]
        for at in range(0, count, step):
            part = self._along(dim, self.start[dim] + at, min(step, count - at))
            yield from part.split(most, dim + 1)
