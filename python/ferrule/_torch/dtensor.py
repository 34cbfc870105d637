"""Which elements of the whole tensor a DTensor's rank holds, on every torch from 2.0.

torch's own helpers for this are private, move between releases, and give one offset for a strided
shard, which may be several runs. So the runs are worked out here from the placements.
"""

from __future__ import annotations

import sys
from functools import lru_cache
from typing import Any, TypeAlias

from ferrule._errors import FerruleValueError

Runs: TypeAlias = tuple[tuple[int, int], ...]
#: For one dimension of the mesh: the tensor's dimension that it splits, and the split factor.
Split: TypeAlias = tuple[int, int] | None

# DTensor is in `_tensor` from torch 2.0, and in `tensor` from 2.5.
_HOMES = "torch.distributed.tensor", "torch.distributed._tensor"


def is_dtensor(value: object) -> bool:
    for home in _HOMES:
        kind = getattr(sys.modules.get(home), "DTensor", None)
        if kind is not None:
            return isinstance(value, kind)
    return False


def rank_and_world() -> tuple[int, int]:
    distributed = sys.modules["torch"].distributed
    if not distributed.is_initialized():
        raise FerruleValueError("A DTensor needs its process group, which has been destroyed.")
    return distributed.get_rank(), distributed.get_world_size()


class Shard:
    """One rank's part of a DTensor."""

    __slots__ = ("count", "group", "index", "layout", "local", "region", "shape", "world")

    local: Any
    shape: tuple[int, ...]
    #: For each dimension, the (first, count) of each run of indices, in the local order.
    region: tuple[Runs, ...]
    #: The same on every rank: the mesh's shape and the splits.
    layout: tuple[tuple[int, ...], tuple[Split, ...]]
    #: On one rank, the same for DTensors whose shards are replicated on the same ranks.
    group: object
    #: Which of the `count` distinct shards this is. `None` on a rank outside the mesh.
    index: tuple[int, ...] | None
    count: int
    world: int


def _mesh_facts(mesh: Any) -> tuple[tuple[int, ...], tuple[int, ...], Any, int]:
    rank, world = rank_and_world()
    ranks = mesh.mesh
    # torch 2.0 has no get_coordinate.
    found = (ranks == rank).nonzero().tolist()
    return tuple(ranks.flatten().tolist()), tuple(ranks.shape), found and tuple(found[0]), world


def _split(placement: Any, ndim: int) -> Split:
    # By name, since _StridedShard appears in torch 2.5 and stops being a Shard in 2.10.
    name = type(placement).__name__
    if name == "Replicate":
        return None
    if name in ("Shard", "_StridedShard"):
        return placement.dim % ndim, int(getattr(placement, "split_factor", 1))
    if placement.is_partial():
        raise FerruleValueError(
            f"The DTensor has a Partial placement, {placement!r}: its ranks hold terms that are "
            "not yet reduced. Call redistribute() with Replicate() or Shard() first."
        )
    raise FerruleValueError(
        f"The store does not know the placement {placement!r}. Call redistribute() with "
        "Replicate() or Shard() first."
    )


def _check_order(tensor: Any) -> None:
    """Newer torch can record, beside the placements, that they apply in another order."""
    spec = tensor._spec
    # An order that is derived from a strided shard is one that they do show. 2.10 has no flag.
    strided = any(type(placement).__name__ == "_StridedShard" for placement in tensor.placements)
    if not getattr(spec, "use_strided_shard_as_shard_order", strided):
        for entry in getattr(spec, "shard_order", None) or ():
            dims = getattr(entry, "mesh_dims", ())
            if len(dims) > 1 and list(dims) != sorted(dims):
                raise FerruleValueError(
                    f"The DTensor is sharded in a special order, {spec.shard_order}, which its "
                    "placements do not show. Call redistribute() first."
                )


def _chunk(length: int, parts: int, index: int, balanced: bool) -> tuple[int, int]:
    if balanced:
        size, extra = divmod(length, parts)
        return index * size + min(index, extra), size + (index < extra)
    size = -(-length // parts)
    start = min(index * size, length)
    return start, min(size, length - start)


def _select(runs: Runs, start: int, count: int) -> list[tuple[int, int]]:
    """The runs that make up `count` local indices from `start`."""
    chosen = []
    for first, length in runs:
        low, high = max(start, 0), min(start + count, length)
        if low < high:
            chosen.append((first + low, high - low))
        start -= length
    return chosen


@lru_cache(maxsize=4096)
def region_of(
    shape: tuple[int, ...],
    mesh_shape: tuple[int, ...],
    splits: tuple[Split, ...],
    coordinate: tuple[int, ...],
    balanced: bool = False,
) -> tuple[Runs, ...]:
    """Each dimension of the mesh, in turn, splits what the earlier ones left. A strided shard cuts
    that into `factor` pieces first, and takes its chunk of each."""
    region: list[Runs] = [((0, length),) for length in shape]
    for split, parts, index in zip(splits, mesh_shape, coordinate, strict=True):
        if split is not None:
            dim, factor = split
            length = sum(count for _, count in region[dim])
            runs = []
            for piece in range(factor):
                offset, size = _chunk(length, factor, piece, False)
                start, count = _chunk(size, parts, index, balanced)
                runs += _select(region[dim], offset + start, count)
            region[dim] = tuple(runs)
    return tuple(region)


def shard_of(tensor: Any, meshes: dict[int, Any]) -> Shard:
    """`meshes` is a cache that the caller keeps for as long as it holds the tensors."""
    mesh, shard = tensor.device_mesh, Shard()
    if id(mesh) not in meshes:
        meshes[id(mesh)] = _mesh_facts(mesh)
    ranks, mesh_shape, coordinate, shard.world = meshes[id(mesh)]
    shape = shard.shape = tuple(tensor.shape)
    splits = tuple(_split(placement, len(shape)) for placement in tensor.placements)
    _check_order(tensor)
    split_dims = tuple(dim for dim, split in enumerate(splits) if split)
    shard.layout, shard.group = (mesh_shape, splits), (ranks, mesh_shape, split_dims)
    shard.count = 1
    for dim in split_dims:
        shard.count *= mesh_shape[dim]
    shard.local = tensor._local_tensor
    if not coordinate:
        shard.index, shard.region = None, ((),) * max(len(shape), 1)
        return shard
    shard.index = tuple(coordinate[dim] for dim in split_dims)
    # torch 2.0 spreads the remainder as tensor_split does; later ones cut as chunk does.
    balanced = sys.modules["torch"].__version__.startswith("2.0.")
    shard.region = region_of(shape, mesh_shape, splits, coordinate, balanced)
    expected = tuple(sum(count for _, count in runs) for runs in shard.region)
    held = tuple(shard.local.shape)
    if held != expected and not (0 in held and 0 in expected):
        raise FerruleValueError(
            f"A DTensor of shape {shape} with placements {tuple(tensor.placements)} should have a "
            f"shard of shape {expected} on this rank, but has {held}. For uneven shards, give "
            "from_local() the shape and stride; for a layout of your own, use LocalShard."
        )
    return shard
