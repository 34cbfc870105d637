"""Where data goes, and what happens at the limits and when parts of the store die."""

import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from store_kit import (
    LONG,
    MIB,
    Store,
    Worker,
    attempt,
    filled,
    mappings_of,
    on,
    on_all,
    segments_of,
    until,
)

import ferrule
import ferrule.buffer
from ferrule.actor import current_rank
from ferrule.alloc import LocalAllocator
from ferrule.store import (
    HostStrategy,
    LocalRankStrategy,
    NoStoreError,
    StoreError,
    StoreFullError,
    Strategy,
    VolumeLostError,
)
from ferrule.store._client import client_for


def spy_on_controller(store):
    store.keys()
    return client_for(store.name).store.procs[0].spawn("spy", Worker)


def test_volumes_live_on_the_given_mesh_and_take_their_rank(new_store, shared_procs, workers):
    store = new_store(mesh=shared_procs, strategy=LocalRankStrategy())
    pids = on_all(workers, os.getpid)
    assert store.volume_pids() == pids

    def put():
        rank = current_rank().rank
        store.put(f"k{rank}", filled(rank, (rank + 2) * MIB))

    on_all(workers, put)
    assert [segments_of(pid) for pid in pids] == [2 * MIB, 3 * MIB]
    assert store.get("k1").min() == 1
    assert on_all(workers, lambda: "torch" in sys.modules) == [False, False]

    controller = spy_on_controller(store)
    journal, mappings = on(controller, lambda: (segments_of(os.getpid()), mappings_of(os.getpid())))
    assert journal < 64 << 10 and mappings == 0
    store.shutdown()
    assert [segments_of(pid) for pid in pids] == [0, 0]
    assert on_all(workers, os.getpid) == pids
    assert all(isinstance(error, NoStoreError) for error in attempt(workers, lambda: store.keys()))

    store.initialize(1, mesh=shared_procs)
    assert store.volume_pids() == pids[:1]
    assert on_all(workers, lambda: store.keys()) == [[], []]
    with pytest.raises(ValueError, match="2 procs cannot hold 3"):
        new_store(3, mesh=shared_procs)


def test_the_strategies():
    hosts = ["a", "a", "b", "b"]
    assert [LocalRankStrategy().choose(rank, "b", hosts) for rank in range(5)] == [0, 1, 2, 3, 0]
    assert [HostStrategy().choose(rank, "b", hosts) for rank in range(3)] == [2, 3, 2]
    assert {HostStrategy().choose(rank, "c", hosts) for rank in range(4)} == {0, 1, 2, 3}


def test_a_strategy_of_ones_own_on_procs_that_are_threads(new_store):
    class Last(Strategy):
        def choose(self, rank, host, volume_hosts):
            return len(volume_hosts) - 1 + rank

    with LocalAllocator().allocate() as hosts:
        procs = hosts.spawn_procs({"ranks": 2})
        store = new_store(mesh=procs, strategy=Last())
        done, error = attempt(procs.spawn("workers", Worker), lambda: store.put("k", b"abc"))
        assert done is None and "Last.choose gave 2" in str(error)
        assert [volume["bytes_stored"] for volume in store.stats()["volumes"]] == [0, 3]
        store.shutdown()


def test_named_stores_are_apart(shared_stores, store):
    other = shared_stores[1]
    store.put("k", 1)
    assert not other.exists("k")
    with pytest.raises(StoreError, match="'mapped' is already running"):
        store.initialize()
    assert store.get("k") == 1
    for call in "keys", "shutdown":
        with pytest.raises(NoStoreError, match=r"no store named 'typo'.*'mapped', 'unmapped'"):
            getattr(Store("typo"), call)()


@pytest.mark.parametrize("unit", [1000, MIB])
def test_a_put_beyond_capacity_is_refused_with_the_sizes(new_store, unit):
    store = new_store(capacity=5 * unit)
    for step in range(4):
        store.put("k", filled(step, 2 * unit))
    store.put("other", filled(0, 2 * unit))
    for nbytes in 2 * unit, 6 * unit:
        sizes = f"needs {nbytes} bytes.*capacity is {5 * unit} bytes.*holds {4 * unit} bytes"
        with pytest.raises(StoreFullError, match=sizes):
            store.put("k", filled(9, nbytes))
    with pytest.raises(StoreFullError):
        store.put_batch({"fits": b"x", "k": filled(9, 2 * unit)})
    assert store.keys() == ["k", "other"] and (store.get("k") == 3).all()
    assert store.stats()["bytes_allocated"] <= max(5 * unit, MIB)
    store.delete("other")
    store.put("k", filled(9, 3 * unit))


def test_a_put_beyond_the_hosts_memory_is_refused_with_the_sizes(any_store):
    any_store.put("k", filled(1))
    with pytest.raises(StoreFullError, match=rf"needs {1 << 46} bytes.* has \d+ bytes"):
        any_store.put("k", np.broadcast_to(np.uint8(0), 1 << 46))
    assert (any_store.get("k") == 1).all() and any_store.stored() == 2 * MIB


def test_it_needs_neither_dev_shm_nor_ptrace(run_program):
    """Yama refuses process_vm_readv, /proc/PID/fd and pidfd_getfd. So does a process that is not
    dumpable, to one without CAP_SYS_PTRACE."""
    script = 'mount -t tmpfs -o size=64m none /dev/shm && exec setpriv --bounding-set -all "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "-"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("needs user namespaces, unshare and setpriv")
    source = """
        import ctypes, os
        from store_kit import *
        from ferrule.actor import this_host

        procs = this_host().spawn_procs(bootstrap=lambda: ctypes.CDLL(None).prctl(4, 0, 0, 0, 0))
        store = Store("s")
        store.initialize(mesh=procs)
        try:
            os.readlink(f"/proc/{store.volume_pids()[0]}/fd/0")
        except PermissionError:
            with ferrule.store.LatencyTracker() as tracker:
                store.put("k", filled(7, 80 * MIB))
                print(store.get("k").min(), {r.backend for r in tracker.records} - {""})
    """
    assert run_program(source, prefix).stdout == "7 {'shm'}\n"


