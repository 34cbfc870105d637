"""DTensors on real gloo ranks."""

import itertools

import pytest
from store_kit import (
    LONG,
    Store,
    attempt,
    counting,
    device_mesh,
    distribute,
    dtensors,
    gathered,
    held,
    kill,
    on_all,
    until,
)

import ferrule
from ferrule._torch.dtensor import region_of
from ferrule.actor import this_host
from ferrule.store import LatencyTracker, StoreFullError, VersionError

pytestmark = pytest.mark.torch

LAYOUTS = [
    ((4,), (0,)),
    ((4,), (1,)),
    ((4,), (None,)),
    ((2, 2), (0, 1)),
    ((2, 2), (None, 0)),
    ((2, 2), (2, None)),
    ((2, 2), (0, 0)),
]


@pytest.fixture(scope="module")
def ranks(make_group):
    with this_host().spawn_procs({"ranks": 4}) as procs:
        yield make_group(procs)


@pytest.fixture
def key(request):
    """The store remembers the rounds of a key that was deleted in the middle of one."""
    return request.node.name


def needs(torch, version, feature):
    if tuple(map(int, torch.__version__.split(".")[:2])) < version:
        pytest.skip(f"torch {torch.__version__} lacks {feature}")


@pytest.mark.parametrize(
    "shape", [(8, 4, 2), (7, 5, 3), (2, 1, 3)], ids=["even", "uneven", "empty"]
)
def test_every_layout_to_every_other(store, ranks, torch, key, shape):
    if shape[0] % 4:
        needs(torch, (2, 1), "collectives on uneven shards")
    # torch 2.1 and 2.2 abort in gloo when they gather uneven shards that are split twice.
    can_gather = shape[0] % 4 == 0 or not torch.__version__.startswith(("2.1.", "2.2."))

    def write(index):
        dtensor = distribute(counting(shape, index), *LAYOUTS[index])
        store.put(key, dtensor)
        return (
            gathered(dtensor)
            if can_gather or LAYOUTS[index][1] != (0, 0)
            else counting(shape, index)
        )

    def read(index):
        if held.get("shape") != shape:
            held.update(shape=shape, layouts=[distribute(counting(shape), *at) for at in LAYOUTS])
        for layout, reference in zip(LAYOUTS, held["layouts"], strict=True):
            mine, expected = reference.clone(), reference.to_local() + index
            with LatencyTracker() as tracker:
                assert store.get(key, mine) is mine
            assert mine.to_local().tolist() == expected.tolist(), layout
            fetched = sum(r.bytes for r in tracker.records if r.phase == "transfer")
            assert fetched == expected.numel() * 4

    for index in range(len(LAYOUTS)):
        whole = on_all(ranks, write, index)[0]
        assert torch.equal(whole, counting(shape, index))
        assert torch.equal(store.get(key), whole), LAYOUTS[index]
        assert store.latest(key) == index + 1
        until(lambda whole=whole: store.stored() == whole.numel() * 4)
        on_all(ranks, read, index)
    store.put(key, counting(shape, 50))
    on_all(ranks, read, 50)


def test_uneven_shards_are_cut_as_this_torch_cuts_them(torch):
    module = dtensors()
    placements = [module.Shard(0)]
    if tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 10):
        placements += [module.placement_types._StridedShard(0, split_factor=n) for n in (2, 3)]
    balanced = torch.__version__.startswith("2.0.")
    for placement, length, parts in itertools.product(placements, range(4, 14), (2, 3, 4)):
        splits = ((0, int(getattr(placement, "split_factor", 1))),)
        shards, _ = placement._split_tensor(torch.arange(length), parts, with_padding=False)
        for index, shard in enumerate(shards):
            [runs] = region_of((length,), (parts,), splits, (index,), balanced)
            assert [i for first, n in runs for i in range(first, first + n)] == shard.tolist()


def test_resharding_through_buffers(shared_stores, ranks):
    far = shared_stores[1]

    def both():
        import torch

        ferrule.configure(store_shared_memory=False)
        try:
            far.put("k", distribute(counting((8, 4)), (2, 2), (0, 0)), 1)
            mine = far.get("k", distribute(torch.zeros(8, 4), (4,), (1,)), wait=LONG)
        finally:
            ferrule.configure(store_shared_memory=None)
        return torch.equal(gathered(mine), counting((8, 4)))

    assert on_all(ranks, both) == [True] * 4
    far.delete("k")


