"""CUDA tensors in buffers and collectives, on real GPUs. Some tests need two.

Functions travel to the procs by value, and get the actor as `self` to keep tensors on.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import cloudpickle
import pytest

from ferrule._native import devices
from ferrule.actor import Actor, endpoint, this_host
from ferrule.buffer import GpuMemory, RDMAAction, RDMABuffer, UnavailableError
from ferrule.collective import CollectiveError, CollectiveTimeoutError, Communicator

pytestmark = [pytest.mark.gpu, pytest.mark.torch]
cloudpickle.register_pickle_by_value(sys.modules[__name__])

# Several pieces of pinned memory, and a remainder.
COUNT = 3_000_017
# About a second of a GPU's clock.
CYCLES = 1 << 30


class Runner(Actor):
    @endpoint
    def run(self, function, *args):
        return function(self, *args)


def on_loopback():
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"


@pytest.fixture(scope="module")
def gpus(torch):
    if not torch.cuda.is_available() or torch.version.hip:
        pytest.skip("needs a CUDA build of torch")
    return torch.cuda.device_count()


@pytest.fixture(scope="module")
def procs(gpus):
    with this_host().spawn_procs({"gpus": 2}, bootstrap=on_loopback) as procs:
        yield procs


@pytest.fixture(scope="module")
def runners(procs):
    return procs.spawn("runners", Runner)


@pytest.fixture(scope="module")
def owner(runners):
    return lambda *call: runners.slice(gpus=0).run.call_one(*call).get()


@pytest.fixture(params=["local", "tcp", "rdma"])
def backend(request, gpus):
    if request.param == "rdma":
        try:
            with RDMABuffer(GpuMemory(0, 1), "rdma") as handle:
                handle.read_into(bytearray(1)).get()
        except UnavailableError as error:
            pytest.skip(f"needs an RDMA device and GPUDirect: {error}")
    return request.param


def offer(self, backend, device="cuda:0", count=COUNT):
    """The tensor starts inside its allocation, and off any page's edge."""
    import torch

    self.tensor = torch.arange(-3, count, dtype=torch.int32, device=device)[3:]
    return RDMABuffer(self.tensor, backend)


def held(self):
    return self.tensor.cpu()


def test_info_agrees_with_torch(torch, gpus):
    names = [device["name"] for device in devices.cuda_report()["devices"]]
    assert names == [torch.cuda.get_device_name(gpu) for gpu in range(gpus)]


@pytest.mark.parametrize(
    ("theirs", "mine"),
    [("cuda:0", "cuda:0"), ("cuda:0", "cpu"), ("cpu", "cuda:0"), ("cuda:0", "cuda:1")],
)
@pytest.mark.parametrize("count", [0, 5, COUNT])
def test_reads_and_writes(torch, gpus, owner, backend, theirs, mine, count):
    if mine == "cuda:1" and gpus < 2:
        pytest.skip("needs two GPUs")
    expected = torch.arange(count, dtype=torch.int32)
    with owner(offer, backend, theirs, count) as handle:
        tensor = torch.zeros(count, dtype=torch.int32, device=mine)
        handle.read_into(tensor).get()
        assert torch.equal(tensor.cpu(), expected)
        handle.write_from(-tensor).get()
        assert torch.equal(owner(held), -expected)


def test_within_one_process(torch, backend):
    source = torch.randn(COUNT, device="cuda:0")
    copy = torch.empty_like(source)
    with RDMABuffer(source, backend) as handle:
        handle.read_into(copy).get()
    assert torch.equal(copy, source)


def test_strides_on_both_sides(torch, owner, backend):
    whole = torch.arange(64 * 48, dtype=torch.int32).view(64, 48)
    block = {"offset": 8 * 4, "shape": (64, 16), "strides": (48 * 4, 4), "itemsize": 4}
    shard = torch.zeros(16, 64, dtype=torch.int32, device="cuda:0").t()
    with owner(offer, backend, "cuda:0", whole.numel()) as handle:
        RDMAAction().read_remote(shard, handle, **block).submit().get()
        assert torch.equal(shard.cpu(), whole[:, 8:24])
        RDMAAction().write_remote(handle, shard.neg_(), **block).submit().get()
        whole[:, 8:24] *= -1
        assert torch.equal(owner(held), whole.flatten())


def test_transfers_follow_the_current_stream(torch, owner, backend):
    with owner(offer, backend) as handle, torch.cuda.stream(torch.cuda.Stream(0)):
        tensor = torch.zeros(COUNT, dtype=torch.int32, device="cuda:0")
        torch.cuda._sleep(CYCLES)
        handle.write_from(tensor.fill_(7)).get()
        assert bool((owner(held) == 7).all())
        torch.cuda._sleep(CYCLES)
        handle.read_into(tensor.fill_(9)).get()
        assert bool((tensor == 7).all())


