"""A value as parts: blocks of bytes to store, each with a table of what lies where in it."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase
from hashlib import sha256
from itertools import pairwise
from math import prod
from typing import Any

from ferrule._errors import FerruleTypeError, FerruleValueError, SerializationError
from ferrule._serialize import dumps_whole
from ferrule._torch import dtensor, tensors
from ferrule.store._client.arrays import BYTES, TENSOR, Format, LocalArray, is_array
from ferrule.store._client.table import SKELETON, TableWriter
from ferrule.store._client.tree import (
    NotATree,
    Path,
    Placeholder,
    find_arrays,
    format_path,
    substitute,
)
from ferrule.store._errors import VersionError
from ferrule.store._protocol import ALIGNMENT, Claim, Offer, PutItem, Sharding, round_up
from ferrule.store._slices import LocalShard


class Cast:
    """A put's `transfer_dtype` and `preserve_dtype_keys`, checked."""

    def __init__(self, dtype: Any, preserved: Iterable[str]) -> None:
        tensors.check_floating(dtype)
        self._dtype, self._itemsize = tensors.name_and_size(dtype)
        names = None if isinstance(preserved, str) else list(preserved)
        if names is None or not all(isinstance(name, str) for name in names):
            raise FerruleTypeError(
                f"preserve_dtype_keys is a list of names or globs, not {preserved!r}."
            )
        self._names = set(names)
        self._globs = [name for name in names if set(name) & set("*?[")]

    def format_for(self, path: Path, local: LocalArray) -> Format:
        own = local.format
        if own.kind != TENSOR or own.dtype == self._dtype or not local.data.is_floating_point():
            return own
        if self._names:
            name = ".".join(map(str, path))
            if name in self._names or any(fnmatchcase(name, glob) for glob in self._globs):
                return own
        if self._itemsize > own.itemsize:
            # Widening gains nothing here. A reader that wants the wider dtype casts for itself.
            return own._replace(other_dtype=self._dtype)
        return Format(TENSOR, self._dtype, self._itemsize, other_dtype=own.dtype)


class OutgoingPart:
    """Arrays to be written side by side into one slot."""

    __slots__ = ("_tied", "arrays", "claim", "formats", "nbytes", "offsets", "table")

    def __init__(self, claim: Claim | None = None) -> None:
        self.claim, self.nbytes = claim, 0
        self.table = TableWriter()
        #: What to write, at which offset and in which format.
        self.arrays: list[LocalArray] = []
        self.offsets: list[int] = []
        self.formats: list[Format] = []
        #: Offsets by `LocalArray.identity`, so that tied weights are written once.
        self._tied: dict[tuple[Any, ...], int] = {}

    def add(self, number: int, local: LocalArray, format: Format, may_be_tied: bool) -> None:
        offset = end = round_up(self.nbytes, ALIGNMENT)
        view = local.view
        if view.nbytes:
            if may_be_tied:
                offset = self._tied.setdefault((*local.identity(), format.dtype), end)
            if offset == end:
                self.arrays.append(local)
                self.offsets.append(offset)
                self.formats.append(format)
                self.nbytes = offset + view.nbytes // view.itemsize * format.itemsize
        self.table.add(number, format, local.shape, offset, local.region)


