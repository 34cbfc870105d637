"""`Subscriber` and `describe`: what goes where, and what is refused before any write."""

import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy import s_
from store_kit import LONG, chunks, counting, distribute, gathered, on_all, until

import ferrule
from ferrule.store import (
    LocalShard,
    MismatchError,
    MissingKeyError,
    NotLoadedWarning,
    Place,
    StateDictMismatchError,
    Subscriber,
    TensorSlice,
    WaitTimeoutError,
)
from ferrule.store._sync.boxes import Box

# On a loaded machine, Python's own exit with torch loaded can outlast stop_timeout.
pytestmark = pytest.mark.filterwarnings(
    "error::RuntimeWarning", "default::ferrule.actor.StopWarning"
)


def numbered(*shape, start=0):
    return np.arange(start, start + np.prod(shape, dtype=int), dtype=np.float32).reshape(shape)


def pull(store, state, names=None, **options):
    with Subscriber("w", state, names, store_name=store.name, **options) as weights:
        return weights.pull().get(LONG)


def test_renamed_fused_stacked_and_sliced_entries_land_in_their_places(any_store):
    q, k, up = numbered(8, 6), numbered(4, 6, start=100), numbered(10, 6, start=200)
    experts = [numbered(3, 5, start=1000 * n) for n in range(3)]
    stored = {"attn": {"q": q, "k": k}, "gate_up": up, "experts": experts, "all": numbered(2, 4)}
    stored |= {"scale": np.array(2.5), "empty": numbered(0, 3), "skip": q + 1, "step": 7}
    any_store.put_state_dict(stored, "w", version=3)
    mine = {
        "qk": np.zeros((6, 6), np.float32),
        "gate": np.zeros((6, 5), np.float32).T,
        "mlp": {"up": np.zeros((5, 3), np.float32)},
        "stack": np.zeros((3, 3, 5), np.float32),
        "second": np.zeros(4, np.float32),
        "scales": np.zeros(1),
        "empty": numbered(0, 3),
        "step": 0,
    }
    names = {
        "attn.q": Place("qk", s_[:4], source=s_[4:]),
        "attn.k": Place("qk", s_[-2:], source=s_[2:]),
        "gate_up": [Place("gate", source=s_[:5]), Place("mlp.up", source=s_[5:, ..., 3:])],
        **{f"experts.{n}": Place("stack", n) for n in range(3)},
        "all": Place("second", source=1),
        "scale": Place("scales", 0),
        "skip": None,
    }
    assert pull(any_store, mine, names).version == 3
    assert (mine["qk"] == np.concatenate([q[4:], k[2:]])).all()
    assert (mine["gate"] == up[:5]).all() and (mine["mlp"]["up"] == up[5:, 3:]).all()
    assert (mine["stack"] == np.stack(experts)).all()
    assert mine["second"].tolist() == [4, 5, 6, 7]
    assert (mine["scales"].tolist(), mine["step"]) == ([2.5], 7)


def test_a_shard_of_a_fused_tensor_takes_its_part_of_each_stored_shard(any_store):
    a, b = numbered(6, 8), numbered(4, 8, start=100)
    for (x, at_x), (y, at_y) in zip(chunks(a, 3, 1), chunks(b, 3, 0), strict=True):
        any_store.put_state_dict({"a": LocalShard(x, at_x), "b": LocalShard(y, at_y)}, "w", None, 1)
    mine = np.zeros((4, 5), np.float32)
    shard = LocalShard(mine, TensorSlice((5, 2), (4, 5), (10, 8)))
    pull(any_store, {"ab": shard}, lambda name: Place("ab", s_[:6] if name == "a" else s_[6:]))
    assert (mine == np.concatenate([a, b])[5:9, 2:7]).all()


def test_one_error_names_all_that_is_missing_unused_or_covered_twice(store):
    store.put_state_dict({name: numbered(4) for name in ("a", "b", "c", "extra", "fine")}, "w")
    mine = {name: np.zeros(n, np.float32) for name, n in [("ab", 6), ("c", 6), ("lone", 1)]}
    mine["fine"] = np.zeros(4, np.float32)
    names = {"a": Place("ab", s_[:4]), "b": Place("ab", s_[2:]), "c": Place("c", s_[:4]), "z": "c"}
    with pytest.raises(StateDictMismatchError) as caught:
        pull(store, mine, names)
    for part in "'c' (2 of its elements)", "'lone'", "'extra'", "'ab' by 'a' and 'b'", "store: 'z'":
        assert part in str(caught.value)
    assert ("lone",) in caught.value.missing and caught.value.unexpected == [("extra",)]
    assert not any(array.any() for array in mine.values())
    with pytest.raises(StateDictMismatchError, match="Covered twice"):
        pull(store, mine, names, strict=False)
    pull(store, mine, names | {"b": None}, strict=False)
    assert mine["c"].tolist() == [0, 1, 2, 3, 0, 0]
    with pytest.raises(StateDictMismatchError, match=r"'module\.a'"):
        pull(store, {"module.a": mine["fine"]}, strict=False)
    with pytest.raises(StateDictMismatchError, match="Missing from the store: 'step'"):
        pull(store, {"fine": mine["fine"], "step": 0}, {"fine": "fine"}.get)
    assert store.stats()["readers"] == 0


