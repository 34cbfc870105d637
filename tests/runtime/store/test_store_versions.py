"""Versions: whole or not at all (invariants 1 and 2), and freed when nobody needs them."""

import asyncio
import gc
import os
import signal
import threading

import numpy as np
import pytest
from store_kit import (
    LONG,
    MIB,
    Worker,
    attempt,
    block,
    chunks,
    filled,
    held,
    kill,
    on,
    on_all,
    resume,
    segments_of,
    stall,
    until,
)

from ferrule.actor import current_rank
from ferrule.store import LocalShard, TensorSlice, VersionError, WaitTimeoutError

SIZE = 2 * MIB


def test_a_reader_never_sees_two_steps_in_one_result(any_store, workers):
    def write(store):
        rank = current_rank().rank
        spec = TensorSlice([rank * 20_000], [20_000], [40_000])
        for step in range(1, 61):
            value = {name: LocalShard(np.full(20_000, step), spec) for name in "abc"}
            store.put_state_dict(
                {**value, "whole": np.full(9, step), "step": step}, "m", None, step
            )
            store.latest("m", step - 1, wait=LONG)
            if step % 10 == 0:
                until(lambda step=step: store.get("seen", wait=LONG) >= step)

    writing, steps = workers.run.call(write, any_store), set()
    while 60 not in steps:
        got = any_store.get_state_dict("m", wait=LONG)
        steps.add(step := got.pop("step"))
        any_store.put("seen", step)
        assert {int(n) for array in got.values() for n in (array.min(), array.max())} == {step}
        if writing.done():
            writing.get()
    writing.get(LONG)


def test_a_batch_is_visible_all_at_once(store, workers):
    def write():
        for step in range(100):
            store.put_batch({"a": np.array(step), "b": step})

    writing, got = workers.slice(ranks=0).run.call_one(write), {"b": None}
    while got["b"] != 99:
        got = store.get_batch(["a", "b"], wait=LONG)
        assert got["a"] == got["b"]
        if writing.done():
            writing.get()
    writing.get(LONG)


def test_a_sharded_put_appears_with_its_last_shard(store):
    store.put("k", filled(0), 0)
    top, bottom = chunks(filled(1), 2, 0)
    store.put("k", top[0], 1, tensor_slice_spec=top[1])
    assert (store.latest("k"), store.get("k").max()) == (0, 0)
    assert store.stats()["incomplete"] == [{"key": "k", "version": 1, "shards": 1, "bytes": MIB}]
    with pytest.raises(KeyError, match="incomplete"):
        store.get("k", version=1)
    store.put("k", bottom[0], 1, tensor_slice_spec=bottom[1])
    assert (store.latest("k"), store.get("k").min()) == (1, 1)
    assert (store.stats()["incomplete"], store.stored()) == ([], SIZE)


def test_an_incomplete_version_is_freed_by_a_later_one(store):
    def put(version, index):
        shard, spec = list(chunks(filled(version), 2, 0))[index]
        store.put("k", shard, version, tensor_slice_spec=spec)

    for version, index in (1, 0), (3, 0), (2, 1), (2, 0):
        put(version, index)
    assert [draft["version"] for draft in store.stats()["incomplete"]] == [3]
    assert store.stored() == SIZE + MIB
    assert (store.get("k") == 2).all()
    with pytest.raises(VersionError, match="version 2 is committed"):
        put(1, 1)


def test_a_shard_put_again_replaces_itself_and_a_replica_is_stored_once(store, workers):
    def put(number, index):
        shard, spec = list(chunks(filled(number), 2, 0))[index]
        store.put("k", shard, 1, tensor_slice_spec=spec)

    put(5, 0)
    put(1, 0)
    on(workers.slice(ranks=0), put, 1, 0)
    assert store.stored() == MIB
    put(1, 1)
    on(workers.slice(ranks=1), put, 1, 1)
    assert store.stored() == SIZE and (store.get("k") == 1).all()


def test_tied_slices_are_whole_under_each_name(store):
    whole = np.arange(24).reshape(6, 4)
    for shard, spec in chunks(whole, 4, 0):
        tied = LocalShard(shard, spec)
        store.put_state_dict({"in": tied, "out": tied}, "k", version=1)
    got = store.get_state_dict("k")
    assert got["in"].tolist() == got["out"].tolist() == whole.tolist()
    mine = LocalShard(np.zeros((6, 1), whole.dtype), TensorSlice((0, 2), (6, 1), (6, 4)))
    store.get_state_dict("k", {"in": mine, "out": mine})
    assert mine.data.tolist() == whole[:, 2:3].tolist()


def put_half(store, version, index, number=None):
    shard, spec = list(chunks(filled(number or version), 2, 0))[index]
    store.put("k", shard, version, tensor_slice_spec=spec)


def test_a_dead_writers_shard_is_replaced_by_a_new_one(store, new_procs):
    writer = new_procs().spawn("writer", Worker)
    top, spec = next(chunks(filled(111), 2, 0))
    on(writer, lambda: store.put("k", top, 5, tensor_slice_spec=spec))
    on(writer, stall, lambda: store.start("put", "other", filled(1)))
    kill(writer)
    until(lambda: store.stored() == MIB)
    for index in 0, 1:
        put_half(store, 5, index)
    assert (store.get("k") == 5).all()


