"""Starting and stopping a store."""

from __future__ import annotations

from functools import partial

from ferrule._errors import FerruleTypeError, FerruleValueError
from ferrule._future import wait_all
from ferrule._settings import size
from ferrule._threads import in_thread
from ferrule.actor import ProcMesh, this_host
from ferrule.store import _client
from ferrule.store._checks import DEFAULT_NAME, check_name, whole_number
from ferrule.store._controller import Controller
from ferrule.store._errors import StoreError
from ferrule.store._registry import StoreInfo, no_store, registry
from ferrule.store._strategy import HostStrategy, Strategy
from ferrule.store._volume import Volume, VolumeInfo

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ferrule._future import Future

#: For each store that all ranks started together: how they stop it together.
collective_stops: dict[str, Callable[[], None]] = {}


class Options:
    """What every way of starting a store takes, checked."""

    def __init__(
        self, name: str, strategy: Strategy | None, capacity: int | str | None, keep: int
    ) -> None:
        check_name(name)
        if strategy is not None and not isinstance(strategy, Strategy):
            raise FerruleTypeError(
                f"strategy is an object such as LocalRankStrategy(), not {strategy!r}."
            )
        if isinstance(capacity, str):
            try:
                capacity = size(capacity)
            except ValueError as error:
                raise FerruleValueError(f"capacity cannot be {capacity!r}: {error}.") from None
        self.name, self.strategy = name, strategy or HostStrategy()
        self.capacity = None if capacity is None else whole_number("capacity", capacity, 1)
        self.keep = whole_number("keep", keep, 1)


def initialize(
    num_storage_volumes: int | None = None,
    strategy: Strategy | None = None,
    mesh: ProcMesh | None = None,
    capacity: int | str | None = None,
    keep: int = 1,
    *,
    store_name: str = DEFAULT_NAME,
) -> Future[None]:
    """Starts a store that every proc of the job can use.

    With `mesh`, each of its procs gets a volume, or the first `num_storage_volumes` do. Without,
    that many procs are started on this host. `capacity` limits the bytes in all volumes together,
    and the last `keep` versions of each key stay readable.
    """
    options = Options(store_name, strategy, capacity, keep)
    if mesh is not None and not isinstance(mesh, ProcMesh):
        raise FerruleTypeError(f"mesh is a ProcMesh, from spawn_procs(), not {mesh!r}.")
    volumes = 1 if mesh is None else len(mesh)
    if num_storage_volumes is not None:
        volumes = whole_number("num_storage_volumes", num_storage_volumes, 1)
    if mesh is not None and volumes > len(mesh):
        raise FerruleValueError(
            f"A mesh of {len(mesh)} procs cannot hold {volumes} volumes. Leave out "
            "num_storage_volumes to get one in each."
        )

    def start() -> None:
        if mesh is None:
            procs = this_host().spawn_procs({"volumes": volumes}, name=f"{store_name}-volume")
            assemble(options, procs, [procs])
        else:
            assemble(options, mesh.flatten("volumes").slice(volumes=slice(volumes)), [])

    return in_turn(store_name, start)


def in_turn(name: str, work: Callable[[], None]) -> Future[None]:
    """Runs after this process's earlier calls that change the store, and before its later ones."""
    earlier = _client.unfinished_changes(name)

    def run() -> None:
        wait_all(earlier, None)
        work()

    future = in_thread("store", run)
    _client.hold_calls(name, future)
    return future


def assemble(options: Options, mesh: ProcMesh, owned: list[ProcMesh]) -> None:
    """Puts a volume in each proc of `mesh`. On failure, leaves nothing running."""
    name, actors = options.name, []
    try:
        stores = registry().get()
        if not isinstance(stores.find.call_one(name).get(), StoreInfo):
            owned.insert(0, this_host().spawn_procs(name=f"{name}-controller"))
            actors.append(mesh.spawn(f"{name}-volume", Volume))
            volumes = _describe(actors[0])
            controller = owned[0].spawn(
                f"{name}-controller", Controller, volumes, options.capacity, options.keep
            )
            controller.initialized.get()
            store = StoreInfo(controller, volumes, options.strategy, owned)
            if stores.add.call_one(name, store).get():
                return
        raise StoreError(
            f"A store named {name!r} is already running. Use it, shut it down first, or give "
            "the new one another store_name=."
        )
    except BaseException:
        _stop(actors, owned)
        raise


def _describe(mesh: Volume) -> list[VolumeInfo]:
    return [VolumeInfo(mesh.slice(**at), *facts) for at, facts in mesh.describe.call().get()]


def _stop(volumes: list[Volume], procs: list[ProcMesh]) -> None:
    wait_all([mesh.stop() for mesh in procs[:1]], None)
    wait_all([volume.stop() for volume in volumes], None)
    wait_all([mesh.stop() for mesh in procs[1:]], None)


def shutdown(store_name: str = DEFAULT_NAME) -> Future[None]:
    """Ends the store and frees its memory. Views stay valid, and a mesh that was given goes on."""
    check_name(store_name)
    return in_turn(store_name, collective_stops.pop(store_name, partial(dismantle, store_name)))


def dismantle(name: str) -> None:
    store = registry().get().remove.call_one(name).get()
    if not isinstance(store, StoreInfo):
        raise no_store(name, store)
    _stop([volume.actor for volume in store.volumes], store.procs)
