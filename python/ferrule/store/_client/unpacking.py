"""A stored version, matched with what a reader asked for. Every check comes before any write."""

from __future__ import annotations

import sys
import warnings
from hashlib import sha256
from pickle import loads
from typing import Any

from ferrule._errors import FerruleValueError, SerializationError
from ferrule._native.tensor import is_tensor
from ferrule._torch import tensors
from ferrule.store._client.arrays import TENSOR, LocalArray, as_value, is_array
from ferrule.store._client.filling import (
    PASS_THE_MODULE,
    extra_state_root,
    fill,
    holds_own_state,
    is_module,
    load_into,
    reaches_aliases,
    summary,
)
from ferrule.store._client.packing import describe
from ferrule.store._client.table import SKELETON, StoredArray, read_tables
from ferrule.store._client.tree import (
    Path,
    Placeholder,
    along,
    assign,
    find_arrays,
    flatten,
    format_path,
)
from ferrule.store._errors import (
    MismatchError,
    NotLoadedWarning,
    StateDictMismatchError,
    StoreError,
    listing,
)
from ferrule.store._protocol import HeldPart, Location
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
        """`target` is the caller's destination: a tensor, an array, a tree of them or a module."""
        self._module = None
        if must_be_dict and is_module(target):
            self._module, target = target, target.state_dict()
        self.key, self.target, self._spec = key, target, spec
        self._strict, self._must_be_dict = strict, must_be_dict
        #: The entries of the target.
        self._leaves: dict[Path, Any] = {}
        #: Those that are blocks of elements, and those that are tensors of any other kind.
        self.destinations: dict[Path, LocalArray] = {}
        self.opaque: dict[Path, Any] = {}
        #: The tensors of the target that only torch can write to.
        self.by_torch: list[Any] = []
        #: Whether `result` has torch copy values, which may take long.
        self.needs_torch = self._module is not None
        #: Whether a lone array needs no planning: it is wanted whole, in new memory or in `into`.
        self.is_plain = spec is None and not must_be_dict
        self.into: LocalArray | None = None
        if target is not None:
            self._describe_target()

    def _describe_target(self) -> None:
        key, target = self.key, self.target
        if self._spec is not None:
            self.destinations[()] = describe(key, (), LocalShard(target, self._spec), True, None)
        elif isinstance(target, (dict, list, tuple)):
            self._leaves = flatten(target)
            meshes: dict[int, Any] = {}
            for path, leaf in self._leaves.items():
                if is_array(leaf):
                    self.destinations[path] = describe(key, path, leaf, True, meshes)
                elif is_tensor(leaf):
                    self.opaque[path] = leaf
        elif is_tensor(target) and not is_array(target):
            self.opaque[()] = self._leaves[()] = target
        else:
            self.destinations[()] = describe(key, (), target, True, None)
        for local in self.destinations.values():
            if not local.direct:
                self.by_torch.append(local.data)
            if local.wrapper is not None:
                self.needs_torch = True
        into = self.into = self.destinations.get(())
        if not (into and into.direct and into.region is into.outer is into.wrapper is None):
            self.is_plain = False
        for path, tensor in self.opaque.items():
            self.by_torch.append(tensor)
            self.needs_torch = True
            if tensor.is_meta:
                raise FerruleValueError(
                    f"The destination of {self._name(path)} is a meta tensor, which has no memory."
                )

    def set_parts(self, parts: list[HeldPart]) -> None:
        #: Of the version's parts.
        self.locations = [Location(*place) for place, _ in parts]
        self._arrays = read_tables(parts)
        self.skeleton = self._arrays.pop(SKELETON, None)
        self._tree: Any = None
        self.fetches: list[Fetch] = []
        #: Paths whose array is tied to an earlier one, which alone is fetched.
        self._aliases: dict[Path, Fetch] = {}
        #: What goes at each path of the result, unless that path is in `opaque`, which it fills.
        self._values: dict[Path, Any] = {}
        #: The `_extra_state`s that are replaced whole, since they differ from the target's.
        self._replaced: set[Path] = set()

    def match(self, pickled: bytearray | None) -> None:
        """Fills `fetches`. `pickled` is the skeleton's bytes, if there is one."""
        self._tree = Placeholder if pickled is None else unpickle(self.key, self.skeleton, pickled)
        if self._must_be_dict and not isinstance(self._tree, dict):
            raise MismatchError(f"{self.key!r} is not a state dict. Fetch it with get().")
        if pickled is None and (self.target is None or () in self.destinations):
            self.fetches.append(self._fetch((), self._arrays[0], self.destinations.get(())))
        elif self._spec is not None or () in self.destinations:
            raise MismatchError(
                f"{self.key!r} is a {type(self._tree).__name__}, not a dense tensor or array, so "
                "it can be neither sliced nor read into one. Fetch it with get(key)."
            )
        elif self.target is not None:
            self._match_target()
        elif self._arrays:
            paths = enumerate(find_arrays(self._tree))
            self._plan({path: self._arrays.pop(number) for number, path in paths})

    def _match_target(self) -> None:
        # The stored entries, with a `StoredArray` for each placeholder.
        stored = {(): self._tree} if () in self.opaque else flatten(self._tree)
        paths = [path for path, leaf in stored.items() if leaf is Placeholder]
        stored.update({path: self._arrays.pop(number) for number, path in enumerate(paths)})
        wanted = self._match_extra_state(stored)
        self._check_keys(stored)
        for path, leaf in stored.items():
            if path not in self._leaves:
                continue
            if self.opaque and path in self.opaque:
                self._check_opaque(path, leaf)
            if type(leaf) is StoredArray:
                wanted[path] = leaf
            elif local := self.destinations.get(path):
                raise MismatchError(
                    f"{self._name(path)} is a {type(leaf).__name__}, but the destination is an "
                    f"array of {local.format.dtype} with shape {local.shape}."
                )
            else:
                self._values[path] = leaf
                mine = self._leaves[path]
                if path not in self.opaque and self._cannot_fill(mine, leaf):
                    self._warn(
                        f"{self._name(path)} takes the place of the {type(mine).__name__} in the "
                        "dict, which is not filled. To fill it, put and get its state_dict(), or "
                        "hold its tensors in a dict, a list or a tuple."
                    )
        self._plan(wanted)

    def _cannot_fill(self, mine: Any, stored: Any) -> bool:
        """Whether `mine` has arrays that stay stale when `stored` replaces it."""
        if self._module is not None or _can_fill_array(mine, stored):
            return False
        return _is_ndarray(mine) or holds_own_state(mine)

    def _plan(self, wanted: dict[Path, StoredArray]) -> None:
        """Makes one fetch for each array, or for each set of tied arrays."""
        fetches: dict[Any, Fetch] = {}
        while wanted:
            # Each is dropped as it is used, which keeps down the garbage collector's work.
            path, stored = wanted.popitem()
            local = self.destinations.get(path)
            fetch = self._fetch(path, stored, local)
            if not fetch.reads:
                fetches[path,] = fetch
            elif local is not None:
                # As in load_state_dict, the last value for one destination stays.
                fetches.setdefault(local.identity(), fetch)
            else:
                first = fetches.setdefault((*fetch.format, fetch.shape, *fetch.reads), fetch)
                if first is not fetch:
                    self._aliases[path] = first
        self.fetches = list(reversed(fetches.values()))

    def _match_extra_state(self, stored: dict[Path, Any]) -> dict[Path, StoredArray]:
        """An `_extra_state` may have any form, so it is replaced if it cannot be filled.

        Each such one leaves both sides' entries. Returns the arrays that must be fetched for them.
        """
        ours = _by_extra_state(self._leaves)
        wanted: dict[Path, StoredArray] = {}
        for root, paths in (_by_extra_state(stored) if ours else {}).items():
            if root not in ours:
                continue
            if self._in_module_state(root) and not all(_is_nothing(stored[p]) for p in paths):
                self._warn(
                    f"{self._name(root)} is put into the state dict, but a module takes its extra "
                    f"state only from load_state_dict(). {PASS_THE_MODULE}"
                )
            if paths == ours[root] and all(self._fits(path, stored[path]) for path in paths):
                continue
            for path in ours[root]:
                del self._leaves[path]
                self.destinations.pop(path, None)
                self.opaque.pop(path, None)
            for path in paths:
                if type(leaf := stored.pop(path)) is StoredArray:
                    wanted[path] = leaf
            self._replaced.add(root)
        return wanted

    def _fits(self, path: Path, leaf: Any) -> bool:
        local = self.destinations.get(path)
        if local is None:
            return path not in self.opaque
        return type(leaf) is StoredArray and _can_fill(leaf, local.format.dtype, local.shape)

    def _check_keys(self, stored: dict[Path, Any]) -> None:
        if () in stored and () not in self.opaque:
            kind = "tensor or array" if self._tree is Placeholder else type(self._tree).__name__
            raise MismatchError(f"{self.key!r} is one {kind}, and cannot fill a state dict.")
        if stored.keys() == self._leaves.keys():
            return
        missing = [path for path in self._leaves if path not in stored]
        unexpected = [path for path in stored if path not in self._leaves]
        sides = [("Missing from the store", missing), ("Only in the store", unexpected)]
        if self._strict:
            error = StateDictMismatchError(
                f"The state dict does not match {self.key!r}, and was left as it was. "
                + "".join(f"{side}: {listing(map(format_path, p))}. " for side, p in sides if p)
                + "With strict=False, the keys that both have are filled."
            )
            error.missing, error.unexpected = missing, unexpected
            raise error
        expected = [*self.destinations, *self.opaque] or list(self._leaves)
        if expected and not any(path in stored for path in expected):
            self._warn(
                f"No tensor of the state dict was filled from {self.key!r}, since their names "
                "differ. "
                + "".join(f"{side}: {listing(map(format_path, p), 3)}. " for side, p in sides if p)
                + "Look for a prefix such as `_orig_mod.` or `module.` on one side."
            )

    def _check_opaque(self, path: Path, leaf: Any) -> None:
        destination, name = self.opaque[path], self._name(path)
        dtype, shape, layout = ours = summary(destination)
        if type(leaf) is StoredArray:
            theirs = f"dense {leaf.format.dtype} with shape {leaf.shape}"
            fits = tensors.is_wrapper(destination) and leaf.format.kind == TENSOR
            fits = fits and _can_fill(leaf, dtype, shape)
        elif is_tensor(leaf):
            theirs, fits = "{2} {0} with shape {1}".format(*summary(leaf)), summary(leaf) == ours
        else:
            theirs, fits = f"a {type(leaf).__name__}", False
        if not fits:
            raise MismatchError(
                f"{name} is {theirs}, but the destination is a {type(destination).__name__}, "
                f"{layout} {dtype} with shape {shape}. Nothing was changed."
            )
        if self._module is not None:
            del self.opaque[path]  # The module's own load_state_dict takes it.
        elif path and not reaches_aliases(destination, leaf):
            why = "is quantised" if destination.is_quantized else "has another sparsity pattern"
            if self._in_module_state(path):
                raise MismatchError(
                    f"{name} {why}, so filling the state dict would leave the module as it is. "
                    f"Nothing was changed. {PASS_THE_MODULE}"
                )
            self._warn(
                f"{name} {why}. The destination is filled, but if it came from a module's "
                f"state_dict(), that module is not. {PASS_THE_MODULE}"
            )

    def _in_module_state(self, path: Path) -> bool:
        """Whether the entry is in a module's `state_dict()`, of a module that is not at hand."""
        containers = along(self.target, path[:-1])
        return self._module is None and any(hasattr(node, "_metadata") for node in containers)

    def _warn(self, message: str) -> None:
        # The caller's frame may be on another thread, so no stack level would find it.
        warnings.warn(message, NotLoadedWarning, stacklevel=1)

    def _name(self, path: Path) -> str:
        return f"{format_path(path)} of {self.key!r}" if path else repr(self.key)

    def _fetch(self, path: Path, stored: StoredArray, local: LocalArray | None) -> Fetch:
        if local is None:
            spec = self._spec
            if spec is not None and spec.global_shape != stored.shape:
                raise MismatchError(f"{self.key!r} has shape {stored.shape}, unlike {spec}.")
            return Fetch(path, stored, box(spec.offsets, spec.local_shape) if spec else None, None)
        only_same = local.format.kind != TENSOR and local.format.dtype != stored.format.dtype
        if only_same or not _can_fill(stored, local.format.dtype, local.shape):
            raise MismatchError(
                f"{self._name(path)} is {stored.format.dtype} with shape {stored.shape}, but the "
                f"destination is {local.format.dtype} with shape {local.shape}. Nothing is cast "
                "or reshaped, and nothing was changed."
            )
        return Fetch(path, stored, local.region, local)

    def result(self) -> Any:
        values = self._values
        for fetch in self.fetches:
            if fetch.value is not None:
                values[fetch.path] = as_value(fetch.format, fetch.value)
            elif fetch.into is not None and fetch.into.wrapper is not None:
                fill(self._name(fetch.path), fetch.into.wrapper, fetch.into.data)
        for path, fetch in self._aliases.items():
            values[path] = values[fetch.path]
        if self.target is None:
            return assign(self._tree, values) if values else self._tree
        for path, destination in self.opaque.items():
            if path in values:
                fill(self._name(path), destination, values.pop(path))
        if self._replaced:
            self._gather_extra_state()
        for path in list(values):
            if _can_fill_array(self._leaves.get(path), values[path]):
                self._leaves[path][...] = values.pop(path)
        result = assign(self.target, values) if values else self.target
        if self._module is not None:
            load_into(self.key, self._module, result)
        return result

    def _gather_extra_state(self) -> None:
        """Turns the arrays that were fetched for each replaced `_extra_state` into one value."""
        values = self._values
        inner = [path for path in values if extra_state_root(path) in self._replaced]
        tree = assign(self._tree, {path: values.pop(path) for path in inner})
        for root in self._replaced:
            *_, values[root] = along(tree, root)


