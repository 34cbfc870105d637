"""torchao's quantised models through the store, against `load_state_dict`."""

import pytest
import torch

from ferrule import store


@pytest.fixture(scope="module", autouse=True)
def running():
    store.initialize().get(240)
    yield
    store.shutdown().get(240)


def model(config, seed):
    from torchao import quantization

    torch.manual_seed(seed)
    layers = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 16)).bfloat16()
    if config:
        quantization.quantize_(layers, getattr(quantization, config)())
        assert type(layers[0].weight.detach()) is not torch.Tensor
    return layers


CONFIGS = [
    "Int8WeightOnlyConfig",
    "Int8DynamicActivationInt8WeightConfig",
    "Float8WeightOnlyConfig",
]


@pytest.mark.parametrize("destination", ["state dict", "module"])
@pytest.mark.parametrize("config", CONFIGS)
def test_a_quantised_model_gets_the_trainers_weights(config, destination):
    trained, reader = model(config, 1), model(config, 2)
    inputs = torch.randn(4, 32).bfloat16()
    assert not torch.equal(reader(inputs), trained(inputs))
    store.put_state_dict(trained.state_dict(), "policy", torch.bfloat16).get(240)
    into = reader if destination == "module" else reader.state_dict()
    store.get_state_dict("policy", into).get(240)
    assert torch.equal(reader(inputs), trained(inputs))


@pytest.mark.parametrize("reader", CONFIGS)
@pytest.mark.parametrize("writer", [None, "Int8WeightOnlyConfig", "Float8WeightOnlyConfig"])
@pytest.mark.parametrize("destination", ["state dict", "module"])
def test_another_quantisation_loads_as_torch_would_or_raises(writer, reader, destination):
    trained, mine, control = model(writer, 1), model(reader, 2), model(reader, 2)
    store.put_state_dict(trained.state_dict(), "policy").get(240)
    pulling = store.get_state_dict("policy", mine if destination == "module" else mine.state_dict())
    try:
        control.load_state_dict(trained.state_dict())
    except RuntimeError:
        assert isinstance(pulling.exception(240), store.StoreError)
    else:
        pulling.get(240)
        inputs = torch.randn(4, 32).bfloat16()
        assert torch.equal(mine(inputs), control(inputs))


def test_a_float8_training_weight_in_a_dtensor_is_stored_as_its_values(monkeypatch):
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def sharded(seed):
        config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        layers = convert_to_float8_training(model(None, seed), config=config)
        return fully_shard(layers, mesh=dist.init_device_mesh("cpu", (1,)))

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        trained, reader, expected = sharded(1), sharded(2), model(None, 1)[0].weight
        assert type(trained[0].weight.to_local()) is not torch.Tensor
        store.put_state_dict(trained.state_dict(), "policy").get(240)
        assert torch.equal(store.get_state_dict("policy").get(240)["0.weight"], expected)
        store.get_state_dict("policy", reader.state_dict()).get(240)
        assert torch.equal(reader[0].weight.to_local()._tensor, expected)
    finally:
        dist.destroy_process_group()
