"""A value as parts: blocks of bytes to store, each with a table of what lies where in it."""

from __future__ import annotations

from _pickle import dumps
from math import prod

from ferrule._errors import FerruleValueError
from ferrule._serialize import dumps_whole
from ferrule._torch import dtensor, tensors
from ferrule.actor import SerializationError
from ferrule.store._arrays import BYTES, TENSOR, Local, is_array
from ferrule.store._errors import VersionError
from ferrule.store._pool import ALIGNMENT, round_up
from ferrule.store._slices import LocalShard
from ferrule.store._tree import Slot, flatten, holds_arrays, replace, spell

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, TypeAlias

    from ferrule.store._arrays import Form
    from ferrule.store._plan import Region, Shape
    from ferrule.store._tree import Path
    from ferrule.store._versions import Claim, Item, Sharding

    #: An array's number within the value, its form and whole shape, its offset in the part, and
    #: the region of it that lies there, packed.
    Row: TypeAlias = tuple[int, Form, Shape, int, Region | None]

#: The number of the row for the pickle of all that is not an array.
SKELETON = -1


class Part:
    __slots__ = ("_offsets", "blocks", "claim", "nbytes", "rows")

    def __init__(self, claim: Claim | None = None) -> None:
        self.claim, self.nbytes = claim, 0
        self.rows: list[Row] = []
        #: What to write, at which offset and in which form.
        self.blocks: list[tuple[Local, int, Form]] = []
        self._offsets: dict[tuple[Any, ...], int] = {}

    def add(self, number: int, local: Local, form: Form, may_be_tied: bool) -> None:
        offset = end = round_up(self.nbytes, ALIGNMENT)
        view = local.view
        if view.nbytes:
            if may_be_tied:
                offset = self._offsets.setdefault(local.identity(), end)
            if offset == end:
                self.blocks.append((local, offset, form))
                self.nbytes = offset + view.nbytes // view.itemsize * form[2]
        self.rows.append((number, form, local.shape, offset, local.region))


class Package:
    """One key of a put."""

    __slots__ = ("key", "label", "parts", "sharding")

    def __init__(self, key: str, value: Any, label: int | None, cast: Any) -> None:
        self.key, self.label = key, label
        self.sharding: Sharding | None = None
        self.parts = [Part()]
        if type(value) is memoryview and (value.format, value.ndim) != ("B", 1):
            value = value.tobytes()
        if type(value) in BYTES or is_array(value):
            self._add({(): Local(value)}, cast)
            return
        try:
            leaves = flatten(value) if holds_arrays(value) else {}
        except RecursionError:
            leaves = {}  # It contains itself, which only pickle can express.
        meshes: dict[int, Any] = {}
        arrays = {p: describe(key, p, v, False, meshes) for p, v in leaves.items() if is_array(v)}
        skeleton = replace(value, dict.fromkeys(arrays, Slot), False) if arrays else value
        try:
            pickled = Local(dumps_whole(skeleton))
        except Exception as error:
            raise SerializationError(f"Cannot pickle the value of {key!r}: {error!r}") from error
        _refuse_pickled_shards(key, pickled.data)
        self.parts[0].add(SKELETON, pickled, pickled.form, False)
        self._add(arrays, cast)

    def _add(self, arrays: dict[Path, Local], cast: Any) -> None:
        """Arrays that are sharded alike share a part. The first part has what every rank holds."""
        common, tied = self.parts[0], len(arrays) > 1
        groups: dict[Any, Part] = {}
        needs: dict[int, int] = {}
        layout = []
        for number, (path, local) in enumerate(arrays.items()):
            form = local.form if cast is None else _cast(local, cast)
            part, shard = common, local.shard
            name: Any
            if self.label is None and shard is None and local.shape == local.view.shape:
                local.region = None
            if shard is not None and shard.world > 1:
                group, name, share, need = shard.group, shard.index, 1, shard.count
            elif shard is None and local.region is not None:
                group, name = number, local.region
                share, need = prod(local.view.shape), prod(local.shape)
            else:
                group = None
            if group is not None:
                if group not in groups:
                    index = len(groups) + 1
                    groups[group] = Part(None if name is None else (index, name, share))
                    needs[index] = need
                part = groups[group]
            part.add(number, local, form, tied)
            layout.append((path, form, local, part))
        if groups:
            self._shard(list(groups.values()), needs, layout)

    def _shard(
        self, parts: list[Part], needs: dict[int, int], layout: list[tuple[Path, Form, Local, Part]]
    ) -> None:
        from hashlib import sha256

        common = self.parts[0]
        numbers = {part: number for number, part in enumerate([common, *parts])}
        self.parts = parts
        if common.rows:
            common.claim, needs[0] = (0, (), 1), 1
            self.parts = [common, *parts]
        explicit = any(
            local.shard is None and local.region is not None for _, _, local, _ in layout
        )
        if explicit and self.label is None:
            raise VersionError(
                f"The store cannot tell which slices of {self.key!r} belong together. Label each "
                "put, with the same version= for every slice, such as the training step."
            )
        agreed = [
            (path, form[:2], local.shape, local.shard and local.shard.layout, numbers[part])
            for path, form, local, part in layout
        ]
        rank, world = (None, 0) if explicit else dtensor.rank_and_world()
        self.sharding = sha256(repr(agreed).encode()).digest(), needs, rank, world

    def item(self) -> Item:
        offers = [(part.nbytes, dumps(part.rows, 5), part.claim) for part in self.parts]
        return self.key, self.label, self.sharding, offers


def describe(key: str, path: Path, value: Any, writable: bool, meshes: Any) -> Local:
    try:
        return Local(value, writable, meshes)
    except FerruleValueError as error:
        if not path:
            raise
        raise FerruleValueError(f"In {key!r}, at {spell(path)}: {error}") from None


def _refuse_pickled_shards(key: str, pickled: bytes) -> None:
    """Each rank would overwrite the key with its own shard. A pickle names the classes in it."""
    for module, name in (b"torch.distributed.", b"DTensorSpec"), (b"store._slices", b"LocalShard"):
        if name in pickled and module in pickled:
            raise FerruleValueError(
                f"The value of {key!r} has a DTensor or LocalShard inside an object, where the "
                "store cannot shard it. Hold it in a dict, a list or a tuple."
            )


def _cast(local: Local, dtype: Any) -> Form:
    kind, name, _, _ = local.form
    if kind != TENSOR or not local.data.is_floating_point() or local.data.dtype == dtype:
        return local.form
    return (TENSOR, *tensors.name_and_size(dtype), name)


def has_dtensor(value: Any) -> bool:
    try:
        leaves = flatten(value).values()
    except RecursionError:
        return False
    return any(dtensor.is_dtensor(v.data if type(v) is LocalShard else v) for v in leaves)
