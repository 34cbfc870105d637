"""Every store call ends, whatever is suspended or interrupted, and fits into asyncio."""

import asyncio
import contextlib
import gc
import os
import resource
import signal
import threading

import pytest
from store_kit import LONG, MIB, Worker, filled, on, until

import ferrule
from ci.suspending import suspend
from ferrule.store import (
    LocalRankStrategy,
    MissingKeyError,
    StoreTimeoutError,
    _client,
)


@contextlib.contextmanager
def suspended(pid, store_timeout):
    suspend(pid)
    ferrule.configure(store_timeout=store_timeout)
    try:
        yield
    finally:
        ferrule.configure(store_timeout=None)
        os.kill(pid, signal.SIGCONT)


def test_a_put_to_a_suspended_volume_names_it_and_leaves_nothing(new_store):
    store = new_store()
    [pid] = store.volume_pids()
    with suspended(pid, 1), pytest.raises(StoreTimeoutError, match=f"volume 0 .pid {pid}"):
        store.put("k", filled(1))
    assert (store.stored(), store.keys()) == (0, [])
    store.put("k", filled(2))
    assert store.get("k")[0] == 2


@pytest.mark.parametrize("how", ["get", "get with a timeout", "callback"])
def test_a_call_to_a_suspended_controller_ends(new_store, how):
    store = new_store()
    store.put("k", 1)
    [status] = _client.client_for(store.name).store.procs[0].status().get(LONG)
    with suspended(status.pid, 0.3):
        future, ended = store.start("get", "k"), []
        if how == "callback":
            future.add_done_callback(ended.append)
            until(lambda: ended)
        with pytest.raises(StoreTimeoutError, match="the controller of the store"):
            future.get(None if how == "get" else LONG)
    assert store.get("k") == 1
    until(lambda: store.stats()["readers"] == 0)


@pytest.mark.parametrize("mapped", [True, False], ids=["shm", "buffers"])
def test_a_stalled_volume_delays_no_other(new_store, shared_procs, workers, mapped):
    store = new_store(2, LocalRankStrategy())
    for rank in 0, 1:
        on(workers.slice(ranks=rank), store.put, f"on {rank}", filled(rank))
    ferrule.configure(store_shared_memory=mapped)
    try:
        [pid, _] = store.volume_pids()
        with suspended(pid, 2), pytest.raises(StoreTimeoutError, match="volume 0"):
            store.get("on 0")
        with suspended(pid, LONG):
            stalled = [store.start("get", "on 0") for _ in range(20)]
            assert store.get("on 1")[0] == 1
            assert not any(future.done() for future in stalled)
        assert all(future.get(LONG).nbytes == 2 * MIB for future in stalled)
    finally:
        ferrule.configure(store_shared_memory=None)


def test_an_interrupt_at_any_point_of_a_call_leaves_the_store_usable(run_program):
    """Python sees a signal as a function starts and as a builtin returns. Each is tried in turn."""
    run_program("""
        import gc, itertools, sys, time
        import numpy as np
        from ferrule import store

        def interrupt_at(target, work):
            events = itertools.count()

            def profile(frame, event, argument):
                code = frame.f_code
                ours = "/ferrule/store/" in code.co_filename and "__del__" not in code.co_name
                ours = ours and frame.f_back.f_code.co_name != "__del__"
                resumed = event == "call" and frame.f_lasti > 8
                locking = getattr(argument, "__name__", "") in ("__enter__", "__exit__")
                if ours and event in ("call", "c_return") and not (resumed or locking):
                    if next(events) == target:
                        raise KeyboardInterrupt

            sys.setprofile(profile)
            try:
                work()
            except KeyboardInterrupt:
                return True
            finally:
                sys.setprofile(None)
            return False

        def queued():
            store.put("k", np.zeros(8)), store.get("k"), store.delete("k")

        store.initialize().get()
        for work in (
            lambda: store.put("k", np.zeros(8)).get(),
            lambda: store.put("k", np.zeros(1 << 18)).get(),
            lambda: store.get("k").get(),
            lambda: store.get("k", copy=False).get(60),
            lambda: store.get("never", wait=0.01).exception(),
            queued,
        ):
            for target in itertools.count():
                store.put("k", np.full(8, target)).get(60)
                assert store.get("k").get(60)[0] == target
                if not interrupt_at(target, work):
                    break
            assert target > 20, target
        store.delete_batch(["k"]).get(60)
        gc.collect()
        deadline = time.monotonic() + 30
        while (stats := store.stats().get(60))["readers"] or stats["bytes_stored"]:
            assert time.monotonic() < deadline, stats
    """)