def test_a_version_with_a_shard_on_a_dead_volume_does_not_replace_the_old(new_store, workers):
    store = new_store(2)
    store.put("k", filled(1), 1)
    top, spec = next(chunks(filled(2), 2, 0))
    on(workers.slice(ranks=1), lambda: store.put("k", top, 2, tensor_slice_spec=spec))
    os.kill(store.volume_pids()[1], 9)
    until(lambda: not store.stats()["volumes"][1]["alive"])
    with pytest.raises(ConnectionError, match=r"'k'.*volume 1"):
        put_half(store, 2, 1)
    assert (store.get("k") == 1).all()
    for index in 0, 1:
        put_half(store, 2, index)
    assert (store.get("k") == 2).all()


def test_an_incomplete_version_gives_up_its_room(new_store):
    store = new_store(capacity=2 * SIZE)
    for version, index in (1, 0), (1, 1), (2, 0), (3, 0), (3, 1):
        put_half(store, version, index)
    assert (store.get("k") == 3).all() and store.stored() == SIZE


def test_a_late_shard_of_another_layout_is_no_replica(store, workers):
    for index in 0, 1:
        put_half(store, 1, index)
    shard, spec = block(np.zeros(4), [0], [2])
    late = workers.slice(ranks=0).attempt.call_one(
        lambda: store.put("k", shard, 1, tensor_slice_spec=spec)
    )
    assert isinstance(late.get(LONG), VersionError)


def test_the_last_versions_stay_readable(new_store):
    store = new_store(keep=2)
    for step in 10, 20, 30:
        store.put("k", filled(step), step)
    assert store.latest("k") == 30
    assert [store.get("k", version=step)[0] for step in (20, 30)] == [20, 30]
    assert store.stored() == 2 * SIZE
    with pytest.raises(KeyError, match=r"Version 10.*never will be; it has version 20, 30"):
        store.get("k", version=10, wait=LONG)
    for stale in 30, 25:
        with pytest.raises(VersionError, match="only go up"):
            store.put("k", filled(0), stale)
    store.put("k", filled(31))
    assert store.latest("k", newer_than=30) == 31


def test_waiting(store):
    value = store.start("get", "k", version=2, wait=LONG)
    newer = store.start("latest", "k", newer_than=1, wait=float("inf"))
    store.put("k", "first")
    with pytest.raises(TimeoutError):
        value.get(0.01)
    assert not newer.done()
    with pytest.raises(KeyError, match="above 1"):
        store.latest("k", newer_than=1)
    store.put("k", "second")
    assert (value.get(LONG), newer.get(LONG)) == ("second", 2)
    with pytest.raises(WaitTimeoutError, match=r"After 0\.02 s.*'other'") as raised:
        store.get("other", wait=0.02)
    assert isinstance(raised.value, KeyError) and isinstance(raised.value, TimeoutError)


def test_a_writer_does_not_wait_for_a_slow_reader(store, workers):
    reader = workers.slice(ranks=0)
    store.put("k", filled(1))
    on(reader, stall, lambda: store.start("get", "k"))
    for step in range(2, 7):
        store.put("k", filled(step))
    assert store.stored() == 2 * SIZE
    assert on(reader, lambda: set(resume().tolist())) == {1}
    until(lambda: store.stored() == SIZE)


def test_a_dead_reader_frees_its_version_and_a_killed_put_leaves_the_old_one(store, new_procs):
    reader, writer = (new_procs().spawn("worker", Worker) for _ in range(2))
    store.put("k", filled(1))
    on(reader, stall, lambda: store.start("get", "k"))
    store.put("k", filled(2))
    on(writer, stall, lambda: store.start("put", "k", filled(3)))
    assert store.stored() == 3 * SIZE
    kill(reader)
    until(lambda: store.stored() == 2 * SIZE)
    kill(writer)
    until(lambda: store.stored() == SIZE)
    assert store.latest("k") == 2 and (store.get("k") == 2).all()


def test_a_put_that_fails_midway_leaves_the_old_version(store, monkeypatch):
    def fail(*args):
        raise OSError("no copy")

    store.put("k", filled(1))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="no copy"):
        patch.setattr("ferrule.store._client.access.segment.copy", fail)
        store.put("k", filled(2))
    assert store.stored() == SIZE and (store.get("k") == 1).all()


def test_steady_overwriting_with_a_reader_takes_three_versions(new_store, workers):
    store, reader = new_store(), workers.slice(ranks=0)
    store.put("k", filled(0))
    [pid], most = store.volume_pids(), 0
    for step in range(12):
        on(reader, stall, lambda: store.start("get", "k"))
        for _ in range(step % 3 + 1):
            store.put("k", filled(step))
        most = max(most, segments_of(pid))
        on(reader, lambda: (len(resume()), store.stats()))
    assert most == 3 * SIZE
    store.delete("k")
    until(lambda: segments_of(pid) == 0)