@pytest.mark.parametrize(
    "mine, place, message",
    [
        (
            np.zeros((4, 3), np.float32),
            "x",
            r"gives shape \(3, 4\), but the reader's 'x' takes \(4, 3\)",
        ),
        (np.zeros((3, 4)), "x", "as float32, but the reader's 'x' is float64"),
        (np.zeros((3, 4), np.float32), Place("x", source=s_[:9]), "leaves 'a'"),
        (np.zeros((2, 3, 4), np.float32), Place("x", 2), "leaves the reader's tensor"),
    ],
)
def test_nothing_is_cast_clipped_or_reshaped(store, mine, place, message):
    store.put_state_dict({"a": numbered(3, 4)}, "w")
    with pytest.raises(MismatchError, match=message):
        pull(store, {"x": mine}, {"a": place})
    assert not mine.any()


def test_bad_arguments_raise_at_the_call(store):
    for bad in (
        lambda: Subscriber("w", [numbered(1)]),
        lambda: Subscriber("w", {}, names=["a"]),
        lambda: Subscriber("w", {}, names={"a": 3}),
        lambda: Subscriber("w", {"a.b": numbered(1), "a": {"b": numbered(1)}}),
        lambda: Subscriber("w", {}).pull(wait=-1),
        lambda: Place("a", s_[::2]),
        lambda: Place("a", "rows"),
    ):
        with pytest.raises((TypeError, ValueError)) as caught:
            bad()
        assert isinstance(caught.value, ferrule.FerruleError)
    with Subscriber("w", {}, store_name=store.name) as closed:
        pass
    with pytest.raises(ValueError, match="closed"):
        closed.pull()


def test_pulls_wait_run_in_order_and_leave_the_version_after_a_refusal(any_store):
    mine = {"a": np.zeros(4, np.float32)}
    with Subscriber("w", mine, store_name=any_store.name) as weights:
        assert isinstance(weights.pull().exception(LONG), MissingKeyError)
        assert isinstance(weights.pull(wait=0.01).exception(LONG), WaitTimeoutError)
        assert weights.version is None
        first, second = weights.pull(1, wait=LONG), weights.pull(2, wait=LONG)
        for version in 1, 2:
            any_store.put_state_dict({"a": numbered(4, start=version)}, "w", version=version)
        assert (first.get(LONG).version, second.get(LONG).version) == (1, 2)
        any_store.put_state_dict({"b": numbered(4)}, "w")
        assert isinstance(weights.pull().exception(LONG), StateDictMismatchError)
        any_store.put("w", numbered(4))
        with pytest.raises(MismatchError, match="not a state dict"):
            weights.pull().get(LONG)
        assert (weights.version, mine["a"].tolist()) == (2, [2, 3, 4, 5])


def test_describe_gives_whole_shapes_and_moves_no_data(any_store):
    for part, place in chunks(numbered(600, 400), 2, 0):
        state = {"layer": {"w": LocalShard(part, place), "n": np.zeros(3, np.int8)}, "step": 1}
        any_store.put_state_dict(state, "w", version=4)
    any_store.put("one", np.zeros((2, 2), ">i4"))
    before = any_store.stats()["bytes_read"]
    entries = any_store.describe("w", 4)
    assert [(name, e.shape, e.dtype, e.dtype_name) for name, e in entries.items()] == [
        ("layer.w", (600, 400), np.float32, "float32"),
        ("layer.n", (3,), np.int8, "int8"),
    ]
    assert any_store.describe("one")["one"].dtype == np.dtype(">i4")
    stats = any_store.stats()
    assert stats["bytes_read"] - before < 1000 and stats["readers"] == 0
    with pytest.raises(MissingKeyError):
        any_store.describe("w", 3)


