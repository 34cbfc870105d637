"""Named dimensions, and what every mesh does with them."""

from __future__ import annotations

import builtins
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod
from typing import Any, Generic, TypeVar

from ferrule._errors import (
    FerruleTypeError,
    FerruleValueError,
    NoSuchDimensionError,
    OutOfRangeError,
)

R = TypeVar("R")
M = TypeVar("M", bound="Mesh")


def _whole(value: Any, what: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise FerruleTypeError(f"{what} must be a whole number, not {value!r}.")
    return int(value.__index__())


class Extent(Mapping[str, int]):
    """Dimensions in order, each with its size. Ranks count through them, the last fastest.

    Args:
        labels: The name of each dimension.
        sizes: The size of each, from 1 up.

    Raises:
        TypeError: A name is no string, or a size is no whole number.
        ValueError: A size is below 1, or a name is repeated.
    """

    __slots__ = ("labels", "sizes")

    def __init__(self, labels: Iterable[str], sizes: Iterable[int]) -> None:
        self.labels = tuple(labels)
        self.sizes = tuple(_whole(size, "The size of a dimension") for size in sizes)
        for label, size in zip(self.labels, self.sizes, strict=True):
            if not isinstance(label, str) or not label:
                raise FerruleTypeError(f"A dimension is named by a string, not by {label!r}.")
            if size < 1:
                raise FerruleValueError(f"Dimension {label!r} has size {size}; use 1 or more.")
            if self.labels.count(label) > 1:
                raise FerruleValueError(f"Two dimensions would be named {label!r}. Rename one.")

    @property
    def nelements(self) -> int:
        """The number of ranks."""
        return prod(self.sizes)

    def axis(self, label: str) -> int:
        """The position of a dimension among the others.

        Args:
            label: The dimension's name.

        Returns:
            Its index, from 0.

        Raises:
            KeyError: There is no such dimension.
        """
        if label not in self.labels:
            raise NoSuchDimensionError(f"There is no dimension {label!r} in {self}.")
        return self.labels.index(label)

    def __getitem__(self, label: str) -> int:
        return self.sizes[self.axis(label)]

    def __iter__(self) -> Iterator[str]:
        return iter(self.labels)

    def __len__(self) -> int:
        return len(self.labels)

    def __hash__(self) -> int:
        return hash(frozenset(self.items()))

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return Extent, (self.labels, self.sizes)


#: The extent of a mesh of one.
NO_DIMENSIONS = Extent((), ())


class Point(Mapping[str, int]):
    """A place in an extent: `point.rank`, or `point["gpus"]` along one dimension.

    Args:
        rank: The place, counted through all the dimensions.
        extent: The dimensions.
    """

    __slots__ = ("extent", "rank")

    def __init__(self, rank: int, extent: Extent) -> None:
        self.rank, self.extent = rank, extent

    def size(self, label: str) -> int:
        """The extent's size along one dimension.

        Args:
            label: The dimension's name.

        Returns:
            Its size.

        Raises:
            KeyError: There is no such dimension.
        """
        return self.extent[label]

    def __getitem__(self, label: str) -> int:
        axis, sizes = self.extent.axis(label), self.extent.sizes
        return self.rank // prod(sizes[axis + 1 :]) % sizes[axis]

    def __iter__(self) -> Iterator[str]:
        return iter(self.extent)

    def __len__(self) -> int:
        return len(self.extent)

    def __hash__(self) -> int:
        return hash(frozenset(self.items()))

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{k!r}: {self[k]}/{n}" for k, n in self.extent.items()) + "}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Point, (self.rank, self.extent)


def _choose(label: str, size: int, choice: Any) -> int | range:
    if isinstance(choice, range):
        chosen = choice
        if chosen and not (0 <= chosen[0] < size and 0 <= chosen[-1] < size):
            raise OutOfRangeError(f"{label}={choice} leaves a dimension of size {size}.")
    elif isinstance(choice, slice):
        try:
            chosen = range(size)[choice]
        except (TypeError, ValueError) as error:
            raise FerruleValueError(f"{label}={choice} is no valid slice: {error}.") from None
    else:
        index = _whole(choice, f"{label}=, unless a slice or a range,")
        if not -size <= index < size:
            raise OutOfRangeError(f"{label}={index} is outside a dimension of size {size}.")
        return index % size
    if not chosen:
        raise OutOfRangeError(f"{label}={choice} selects nothing of a dimension of size {size}.")
    return chosen


