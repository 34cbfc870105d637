"""Shards that the caller describes, where there is no DTensor to do it."""

from __future__ import annotations

from collections.abc import Iterable
from operator import index
from typing import Any

from ferrule._errors import FerruleTypeError, FerruleValueError


def _sizes(name: str, values: Iterable[int]) -> tuple[int, ...]:
    try:
        return tuple(map(index, values))
    except TypeError:
        raise FerruleTypeError(
            f"A TensorSlice's {name} is one whole number for each dimension, not {values!r}."
        ) from None


class TensorSlice:
    """One block of a larger tensor.

    Args:
        offsets: The block's first index in each dimension.
        local_shape: The block's shape.
        global_shape: The whole tensor's shape.
        coordinates: Kept for the caller. The store does not use it.
        mesh_shape: Kept for the caller. The store does not use it.

    Raises:
        TypeError: A size is not a whole number.
        ValueError: The block leaves the tensor, or the numbers of dimensions differ.

    Example:
        lower_half = TensorSlice(offsets=(4, 0), local_shape=(4, 3), global_shape=(8, 3))
        store.get("weights", tensor_slice_spec=lower_half).get()
    """

    __slots__ = ("coordinates", "global_shape", "local_shape", "mesh_shape", "offsets")

    def __init__(
        self,
        offsets: Iterable[int],
        local_shape: Iterable[int],
        global_shape: Iterable[int],
        *,
        coordinates: Iterable[int] | None = (),
        mesh_shape: Iterable[int] | None = (),
    ) -> None:
        self.offsets = _sizes("offsets", offsets)
        self.local_shape = _sizes("local_shape", local_shape)
        self.global_shape = _sizes("global_shape", global_shape)
        self.coordinates = _sizes("coordinates", coordinates or ())
        self.mesh_shape = _sizes("mesh_shape", mesh_shape or ())
        if len({len(sizes) for sizes in self._fields()}) > 1:
            raise FerruleValueError(f"{self} needs the same number of dimensions in all three.")
        for dim, (start, count, length) in enumerate(zip(*self._fields(), strict=True)):
            if start < 0 or count < 0 or start + count > length:
                raise FerruleValueError(f"{self} leaves the tensor in dimension {dim}.")

    def _fields(self) -> tuple[tuple[int, ...], ...]:
        return self.offsets, self.local_shape, self.global_shape

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorSlice) and self._fields() == other._fields()

    def __hash__(self) -> int:
        return hash(self._fields())

    def __repr__(self) -> str:
        return "TensorSlice(offsets={}, local_shape={}, global_shape={})".format(*self._fields())


def check_slice(spec: object) -> None:
    if not isinstance(spec, TensorSlice):
        raise FerruleTypeError(f"A shard's place is a TensorSlice, not {spec!r}.")


class LocalShard:
    """A tensor or array that is one slice of a larger one. It goes wherever a DTensor does.

    Args:
        data: The slice's elements, of shape `spec.local_shape`.
        spec: Where they lie in the whole.

    Raises:
        TypeError: `spec` is not a `TensorSlice`.
    """

    __slots__ = ("data", "spec")

    def __init__(self, data: Any, spec: TensorSlice) -> None:
        check_slice(spec)
        self.data, self.spec = data, spec

    def __repr__(self) -> str:
        return f"LocalShard({type(self.data).__name__}, {self.spec})"