@pytest.mark.parametrize("shape", [(8, 3), (16, 2)])
@pytest.mark.parametrize("second", ["shard", "replicate"])
def test_strided_shards(store, ranks, torch, key, shape, second):
    needs(
        torch,
        (2, 5) if second == "shard" else (2, 13),
        f"gathering a strided shard before {second}",
    )

    def both():
        import torch
        from torch.distributed.tensor.placement_types import _StridedShard

        module, mesh = dtensors(), device_mesh((2, 2))
        last = module.Shard(0) if second == "shard" else module.Replicate()
        placements = [_StridedShard(0, split_factor=2), last]
        dtensor = module.distribute_tensor(counting(shape), mesh, placements)
        store.put(key, dtensor, 1)
        mine = store.get(key, torch.zeros_like(dtensor), wait=LONG)
        assert torch.equal(mine.to_local(), dtensor.to_local())
        return dtensor.full_tensor()

    assert torch.equal(on_all(ranks, both)[0], store.get(key))


def test_fsdp2_over_tensor_parallel_with_its_optimiser(store, ranks, torch, key):
    needs(torch, (2, 7), "FSDP2 on the CPU")

    def train():
        import torch
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import parallel

        torch.manual_seed(0)
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        nn = torch.nn
        model = nn.Sequential(nn.Linear(5, 8), nn.Linear(8, 3), nn.BatchNorm1d(3))
        plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
        fully_shard(parallel.parallelize_module(model, mesh["tp"], plan), mesh=mesh["dp"])
        optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, foreach=False)
        model(counting((4, 5))).square().sum().backward()
        optimiser.step()
        state = model.state_dict()
        assert type(state["0.weight"].placements[0]).__name__ == "_StridedShard"
        store.put_state_dict({"model": state, "optimiser": optimiser.state_dict()}, key)
        whole = {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in state.items()}
        return whole, optimiser.state[model[0].weight]["momentum_buffer"].full_tensor()

    whole, momentum = on_all(ranks, train)[0]
    got = store.get_state_dict(key)
    torch.testing.assert_close(dict(got["model"]), whole, rtol=0, atol=0)
    assert torch.equal(got["optimiser"]["state"][0]["momentum_buffer"], momentum)
    assert (store.latest(key), store.stats()["incomplete"]) == (1, [])


def test_uneven_strided_shards_of_fsdp2(store, ranks, torch, key):
    needs(torch, (2, 13), "gathering uneven strided shards")

    def both(rows):
        import torch
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import parallel

        if "dp_tp" not in held:
            held["dp_tp"] = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        mesh, layer = held["dp_tp"], torch.nn.Linear(3, rows, bias=False)
        layer.weight.data.copy_(counting((rows, 3)))
        parallel.parallelize_module(layer, mesh["tp"], parallel.ColwiseParallel())
        weight = fully_shard(layer, mesh=mesh["dp"]).state_dict()["weight"]
        assert type(weight.placements[0]).__name__ == "_StridedShard"
        store.put(key, weight, rows)
        mine = store.get(key, torch.zeros_like(weight), version=rows, wait=LONG)
        assert torch.equal(mine.to_local(), weight.to_local())
        return weight.full_tensor()

    for rows in 3, 5, 6, 7, 9, 10, 11:
        whole = on_all(ranks, both, rows)[0]
        assert store.get(key).tolist() == whole.tolist() == counting((rows, 3)).tolist()


def test_replicas_are_written_once(store, ranks, key):
    def put(version):
        dtensor = distribute(counting((64, 64)), (2, 2), (None, 0))
        state = {"w": dtensor, "tied": dtensor.detach(), "plain": counting((64, 64))}
        before = store.stats()["bytes_written"]
        store.put_state_dict(state, key, version=version)
        return store.stats()["bytes_written"] - before

    for version in None, 5:
        assert sum(on_all(ranks, put, version)) == pytest.approx(2 * 64 * 64 * 4, abs=500)
    assert all(isinstance(error, VersionError) for error in attempt(ranks, put, 5))


def hold(ranks, **layouts):
    """Gives each rank a DTensor of ones in each layout, so that it can put alone."""

    def make():
        import torch

        held.update({name: distribute(torch.ones(8, 8), *at) for name, at in layouts.items()})

    on_all(ranks, make)


def put_step(ranks, chosen, store, key, name, step, version=None):
    def put():
        return store.put(key, held[name] * step, version)

    return [attempt(ranks.slice(ranks=rank), put)[0] for rank in chosen]


def ask_for_a_label(outcomes):
    return all(isinstance(o, VersionError) and "version=" in str(o) for o in outcomes)


def test_partial_is_refused_by_name_and_counting_goes_on(store, ranks, key):
    def partial(call):
        module = dtensors()
        kind = getattr(module, "Partial", None) or module.placement_types._Partial
        dtensor = module.DTensor.from_local(
            counting((2,)), device_mesh((4,)), [kind()], run_check=False
        )
        return getattr(store, call)(key, dtensor)

    for call in "put", "get":
        for error in attempt(ranks, partial, call):
            assert isinstance(error, ValueError) and "Partial" in str(error)
    hold(ranks, rows=LAYOUTS[0])
    assert put_step(ranks, range(4), store, key, "rows", 1) == [None] * 4
    assert store.get(key).unique().tolist() == [1]


