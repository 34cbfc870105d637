"""A controller that is killed: what the next one knows, and how calls carry on."""

import os
import signal

import numpy as np
import pytest
from store_kit import (
    LONG,
    MIB,
    Worker,
    chunks,
    distribute,
    filled,
    kill_and_wait,
    on,
    resume,
    segments_of,
    stall,
    until,
)

import ferrule
from ci.suspending import suspend
from ferrule._native import segment
from ferrule.store import MissingKeyError, VersionError, VolumeLostError
from ferrule.store._client import client_for
from ferrule.store._controller import Controller, journal
from ferrule.store._volume import SegmentServer


def test_the_next_controller_has_all_that_was_committed(new_store):
    store, matrix = new_store(2, keep=2), np.arange(60).reshape(6, 10)
    halves = list(chunks(matrix, 2, 0))
    # Enough for the journal to change files several times.
    for number in range(1, 301):
        store.put("counted", {"number": number, **{f"layer{n}": matrix for n in range(150)}})
    store.put("deleted", filled(1))
    store.delete("deleted")
    store.put("labelled", filled(7), 7)
    store.put("incomplete", halves[0][0], 1, tensor_slice_spec=halves[0][1])
    view, before = store.get("labelled", copy=False), store.stats()
    waiting = store.start("get", "later", wait=LONG)
    for restarts in 1, 2:
        store.kill_controller()
        after = store.stats()
        assert after["controller"]["restarts"] == restarts
        for name in "keys", "bytes_stored", "incomplete":
            assert after[name] == before[name]
    assert [store.get("counted", version=n)["number"] for n in (299, 300)] == [299, 300]
    with pytest.raises(MissingKeyError, match="never will be"):
        store.get("counted", version=298)
    with pytest.raises(VersionError):
        store.put("labelled", 1, 7)
    store.put("incomplete", halves[1][0], 1, tensor_slice_spec=halves[1][1])
    store.put("later", 5)
    assert (store.get("incomplete") == matrix).all() and waiting.get(LONG) == 5
    assert store.keys() == ["counted", "incomplete", "labelled", "later"]

    # The new controller does not know of the view, and must leave its memory alone even so.
    for version in range(8, 12):
        store.put("labelled", filled(version), version)
    store.delete_batch(store.keys())
    assert (view == 7).all() and store.stored() == 0
    until(lambda: sum(map(segments_of, store.volume_pids())) <= 2 * MIB)


def test_a_put_and_a_get_in_mid_copy_carry_on(new_store, new_procs):
    store, reader = new_store(), new_procs().spawn("reader", Worker)
    store.put("read", filled(1))
    on(reader, stall, lambda: store.start("get", "read"))
    stall(lambda: store.start("put", "written", filled(2)))
    store.kill_controller()
    for number in 3, 4, 5:
        store.put("read", filled(number))
    resume()
    assert (on(reader, resume) == 1).all() and (store.get("written") == 2).all()
    assert store.latest("written") == 1 and store.stored() == 4 * MIB


@pytest.mark.parametrize("mapped", [True, False])
def test_a_get_whose_version_the_next_controller_frees_begins_again(new_store, new_procs, mapped):
    store, reader = new_store(), new_procs().spawn("reader", Worker)
    store.put("k", filled(1))
    [volume] = store.volume_pids()

    def get():
        from ferrule.store._client.access import Access

        ferrule.configure(store_shared_memory=mapped)
        reach = Access.reach

        async def overwrite_first(self, places):
            Access.reach = reach
            store.kill_controller()
            store.put("k", filled(2, MIB))
            until(lambda: segments_of(volume) == MIB)
            await reach(self, places)

        Access.reach = overwrite_first
        return store.get("k")

    assert (on(reader, get) == 2).all()


def die_before_replying(request):
    """In the controller's proc. It dies when it has carried out the next such request."""
    reply = Controller._reply

    def dying(self, session, port, kind, outcome):
        if kind.__name__ == request:
            self._write_journal()
            os.kill(os.getpid(), signal.SIGKILL)
        reply(self, session, port, kind, outcome)

    Controller._reply = dying


