"""The store's calls. Bad arguments raise at once; all else comes from the future."""

from __future__ import annotations

from _collections_abc import Mapping
from operator import itemgetter

from ferrule._errors import FerruleTypeError, FerruleValueError
from ferrule.store._checks import (
    DEFAULT_NAME,
    checked_key,
    checked_keys,
    checked_wait,
    whole_number,
)
from ferrule.store._client import client_for
from ferrule.store._get import start_get
from ferrule.store._put import start_put
from ferrule.store._slices import LocalShard, check_slice
from ferrule.store._unpacking import Request

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

    from ferrule._future import Future
    from ferrule.store._operation import Steps
    from ferrule.store._slices import TensorSlice

_only = itemgetter(0)


def put(
    key: str,
    value: Any,
    version: int | None = None,
    *,
    tensor_slice_spec: TensorSlice | None = None,
    store_name: str = DEFAULT_NAME,
) -> Future[None]:
    """Stores a tensor, an array, this rank's shard of a DTensor, or any picklable object.

    `version` labels the put, and groups it with the other shards. With `tensor_slice_spec`,
    `value` is that slice of a larger tensor. Leave `value` unchanged until the future is done.
    """
    if tensor_slice_spec is not None:
        value = LocalShard(value, tensor_slice_spec)
    return start_put("put", store_name, {checked_key(key): value}, version)


def put_batch(
    entries: Mapping[str, Any], version: int | None = None, *, store_name: str = DEFAULT_NAME
) -> Future[None]:
    """Stores several keys. Those that are not sharded become visible together, or none does."""
    if not isinstance(entries, Mapping):
        raise FerruleTypeError(f"entries is a dict of keys and values, not {_kind(entries)}.")
    values = {checked_key(key): value for key, value in entries.items()}
    return start_put("put_batch", store_name, values, version)


def put_state_dict(
    state_dict: Mapping[Any, Any],
    key: str,
    transfer_dtype: Any = None,
    version: int | None = None,
    *,
    store_name: str = DEFAULT_NAME,
) -> Future[None]:
    """Stores a nested state dict as one value. `transfer_dtype` casts its floating tensors."""
    if not isinstance(state_dict, Mapping):
        raise FerruleTypeError(
            f"put_state_dict takes the state dict and then the key, but got {_kind(state_dict)}."
        )
    values = {checked_key(key): state_dict if isinstance(state_dict, dict) else dict(state_dict)}
    return start_put("put_state_dict", store_name, values, version, transfer_dtype)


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
    """One whole version of a value: the newest, or `version`.

    It fills and gives `inplace_tensor` if there is one; a DTensor gets its own shard. `wait` is
    the seconds to wait for a missing key or version. `copy=False` gives a copy-on-write view.
    """
    key, target, spec = checked_key(key), inplace_tensor, tensor_slice_spec
    _check_copy(copy, target)
    if spec is not None:
        check_slice(spec)

    def requests() -> list[Request]:
        return [Request(key, target, spec)]

    return start_get("get", store_name, [key], requests, version, wait, copy, _only)


def get_batch(
    keys: Iterable[str] | Mapping[str, Any],
    version: int | None = None,
    wait: float | None = None,
    copy: bool = True,
    *,
    store_name: str = DEFAULT_NAME,
) -> Future[dict[str, Any]]:
    """Several keys as they were at one moment. A dict gives a destination, or `None`, for each."""
    names = checked_keys(keys)
    targets = keys if isinstance(keys, Mapping) else {}
    for target in targets.values():
        _check_copy(copy, target)

    def requests() -> list[Request]:
        return [Request(key, targets.get(key)) for key in names]

    def by_key(values: list[Any]) -> dict[str, Any]:
        return dict(zip(names, values, strict=True))

    return start_get("get_batch", store_name, names, requests, version, wait, copy, by_key)


def get_state_dict(
    key: str,
    user_state_dict: dict[Any, Any] | None = None,
    strict: bool = True,
    version: int | None = None,
    wait: float | None = None,
    copy: bool = True,
    *,
    store_name: str = DEFAULT_NAME,
) -> Future[dict[Any, Any]]:
    """One whole version of a state dict.

    The tensors of `user_state_dict` are filled, its other values replaced, and it is the result.
    Without `strict`, keys that only one side has are passed over.
    """
    key, target = checked_key(key), user_state_dict
    if target is not None and not isinstance(target, dict):
        raise FerruleTypeError(f"user_state_dict is a dict or None, not {_kind(target)}.")
    _check_copy(copy, target)

    def requests() -> list[Request]:
        return [Request(key, target, None, strict, must_be_dict=True)]

    return start_get("get_state_dict", store_name, [key], requests, version, wait, copy, _only)


def latest(
    key: str,
    newer_than: int | None = None,
    wait: float | None = None,
    *,
    store_name: str = DEFAULT_NAME,
) -> Future[int]:
    """The newest committed version. One that is not above `newer_than` counts as missing."""
    key = checked_key(key)
    floor = None if newer_than is None else whole_number("newer_than", newer_than)
    return _ask(store_name, [key], False, "latest", key, floor, checked_wait(wait))


def exists(key: str, *, store_name: str = DEFAULT_NAME) -> Future[bool]:
    """Whether the key has a committed version."""
    key = checked_key(key)
    return _ask(store_name, [key], False, "exists", key)


def keys(prefix: str | None = None, *, store_name: str = DEFAULT_NAME) -> Future[list[str]]:
    """The committed keys that start with `prefix`, sorted."""
    prefix = "" if prefix is None else checked_key(prefix)
    changing = [key for key in client_for(store_name).changes.copy() if key.startswith(prefix)]
    return _ask(store_name, changing, False, "keys", prefix)


def delete(key: str, *, store_name: str = DEFAULT_NAME) -> Future[None]:
    """Removes every version of a key. Gets that are under way, and views, are not disturbed."""
    names = [checked_key(key)]
    return _ask(store_name, names, True, "delete", names, True)


def delete_batch(keys: Iterable[str], *, store_name: str = DEFAULT_NAME) -> Future[None]:
    """Removes several keys, and passes over those that are missing."""
    names = checked_keys(keys)
    return _ask(store_name, names, True, "delete", names, False)


def stats(store_name: str = DEFAULT_NAME) -> Future[dict[str, Any]]:
    """What the store holds, and what this process has moved."""
    client = client_for(store_name)

    def steps() -> Steps[dict[str, Any]]:
        whole: dict[str, Any] = yield from client.ask(None, "stats")
        own = "bytes_read", "bytes_written", "message_bytes", "round_trips"
        return whole | {name: getattr(client, name) for name in own}

    return client.run(steps(), ())


def _ask(store: str, keys: list[str], changes: bool, name: str, *args: object) -> Future[Any]:
    client = client_for(store)
    return client.run(client.ask(None, name, *args), keys, changes)


def _check_copy(copy: bool, target: object) -> None:
    if not copy and target is not None:
        raise FerruleValueError(
            "copy=False gives a view of the store's memory, so it cannot fill a destination. "
            "Leave out one of the two."
        )


def _kind(value: object) -> str:
    return type(value).__name__