@pytest.mark.torch
def test_a_module_with_tied_weights_is_filled_across_casts(any_store, torch):
    def model(seed, dtype=torch.float32):
        torch.manual_seed(seed)
        layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(2))).to(dtype)
        layers[1].weight = layers[0].weight
        return layers

    trained = model(0).state_dict()
    any_store.put_state_dict(trained, "w", torch.bfloat16, preserve_dtype_keys=["1.bias"])
    assert [e.dtype for e in any_store.describe("w").values()][-2:] == [
        torch.bfloat16,
        torch.float32,
    ]
    reader = model(1)
    loss = reader(torch.ones(8, requires_grad=True)).sum()
    pull(any_store, reader, {"1.weight": None})
    assert torch.equal(reader[1].weight, trained["0.weight"].bfloat16().float())
    assert torch.equal(reader[1].bias, trained["1.bias"])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    half = model(2, torch.float16)
    with pytest.raises(MismatchError, match="cast=True"):
        pull(any_store, half)
    pull(any_store, half, cast=True)
    assert torch.equal(half[0].bias, trained["0.bias"].bfloat16().half())
    with pytest.raises(ValueError, match="get_state_dict"):
        Subscriber("w", {"a": torch.eye(2).to_sparse()})


@pytest.mark.torch
@pytest.mark.slow
def test_each_rank_fills_its_shard_of_a_fused_dtensor(store, new_procs, make_group, torch):
    store.put_state_dict({"q": counting((5, 4)), "k": counting((3, 4), 100)}, "w")

    def read():
        fused = {f"qk{dim}": distribute(torch.zeros(8, 4), (2,), [dim]) for dim in (0, 1)}
        names = {"q": [Place(n, s_[:5]) for n in fused], "k": [Place(n, s_[5:]) for n in fused]}
        with Subscriber("w", fused, names, store_name=store.name) as weights:
            weights.pull().get(LONG)
        return [gathered(tensor) for tensor in fused.values()]

    expected = torch.cat([counting((5, 4)), counting((3, 4), 100)])
    for results in on_all(make_group(new_procs(2)), read):
        assert all(torch.equal(result, expected) for result in results)


@pytest.mark.torch
def test_each_pull_fills_what_the_module_has_then_and_keeps_none_of_it(any_store, torch):
    class Model(torch.nn.Linear):
        note = None

        def get_extra_state(self):
            return self.note

        def set_extra_state(self, note):
            self.note = note

    def regrow():
        storage = model.weight.untyped_storage()
        nbytes = storage.nbytes()
        storage.resize_(0)
        storage.resize_(nbytes)

    def copy_in_state_dict(module, state, *_):
        state["bias"] = state["bias"].clone()

    trained, model = Model(8, 8), Model(8, 8)
    memory = np.zeros((8, 8), np.float32)
    model.weight.data, gone = torch.from_numpy(memory), weakref.ref(memory)
    del memory
    changes = [
        lambda: None,
        lambda: setattr(model.weight, "data", model.weight.data.clone()),
        regrow,
        lambda: model.to(torch.float64),
        lambda: model._register_state_dict_hook(copy_in_state_dict),
    ]
    with Subscriber("w", model, cast=True, store_name=any_store.name) as weights:
        for step, change in enumerate(changes):
            trained.reset_parameters()
            trained.note = f"step {step}"
            any_store.put_state_dict(trained.state_dict(), "w")
            change()
            if step:
                until(lambda: gone() is None)
            weights.pull().get(LONG)
            assert torch.equal(model.weight.float(), trained.weight)
            assert torch.equal(model.bias.float(), trained.bias) and model.note == trained.note


def test_tensors_that_share_memory_do_not_take_different_values_silently(store):
    same, memory = numbered(4), np.zeros(7, np.float32)
    store.put_state_dict({"a": same, "b": same, "c": numbered(4, start=1)}, "w")
    pull(store, {"a": memory[:4], "b": memory[:4]}, {"c": None})
    with pytest.warns(NotLoadedWarning, match="'a' and 'c' are tied"):
        pull(store, {"a": memory[:4], "c": memory[:4]}, {"b": None})
    with pytest.raises(StateDictMismatchError, match="memory that 'a' and 'c' share"):
        pull(store, {"a": memory[:4], "c": memory[3:]}, {"b": None})


boxes = st.lists(st.tuples(st.integers(0, 4), st.integers(1, 4)), min_size=3, max_size=3).map(
    lambda dims: Box(*zip(*dims, strict=True))
)


@settings(max_examples=100)
@given(boxes, boxes, st.integers(1, 30))
def test_boxes_are_subtracted_and_split_without_gaps_or_overlaps(box, other, most):
    def cells(box):
        return [tuple(np.add(box.start, index)) for index in np.ndindex(box.shape)]

    left = [cell for piece in box.without(other) for cell in cells(piece)]
    assert sorted(left) == sorted(set(cells(box)) - set(cells(other)))
    pieces = [cells(piece) for piece in box.split(most)]
    assert [cell for piece in pieces for cell in piece] == cells(box)
    assert max(map(len, pieces)) <= most