@pytest.mark.parametrize("mapped", [True, False])
def test_a_dead_volume_fails_its_own_keys_by_name(new_store, workers, mapped):
    store = new_store(2, LocalRankStrategy())
    on_all(workers, lambda: [store.put(f"k{current_rank().rank}", filled(1, 800)) for _ in "ab"])
    os.kill(store.volume_pids()[1], signal.SIGKILL)
    ferrule.configure(store_shared_memory=mapped)
    try:
        with pytest.raises(VolumeLostError, match="'k1'") as raised:
            store.get_batch(["k0", "k1"])
        assert "volume 1 (pid" in str(raised.value) and "'k0'" not in str(raised.value)
        assert (store.get("k0") == 1).all()
    finally:
        ferrule.configure(store_shared_memory=None)
    until(lambda: store.stats()["lost"] == ["k1"])
    assert [volume["alive"] for volume in store.stats()["volumes"]] == [True, False]
    on(workers.slice(ranks=1), lambda: store.put("k1", filled(2, 800)))
    assert (store.get("k1") == 2).all() and store.stats()["lost"] == []

    os.kill(store.volume_pids()[0], signal.SIGKILL)
    until(lambda: len(store.stats()["lost"]) == 2)
    with pytest.raises(VolumeLostError, match="Every volume"):
        store.put("k", 1)


def test_a_controller_that_is_stopped_fails_calls_and_the_name_can_be_used_again(new_store):
    store = new_store()
    store.put("k", filled(1))
    waiting = store.start("get", "never", wait=LONG)
    client_for(store.name).store.procs[0].stop().get(LONG)
    for call in lambda: waiting.get(LONG), store.keys:
        with pytest.raises(NoStoreError, match="has been shut down"):
            call()
    store.start("shutdown")
    store.start("initialize")
    assert store.keys() == []


def test_idle_memory_is_given_back(new_store):
    ferrule.configure(store_pool_seconds=0.05)
    try:
        store = new_store()
    finally:
        ferrule.configure(store_pool_seconds=None)
    for step in range(2):
        store.put("k", filled(step))
    until(lambda: segments_of(store.volume_pids()[0]) == 2 * MIB)


def test_small_values_of_many_sizes_leave_little_behind(new_store):
    store = new_store()
    for nbytes in range(64, 65536, 512):
        store.put("k", bytes(nbytes))
    store.delete("k")
    assert store.stats()["bytes_allocated"] <= 2 * MIB


@pytest.mark.parametrize(
    ("mapped", "rounds"),
    [
        (True, 300),
        (False, 300),
        pytest.param(True, 10_000, marks=pytest.mark.slow),
        pytest.param(False, 10_000, marks=pytest.mark.slow),
    ],
)
def test_many_rounds_leave_nothing_behind(new_store, new_procs, mapped, rounds):
    volume, client = new_procs(), new_procs().spawn("client", Worker)
    store, spy = new_store(mesh=volume), volume.spawn("spy", Worker)
    controller = spy_on_controller(store)

    controller_pid = store.stats()["controller"]["pid"]

    def churn(rounds):
        ferrule.configure(store_shared_memory=mapped)
        for n in range(rounds):
            store.put(f"k{n}", filled(n, 2 * MIB if n % 50 == 0 else 4096))
            getting = store.start("get", f"k{n}", copy=n % 7 > 0)
            if n % 10 == 0:
                with pytest.raises(TimeoutError):
                    store.start("get", f"never{n}", wait=0.001).get(0 if n % 20 else LONG)
            assert getting.get(LONG)[-1] == n
            store.delete(f"k{n}")
        del getting
        until(lambda: store.stored() == 0)

    def usage():
        # The interpreter's cache of attribute names would pass for a slow leak.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        pid = os.getpid()
        # The controller's journal takes turns between two files of 256 KiB.
        memory = max(segments_of(pid), 600 << 10 if pid == controller_pid else 0)
        counts = len(os.listdir("/proc/self/fd")), mappings_of(pid), memory
        return (*counts, ferrule.buffer.stats()["buffers"]), sys.getallocatedblocks()

    def everyone():
        import gc

        return [on(proc, lambda: (gc.collect(), usage())[1]) for proc in (client, spy, controller)]

    def recovered():
        return all(
            all(a <= b for a, b in zip(now[0], then[0], strict=True)) and now[1] < then[1] + 250
            for now, then in zip(everyone(), before, strict=True)
        )

    on(client, churn, 100)
    before = everyone()
    on(client, churn, rounds)
    until(recovered)


def test_a_program_that_ends_at_once_finishes_its_puts_and_leaves_nothing(run_program):
    done = run_program(
        """
        import atexit, sys
        import ferrule.store as store
        from ferrule.actor import this_host

        this_host()
        atexit.register(lambda: print(last.done(), "torch" in sys.modules, "numpy" in sys.modules))
        store.initialize()
        print(store.stats().get()["volumes"][0]["pid"])
        store.put("small", b"abc")
        assert store.get("small").get() == b"abc"
        last = store.put("k", bytes(32 << 20))
        """
    )
    pid, rest = done.stdout.split("\n", 1)
    assert (rest, done.stderr) == ("True False False\n", "")
    assert not os.path.exists(f"/proc/{pid}")
