"""The ways to call, on processes and on threads alike."""

import asyncio
import operator
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from actor_kit import LONG, Worker, until

from ferrule import FerruleError, Future
from ferrule.actor import (
    Accumulator,
    Actor,
    ActorError,
    Channel,
    SupervisionError,
    concurrent_endpoint,
    context,
    current_actor_name,
    current_rank,
    current_size,
    endpoint,
    find_controller,
    get_or_spawn_controller,
    send,
    this_proc,
)


@pytest.fixture
def workers(any_procs, spawn):
    return spawn(any_procs, Worker, start=10)


@pytest.fixture
def one(any_procs):
    return any_procs.slice(dp=0, tp=1)


def test_call_and_call_one(workers):
    assert workers.initialized.get(LONG) is None
    future = workers.slice(dp=1, tp=0).add.call_one(amount=5)
    assert isinstance(future, Future)
    assert future.get(LONG) == 15
    assert future.done()
    totals = workers.add.call(1).get(LONG)
    assert totals.sizes == workers.sizes == {"dp": 2, "tp": 2}
    assert totals.values() == [11, 11, 16, 11]
    assert totals.item(dp=1, tp=0) == 16


def test_broadcast_reaches_a_slice_with_a_step(workers):
    assert workers.flatten("all").slice(all=slice(1, None, 2)).add.broadcast(1) is None
    assert workers.add.call(0).get(LONG).values() == [10, 11, 10, 11]


def test_choose_takes_turns_even_through_new_handles(workers):
    for _ in range(8):
        workers.flatten("all").add.choose(1).get(LONG)
        workers.flatten("all").echo.choose(0).get(LONG)
    assert workers.add.call(0).get(LONG).values() == [12] * 4


def test_stream_gives_results_as_they_come(workers, latch):
    workers.slice(dp=0, tp=0).hold.broadcast(latch)
    stream = workers.rank.stream()
    assert {next(stream).get(LONG) for _ in range(3)} == {1, 2, 3}
    latch.touch()
    assert [future.get(LONG) for future in stream] == [0]


def test_a_call_runs_though_nobody_waits_and_in_order(workers):
    for number in range(600):
        (workers.note.call, workers.note.broadcast, workers.note.stream)[number % 3](number)
    assert workers.notes.call().get(LONG).values() == [list(range(600))] * 4


def test_async_callers(workers):
    async def main():
        single = workers.slice(dp=0, tp=0)
        both = await asyncio.gather(single.echo.call_one("x"), workers.rank.call())
        with pytest.raises(ActorError):
            await workers.fail.call("no")
        streamed = [rank async for rank in workers.rank.stream()]
        return both[0], both[1].values(), sorted(streamed), single.echo.call_one("y").get(LONG)

    assert asyncio.run(main()) == ("x", [0, 1, 2, 3], [0, 1, 2, 3], "y")


def test_awaiting_leaves_the_loop_free_and_can_be_cancelled(one, spawn, latch):
    held = spawn(one).hold.call_one(latch)

    async def main():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(held, 0.01)
        asyncio.get_running_loop().call_soon(latch.touch)
        return await held

    assert asyncio.run(main()) == "released"


def test_other_ways_to_wait(one, spawn, latch):
    worker = spawn(one)
    assert worker.add.call().result(LONG).get(0) == 1
    assert worker.add.call_one().exception(LONG) is None
    assert isinstance(worker.fail.call_one("no").exception(LONG), ActorError)
    held = worker.hold.call_one(latch)
    with pytest.raises(TimeoutError):
        held.exception(0)

    async def main():
        asyncio.get_running_loop().call_soon(latch.touch)
        (done,), _ = await asyncio.wait([held.as_asyncio()])
        return done.result()

    assert asyncio.run(main()) == "released"


def test_many_threads_wait_for_one_future(one, spawn, latch):
    future = spawn(one).hold.call(latch)
    with ThreadPoolExecutor(4) as pool:
        waits = [pool.submit(future.get, LONG) for _ in range(4)]
        latch.touch()
    assert [wait.result().item() for wait in waits] == ["released"] * 4


