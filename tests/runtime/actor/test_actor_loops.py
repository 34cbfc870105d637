"""Event loops, which read their own sockets: a caller's, and an async actor's."""

import asyncio
import contextvars
import gc
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from actor_kit import LONG, Worker, until

import ferrule
from ferrule import Future
from ferrule._runtime import current_runner
from ferrule.actor import (
    Actor,
    ActorError,
    SupervisionError,
    concurrent_endpoint,
    context,
    endpoint,
)


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, LONG))


def test_an_awaited_reply_needs_no_other_python_thread(procs, proc, spawn, latch):
    workers, entered, go_on = spawn(procs), threading.Event(), threading.Event()
    workers.initialized.get(LONG)
    held = spawn(proc).hold.call_one(latch)
    held.add_done_callback(lambda _: (entered.set(), go_on.wait(LONG)))
    latch.touch()
    assert entered.wait(LONG)

    async def main():
        one = await workers.slice(dp=0, tp=0).echo.call_one(bytes(3 << 20))
        return len(one), (await workers.rank.call()).values()

    try:
        assert run(main()) == (3 << 20, [0, 1, 2, 3])
    finally:
        go_on.set()


def test_a_loop_and_threads_share_a_connection_and_a_future(proc, spawn, latch):
    worker = spawn(proc)

    async def main():
        return [await worker.echo.call_one(n) for n in range(300)]

    async def wait():
        return await asyncio.gather(held.as_asyncio(), held.as_asyncio())

    with ThreadPoolExecutor(3) as pool:
        gets = pool.submit(lambda: [worker.echo.call_one(n).get(LONG) for n in range(300)])
        assert run(main()) == gets.result() == list(range(300))
        held = worker.hold.call_one(latch)
        waits = [pool.submit(run, wait()), pool.submit(run, wait()), pool.submit(held.get, LONG)]
        latch.touch()
    assert [wait.result() for wait in waits] == [["released"] * 2] * 2 + ["released"]


def test_an_awaited_mesh_call_fails_without_the_other_ranks(procs, spawn, latch):
    workers = spawn(procs)
    workers.slice(dp=0).hold.broadcast(latch)
    with pytest.raises(ActorError, match="early"):
        run(workers.fail.call("early"))


def test_an_awaited_call_names_the_death_of_a_proc_that_was_still_starting(host):
    async def main(procs):
        worker = procs.spawn("worker", Worker)
        await worker.run.call_one(lambda: os.kill(os.getpid(), signal.SIGKILL))

    with host.spawn_procs() as procs, pytest.raises(SupervisionError) as caught:
        run(main(procs))
    assert caught.value.signal == signal.SIGKILL


def test_a_closed_loop_keeps_no_descriptor(proc, spawn):
    worker = spawn(proc)

    def descriptors():
        return len(os.listdir("/proc/self/fd"))

    worker.add.call_one().get(LONG)
    gc.collect()
    before = descriptors()
    assert [run(worker.echo.call_one(n)) for n in range(20)] == list(range(20))
    until(lambda: descriptors() <= before)


def test_waits_that_were_given_up_leave_nothing_on_a_future():
    future = Future()

    async def main():
        for _ in range(3):
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(future, 0.001)

    run(main())
    assert future._callbacks == []


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("kind", [endpoint, concurrent_endpoint], ids=["exclusive", "concurrent"])
def test_each_async_call_has_a_task_and_a_context_of_its_own(proc, spawn, kind, waits):
    class Probe(Actor):
        def __init__(self):
            self.variable, self.tasks = contextvars.ContextVar("variable", default="unset"), []

        @kind
        async def look(self):
            variable, tasks = self.variable, self.tasks
            found, task = variable.get(), asyncio.current_task()
            variable.set("set")
            if waits:
                await asyncio.sleep(0)
            tasks.append(task)
            return found, variable.get(), task is asyncio.current_task(), len(set(tasks))

    probe = spawn(proc, Probe)
    calls = [probe.look.call_one() for _ in range(200)]
    assert [call.get(LONG) for call in calls] == [("unset", "set", True, n + 1) for n in range(200)]


def test_an_async_endpoint_that_aborts_runs_to_its_end(proc):
    class Quitter(Actor):
        @endpoint
        async def quit(self):
            context().actor_instance.abort("enough")
            await asyncio.sleep(0.01)
            return "finished"

    quitter = proc.spawn("quitter", Quitter)
    assert quitter.quit.call_one().get(LONG) == "finished"
    with pytest.raises(SupervisionError, match="enough"):
        quitter.quit.call_one().get(LONG)


def test_an_async_result_that_cannot_be_pickled_fails_that_call_alone(proc, spawn):
    class Maker(Actor):
        @endpoint
        async def make(self, what):
            return what()

    maker = spawn(proc, Maker)
    with pytest.raises(ActorError, match=r"Cannot pickle the result of maker\.make"):
        maker.make.call_one(threading.Lock).get(LONG)
    assert maker.make.call_one(int).get(LONG) == 0


def test_what_a_plain_endpoint_sets_in_its_context_lasts(proc, spawn):
    class Mixed(Actor):
        def __init__(self):
            self.variable = contextvars.ContextVar("variable")
            self.variable.set(0)

        @endpoint
        def add(self):
            self.variable.set(self.variable.get() + 1)

        @endpoint
        async def read(self):
            await asyncio.sleep(0)
            return self.variable.get()

    mixed = spawn(proc, Mixed)
    for total in range(100, 600, 100):
        reads = [mixed.add.broadcast() or mixed.read.call_one() for _ in range(100)]
        assert [read.get(LONG) for read in reads] == list(range(total - 99, total + 1))


def test_raising_the_limit_on_concurrent_calls_at_that_limit_stalls_nothing(host):
    class Crowded(Actor):
        @concurrent_endpoint
        async def widen(self):
            ferrule.configure(max_concurrent_calls=1)
            context().actor_instance.mesh.nothing.broadcast()
            while current_runner().scheduler._listening and not current_runner().inbox.has_backlog:
                await asyncio.sleep(0)
            ferrule.configure(max_concurrent_calls=2)

        @endpoint
        def nothing(self):
            return "served"

    with host.spawn_procs() as proc:
        crowded = proc.spawn("crowded", Crowded)
        crowded.widen.call_one().get(LONG)
        assert crowded.nothing.call_one().get(LONG) == "served"


@pytest.mark.parametrize(
    ("mischief", "told"),
    [
        (lambda: sys.exit(3), "exited with status 3"),
        (lambda: asyncio.get_running_loop().stop(), "event loop ended with RuntimeError"),
        (lambda: [task.cancel() for task in asyncio.all_tasks()], "ended with CancelledError"),
    ],
    ids=["exit", "stop", "cancel"],
)
def test_an_actor_that_ends_its_own_loop_fails_and_does_not_hang(host, faults, mischief, told):
    class Saboteur(Actor):
        @endpoint
        async def later(self, action):
            asyncio.get_running_loop().call_soon(action)

    with host.spawn_procs() as proc:
        saboteur = proc.spawn("saboteur", Saboteur)
        saboteur.later.call_one(mischief).get(LONG)
        assert told in faults.get(timeout=LONG).report()
        with pytest.raises(SupervisionError, match=told):
            saboteur.later.call_one(int).get(LONG)
