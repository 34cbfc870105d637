"""Where each stored entry goes in a reader's tensors. Every check comes before any write."""

from __future__ import annotations

import warnings
from collections.abc import Container, Iterable, Mapping
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

from ferrule._errors import FerruleTypeError
from ferrule.store._client.arrays import TENSOR, Format, LocalArray
from ferrule.store._controller.tiling import Tiling
from ferrule.store._errors import MismatchError, NotLoadedWarning, StateDictMismatchError, listing
from ferrule.store._regions import Copy, Shape, plan, whole
from ferrule.store._sync.boxes import Box
from ferrule.store._sync.places import Names, Place, Selection, places_of, select


class StoredEntry(NamedTuple):
    #: Tied entries all have the number of the first.
    number: int
    shape: Shape
    format: Format


class Write(NamedTuple):
    """A box of a stored array, and where it goes. It holds no tensor."""

    number: int
    box: Box
    #: Of the reader's tensor.
    name: str
    #: Applied to that one after another, they give memory of the box's shape.
    indices: tuple[Any, ...] = ()

    def memory(self, destinations: Mapping[str, LocalArray]) -> LocalArray:
        local = destinations[self.name]
        if not self.indices:
            return local
        data = local.data.detach() if local.view.is_tensor else local.data
        for index in self.indices:
            data = data[index]
        return LocalArray(data, writable=True)


def _write(
    number: int, source: Selection, name: str, at: Selection, copy: Copy, held: Shape
) -> Write:
    """`copy` is from the box of `at` to the reader's shard, whose shape is `held`."""
    start, shape = list(source.box.start), list(source.box.shape)
    for ours, theirs in zip(at.dims, source.dims, strict=True):
        start[theirs] += copy.source[ours]
        shape[theirs] = copy.shape[ours]
    box = Box(tuple(start), tuple(shape))
    if box.shape == copy.shape == held:
        return Write(number, box, name)
    part = [
        slice(first, first + count) if dim in at.dims else first
        for dim, (first, count) in enumerate(zip(copy.target, copy.shape, strict=True))
    ]
    as_stored = [slice(None) if dim in source.dims else None for dim in range(len(shape))]
    return Write(number, box, name, ((*part, ...), (*as_stored, ...)))


class _Filling:
    """What goes into one of the reader's tensors."""

    def __init__(self, name: str, local: LocalArray) -> None:
        self.name, self.local = name, local
        self.writes: list[Write] = []
        self.unfilled = prod(local.view.shape)
        self._tiling = Tiling(len(local.shape) or 1)
        #: The stored name for each region.
        self._sources: dict[Any, str] = {}

    def sources(self) -> list[tuple[int, Box]]:
        return [(write.number, write.box) for write in self.writes]

    def add(self, name: str, number: int, source: Selection, at: Selection) -> str | None:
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
            self.writes.append(_write(number, source, self.name, at, copy, self.local.view.shape))
            self.unfilled -= prod(copy.shape)
        return None


class Routing:
    """A subscriber's mapping and options."""

    def __init__(self, key: str, names: Names, strict: bool, cast: bool) -> None:
        self._key, self._strict, self._cast = key, strict, cast
        #: The last writes, and all that they depend on.
        self._writes: list[Write] = []
        self._planned_for: object = None
        self._function = names if callable(names) else None
        self._places: dict[str, list[Place]] = {}
        if isinstance(names, Mapping):
            self._places = {name: places_of(name, target) for name, target in names.items()}
        elif names is not None and not callable(names):
            raise FerruleTypeError(f"names is a dict or a function, not {type(names).__name__}.")

    def writes(
        self, stored: dict[str, StoredEntry], destinations: dict[str, LocalArray]
    ) -> list[Write]:
        """The same list as last time, unless a side has changed in more than its values.

        Raises `MismatchError`, with all that is wrong.
        """
        firsts: dict[object, str] = {}
        forms = {
            name: (it.shape, it.region, it.format, firsts.setdefault(it.identity(), name))
            for name, it in destinations.items()
        }
        if (stored, forms) != self._planned_for:
            self._writes, self._planned_for = self._plan(stored, destinations), (stored, forms)
        return self._writes

    def check_values(self, ours: Iterable[str], stored: Container[str]) -> None:
        """For the entries that are no tensors."""
        if self._strict and (missing := [name for name in ours if name not in stored]):
            error = StateDictMismatchError(
                f"The state dict does not match {self._key!r}, and was left as it was. Missing "
                f"from the store: {listing(map(repr, missing))}. With strict=False they are kept."
            )
            error.missing, error.unexpected = [(name,) for name in missing], []
            raise error

    def _plan(
        self, stored: dict[str, StoredEntry], destinations: dict[str, LocalArray]
    ) -> list[Write]:
        fillings = {name: _Filling(name, local) for name, local in destinations.items()}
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
                source = select(place.source, entry.shape)
                at = select(place.at, filling.local.shape)
                if source is None or at is None or source.shape() != at.shape():
                    unlike.append(_shapes_differ(name, entry, place, filling.local, source, at))
                elif not self._can_hold(filling.local, entry.format):
                    unlike.append(_dtypes_differ(name, entry, place, filling.local))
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
        writes = [write for filling in kept.values() for write in filling.writes]
        self._check(kept, unused, unknown, twice + _shared_memory(writes, destinations))
        return writes

    def _can_hold(self, local: LocalArray, stored: Format) -> bool:
        if local.format.dtype == stored.dtype:
            return True
        if local.format.kind != TENSOR:
            return False
        return local.format.dtype == stored.other_dtype or (self._cast and _can_cast(local, stored))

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
    kept = {}
    for name, filling in fillings.items():
        last = complete.get(filling.local.identity(), filling)
        if last is filling:
            kept[name] = filling
        elif filling.writes and filling.sources() != last.sources():
            warnings.warn(
                f"The reader's {name!r} and {last.name!r} are tied, but are stored apart, so both "
                "get the values of the second. Untie them, or map one entry to None in names=.",
                NotLoadedWarning,
                stacklevel=1,
            )
    return kept


def _shared_memory(writes: list[Write], destinations: dict[str, LocalArray]) -> list[str]:
    """Overlaps between the reader's tensors, as far as contiguous ones show them."""
    views = ((write.memory(destinations).view, write.name) for write in writes)
    spans = sorted((v.device_index, v.address, v.nbytes, name) for v, name in views if v.contiguous)
    return [
        f"memory that {name!r} and {other!r} share"
        for (device, start, size, name), (next_device, next_start, _, other) in pairwise(spans)
        if device == next_device and next_start < start + size
    ]


def _can_cast(local: LocalArray, stored: Format) -> bool:
    is_tensor = local.format.kind == TENSOR
    return is_tensor and "float" in stored.dtype and bool(local.data.is_floating_point())


def _dtypes_differ(name: str, entry: StoredEntry, place: Place, local: LocalArray) -> str:
    advice = " (cast=True allows that)" if _can_cast(local, entry.format) else ""
    ours = f"the reader's {place.name!r} is {local.format.dtype}"
    return f"{name!r} is stored as {entry.format.dtype}, but {ours}{advice}"


def _shapes_differ(
    name: str,
    entry: StoredEntry,
    place: Place,
    local: LocalArray,
    source: Selection | None,
    at: Selection | None,
) -> str:
    if source is None:
        return f"{place} leaves {name!r}, of shape {entry.shape}"
    if at is None:
        return f"{place} leaves the reader's tensor, of shape {local.shape}"
    return (
        f"{name!r} gives shape {source.shape()}, but the reader's {place.name!r} takes {at.shape()}"
    )