def test_an_actor_mixes_def_and_async_def_and_takes_one_message_at_a_time(one, spawn):
    class Mixed(Actor):
        def __init__(self):
            self.steps = []

        @endpoint
        async def slow(self, n):
            self.steps.append(("in", n))
            await asyncio.sleep(0.002)
            self.steps.append(("out", n))

        @endpoint
        def quick(self, n):
            self.steps += [("in", n), ("out", n)]
            return self.steps

    mixed = spawn(one, Mixed)
    calls = [(mixed.quick if n % 3 == 0 else mixed.slow).call_one(n) for n in range(13)]
    assert calls[-1].get(LONG) == [(side, n) for n in range(13) for side in ("in", "out")]


def test_concurrent_endpoints_overlap_and_keep_their_own_rank(any_procs, spawn):
    class Meeting(Actor):
        def __init__(self):
            self.opened = asyncio.Event()

        @concurrent_endpoint
        async def wait(self):
            await self.opened.wait()
            return current_rank().rank

        @endpoint
        def open(self):
            self.opened.set()

    meeting = spawn(any_procs, Meeting)
    whole, last = meeting.wait.call(), meeting.slice(dp=1, tp=1).wait.call_one()
    meeting.open.broadcast()
    assert (whole.get(LONG).values(), last.get(LONG)) == ([0, 1, 2, 3], 0)


def test_rank_is_the_place_in_the_called_slice(workers):
    def where():
        point, born = current_rank(), context().actor_instance.rank
        return point.rank, point["tp"], current_size(), born.rank, current_actor_name()

    assert workers.slice(dp=1).run.call(where).get(LONG).values() == [
        (0, 0, {"tp": 2}, 2, "worker"),
        (1, 1, {"tp": 2}, 3, "worker"),
    ]
    assert (current_rank().rank, current_size(), current_actor_name()) == (0, {}, "client")


def test_actors_call_meshes_that_they_are_given_and_return_them(workers, one, spawn):
    def relay(mesh, where):
        made = where.spawn("made", Worker, 7)
        return mesh.slice(tp=1).add.call(1).get().values(), made, this_proc()

    totals, made, its_proc = spawn(one).run.call_one(relay, workers, one).get(LONG)
    assert totals == [11, 11]
    assert made.add.call_one(1).get(LONG) == 8
    assert its_proc.id == one.id
    made.stop().get(LONG)
    assert pickle.loads(pickle.dumps(workers.add)).call(0).get(LONG).values() == [10, 11, 10, 11]


def test_procs_call_an_actor_in_the_client(workers, spawn):
    home = spawn(this_proc())
    workers.run.call(lambda home: home.add.call_one(1).get(), home).get(LONG)
    assert home.add.call_one(0).get(LONG) == 4


def test_accumulator_folds_in_rank_order(workers):
    text = Accumulator(workers.rank, "", lambda total, rank: f"{total}{rank}")
    assert text.accumulate().get(LONG) == "0123"
    assert Accumulator(workers.add, 0, operator.add).accumulate(1).get(LONG) == 44


def test_ports_keep_each_senders_order(workers):
    port, receiver = Channel.open_ranked()
    workers.run.broadcast(lambda port: [port.send(n) for n in range(50)], port)
    got = [receiver.recv().get(LONG) for _ in range(200)]
    for rank in range(4):
        assert [n for sender, n in got if sender == rank] == list(range(50))


def test_a_receiver_that_gives_up_loses_no_value():
    port, receiver = Channel[int].open()
    with pytest.raises(TimeoutError):
        receiver.recv().get(0.01)

    async def main():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(receiver.recv(), 0.01)
        threading.Timer(0.01, port.send, [1]).start()
        return await asyncio.wait_for(receiver.recv(), LONG)

    assert asyncio.run(main()) == 1
    port.exception(KeyError("sent"))
    with pytest.raises(KeyError, match="sent"):
        receiver.recv().get(LONG)


