"""Ferrule's own GPU logic, on ci/labs/simulated_gpu.cpp. The real tests are marked `gpu`.

Each test sends functions to two procs, whose "CUDA tensors" are host tensors in disguise.
"""

import ctypes
import functools
import os
import shutil
import signal
import sys
import tempfile
import types
import warnings

import cloudpickle
import pytest

from ci.manual import block
from ci.nvidia import simulated_driver
from ferrule import FerruleError, _nvidia, _torch, configure
from ferrule._errors import UnavailableError
from ferrule._torch.tensors import Streams
from ferrule.actor import Actor, ActorError, endpoint, this_host
from ferrule.buffer import RDMABuffer, TCPBuffer
from ferrule.collective import CollectiveError, CollectiveTimeoutError, Communicator

pytestmark = [pytest.mark.slow, pytest.mark.torch, pytest.mark.timeout(900)]
cloudpickle.register_pickle_by_value(sys.modules[__name__])
PATIENCE = 120


def simulate(library):
    os.environ["SIMULATED_GPU"] = str(library.parent)
    ctypes.CDLL(library)
    configure(nccl_library=library)
    _torch.current_stream = lambda gpu: 0


def on_gpu(values, gpu, shareable=True):
    """Like torch's, the allocation holds more than the tensor."""
    import torch

    place, plain = (
        types.SimpleNamespace(type="cuda", index=gpu),
        torch._C._disabled_torch_function_impl,
    )

    class Disguised(torch.Tensor):
        is_cpu, device, __torch_function__ = False, place, plain

        def detach(self):
            return self

    values = torch.as_tensor(values, dtype=torch.float32)
    if shareable:
        file = tempfile.mkstemp(prefix=f"{gpu}-", dir=os.environ["SIMULATED_GPU"])[1]
        values = torch.from_file(file, True, values.numel() + 128)[128:].copy_(values)
    return values.as_subclass(Disguised)


class Runner(Actor):
    @endpoint
    def run(self, function, *args):
        return function(self, *args)


@pytest.fixture(scope="module")
def library(build_environ, tmp_path_factory):
    """A copy, in the folder that holds the simulation's files."""
    folder = tmp_path_factory.mktemp("gpu")
    shutil.copy(simulated_driver(build_environ), folder)
    return folder / "libcuda.so.1"


def spawn(library, **per_host):
    return this_host().spawn_procs(per_host, bootstrap=functools.partial(simulate, library))


@pytest.fixture(scope="module")
def procs(library):
    with spawn(library, gpus=2) as procs:
        yield procs


@pytest.fixture(scope="module")
def runners(procs):
    return procs.spawn("runners", Runner)


@pytest.fixture
def on(runners):
    """Runs `function(self, *args)` on one rank, or on both for `None`."""

    def run(rank, function, *args):
        if rank is None:
            return list(runners.run.call(function, *args).get(PATIENCE).values())
        return runners.slice(gpus=rank).run.call_one(function, *args).get(PATIENCE)

    return run


@pytest.fixture
def comm(procs):
    with Communicator.create(procs).get(PATIENCE) as comm:
        yield comm


def offer(self, count, kind=RDMABuffer, gpu=0, shareable=True):
    import torch

    values = torch.arange(float(count))
    self.tensor = values if gpu is None else on_gpu(values, gpu, shareable)
    return kind(self.tensor)


def read_and_write_back_doubled(self, handle, gpu):
    import torch

    count = handle.size() // 4
    mine = torch.zeros(count) if gpu is None else on_gpu(torch.zeros(count), gpu)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        handle.read_into(mine).get()
        assert torch.equal(mine, torch.arange(float(count)))
        handle.write_from(mine.mul_(2)).get()
    return handle.backend, [str(warning.message) for warning in warned]


def is_doubled(self):
    import torch

    return torch.equal(self.tensor, 2 * torch.arange(float(len(self.tensor))))


