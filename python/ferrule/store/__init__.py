"""A tensor store: put values in one sharding, get them in another, and never see half a version."""

from ferrule.store._api import (
    delete,
    delete_batch,
    exists,
    get,
    get_batch,
    get_state_dict,
    keys,
    latest,
    put,
    put_batch,
    put_state_dict,
    stats,
)
from ferrule.store._errors import (
    MismatchError,
    MissingKeyError,
    NoStoreError,
    StateDictMismatchError,
    StoreError,
    StoreFullError,
    VersionError,
    VolumeLostError,
    WaitTimeoutError,
)
from ferrule.store._lifecycle import initialize, shutdown
from ferrule.store._slices import LocalShard, TensorSlice
from ferrule.store._spmd import initialize_spmd
from ferrule.store._strategy import HostStrategy, LocalRankStrategy, Strategy
from ferrule.store._tracker import LatencyTracker, Record

__all__ = [
    "HostStrategy",
    "LatencyTracker",
    "LocalRankStrategy",
    "LocalShard",
    "MismatchError",
    "MissingKeyError",
    "NoStoreError",
    "Record",
    "StateDictMismatchError",
    "StoreError",
    "StoreFullError",
    "Strategy",
    "TensorSlice",
    "VersionError",
    "VolumeLostError",
    "WaitTimeoutError",
    "delete",
    "delete_batch",
    "exists",
    "get",
    "get_batch",
    "get_state_dict",
    "initialize",
    "initialize_spmd",
    "keys",
    "latest",
    "put",
    "put_batch",
    "put_state_dict",
    "shutdown",
    "stats",
]