def test_a_wait_that_is_cancelled_as_its_value_comes_gives_it_back():
    port, receiver = Channel[int].open()

    async def main():
        first = receiver.recv().as_asyncio()
        await asyncio.sleep(0)
        port.send(1)
        port.send(2)
        # This holds up the loop while the first in line is given its value.
        assert receiver.recv().get(LONG) == 2
        first.cancel()
        with pytest.raises(asyncio.CancelledError):
            await first

    asyncio.run(main())
    assert receiver.recv().get(LONG) == 1


def filled_channel():
    """A receiver, and three futures that have been given 0, 1 and 2 but have not taken them."""
    port, receiver = Channel[int].open()
    held = [receiver.recv() for _ in range(3)]
    for number in range(4):
        port.send(number)
    assert receiver.recv().get(LONG) == 3
    return receiver, held


@pytest.mark.parametrize("start", [asyncio.ensure_future, asyncio.create_task])
@pytest.mark.parametrize("turns", [0, 1])
def test_a_cancelled_task_loses_no_value_even_if_it_never_started(start, turns):
    port, receiver = Channel[int].open()

    async def main():
        tasks = [start(receiver.recv()) for _ in range(2)]
        for _ in range(turns):
            await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(receiver.recv(), 0)
        for number in range(3):
            port.send(number)
        return [await asyncio.wait_for(start(receiver.recv()), LONG) for _ in range(3)]

    assert asyncio.run(main()) == [0, 1, 2]


def test_values_that_are_handed_back_keep_their_order():
    receiver, held = filled_channel()

    async def main():
        for future in held:
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(future, 0)

    asyncio.run(main())
    assert [receiver.recv().get(LONG) for _ in range(3)] == [0, 1, 2]


def test_a_recv_that_is_dropped_passes_its_value_on():
    receiver, held = filled_channel()
    called = threading.Event()
    watched = receiver.recv()
    watched.add_done_callback(lambda _: called.set())
    held.clear()
    assert called.wait(LONG) and watched.get() == 0
    receiver.recv()
    assert [receiver.recv().get(LONG) for _ in range(2)] == [1, 2]


def test_a_dropped_recv_does_not_keep_its_channel_open():
    _, receiver = Channel.open()
    receiver.recv()
    alive = weakref.ref(receiver)
    del receiver
    assert alive() is None


def test_pending_recvs_get_values_in_the_order_of_their_calls():
    port, receiver = Channel[int].open()
    called = []
    idle, polled = receiver.recv(), receiver.recv()
    receiver.recv().add_done_callback(lambda future: called.append(future.get()))
    shared = receiver.recv()
    assert not polled.done()

    async def main():
        cancelled, kept = shared.as_asyncio(), shared.as_asyncio()
        await asyncio.sleep(0)
        cancelled.cancel()
        await asyncio.wait([cancelled])
        for number in range(4):
            port.send(number)
        return await asyncio.wait_for(kept, LONG)

    assert asyncio.run(main()) == 3
    assert polled.done() and (idle.get(LONG), polled.get(), called) == (0, 1, [2])


def test_closing_a_receiver_ends_its_waits():
    _, receiver = Channel.open()
    with ThreadPoolExecutor(2) as pool:
        waits = [pool.submit(receiver.recv().get, LONG) for _ in range(2)]
        receiver.close()
    assert ["closed" in str(wait.exception()) for wait in waits] == [True, True]


def test_a_closed_channel_says_so_at_both_ends():
    port, receiver = Channel.open(once=True)
    port.send(1)
    assert receiver.recv().get(LONG) == 1
    with pytest.raises(ValueError, match="closed"):
        receiver.recv().get(LONG)
    with pytest.raises(SupervisionError, match="closed"):
        until(lambda: port.send(2))
    with pytest.raises(TypeError, match="Send the Port"):
        pickle.dumps(receiver)


