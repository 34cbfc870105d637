"""torch tensors, models and optimisers in one process."""

import warnings

import numpy as np
import pytest
from store_kit import MIB, block

from ferrule.store import MismatchError

pytestmark = pytest.mark.torch


def test_every_dtype_that_this_torch_has(any_store, torch):
    dtypes = {dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
    for dtype in [dtype for dtype in dtypes if ".q" not in str(dtype)]:
        bits = torch.arange(64, dtype=torch.uint8) % (2 if dtype == torch.bool else 64)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tensor = bits.view(dtype)
            any_store.put("k", tensor)
            into = torch.zeros(64, dtype=torch.uint8).view(dtype)
            results = any_store.get("k"), any_store.get("k", copy=False), any_store.get("k", into)
        for got in results:
            assert got.dtype == dtype and torch.equal(got.view(torch.uint8), bits), dtype


def test_tensors_that_are_no_block_of_elements(store, torch):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        values = {"sparse": torch.eye(3).to_sparse()}
        if hasattr(torch, "quantize_per_tensor"):
            values["quantized"] = torch.quantize_per_tensor(torch.eye(3), 0.5, 1, torch.qint8)
        store.put_state_dict(values, "k")
        got = store.get_state_dict("k")
        assert torch.equal(got.pop("sparse").to_dense(), torch.eye(3))
        assert all(torch.equal(tensor.dequantize(), torch.eye(3)) for tensor in got.values())
    with pytest.raises(ValueError, match=r"'layer'\['w'\].*meta tensor"):
        store.put_state_dict({"layer": {"w": torch.empty(3, device="meta")}}, "k")


def test_odd_tensors_as_source_and_destination(any_store, torch, tmp_path):
    def odd(seed):
        torch.manual_seed(seed)
        grid, waves = torch.randn(4, 6), torch.randn(4, 6, dtype=torch.complex64)
        (tmp_path / f"{seed}").write_bytes(np.arange(seed, seed + 6, dtype="f4").tobytes())
        with torch.inference_mode():
            inferred = torch.randn(3, dtype=torch.complex64).conj()
        return {
            "file": torch.from_file(str(tmp_path / f"{seed}"), shared=True, size=6),
            "offset": grid.clone()[1:, 2:],
            "transposed": grid.clone().T,
            "0-d": grid[0, 0].clone(),
            "empty": grid[:0],
            "conj": waves.clone().conj(),
            "neg": waves.clone().conj().imag,
            "parameter": torch.nn.Parameter(grid.clone()),
            "inferred": inferred,
        }

    sources, destinations = odd(1), odd(2)
    for name, tensor in {**sources, "expanded": torch.arange(3.0).expand(4, 3)}.items():
        any_store.put(name, tensor)
        got = any_store.get(name)
        assert type(got) is torch.Tensor and torch.equal(got, tensor), name
    any_store.get_batch(destinations)
    for name, tensor in sources.items():
        assert torch.equal(destinations[name], tensor), name
    with pytest.raises(ValueError, match="expanded"):
        any_store.get("expanded", torch.zeros(3).expand(4, 3))
    part, spec = block(sources["conj"], (1, 2), (2, 3))
    assert torch.equal(any_store.get("conj", torch.zeros_like(part).conj(), spec), part)


def test_nothing_is_cast(store, torch):
    store.put("k", torch.zeros(2, dtype=torch.int32))
    store.put("k", torch.tensor([0.5, 1.75]))
    assert store.get("k").tolist() == [0.5, 1.75]
    assert store.get("k", np.zeros(2, "f4")).tolist() == [0.5, 1.75]
    with pytest.raises(MismatchError, match=r"float32 with shape \(2,\).*int32 with shape \(2,\)"):
        store.get("k", torch.zeros(2, dtype=torch.int32))


def test_transfer_dtype_casts_floats_there_and_back(any_store, torch):
    weight = torch.randn(MIB // 2)
    state = {"w": weight, "tied": weight.detach(), "count": torch.tensor(257)}
    any_store.put_state_dict(state, "k", torch.bfloat16)
    assert MIB < any_store.stored() < MIB + 1000
    got = any_store.get_state_dict("k")
    assert torch.equal(got["w"], weight.bfloat16()) and got["count"].item() == 257
    for dtype in torch.float32, torch.bfloat16:
        mine = any_store.get_state_dict("k", {"w": torch.zeros(MIB // 2, dtype=dtype)}, False)
        assert torch.equal(mine["w"], weight.bfloat16().to(dtype))
    with pytest.raises(MismatchError, match="float16"):
        any_store.get_state_dict("k", {"w": weight.half()}, False)


def test_training_goes_on_from_a_stored_model_and_optimiser(store, torch):
    def make(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(
            torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4)
        )
        model[2].weight = model[0].weight
        return model, torch.optim.Adam(model.parameters(), lr=0.1 * seed)

    def step(model, optimiser):
        optimiser.zero_grad()
        model(torch.eye(4)).square().sum().backward()
        optimiser.step()
        return model(torch.eye(4))

    def state(model, optimiser):
        return {"model": model.state_dict(), "optimiser": optimiser.state_dict()}

    original, fresh, running = make(1), make(2), make(3)
    step(*original), step(*running)
    store.put_state_dict(state(*original), "k")
    for (model, optimiser), mine in (fresh, None), (running, state(*running)):
        got = store.get_state_dict("k", mine)
        assert got["model"]._metadata == model.state_dict()._metadata
        model.load_state_dict(got["model"])
        optimiser.load_state_dict(got["optimiser"])
    expected = step(*original)
    assert torch.equal(step(*fresh), expected) and torch.equal(step(*running), expected)


def test_storage_that_is_freed_under_a_call_is_an_error(store, torch):
    into = torch.zeros(4)
    waiting = store.start("get", "k", into, wait=240)
    into.untyped_storage().resize_(0)
    store.put("k", torch.ones(4))
    with pytest.raises(ValueError, match="resized"):
        waiting.get(240)


def test_volumes_never_import_torch(store, torch):
    store.put("k", torch.ones(3))
    for pid in store.volume_pids():
        with open(f"/proc/{pid}/maps") as maps:
            assert "libtorch" not in maps.read()


@pytest.mark.gpu
def test_gpu_tensors_are_taken_and_filled(any_store, torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        source = torch.randn(2048, 2048, device="cuda").square()
        any_store.put("k", source)
        into = any_store.get("k", torch.zeros(2048, 2048, device="cuda").T)
        assert torch.equal(into, source)
    got = any_store.get("k")
    assert got.device.type == "cpu" and torch.equal(got, source.cpu())