def test_drop_frees_the_memory(torch, runners, backend):
    def read(self, handle):
        handle.read_into(bytearray(8)).get()

    before = torch.cuda.memory_allocated(0)
    handle = RDMABuffer(torch.zeros(COUNT, device="cuda:0"), backend)
    runners.run.call(read, handle).get()
    assert torch.cuda.memory_allocated(0) > before
    handle.drop().get()
    assert torch.cuda.memory_allocated(0) == before


def test_expandable_segments_are_shared_from_torch_2_5_on(torch, gpus):
    release = tuple(map(int, torch.__version__.split(".")[:2]))
    if release < (2, 1):
        pytest.skip("needs torch 2.1 for expandable segments")

    def expandable():
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"

    # torch maps 20 MiB at a time.
    count = 5 * COUNT
    with this_host().spawn_procs(bootstrap=expandable) as proc:
        run = proc.spawn("owner", Runner).run.call_one
        handle = run(offer, None, "cuda:0", count).get()
        tensor = torch.zeros(count, dtype=torch.int32, device="cuda:0")
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            handle.read_into(tensor).get()
            handle.write_from(-tensor).get()
        assert torch.equal(-run(held).get(), torch.arange(count, dtype=torch.int32))
    refusals = [str(each.message) for each in warned if "CUDA IPC is refused" in str(each.message)]
    assert len(refusals) == (release < (2, 5)), refusals


def contexts(self):
    """The GPUs on which this process has a context, as the driver tells it."""
    driver, flags, active = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint(), ctypes.c_int()

    def is_active(gpu):
        assert not driver.cuDevicePrimaryCtxGetState(gpu, ctypes.byref(flags), ctypes.byref(active))
        return active.value

    return [gpu for gpu in range(devices.cuda_count()) if is_active(gpu)]


def test_a_reader_into_host_memory_gains_no_context(gpus, owner):
    def read(self, handle):
        devices.cuda_count()
        handle.read_into(memory := bytearray(8)).get()
        return handle.backend, bytes(memory), contexts(self)

    with owner(offer, None) as handle, this_host().spawn_procs() as proc:
        found = proc.spawn("reader", Runner).run.call_one(read, handle).get()
    assert found == ("local", b"\0\0\0\0\1\0\0\0", [])


def test_a_rank_on_gpu_1_gains_no_context_on_gpu_0(gpus):
    if gpus < 2:
        pytest.skip("needs two GPUs")

    def read_transposed(self, handle):
        import torch

        torch.cuda.set_device(1)
        future = handle.read_into(torch.empty(8, 8, dtype=torch.uint8, device="cuda:1").t())
        # The last copy is then made on a thread whose device is 0.
        threading.Thread(target=future.get).start()
        time.sleep(1)
        future.get()
        return contexts(self)

    with RDMABuffer(bytes(64)) as handle, this_host().spawn_procs() as proc:
        assert proc.spawn("reader", Runner).run.call_one(read_transposed, handle).get() == [1]


def test_memory_that_is_freed_and_allocated_again_is_not_read_through_a_stale_cache(
    torch, owner, backend
):
    def offer_anew(self, value):
        import torch

        self.tensor = None
        torch.cuda.empty_cache()
        self.tensor = torch.full((4 * COUNT,), value, device="cuda:0")
        return RDMABuffer(self.tensor, backend)

    for value in range(4):
        torch.cuda.empty_cache()
        with owner(offer_anew, value) as handle:
            tensor = torch.full((4 * COUNT,), -1, device="cuda:0")
            handle.read_into(tensor).get()
            assert bool((tensor == value).all())
            del tensor


def test_two_ranks_on_one_gpu_are_refused_with_advice(procs):
    with pytest.raises(UnavailableError, match=r"both use the GPU at.*gpus="):
        Communicator.create(procs, gpus=[0, 0]).get()


@pytest.fixture(params=[1, 2], ids=["one rank", "two ranks"])
def ranks(request, gpus, procs, runners):
    """Runs `function(self, comm)` on every rank. NCCL refuses two ranks on one GPU."""
    if gpus < request.param:
        pytest.skip("needs two GPUs")
    some = slice(request.param)
    with Communicator.create(procs.slice(gpus=some)).get() as comm:
        yield lambda function: runners.slice(gpus=some).run.call(function, comm).get()