def test_send_passes_results_and_errors_to_a_port(workers):
    port, receiver = Channel.open_ranked()
    send(workers.add, (1,), {}, port)
    assert sorted(receiver.recv().get(LONG) for _ in range(4)) == [(r, 11) for r in range(4)]
    send(workers.rank, (), {}, port, selection="choose")
    sender, rank = receiver.recv().get(LONG)
    assert sender == rank
    send(workers.fail, ("no",), {}, port, selection="choose")
    with pytest.raises(ActorError):
        receiver.recv().get(LONG)


def test_a_response_port_answers_later_or_from_another_actor(one, spawn):
    class Desk(Actor):
        @endpoint(explicit_response_port=True)
        def ask(self, port):
            self.port = port

        @endpoint
        def answer(self, value):
            self.port.send(value)

        @endpoint(explicit_response_port=True)
        def refer(self, port, other):
            other.run.broadcast(lambda port: port.send("referred"), port)

        @endpoint(explicit_response_port=True)
        def forget(self, port):
            pass

    desk = spawn(one, Desk)
    asked = desk.ask.call_one()
    desk.answer.broadcast(42)
    assert asked.get(LONG) == 42
    with pytest.raises(ActorError, match="answered already"):
        desk.answer.call_one(43).get(LONG)
    assert desk.refer.call_one(spawn(this_proc())).get(LONG) == "referred"
    with pytest.raises(ActorError, match="without answering"):
        desk.forget.call_one().get(LONG)


def test_a_controller_is_spawned_once_for_the_job(workers):
    def bump():
        return get_or_spawn_controller("tally", Worker, 100).get().add.call_one().get()

    assert find_controller("tally").get(LONG) is None
    assert sorted(workers.run.call(bump).get(LONG).values()) == [101, 102, 103, 104]
    find_controller("tally").get(LONG).stop().get(LONG)


def test_names_of_endpoints_are_the_users_to_choose(one, spawn):
    class Base(Actor):
        @endpoint
        def size(self):
            return 1

    class Odd(Base):
        def __init__(self):
            self.value = 5

        @endpoint
        def value(self):
            return self.value

        @endpoint
        def size(self):
            return super().size() + 1

        @endpoint
        def stop(self, self_=None, name=None):
            return name

    odd = spawn(one, Odd)
    assert odd.value.call_one().get(LONG) == 5
    assert odd.size.call_one().get(LONG) == 2
    assert odd.stop.call_one(name="mine").get(LONG) == "mine"


def test_misuse_is_explained(host, procs, spawn):
    workers = spawn(procs)
    for misuse, builtin, words in [
        (lambda: workers.add.call_one(), ValueError, "mesh of one actor"),
        (lambda: workers.add(), TypeError, r"Use \.call\(\)"),
        (lambda: procs.spawn("x", dict), TypeError, "subclass"),
        (lambda: procs.spawn(Worker, 1), TypeError, "name comes first"),
        (lambda: procs.logs(rank=4), ValueError, "no rank 4"),
        (lambda: procs.logs(tail=-1), ValueError, "number of lines"),
        (lambda: procs.logging_option(aggregate_window_sec=0), ValueError, "above 0"),
        (lambda: host.spawn_procs(4), TypeError, "per_host must be a dict"),
        (lambda: host.spawn_procs({"gpus": 0}), ValueError, "1 or more"),
        (lambda: host.spawn_procs(bootstrap=1), TypeError, "function"),
        (lambda: this_proc().stop(), ValueError, "spawn_procs"),
        (lambda: send(workers.add, (), {}, selection="any"), ValueError, "choose"),
        (lambda: concurrent_endpoint(lambda self: 0), TypeError, "async def"),
    ]:
        with pytest.raises(builtin, match=words) as caught:
            misuse()
        assert isinstance(caught.value, FerruleError)
    with pytest.raises(AttributeError, match=r"no endpoint 'sub'.*add"):
        _ = workers.sub
