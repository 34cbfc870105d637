"""What messages carry, and how much of it."""

import os
import re
import threading
import time

import numpy as np
import pytest
from actor_kit import LONG, Worker, until

from ferrule._serialize import pack
from ferrule.actor import (
    Actor,
    ActorError,
    Channel,
    MessageTooLargeError,
    SendQueueFullError,
    SerializationError,
    concurrent_endpoint,
    endpoint,
    this_proc,
)

MIB = 1 << 20


@pytest.fixture
def worker(proc, spawn):
    return spawn(proc)


GRID = np.arange(1 << 14, dtype=np.float32).reshape(128, 128)
ARRAYS = {
    "contiguous": GRID,
    "transposed": GRID.T,
    "strided": GRID[::2, ::-3],
    "expanded": np.broadcast_to(GRID[0], (64, 128)),
    "dates": np.arange(4096).astype("datetime64[s]"),
    "records": np.ones(4096, "i2,f8"),
    "empty": np.zeros((0, 3)),
    "0-d": np.array(3.5),
}


@pytest.mark.parametrize("kind", ARRAYS)
def test_arrays_travel_out_of_band(worker, kind):
    array = ARRAYS[kind]
    assert len(pack(array, "")[0]) < 600
    back = worker.echo.call_one({"nested": [array]}).get(LONG)["nested"][0]
    assert (back.dtype, back.shape) == (array.dtype, array.shape)
    assert np.array_equal(back, array)
    assert back.flags.writeable


def test_the_buffer_that_is_sent_is_the_arrays_own_memory():
    (buffer,) = pack(GRID, "")[1]
    assert np.shares_memory(np.frombuffer(buffer, np.uint8), GRID)


@pytest.mark.torch
def test_tensors_travel_out_of_band(torch, spawn):
    grid = torch.arange(4096.0).reshape(64, 64)
    worker = spawn(this_proc())
    for tensor in [
        grid,
        grid.T,
        grid[5:, ::2],
        grid[0].expand(64, 64),
        grid.bfloat16(),
        grid > 9,
        torch.complex(grid, grid).conj(),
        torch.complex(grid, grid).conj().imag,
        torch.tensor(2.5),
        torch.empty(0, 3),
        torch.nn.Parameter(grid),
        grid.clone().requires_grad_() * 2,
    ]:
        assert len(pack(tensor, "")[0]) < 600
        back = worker.echo.call_one(tensor).get(LONG)
        assert (type(back), back.dtype) == (type(tensor), tensor.dtype)
        assert back.requires_grad == tensor.requires_grad
        assert torch.equal(back, tensor.resolve_conj().resolve_neg())
    assert np.frombuffer(pack(grid, "")[1][0], np.uint8).ctypes.data == grid.data_ptr()
    assert torch.equal(worker.echo.call_one(grid.to_sparse()).get(LONG).to_dense(), grid)
    held = worker.echo.call_one(grid)
    grid.zero_()
    assert held.get(LONG).add_(1)[1, 0] == 65


@pytest.mark.parametrize("size", [100, 4 * MIB])
def test_the_caller_may_change_an_array_once_the_call_returns(worker, latch, size):
    array = np.ones(size, np.uint8)
    worker.hold.broadcast(latch)
    total = worker.run.call_one(lambda a: int(a.sum()), array)
    array[:] = 0
    latch.touch()
    assert total.get(LONG) == size


def test_the_memory_of_large_messages_is_reused_once_free_and_then_given_back(host):
    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    with host.spawn_procs() as proc:
        worker = proc.spawn("worker", Worker)
        worker.note.call_one(np.full(2 * MIB, 255, "u1")).get(LONG)
        for fill, size in enumerate([2 * MIB, 2 * MIB, 2 * MIB - 1, 2 * MIB + 1, MIB + 7]):
            array = np.full(size, fill, "u1")
            assert np.array_equal(worker.echo.call_one(array).get(LONG), array)
        assert worker.notes.call_one().get(LONG)[0].min() == 255
        before = worker.run.call_one(resident).get(LONG)
        assert worker.run.call_one(len, np.ones(64 * MIB, "u1")).get(LONG) == 64 * MIB
        until(lambda: worker.run.call_one(resident).get(LONG) < before + 32 * MIB)


def test_a_call_to_a_mesh_serialises_once(procs, spawn):
    times = []

    class Counted:
        def __reduce__(self):
            times.append(1)
            return int, ("7",)

    workers = spawn(procs, Worker, Counted())
    assert workers.add.call(Counted()).get(LONG).values() == [14] * 4
    workers.add.broadcast(Counted())
    assert [f.get(LONG) for f in workers.add.stream(Counted())] == [28] * 4
    assert len(times) == 4


def test_a_class_that_comes_home_keeps_its_own_methods(worker):
    scale = [1]

    class Config:
        def scale(self):
            return scale[0]

    back = worker.echo.call_one(Config()).get(LONG)
    scale[0] = 2
    assert type(back) is Config
    assert back.scale() == 2


