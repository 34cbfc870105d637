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
