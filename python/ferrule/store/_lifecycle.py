"""Starting and stopping a store."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from ferrule._errors import FerruleValueError
from ferrule._future import Future, copy_outcome, error_of, wait_all, wait_for
from ferrule._messaging import job
from ferrule._threads import in_thread
from ferrule.actor import ActorError, ProcMesh, this_host, this_proc
from ferrule.store._checks import DEFAULT_NAME, check_name, whole_number
from ferrule.store._client import (
    StoreFuture,
    has_client,
    hold_calls,
    is_death,
    unfinished_calls,
)
from ferrule.store._controller import Controller, JournalHolder, Policy
from ferrule.store._errors import (
    DegradedWarning,
    StoreError,
    listing,
    no_answer,
)
from ferrule.store._last_save import save_at_exit, save_before_shutdown
from ferrule.store._options import Options, check_mesh, checked_capacity
from ferrule.store._registry import FIRST_PROCESS, RemoteStore, StoreInfo, no_store, registry
from ferrule.store._saving import Saver
from ferrule.store._settings import TIMEOUT
from ferrule.store._strategy import Strategy
from ferrule.store._volume import Volume, VolumeInfo

T = TypeVar("T")

#: The `max_restarts` of the store's own procs, which is meant as no limit.
_RESTARTS = 1_000_000
#: How often a call to the controller is made, if each time it dies before it answers.
_ATTEMPTS = 5

#: For each store that all ranks started together: how they stop it together.
collective_stops: dict[str, Callable[[bool], None]] = {}


def initialize(
    num_storage_volumes: int | None = None,
    strategy: Strategy | None = None,
    mesh: ProcMesh | None = None,
    capacity: int | str | None = None,
    keep: int = 1,
    *,
    replicas: int = 1,
    path: str | os.PathLike[str] | None = None,
    store_name: str = DEFAULT_NAME,
) -> Future[None]:
    """Starts a store that every proc of the job can use.

    Args:
        num_storage_volumes: Without `mesh`, the procs to start on this host, by default one for
            each copy. With it, how many of its procs get a volume, all by default.
        strategy: Chooses the volume for each writer. By default, `HostStrategy()`.
        mesh: The procs that hold the volumes. This is how a store spans hosts.
        capacity: The most bytes in all volumes together, as a number or as `"20GiB"`.
        keep: How many of each key's versions stay readable.
        replicas: The copies of each value, on different hosts where there are enough.
        path: A folder on this host, which is made if need be. The store begins with what was saved
            there, saves what is committed in the background, and loads it again if a volume dies.
        store_name: A name, by which several stores can run side by side.

    Returns:
        A future that is done once the store runs. This process's later calls wait for that.

    Raises:
        TypeError, ValueError: At the call, for a bad argument.
        StoreError: A store of this name is already running.
        SaveError: The folder cannot be used; `DamagedFileError` if its manifest is damaged.
        StoreFullError: What the folder holds does not fit.
        StoreTimeoutError: A proc did not answer within `store_timeout`.
        SupervisionError: A proc of `mesh` has died.

    Example:
        trainers = this_host().spawn_procs({"gpus": 8})
        store.initialize(mesh=trainers, keep=2).get()
    """
    options = Options(store_name, strategy, capacity, keep, replicas, path)
    if mesh is not None:
        check_mesh(mesh)
    volumes = options.replicas if mesh is None else len(mesh)
    if num_storage_volumes is not None:
        volumes = whole_number("num_storage_volumes", num_storage_volumes, 1)
    if mesh is not None and volumes > len(mesh):
        raise FerruleValueError(
            f"A mesh of {len(mesh)} procs cannot hold {volumes} volumes. Leave out "
            "num_storage_volumes to get one in each."
        )
    options.check_volumes(volumes)

    def start() -> None:
        if mesh is None:
            # With one copy and no folder, a restarted volume would have nothing to get back.
            restart = options.replicas > 1 or options.path is not None
            procs = _spawn(f"{store_name}-volume", {"volumes": volumes}, restart)
            assemble(options, procs, [procs])
        else:
            assemble(options, mesh.flatten("volumes").slice(volumes=slice(volumes)), [])

    # Here and not on the thread below, since only the main thread can take charge of SIGTERM.
    job()
    return in_turn(store_name, start)


def _spawn(name: str, per_host: dict[str, int] | None = None, restart: bool = True) -> ProcMesh:
    host = this_host()
    # A proc that is a thread cannot die alone.
    restarts = _RESTARTS if restart and not host._members[0].threads else 0
    return host.spawn_procs(per_host, name=name, max_restarts=restarts)


def add_volumes(
    mesh: ProcMesh, *, capacity: int | str | None = None, store_name: str = DEFAULT_NAME
) -> Future[None]:
    """Gives a running store one more volume in each proc of a mesh.

    Writers choose among all volumes from then on, a put that does not fit in its own goes to
    another, and missing copies are made. The new volumes end when this process does.

    Args:
        mesh: The procs that hold the new volumes. None may have one of this store yet.
        capacity: The store's new limit, as for `initialize`. By default it stays as it is.
        store_name: The store, if the job has several.

    Returns:
        A future that is done once the store can use them.

    Raises:
        TypeError, ValueError: At the call, for a bad argument.
        StoreError: A proc of `mesh` has a volume of this store already.
        NoStoreError, StoreTimeoutError: The store is not running, or does not answer.
        SupervisionError: A proc of `mesh` has died.

    Example:
        store.add_volumes(spare_hosts.spawn_procs()).get()
    """
    check_name(store_name)
    check_mesh(mesh)
    limit = checked_capacity(capacity)

    def add() -> None:
        stores, store = _result(registry()), find_store(store_name)
        actors = mesh.flatten("volumes").spawn(f"{store_name}-volume", Volume, store.controller)
        try:
            roster, volumes = _enlist(store.controller, actors, True, limit)
        except BaseException:
            wait_for(actors.stop(), TIMEOUT.get())
            raise
        _result(stores.update.call_one(store_name, store._replace(volumes=volumes, roster=roster)))
        save_at_exit(store_name, store)

    return in_turn(store_name, add, replaces_store=False)


def find_store(name: str) -> StoreInfo:
    store = _result(_result(registry()).find.call_one(name))
    if isinstance(store, RemoteStore):
        raise StoreError(f"The store {name!r} is another job's. Make this call in that job.")
    if not isinstance(store, StoreInfo):
        raise no_store(name, store)
    return store


def _enlist(
    controller: Controller, actors: Volume, grows: bool = False, capacity: int | None = None
) -> tuple[int, list[VolumeInfo]]:
    """Tells the controller of new volumes, and gives its roster."""
    infos = _result(actors.describe.call(), "the new volumes").values()
    for _ in range(_ATTEMPTS):
        reply = controller.add_volumes.call_one(infos, grows, capacity)
        if not wait_for(reply, TIMEOUT.get()):
            raise no_answer("the store's controller", TIMEOUT.get(), "The call was given up.")
        if not is_death(error_of(reply)):
            break
    with _own_errors():
        return reply.get()


@contextmanager
def _own_errors() -> Iterator[None]:
    """Raises a `StoreError` of one of the store's actors as itself."""
    try:
        yield
    except ActorError as error:
        if isinstance(error.exception, StoreError):
            raise error.exception from None
        raise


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
    """Starts the controller, puts a volume in each proc of `mesh`, and loads the folder.

    `owned` has the procs that end with the store. On failure, nothing is left running.
    """
    name, saver, owns_volumes = options.name, None, bool(owned)
    actors: list[Any] = []
    try:
        stores = _result(registry())
        if isinstance(_result(stores.find.call_one(name)), list):
            owned.insert(0, _spawn(f"{name}-controller"))
            saver = _spawn(f"{name}-saver") if options.path else None
            actors.append(journal := this_proc().spawn(f"{name}-journal", JournalHolder))
            saves_as = os.urandom(6).hex() if options.path else ""
            policy = Policy(
                options.capacity, options.keep, options.replicas, saves_as, owns_volumes
            )
            socket = _result(journal.socket.call_one())
            controller = owned[0].spawn(f"{name}-controller", Controller, socket, policy)
            actors.append(mesh.spawn(f"{name}-volume", Volume, controller))
            roster, volumes = _enlist(controller, actors[-1])
            store = StoreInfo(
                controller,
                volumes,
                options.strategy,
                owned,
                journal,
                policy.replicas,
                roster,
                saver,
            )
            if saver is not None:
                _load(options, store, saver)
            if _result(stores.add.call_one(name, store)):
                save_at_exit(name, store)
                return
        raise StoreError(
            f"A store named {name!r} is already running. Use it, shut it down first, or give "
            "the new one another store_name=."
        )
    except BaseException:
        _stop(actors, owned, saver)
        raise


