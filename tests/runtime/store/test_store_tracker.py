"""The latency tracker, and with it invariants 3 and 4."""

import itertools
import json
import pickle

import numpy as np
import pytest
from store_kit import LONG, MIB, chunks, filled

from ferrule.store import LatencyTracker, _tracker

PHASES = {"planning", "metadata", "allocation", "transfer", "commit"}


def total(tracker, field, phase=None):
    return sum(getattr(r, field) for r in tracker.records if phase in (None, r.phase))


def test_every_phase_of_every_call_is_recorded(any_store):
    with LatencyTracker() as tracker:
        for nbytes in 4096, 4096, 2 * MIB:
            any_store.put("k", filled(1, nbytes))
            any_store.get("k")
    any_store.get("k")
    calls = [list(group) for _, group in itertools.groupby(tracker.records, lambda r: r.call)]
    assert [call[0].operation for call in calls] == ["put", "get"] * 3
    backend = "shm" if any_store.name == "mapped" else "tcp"
    for call, nbytes in zip(calls, [4096] * 4 + [2 * MIB] * 2, strict=True):
        assert {record.phase for record in call} == PHASES
        [moved] = [record for record in call if record.phase == "transfer"]
        assert (moved.key, moved.bytes, moved.backend) == ("k", nbytes, backend)
        assert moved.gbps == pytest.approx(nbytes / moved.seconds / 1e9)
    header, *lines = tracker.summary().splitlines()
    assert "GB/s" in header and len(lines) == 10
    assert ["put", "transfer", backend, "3"] in [line.split()[:4] for line in lines]
    assert pickle.loads(pickle.dumps(tracker)).records == tracker.records


def test_a_reader_fetches_only_its_own_shard(any_store):
    whole = np.arange(MIB // 2).reshape(512, -1)
    for shard, spec in chunks(whole, 2, 0):
        any_store.put("k", shard, 1, tensor_slice_spec=spec)
    for shard, spec in chunks(whole, 4, 1):
        before = any_store.stats()["bytes_read"]
        with LatencyTracker() as tracker:
            assert np.array_equal(any_store.get("k", None, spec), shard)
        assert total(tracker, "bytes", "transfer") == shard.nbytes == MIB
        assert any_store.stats()["bytes_read"] - before == MIB


@pytest.mark.parametrize("value", [filled(1), bytes(2 * MIB), {"text": "x" * 2 * MIB}], ids=type)
def test_values_never_travel_in_messages(any_store, monkeypatch, value):
    from ferrule._messaging import _replies
    from ferrule._runtime import _endpoint
    from ferrule.store._client import connection

    on_the_wire = []

    def pack(*args, real=_endpoint.pack):
        payload, buffers = real(*args)
        on_the_wire.append(_endpoint.size_of(payload, buffers))
        return payload, buffers

    def loads(payload, buffers=None, real=_replies.loads):
        on_the_wire.append(_endpoint.size_of(payload, buffers))
        return real(payload, buffers=buffers)

    def encode_request(*args, real=connection.encode_request):
        on_the_wire.append(len(message := real(*args)))
        return message

    before = any_store.stats()["message_bytes"]
    monkeypatch.setattr(connection, "encode_request", encode_request)
    monkeypatch.setattr(_endpoint, "pack", pack)
    monkeypatch.setattr(_replies, "loads", loads)
    with LatencyTracker() as tracker:
        any_store.put("k", value)
        any_store.get("k")
    assert total(tracker, "bytes", "transfer") >= 4 * MIB
    assert sum(on_the_wire) / 2 < total(tracker, "message_bytes") <= sum(on_the_wire) < 4096
    assert 0 < any_store.stats()["message_bytes"] - before < 4096


def test_round_trips_do_not_grow_with_the_number_of_tensors(store):
    for count in 30, 3000:
        state = {n: np.zeros(4096) for n in range(count)}
        with LatencyTracker() as tracker:
            store.put_state_dict(state, "k")
            store.get_state_dict("k", state)
        assert total(tracker, "round_trips") == 3


def test_the_trace_has_slices_that_nest_on_each_track(store, tmp_path):
    with LatencyTracker() as tracker:
        waiting = [store.start("get", 'k"\n', wait=LONG) for _ in range(3)]
        store.put('k"\n', filled(1))
        for future in waiting:
            future.get(LONG)
    tracker.export_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len(events) == len(tracker.records) + 4
    assert {event["name"] for event in events} == PHASES | {'put k"\n', 'get k"\n'}
    assert all(event["ph"] == "X" and event["dur"] >= 0 for event in events)
    for a, b in itertools.permutations(events, 2):
        if (a["pid"], a["tid"]) == (b["pid"], b["tid"]):
            assert not a["ts"] < b["ts"] < a["ts"] + a["dur"] < b["ts"] + b["dur"]


def test_it_does_nothing_when_off(store, monkeypatch):
    monkeypatch.delattr(_tracker, "perf_counter")
    monkeypatch.delattr(_tracker, "Record")
    store.put("k", 1)
    assert store.get("k") == 1
    with LatencyTracker(), pytest.raises(NameError):
        store.get("k")
