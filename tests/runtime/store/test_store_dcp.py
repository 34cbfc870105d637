"""`torch.distributed.checkpoint` on the store, with real DCP and real gloo ranks."""

import pickle
import threading

import pytest
from store_kit import LONG, counting, distribute, gathered, on_all

from ferrule.actor import this_host
from ferrule.store import MismatchError

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:torch.distributed is")]


@pytest.fixture(scope="module", autouse=True)
def dcp(torch):
    if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 4):
        pytest.skip(f"torch {torch.__version__} lacks today's dcp.save and dcp.load")
    import torch.distributed.checkpoint

    return torch.distributed.checkpoint


@pytest.fixture(scope="module")
def ranks(dcp, make_group):
    with this_host().spawn_procs({"ranks": 2}) as procs:
        yield make_group(procs)


@pytest.fixture
def errors_between_ranks(dcp, torch):
    try:
        raise ValueError
    except ValueError as error:
        wrapped = dcp.api._wrap_exception(error)
    try:
        pickle.dumps(wrapped)
    except TypeError:
        pytest.skip(f"DCP of torch {torch.__version__} cannot pickle an error on this Python")


def save(store, state, name="ckpt", call="save", **options):
    import torch.distributed.checkpoint as dcp

    from ferrule.integrations.dcp import StoreWriter

    writer = StoreWriter(name, store_name=store.name)
    return getattr(dcp, call)(state, storage_writer=writer, **options)


def load(store, state, name="ckpt", **options):
    import torch.distributed.checkpoint as dcp

    from ferrule.integrations.dcp import StoreReader

    dcp.load(state, storage_reader=StoreReader(name, store_name=store.name), **options)
    return state


