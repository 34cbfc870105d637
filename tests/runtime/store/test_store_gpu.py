"""The store with CUDA tensors, on a real GPU."""

import pytest
from numpy import s_
from store_kit import LONG, MIB

from ferrule.store import Place, Subscriber

pytestmark = [pytest.mark.gpu, pytest.mark.torch]
# About a second of a GPU's clock.
CYCLES = 1 << 30


@pytest.fixture(autouse=True)
def needs_cuda(torch):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")


def test_a_put_and_a_pull_cast_on_the_gpu_within_bounded_memory(any_store, torch):
    trained = {"q": torch.randn(8192, 4099, device="cuda"), "k": torch.randn(4099, 100).cuda().t()}
    mine = {"qk": torch.zeros(8292, 4099, device="cuda")}
    names = {"q": Place("qk", s_[:8192]), "k": Place("qk", s_[8192:])}
    with Subscriber("w", mine, names, store_name=any_store.name) as weights:
        for _ in range(2):
            trained["q"][::50] += 1
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            any_store.put_state_dict(trained, "w", torch.bfloat16)
            weights.pull().get(LONG)
            assert torch.cuda.max_memory_allocated() - before <= 20 * MIB
            assert torch.equal(mine["qk"], torch.cat(list(trained.values())).bfloat16().float())


def test_copies_follow_the_work_on_the_callers_stream(any_store, torch):
    source, mine = (torch.zeros(20 * MIB, device="cuda") for _ in range(2))
    torch.cuda.synchronize()
    weights = Subscriber("w", {"w": mine}, store_name=any_store.name)
    with weights, torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(CYCLES)
        any_store.put_state_dict({"w": source.fill_(3)}, "w")
        torch.cuda._sleep(CYCLES)
        mine.fill_(9)
        weights.pull().get(LONG)
    torch.cuda.synchronize()
    assert (mine == 3).all()


TRAINING = """
    import os
    import torch
    from ferrule import store
    from ferrule.actor import Actor, endpoint, setup_torch_elastic_env, this_host

    def network():
        layers = torch.nn.Linear(512, 4099), torch.nn.GELU(), torch.nn.Linear(4099, 512)
        return torch.nn.Sequential(*layers).cuda()

    class Trainer(Actor):
        def __init__(self):
            from torch.distributed.fsdp import fully_shard

            torch.distributed.init_process_group("nccl")
            self.model = fully_shard(network())
            self.optimiser = torch.optim.AdamW(self.model.parameters(), lr=1e-4)

        @endpoint
        def step(self, version):
            self.model(torch.randn(64, 512, device="cuda")).square().mean().backward()
            self.optimiser.step()
            weights = self.model.state_dict()
            store.put_state_dict(weights, "policy", torch.bfloat16, version=version).get()
            return {name: weight.full_tensor().bfloat16() for name, weight in weights.items()}

        def __cleanup__(self, error):
            torch.distributed.destroy_process_group()

    class Generator(Actor):
        def __init__(self):
            self.model = network().bfloat16()
            self.weights = store.Subscriber("policy", self.model)

        @endpoint
        def pull(self):
            return self.weights.pull().get().version, self.model.state_dict()

        @endpoint
        def crash(self):
            os._exit(1)

    store.initialize().get()
    options = {"preload": ["torch"], "env": {"NCCL_SOCKET_IFNAME": "lo"}}
    training = this_host().spawn_procs({"gpus": 1}, **options)
    setup_torch_elastic_env(training).get()
    trainer = training.spawn("trainer", Trainer)
    generator = this_host().spawn_procs(max_restarts=1, **options).spawn("generator", Generator)
    for version in range(1, 5):
        trained = trainer.step.call_one(version).get()
        if version == 3:
            assert generator.crash.call_one().exception()
        pulled, weights = generator.pull.call_one().get()
        torch.testing.assert_close(dict(weights), trained, rtol=0, atol=0)
        print(pulled, end=" ")
"""


def test_an_fsdp_trainer_reaches_a_generator_that_is_restarted(run_program):
    assert run_program(TRAINING).stdout.split()[-4:] == ["1", "2", "3", "4"]


def test_a_distributed_checkpoint_of_gpu_tensors(store, torch):
    from torch.distributed import checkpoint

    from ferrule.integrations.dcp import StoreReader, StoreWriter

    saved, loaded = (torch.nn.Linear(2048, 4099).cuda().state_dict() for _ in range(2))
    checkpoint.save(saved, storage_writer=StoreWriter("step", store_name=store.name))
    checkpoint.load(loaded, storage_reader=StoreReader("step", store_name=store.name))
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