def test_one_byte_over_the_limit(worker, configure):
    configure(max_message_size=1000)
    with pytest.raises(MessageTooLargeError) as caught:
        worker.note.call_one(bytes(2000))
    fits = 2000 - (int(re.search(r"has (\d+) bytes", str(caught.value))[1]) - 1000)
    worker.note.call_one(bytes(fits)).get(LONG)
    with pytest.raises(MessageTooLargeError, match=r"has 1001 bytes, and the limit is 1000\b"):
        worker.note.call_one(bytes(fits + 1))
    with pytest.raises(MessageTooLargeError):
        worker.note.broadcast(np.zeros(1000, np.uint8))
    assert worker.notes.call_one().get(LONG) == [bytes(fits)]


def test_procs_inherit_the_limit_and_apply_it_to_results(host, configure):
    configure(max_message_size="4KiB")
    with host.spawn_procs() as proc:
        worker = proc.spawn("worker", Worker)
        with pytest.raises(ActorError, match="the limit is 4096") as caught:
            worker.run.call_one(bytes, 5000).get(LONG)
        assert isinstance(caught.value.exception, MessageTooLargeError)
        assert worker.add.call_one().get(LONG) == 1


@pytest.mark.slow
def test_a_message_of_more_than_4_gib(worker):
    array = np.zeros((4 << 30) + 5, np.uint8)
    array[-1] = 9
    got = worker.run.call_one(lambda a: (a.size, int(a[-1])), array).get(2 * LONG)
    assert got == (array.size, 9)


def test_what_cannot_be_pickled_fails_that_call_alone(worker):
    class Unreadable:
        def __reduce__(self):
            return int, ("not a number",)

    def raise_a_lock():
        raise ValueError("with a lock", threading.Lock())

    before = worker.add.call_one()
    with pytest.raises(SerializationError, match=r"arguments of worker\.echo.*lock"):
        worker.echo.call_one(threading.Lock())
    with pytest.raises(ActorError, match="Cannot unpickle the arguments"):
        worker.echo.call_one(Unreadable()).get(LONG)
    with pytest.raises(ActorError, match=r"Cannot pickle the result of worker\.run"):
        worker.run.call_one(lambda: threading.Lock()).get(LONG)
    with pytest.raises(SerializationError, match="Cannot unpickle the result"):
        worker.run.call_one(Unreadable).get(LONG)
    with pytest.raises(ActorError, match=r"ValueError: \('with a lock'") as caught:
        worker.run.call_one(raise_a_lock).get(LONG)
    assert "with a lock" in str(caught.value.exception)
    assert (before.get(LONG), worker.add.call_one().get(LONG)) == (1, 2)


def stalled(progress):
    """What `progress` holds once it has begun to grow and then stood still."""

    def still():
        before = len(progress)
        time.sleep(0.15)
        return before == len(progress) and before

    return until(still)


@pytest.mark.parametrize("receiver", ["def", "async def", "port"])
def test_a_sender_that_outruns_its_receiver_is_slowed(proc, spawn, latch, configure, receiver):
    class AsyncWorker(Worker):
        @endpoint
        async def hold(self, path):
            import asyncio

            while not path.exists():
                await asyncio.sleep(0.01)

    configure(send_window="1MiB")
    worker = spawn(proc, AsyncWorker if receiver == "async def" else Worker)
    worker.hold.broadcast(latch)
    port, values = Channel.open()
    send, sent = port.send if receiver == "port" else worker.note.broadcast, []

    def flood():
        for number in range(400):
            send((number, bytes(16 << 10)))
            sent.append(number)

    sender = threading.Thread(target=flood, daemon=True)
    sender.start()
    assert stalled(sent) * (16 << 10) < 3 * MIB
    latch.touch()
    if receiver == "port":
        got = [values.recv().get(LONG) for _ in range(400)]
    else:
        sender.join(LONG)
        got = worker.notes.call_one().get(LONG)
    assert [number for number, _ in got] == list(range(400))


def test_two_actors_that_flood_each_other_get_an_error_and_no_deadlock(host, configure, latch):
    def flood(mesh, latch):
        from ferrule.actor import context

        rank = context().actor_instance.rank.rank
        other, sent = mesh.slice(n=1 - rank), 0
        try:
            while sent < 1000:
                other.run.broadcast(len, bytes(16 << 10))
                sent += 1
        except SendQueueFullError as error:
            return sent, str(error)
        finally:
            latch.with_name(f"full{rank}").touch()
            until(latch.with_name(f"full{1 - rank}").exists)

    def meet_and_flood(mesh, latch):
        import os

        latch.with_name(f"here{os.getpid()}").touch()
        until(lambda: len(list(latch.parent.glob("here*"))) == 2)
        return flood(mesh, latch)

    configure(send_queue_limit="1MiB")
    with host.spawn_procs({"n": 2}) as procs:
        pair = procs.spawn("pair", Worker)
        for sent, error in pair.run.call(meet_and_flood, pair, latch).get(LONG).values():
            assert 60 <= sent < 200
            assert "limit of 1048576" in error
            assert "send_queue_limit" in error
        assert pair.add.call().get(LONG).values() == [1, 1]


def test_concurrent_calls_are_bounded(spawn, configure):
    import asyncio

    class Busy(Actor):
        now = most = 0

        @concurrent_endpoint
        async def work(self):
            self.now += 1
            self.most = max(self.most, self.now)
            await asyncio.sleep(0.02)
            self.now -= 1
            return self.most

    configure(max_concurrent_calls=3)
    busy = spawn(this_proc(), Busy)
    assert max(f.get(LONG) for f in [busy.work.call_one() for _ in range(12)]) in (2, 3)
