"""A stored version, matched with what a reader asked for. Every check comes before any write."""

from __future__ import annotations

from _pickle import loads

from ferrule.actor import SerializationError
from ferrule.store._arrays import BYTES, TENSOR, is_array
from ferrule.store._errors import MismatchError, StateDictMismatchError, listing
from ferrule.store._packing import SKELETON, describe
from ferrule.store._plan import box, plan, shape_of, whole
from ferrule.store._slices import LocalShard
from ferrule.store._tree import Slot, flatten, replace, spell

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, TypeAlias

    from ferrule.store._arrays import Form, Local
    from ferrule.store._plan import Copy, Region, Shape
    from ferrule.store._pool import Location
    from ferrule.store._slices import TensorSlice
    from ferrule.store._tree import Path

    #: Where a packed block is, its offset from there, its shape, and what to take: `None` is all.
    Read: TypeAlias = tuple[Location, int, Shape, Copy | None]


class Stored:
    """One array of a version."""

    __slots__ = ("form", "pieces", "shape")

    def __init__(self, form: Form, shape: Shape) -> None:
        self.form, self.shape = form, shape
        self.pieces: list[tuple[Location, int, Region | None]] = []

    def reads(self, wanted: Region | None) -> list[Read]:
        """What a reader of this region must fetch, and nothing more (invariant 3)."""
        if 0 in self.shape:
            return []
        if wanted is None and self.pieces[0][2] is None:
            return [(*self.pieces[0][:2], self.shape, None)]
        everything = whole(self.shape)
        return [
            (place, offset, shape_of(held or everything), copy)
            for place, offset, held in self.pieces
            for copy in plan(held or everything, wanted or everything)
        ]


class Wanted:
    """One array to fetch: into `local` if there is one, and else into new memory."""

    __slots__ = ("form", "local", "paths", "reads", "shape", "value")

    def __init__(self, path: Path, stored: Stored, region: Region | None, local: Local | None):
        self.paths, self.form, self.local = [path], stored.form, local
        self.shape = stored.shape if region is None else shape_of(region)
        self.reads = stored.reads(region)
        self.value: Any = None


