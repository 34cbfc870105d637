"""A tensor store: put values in one sharding, get them in another, and never see half a version.

    store.initialize().get()
    store.put_state_dict(model.state_dict(), "policy", version=1).get()
    store.get_state_dict("policy", other.state_dict()).get()

Every call returns a future for `.get()` or `await`. Bad arguments raise at the call, and all other
errors come from the future.
"""

# A map of this package:
#   _api, _lifecycle, _spmd   the public calls; starting and ending a store
#   _options, _last_save      their arguments; the save with which a store ends
#   _client/                  what a call does in the caller's process: planning, and all copying
#   _protocol                 the requests between a client and the controller
#   _controller/              the one actor that knows keys, versions and where their bytes are
#   _volume/                  the actors that own the memory
#   _sync/                    subscribers, and the relays that fetch changes for them
#   _gateway                  letting another job use a store
#   _saving/                  the actor that loads and saves a store's folder, and its format
#   _registry                 the job's stores, by name
#   _regions                  which blocks to copy between two shardings

from ferrule._public import publish
from ferrule.store._api import (
    delete,
    delete_batch,
    exists,
    flush,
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
    DamagedFileError,
    DegradedWarning,
    MismatchError,
    MissingKeyError,
    NoStoreError,
    NotLoadedWarning,
    PutAgainError,
    SaveError,
    SegmentGoneError,
    StateDictMismatchError,
    StoreError,
    StoreFullError,
    StoreTimeoutError,
    VersionError,
    VolumeLostError,
    WaitTimeoutError,
)
from ferrule.store._gateway import address, connect
from ferrule.store._lifecycle import add_volumes, initialize, shutdown
from ferrule.store._logging import init_logging
from ferrule.store._slices import LocalShard, TensorSlice
from ferrule.store._spmd import initialize_spmd
from ferrule.store._strategy import HostStrategy, LocalRankStrategy, Strategy
from ferrule.store._sync import Entry, Place, PullResult, Subscriber, describe
from ferrule.store._tracker import LatencyTracker, Record

__all__ = [
    "DamagedFileError",
    "DegradedWarning",
    "Entry",
    "HostStrategy",
    "LatencyTracker",
    "LocalRankStrategy",
    "LocalShard",
    "MismatchError",
    "MissingKeyError",
    "NoStoreError",
    "NotLoadedWarning",
    "Place",
    "PullResult",
    "PutAgainError",
    "Record",
    "SaveError",
    "SegmentGoneError",
    "StateDictMismatchError",
    "StoreError",
    "StoreFullError",
    "StoreTimeoutError",
    "Strategy",
    "Subscriber",
    "TensorSlice",
    "VersionError",
    "VolumeLostError",
    "WaitTimeoutError",
    "add_volumes",
    "address",
    "connect",
    "delete",
    "delete_batch",
    "describe",
    "exists",
    "flush",
    "get",
    "get_batch",
    "get_state_dict",
    "init_logging",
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

publish(globals())
