"""A get fills a model as `load_state_dict` would, or says that it has not."""

import collections
import random
import types

import numpy as np
import pytest

from ferrule.buffer import RDMAAction, RDMABuffer
from ferrule.store import LocalShard, MismatchError, NotLoadedWarning, StoreError, TensorSlice

pytestmark = [
    pytest.mark.torch,
    pytest.mark.filterwarnings("error::ferrule.store.NotLoadedWarning"),
]


@pytest.fixture(scope="module")
def kit(torch):
    import store_models

    return store_models


@pytest.mark.parametrize("seed", range(30))
def test_random_models_end_as_after_load_state_dict(any_store, kit, seed):
    kinds = random.Random(seed).sample(kit.KINDS, 4)
    trained, control = kit.model(kinds, seed), kit.model(kinds, seed + 1000)
    by_module, by_dict = kit.model(kinds, seed + 1000), kit.model(kinds, seed + 1000)
    control.load_state_dict(kit.model(kinds, seed).state_dict())
    assert kit.contents(control) != kit.contents(by_dict)
    any_store.put_state_dict(trained.state_dict(), "k")

    any_store.get_state_dict("k", by_module)
    assert kit.contents(by_module) == kit.contents(control)

    if kit.NEED_THE_MODULE.isdisjoint(kinds):
        any_store.get_state_dict("k", by_dict.state_dict())
        assert kit.contents(by_dict) == kit.contents(control)
    else:
        before = kit.contents(by_dict)
        with pytest.raises((MismatchError, NotLoadedWarning), match="Pass the module itself"):
            any_store.get_state_dict("k", by_dict.state_dict())
        assert kit.contents(by_dict) == before


@pytest.mark.parametrize("kind", ["extra tensor", "extra dict"])
def test_extra_state_of_another_form_is_handed_over(store, kit, kind):
    trained, fresh = kit.model([kind], 1), kit.model([kind], 2)
    store.put_state_dict(trained.state_dict(), "k")
    with pytest.warns(NotLoadedWarning, match="extra state"):
        fresh.load_state_dict(store.get_state_dict("k", fresh.state_dict()))
    assert kit.contents(fresh) == kit.contents(trained)


def test_a_subclass_is_filled_alone_in_a_list_and_from_a_plain_tensor(store, kit, torch):
    def zeros():
        return kit.Wrapped(torch.zeros(3))

    store.put_batch({"wrapped": kit.Wrapped(torch.ones(3)), "plain": torch.ones(3)})
    store.put("list", [kit.Wrapped(torch.ones(3))])
    for key in "wrapped", "plain":
        mine = zeros()
        assert store.get(key, mine) is mine and mine.inner.tolist() == [1, 1, 1]
        assert mine._version > zeros()._version
    [mine] = tensors = [zeros()]
    store.get("list", tensors)
    assert tensors[0] is mine and mine.inner.tolist() == [1, 1, 1]


def test_a_subclass_that_does_not_fit_is_refused_before_any_write(store, kit, torch):
    store.put_state_dict({"a": torch.ones(2), "w": kit.Wrapped(torch.ones(3))}, "k")
    for wrong in torch.zeros(4), torch.zeros(3).half():
        mine = {"a": torch.zeros(2), "w": kit.Wrapped(wrong)}
        with pytest.raises(MismatchError, match=r"'w' of 'k'.*destination is a Wrapped"):
            store.get_state_dict("k", mine)
        assert not mine["a"].any() and not wrong.any()
    with pytest.raises(ValueError, match="meta tensor"):
        store.get("k", {"w": torch.zeros(3).to_sparse().to("meta")})


def test_a_subclass_whose_copy_fails_is_an_error(store, kit, torch):
    store.put_state_dict({"w": torch.ones(3)}, "k")
    with pytest.raises(StoreError, match=r"'w' of 'k'.*Frozen.*cannot be written"):
        store.get_state_dict("k", {"w": kit.Frozen(torch.zeros(3))})
    assert store.stats()["readers"] == 0


def test_a_sparse_tensor_of_another_pattern_is_filled_with_a_warning(store, torch):
    store.put_state_dict({"s": torch.eye(3).to_sparse()}, "k")
    mine = torch.ones(3, 3).to_sparse()
    with pytest.warns(NotLoadedWarning, match="another sparsity pattern"):
        store.get_state_dict("k", {"s": mine})
    assert torch.equal(mine.to_dense(), torch.eye(3))


def test_shards_of_a_subclass_are_stored_and_filled(store, kit, torch):
    def shard(row, value):
        place = TensorSlice((row, 0), (1, 2), (2, 2))
        return LocalShard(kit.Wrapped(torch.full((1, 2), value)), place)

    for row in 0, 1:
        store.put("k", shard(row, row + 1.0), 1)
    assert store.get("k").tolist() == [[1, 1], [2, 2]]
    assert store.get("k", shard(1, 0.0)).data.inner.tolist() == [[2, 2]]