class Mesh:
    """Members laid out in an extent. Reshaping gives a new view of the same members."""

    _extent: Extent
    _members: Sequence[Any]

    def _view(self: M, extent: Extent, members: Sequence[Any]) -> M:
        """A mesh of the same kind with these members."""
        raise NotImplementedError

    @property
    def extent(self) -> Extent:
        """The dimensions and their sizes."""
        return self._extent

    @property
    def sizes(self) -> dict[str, int]:
        """The size of each dimension, in order."""
        return dict(self._extent)

    def size(self, dim: str | Sequence[str] | None = None) -> int:
        """The number of members, or the size along one dimension or several.

        Args:
            dim: A dimension's name, several names, or `None` for all.

        Returns:
            The product of their sizes.

        Raises:
            KeyError: There is no such dimension.
        """
        if dim is None:
            return len(self._members)
        return prod(self._extent[label] for label in ([dim] if isinstance(dim, str) else dim))

    def __len__(self) -> int:
        return len(self._members)

    def slice(self: M, **dims: int | builtins.slice | range) -> M:
        """A part of the mesh. An index removes its dimension; a slice or a range keeps it.

        Args:
            **dims: What to take along each dimension. Those not named are taken whole.

        Returns:
            A mesh of the chosen members.

        Raises:
            KeyError: There is no such dimension.
            IndexError: An index is out of range, or nothing is selected.

        Example:
            first_host = trainers.slice(hosts=0)
            two_of_each = trainers.slice(gpus=slice(0, 2))
        """
        for label in dims:
            self._extent.axis(label)
        ranks, kept = [0], {}
        for label, size in zip(self._extent.labels, self._extent.sizes, strict=True):
            chosen = _choose(label, size, dims[label]) if label in dims else range(size)
            if isinstance(chosen, int):
                chosen = range(chosen, chosen + 1)
            else:
                kept[label] = len(chosen)
            ranks = [rank * size + index for rank in ranks for index in chosen]
        return self._view(Extent(kept, kept.values()), [self._members[rank] for rank in ranks])

    def split(self: M, **dims: Sequence[str] | int) -> M:
        """`split(gpus=("dp", "tp"), tp=2)` makes two dimensions of one; one size is implied.

        Args:
            **dims: For an existing dimension, the names that replace it. For a new one, its size.

        Returns:
            A mesh of the same members, in the same order.

        Raises:
            KeyError: There is no such dimension.
            ValueError: The sizes are too few, or do not multiply to the old size.
        """
        splits = {k: tuple(v) for k, v in dims.items() if isinstance(v, (tuple, list))}
        given = {k: _whole(v, f"The size {k}=") for k, v in dims.items() if k not in splits}
        for label in splits:
            self._extent.axis(label)
        if unused := set(given).difference(*splits.values()):
            raise FerruleValueError(f"No split makes a dimension {min(unused)!r} to give a size.")
        labels: list[str] = []
        sizes: list[int] = []
        for label, size in self._extent.items():
            names = splits.get(label, (label,))
            stated = {name: given[name] for name in names if name in given and label in splits}
            known, open_names = prod(stated.values()), len(names) - len(stated)
            if open_names > 1:
                raise FerruleValueError(f"To split {label!r}, give all sizes of {names} but one.")
            if known < 1 or size % known or (not open_names and known != size):
                raise FerruleValueError(f"{label!r} has size {size}, which {stated} cannot make.")
            labels += names
            sizes += [stated.get(name, size // known) for name in names]
        return self._view(Extent(labels, sizes), self._members)

    def flatten(self: M, name: str) -> M:
        """The same members along one dimension.

        Args:
            name: That dimension's name.

        Returns:
            A mesh of the same members, in the same order.
        """
        return self._view(Extent([name], [len(self._members)]), self._members)

    def rename(self: M, **names: str) -> M:
        """The same members, with dimensions renamed as in `rename(gpus="tp")`.

        Args:
            **names: The new name of each dimension that changes.

        Returns:
            A mesh of the same members, in the same order.

        Raises:
            KeyError: There is no such dimension.
            ValueError: Two dimensions would have one name.
        """
        for label in names:
            self._extent.axis(label)
        labels = [names.get(label, label) for label in self._extent.labels]
        return self._view(Extent(labels, self._extent.sizes), self._members)


class ValueMesh(Mesh, Generic[R]):
    """One value for each member of a mesh. Iterating gives `(point, value)` pairs.

    Args:
        extent: The mesh's dimensions.
        values: The values, in rank order.
    """

    _members: Sequence[R]

    def __init__(self, extent: Extent, values: Sequence[R]) -> None:
        self._extent, self._members = extent, values

    def _view(self, extent: Extent, members: Sequence[R]) -> ValueMesh[R]:
        return type(self)(extent, members)

    def item(self, **coords: int) -> R:
        """The value at a point.

        Args:
            **coords: An index along each dimension. Dimensions of size 1 need none.

        Returns:
            That member's value.

        Raises:
            KeyError: A dimension is unknown, or lacks its index.
            IndexError: An index is out of range.
        """
        part = self.slice(**coords)
        if len(part) != 1:
            raise NoSuchDimensionError(f"item() needs a coordinate for each of {part.extent}.")
        return part._members[0]

    def get(self, rank: int) -> R:
        """The value of one rank.

        Args:
            rank: The member's place, counted through all the dimensions.

        Returns:
            That member's value.

        Raises:
            IndexError: There is no such rank.
        """
        return self.flatten("rank").item(rank=rank)

    def items(self) -> list[tuple[Point, R]]:
        """Each point with its value.

        Returns:
            A `(point, value)` pair for each member, in rank order.
        """
        return [(Point(rank, self._extent), value) for rank, value in enumerate(self._members)]

    def values(self) -> list[R]:
        """The values alone.

        Returns:
            A new list, in rank order.
        """
        return list(self._members)

    def __iter__(self) -> Iterator[tuple[Point, R]]:
        return iter(self.items())

    def __repr__(self) -> str:
        return f"ValueMesh({self._extent}, {self.values()!r})"
