"""`Place`, and the boxes that its indices select."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from operator import index as as_int
from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias

from ferrule._errors import FerruleTypeError, FerruleValueError
from ferrule.store._regions import Shape
from ferrule.store._sync.boxes import Box

_Index: TypeAlias = tuple[int | slice | EllipsisType, ...]


def _checked_index(what: str, index: object) -> _Index:
    def checked(item: Any) -> int | slice | EllipsisType:
        if item is ...:
            return ...
        if not isinstance(item, slice):
            return as_int(item)
        if item.step not in (None, 1):
            raise FerruleValueError(f"A Place's {what} has slices of step 1, not {item!r}.")
        return slice(*(None if end is None else as_int(end) for end in (item.start, item.stop)))

    try:
        return tuple(map(checked, index if isinstance(index, tuple) else (index,)))
    except TypeError:
        raise FerruleTypeError(
            f"A Place's {what} is a whole number, a slice, ... or a tuple of them, not {index!r}."
        ) from None


class Place:
    """Where a stored entry, or a slice of it, goes: `reader[name][at] = stored[source]`.

    An index is a whole number, a slice of step 1, `...` or a tuple of them, as `numpy.s_` makes.
    Unlike in numpy, a slice that leaves its tensor is an error, and nothing is broadcast.

    Args:
        name: The reader's tensor.
        at: The part of it to fill. For a DTensor or `LocalShard` it indexes the whole tensor.
        source: The part of the stored entry to take.

    Raises:
        TypeError, ValueError: The name is no string, or an index is of another kind.

    Example:
        names = {"q.weight": Place("qkv.weight", s_[:512]), "expert3": Place("experts", 3)}
    """

    __slots__ = ("at", "name", "source")

    def __init__(self, name: str, at: Any = (), source: Any = ()) -> None:
        if not isinstance(name, str):
            raise FerruleTypeError(f"A Place's name is a string, not {type(name).__name__}.")
        self.name = name
        self.at, self.source = _checked_index("at", at), _checked_index("source", source)

    def __repr__(self) -> str:
        return f"Place({self.name!r}, at={self.at}, source={self.source})"


Target: TypeAlias = str | Place | Sequence[str | Place] | None
Names: TypeAlias = Mapping[str, Target] | Callable[[str], Target] | None


def places_of(name: str, target: object) -> list[Place]:
    targets: Sequence[Any] = (
        [] if target is None else target if isinstance(target, (list, tuple)) else [target]
    )
    if not all(isinstance(each, (str, Place)) for each in targets):
        raise FerruleTypeError(
            f"names gives {name!r} a {type(target).__name__}. Give a name, a Place, a list of "
            "those, or None."
        )
    return [Place(each) if isinstance(each, str) else each for each in targets]


class Selection(NamedTuple):
    """What an index selects. `dims` are those that no whole number has dropped."""

    box: Box
    dims: list[int]

    def shape(self) -> Shape:
        return tuple(self.box.shape[dim] for dim in self.dims)


def select(index: _Index, shape: Shape) -> Selection | None:
    """`None` if the index leaves the shape."""
    if ... in index:
        gap, everything = index.index(...), (slice(None),) * (len(shape) + 1 - len(index))
        index = index[:gap] + everything + index[gap + 1 :]
    if len(index) > len(shape):
        return None
    start, counts, dims = [], [], []
    for dim, length in enumerate(shape):
        item = index[dim] if dim < len(index) else slice(None)
        if isinstance(item, EllipsisType):
            return None
        if isinstance(item, slice):
            ends = item.start or 0, length if item.stop is None else item.stop
            first, end = (at + length * (at < 0) for at in ends)
            dims.append(dim)
        else:
            first = item + length * (item < 0)
            end = first + 1
        if not 0 <= first <= end <= length:
            return None
        start.append(first)
        counts.append(end - first)
    return Selection(Box(tuple(start), tuple(counts)), dims)