def test_a_masked_array_is_filled(store):
    store.put_state_dict({"m": np.ma.array([1, 2], mask=[0, 1])}, "k")
    mine = np.ma.array([0, 0], mask=[1, 0])
    assert store.get_state_dict("k", {"m": mine})["m"] is mine and mine.tolist() == [1, None]


def test_a_get_that_matches_no_tensor_warns(store):
    store.put_state_dict({"_orig_mod.w": np.ones(2), "b": np.ones(2), "step": 3}, "k")
    with pytest.warns(NotLoadedWarning, match=r"Missing from the store: 'w'.*'_orig_mod\.w'"):
        store.get_state_dict("k", {"w": np.zeros(2), "step": 0}, False)
    assert store.get_state_dict("k", {"w": np.zeros(2), "b": np.zeros(2)}, False)["b"].all()


@pytest.mark.parametrize("way", ["get", "state dict", "cast", "buffer", "action"])
def test_autograd_sees_every_write(any_store, torch, way):
    fives = torch.full((3,), 5.0)
    any_store.put("w", fives)
    any_store.put_state_dict({"w": fives}, "k", torch.bfloat16 if way == "cast" else None)
    weight = torch.ones(3, requires_grad=True)
    with RDMABuffer(fives) as handle:
        action = RDMAAction().read_remote(weight, handle)
        loss = weight.square().sum()
        if way == "get":
            any_store.get("w", weight)
        elif way == "buffer":
            handle.read_into(weight).get()
        elif way == "action":
            action.submit().get()
        else:
            any_store.get_state_dict("k", {"w": weight.detach()})
    assert weight.tolist() == [5, 5, 5]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_get_that_is_refused_leaves_autograd_alone(store, torch):
    store.put("w", torch.ones(4))
    weight = torch.ones(3, requires_grad=True)
    loss = weight.square().sum()
    with pytest.raises(MismatchError):
        store.get("w", weight)
    loss.backward()
    assert weight.grad.tolist() == [2, 2, 2]


def test_transfer_dtype_never_widens_and_spares_the_named_entries(store, torch):
    third = torch.tensor([1 / 3], dtype=torch.float64)
    state = {"half": third.half(), "w": third, "a.scale": third, "moe": {"bias[0]": third}}
    preserved = ["*.scale", "moe.bias[0]"]
    store.put_state_dict(state, "k", torch.float32, preserve_dtype_keys=preserved)
    got = store.get_state_dict("k")
    assert (got["half"].dtype, got["w"].dtype) == (torch.float16, torch.float32)
    assert got["a.scale"].item() == got["moe"]["bias[0]"].item() == 1 / 3
    wide = store.get_state_dict("k", {"half": torch.zeros(1)}, False)["half"]
    assert torch.equal(wide, third.half().float())
    with pytest.raises(TypeError, match="preserve_dtype_keys is a list"):
        store.put_state_dict(state, "k", torch.float32, preserve_dtype_keys="w")


def test_a_dtensor_of_a_subclass_is_stored_and_filled(torch, run_program):
    if not hasattr(torch.distributed, "device_mesh"):
        pytest.skip("needs torch 2.2, for a DTensor of a subclass")
    run_program("""
        import os, torch, torch.distributed as dist
        from ferrule import store
        from store_kit import device_mesh, dtensors
        from store_models import Wrapped

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

        def weight(value):
            local, module = Wrapped(torch.full((4, 2), value)), dtensors()
            return module.DTensor.from_local(local, device_mesh((1,)), [module.Shard(0)])

        store.initialize().get()
        store.put_state_dict({"w": weight(1.0)}, "k").get()
        assert store.get_state_dict("k").get()["w"].eq(1).all()
        mine = weight(0.0)
        version = mine._version
        store.get_state_dict("k", {"w": mine.detach()}).get()
        assert mine.to_local().inner.eq(1).all() and mine._version > version
    """)


@pytest.mark.parametrize("kind", ["Linear", "SimpleNamespace", "UserDict", "deque", "MaskedArray"])
def test_what_holds_tensors_is_not_replaced_in_silence(store, torch, kind):
    make = {
        "Linear": lambda size: torch.nn.Linear(size, size),
        "SimpleNamespace": lambda size: types.SimpleNamespace(mean=torch.ones(size)),
        "UserDict": lambda size: collections.UserDict(mean=np.ones(size)),
        "deque": lambda size: collections.deque([torch.ones(size)]),
        "MaskedArray": np.ma.ones,
    }[kind]
    store.put_state_dict({"config": types.SimpleNamespace(rate=1), "held": make(2)}, "k")
    with pytest.raises(NotLoadedWarning, match=f"'held' of 'k' takes the place of the {kind} "):
        store.get_state_dict("k", {"config": types.SimpleNamespace(rate=2), "held": make(3)})
