"""`torch.distributed.checkpoint` on the store.

dcp.save(state, storage_writer=StoreWriter("step-10"))
dcp.load(state, storage_reader=StoreReader("step-10"))
"""

# Each rank puts its chunks as one state dict, a *part*, under a key that no save has used. The
# coordinator then puts DCP's metadata under the checkpoint's own key, which commits the save.

from __future__ import annotations

import dataclasses
import io
import os
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple
from uuid import uuid4

import torch
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import (
    LoadPlan,
    LoadPlanner,
    ReadItem,
    SavePlan,
    SavePlanner,
)
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult

from ferrule import store
from ferrule._errors import FerruleTypeError, FerruleValueError
from ferrule._future import wait_all
from ferrule.integrations._dcp_staging import Staging

__all__ = ["StoreReader", "StoreWriter", "delete_checkpoint"]

CheckpointId = str | os.PathLike[str]


class _Chunk(NamedTuple):
    """Where one of DCP's write items is stored."""

    part: str
    name: str
    #: `None` for bytes, and for a tensor that the store pickles and so cannot slice.
    dtype: torch.dtype | None
    shape: tuple[int, ...]


class _Checkpoint:
    """What the writer and the reader share: the checkpoint's name, and its metadata."""

    def __init__(self, checkpoint_id: CheckpointId | None, store_name: str) -> None:
        self._key: str | None = None
        self._store_name = store_name
        self.reset(checkpoint_id)

    def reset(self, checkpoint_id: CheckpointId | None = None) -> None:
        if checkpoint_id is None:
            return
        if not self.validate_checkpoint_id(checkpoint_id):
            raise FerruleTypeError(f"A checkpoint's id is a string, not {checkpoint_id!r}.")
        self._key = os.fspath(checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: CheckpointId) -> bool:
        return isinstance(checkpoint_id, (str, os.PathLike))

    def _checked_key(self) -> str:
        if self._key is None:
            raise FerruleValueError(
                f"The checkpoint has no name. Give one to {type(self).__name__}(), or as "
                "checkpoint_id= to DCP's call."
            )
        return self._key

    def _part_prefix(self) -> str:
        return f"{self._checked_key()}/.dcp/"

    def _stored_parts(self) -> set[str]:
        return set(store.keys(self._part_prefix(), store_name=self._store_name).get())

    def _metadata(self, wait: float | None = None) -> Metadata:
        key = self._checked_key()
        # A view, since the key may hold something large that is no checkpoint.
        value = store.get(key, wait=wait, copy=False, store_name=self._store_name).get()
        if not isinstance(value, Metadata):
            raise store.MismatchError(
                f"{key!r} holds a {type(value).__name__}, and not a checkpoint from StoreWriter. "
                "Use another name for the checkpoint, or fetch that value with store.get()."
            )
        return value

    def _committed_parts(self) -> set[str]:
        try:
            return _parts_of(self._metadata().storage_data.values())
        except (store.MissingKeyError, store.VolumeLostError):
            return set()

    def _delete(self, keys: Iterable[str]) -> None:
        store.delete_batch(keys, store_name=self._store_name).get()


class StoreWriter(_Checkpoint, StorageWriter, Staging):  # type: ignore[misc]
    """The `storage_writer` for `dcp.save` and `dcp.async_save`.

    A checkpoint appears whole or not at all. It replaces an earlier one of the same name, which
    stays if the save fails. DCP raises the store's errors inside its `CheckpointException`.

    Args:
        checkpoint_id: The checkpoint's key in the store. DCP's own `checkpoint_id=` replaces it.
        store_name: The store, if the job has several.

    Raises:
        TypeError: `checkpoint_id` is not a string or a path.
    """

    def __init__(
        self, checkpoint_id: CheckpointId | None = None, *, store_name: str = "store"
    ) -> None:
        super().__init__(checkpoint_id, store_name)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._checked_key()
        if not kwargs.get("use_collectives", True):
            raise FerruleValueError(
                "StoreWriter needs DCP's collectives, since one rank commits the checkpoint for "
                "all. Leave out use_collectives=False."
            )

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        # No rank has written yet, so any part that is not committed is from a save that failed.
        self._delete(self._stored_parts() - self._committed_parts())
        return plans

    def write_data(
        self, plan: SavePlan, planner: SavePlanner
    ) -> torch.futures.Future[list[WriteResult]]:
        part = self._part_prefix() + uuid4().hex
        values: dict[str, Any] = {}
        results = []
        for number, item in enumerate(plan.items):
            name, data = str(number), planner.resolve_data(item)
            if isinstance(data, io.BytesIO):
                values[name] = data.getvalue()
                chunk, size = _Chunk(part, name, None, ()), len(values[name])
            else:
                values[name] = data = data.detach()
                chunk = _Chunk(part, name, data.dtype if _is_plain(data) else None, (*data.shape,))
                size = data.numel() * data.element_size()
            results.append(WriteResult(item.index, size, chunk))
        if values:
            store.put_state_dict(values, part, store_name=self._store_name).get()
        return _done(results)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        chunks = {result.index: result.storage_data for rank in results for result in rank}
        key, replaced = self._checked_key(), self._committed_parts()
        if not _parts_of(chunks.values()) <= self._stored_parts():
            raise store.StoreError(
                f"The checkpoint {key!r} was not saved: another save or a delete of that name "
                "began meanwhile. Wait for one save before the next, or give each its own name."
            )
        committed = dataclasses.replace(metadata, storage_data=chunks)
        store.put(key, committed, store_name=self._store_name).get()
        self._delete(replaced)


