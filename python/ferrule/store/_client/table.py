"""A part's table of contents: which arrays of a value lie where in the part.

A state dict can have tens of thousands of rows. So a row is a plain tuple of numbers, which pickles
quickly and which the garbage collector does not track. Only this module knows its order.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from pickle import dumps, loads
from typing import NamedTuple, TypeAlias

from ferrule.store._client.arrays import Format
from ferrule.store._protocol import HeldPart, StoredPart
from ferrule.store._regions import Copy, Region, Shape, plan, shape_of, whole

#: The number under which the pickle of everything but a value's arrays is stored.
SKELETON = -1
#: A longer table is not searched for a lone array, nor remembered.
_MOST_LONE_BYTES = 512

#: The index of a part, a packed block's offset in that part, the block's shape, and what to copy
#: of it. `None` is all.
Read: TypeAlias = tuple[int, int, Shape, Copy | None]
#: The index of a part, an offset in it, and the region of the array that lies there.
_Piece: TypeAlias = tuple[int, int, Region | None]


class TableWriter:
    __slots__ = ("_formats", "_rows", "names")

    def __init__(self) -> None:
        self._formats: dict[Format, int] = {}
        self._rows: list[tuple[int, int, Shape, int, Region | None]] = []
        #: For a store that saves: the name of each of the value's arrays, by number.
        self.names: Sequence[str] | None = None

    def add(
        self, number: int, format: Format, shape: Shape, offset: int, region: Region | None
    ) -> None:
        """Records that `region` of the value's array `number` lies packed at `offset`.

        `shape` is the whole array's, and a `region` of `None` is all of it.
        """
        index = self._formats.setdefault(format, len(self._formats))
        self._rows.append((number, index, shape, offset, region))

    def __len__(self) -> int:
        return len(self._rows)

    def encode(self) -> bytes:
        names = self.names and {row[0]: self.names[row[0]] for row in self._rows if row[0] >= 0}
        return dumps((list(map(tuple, self._formats)), self._rows, names), 5)


class StoredArray:
    """One array of a version, in as many pieces as it has shards."""

    __slots__ = ("_first", "_more", "format", "shape")

    def __init__(self, format: Format, shape: Shape, first: _Piece) -> None:
        self.format, self.shape, self._first = format, shape, first
        #: Most arrays have one piece, and a list for each would burden the garbage collector.
        self._more: list[_Piece] | None = None

    def pieces(self) -> tuple[_Piece, ...]:
        return self._first, *(self._more or ())

    def reads(self, wanted: Region | None) -> tuple[Read, ...]:
        """What a reader of this region must fetch, and nothing more (invariant 3)."""
        if 0 in self.shape:
            return ()
        part, offset, held = self._first
        if wanted is None and held is None:
            return ((part, offset, self.shape, None),)
        everything = whole(self.shape)
        return tuple(
            (part, offset, shape_of(held or everything), copy)
            for part, offset, held in self.pieces()
            for copy in plan(held or everything, wanted or everything)
        )


def read_names(parts: Sequence[StoredPart]) -> dict[int, str]:
    """In a store that saves: the name of each array of a version, by number."""
    return {n: name for _, table in parts for n, name in (loads(table)[2] or {}).items()}


class LoneArray(NamedTuple):
    """A part that is all of a value: one array, with nothing around it."""

    format: Format
    shape: Shape
    offset: int
    nbytes: int


def lone_array(table: bytes) -> LoneArray | None:
    return _lone_array(table) if len(table) <= _MOST_LONE_BYTES else None


@lru_cache(1024)
def _lone_array(table: bytes) -> LoneArray | None:
    """Values of one type and shape have equal tables, whatever their keys and versions."""
    arrays = read_tables([((), table)])
    if arrays.keys() != {0}:
        return None
    array = arrays[0]
    (_, offset, region), *more = array.pieces()
    if region is not None or more:
        return None
    return LoneArray(array.format, array.shape, offset, prod(array.shape) * array.format.itemsize)


def read_tables(parts: Sequence[HeldPart]) -> dict[int, StoredArray]:
    """A version's arrays, by number."""
    arrays: dict[int, StoredArray] = {}
    for part, (_, table) in enumerate(parts):
        fields, rows, _ = loads(table)
        formats = list(map(Format._make, fields))
        for number, format, shape, offset, region in rows:
            array = arrays.get(number)
            if array is None:
                arrays[number] = StoredArray(formats[format], shape, (part, offset, region))
            else:
                array._more = array._more or []
                array._more.append((part, offset, region))
    return arrays
