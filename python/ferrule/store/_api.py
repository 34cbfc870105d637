"""The store's calls. Bad arguments raise at once; all else comes from the future."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from operator import itemgetter
from typing import Any, TypeVar

from ferrule._errors import FerruleTypeError, FerruleValueError
from ferrule._future import Future
from ferrule.store._checks import (
    DEFAULT_NAME,
    checked_key,
    checked_keys,
    checked_version,
    checked_wait,
    whole_number,
)
from ferrule.store._client import KeyRead, client_for, flush_store, is_module, start_get, start_put
from ferrule.store._protocol import Delete, Exists, Keys, Latest, Request, Stats
from ferrule.store._slices import LocalShard, TensorSlice, check_slice

T = TypeVar("T")

_only = itemgetter(0)


def put(
    key: str,
    value: Any,
    version: int | None = None,
    *,
    tensor_slice_spec: TensorSlice | None = None,
    store_name: str = DEFAULT_NAME,
) -> Future[None]:
    """Stores a value as a new version of `key`.

    Leave `value` unchanged until the future is done.

    Args:
        key: The value's name.
        value: A tensor, an array, bytes, this rank's shard of a DTensor, or any picklable object.
        version: A label, which must be larger than the last. It groups this put with the other
            shards of the same version. By default, one more than the last.
        tensor_slice_spec: Says that `value` is this slice of a larger tensor. It needs `version`.
        store_name: The store, if the job has several.

    Returns:
        A future that is done once this process's part of the value is stored.

    Raises:
        TypeError, ValueError: At the call, for a bad argument.
        SerializationError: At the call, if the value cannot be pickled.
        VersionError: The put needs a `version`, or a larger one.
        StoreFullError: It does not fit. The old value stays.
        VolumeLostError: Its volume died during the put, or none is left.
        NoStoreError, StoreTimeoutError: The store is not running, or does not answer.

    Example:
        store.put("weights", torch.ones(4, 3)).get()
    """
    if tensor_slice_spec is not None:
        value = LocalShard(value, tensor_slice_spec)
    values = {checked_key(key): value}
    return start_put("put", client_for(store_name), values, version)


def put_batch(
    entries: Mapping[str, Any], version: int | None = None, *, store_name: str = DEFAULT_NAME
) -> Future[None]:
    """Stores several keys. Those that are not sharded become visible together, or none does.

    Args:
        entries: Each key's value, as for `put`.
        version: The label for every key, as for `put`.
        store_name: The store, if the job has several.

    Returns:
        A future that is done once this process's part of each value is stored.

    Raises:
        TypeError, ValueError: At the call, for a bad argument.
        SerializationError: At the call, if the value cannot be pickled.
        VersionError: The put needs a `version`, or a larger one.
        StoreFullError: It does not fit. The old value stays.
        VolumeLostError: Its volume died during the put, or none is left.
        NoStoreError, StoreTimeoutError: The store is not running, or does not answer.
    """
    if not isinstance(entries, Mapping):
        raise FerruleTypeError(f"entries is a dict of keys and values, not {_kind(entries)}.")
    values = {checked_key(key): value for key, value in entries.items()}
    return start_put("put_batch", client_for(store_name), values, version)


def put_state_dict(
    state_dict: Mapping[Any, Any],
    key: str,
    transfer_dtype: Any = None,
    version: int | None = None,
    *,
    preserve_dtype_keys: Iterable[str] = (),
    direct_rdma: bool = False,
    store_name: str = DEFAULT_NAME,
) -> Future[None]:
    """Stores a nested state dict as one value, so that readers never see a mix of two versions.

    Leave its tensors unchanged until the future is done.

    Args:
        state_dict: Tensors, DTensors, `LocalShard`s and other values, in dicts, lists and tuples.
        key: The value's name.
        transfer_dtype: A floating dtype of torch, in which floating tensors are stored. Those
            that are narrower already, and tensor subclasses, stay as they are.
        version: A label, the same on every rank, such as the training step. See `put`.
        preserve_dtype_keys: Names or globs, such as `"*.scale"`, that `transfer_dtype` leaves
            alone. The keys of a nested entry are joined by dots.
        direct_rdma: Accepted for TorchStore's sake. It must be false.
        store_name: The store, if the job has several.

    Returns:
        A future that is done once this process's shards are stored. It waits for no other rank.

    Raises:
        TypeError, ValueError: At the call, for a bad argument.
        SerializationError: At the call, if the value cannot be pickled.
        VersionError: The put needs a `version`, or a larger one.
        StoreFullError: It does not fit. The old value stays.
        VolumeLostError: Its volume died during the put, or none is left.
        NoStoreError, StoreTimeoutError: The store is not running, or does not answer.

    Example:
        store.put_state_dict(model.state_dict(), "policy", version=step).get()
    """
    _refuse_direct(direct_rdma)
    if not isinstance(state_dict, Mapping):
        raise FerruleTypeError(
            f"put_state_dict takes the state dict and then the key, but got {_kind(state_dict)}."
        )
    values = {checked_key(key): state_dict if isinstance(state_dict, dict) else dict(state_dict)}
    return start_put(
        "put_state_dict",
        client_for(store_name),
        values,
        version,
        transfer_dtype,
        preserve_dtype_keys,
    )


def get(
    key: str,
    inplace_tensor: Any = None,
    tensor_slice_spec: TensorSlice | None = None,
    version: int | None = None,
    wait: float | None = None,
    copy: bool = True,
    *,
    store_name: str = DEFAULT_NAME,
) -> Future[Any]:
    """Fetches one whole version of a value.

    Args:
        key: The value's name.
        inplace_tensor: A tensor or array to fill, of the stored dtype and shape. A DTensor gets
            its own shard. Leave it alone until the future is done.
        tensor_slice_spec: The slice to fetch, if not all.
        version: The version to get. By default, the newest.
        wait: Seconds to wait if the key or version is missing. By default it fails at once.
        copy: `False` gives copy-on-write views of the store's memory, where it is on this host.
        store_name: The store, if the job has several.

    Returns:
        A future of the value, which is `inplace_tensor` if there is one.

    Raises:
        TypeError, ValueError: At the call, for a bad argument.
        MissingKeyError: The key or version is not there; `WaitTimeoutError` once `wait` runs out.
        MismatchError: A destination has another dtype or shape. Nothing was changed.
        VolumeLostError: A volume that held the value has died.
        SerializationError: The value cannot be unpickled in this process.
        NoStoreError, StoreTimeoutError: The store is not running, or does not answer.

    Example:
        weights = store.get("weights", wait=60).get()
        store.get("weights", weights).get()    # again, into the same memory
    """
    key, target, spec = checked_key(key), inplace_tensor, tensor_slice_spec
    _check_copy(copy, target)
    if spec is not None:
        check_slice(spec)

    def reads() -> list[KeyRead]:
        return [KeyRead(key, target, spec)]

    return start_get("get", client_for(store_name), [key], reads, version, wait, copy, _only)


def get_batch(
    keys: Iterable[str] | Mapping[str, Any],
    version: int | None = None,
    wait: float | None = None,
    copy: bool = True,
    *,
    store_name: str = DEFAULT_NAME,
) -> Future[dict[str, Any]]:
    """Fetches several keys as they were at one moment.

    Args:
        keys: The keys, or a dict that gives each a destination to fill, or `None`.
        version: The version to get. By default, the newest.
        wait: Seconds to wait if the key or version is missing. By default it fails at once.
        copy: `False` gives copy-on-write views of the store's memory, where it is on this host.
        store_name: The store, if the job has several.

    Returns:
        A future of a dict with each key's value.

    Raises:
        TypeError, ValueError: At the call, for a bad argument.
        MissingKeyError: The key or version is not there; `WaitTimeoutError` once `wait` runs out.
        MismatchError: A destination has another dtype or shape. Nothing was changed.
        VolumeLostError: A volume that held the value has died.
        SerializationError: The value cannot be unpickled in this process.
        NoStoreError, StoreTimeoutError: The store is not running, or does not answer.
    """
    names = checked_keys(keys)
    targets = keys if isinstance(keys, Mapping) else {}
    for target in targets.values():
        _check_copy(copy, target)

    def reads() -> list[KeyRead]:
        return [KeyRead(key, targets.get(key)) for key in names]

    def by_key(values: list[Any]) -> dict[str, Any]:
        return dict(zip(names, values, strict=True))

    return start_get("get_batch", client_for(store_name), names, reads, version, wait, copy, by_key)


def get_state_dict(
    key: str,
    user_state_dict: Any = None,
    strict: bool = True,
    version: int | None = None,
    wait: float | None = None,
    copy: bool = True,
    *,
    direct_rdma: bool = False,
    store_name: str = DEFAULT_NAME,
) -> Future[dict[Any, Any]]:
    """Fetches one whole version of a state dict, in this process's own sharding.

    Args:
        key: The value's name.
        user_state_dict: Its tensors are filled in place, and its other values replaced. It may
            also be a `torch.nn.Module`, which then ends as after `load_state_dict`.
        strict: With `False`, entries that only one side has are skipped. If that leaves no
            tensor, there is a `NotLoadedWarning`.
        direct_rdma: Accepted for TorchStore's sake. It must be false.
        version: The version to get. By default, the newest.
        wait: Seconds to wait if the key or version is missing. By default it fails at once.
        copy: `False` gives copy-on-write views of the store's memory, where it is on this host.
        store_name: The store, if the job has several.

    Returns:
        A future of the state dict, which is `user_state_dict` if that is a dict.

    Raises:
        StateDictMismatchError: The entries differ. Nothing was changed.
        TypeError, ValueError: At the call, for a bad argument.
        MissingKeyError: The key or version is not there; `WaitTimeoutError` once `wait` runs out.
        MismatchError: A destination has another dtype or shape. Nothing was changed.
        VolumeLostError: A volume that held the value has died.
        SerializationError: The value cannot be unpickled in this process.
        NoStoreError, StoreTimeoutError: The store is not running, or does not answer.

    Example:
        version = store.latest("policy", newer_than=version, wait=600).get()
        store.get_state_dict("policy", model.state_dict(), version=version).get()
    """
    key, target = checked_key(key), user_state_dict
    _refuse_direct(direct_rdma)
    if target is not None and not isinstance(target, dict) and not is_module(target):
        raise FerruleTypeError(f"user_state_dict is a dict, a module or None, not {_kind(target)}.")
    _check_copy(copy, target)

    def reads() -> list[KeyRead]:
        return [KeyRead(key, target, None, strict, must_be_dict=True)]

    return start_get(
        "get_state_dict", client_for(store_name), [key], reads, version, wait, copy, _only
    )


def latest(
    key: str,
    newer_than: int | None = None,
    wait: float | None = None,
    *,
    store_name: str = DEFAULT_NAME,
) -> Future[int]:
    """Finds the newest committed version of a key.

    Args:
        key: The value's name.
        newer_than: A version that is not above this one counts as missing.
        wait: Seconds to wait for a missing version. By default it fails at once.
        store_name: The store, if the job has several.

    Returns:
        A future of the version's number.

    Raises:
        TypeError, ValueError: At the call, for a bad argument.
        MissingKeyError: There is no such version; `WaitTimeoutError` once `wait` runs out.
        NoStoreError, StoreTimeoutError: The store is not running, or does not answer.
    """
    key = checked_key(key)
    floor = None if newer_than is None else whole_number("newer_than", newer_than)
    wait, client = checked_wait(wait), client_for(store_name)
    request = Latest(client.new_ticket(), key, floor, wait)
    return client.start(client.ask(request, wait=wait or 0.0), [key], tickets=[request.ticket])


def exists(key: str, *, store_name: str = DEFAULT_NAME) -> Future[bool]:
    """Checks for a key.

    Args:
        key: The value's name.
        store_name: The store, if the job has several.

    Returns:
        A future of whether the key has a committed version.

    Raises:
        TypeError: At the call, if a key is not a string.
        NoStoreError, StoreTimeoutError: The store is not running, or does not answer.
    """
    key = checked_key(key)
    return _ask(store_name, Exists(key), [key])


def keys(prefix: str | None = None, *, store_name: str = DEFAULT_NAME) -> Future[list[str]]:
    """Lists the keys that have a committed version.

    Args:
        prefix: Only keys that start with this are listed.
        store_name: The store, if the job has several.

    Returns:
        A future of the keys, sorted.

    Raises:
        TypeError: At the call, if `prefix` is not a string.
        NoStoreError, StoreTimeoutError: The store is not running, or does not answer.
    """
    prefix = "" if prefix is None else checked_key(prefix)
    changing = [key for key in client_for(store_name).last_calls.copy() if key.startswith(prefix)]
    return _ask(store_name, Keys(prefix), changing)


def delete(key: str, *, store_name: str = DEFAULT_NAME) -> Future[None]:
    """Removes every version of a key. Gets that are under way, and views, are not disturbed.

    Args:
        key: The value's name.
        store_name: The store, if the job has several.

    Returns:
        A future that is done once the key is gone.

    Raises:
        TypeError: At the call, if a key is not a string.
        MissingKeyError: The store has no such key.
        NoStoreError, StoreTimeoutError: The store is not running, or does not answer.
    """
    names = [checked_key(key)]
    return _ask(store_name, Delete(names, must_exist=True), names, changes=True)


def delete_batch(keys: Iterable[str], *, store_name: str = DEFAULT_NAME) -> Future[None]:
    """Removes several keys, and skips those that are missing.

    Args:
        keys: The values' names.
        store_name: The store, if the job has several.

    Returns:
        A future that is done once the keys are gone.

    Raises:
        TypeError: At the call, if a key is not a string.
        NoStoreError, StoreTimeoutError: The store is not running, or does not answer.
    """
    names = checked_keys(keys)
    return _ask(store_name, Delete(names, must_exist=False), names, changes=True)


def flush(
    key: str | None = None,
    version: int | None = None,
    wait: float | None = None,
    *,
    store_name: str = DEFAULT_NAME,
) -> Future[None]:
    """Waits until what has been committed is on disk, in a store that has a `path`.

    Args:
        key: The one key to wait for. By default, every put and delete so far.
        version: With `key`: waits until this version, or a newer one, is on disk.
        wait: With `key`: seconds to wait if it is not committed yet, as when other ranks are still
            putting their shards. By default that fails at once.
        store_name: The store, if the job has several.

    Returns:
        A future that is done once the files and the manifest have been synced. A file that has
        been removed or cut short since it was saved is first written again.

    Raises:
        TypeError, ValueError: At the call, for a bad argument.
        MissingKeyError: The key or version is not there; `WaitTimeoutError` once `wait` runs out.
        SaveError: It cannot be saved, as on a full disk, or the store has no folder.
            `DamagedFileError` if all that is left of it is a damaged file.
        NoStoreError, StoreTimeoutError: The store is not running, or does not answer.

    Example:
        store.put_state_dict(model.state_dict(), "policy", version=step).get()
        store.flush("policy", step, wait=600).get()
    """
    version, wait = checked_version(version), checked_wait(wait)
    if key is None and (version is not None or wait is not None):
        raise FerruleValueError("version and wait are of one key: call flush(key, version, wait).")
    key = None if key is None else checked_key(key)
    return flush_store(client_for(store_name), key, version, wait)


def stats(store_name: str = DEFAULT_NAME) -> Future[dict[str, Any]]:
    """Reports what the store holds, and what this process has moved.

    Args:
        store_name: The store, if the job has several.

    Returns:
        A future of a dict. For the store: `bytes_stored`, `bytes_allocated`, `capacity`, `keys`,
        `readers`, `incomplete`, `lost`, `volumes`, `controller`, `replicas`, `degraded`, `unsaved`,
        `save_error` and `damaged`. For this process: `bytes_read`, `bytes_written`,
        `message_bytes` and `round_trips`.

    Raises:
        NoStoreError, StoreTimeoutError: The store is not running, or does not answer.
    """
    client = client_for(store_name)

    async def collect() -> dict[str, Any]:
        whole = await client.ask(Stats())
        own = "bytes_read", "bytes_written", "message_bytes", "round_trips"
        return whole | {name: getattr(client, name) for name in own}

    return client.start(collect(), ())


def _ask(store: str, request: Request[T], keys: list[str], changes: bool = False) -> Future[T]:
    client = client_for(store)
    return client.start(client.ask(request), keys, changes)


def _check_copy(copy: bool, target: object) -> None:
    if not copy and target is not None:
        raise FerruleValueError(
            "copy=False gives a view of the store's memory, so it cannot fill a destination. "
            "Leave out one of the two."
        )


def _refuse_direct(direct_rdma: bool) -> None:
    if direct_rdma:
        raise FerruleValueError(
            "direct_rdma=True is not supported: readers would see the trainer's live weights, and "
            "so parts of two versions. Leave it out; the store uses RDMA wherever it can. For "
            "one-sided reads of live memory, use ferrule.buffer."
        )


def _kind(value: object) -> str:
    return type(value).__name__
