"""A job on one real GPU, beyond plain transfers: messages, deaths, forks and timeouts."""

import os
import signal
import subprocess
import sys
import time
import warnings

import cloudpickle
import pytest

from ferrule.actor import Actor, endpoint, this_host
from ferrule.buffer import FallbackWarning, OwnerLostError, RDMAAction, RDMABuffer
from ferrule.collective import CollectiveTimeoutError, Communicator

pytestmark = [pytest.mark.gpu, pytest.mark.torch]
cloudpickle.register_pickle_by_value(sys.modules[__name__])

GIB = 1 << 30
# About half a second of a GPU's clock.
CYCLES = 1 << 30


class Runner(Actor):
    @endpoint
    def run(self, function, *args):
        return function(self, *args)


@pytest.fixture(autouse=True)
def needs_cuda(torch):
    if not torch.cuda.is_available() or torch.version.hip:
        pytest.skip("needs a CUDA build of torch")


@pytest.fixture
def procs():
    with this_host().spawn_procs(env={"NCCL_SOCKET_IFNAME": "lo"}) as procs:
        yield procs


def runner(procs):
    run = procs.spawn("runner", Runner).run.call_one
    return lambda *call: run(*call).get(100)


def offer(self, size, value):
    import torch

    self.tensor = torch.full((size,), value, dtype=torch.uint8, device="cuda")
    return RDMABuffer(self.tensor)


def is_freed(torch, size, since):
    """Whether the GPU comes to have `size` more free bytes than `since`."""
    deadline = time.monotonic() + 20
    while torch.cuda.mem_get_info()[0] < since + size and time.monotonic() < deadline:
        time.sleep(0.1)
    return torch.cuda.mem_get_info()[0] >= since + size


def test_cuda_tensors_travel_in_messages(torch, procs):
    run = runner(procs)
    run(lambda self: __import__("torch").cuda.init())
    weight = torch.nn.Parameter(torch.randn(5, 3, device="cuda"))
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros(1 << 20, device="cuda")
        torch.cuda._sleep(CYCLES)
        sent = {"late": late.fill_(3), "weight": weight, "tied": weight}
        sent["strided"] = weight.detach().bfloat16().t()
        back = run(lambda self, values: values, sent)
    torch.cuda.synchronize()
    torch.testing.assert_close(back, sent, rtol=0, atol=0)
    assert back["tied"] is back["weight"] and back["weight"].requires_grad


def test_a_dead_owner_is_an_error_and_its_memory_comes_back(torch, procs):
    run, mine = runner(procs), torch.zeros(64, dtype=torch.uint8, device="cuda")
    handle = run(offer, 4 * GIB, 7)
    handle.read_into(mine).get()
    assert handle.backend == "local" and bool((mine == 7).all())
    free, pid = torch.cuda.mem_get_info()[0], run(lambda self: os.getpid())
    os.kill(pid, signal.SIGKILL)
    assert is_freed(torch, 4 * GIB, free)
    with pytest.raises(OwnerLostError):
        handle.read_into(mine).get()


def test_a_reader_lets_go_of_memory_that_its_owner_frees(torch, procs):
    def release(self):
        import torch

        del self.tensor
        torch.cuda.empty_cache()

    run = runner(procs)
    with run(offer, GIB, 7) as handle:
        handle.read_into(torch.zeros(64, dtype=torch.uint8, device="cuda")).get()
        free = torch.cuda.mem_get_info()[0]
    run(release)
    assert is_freed(torch, GIB, free)


def test_a_buffer_of_over_4_gib(torch, procs):
    def mark_the_end(self):
        import torch

        self.tensor[-8:] = 9
        torch.cuda.synchronize()

    size, run = 4 * GIB + 4099, runner(procs)
    with run(offer, size, 7) as handle:
        run(mark_the_end)
        mine, end = torch.zeros(size, dtype=torch.uint8, device="cuda"), bytearray(9)
        handle.read_into(mine).get()
        RDMAAction().read_remote(end, handle, size - 9, (9,), (1,)).submit().get()
    assert bool((mine[:-8] == 7).all()) and mine[-9:].tolist() == list(end) == [7] + [9] * 8
    del mine
    torch.cuda.empty_cache()


def test_cudamallocasync_memory_takes_the_next_backend_with_a_warning(torch):
    env = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    mine = torch.zeros(1 << 24, dtype=torch.uint8, device="cuda")
    with this_host().spawn_procs(env=env) as procs, warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        runner(procs)(offer, len(mine), 7).read_into(mine).get()
    assert bool((mine == 7).all())
    assert [each.category for each in seen] == [FallbackWarning]


def test_an_operation_that_runs_out_of_time_leaves_the_gpu_usable(procs):
    def behind_slow_work(self, comm):
        import torch

        tensor = torch.ones(8, device=comm.device)
        comm.all_reduce(tensor).get()
        torch.cuda._sleep(4 * CYCLES)
        return comm.all_reduce(tensor, timeout=0.2).exception()

    def at_once(self, comm):
        import torch

        comm.all_reduce(tensor := torch.ones(2, device=comm.device)).get()
        return tensor.tolist()

    run = runner(procs)
    with Communicator.create(procs).get() as comm:
        assert isinstance(run(behind_slow_work, comm), CollectiveTimeoutError)
    with Communicator.create(procs).get() as comm:
        assert run(at_once, comm) == [1, 1]


def test_a_preloaded_module_that_starts_cuda_gets_fresh_procs(tmp_path, monkeypatch):
    (tmp_path / "eager.py").write_text("import torch\nHAS_GPU = torch.cuda.is_available()\n")
    monkeypatch.syspath_prepend(tmp_path)
    with this_host().spawn_procs({"ranks": 2}, preload=["eager"]) as procs:
        run = procs.spawn("runners", Runner).run.call
        sums = run(lambda self: __import__("torch").ones(3, device="cuda").sum().item())
        assert sums.get(100).values() == [3, 3]
        assert "started afresh" in procs.logs().get(100)


FORK = """
import os, torch
from ferrule.buffer import GpuMemory, UnavailableError
torch.ones(1, device="cuda")
if os.fork() == 0:
    try:
        GpuMemory(0, 8)
    except UnavailableError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""


def test_a_child_of_a_process_that_uses_cuda_is_told_why_it_cannot():
    assert "fork" in subprocess.check_output([sys.executable, "-c", FORK], text=True)
