"""The store as a checkpoint engine of verl's. Importing this module registers it.

actor_rollout_ref.rollout.checkpoint_engine.backend=ferrule
actor_rollout_ref.rollout.checkpoint_engine.custom_backend_module=ferrule.integrations.verl
"""

# verl gathers each tensor on every actor rank, and hands them over one by one. Rank 0 puts them in
# buckets, one key each, and then a manifest. Readers wait for the manifest, so an update that
# fails on the way gives them nothing.

from __future__ import annotations

import secrets
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from verl.checkpoint_engine.base import CheckpointEngine, CheckpointEngineRegistry
from verl.utils.device import get_device_name, get_torch_device
from verl.workers.rollout.utils import ensure_async_iterator

from ferrule import store
from ferrule._errors import FerruleValueError
from ferrule.integrations._staging import Batch, Piece, batches

__all__ = ["FerruleCheckpointEngine"]

_MANIFEST = "manifest"


class _Session(NamedTuple):
    """What the master tells the rollout workers before each update, through Ray."""

    address: str
    secret: str
    version: int


class _Manifest(NamedTuple):
    buckets: int
    #: Why the master gave up, if it did.
    error: str | None = None


@CheckpointEngineRegistry.register("ferrule")
class FerruleCheckpointEngine(CheckpointEngine):  # type: ignore[misc]
    """Sends the actor's weights through a store that actor rank 0 starts. verl makes it.

    The keyword arguments come from `checkpoint_engine.engine_kwargs.ferrule`.

    Args:
        bucket_size: The most bytes that rank 0 holds before it puts them, from verl.
        is_master: Whether this is actor rank 0, from verl.
        transfer_dtype: The name of a dtype, such as `"bfloat16"`, in which floating tensors are
            stored and delivered. By default each keeps its own.
        preserve_dtype_keys: Names or globs that `transfer_dtype` leaves alone.
        listen: `"HOST:PORT"` for the store, as for `store.address`.
        timeout: Seconds that a rollout worker waits for an update.
        store_name: The store's name in each process.

    Raises:
        ValueError: `transfer_dtype` names no floating dtype.
    """

    def __init__(
        self,
        bucket_size: int,
        is_master: bool = False,
        *,
        transfer_dtype: str | None = None,
        preserve_dtype_keys: Sequence[str] = (),
        listen: str | None = None,
        timeout: float = 1800.0,
        store_name: str = "verl",
    ) -> None:
        dtype = None if transfer_dtype is None else getattr(torch, str(transfer_dtype), None)
        if transfer_dtype is not None and not (
            isinstance(dtype, torch.dtype) and dtype.is_floating_point
        ):
            raise FerruleValueError(
                f"transfer_dtype is a floating dtype, such as 'bfloat16', not {transfer_dtype!r}."
            )
        self.bucket_size, self.is_master = bucket_size, is_master
        self._dtype, self._preserved = dtype, preserve_dtype_keys
        self._listen, self._timeout, self._store_name = listen, timeout, store_name
        self._session: _Session | None = None
        #: In a rollout worker: the layout of the last update, and its subscribers.
        self._pieces: list[Piece] = []
        self._batches: list[Batch] = []
        #: In a rollout worker: the bytes of the last update that crossed the network.
        self.bytes_moved = 0

    def prepare(self) -> dict[str, Any]:
        """Starts the store on the master, the first time. Returns what `build_topology` needs."""
        if not self.is_master:
            return {}
        if self._session is None:
            name, secret = self._store_name, secrets.token_hex(32)
            store.initialize(store_name=name).get()
            address = store.address(self._listen, secret, store_name=name).get()
            self._session = _Session(address, secret, 0)
        self._session = self._session._replace(version=self._session.version + 1)
        return {"session": self._session}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        """Returns the arguments of `init_process_group` for each actor and each rollout worker."""
        sessions = [each["session"] for each in metadata if "session" in each]
        if len(sessions) != 1:
            raise FerruleValueError(f"One actor must have is_master=True, and {len(sessions)} do.")
        return {"session": [None] * actor_wg_world_size}, {"session": sessions * rollout_world_size}

    def init_process_group(self, session: _Session | None) -> None:
        """Connects a rollout worker to the master's store. Actors are given `None`."""
        if session is None:
            return
        if self._session is not None and self._session.secret != session.secret:
            # The master was restarted.
            self._replace_batches([], [])
            with suppress(store.StoreError):
                store.shutdown(self._store_name).get()
        store.connect(session.address, session.secret, store_name=self._store_name).get()
        self._session = session

    def finalize(self) -> None:
        """Does nothing: workers stay subscribed, so that the next update moves only its changes."""

    async def send_weights(self, weights: Any, global_steps: int | None = None) -> None:
        """Publishes `weights`, which yields names and whole tensors. Every actor rank calls it."""
        if not self.is_master:
            # Producing each tensor is a collective.
            async for _ in ensure_async_iterator(weights):
                pass
            return
        version = self._started().version
        try:
            manifest = _Manifest(await self._put_buckets(weights, version))
        except Exception as error:
            with suppress(store.StoreError):
                failed = _Manifest(0, f"{type(error).__name__}: {error}")
                await store.put(_MANIFEST, failed, version, store_name=self._store_name)
            raise
        await store.put(_MANIFEST, manifest, version, store_name=self._store_name)

    async def _put_buckets(self, weights: Any, version: int) -> int:
        bucket: dict[str, torch.Tensor] = {}
        count = size = 0
        async for name, tensor in ensure_async_iterator(weights):
            if bucket and size + tensor.nbytes > self.bucket_size:
                await self._put(bucket, count, version)
                bucket, count, size = {}, count + 1, 0
            # A generator may reuse a tensor's memory for the next.
            bucket[name] = tensor.detach().clone()
            size += tensor.nbytes
        if bucket:
            await self._put(bucket, count, version)
        return count + bool(bucket)

    async def _put(self, bucket: dict[str, torch.Tensor], number: int, version: int) -> None:
        await store.put_state_dict(
            bucket,
            _bucket_key(number),
            self._dtype,
            version,
            preserve_dtype_keys=self._preserved,
            store_name=self._store_name,
        )

    async def receive_weights(
        self, global_steps: int | None = None
    ) -> AsyncIterator[tuple[str, torch.Tensor]]:
        """Yields each name and whole tensor of the update, in order, on this worker's device.

        Raises:
            StoreError: The master failed or died, or `timeout` ran out.
        """
        version, name = self._started().version, self._store_name
        manifest = await store.get(_MANIFEST, version=version, wait=self._timeout, store_name=name)
        if manifest.error is not None:
            raise store.StoreError(f"The actor did not send its weights. {manifest.error}")
        pieces = []
        for key in map(_bucket_key, range(manifest.buckets)):
            entries = await store.describe(key, version, store_name=name)
            pieces += [Piece.whole(key, *pair) for pair in entries.items()]
        if pieces != self._pieces:
            self._replace_batches(pieces, batches(pieces, name))
        # verl names "cuda" even where there is none.
        device = torch.device(get_device_name() if get_torch_device().is_available() else "cpu")
        self.bytes_moved = 0
        for batch in self._batches:
            self.bytes_moved += (await batch.pull(version)).bytes_moved
            for piece, tensor in batch.tensors(device):
                yield piece.name, tensor

    def _replace_batches(self, pieces: list[Piece], new: Iterable[Batch]) -> None:
        for batch in self._batches:
            batch.close()
        self._pieces, self._batches = pieces, list(new)

    def _started(self) -> _Session:
        if self._session is None:
            raise store.NoStoreError(
                "The engine has no store yet. Call prepare(), build_topology() and "
                "init_process_group() first, as verl's CheckpointEngineManager does."
            )
        return self._session


def _bucket_key(number: int) -> str:
    return f"bucket/{number}"
