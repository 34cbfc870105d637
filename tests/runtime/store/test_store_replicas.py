"""Copies: where they go, reading when one is lost, making it again, and adding volumes."""

import os
import signal

import numpy as np
import pytest
from store_kit import (
    LONG,
    MIB,
    Worker,
    chunks,
    filled,
    kill_and_wait,
    on,
    resume,
    stall,
    until,
)

import ferrule
from ferrule.store import (
    DegradedWarning,
    LocalRankStrategy,
    StoreError,
    StoreFullError,
    VolumeLostError,
)
from ferrule.store._controller.directory import Directory


@pytest.fixture(params=["shm", "buffers"])
def transport(request):
    """Procs that start meanwhile have the setting too, so volumes also copy through buffers."""
    ferrule.configure(store_shared_memory=request.param == "shm")
    yield
    ferrule.configure(store_shared_memory=None)


def stored_in(store):
    return [volume["bytes_stored"] for volume in store.stats()["volumes"]]


def lose(store, index):
    """Kills a volume, and waits until its copies have been made again."""
    kill_and_wait(store.volume_pids()[index])
    until(lambda: not (stats := store.stats())["volumes"][index]["alive"] and not stats["degraded"])


def test_values_outlive_one_volume_after_another(transport, new_store, new_procs):
    store, matrix = new_store(mesh=new_procs(4), replicas=2), np.arange(600).reshape(20, 30)
    store.put("large", filled(1))
    for number in range(3):
        store.put("small", {"step": number, "empty": np.zeros(0)})
        store.put("spare", filled(number, 800))
    for shard, spec in chunks(matrix, 2, 1):
        store.put("sharded", shard, 1, tensor_slice_spec=spec)
    size = stored_in(store)[0]
    assert stored_in(store) == [size, size, 0, 0] and size > 2 * MIB
    lose(store, 0)
    lose(store, 1)
    assert stored_in(store) == [0, 0, size, size]
    # The controller has yet to learn of this death.
    os.kill(store.volume_pids()[2], signal.SIGKILL)
    assert (store.get("large") == 1).all() and (store.get("spare", copy=False) == 2).all()
    assert store.get("small")["step"] == 2 and (store.get("sharded") == matrix).all()
    until(lambda: len(store.stats()["degraded"]) == 4)
    assert store.stats()["lost"] == []

    with pytest.warns(DegradedWarning, match="Too few volumes"):
        store.put("large", filled(2))
    store.add_volumes(new_procs())
    until(lambda: not store.stats()["degraded"])
    kill_and_wait(store.volume_pids()[3])
    assert (store.get("large") == 2).all() and (store.get("sharded") == matrix).all()
    kill_and_wait(store.volume_pids()[4])
    until(lambda: len(store.stats()["lost"]) == 4)
    with pytest.raises(VolumeLostError, match="So are the other copies"):
        store.get("large")


def test_a_get_falls_back_on_a_copy_before_the_controller_knows(transport, new_store, new_procs):
    from ferrule.store._client import access

    store, reader = new_store(mesh=new_procs(2), replicas=2), new_procs().spawn("reader", Worker)
    store.put("k", {"a": filled(1), "b": filled(2)})
    pids = store.volume_pids()

    def get():
        reach = access.Access.reach

        async def kill_first(self, places):
            access.Access.reach = reach
            kill_and_wait(pids[places[0][1].volume])
            await reach(self, places)

        access.Access.reach = kill_first
        return store.get("k")

    assert [int(array.min()) for array in on(reader, get).values()] == [1, 2]


def test_a_transfer_that_loses_its_volume_goes_on_from_the_copy(new_store, new_procs):
    store, reader = new_store(mesh=new_procs(2), replicas=2), new_procs().spawn("reader", Worker)
    store.put("k", filled(7))
    pids = store.volume_pids()

    def get():
        from ferrule.store._client.access import Access

        ferrule.configure(store_shared_memory=False, buffer_backend="tcp")
        run = Access._run

        async def kill_first(self, *args):
            Access._run = run
            kill_and_wait(pids[next(iter(self._actions))])
            return await run(self, *args)

        Access._run = kill_first
        return store.get("k")

    assert (on(reader, get) == 7).all()


def test_a_put_that_loses_a_volume_is_done_only_with_two_copies(new_store, new_procs):
    store = new_store(mesh=new_procs(3), replicas=2)
    [(top, first), (bottom, second)] = chunks(filled(5, 4 * MIB), 2, 0)
    store.put("k", top, 1, tensor_slice_spec=first)
    stall(lambda: store.start("put", "k", bottom, 1, tensor_slice_spec=second))
    lose(store, 1)
    resume()
    assert stored_in(store)[2] >= 2 * MIB
    until(lambda: stored_in(store) == [4 * MIB, 0, 4 * MIB] and not store.stats()["degraded"])
    kill_and_wait(store.volume_pids()[0])
    assert (store.get("k") == 5).all()