def _load(options: Options, store: StoreInfo, proc: ProcMesh) -> None:
    saver = proc.spawn(f"{options.name}-saver", Saver, options.name, store, options.path)
    who, damage = f"the proc that reads {options.path}", []
    with _own_errors():
        for key, versions in _result(saver.contents.call_one(), who).items():
            for saved in versions[-options.keep :]:
                if reason := _result(saver.load.call_one(key, saved, options.keep), who):
                    damage.append(reason)
        _result(saver.begin.call_one(), who)
    if damage:
        warnings.warn(
            f"The store {options.name!r} will not serve some of its saved versions. "
            f"{listing(damage, 8, ' ')} See stats()['damaged'].",
            DegradedWarning,
            stacklevel=1,
        )


def _result(reply: Future[T], who: str = FIRST_PROCESS) -> T:
    if not wait_for(reply, TIMEOUT.get()):
        raise no_answer(who, TIMEOUT.get(), "The call was given up.")
    return reply.get()


def _stop(actors: list[Any], procs: list[ProcMesh], saver: ProcMesh | None) -> bool:
    """Stops the saver, the controller's proc, which is the first, the actors, and the other procs.

    Returns whether all has stopped. Stopping a proc ends in force, so it needs no deadline.
    """
    if saver is not None:
        wait_for(saver.stop())
    wait_all([mesh.stop() for mesh in procs[:1]])
    stopped = wait_all([actor.stop() for actor in actors], TIMEOUT.get())
    wait_all([mesh.stop() for mesh in procs[1:]])
    return stopped or len(procs) > 1


