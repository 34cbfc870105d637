"""Starting and stopping a store."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from ferrule._errors import FerruleTypeError, FerruleValueError
from ferrule._future import Future, copy_outcome, wait_all, wait_for
from ferrule._messaging import job
from ferrule._settings import size
from ferrule._threads import in_thread
from ferrule.actor import ProcMesh, this_host
from ferrule.store._checks import DEFAULT_NAME, check_name, whole_number
from ferrule.store._client import StoreFuture, has_client, hold_calls, unfinished_calls
from ferrule.store._controller import Controller
from ferrule.store._errors import StoreError, no_answer
from ferrule.store._registry import FIRST_PROCESS, RemoteStore, StoreInfo, no_store, registry
from ferrule.store._settings import TIMEOUT
from ferrule.store._strategy import HostStrategy, Strategy
from ferrule.store._volume import Volume

T = TypeVar("T")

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

    Args:
        num_storage_volumes: Without `mesh`, the procs to start on this host, one by default.
            With it, how many of its procs get a volume, all by default.
        strategy: Chooses the volume for each writer. By default, `HostStrategy()`.
        mesh: The procs that hold the volumes. This is how a store spans hosts.
        capacity: The most bytes in all volumes together, as a number or as `"20GiB"`.
        keep: How many of each key's versions stay readable.
        store_name: A name, by which several stores can run side by side.

    Returns:
        A future that is done once the store runs. This process's later calls wait for that.

    Raises:
        TypeError, ValueError: At the call, for a bad argument.
        StoreError: A store of this name is already running.
        StoreTimeoutError: A proc did not answer within `store_timeout`.
        SupervisionError: A proc of `mesh` has died.

    Example:
        trainers = this_host().spawn_procs({"gpus": 8})
        store.initialize(mesh=trainers, keep=2).get()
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

    # Here and not on the thread below, since only the main thread can take charge of SIGTERM.
    job()
    return in_turn(store_name, start)


def in_turn(name: str, work: Callable[[], T], replaces_store: bool = True) -> Future[T]:
    """Runs after this process's earlier calls that change the store, and before its later ones.

    Unless it `replaces_store`, a process that is connected stays so, and its calls do not wait.
    """
    earlier = unfinished_calls(name)

    def run() -> T:
        wait_all(earlier)
        return work()

    future: StoreFuture[T] = StoreFuture()
    if replaces_store or not has_client(name):
        hold_calls(name, future)
    in_thread("store-setup", run).add_done_callback(lambda done: copy_outcome(done, future))
    return future


def assemble(options: Options, mesh: ProcMesh, owned: list[ProcMesh]) -> None:
    """Puts a volume in each proc of `mesh`, and starts the controller.

    `owned` has the procs that end with the store. On failure, nothing is left running.
    """
    name, actors = options.name, []
    try:
        stores = _result(registry())
        if isinstance(_result(stores.find.call_one(name)), list):
            owned.insert(0, this_host().spawn_procs(name=f"{name}-controller"))
            actors.append(mesh.spawn(f"{name}-volume", Volume))
            volumes = _result(actors[0].describe.call(), "the new volumes").values()
            controller = owned[0].spawn(
                f"{name}-controller", Controller, volumes, options.capacity, options.keep
            )
            _result(controller.initialized, "the new controller")
            store = StoreInfo(controller, volumes, options.strategy, owned)
            if _result(stores.add.call_one(name, store)):
                return
        raise StoreError(
            f"A store named {name!r} is already running. Use it, shut it down first, or give "
            "the new one another store_name=."
        )
    except BaseException:
        _stop(actors, owned)
        raise


def _result(reply: Future[T], who: str = FIRST_PROCESS) -> T:
    if not wait_for(reply, TIMEOUT.get()):
        raise no_answer(who, TIMEOUT.get(), "The call was given up.")
    return reply.get()


def _stop(volumes: list[Volume], procs: list[ProcMesh]) -> bool:
    """Stops the controller's proc, which is the first, then the volumes, then their own procs.

    Returns whether all has stopped. Stopping a proc ends in force, so it needs no deadline.
    """
    wait_all([mesh.stop() for mesh in procs[:1]])
    stopped = wait_all([volume.stop() for volume in volumes], TIMEOUT.get())
    wait_all([mesh.stop() for mesh in procs[1:]])
    return stopped or len(procs) > 1


def shutdown(store_name: str = DEFAULT_NAME) -> Future[None]:
    """Ends the store and frees its memory. Views stay valid, and a mesh that was given goes on.

    For another job's store, from `connect`, it only disconnects.

    Args:
        store_name: The store, if the job has several.

    Returns:
        A future that is done once the store has ended. This process's puts finish first.

    Raises:
        NoStoreError, StoreTimeoutError: The store is not running, or does not answer.
    """
    check_name(store_name)
    return in_turn(store_name, collective_stops.pop(store_name, partial(dismantle, store_name)))


def dismantle(name: str) -> None:
    store = _result(_result(registry()).remove.call_one(name))
    if isinstance(store, RemoteStore):
        return
    if not isinstance(store, StoreInfo):
        raise no_store(name, store)
    if not _stop([volume.actor for volume in store.volumes], store.procs):
        effect = "The store has ended, but that volume's memory is still held."
        raise no_answer(f"a volume of the store {name!r}", TIMEOUT.get(), effect)