def test_a_model_and_its_optimiser_come_back(any_store, torch):
    def trained(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
        optimiser = torch.optim.AdamW(model.parameters(), lr=seed / 10)
        for _ in range(seed):
            model(torch.randn(5, 3)).square().sum().backward()
            optimiser.step()
        return {"model": model, "optimiser": optimiser, "note": f"seed {seed}"}

    saved, loaded = trained(1), trained(2)
    save(any_store, saved)
    # Before torch 2.6, a load replaces each object in the dict with its state.
    assert load(any_store, dict(loaded))["note"] == "seed 1"
    assert loaded["optimiser"].param_groups[0]["lr"] == 0.1
    for of in (lambda s: s["model"].state_dict(), lambda s: s["optimiser"].state_dict()["state"]):
        torch.testing.assert_close(of(loaded), of(saved), rtol=0, atol=0)


def test_a_load_casts_and_fills_any_strides_as_from_disk(store, torch):
    save(store, {"w": counting((3, 4)), "same": counting((3, 4)), "none": torch.ones(0, 2)})
    state = {
        "w": torch.zeros(3, 4, dtype=torch.bfloat16),
        "same": torch.nn.Parameter(torch.zeros(4, 3).t()),
        "none": torch.ones(0, 2),
    }
    load(store, state)
    assert state["w"].tolist() == state["same"].tolist() == counting((3, 4)).tolist()


def test_a_tensor_that_the_store_pickles_comes_back(store, torch):
    save(store, {"sparse": torch.eye(3).to_sparse()})
    assert load(store, {"sparse": torch.zeros(3, 3).to_sparse()})["sparse"].to_dense().trace() == 3


def test_ranks_save_in_one_layout_and_each_reads_only_its_slices_of_another(store, ranks, torch):
    shape = (301, 400)

    def write():
        state = {"w": distribute(counting(shape), (2,), (0,)), "b": counting((3,)), "step": 7}
        save(store, state | {"one row": distribute(counting((1, 2)), (2,), (0,))})

    def read():
        state = {
            "w": distribute(counting(shape) * 0, (2,), (1,)),
            "b": counting((3,)) * 0,
            "step": 0,
            "one row": counting((1, 2)) * 0,
        }
        before = store.stats()["bytes_read"]
        load(store, state)
        return state | {"w": gathered(state["w"])}, store.stats()["bytes_read"] - before

    on_all(ranks, write)
    for state, moved in on_all(ranks, read):
        assert torch.equal(state["w"], counting(shape)) and state["step"] == 7
        assert state["b"].tolist() == [0, 1, 2] and state["one row"].tolist() == [[0, 1]]
        assert moved < 0.55 * counting(shape).nbytes
    assert torch.equal(load(store, {"w": torch.zeros(shape)})["w"], counting(shape))


def test_async_save_stores_the_state_of_the_moment_of_the_call(store, ranks, torch):
    def write():
        import torch.distributed.checkpoint as dcp

        changed = threading.Event()

        class Late(dcp.DefaultSavePlanner):
            def resolve_data(self, item):
                changed.wait(LONG)
                return super().resolve_data(item)

        weight, bias = distribute(counting((6, 2)), (2,), (0,)), counting((3,))
        state = {"w": weight, "layer": {"b": bias}}
        saving = save(store, state, call="async_save", planner=Late())
        weight.to_local().zero_()
        bias.zero_()
        changed.set()
        saving.result()

    on_all(ranks, write)
    state = load(store, {"w": torch.zeros(6, 2), "layer": {"b": torch.zeros(3)}})
    assert torch.equal(state["w"], counting((6, 2))) and state["layer"]["b"].tolist() == [0, 1, 2]


@pytest.mark.usefixtures("errors_between_ranks")
def test_ranks_that_find_different_saves_load_nothing(store, ranks, torch):
    for rank in 0, 1:
        save(store, {"w": torch.ones(2)}, f"ckpt{rank}")

    def read():
        import torch.distributed.checkpoint as dcp

        state = {"w": counting((2,))}
        try:
            load(store, state, f"ckpt{torch.distributed.get_rank()}")
        except dcp.CheckpointException as error:
            return str(error), state["w"].tolist()

    for message, values in on_all(ranks, read):
        assert "different saves" in message and values == [0, 1]


@pytest.mark.usefixtures("errors_between_ranks")
def test_a_save_that_one_rank_fails_leaves_the_last_and_is_cleared_away(store, ranks, torch):
    def write(start, failing=None):
        import torch.distributed.checkpoint as dcp

        class Planner(dcp.DefaultSavePlanner):
            def resolve_data(self, item):
                assert torch.distributed.get_rank() != failing, "a fault"
                return super().resolve_data(item)

        try:
            save(store, {"w": distribute(counting((4,), start), (2,), (0,))}, planner=Planner())
        except dcp.CheckpointException:
            return "failed"

    on_all(ranks, write, 0)
    assert on_all(ranks, write, 10, 1) == ["failed"] * 2
    assert load(store, {"w": torch.zeros(4)})["w"].tolist() == [0, 1, 2, 3]
    assert len(store.keys()) == 4
    on_all(ranks, write, 20)
    assert load(store, {"w": torch.zeros(4)})["w"].tolist() == [20, 21, 22, 23]
    assert len(store.keys()) == 3


def test_a_cached_plan_saves_anew(store, dcp, torch):
    if not hasattr(dcp.DefaultSavePlanner, "_cached_save_plan"):
        pytest.skip(f"torch {torch.__version__} lacks plan caching")
    for step in range(3):
        planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        save(store, {"w": counting((2,), step)}, f"step{step % 2}", planner=planner)
    assert [load(store, {"w": torch.zeros(2)}, f"step{n}")["w"][0] for n in (0, 1)] == [2, 1]


def test_a_checkpoint_that_is_replaced_under_a_load_or_a_save_is_never_mixed(store, dcp, torch):
    class Overtaken:
        def finish_plan(self, plan):
            save(store, {"w": torch.full((2,), 9.0)})
            return super().finish_plan(plan)

    class Loader(Overtaken, dcp.DefaultLoadPlanner):
        pass

    save(store, {"w": torch.ones(2)})
    with pytest.raises(dcp.CheckpointException, match="replaced or deleted during the load"):
        load(store, {"w": torch.zeros(2)}, planner=Loader())

    from ferrule.integrations.dcp import StoreWriter

    class Writer(StoreWriter):
        def finish(self, metadata, results):
            save(store, {"w": torch.full((2,), 5.0)})
            super().finish(metadata, results)

    with pytest.raises(dcp.CheckpointException, match="another save or a delete"):
        dcp.save({"w": torch.ones(2)}, storage_writer=Writer("ckpt", store_name=store.name))
    assert load(store, {"w": torch.zeros(2)})["w"].tolist() == [5, 5]


def test_names_and_deleting(store, dcp, torch, tmp_path):
    from ferrule.integrations.dcp import StoreWriter, delete_checkpoint

    save(store, {"w": torch.ones(2)}, None, checkpoint_id=tmp_path)
    save(store, {"w": torch.ones(2)}, f"{tmp_path}/inner")
    assert load(store, {"w": torch.zeros(2)}, None, checkpoint_id=str(tmp_path))["w"].sum() == 2
    for _ in range(2):
        delete_checkpoint(tmp_path, store_name=store.name)
    assert load(store, {"w": torch.zeros(2)}, f"{tmp_path}/inner")["w"].sum() == 2
    assert len(store.keys()) == 2 and not list(tmp_path.iterdir())
    with pytest.raises(dcp.CheckpointException, match="has no name"):
        save(store, {"w": torch.ones(2)}, None)
    with pytest.raises(TypeError, match="is a string"):
        StoreWriter(7)


def test_a_key_that_holds_something_else_is_left_alone(store, dcp, torch):
    from ferrule.integrations.dcp import delete_checkpoint

    store.put("ckpt", {"w": torch.ones(2)})
    with pytest.raises(dcp.CheckpointException, match="not a checkpoint"):
        save(store, {"w": torch.zeros(2)})
    with pytest.raises(MismatchError, match="not a checkpoint"):
        delete_checkpoint("ckpt", store_name=store.name)
    assert store.get("ckpt")["w"].sum() == 2
