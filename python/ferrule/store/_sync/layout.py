"""Where the bytes of a version are.

The versions of a key usually have the same tables, and differ only in their parts' locations. So
the tables are sent and read once, as a `Layout`, and known by their digest from then on.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ferrule.store._client.table import read_tables
from ferrule.store._protocol import Location, OpenedVersion, StoredPart
from ferrule.store._regions import packed_strides
from ferrule.store._sync.boxes import Box, offset_of


class StoredBox(NamedTuple):
    """A box within one part. Its offset and strides are in bytes."""

    part: int
    offset: int
    strides: list[int]


class Layout:
    def __init__(self, opened: OpenedVersion, known: Sequence[Layout]) -> None:
        assert opened.tables is not None
        self.digest = opened.digest
        #: By number. The skeleton is one of them.
        self.arrays = read_tables(list(map(StoredPart, opened.locations, opened.tables)))
        #: One object for all layouts that differ only in the digest of their skeleton, as when a
        #: state dict holds the step's number. What is worked out for one of them fits the others.
        self.geometry: object = object()
        self._found: dict[tuple[int, int, Box], StoredBox | None] = {}
        if alike := next((other for other in known if other._rows() == self._rows()), None):
            self.geometry, self._found = alike.geometry, alike._found

    def _rows(self) -> dict[int, object]:
        return {
            number: (array.format._replace(digest=None), array.shape, array.pieces())
            for number, array in self.arrays.items()
        }

    def find(self, number: int, itemsize: int, box: Box) -> StoredBox | None:
        """`None` unless that array has such elements, and one piece of it holds the whole box."""
        key = number, itemsize, box
        if key not in self._found:
            self._found[key] = self._search(*key)
        return self._found[key]

    def _search(self, number: int, itemsize: int, box: Box) -> StoredBox | None:
        array = self.arrays.get(number)
        if array is None or (array.format.itemsize, len(array.shape)) != (itemsize, len(box.shape)):
            return None
        for part, offset, held, copy in array.reads(box.region()):
            if copy is not None and copy.shape == box.shape:
                strides = packed_strides(held, itemsize)
                return StoredBox(part, offset + offset_of(copy.source, strides), strides)
        return None


class HeldVersion(NamedTuple):
    """A version that the controller holds for this process."""

    #: Unlike the number, it is never used again.
    id: int
    number: int
    locations: list[Location]
    layout: Layout

    @classmethod
    def of(cls, opened: OpenedVersion, known: Sequence[Layout]) -> HeldVersion:
        """`known` has the layouts whose digests the request named."""
        layout = next((each for each in known if each.digest == opened.digest), None)
        return cls(opened.id, opened.number, opened.locations, layout or Layout(opened, known))
