"""Subscribing for a consumer that takes tensors one by one, and has no destinations to offer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import torch

from ferrule import store
from ferrule._future import Future

#: The most bytes that are staged at a time, or else the size of the largest tensor.
BATCH_BYTES = 128 << 20
#: Each staged tensor starts on a multiple of this, which suits every dtype.
_ALIGNMENT = 64

#: The start and stop of a block in each dimension.
Box = tuple[tuple[int, int], ...]


class Piece(NamedTuple):
    """A block of one entry of a stored state dict."""

    key: str
    name: str
    box: Box
    dtype: torch.dtype

    @classmethod
    def whole(cls, key: str, name: str, entry: Any) -> Piece:
        """`entry` is from `store.describe`."""
        return cls(key, name, tuple((0, size) for size in entry.shape), torch_dtype(entry))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(stop - start for start, stop in self.box)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * int(self.dtype.itemsize)


def torch_dtype(entry: Any) -> torch.dtype:
    """The dtype of an entry from `store.describe`, even if it was put as a numpy array."""
    return getattr(torch, entry.dtype_name)


def subscribe(
    key: str, writes: Sequence[tuple[Piece, torch.Tensor]], store_name: str
) -> store.Subscriber:
    """A subscriber that fills each tensor from its piece, and leaves the key's other entries."""
    places: dict[str, list[store.Place]] = {}
    for number, (piece, _) in enumerate(writes):
        source = tuple(slice(*bounds) for bounds in piece.box)
        places.setdefault(piece.name, []).append(store.Place(str(number), source=source))
    tensors = {str(number): tensor for number, (_, tensor) in enumerate(writes)}
    return store.Subscriber(
        key, tensors, places.get, strict=False, cast=True, store_name=store_name
    )


class Batch:
    """Pieces of one key that are staged together."""

    def __init__(self, pieces: list[Piece], buffer: torch.Tensor, store_name: str) -> None:
        self._staged, offset = [], 0
        for piece in pieces:
            view = buffer[offset : offset + piece.nbytes].view(piece.dtype).view(piece.shape)
            self._staged.append((piece, view))
            offset += _padded(piece)
        self._subscriber = subscribe(pieces[0].key, self._staged, store_name)

    def pull(self, version: int) -> Future[Any]:
        return self._subscriber.pull(version)

    def tensors(self, device: torch.device) -> Iterator[tuple[Piece, torch.Tensor]]:
        """What `pull` has fetched. Consumers keep tensors for later, so each is a copy."""
        for piece, view in self._staged:
            yield piece, view.to(device, copy=True)

    def close(self) -> None:
        self._subscriber.close()


def batches(pieces: Sequence[Piece], store_name: str) -> list[Batch]:
    """The pieces in order. All batches share one buffer: finish with one before pulling the next.

    Each batch stays subscribed until it is closed, so that a later pull moves only the changes.
    """
    groups: list[list[Piece]] = []
    limit, size, largest = max([BATCH_BYTES, *map(_padded, pieces)]), 0, 0
    for piece in pieces:
        if not groups or groups[-1][0].key != piece.key or size + _padded(piece) > limit:
            groups.append([])
            size = 0
        groups[-1].append(piece)
        size += _padded(piece)
        largest = max(largest, size)
    buffer = torch.empty(largest, dtype=torch.uint8, device="cpu")
    return [Batch(group, buffer, store_name) for group in groups]


def _padded(piece: Piece) -> int:
    return -(-piece.nbytes // _ALIGNMENT) * _ALIGNMENT
