"""The job's stores by name, kept in the process that founded the job."""

from __future__ import annotations

from typing import NamedTuple

from ferrule.actor import Actor, endpoint, find_controller, get_or_spawn_controller
from ferrule.store._errors import NoStoreError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ferrule._future import Future
    from ferrule.actor import ProcMesh
    from ferrule.store._controller import Controller
    from ferrule.store._operation import Steps
    from ferrule.store._strategy import Strategy
    from ferrule.store._volume import VolumeInfo

_NAME = "ferrule.store"


class StoreInfo(NamedTuple):
    controller: Controller
    volumes: list[VolumeInfo]
    strategy: Strategy
    #: The procs that were started for this store, the controller's first.
    procs: list[ProcMesh]


class Registry(Actor):
    def __init__(self) -> None:
        self._stores: dict[str, StoreInfo] = {}

    @endpoint
    def add(self, name: str, store: StoreInfo) -> bool:
        return self._stores.setdefault(name, store) is store

    @endpoint
    def find(self, name: str) -> StoreInfo | list[str]:
        return self._stores.get(name) or sorted(self._stores)

    @endpoint
    def remove(self, name: str) -> StoreInfo | list[str]:
        return self._stores.pop(name, None) or sorted(self._stores)


def registry() -> Future[Registry]:
    return get_or_spawn_controller(_NAME, Registry)


def no_store(name: str, others: list[str]) -> NoStoreError:
    return NoStoreError(
        f"There is no store named {name!r}. Call ferrule.store.initialize() in any process of "
        "the job, and wait for it."
        + (f" These are running: {', '.join(map(repr, others))}." if others else "")
    )


def look_up(name: str) -> Steps[StoreInfo]:
    yield (found := find_controller(_NAME))
    if found.get() is None:
        raise no_store(name, [])
    yield (reply := found.get().find.call_one(name))
    store: StoreInfo | list[str] = reply.get()
    if isinstance(store, list):
        raise no_store(name, store)
    return store
