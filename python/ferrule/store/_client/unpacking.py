"""A stored version, matched with what a reader asked for. Every check comes before any write."""

from __future__ import annotations

from pickle import loads
from typing import Any

from ferrule._errors import SerializationError
from ferrule.store._client.arrays import BYTES, TENSOR, LocalArray, is_array
from ferrule.store._client.packing import describe
from ferrule.store._client.table import SKELETON, StoredArray, read_tables
from ferrule.store._client.tree import Path, Placeholder, flatten, format_path, replace
from ferrule.store._errors import MismatchError, StateDictMismatchError, listing
from ferrule.store._protocol import Location, StoredPart
from ferrule.store._regions import Region, box, shape_of
from ferrule.store._slices import LocalShard, TensorSlice


class Fetch:
    """One array to read: into the caller's memory, or else into a new `value`."""

    __slots__ = ("format", "into", "path", "reads", "shape", "value")

    def __init__(
        self, path: Path, stored: StoredArray, region: Region | None, into: LocalArray | None
    ) -> None:
        self.path, self.format, self.into = path, stored.format, into
        self.shape = stored.shape if region is None else shape_of(region)
        self.reads = stored.reads(region)
        self.value: Any = None


class KeyRead:
    """One key of a get. Call `set_parts` and `match`, carry out `fetches`, then call `result`."""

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
        self.destinations: dict[Path, LocalArray] = {}
        if target is not None and spec is not None:
            self.destinations[()] = describe(key, (), LocalShard(target, spec), True, None)
        elif isinstance(target, (dict, list, tuple)):
            self._leaves = flatten(target)
            meshes: dict[int, Any] = {}
            for path, leaf in self._leaves.items():
                if is_array(leaf):
                    self.destinations[path] = describe(key, path, leaf, True, meshes)
        elif target is not None:
            self.destinations[()] = describe(key, (), target, True, None)
        #: Of the version's parts.
        self.locations: list[Location] = []
        self._arrays: dict[int, StoredArray] = {}
        self.skeleton: StoredArray | None = None
        self.fetches: list[Fetch] = []
        #: Paths whose array is tied to an earlier one, which alone is fetched.
        self._aliases: dict[Path, Fetch] = {}
        self._tree: Any = None
        self._values: dict[Path, Any] = {}

    def set_parts(self, parts: list[StoredPart]) -> None:
        self.locations = [part.location for part in parts]
        self._arrays = read_tables(parts)
        self.skeleton = self._arrays.pop(SKELETON, None)

    def match(self, pickled: Any) -> None:
        """Fills `fetches`. `pickled` is the skeleton's bytes, if there is one."""
        self._tree = Placeholder if pickled is None else self._unpickle(pickled)
        if self._must_be_dict and not isinstance(self._tree, dict):
            raise MismatchError(f"{self.key!r} is not a state dict. Fetch it with get().")
        if pickled is None and (self._target is None or () in self.destinations):
            self.fetches.append(self._fetch((), self._arrays[0], self.destinations.get(())))
        elif self._spec is not None or () in self.destinations:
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
        tied: dict[Any, Fetch] = {}
        for path, leaf in leaves.items():
            number += leaf is Placeholder
            local = self.destinations.get(path)
            if in_place and path not in self._leaves:
                continue
            if leaf is Placeholder:
                fetch = self._fetch(path, self._arrays.pop(number), local)
                if not fetch.reads:
                    tied[path,] = fetch
                elif local is not None:
                    # As in load_state_dict, the last value for one destination stays.
                    tied[local.identity()] = fetch
                else:
                    first = tied.setdefault((*fetch.format, fetch.shape, *fetch.reads), fetch)
                    if first is not fetch:
                        self._aliases[path] = first
            elif local is not None:
                raise MismatchError(
                    f"{self._name(path)} is a {type(leaf).__name__}, but the destination is an "
                    f"array of {local.format.dtype} with shape {local.shape}."
                )
            elif in_place:
                self._values[path] = leaf
        self.fetches = list(tied.values())

    def _check_keys(self, leaves: dict[Path, Any]) -> None:
        if () in leaves:
            kind = "tensor or array" if self._tree is Placeholder else type(self._tree).__name__
            raise MismatchError(f"{self.key!r} is one {kind}, and cannot fill a state dict.")
        if self._strict and leaves.keys() != self._leaves.keys():
            missing = [path for path in self._leaves if path not in leaves]
            unexpected = [path for path in leaves if path not in self._leaves]
            sides = ("Missing from the store", missing), ("Only in the store", unexpected)
            error = StateDictMismatchError(
                f"The state dict does not match {self.key!r}, and was left as it was. "
                + "".join(f"{side}: {listing(map(format_path, p))}. " for side, p in sides if p)
                + "With strict=False, the keys that both have are filled."
            )
            error.missing, error.unexpected = missing, unexpected
            raise error

    def _name(self, path: Path) -> str:
        return f"{format_path(path)} of {self.key!r}" if path else repr(self.key)

    def _fetch(self, path: Path, stored: StoredArray, local: LocalArray | None) -> Fetch:
        kind, dtype = stored.format.kind, stored.format.dtype
        if local is None:
            spec = self._spec
            if spec is not None and spec.global_shape != stored.shape:
                raise MismatchError(f"{self.key!r} has shape {stored.shape}, unlike {spec}.")
            return Fetch(path, stored, box(spec.offsets, spec.local_shape) if spec else None, None)
        # A writer that gave transfer_dtype has asked for the cast, there and back (invariant 5).
        restored = (
            kind == local.format.kind == TENSOR and local.format.dtype == stored.format.other_dtype
        )
        if local.shape != stored.shape or not (local.format.dtype == dtype or restored):
            raise MismatchError(
                f"{self._name(path)} is {dtype} with shape {stored.shape}, but the destination is "
                f"{local.format.dtype} with shape {local.shape}. Nothing is cast or reshaped, and "
                "nothing was changed."
            )
        return Fetch(path, stored, local.region, local)

    def result(self) -> Any:
        values = self._values
        for fetch in self.fetches:
            if fetch.value is not None:
                is_bytes = fetch.format.kind == BYTES[bytes]
                values[fetch.path] = bytes(fetch.value) if is_bytes else fetch.value
        for path, fetch in self._aliases.items():
            values[path] = values[fetch.path]
        tree = self._tree if self._target is None else self._target
        return replace(tree, values, True) if values else tree