def test_a_change_whose_reply_is_lost_takes_effect_once(new_store):
    store = new_store()
    for _ in range(2):
        store.put("small", b"0")
    spy = client_for(store.name).store.procs[0].spawn("spy", Worker)
    on(spy, die_before_replying, "CommitSpare")
    store.put("small", b"1")
    assert (store.latest("small"), store.get("small")) == (3, b"1")
    on(spy, die_before_replying, "Commit")
    store.put("labelled", filled(1), 5)
    on(spy, die_before_replying, "Delete")
    store.delete("small")
    assert store.keys() == ["labelled"] and store.stats()["controller"]["restarts"] == 3


def test_calls_made_while_there_is_no_controller_keep_their_order(new_store):
    store = new_store()
    keys = [str(number) for number in range(50)]
    store.put_batch(dict.fromkeys(keys, b"value"))
    suspend(pid := store.stats()["controller"]["pid"])
    calls = [(store.start("get", key), store.start("delete", key)) for key in keys]
    os.kill(pid, signal.SIGKILL)
    assert [(get.get(LONG), delete.get(LONG)) for get, delete in calls] == [(b"value", None)] * 50


def test_a_volume_that_dies_with_the_controller_is_found_lost(new_store):
    store = new_store(2)
    store.put("k", filled(1))
    volume, controller = store.volume_pids()[0], store.stats()["controller"]["pid"]
    suspend(controller)
    kill_and_wait(volume)
    kill_and_wait(controller)
    until(lambda: store.stats()["lost"] == ["k"])
    with pytest.raises(VolumeLostError, match="'k'"):
        store.get("k")
    store.put("k", filled(2), 1)
    assert (store.get("k") == 2).all()


@pytest.mark.torch
@pytest.mark.slow
def test_unlabelled_shards_still_pair_up(new_store, new_procs, make_group):
    torch = pytest.importorskip("torch")
    store, ranks = new_store(), make_group(new_procs(2))

    def make():
        from store_kit import held

        held["steps"] = [distribute(torch.full((1024, 1024), n), (2,), [0]) for n in range(3)]

    def put(step):
        from store_kit import held

        return store.start("put", "k", held["steps"][step])

    ranks.run.call(make).get(LONG)
    first, second = ranks.slice(ranks=0), ranks.slice(ranks=1)
    for step in 0, 1:
        on(first, lambda step: put(step).get(LONG), step)
    on(second, stall, lambda: put(0))
    store.kill_controller()
    on(second, resume)
    assert store.get("k").unique().tolist() == [0]
    on(second, lambda: put(1).get(LONG))
    assert store.get("k").unique().tolist() == [1]


def test_a_write_to_the_journal_that_is_cut_short_counts_for_nothing(monkeypatch):
    monkeypatch.setattr(journal, "_LEAST_BYTES", 0)
    files = [segment.create(1 << 20) for _ in range(2)]
    server, pwrite = SegmentServer(lambda index: os.dup(files[index])), os.pwrite

    def reopened():
        log = journal.Journal(server.name)
        files.extend(log._files)
        return log, log.read().get("section", {}).get("name", 0)

    def write(log, number):
        entries = [("section", "name", number)]
        log.write(entries, lambda: entries)

    try:
        for kept in range(0, 48, 3):

            def cut_short(file, data, offset, kept=kept):
                pwrite(file, data[: min(kept, len(data) - 1)], offset)
                raise InterruptedError

            # Of these writes, some are snapshots and some are not.
            for whole_writes in range(1, 8):
                log, number = reopened()
                for _ in range(whole_writes):
                    write(log, number := number + 1)
                with monkeypatch.context() as patch, pytest.raises(InterruptedError):
                    patch.setattr(os, "pwrite", cut_short)
                    write(log, -1)
                assert reopened()[1] == number
                while len(files) > 2:
                    os.close(files.pop())
    finally:
        server.stop()
        for file in files:
            os.close(file)
