from collections.abc import Sequence
from typing import TypeAlias

from ferrule._native.tensor import View

# Memory, an offset in it, the bytes that lie side by side, and each outer count and stride.
_Source: TypeAlias = tuple[View, int, int, Sequence[tuple[int, int]]]

def find(pairs: Sequence[tuple[_Source | None, _Source, int]]) -> list[tuple[int, bytes | None]]:
    """Takes the old block, the new one and an element's size. Gives the checksum and the delta."""

def apply(patches: Sequence[tuple[View, int, int, int, bytes]]) -> list[int | None]:
    """Takes memory, an offset, a length, an element's size and a delta. Gives the checksum."""
