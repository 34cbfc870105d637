"""Many threads at once. On a free-threaded Python they really do run at once."""

import asyncio
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from actor_kit import LONG, Worker

from ferrule._threads import in_thread
from ferrule.actor import Channel, current_actor_name, endpoint, this_proc
from ferrule.buffer import RDMABuffer, TCPBuffer

THREADS = 8


def together(work):
    start = threading.Barrier(THREADS)

    def run(index):
        start.wait(LONG)
        return work(index)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(run, range(THREADS)))
    finally:
        sys.setswitchinterval(interval)


def test_the_gil_is_off_exactly_where_the_build_has_none(proc, spawn):
    def gil_is_on():
        import ferrule.buffer  # noqa: F401

        return getattr(sys, "_is_gil_enabled", lambda: True)()

    expected = not sysconfig.get_config_var("Py_GIL_DISABLED")
    assert (gil_is_on(), spawn(proc).run.call_one(gil_is_on).get(LONG)) == (expected, expected)


def test_many_threads_call_and_transfer_at_once(procs, spawn):
    class Holder(Worker):
        @endpoint
        def lend(self, over_tcp, size):
            return (TCPBuffer if over_tcp else RDMABuffer)(bytearray(size))

        @endpoint
        def pull(self, buffer):
            into = bytearray(buffer.size())
            buffer.read_into(into).get()
            return set(into)

    holders, rounds, size = spawn(procs, Holder).flatten("n"), 20, 100_000

    def work(index):
        holder, back = holders.slice(n=index % 4), bytearray(size)
        theirs = holder.lend.call_one(index % 2, size).get(LONG)
        for step in range(rounds):
            tag, data = (index, step), bytes([index * rounds + step]) * size
            holders.note.broadcast(tag)
            echoes, chosen = holders.echo.call(tag), holders.add.choose()
            theirs.write_from(data).get(LONG)
            theirs.read_into(back).get(LONG)
            assert back == data
            with RDMABuffer(back) as mine:
                assert holder.pull.call_one(mine).get(LONG) == {data[0]}
            assert holder.echo.call_one(data).get(LONG) == data
            assert [f.get(LONG) for f in holders.echo.stream(tag)] == [tag] * 4
            assert echoes.get(LONG).values() == [tag] * 4
            chosen.get(LONG)
        theirs.drop().get(LONG)

    together(work)
    assert holders.add.call(0).get(LONG).values() == [THREADS * rounds // 4] * 4
    for notes in holders.notes.call().get(LONG).values():
        for index in range(THREADS):
            assert [step for sender, step in notes if sender == index] == list(range(rounds))


def test_each_thread_awaits_in_a_loop_of_its_own(procs, spawn):
    workers = spawn(procs)

    async def work(index):
        meshes = await asyncio.gather(*(workers.echo.call((index, n)) for n in range(50)))
        assert [mesh.values() for mesh in meshes] == [[(index, n)] * 4 for n in range(50)]

    together(lambda index: asyncio.run(asyncio.wait_for(work(index), LONG)))


def test_threads_share_both_ends_of_a_channel():
    port, receiver = Channel.open()

    def work(index):
        got = []
        for number in range(50):
            port.send((index, number))
            got.append(receiver.recv().get(LONG))
        return got

    received = sorted(value for got in together(work) for value in got)
    assert received == [(index, number) for index in range(THREADS) for number in range(50)]


@pytest.mark.parametrize("where", ["another process", "this one"])
def test_threads_spawn_and_stop_actors_at_once(proc, where):
    def work(index):
        worker = (this_proc() if where == "this one" else proc).spawn("worker", Worker, index)
        total = worker.add.call_one().get(LONG)
        worker.stop().get(LONG)
        return total

    assert together(work) == list(range(1, THREADS + 1))


def test_the_runtimes_threads_belong_to_no_actor(proc, spawn):
    name = spawn(proc).run.call_one(lambda: in_thread("probe", current_actor_name).get())
    assert name.get(LONG) == "client"


def test_ctrl_c_before_a_new_link_is_dialed_leaves_later_messages_a_way(monkeypatch):
    def interrupt(link):
        raise KeyboardInterrupt

    port, receiver = Channel.open()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("ferrule._messaging.Link.dial", interrupt)
        port.send("lost with the interrupt")
    port.send("next")
    assert receiver.recv().get(LONG) == "next"