def test_the_stores_own_volumes_are_restarted_and_filled_again(new_store):
    store = new_store(replicas=2)
    store.put("k", filled(3))
    for index in 0, 1:
        kill_and_wait(pid := store.volume_pids()[index])
        until(lambda: pid not in store.volume_pids() and not store.stats()["degraded"])
    assert stored_in(store) == [2 * MIB] * 2 and (store.get("k") == 3).all()


def test_a_volume_comes_back_empty_with_its_restarted_proc(new_store, new_procs):
    procs = new_procs()
    store = new_store(mesh=procs)
    store.put("k", filled(1))
    [pid] = store.volume_pids()
    procs.restart(0).get(LONG)
    until(lambda: store.volume_pids() != [pid])
    store.kill_controller()
    with pytest.raises(VolumeLostError, match="'k'"):
        store.get("k")
    store.put("k", filled(2))
    assert (store.get("k") == 2).all()


def test_capacity_counts_every_copy_and_can_be_raised(new_store, new_procs):
    store = new_store(replicas=2, capacity=5 * MIB)
    store.put("a", filled(1))
    with pytest.raises(StoreFullError, match="for its copies"):
        store.put("b", filled(2))
    store.add_volumes(new_procs(), capacity="8MiB")
    store.kill_controller()
    store.put("b", filled(2))
    assert (store.stats()["capacity"], store.stored()) == (8 * MIB, 8 * MIB)


def test_a_proc_is_refused_a_second_volume(new_store, new_procs):
    procs = new_procs(3)
    store = new_store(2, mesh=procs, replicas=2)
    store.put("k", filled(1))
    with pytest.raises(StoreError, match=r"rank 0 has volume 0 .*, rank 1 has volume 1 [^,]*\. A"):
        store.add_volumes(procs, capacity=MIB)
    assert (len(store.volume_pids()), store.stats()["capacity"]) == (2, None)
    store.add_volumes(procs.slice(ranks=2))
    pid = store.volume_pids()[2]
    procs.restart(2).get(LONG)
    until(lambda: pid not in store.volume_pids())
    with pytest.raises(StoreError, match="rank 0 has volume 2"):
        store.add_volumes(procs.slice(ranks=2))
    lose(store, 0)
    assert stored_in(store) == [0, 2 * MIB, 2 * MIB] and (store.get("k") == 1).all()


def test_added_volumes_take_writers_and_what_does_not_fit(new_store, new_procs, workers):
    first = new_procs()
    store, second = new_store(mesh=first, strategy=LocalRankStrategy()), workers.slice(ranks=1)
    on(second, store.put, "old", filled(1))

    def fill_up():
        from ferrule.store._volume import actor

        actor.headroom = lambda: (0, "the host")

    on(first.spawn("spy", Worker), fill_up)
    with pytest.raises(StoreFullError):
        store.put("spilled", filled(2))
    store.add_volumes(new_procs())
    store.put("spilled", filled(2))
    assert on(second, store.get, "spilled")[0] == 2
    on(second, store.put, "new", filled(3))
    assert stored_in(store) == [2 * MIB, 4 * MIB] and store.get("new")[0] == 3


def hosts_of(pools):
    return [pool.host for pool in pools]


def test_copies_go_to_different_hosts_and_spread_over_their_volumes():
    directory = Directory([(host, "") for host in "aaaabbbbcc"], None, 1, replicas=2)
    placement = directory.placement
    chosen = [placement.pools_for(volume) for volume in range(10)]
    assert ["".join(hosts_of(pools)) for pools in chosen] == ["ab"] * 4 + ["bc"] * 4 + ["ca"] * 2
    assert {pools[1].index for pools in chosen[:4]} == {4, 5, 6, 7}
    assert placement.is_short(directory.pools[:2]) and not placement.is_short(chosen[0])
    assert hosts_of(placement.pools_for(0, avoid=range(4, 8))) == ["a", "c"]
    for pool in directory.pools[4:]:
        pool.lose()
    placement.forget_choices()
    assert hosts_of(placement.pools_for(5)) == ["a", "a"]
    assert not placement.is_short(directory.pools[:2])


@pytest.mark.parametrize(
    ("call", "arguments", "error", "words"),
    [
        ("initialize", {"replicas": 0}, ValueError, "replicas is 1 or more"),
        ("initialize", {"replicas": "2"}, TypeError, "whole number"),
        ("initialize", {"replicas": 2, "num_storage_volumes": 1}, ValueError, "as many volumes"),
        ("initialize", {"path": 3}, TypeError, "name of a folder"),
        ("initialize", {"path": "s3://bucket/weights"}, ValueError, "this host's file system"),
        ("add_volumes", {"mesh": 2}, TypeError, "ProcMesh"),
        ("flush", {"version": 2}, ValueError, "of one key"),
    ],
)
def test_bad_arguments_raise_at_the_call(call, arguments, error, words):
    with pytest.raises(error, match=words):
        getattr(ferrule.store, call)(**arguments)