@pytest.mark.parametrize("reader", [0, 1], ids=["one process", "two"])
@pytest.mark.parametrize(("theirs", "mine"), [(0, 0), (0, 1), (0, None), (None, 1)])
@pytest.mark.parametrize(("kind", "backend"), [(RDMABuffer, "local"), (TCPBuffer, "tcp")])
def test_transfers_to_from_and_between_gpus(on, kind, backend, theirs, mine, reader):
    # More than one piece of pinned memory holds.
    with on(0, offer, 1_200_003, kind, theirs) as handle:
        assert on(reader, read_and_write_back_doubled, handle, mine) == (backend, [])
        assert on(0, is_doubled)


def test_a_transfer_follows_the_kernels_on_the_callers_stream(on):
    def fill_and_write(self, handle):
        mine = on_gpu([0.0, 0.0], 1)
        fill = ctypes.CDLL("libcuda.so.1").simulated_fill
        fill(ctypes.c_void_p(mine.data_ptr()), 7, ctypes.c_size_t(8))
        handle.write_from(mine).get()

    memory = bytearray(8)
    with TCPBuffer(memory) as handle:
        on(1, fill_and_write, handle)
    assert memory == b"\7" * 8


def test_memory_that_ipc_cannot_share_goes_over_tcp(on):
    with on(1, offer, 10, RDMABuffer, 1, False) as handle:
        backend, (warning,) = on(0, read_and_write_back_doubled, handle, 0)
        assert on(1, is_doubled)
    assert backend == "tcp"
    assert "CUDA IPC is refused" in warning and "cudaMallocAsync" in warning
    with on(1, offer, 10, RDMABuffer, 1) as shareable:
        assert on(0, read_and_write_back_doubled, shareable, 0) == ("local", [])


def test_a_forked_child_is_told_why_it_has_no_gpu(on):
    def fork(self):
        tensor = on_gpu([1], 0)
        RDMABuffer(tensor).drop().get()
        if (child := os.fork()) == 0:
            try:
                RDMABuffer(tensor)
            except UnavailableError as error:
                os._exit("started before this process forked" not in str(error))
            finally:
                os._exit(2)
        return os.waitpid(child, 0)[1]

    assert on(0, fork) == 0


def test_info_lists_the_gpus(on):
    def report(self):
        from ferrule import _info

        return list(_info.lines(_info.gather()))

    assert any("3: Simulated at 0000:a3:00.0, without GPUDirect" in line for line in on(0, report))


def test_each_operation(on, comm):
    def work(self, comm):
        rank, peer = comm.rank, 1 - comm.rank
        a, b, c, d, e, f = (on_gpu([rank + 1, 10 * rank], rank) for _ in range(6))
        gathered = on_gpu([0] * 4, rank)
        futures = [
            comm.broadcast([a, b], root=1),
            comm.all_reduce(c),
            comm.all_gather(gathered, d),
            comm.exchange({peer: d}, {peer: e}),
            comm.send(f, 1) if rank == 0 else comm.receive(f, 0),
            comm.broadcast([]),
        ]
        for future in futures:
            future.get()
        return comm.device, comm.size, [t.tolist() for t in (a, b, c, gathered, e, f)]

    common = [[2, 10], [2, 10], [3, 10], [1, 0, 2, 10]]
    assert on(None, work, comm) == [
        ("cuda:0", 2, [*common, [2, 10], [1, 0]]),
        ("cuda:1", 2, [*common, [1, 0], [1, 0]]),
    ]


def test_the_manuals_program(library, monkeypatch, capsys):
    def bootstrap():
        import torch

        simulate(library)
        torch.full = lambda size, value, device: on_gpu([value] * size[0], int(device[-1]))

    host = types.SimpleNamespace(
        spawn_procs=functools.partial(this_host().spawn_procs, bootstrap=bootstrap)
    )
    monkeypatch.setattr("ferrule.actor.this_host", lambda: host)
    program = block("gpu.md", "Communicator.create")
    exec(program.text, {"__name__": "__main__"})
    assert program.unprinted(capsys.readouterr().out) == []


def test_ranks_follow_the_meshes_and_gpus_follow_the_procs(on, procs):
    def place(self, comm):
        return comm.rank, comm.device

    with Communicator.create(procs.slice(gpus=1), procs.slice(gpus=0)).get() as comm:
        assert on(None, place, comm) == [(1, "cuda:0"), (0, "cuda:1")]
    with Communicator.create(procs, gpus=[3, 2]).get() as comm:
        assert on(None, place, comm) == [(0, "cuda:3"), (1, "cuda:2")]
    with pytest.raises(UnavailableError, match=r"Rank 1 cannot join.*no GPU 4: this proc sees 4"):
        Communicator.create(procs, gpus=[0, 4]).get()


