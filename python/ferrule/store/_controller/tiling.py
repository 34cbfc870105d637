"""Finding an explicit slice that overlaps another of the same tensor."""

from __future__ import annotations

from bisect import bisect_left

from ferrule.store._regions import Region, plan


class Tiling:
    """The slices that have been put of one tensor. Any two are equal or disjoint.

    Slices usually form a grid: in each dimension, any two ranges are equal or disjoint. That alone
    rules out an overlap, at the cost of one binary search for each dimension. Only once a slice
    leaves the grid is it compared with every other.
    """

    def __init__(self, ndim: int) -> None:
        self._regions: set[Region] = set()
        #: For each dimension, the sorted (first, count) of the ranges. `None` if there is no grid.
        self._grid: list[list[tuple[int, int]]] | None = [[] for _ in range(ndim)]

    def overlapping(self, region: Region) -> Region | None:
        """A slice that shares elements with `region` without being equal to it."""
        if _is_empty(region) or self._fits_grid(region):
            return None
        return next((r for r in self._regions if r != region and plan(r, region)), None)

    def add(self, region: Region) -> None:
        if _is_empty(region):
            return
        self._regions.add(region)
        if self._grid is None or not self._fits_grid(region):
            self._grid = None
            return
        for ranges, [run] in zip(self._grid, region, strict=True):
            index = bisect_left(ranges, run)
            if ranges[index : index + 1] != [run]:
                ranges.insert(index, run)

    def remove(self, region: Region) -> None:
        self._regions.discard(region)

    def _fits_grid(self, region: Region) -> bool:
        if self._grid is None:
            return False
        for ranges, [(first, count)] in zip(self._grid, region, strict=True):
            index = bisect_left(ranges, (first, count))
            for start, length in ranges[max(index - 1, 0) : index + 1]:
                touches = start < first + count and first < start + length
                if touches and (start, length) != (first, count):
                    return False
        return True


def _is_empty(region: Region) -> bool:
    return any(count == 0 for [(_, count)] in region)
