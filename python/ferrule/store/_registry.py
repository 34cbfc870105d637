"""The job's stores by name, kept in the process that founded the job."""

from __future__ import annotations

from typing import NamedTuple

from ferrule._future import Future
from ferrule._messaging import Route
from ferrule.actor import Actor, ProcMesh, endpoint, find_controller, get_or_spawn_controller
from ferrule.store._controller import Controller, JournalHolder
from ferrule.store._errors import NoStoreError
from ferrule.store._strategy import Strategy
from ferrule.store._volume import VolumeInfo

_NAME = "ferrule.store"
#: Where the registry lives, for messages.
FIRST_PROCESS = "the process that started the job"


class StoreInfo(NamedTuple):
    controller: Controller
    volumes: list[VolumeInfo]
    strategy: Strategy
    #: The procs that were started for this store, the controller's first.
    procs: list[ProcMesh]
    journal: JournalHolder
    replicas: int
    #: The controller's number for this list of volumes.
    roster: int
    #: For a store with a folder: the proc that saves to it.
    saver: ProcMesh | None


class RemoteStore(NamedTuple):
    """Another job's store, as `connect` was told of it."""

    address: str
    #: The gateway's.
    secret: bytes


class Welcome(NamedTuple):
    """What a process needs to use another job's store."""

    #: That job's key.
    secret: bytes
    #: The host of the process that made this.
    host_id: str
    routes: dict[str, Route]
    #: A `StoreInfo`, pickled.
    store: bytes


class Registry(Actor):
    """If no store has the name, `find` and `remove` return the names that there are."""

    def __init__(self) -> None:
        self._stores: dict[str, StoreInfo | RemoteStore] = {}

    @endpoint
    def add(self, name: str, store: StoreInfo | RemoteStore) -> bool:
        return self._stores.setdefault(name, store) is store

    @endpoint
    def update(self, name: str, store: StoreInfo) -> None:
        """Takes a later list of the same store's volumes."""
        known = self._stores.get(name)
        if isinstance(known, StoreInfo) and known.procs[0].id == store.procs[0].id:
            self._stores[name] = max(known, store, key=lambda each: each.roster)

    @endpoint
    def find(self, name: str) -> StoreInfo | RemoteStore | list[str]:
        return self._stores.get(name) or sorted(self._stores)

    @endpoint
    def remove(self, name: str) -> StoreInfo | RemoteStore | list[str]:
        return self._stores.pop(name, None) or sorted(self._stores)


def registry() -> Future[Registry]:
    return get_or_spawn_controller(_NAME, Registry)


def find_registry() -> Future[Registry | None]:
    """Unlike `registry`, this spawns none."""
    return find_controller(_NAME)


def no_store(name: str, others: list[str]) -> NoStoreError:
    return NoStoreError(
        f"There is no store named {name!r}. Call ferrule.store.initialize() in any process of "
        "the job, and wait for it."
        + (f" These are running: {', '.join(map(repr, others))}." if others else "")
    )