class Request:
    """One key of a get."""

    def __init__(
        self,
        key: str,
        target: Any = None,
        spec: TensorSlice | None = None,
        strict: bool = True,
        must_be_dict: bool = False,
    ) -> None:
        self.key, self._target, self._spec = key, target, spec
        self._strict, self._must_be_dict = strict, must_be_dict
        self._leaves: dict[Path, Any] = {}
        self.locals: dict[Path, Local] = {}
        if target is not None and spec is not None:
            self.locals[()] = describe(key, (), LocalShard(target, spec), True, None)
        elif isinstance(target, (dict, list, tuple)):
            self._leaves = flatten(target)
            meshes: dict[int, Any] = {}
            for path, leaf in self._leaves.items():
                if is_array(leaf):
                    self.locals[path] = describe(key, path, leaf, True, meshes)
        elif target is not None:
            self.locals[()] = describe(key, (), target, True, None)
        self._arrays: dict[int, Stored] = {}
        self.skeleton: Stored | None = None
        self.wanted: list[Wanted] = []
        self._tree: Any = None
        self._values: dict[Path, Any] = {}

    def learn(self, parts: list[tuple[Location, bytes]]) -> None:
        arrays = self._arrays
        for place, table in parts:
            for number, form, shape, offset, region in loads(table):
                stored = arrays.get(number)
                if stored is None:
                    stored = arrays[number] = Stored(form, shape)
                stored.pieces.append((place, offset, region))
        self.skeleton = arrays.pop(SKELETON, None)

    def match(self, pickled: Any) -> None:
        """Fills `wanted`. `pickled` is the skeleton's bytes, if there is one."""
        self._tree = Slot if pickled is None else self._unpickle(pickled)
        if self._must_be_dict and not isinstance(self._tree, dict):
            raise MismatchError(f"{self.key!r} is not a state dict. Fetch it with get().")
        if pickled is None and (self._target is None or () in self.locals):
            self.wanted.append(self._want((), self._arrays[0], self.locals.get(())))
        elif self._spec is not None or () in self.locals:
            raise MismatchError(
                f"{self.key!r} is a {type(self._tree).__name__}, not a dense tensor or array, so "
                "it can be neither sliced nor read into one. Fetch it with get(key)."
            )
        elif self._arrays or self._target is not None:
            self._match_tree()

    def _unpickle(self, pickled: Any) -> Any:
        try:
            return loads(pickled)
        except Exception as error:
            raise SerializationError(f"Cannot unpickle {self.key!r}: {error!r}") from error

    def _match_tree(self) -> None:
        leaves, in_place = flatten(self._tree), self._target is not None
        if in_place:
            self._check_keys(leaves)
        number = -1
        tied: dict[Any, Wanted] = {}
        for path, leaf in leaves.items():
            number += leaf is Slot
            local = self.locals.get(path)
            if in_place and path not in self._leaves:
                continue
            if leaf is Slot:
                wanted = self._want(path, self._arrays[number], local)
                if not wanted.reads:
                    tied[path,] = wanted
                elif local is not None:
                    # As in load_state_dict, the last value for one destination stays.
                    tied[local.identity()] = wanted
                else:
                    first = tied.setdefault((wanted.form, wanted.shape, *wanted.reads), wanted)
                    if first is not wanted:
                        first.paths.append(path)
            elif local is not None:
                raise MismatchError(
                    f"{self._name(path)} is a {type(leaf).__name__}, but the destination is an "
                    f"array of {local.form[1]} with shape {local.shape}."
                )
            elif in_place:
                self._values[path] = leaf
        self.wanted = list(tied.values())

    def _check_keys(self, leaves: dict[Path, Any]) -> None:
        if () in leaves:
            kind = "tensor or array" if self._tree is Slot else type(self._tree).__name__
            raise MismatchError(f"{self.key!r} is one {kind}, and cannot fill a state dict.")
        if self._strict and leaves.keys() != self._leaves.keys():
            missing = [path for path in self._leaves if path not in leaves]
            unexpected = [path for path in leaves if path not in self._leaves]
            sides = ("Missing from the store", missing), ("Only in the store", unexpected)
            error = StateDictMismatchError(
                f"The state dict does not match {self.key!r}, and was left as it was. "
                + "".join(f"{side}: {listing(map(spell, p))}. " for side, p in sides if p)
                + "With strict=False, the keys that both have are filled."
            )
            error.missing, error.unexpected = missing, unexpected
            raise error

    def _name(self, path: Path) -> str:
        return f"{spell(path)} of {self.key!r}" if path else repr(self.key)

    def _want(self, path: Path, stored: Stored, local: Local | None) -> Wanted:
        kind, dtype, _, original = stored.form
        if local is None:
            spec = self._spec
            if spec is not None and spec.global_shape != stored.shape:
                raise MismatchError(f"{self.key!r} has shape {stored.shape}, unlike {spec}.")
            return Wanted(path, stored, box(spec.offsets, spec.local_shape) if spec else None, None)
        # A writer that gave transfer_dtype has asked for the cast, there and back (invariant 5).
        restored = kind == local.form[0] == TENSOR and local.form[1] == original
        if local.shape != stored.shape or not (local.form[1] == dtype or restored):
            raise MismatchError(
                f"{self._name(path)} is {dtype} with shape {stored.shape}, but the destination is "
                f"{local.form[1]} with shape {local.shape}. Nothing is cast or reshaped, and "
                "nothing was changed."
            )
        return Wanted(path, stored, local.region, local)

    def result(self) -> Any:
        values = self._values
        for wanted in self.wanted:
            if wanted.value is not None:
                value = bytes(wanted.value) if wanted.form[0] == BYTES[bytes] else wanted.value
                for path in wanted.paths:
                    values[path] = value
        tree = self._tree if self._target is None else self._target
        return replace(tree, values, True) if values else tree