def test_the_garbage_collector_is_left_alone(store, monkeypatch):
    for name in "disable", "enable", "freeze", "set_threshold":
        monkeypatch.setattr(gc, name, lambda *_: pytest.fail("the store changed the collector"))
    store.put_state_dict({"w": filled(1)}, "k")
    assert store.get_state_dict("k", {"w": filled(0)})["w"].all()


def test_calls_are_coroutines_to_asyncio(store):
    async def main():
        waiting = store.start("get", "k", wait=LONG)
        first, second, cancelled = (asyncio.create_task(waiting) for _ in range(3))
        await asyncio.sleep(0)
        cancelled.cancel()
        await asyncio.create_task(store.start("put", "k", (1, 2)))
        with pytest.raises(MissingKeyError):
            await asyncio.create_task(store.start("get", "other"))
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(store.start("get", "other", wait=1), 0.01)
        return await asyncio.gather(first, second, waiting), cancelled.cancelled()

    assert asyncio.run(main()) == ([(1, 2)] * 3, True)
    assert asyncio.run(store.start("exists", "k")) is True


def test_a_store_starts_and_ends_under_asyncio_run():
    assert asyncio.run(ferrule.store.initialize(store_name="async")) is None
    assert asyncio.run(ferrule.store.shutdown("async")) is None
    with pytest.raises(ferrule.store.NoStoreError):
        asyncio.run(ferrule.store.keys(store_name="async"))


def test_direct_rdma_is_accepted_only_when_off(store):
    store.put_state_dict({"step": 1}, "k", direct_rdma=False)
    assert store.get_state_dict("k", direct_rdma=False) == {"step": 1}
    for call, arguments in ("put_state_dict", ({}, "k")), ("get_state_dict", ("k",)):
        with pytest.raises(ValueError, match="direct_rdma=True is not supported"):
            store.start(call, *arguments, direct_rdma=True)


def test_a_process_that_cannot_start_threads_is_told_so(store, new_procs):
    def put_without_threads():
        from unittest import mock

        refusal = RuntimeError("can't start new thread")
        failing = mock.patch("threading.Thread.start", side_effect=refusal)
        with failing, pytest.raises(ferrule.store.StoreError, match="ulimit -u"):
            store.put("k", 1)
        store.put("k", 2)

    on(new_procs().spawn("worker", Worker), put_without_threads)
    assert store.get("k") == 2


@pytest.mark.parametrize("limit", ["ulimit -n", "ulimit -u"])
def test_a_volume_at_a_limit_names_it_and_recovers(new_store, new_procs, monkeypatch, limit):
    def set_limits(files, stack):
        """No thread can be started with a stack of the size of the address space."""
        before, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (files or before, most))
        threading.stack_size(stack)
        return before

    monkeypatch.setattr(_client.access, "_QUICK_FETCH", LONG)
    procs = new_procs()
    store, inside = new_store(mesh=procs), procs.spawn("inside", Worker)
    store.put("k", filled(1))
    files = on(inside, set_limits, *((3, 0) if limit == "ulimit -n" else (None, 1 << 47)))
    with pytest.raises(ferrule.store.StoreError, match=f"volume 0.*{limit}"):
        store.get("k", copy=False)
    on(inside, set_limits, files, 0)
    assert store.get("k", copy=False)[0] == 1


def test_a_wait_may_be_endless(store):
    waiting = store.start("latest", "k", wait=float("inf"))
    assert not waiting.done()
    store.put("k", 1, 5)
    assert waiting.get(LONG) == 5
    assert store.start("latest", "k", wait=float("inf")).get() == 5