def test_a_put_refused_on_one_rank_needs_a_label_from_then_on(new_store, ranks):
    store = new_store(capacity=1000)
    hold(ranks, rows=LAYOUTS[0])
    put_step(ranks, range(4), store, "k", "rows", 1)
    put_step(ranks, range(3), store, "k", "rows", 2)
    store.put("filler", bytes(500))
    assert isinstance(put_step(ranks, [3], store, "k", "rows", 2)[0], StoreFullError)
    store.delete("filler")
    assert ask_for_a_label(put_step(ranks, [3, 0, 1, 2], store, "k", "rows", 3))
    assert store.get("k").unique().tolist() == [1]
    assert put_step(ranks, range(4), store, "k", "rows", 4, version=4) == [None] * 4
    assert store.get("k").unique().tolist() == [4] and store.stored() == 256


def test_a_put_that_never_reached_the_store_is_counted(ranks):
    store = Store("late")
    hold(ranks, rows=LAYOUTS[0])
    assert "no store" in str(put_step(ranks, [3], store, "k", "rows", 1)[0])
    store.initialize()
    put_step(ranks, range(3), store, "k", "rows", 1)
    outcomes = put_step(ranks, [3], store, "k", "rows", 2)
    store.shutdown()
    assert ask_for_a_label(outcomes)


def test_a_layout_that_changes_within_a_round_needs_a_label(store, ranks, key):
    hold(ranks, rows=LAYOUTS[0], columns=LAYOUTS[1])
    put_step(ranks, [0, 1], store, key, "rows", 1)
    assert ask_for_a_label(put_step(ranks, [2, 3, 0, 1], store, key, "columns", 2))
    assert ask_for_a_label(put_step(ranks, [2, 3], store, key, "rows", 3))
    put_step(ranks, [0], store, key, "rows", 4, version=4)
    assert ask_for_a_label(put_step(ranks, [1], store, key, "columns", 4, version=4))
    assert not store.exists(key)


def test_ranks_outside_a_mesh_hold_nothing(store, ranks, torch, key):
    needs(torch, (2, 1), "meshes of some of the ranks")

    def both():
        import torch

        module = dtensors()
        mesh = module.DeviceMesh("cpu", [1, 3])
        dtensor = module.distribute_tensor(counting((4, 2)), mesh, [module.Shard(0)])
        store.put(key, dtensor)
        before = dtensor.to_local().clone()
        dtensor.to_local().zero_()
        return torch.equal(store.get(key, dtensor, wait=LONG).to_local(), before)

    assert on_all(ranks, both) == [True] * 4
    assert torch.equal(store.get(key), counting((4, 2)))


@pytest.mark.slow
def test_length_two_over_eight_ranks_and_then_restarts(store, new_procs, make_group, key):
    eight = make_group(new_procs(8))
    on_all(eight, lambda: store.put("two", distribute(counting((2,), 5), (8,), (0,))))
    assert store.get("two").tolist() == [5, 6]

    hold(eight, rows=((8,), (0,)))
    put_step(eight, range(8), store, key, "rows", 1)
    put_step(eight, range(1, 8), store, key, "rows", 2)
    kill(eight.slice(ranks=0))
    again = make_group(new_procs(2))
    hold(again, rows=((2,), (0,)))
    assert ask_for_a_label(put_step(again, [0], store, key, "rows", 3))
    assert ask_for_a_label(put_step(eight, [1], store, key, "rows", 3))
    assert store.get(key).unique().tolist() == [1]
    assert put_step(again, [0, 1], store, key, "rows", 3, version=3) == [None, None]
    assert store.get(key).unique().tolist() == [3]


def test_ranks_under_torchrun_share_a_store(run_program):
    source = """
        import os, sys
        import numpy as np
        import ferrule.store as store

        rank = int(os.environ["RANK"])
        for step in 1, 2:
            store.initialize_spmd().get()
            spec = store.TensorSlice([rank, 0], [1, 2], [2, 2])
            store.put("w", np.full((1, 2), step * 10 + rank), step, tensor_slice_spec=spec).get()
            column = store.get("w", None, store.TensorSlice([0, rank], [2, 1], [2, 2]), wait=240)
            assert column.get().tolist() == [[step * 10], [step * 10 + 1]]
            assert store.stats().get()["volumes"][rank]["pid"] == os.getpid()
            if step == 1:
                store.shutdown().get()
        # Rank 0 exits with no shutdown, and must not take the store from rank 1.
        if rank == 0:
            store.put("last words", "bye").get()
        else:
            sys.stdout.write(store.get("last words", wait=240).get() + "\\n")
            for _ in range(200):
                store.get("w").get()
    """
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    done = run_program(source, launcher=[*launcher, f"--master_port={free_port()}"])
    assert done.stdout == "bye\n" and "ferrule" not in done.stderr


def free_port():
    import socket

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
