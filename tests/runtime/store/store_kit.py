"""What the store's tests share with their procs. It imports neither pytest nor torch."""

import functools
import os
import signal
import threading
import time
import types

import numpy as np

import ferrule.store
from ferrule.actor import Actor, endpoint
from ferrule.store import TensorSlice

LONG = 240
MIB = 1 << 20


class _Held(dict):
    """What a proc keeps between calls. A function that is sent there sees that proc's own."""

    def __reduce__(self):
        return "held"


held = _Held()


class Store:
    """`ferrule.store` bound to one name. Calls wait for their result; `start` gives the future."""

    def __init__(self, name):
        self.name = name

    def start(self, call, *args, **kwargs):
        return getattr(ferrule.store, call)(*args, store_name=self.name, **kwargs)

    def __getattr__(self, call):
        if call.startswith("_"):
            raise AttributeError(call)
        return lambda *args, **kwargs: self.start(call, *args, **kwargs).get(LONG)

    def stored(self):
        return self.stats()["bytes_stored"]

    def kill_controller(self):
        """Returns once it is dead."""
        kill_and_wait(self.stats()["controller"]["pid"])

    def volume_pids(self):
        return [volume["pid"] for volume in self.stats()["volumes"]]


class Worker(Actor):
    @endpoint
    def run(self, function, *args):
        return function(*args)

    @endpoint
    def attempt(self, function, *args):
        """The result, or the error that the store raised."""
        try:
            return function(*args)
        except ferrule.FerruleError as error:
            return error.with_traceback(None)


def on(worker, function, *args):
    return worker.run.call_one(function, *args).get(LONG)


def on_all(workers, function, *args):
    return workers.run.call(function, *args).get(LONG).values()


def attempt(workers, function, *args):
    return workers.attempt.call(function, *args).get(LONG).values()


def until(condition):
    deadline = time.monotonic() + LONG
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def kill(worker):
    os.kill(on(worker, os.getpid), signal.SIGKILL)


def kill_and_wait(pid):
    os.kill(pid, signal.SIGKILL)
    until(lambda: not os.path.exists(f"/proc/{pid}"))


def filled(number, nbytes=2 * MIB):
    return np.full(nbytes // 8, number, np.int64)


def block(array, offsets, shape):
    """A block of `array`, and its place."""
    cut = tuple(slice(at, at + count) for at, count in zip(offsets, shape, strict=True))
    return array[cut], TensorSlice(offsets, shape, array.shape)


def chunks(array, parts, dim):
    """As `torch.chunk` cuts, with empty shards at the end."""
    size = -(-array.shape[dim] // parts)
    for index in range(parts):
        offsets, shape = [0] * array.ndim, list(array.shape)
        offsets[dim] = min(index * size, shape[dim])
        shape[dim] = min(size, shape[dim] - offsets[dim])
        yield block(array, offsets, shape)


def stall(start):
    """Starts a call whose first large copy stops with its memory in use.

    Returns once it has stopped. `resume` lets it go on, and gives its result.
    """
    from ferrule.store._client import access

    real, reached, go = access.segment, threading.Event(), threading.Event()

    def copy(blocks, to_segment, fresh):
        access.segment = real
        real.copy(blocks, to_segment, fresh)
        reached.set()
        assert go.wait(LONG)
        real.copy(blocks, to_segment, fresh)

    access.segment = types.SimpleNamespace(copy=copy, prefault=real.prefault)
    held["stalled"] = go, start()
    assert reached.wait(LONG)


def resume():
    go, future = held.pop("stalled")
    go.set()
    return future.get(LONG)


def segments_of(pid):
    """The memory behind a process's open segments, in bytes. One that is being handed to a client
    is open twice."""
    sizes = {}
    for fd in os.listdir(f"/proc/{pid}/fd"):
        try:
            if "ferrule-store" in os.readlink(f"/proc/{pid}/fd/{fd}"):
                status = os.stat(f"/proc/{pid}/fd/{fd}")
                sizes[status.st_ino] = status.st_blocks * 512
        except FileNotFoundError:
            pass
    return sum(sizes.values())


def mappings_of(pid):
    with open(f"/proc/{pid}/maps") as maps:
        return sum("ferrule-store" in line for line in maps)


def join_group(path, rank, world):
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{path}", rank=rank, world_size=world)


def dtensors():
    import importlib

    import torch

    new = tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 5)
    return importlib.import_module(f"torch.distributed.{'tensor' if new else '_tensor'}")


@functools.cache
def device_mesh(shape):
    import torch

    return dtensors().DeviceMesh("cpu", torch.arange(int(np.prod(shape))).reshape(shape))


def distribute(whole, mesh_shape, dims):
    """`dims` has, for each dimension of the mesh, the tensor's dimension to shard or None."""
    module = dtensors()
    placements = [module.Replicate() if dim is None else module.Shard(dim) for dim in dims]
    return module.distribute_tensor(whole.clone(), device_mesh(mesh_shape), placements)


def gathered(dtensor):
    if hasattr(dtensor, "full_tensor"):
        return dtensor.full_tensor()
    everywhere = [dtensors().Replicate()] * len(dtensor.placements)
    return dtensor.redistribute(dtensor.device_mesh, everywhere).to_local()


def counting(shape, start=0):
    import torch

    return torch.arange(start, start + int(np.prod(shape)), dtype=torch.float32).reshape(shape)


def inject(cls, method, thread, error):
    """The next call of the method on that thread raises. Returns an event that says it has."""
    real, raised = getattr(cls, method), threading.Event()

    def fail_once(*args):
        if threading.current_thread().name != f"ferrule-{thread}" or raised.is_set():
            return real(*args)
        setattr(cls, method, real)
        raised.set()
        raise error

    setattr(cls, method, fail_once)
    return raised