class StoreReader(_Checkpoint, StorageReader):  # type: ignore[misc]
    """The `storage_reader` for `dcp.load`. Each rank fetches only the slices that it holds.

    A load never mixes two saves: it fails if the checkpoint is replaced under it. DCP raises the
    store's errors inside its `CheckpointException`.

    Args:
        checkpoint_id: The checkpoint's key in the store. DCP's own `checkpoint_id=` replaces it.
        wait: Seconds to wait if the checkpoint is missing. By default it fails at once.
        store_name: The store, if the job has several.

    Raises:
        TypeError: `checkpoint_id` is not a string or a path.
    """

    def __init__(
        self,
        checkpoint_id: CheckpointId | None = None,
        *,
        wait: float | None = None,
        store_name: str = "store",
    ) -> None:
        super().__init__(checkpoint_id, store_name)
        self._wait = wait
        self._chunks: dict[Any, _Chunk] = {}

    def read_metadata(self) -> Metadata:
        return self._metadata(self._wait)

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        self._chunks = metadata.storage_data

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        # Any one part identifies the save whose metadata this rank has read.
        return dataclasses.replace(
            plan, storage_data=min(_parts_of(self._chunks.values()), default=None)
        )

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        if len({plan.storage_data for plan in plans}) > 1:
            raise store.StoreError(
                f"The ranks found different saves of the checkpoint {self._key!r}, so none was "
                "loaded. Give all ranks one name, and load again if it was just replaced."
            )
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> torch.futures.Future[None]:
        # A get reads each entry once, so a chunk's nth read goes into its part's nth get.
        gets: dict[tuple[str, int], list[_Read]] = defaultdict(list)
        times_read: dict[_Chunk, int] = defaultdict(int)
        for item in plan.items:
            chunk = self._chunks[item.storage_index]
            gets[chunk.part, times_read[chunk]].append(_Read(item, chunk, planner))
            times_read[chunk] += 1
        futures = [
            store.get_state_dict(
                part,
                {read.chunk.name: read.destination() for read in reads},
                strict=False,
                store_name=self._store_name,
            )
            for (part, _), reads in gets.items()
        ]
        # No get may still be writing to the caller's tensors when an error is raised.
        wait_all(futures)
        try:
            fetched = [future.get() for future in futures]
        except store.MissingKeyError as error:
            raise store.StoreError(
                f"The checkpoint {self._key!r} was replaced or deleted during the load, and the "
                "state may be partly filled. Load again, or give each save its own name."
            ) from error
        with torch.no_grad():
            for reads, values in zip(gets.values(), fetched, strict=True):
                for read in reads:
                    read.commit(values[read.chunk.name], planner)
        return _done(None)


class _Read:
    """One of DCP's read items: fetched straight into its tensor where that is possible."""

    def __init__(self, item: ReadItem, chunk: _Chunk, planner: LoadPlanner) -> None:
        self.item, self.chunk = item, chunk
        is_bytes = item.type.name == "BYTE_IO"
        self._target = None if is_bytes else planner.resolve_tensor(item)
        #: What the store fills. With `None`, the store returns the whole chunk.
        self._filled = None
        if self._target is not None and chunk.dtype is not None:
            fits = _is_plain(self._target) and self._target.dtype == chunk.dtype
            self._filled = (
                self._target if fits else torch.empty(item.lengths, dtype=chunk.dtype, device="cpu")
            )

    def destination(self) -> Any:
        if self._filled is None or tuple(self.item.lengths) == self.chunk.shape:
            return self._filled
        place = store.TensorSlice(self.item.storage_offsets, self.item.lengths, self.chunk.shape)
        return store.LocalShard(self._filled, place)

    def commit(self, fetched: Any, planner: LoadPlanner) -> None:
        item = self.item
        if self._target is None:
            planner.load_bytes(item, io.BytesIO(fetched))
            return
        if self._filled is None:
            for dim, (start, length) in enumerate(
                zip(item.storage_offsets, item.lengths, strict=True)
            ):
                if length < fetched.shape[dim]:
                    fetched = fetched.narrow(dim, start, length)
            self._target.copy_(fetched)
        elif self._filled is not self._target:
            self._target.copy_(self._filled)
        planner.commit_tensor(item, self._target)


def delete_checkpoint(checkpoint_id: CheckpointId, *, store_name: str = "store") -> None:
    """Frees a checkpoint, and whatever failed saves left under its name. One process calls it.

    Args:
        checkpoint_id: The checkpoint's key in the store. One that is missing is no error.
        store_name: The store, if the job has several.

    Raises:
        MismatchError: The key holds something other than a checkpoint, and is left alone.
        NoStoreError, StoreTimeoutError: The store is not running, or does not answer.
    """
    checkpoint = _Checkpoint(checkpoint_id, store_name)
    parts = checkpoint._committed_parts() | checkpoint._stored_parts()
    checkpoint._delete([checkpoint._checked_key(), *parts])


def _parts_of(chunks: Iterable[_Chunk]) -> set[str]:
    return {chunk.part for chunk in chunks}


def _is_plain(tensor: torch.Tensor) -> bool:
    dense = tensor.layout == torch.strided and not tensor.is_quantized
    return dense and type(tensor) in (torch.Tensor, torch.nn.Parameter)


def _done(value: Any) -> torch.futures.Future[Any]:
    future = torch.futures.Future()
    future.set_result(value)
    return future