def test_two_meshes_on_one_host_are_told_to_choose_their_gpus(procs, library):
    with spawn(library, gpus=2) as generators:
        words = r"Ranks 0 and 2 would both use the GPU at 0000:a0:00\.0.*pass gpus="
        with pytest.raises(UnavailableError, match=words):
            Communicator.create(procs, generators).get(PATIENCE)
        Communicator.create(procs, generators, gpus=range(4)).get(PATIENCE).close().get(PATIENCE)


def test_bad_arguments_are_refused_and_leave_it_usable(on, comm):
    def work(self, comm):
        import torch

        good, wide = on_gpu([1, 2], 0), on_gpu([0] * 4, 0)

        def like(tensor):
            return tensor.as_subclass(type(good))

        for words, call in {
            "not bytes": lambda: comm.broadcast(b"x"),
            "is on cpu, but this rank uses NVIDIA's cuda:0": lambda: comm.broadcast(torch.ones(1)),
            "this rank uses": lambda: comm.broadcast(on_gpu([1], 1)),
            "contiguous": lambda: comm.broadcast(like(wide[::2])),
            "root is a rank from 0 to 1, not 2": lambda: comm.broadcast(good, 2),
            'cannot reduce float32 by "mean"': lambda: comm.all_reduce(good, "mean"),
            "cannot reduce int16": lambda: comm.all_reduce(like(good.view(torch.int16))),
            "2 times the elements": lambda: comm.all_gather(good, good),
            "own part": lambda: comm.all_gather(wide, like(wide[2:])),
            "send to itself": lambda: comm.send(good, 0),
            "timeout must be": lambda: comm.send(good, 1, timeout=0),
        }.items():
            with pytest.raises(FerruleError, match=words):
                call()
        comm.exchange({0: good}, {0: like(wide[:2])}).get()
        return wide.tolist()

    assert on(0, work, comm) == [1, 2, 0, 0]
    with pytest.raises(CollectiveError, match="not a rank"):
        comm.broadcast([])


def begin_receiving(self, comm, timeout=None):
    self.tensor = on_gpu([0], comm.rank)
    self.future = comm.receive(self.tensor, 1 - comm.rank, timeout)


def outcome(self):
    try:
        self.future.get()
    except CollectiveError as error:
        return error
    return self.tensor.tolist()


def test_a_timeout_ends_the_communicator(on, comm):
    on(0, begin_receiving, comm, 0.05)
    error = on(0, outcome)
    assert isinstance(error, CollectiveTimeoutError) and "receive did not finish" in str(error)
    with pytest.raises(ActorError, match=r"receive was not started.*did not finish in 0\.05 s"):
        on(0, begin_receiving, comm)


def test_a_call_that_is_stuck_in_nccl_is_aborted_on_its_own_thread(on, comm, library):
    (library.parent / "stall-launch").touch()
    try:
        on(0, begin_receiving, comm, 0.05)
    finally:
        (library.parent / "stall-launch").unlink()
    assert isinstance(on(0, outcome), CollectiveTimeoutError)
    assert on(0, lambda self: ctypes.CDLL("libcuda.so.1").simulated_count(b"unsafe aborts")) == 0


def test_an_error_of_nccls_reaches_the_waiter(on, comm, library):
    on(0, begin_receiving, comm)
    (library.parent / "cut").touch()
    try:
        assert "simulated error. The cable is cut." in str(on(0, outcome))
    finally:
        (library.parent / "cut").unlink()


def test_close_waits_for_what_was_started_and_abort_does_not(on, procs):
    comm = Communicator.create(procs).get()
    on(0, begin_receiving, comm)
    closing = comm.close()
    on(1, lambda self: comm.send(on_gpu([5], 1), 0).get())
    closing.get(PATIENCE)
    assert on(0, outcome) == [5]
    comm.close().get(PATIENCE)
    with pytest.raises(ActorError, match="has been closed"):
        on(0, begin_receiving, comm)

    comm = Communicator.create(procs).get()
    on(0, begin_receiving, comm)
    comm.abort().get(PATIENCE)
    assert "aborted" in str(on(0, outcome))