def test_broadcast_and_all_gather_move_any_dtype(ranks):
    def work(self, comm):
        import torch

        last = comm.size - 1
        for dtype in (torch.bfloat16, torch.int16, torch.complex64, torch.bool):
            parts = [(torch.arange(1000) % (r + 2)).to(comm.device, dtype) for r in range(last + 1)]
            whole = torch.zeros(comm.size, 1000, dtype=dtype, device=comm.device)
            comm.all_gather(whole, parts[comm.rank]).get()
            assert torch.equal(whole, torch.stack(parts))
            mine = [parts[comm.rank].clone(), parts[comm.rank][:0]]
            comm.broadcast(mine, root=last).get()
            assert torch.equal(mine[0], parts[last])

    ranks(work)


def test_all_reduce_agrees_with_torch(ranks):
    def work(self, comm):
        import torch

        peers = {"sum": torch.sum, "prod": torch.prod, "max": torch.amax, "min": torch.amin}
        for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64):
            # Small and even, so that every result is exact.
            parts = torch.stack([torch.arange(-4, 4) * 2 * (r + 1) for r in range(comm.size)])
            for op, reduce in {**peers, "avg": lambda t, dim: t.sum(dim) // comm.size}.items():
                mine = parts[comm.rank].to(comm.device, dtype)
                comm.all_reduce(mine, op).get()
                assert torch.equal(mine.cpu(), reduce(parts, 0).to(dtype)), (dtype, op)

    ranks(work)


def test_a_ring_and_a_pair(ranks):
    def work(self, comm):
        import torch

        after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
        mine, got = (torch.full((COUNT,), v, device=comm.device) for v in (comm.rank, -1))
        comm.exchange({after: mine}, {before: got}).get()
        assert bool((got == before).all())
        if comm.size == 2:
            (comm.receive(mine, 0) if comm.rank else comm.send(mine, 1)).get()
            assert bool((mine == 0).all())

    ranks(work)


def test_an_operation_is_in_the_order_of_the_current_stream(ranks):
    def work(self, comm):
        import torch

        with torch.cuda.device(comm.device), torch.cuda.stream(torch.cuda.Stream(comm.device)):
            tensor = torch.zeros(COUNT, device=comm.device)
            torch.cuda._sleep(CYCLES)
            future = comm.all_reduce(tensor.fill_(3))
            assert bool((tensor * 2 == 6 * comm.size).all())
            future.get()

    ranks(work)


def wait_in_vain(self, comm, timeout):
    import torch

    try:
        comm.all_reduce(torch.ones(8, device=comm.device), timeout=timeout).get()
    except CollectiveError as error:
        # The GPU is free again.
        assert torch.ones(2, device=comm.device).sum().item() == 2
        return error


def test_a_rank_that_is_late_or_dead_gives_an_error(gpus, procs, owner):
    if gpus < 2:
        pytest.skip("needs two GPUs")
    with Communicator.create(procs).get() as comm:
        assert isinstance(owner(wait_in_vain, comm, 2), CollectiveTimeoutError)
    with this_host().spawn_procs(bootstrap=on_loopback) as doomed:
        pid = doomed.spawn("doomed", Runner).run.call_one(lambda self: os.getpid()).get()
        with Communicator.create(procs.slice(gpus=0), doomed).get() as comm:
            os.kill(pid, signal.SIGKILL)
            assert type(owner(wait_in_vain, comm, 120)) is CollectiveError


def test_the_manuals_program(gpus, tmp_path):
    if gpus < 2:
        pytest.skip("needs two GPUs")
    page = Path(__file__).parents[3] / "docs/gpu.md"
    program = page.read_text().split("```python\n")[1].split("```")[0]
    (tmp_path / "program.py").write_text(program)
    env = {**os.environ, "NCCL_SOCKET_IFNAME": "lo"}
    printed = subprocess.check_output([sys.executable, tmp_path / "program.py"], env=env, text=True)
    assert "[3.0, 3.0]" in printed


def test_procs_that_are_forked_with_torch_use_their_own_gpus():
    def use_gpu(self):
        import torch

        return torch.cuda.device_count() and torch.rand(1, dtype=float, device="cuda").item()

    options = {"env": lambda point: {"CUDA_VISIBLE_DEVICES": ["", "0", "0"][point.rank]}}
    with this_host().spawn_procs({"gpus": 3}, preload=["torch"], **options) as procs:
        none, one, other = procs.spawn("runners", Runner).run.call(use_gpu).get(300).values()
        assert none == 0 and len({0, one, other}) == 3
        assert "started afresh" not in procs.logs().get(300)
