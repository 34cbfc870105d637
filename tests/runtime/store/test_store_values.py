"""What goes in comes out, mapped or through buffers, with no torch."""

import collections
import threading

import numpy as np
import pytest
from store_kit import LONG, MIB, block, chunks, filled

from ferrule import FerruleError
from ferrule.store import (
    LocalShard,
    MismatchError,
    StateDictMismatchError,
    StoreError,
    TensorSlice,
    VersionError,
)
from ferrule.store._client import client_for
from ferrule.store._protocol import Location, Open

GRID = np.arange(35.0).reshape(5, 7)
Pair = collections.namedtuple("Pair", "left right")

ARRAYS = {
    **{name: np.arange(6).astype(name) for name in ["?", "u1", "i2", "f2", ">f4", "c16", "M8[s]"]},
    "text": np.array(["a", "bcd"]),
    "records": np.array([(1, 2.5)], np.dtype([("a", "u1"), ("b", "f8")], align=True)),
    "objects": np.array([None, "x"], object),
    "0-d": np.array(2.5),
    "empty": np.zeros((3, 0, 2)),
    "transposed": GRID.T,
    "reversed": GRID[::-1, ::2],
    "offset": GRID[2:],
    "expanded": np.broadcast_to(GRID[0], (4, 7)),
    "read-only": np.frombuffer(b"abcdefgh", "u2"),
    "large": np.arange(MIB // 2).reshape(512, -1).T,
}


def same(got, expected):
    return (got.dtype, got.shape) == (expected.dtype, expected.shape) and (got == expected).all()


def test_arrays_of_every_kind(any_store):
    for name, array in ARRAYS.items():
        any_store.put(name, array)
        assert same(any_store.get(name), array), name
        assert same(any_store.get(name, copy=False), array), name
        if name != "objects":
            into = np.zeros(array.shape[::-1], array.dtype).T
            assert any_store.get(name, into) is into
            assert same(into, array), name


def test_a_file_mapped_array(any_store, tmp_path):
    GRID.tofile(tmp_path / "grid")
    any_store.put("k", np.memmap(tmp_path / "grid", "f8", "r", shape=GRID.shape))
    into = np.memmap(tmp_path / "into", "f8", "w+", shape=GRID.shape)
    assert same(any_store.get("k", into), GRID)


def test_bytes_and_objects(any_store):
    values = [b"", b"abc", bytearray(b"xy"), None, 7, "é", {}, [], {1: {2, 3}}, Pair(1, 2), 2j]
    for value in values:
        any_store.put("k", value)
        got = any_store.get("k")
        assert (type(got), got) == (type(value), value)
    any_store.put("k", lambda x: x + 1)
    assert any_store.get("k")(1) == 2
    any_store.put("k", memoryview(b"abcdef")[::2])
    assert any_store.get("k", bytearray(3)) == b"ace"
    assert any_store.get("k", None, TensorSlice([1], [2], [3])) == b"ce"


def test_a_value_that_contains_itself(store):
    value = {"array": GRID}
    value["self"] = value
    store.put("k", value)
    got = store.get("k")
    assert got["self"] is got and same(got["array"], GRID)


def test_a_value_that_cannot_be_pickled_leaves_the_old_one(store):
    store.put("k", 1)
    with pytest.raises(TypeError, match=r"Cannot pickle the value of 'k'.*lock"):
        store.put("k", {"array": GRID, "lock": threading.Lock()})
    assert store.get("k") == 1


def test_an_overwrite_keeps_nothing_of_the_old_dtype_or_shape(any_store):
    for value in np.zeros(2, "i4"), np.array([0.5, 1.75], "f4"), np.ones((2, 3)), np.arange(3.0):
        any_store.put("k", value)
        assert same(any_store.get("k"), value)


@pytest.mark.parametrize(("dtype", "shape"), [("i8", (5, 7)), ("f8", (7, 5)), ("f8", (1, 5, 7))])
def test_a_get_into_another_dtype_or_shape_names_both(store, dtype, shape):
    store.put("k", GRID)
    into = np.zeros(shape, dtype)
    with pytest.raises(MismatchError) as raised:
        store.get("k", into)
    assert "float64 with shape (5, 7)" in str(raised.value)
    assert f"{into.dtype} with shape {shape}" in str(raised.value)
    assert not into.any()
    assert store.stats()["readers"] == 0


def state(scale):
    weight = GRID * scale
    return collections.OrderedDict(
        [
            ("a.b", weight),
            ("a", {"b": weight + 1, 0: weight + 2, "0": weight + 3}),
            ("tied", weight[:]),
            ("list", [weight + 4, scale, Pair(weight + 5, str(scale))]),
            ("groups", [{"lr": scale, "betas": (0.9, scale)}]),
            ("nothing", {}),
        ]
    )


def test_a_nested_state_dict(any_store):
    any_store.put_state_dict(state(2), "model")
    got = any_store.get_state_dict("model")
    np.testing.assert_equal(got, state(2))
    assert type(got) is collections.OrderedDict and list(got) == list(state(2))
    assert type(got["list"][2]) is Pair
    assert got["tied"] is got["a.b"]
    assert any_store.keys() == ["model"]

    mine = state(0)
    weight = mine["a.b"]
    assert any_store.get_state_dict("model", mine) is mine
    assert mine["a.b"] is weight
    np.testing.assert_equal(mine, state(2))


def test_tied_weights_are_stored_and_read_once(store):
    weight, before = filled(1), store.stats()
    store.put_state_dict({"a": weight, "b": weight[:], "half": weight[: MIB // 8]}, "model")
    into = filled(0)
    store.get_state_dict("model", {"a": into, "b": into}, strict=False)
    after = store.stats()
    assert after["bytes_stored"] // MIB == 3
    assert (after["bytes_read"] - before["bytes_read"]) // MIB == 2
    untied = store.get_state_dict("model", {"a": filled(0), "b": filled(0)}, strict=False)
    assert untied["a"].all() and untied["b"].all()


def test_a_strict_mismatch_lists_the_keys_and_changes_nothing(any_store):
    any_store.put_state_dict({"both": GRID, "step": 5, "theirs": {3: GRID}}, "model")
    mine = {"both": GRID * 0, "step": 0, "mine": GRID * 0}
    with pytest.raises(StateDictMismatchError, match=r"'mine'.*'theirs'\[3\]") as raised:
        any_store.get_state_dict("model", mine)
    assert (raised.value.missing, raised.value.unexpected) == ([("mine",)], [("theirs", 3)])
    assert not mine["both"].any() and mine["step"] == 0

    any_store.get_state_dict("model", mine, strict=False)
    np.testing.assert_equal(mine, {"both": GRID, "step": 5, "mine": GRID * 0})


def test_one_wrong_shape_changes_no_other_entry(store):
    store.put_state_dict({"first": GRID, "step": 1, "last": GRID}, "model")
    mine = {"first": GRID * 0, "step": 0, "last": np.zeros(3)}
    with pytest.raises(MismatchError, match=r"'last' of 'model'.*\(5, 7\).*\(3,\)"):
        store.get_state_dict("model", mine, strict=False)
    assert not mine["first"].any() and mine["step"] == 0


def test_values_of_the_wrong_kind_for_the_call(store):
    store.put_batch({"array": GRID, "dict": {"a": GRID, "n": 1}, "object": "text"})
    for call in (
        lambda: store.get_state_dict("array"),
        lambda: store.get("array", {"a": GRID.copy()}),
        lambda: store.get("dict", GRID.copy()),
        lambda: store.get("dict", {"a": GRID.copy(), "n": GRID.copy()}),
        lambda: store.get("object", None, TensorSlice([0], [1], [4])),
        lambda: store.get("array", None, TensorSlice([0], [1], [35])),
    ):
        with pytest.raises(MismatchError):
            call()


def test_batches_keys_and_deleting(any_store):
    any_store.put_batch({"m.a": GRID, "m.b": b"x", "n": 3})
    any_store.put_batch({})
    assert any_store.keys() == ["m.a", "m.b", "n"]
    assert any_store.keys("m.") == ["m.a", "m.b"]
    into = GRID * 0
    got = any_store.get_batch({"m.a": into, "n": None})
    assert got["m.a"] is into and same(into, GRID) and got["n"] == 3
    assert any_store.get_batch([]) == {}
    any_store.delete("n")
    assert (any_store.exists("m.a"), any_store.exists("n")) == (True, False)
    for call, key in ("get", "n"), ("delete", "n"), ("latest", "n"), ("get_batch", ["m.a", "n"]):
        with pytest.raises(KeyError, match="no key 'n'") as raised:
            getattr(any_store, call)(key)
        assert isinstance(raised.value, FerruleError)
    any_store.delete_batch(["m.a", "m.b", "n"])
    assert (any_store.keys(), any_store.stored()) == ([], 0)


@pytest.mark.parametrize(
    ("whole", "writers", "readers"),
    [(GRID, (3, 0), (2, 1)), (GRID, (7, 1), (4, 0)), (np.array([3.0, 4.0]), (8, 0), (3, 0))],
    ids=["rows to columns", "columns to rows", "2 over 8"],
)
def test_resharding_slices(any_store, whole, writers, readers):
    for shard, spec in chunks(whole, *writers):
        any_store.put("k", shard, 1, tensor_slice_spec=spec)
    assert any_store.stored() == whole.nbytes
    assert same(any_store.get("k"), whole)
    for shard, spec in chunks(whole, *readers):
        assert same(any_store.get("k", None, spec), shard)
        assert same(any_store.get("k", None, spec, copy=False), shard)
        assert same(any_store.get("k", np.zeros(shard.shape, order="F"), spec), shard)


def test_shards_within_a_state_dict(any_store):
    for shard, spec in chunks(GRID, 2, 0):
        assert not any_store.exists("model")
        value = {"w": LocalShard(shard, spec), "bias": GRID[0], "step": 4}
        value["short"] = LocalShard(
            *block(np.ones(1), [min(spec.offsets[0], 1)], [int(not spec.offsets[0])])
        )
        any_store.put_state_dict(value, "model", version=4)
    part, spec = block(GRID, (1, 2), (4, 3))
    mine = {"w": LocalShard(part * 0, spec), "bias": GRID[0] * 0, "step": 0, "short": None}
    assert any_store.get_state_dict("model", mine)["short"].tolist() == [1]
    assert same(mine["w"].data, part) and same(mine["bias"], GRID[0]) and mine["step"] == 4


def test_slices_that_cannot_belong_together(store):
    top, spec = block(GRID, (0, 0), (3, 7))
    with pytest.raises(VersionError, match="version="):
        store.put("k", top, tensor_slice_spec=spec)
    store.put("k", top, 1, tensor_slice_spec=spec)
    bottom, spec = block(GRID, (2, 0), (3, 7))
    with pytest.raises(VersionError, match="overlap"):
        store.put("k", bottom, 1, tensor_slice_spec=spec)
    bottom, spec = block(GRID.astype("f4"), (3, 0), (2, 7))
    with pytest.raises(VersionError, match="dtypes"):
        store.put("k", bottom, 1, tensor_slice_spec=spec)
    with pytest.raises(ValueError, match="inside an object"):
        store.put("k", collections.UserDict(w=LocalShard(bottom, spec)), 1)
    assert not store.exists("k")


@pytest.mark.parametrize(
    ("call", "args", "kwargs", "error", "words"),
    [
        ("put", (1, GRID), {}, TypeError, "key is a string"),
        ("put", ("k", GRID, -1), {}, ValueError, "version is 0 or more"),
        ("put", ("k", GRID, "v1"), {}, TypeError, "version is a whole number"),
        ("put", ("k", GRID), {"tensor_slice_spec": (0, 1)}, TypeError, "TensorSlice"),
        ("put", ("k", GRID, 1), {"tensor_slice_spec": TensorSlice([0], [1], [2])}, ValueError, "5"),
        ("put_state_dict", ("k", {}), {}, TypeError, "state dict and then the key"),
        ("put_state_dict", ({}, "k", "f2"), {}, TypeError, "transfer_dtype"),
        ("put_batch", ([GRID],), {}, TypeError, "dict"),
        ("get", ("k", ARRAYS["read-only"]), {}, ValueError, "read-only"),
        ("get", ("k", "text"), {}, TypeError, "got str"),
        ("get", ("k", GRID), {"copy": False}, ValueError, "copy=False"),
        ("get", ("k",), {"wait": -1}, ValueError, "wait is seconds"),
        ("get_batch", ("k",), {}, TypeError, "list of strings"),
        ("get_state_dict", ("k", [GRID]), {}, TypeError, "user_state_dict"),
        ("initialize", (0,), {}, ValueError, "num_storage_volumes"),
        ("initialize", (), {"keep": 0}, ValueError, "keep"),
        ("initialize", (), {"capacity": "much"}, ValueError, "capacity"),
        ("initialize", (), {"strategy": "host"}, TypeError, "strategy"),
        ("initialize", (), {"mesh": 2}, TypeError, "ProcMesh"),
    ],
)
def test_bad_arguments_raise_at_the_call(store, call, args, kwargs, error, words):
    with pytest.raises(error, match=words) as raised:
        store.start(call, *args, **kwargs)
    assert isinstance(raised.value, FerruleError)


@pytest.mark.parametrize("fields", [([3], [2], [4]), ([-1], [1], [4]), ([0, 0], [1], [4])])
def test_a_slice_must_lie_within_its_tensor(fields):
    with pytest.raises(ValueError, match="TensorSlice"):
        TensorSlice(*fields)


def test_shared_containers_stay_shared_and_cost_no_more_than_their_pickle(store):
    for leaf in 1, np.ones(2):
        value = [leaf]
        for _ in range(60):
            value = [value, value]
        store.put("k", {"deep": value, "array": np.ones(2)})
        got = store.get("k")["deep"]
        assert got[0] is got[1]
    inner = {"w": np.ones(2)}
    store.put("k", [inner, inner])
    first, second = store.get("k")
    assert first is second and first["w"].tolist() == [1, 1]


class Mirrored(dict):
    """Keeps each item in an attribute too, which a shallow copy would share."""

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        vars(self).setdefault("mirror", {})[key] = value


def test_a_put_does_not_change_a_dict_subclass(store):
    source = Mirrored()
    source["w"] = weights = np.ones(2)
    store.put("k", source)
    assert source["w"] is source.mirror["w"] is weights
    got = store.get("k")
    assert type(got) is Mirrored and got["w"].tolist() == got.mirror["w"].tolist() == [1, 1]
    assert store.get_state_dict("k", {"w": np.zeros(2)})["w"].tolist() == [1, 1]


def test_text_that_names_a_shards_class_is_no_shard(store):
    text = ["torch.distributed.tensor", "DTensorSpec", "ferrule.store", "LocalShard"]
    store.put("k", text)
    assert store.get("k") == text


def test_init_logging_prints_each_record_once(run_program, monkeypatch):
    monkeypatch.setenv("TORCHSTORE_LOG_LEVEL", "warning")
    done = run_program("""
        import logging
        from ferrule import store

        for level in None, "debug":
            store.init_logging(level)
            logging.getLogger("mine").info("at %s", level)
        try:
            store.init_logging("loud")
        except ValueError as error:
            print(error)
    """)
    assert done.stdout.startswith("at debug\n'loud' is not a log level")


def test_a_pickle_that_was_changed_in_the_volume_is_not_unpickled(any_store):
    """Whoever has seen a transfer in the clear can write to the segment, as this test does."""
    any_store.put("k", {"name": "original"})
    client = client_for(any_store.name)
    ticket = client.new_ticket()
    [[(place, _)]] = client.start(client.ask(Open(ticket, ["k"], None, None)), ["k"]).get(LONG)
    client.release(ticket)
    volume, segment, _, offset, _ = Location(*place)
    [memory] = client.store.volumes[volume].actor.expose.call_one([segment], None).get(LONG)
    stored = bytearray(64)
    memory.read_into(stored, offset).get(LONG)
    memory.write_from(b"tampered", offset + stored.index(b"original")).get(LONG)
    with pytest.raises(StoreError, match="not what its writer stored"):
        any_store.get("k")