def shutdown(store_name: str = DEFAULT_NAME, *, save: bool = True) -> Future[None]:
    """Ends the store and frees its memory. Views stay valid, and a mesh that was given goes on.

    For another job's store, from `connect`, it only disconnects.

    Args:
        store_name: The store, if the job has several.
        save: Whether a store with a folder first saves all that is committed, as `flush` does.

    Returns:
        A future that is done once the store has ended. This process's puts finish first.

    Raises:
        SaveError: Something could not be saved. The store goes on, so that nothing is lost.
        NoStoreError, StoreTimeoutError: The store is not running, or does not answer.
    """
    check_name(store_name)
    stop = collective_stops.get(store_name, partial(dismantle, store_name))
    return in_turn(store_name, partial(stop, save))


def dismantle(name: str, save: bool) -> None:
    store = _result(_result(registry()).find.call_one(name))
    if save and isinstance(store, StoreInfo) and store.saver is not None:
        save_before_shutdown(name, store)
    removed = _result(_result(registry()).remove.call_one(name))
    if isinstance(removed, RemoteStore):
        return
    if not isinstance(removed, StoreInfo):
        raise no_store(name, removed)
    actors = [removed.journal, *(volume.actor for volume in removed.volumes)]
    if not _stop(actors, removed.procs, removed.saver):
        effect = "The store has ended, but that volume's memory is still held."
        raise no_answer(f"a volume of the store {name!r}", TIMEOUT.get(), effect)