def unpickle(key: str, skeleton: StoredArray | None, pickled: bytearray) -> Any:
    assert skeleton is not None
    if sha256(pickled).digest() != skeleton.format.digest:
        raise StoreError(
            f"The pickled part of {key!r} is not what its writer stored, so it was not "
            "unpickled. It was changed on the network or in the volume. Put it again, and on "
            "a network that you do not trust, turn on the setting tcp_encrypt."
        )
    try:
        return loads(pickled)
    except Exception as error:
        raise SerializationError(f"Cannot unpickle {key!r}: {error!r}") from error


def _can_fill(stored: StoredArray, dtype: str, shape: tuple[int, ...] | None) -> bool:
    # A writer that gave transfer_dtype has asked for the cast, there and back (invariant 5).
    return shape == stored.shape and dtype in (stored.format.dtype, stored.format.other_dtype)


def _by_extra_state(leaves: dict[Path, Any]) -> dict[Path, list[Path]]:
    found: dict[Path, list[Path]] = {}
    for path in leaves:
        if root := extra_state_root(path):
            found.setdefault(root, []).append(path)
    return found


def _is_nothing(leaf: Any) -> bool:
    return leaf is None or (type(leaf) is StoredArray and 0 in leaf.shape)


def _is_ndarray(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def _can_fill_array(destination: Any, source: Any) -> bool:
    """For a numpy array that is no plain block, such as a masked one: if the source is alike."""
    if not (_is_ndarray(destination) and _is_ndarray(source)):
        return False
    alike = (destination.shape, destination.dtype) == (source.shape, source.dtype)
    return bool(alike and destination.flags.writeable)