class PackedValue:
    """One key of a put."""

    __slots__ = ("_paths", "key", "label", "parts", "sharding")

    def __init__(self, key: str, value: Any, label: int | None, cast: Cast | None) -> None:
        self.key, self.label = key, label
        self.sharding: Sharding | None = None
        self.parts = [OutgoingPart()]
        self._paths: Iterable[Path] = ((),)
        if type(value) is memoryview and (value.format, value.ndim) != ("B", 1):
            value = value.tobytes()
        if type(value) in BYTES or is_array(value):
            local = LocalArray(value)
            if local.region is None and local.shard is None and cast is None:
                # What `_add` would do, in less of a small put's time.
                self.parts[0].add(0, local, local.format, False)
            else:
                self._add({(): local}, cast)
            return
        meshes: dict[int, Any] = {}
        arrays = {p: describe(key, p, v, False, meshes) for p, v in _arrays_in(value).items()}
        try:
            skeleton = (
                substitute(value, dict.fromkeys(arrays, Placeholder), {}) if arrays else value
            )
            pickled = LocalArray(dumps_whole(skeleton))
        except Exception as error:
            raise SerializationError(f"Cannot pickle the value of {key!r}: {error!r}") from error
        _refuse_pickled_shards(key, pickled.data)
        pickled.format = pickled.format._replace(digest=sha256(pickled.data).digest())
        self.parts[0].add(SKELETON, pickled, pickled.format, False)
        self._add(arrays, cast)

    def _add(self, arrays: dict[Path, LocalArray], cast: Cast | None) -> None:
        """Arrays that are sharded alike share a part. Part 0 has what every rank holds."""
        parts, tied, self._paths = self.parts, len(arrays) > 1, arrays.keys()
        # Each group's number, by what its DTensors have in common.
        groups: dict[object, int] = {}
        totals: dict[int, int] = {}
        formats, numbers = [], []
        for number, (path, local) in enumerate(arrays.items()):
            format, shard = cast.format_for(path, local) if cast else local.format, local.shard
            if self.label is None and shard is None and local.shape == local.view.shape:
                local.region = None
            group = 0
            if shard is not None and shard.world > 1:
                group = groups.setdefault(shard.group, len(parts))
                if group == len(parts):
                    claim = None if shard.index is None else Claim(group, shard.index, 1)
                    parts.append(OutgoingPart(claim))
                    totals[group] = shard.count
            elif shard is None and local.region is not None:
                group = len(parts)
                parts.append(OutgoingPart(Claim(group, local.region, prod(local.view.shape))))
                totals[group] = prod(local.shape)
            parts[group].add(number, local, format, tied)
            formats.append(format)
            numbers.append(group)
        if totals:
            self._set_sharding(arrays, formats, numbers, totals)

    def _set_sharding(
        self,
        arrays: dict[Path, LocalArray],
        formats: list[Format],
        groups: list[int],
        totals: dict[int, int],
    ) -> None:
        """`formats` and `groups` have one item for each array."""
        if len(self.parts[0].table):
            self.parts[0].claim, totals[0] = Claim(0, (), 1), 1
        else:
            del self.parts[0]
        explicit = any(a.shard is None and a.region is not None for a in arrays.values())
        if explicit and self.label is None:
            raise VersionError(
                f"The store cannot tell which slices of {self.key!r} belong together. Label each "
                "put, with the same version= for every slice, such as the training step."
            )
        layout = [
            (
                path,
                format.kind,
                format.dtype,
                array.shape,
                array.shard and array.shard.layout,
                group,
            )
            for (path, array), format, group in zip(arrays.items(), formats, groups, strict=True)
        ]
        rank, world = (None, 0) if explicit else dtensor.rank_and_world()
        self.sharding = Sharding(sha256(repr(layout).encode()).digest(), totals, rank, world)

    def name_arrays(self) -> None:
        """Adds the names that the arrays get in a saved file. A lone array has the key's."""
        names = [".".join(map(str, path)) if path else self.key for path in self._paths]
        for part in self.parts:
            part.table.names = names

    def item(self) -> PutItem:
        offers = [Offer(part.nbytes, part.table.encode(), part.claim) for part in self.parts]
        return PutItem(self.key, self.label, self.sharding, offers)


def describe(key: str, path: Path, value: Any, writable: bool, meshes: Any) -> LocalArray:
    try:
        return LocalArray(value, writable, meshes)
    except FerruleValueError as error:
        if not path:
            raise
        raise FerruleValueError(f"In {key!r}, at {format_path(path)}: {error}") from None


def _arrays_in(value: Any) -> dict[Path, Any]:
    try:
        return find_arrays(value)
    except NotATree:
        return {}


def _refuse_pickled_shards(key: str, pickled: bytes) -> None:
    """Each rank would overwrite the key with its own shard. A pickle names the classes in it."""
    homes = {"DTensorSpec": b"torch.distributed.", "LocalShard": b"ferrule.store"}
    names = [name for name, home in homes.items() if name.encode() in pickled and home in pickled]
    if not names:
        return
    from pickletools import genops  # Slow to import, and seldom needed.

    operations = ((op.name, argument) for op, argument, _ in genops(pickled))
    meaningful = (pair for pair in operations if pair[0] not in ("MEMOIZE", "FRAME"))
    for (_, name), (operation, _) in pairwise(meaningful):
        if operation == "STACK_GLOBAL" and name in names:
            raise FerruleValueError(
                f"The value of {key!r} has a DTensor or LocalShard inside an object, where the "
                "store cannot shard it. Hold it in a dict, a list or a tuple."
            )


def has_dtensor(value: Any) -> bool:
    arrays = [value, *_arrays_in(value).values()]
    return any(dtensor.is_dtensor(v.data if type(v) is LocalShard else v) for v in arrays)