def test_a_rank_that_cannot_join_frees_the_others_at_once(on, procs, library):
    def threads(self):
        import threading

        for thread in threading.enumerate():
            if thread.name == "ferrule-nccl":
                thread.join()

    (library.parent / "refuse-1").touch()
    try:
        with pytest.raises(CollectiveError, match=r"Rank 1.*ncclCommInitRankConfig failed"):
            Communicator.create(procs, timeout=None).get(PATIENCE)
    finally:
        (library.parent / "refuse-1").unlink()
    on(None, threads)


def test_ranks_with_different_nccls_are_refused(procs, library):
    def bootstrap():
        simulate(library)
        _nvidia.nccl = lambda: types.SimpleNamespace(version=lambda: "2.14.3")

    with (
        this_host().spawn_procs(bootstrap=bootstrap) as other,
        pytest.raises(UnavailableError, match=r"same NCCL.*2\.14\.3"),
    ):
        Communicator.create(procs, other).get(PATIENCE)


def test_a_dead_rank_fails_the_others_at_once(on, procs, library, monkeypatch):
    monkeypatch.setattr("ferrule.actor.unhandled_fault_hook", lambda failure: None)
    with spawn(library) as doomed:
        comm = Communicator.create(procs.slice(gpus=0), doomed).get(PATIENCE)
        on(0, begin_receiving, comm)
        pid = doomed.spawn("doomed", Runner).run.call_one(lambda self: os.getpid()).get()
        os.kill(pid, signal.SIGKILL)
        assert "The proc of rank 1 is gone" in str(on(0, outcome))
        comm.close().get(PATIENCE)


def test_a_copy_on_another_thread_makes_no_context_on_gpu_0(monkeypatch):
    """torch's own context managers run here, on a model of CUDA 12's runtime below them."""
    import torch

    thread, contexts = types.SimpleNamespace(device=0), {3}

    def maybe_set_device(index):
        before, thread.device = thread.device, index
        return before

    def set_device(index):
        contexts.add(index)
        return maybe_set_device(index)

    def current_stream(device=None):
        index = thread.device if device is None else device.index
        return types.SimpleNamespace(device=torch.device("cuda", index))

    for name, model in {
        "is_available": lambda: True,
        "current_device": lambda: thread.device,
        "current_stream": current_stream,
        "set_stream": lambda stream: set_device(stream.device.index),
        "_exchange_device": set_device,
        "_maybe_exchange_device": maybe_set_device,
    }.items():
        monkeypatch.setattr(torch.cuda, name, model)
    with Streams([types.SimpleNamespace(device=torch.device("cuda:3"))]).current():
        assert thread.device == 3
    assert (thread.device, contexts) == (0, {3})


@pytest.mark.parametrize(("call", "importers"), [("", 1), (".cuInit(0)", 2)])
def test_procs_are_forked_only_before_the_driver_starts(
    library, tmp_path, monkeypatch, call, importers
):
    def look(self):
        warm, device = sys.modules["warm"], ctypes.c_int()
        assert warm.cuda.cuInit(0) == warm.cuda.cuDeviceGet(ctypes.byref(device), 0) == 0
        return warm.IMPORTER, device.value

    source = f"import ctypes, os; IMPORTER = os.getpid(); cuda = ctypes.CDLL('{library}')"
    (tmp_path / "warm.py").write_text(f"{source}; cuda{call}")
    monkeypatch.syspath_prepend(tmp_path)
    options = {"env": lambda point: {"CUDA_VISIBLE_DEVICES": str(point.rank + 2)}}
    with this_host().spawn_procs({"gpus": 2}, preload=["warm"], **options) as procs:
        seen = list(procs.spawn("runners", Runner).run.call(look).get(PATIENCE).values())
        assert ("the import initialises CUDA" in procs.logs().get(PATIENCE)) == bool(call)
    assert [device for _, device in seen] == [2, 3]
    assert len({importer for importer, _ in seen}) == importers
