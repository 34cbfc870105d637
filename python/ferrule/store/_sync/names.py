"""Where each stored entry goes in a reader's tensors. Every check comes before any write."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from math import prod
from operator import index as as_int
from typing import Any, NamedTuple, TypeAlias

from ferrule._errors import FerruleTypeError, FerruleValueError
from ferrule.store._client.arrays import TENSOR, Format, LocalArray
from ferrule.store._controller.tiling import Tiling
from ferrule.store._errors import MismatchError, StateDictMismatchError, listing
from ferrule.store._regions import Copy, Shape, plan, whole
from ferrule.store._sync.boxes import Box

_Index: TypeAlias = tuple[int | slice, ...]


def _checked_index(what: str, index: object) -> _Index:
    def checked(item: Any) -> int | slice:
        if not isinstance(item, slice):
            return as_int(item)
        if item.step not in (None, 1):
            raise FerruleValueError(f"A Place's {what} has slices of step 1, not {item!r}.")
        return slice(*(None if end is None else as_int(end) for end in (item.start, item.stop)))

    try:
        return tuple(map(checked, index if isinstance(index, tuple) else (index,)))
    except TypeError:
        raise FerruleTypeError(
            f"A Place's {what} is a whole number, a slice or a tuple of them, not {index!r}."
        ) from None


class Place:
    """Where a stored entry, or a slice of it, goes: `reader[name][at] = stored[source]`.

    An index is a whole number, a slice of step 1 or a tuple of them, as `numpy.s_` makes. Unlike
    in numpy, a slice that leaves its tensor is an error, and nothing is broadcast.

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


class StoredEntry(NamedTuple):
    number: int
    shape: Shape
    format: Format


class Write(NamedTuple):
    """A box of a stored array, and the reader's memory of that shape."""

    number: int
    box: Box
    into: LocalArray


class _Selection(NamedTuple):
    """What an index selects. `dims` are those that no whole number has dropped."""

    box: Box
    dims: list[int]

    def shape(self) -> Shape:
        return tuple(self.box.shape[dim] for dim in self.dims)


def _select(index: _Index, shape: Shape) -> _Selection | None:
    """`None` if the index leaves the shape."""
    if len(index) > len(shape):
        return None
    start, counts, dims = [], [], []
    for dim, length in enumerate(shape):
        item = index[dim] if dim < len(index) else slice(None)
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
    return _Selection(Box(tuple(start), tuple(counts)), dims)


def _write(number: int, source: _Selection, at: _Selection, local: LocalArray, copy: Copy) -> Write:
    """`copy` is from the box of `at` to the reader's shard."""
    start, shape = list(source.box.start), list(source.box.shape)
    for ours, theirs in zip(at.dims, source.dims, strict=True):
        start[theirs] += copy.source[ours]
        shape[theirs] = copy.shape[ours]
    box = Box(tuple(start), tuple(shape))
    if box.shape == copy.shape == local.view.shape:
        return Write(number, box, local)
    data = local.data.detach() if local.view.is_tensor else local.data
    part = [
        slice(first, first + count) if dim in at.dims else first
        for dim, (first, count) in enumerate(zip(copy.target, copy.shape, strict=True))
    ]
    as_stored = [slice(None) if dim in source.dims else None for dim in range(len(shape))]
    return Write(number, box, LocalArray(data[(*part, ...)][(*as_stored, ...)], writable=True))


class _Filling:
    """What goes into one of the reader's tensors."""

    def __init__(self, local: LocalArray) -> None:
        self.local = local
        self.writes: list[Write] = []
        self.unfilled = prod(local.view.shape)
        self._tiling = Tiling(len(local.shape) or 1)
        #: The stored name for each region.
        self._sources: dict[Any, str] = {}

    def add(self, name: str, number: int, source: _Selection, at: _Selection) -> str | None:
        """Gives the stored name that already fills some of `at`, if there is one."""
        if 0 in at.box.shape:
            return None
        region = at.box.region() or (((0, 1),),)
        earlier = region if region in self._sources else self._tiling.overlapping(region)
        if earlier:
            return self._sources[earlier]
        self._tiling.add(region)
        self._sources[region] = name
        held = whole(self.local.shape) if self.local.region is None else self.local.region
        for copy in plan(at.box.region(), held):
            self.writes.append(_write(number, source, at, self.local, copy))
            self.unfilled -= prod(copy.shape)
        return None