@pytest.mark.parametrize("nbytes", [4096, SIZE])
def test_a_view_is_private_and_outlives_its_version(store, nbytes):
    store.put("k", filled(1, nbytes))
    before = store.stats()["bytes_read"]
    view = store.get("k", copy=False)
    assert store.stats()["bytes_read"] == before
    view[0] = 9
    assert (store.get("k") == 1).all()
    for step in range(2, 8):
        store.put("k", filled(step, nbytes))
    store.delete("k")
    store.put("other", filled(8, nbytes))
    assert view[0] == 9 and (view[1:] == 1).all()
    tail = view[1:]
    del view
    assert store.stored() == 2 * nbytes
    del tail
    until(lambda: store.stored() == nbytes)


def test_a_reader_that_then_idles_lets_go_of_a_small_version(store, workers):
    store.put("k", b"abc")
    assert on(workers.slice(ranks=0), lambda: store.get("k")) == b"abc"
    store.delete("k")
    until(lambda: store.stored() == 0)
    assert gc.isenabled()


def test_a_view_outlives_the_store(new_store):
    store = new_store()
    store.put_state_dict({"w": filled(1)}, "k")
    view = store.get_state_dict("k", copy=False)["w"]
    store.shutdown()
    assert (view == 1).all()


def test_calls_run_unwaited_and_in_order(store, workers):
    for step in range(300):
        store.start("put", "k", np.array(step))
    between = store.start("get", "k")
    store.start("delete", "k")
    store.start("put", "k", "last")
    assert (store.get("k"), between.get(LONG)) == ("last", 299)
    store.start("put", "unwaited", filled(4))
    assert on_all(workers, lambda: int(store.get("unwaited", wait=LONG)[0])) == [4, 4]


def test_await_and_threads(store):
    async def main():
        waiting = [store.start("get", f"k{n}", wait=LONG) for n in range(40)]
        await asyncio.gather(*(store.start("put", f"k{n}", np.array(n)) for n in range(40)))
        return await asyncio.gather(*waiting)

    assert asyncio.run(main()) == list(range(40))
    seen = []

    def work(number):
        for _ in range(50):
            store.put("shared", filled(number, 4096))
            seen.append(len(set(store.get("shared").tolist())))

    threads = [threading.Thread(target=work, args=[number]) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(LONG)
    assert seen == [1] * 200 and store.latest("shared") == 200


@pytest.mark.usefixtures("threads_after_fork")
def test_a_forked_child_is_a_client_of_its_own(store, workers):
    def fork():
        held["view"] = store.get("k", copy=False)
        if (pid := os.fork()) == 0:
            try:
                del held["view"]
                gc.collect()
                store.put("k", store.get("k") + 1)
            finally:
                os._exit(0)
        os.waitpid(pid, 0)
        for step in range(3):
            store.put("other", filled(step))
        return int(held.pop("view").max()), int(store.get("k").min())

    store.put("k", filled(1))
    assert on(workers.slice(ranks=1), fork) == (1, 2)
    until(lambda: store.stats()["readers"] == 0)


def test_a_reader_of_one_block_holds_the_whole_version(store):
    for shard, spec in chunks(filled(1), 2, 0):
        store.put("k", shard, 1, tensor_slice_spec=spec)
    view = store.get("k", None, block(filled(0), [3], [5])[1], copy=False)
    store.put("k", filled(2))
    store.put("k", filled(3))
    assert view.tolist() == [1] * 5 and store.stored() == 2 * SIZE
    del view
    until(lambda: store.stored() == SIZE)


def test_a_lost_version_can_be_put_again(new_store):
    store = new_store(2)
    store.put("k", b"weights", 7)
    [holder] = [volume for volume in store.stats()["volumes"] if volume["bytes_stored"]]
    os.kill(holder["pid"], signal.SIGKILL)
    until(lambda: store.stats()["lost"])
    store.put("k", b"again", 7)
    assert (store.get("k", version=7), store.stats()["lost"]) == (b"again", [])
    with pytest.raises(VersionError, match="only go up"):
        store.put("k", b"a third time", 7)


@pytest.mark.parametrize("second_job", ["starts later", "starts early", "overlaps"])
def test_a_restarted_jobs_slices_are_refused_and_not_dropped(store, new_procs, second_job):
    def publish(value):
        for half, place in chunks(np.full(2, value), 2, 0):
            store.put("k", half, 1, tensor_slice_spec=place)

    first, early = new_procs(), new_procs()
    early.initialized.get(LONG)
    on(first.spawn("writer", Worker), publish, 1.0)
    if second_job != "overlaps":
        first.stop().get(LONG)
    second = (early if second_job == "starts early" else new_procs()).spawn("writer", Worker)
    # The controller learns of the first job's end a moment after `stop`.
    [error] = until(lambda: list(filter(None, attempt(second, publish, 2.0))))
    assert isinstance(error, VersionError) and store.get("k").tolist() == [1, 1]