class Routing:
    """A subscriber's tensors and options."""

    def __init__(
        self, key: str, destinations: dict[str, LocalArray], names: Names, strict: bool, cast: bool
    ) -> None:
        self._key, self.destinations, self._strict, self._cast = key, destinations, strict, cast
        self._function = names if callable(names) else None
        self._places: dict[str, list[Place]] = {}
        if isinstance(names, Mapping):
            self._places = {name: places_of(name, target) for name, target in names.items()}
        elif names is not None and not callable(names):
            raise FerruleTypeError(f"names is a dict or a function, not {type(names).__name__}.")

    def writes(self, stored: dict[str, StoredEntry]) -> list[Write]:
        """Raises `MismatchError`, with all that is wrong."""
        fillings = {name: _Filling(local) for name, local in self.destinations.items()}
        unused, unknown, twice, unlike = [], [], [], []
        for name, entry in stored.items():
            if self._function is not None:
                places = places_of(name, self._function(name))
            else:
                places = self._places[name] if name in self._places else [Place(name)]
            for place in places:
                filling = fillings.get(place.name)
                if filling is None:
                    unused.append((name, place.name))
                    continue
                source = _select(place.source, entry.shape)
                at = _select(place.at, filling.local.shape)
                if source is None or at is None or source.shape() != at.shape():
                    unlike.append(_shapes_differ(name, entry, place, filling.local, source, at))
                elif not self._can_hold(filling.local, entry.format):
                    dtypes = f"is {entry.format.dtype}, but {place.name!r} is"
                    unlike.append(f"{name!r} {dtypes} {filling.local.format.dtype} (see cast=)")
                elif (other := filling.add(name, entry.number, source, at)) is not None:
                    twice.append(f"{place.name!r} by {other!r} and {name!r}")
        if self._strict:
            unknown = [name for name, to in self._places.items() if to and name not in stored]
        if unlike:
            raise MismatchError(
                f"The tensors do not fit {self._key!r}, and were left as they were: "
                f"{listing(unlike, 20)}."
            )
        kept = _without_ties(fillings)
        self._check(kept, unused, unknown, twice)
        return [write for filling in kept.values() for write in filling.writes]

    def _can_hold(self, local: LocalArray, stored: Format) -> bool:
        if local.format.dtype == stored.dtype:
            return True
        if local.format.kind != TENSOR:
            return False
        both_float = "float" in stored.dtype and local.data.is_floating_point()
        return local.format.dtype == stored.other_dtype or (self._cast and both_float)

    def _check(
        self,
        fillings: dict[str, _Filling],
        unused: list[tuple[str, str]],
        unknown: list[str],
        twice: list[str],
    ) -> None:
        unfilled = {name: filling for name, filling in fillings.items() if filling.unfilled}
        nothing = unfilled and not any(filling.writes for filling in fillings.values())
        if not (twice or nothing or (self._strict and (unfilled or unused or unknown))):
            return
        missing = [
            f"{name!r} ({filling.unfilled} of its elements)" if filling.writes else repr(name)
            for name, filling in unfilled.items()
        ]
        problems = {
            "Missing, since no stored entry fills them": missing,
            "Unused, since the reader has no such tensor": [
                repr(name) if name == to else f"{name!r} (for {to!r})" for name, to in unused
            ],
            "In names, but not in the store": list(map(repr, unknown)),
            "Covered twice": twice,
        }
        error = StateDictMismatchError(
            f"The tensors do not match {self._key!r}, and were left as they were. "
            + "".join(f"{kind}: {listing(found)}. " for kind, found in problems.items() if found)
            + "In names=, give each stored entry its place, or None to leave it out."
        )
        error.missing = [(name,) for name in unfilled]
        error.unexpected = [(name,) for name in dict(unused)]
        raise error


def _without_ties(fillings: dict[str, _Filling]) -> dict[str, _Filling]:
    """Of names for the same memory, the last that is filled whole stands for all."""
    complete = {f.local.identity(): f for f in fillings.values() if f.writes and not f.unfilled}
    return {name: f for name, f in fillings.items() if complete.get(f.local.identity(), f) is f}


def _shapes_differ(
    name: str,
    entry: StoredEntry,
    place: Place,
    local: LocalArray,
    source: _Selection | None,
    at: _Selection | None,
) -> str:
    if source is None:
        return f"{place} leaves {name!r}, of shape {entry.shape}"
    if at is None:
        return f"{place} leaves the reader's tensor, of shape {local.shape}"
    return f"{name!r} gives shape {source.shape()}, but {place.name!r} takes {at.shape()}"
