"""Exceptions, deaths, timeouts, and who hears of them."""

import asyncio
import os
import signal
import sys

import pytest
from actor_kit import LONG, Worker, is_running, until

from ci.suspending import suspended
from ferrule import FerruleError
from ferrule.actor import (
    Actor,
    ActorError,
    ActorStartError,
    Channel,
    SupervisionError,
    context,
    endpoint,
    send,
    this_host,
)
from ferrule.alloc import LocalAllocator


def test_an_exception_brings_its_traceback_and_the_actor_lives(any_procs, spawn):
    workers = spawn(any_procs)
    with pytest.raises(ActorError) as caught:
        workers.slice(dp=1, tp=0).fail.call_one("missing").get(LONG)
    error = caught.value
    assert isinstance(error, FerruleError)
    assert (type(error.exception), error.exception.args) == (KeyError, ("missing",))
    assert (error.actor, error.rank, error.__cause__) == ("worker", 2, error.exception)
    assert "worker.fail failed on rank 2" in str(error)
    assert "raise KeyError(text)" in str(error)
    assert "_runner.py" not in str(error)
    assert workers.add.call().get(LONG).values() == [1] * 4


def test_odd_exceptions_arrive_as_they_were_raised(proc, spawn):
    class Picky(Exception):
        def __init__(self, code, *, detail):
            super().__init__(f"code {code}")
            self.detail = detail

    class Raiser(Actor):
        @endpoint
        async def throw(self, make):
            raise make()

    raiser = spawn(proc, Raiser)
    with pytest.raises(ActorError) as caught:
        raiser.throw.call_one(lambda: Picky(3, detail="d")).get(LONG)
    original = caught.value.exception
    assert (type(original), original.args, original.detail) == (Picky, ("code 3",), "d")
    for kind in (KeyboardInterrupt, asyncio.CancelledError):
        with pytest.raises(ActorError) as caught:
            raiser.throw.call_one(kind).get(LONG)
        assert type(caught.value.exception) is kind


def test_an_exception_passes_through_a_chain_of_actors(procs, spawn):
    first, second = spawn(procs.slice(dp=0, tp=0)), spawn(procs.slice(dp=1, tp=1))
    with pytest.raises(ActorError, match=r"raise KeyError\(text\)") as caught:
        first.run.call_one(lambda other: other.fail.call_one("deep").get(), second).get(LONG)
    assert caught.value.exception.exception.args == ("deep",)


def test_a_mesh_call_fails_without_waiting_for_the_other_ranks(procs, spawn, latch):
    workers = spawn(procs)
    workers.slice(dp=0).hold.broadcast(latch)
    with pytest.raises(ActorError, match=r"rank [23]"):
        workers.fail.call("early").get(LONG)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_failure_in_init_reaches_callers_and_the_owner(proc, spawn, faults, is_async):
    class Broken(Worker):
        def __init__(self):
            raise OSError("no weights")

        if is_async:

            @endpoint
            async def idle(self):
                pass

    broken = spawn(proc, Broken)
    for future in (broken.add.call_one(), broken.initialized, broken.add.call()):
        with pytest.raises(ActorStartError, match="no weights") as caught:
            future.get(LONG)
        assert type(caught.value.__cause__) is OSError
    assert "no weights" in faults.get(timeout=LONG).report()
    assert "broken: failed: OSError: no weights" in str(proc.status().get(LONG))


def test_one_rank_fails_to_import_a_module(host, tmp_path, monkeypatch):
    (tmp_path / "needs_driver.py").write_text(
        "from actor_kit import *\n"
        "if current_rank().rank == 1:\n"
        "    print('looking for the driver')\n"
        "    import no_such_driver\n"
        "class Model(Worker): pass\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with host.spawn_procs({"n": 2}) as procs:
        models = procs.spawn("models", __import__("needs_driver").Model)
        with pytest.raises(ActorStartError, match="models failed to start on rank 1") as caught:
            models.add.call().get(LONG)
        assert type(caught.value.exception) is ModuleNotFoundError
        assert "| looking for the driver" in str(caught.value)
        assert models.slice(n=0).add.call_one(0).get(LONG) == 1


def test_a_failed_bootstrap_reaches_everyone(host):
    with host.spawn_procs(bootstrap=lambda: 1 / 0) as proc:
        for future in (proc.initialized, proc.spawn("worker", Worker).add.call_one()):
            with pytest.raises(ActorStartError, match="ZeroDivisionError"):
                future.get(LONG)
        assert proc.status().get(LONG)[0].state == "failed"


def test_a_killed_proc_fails_its_calls_and_the_others_carry_on(host, faults, latch):
    with host.spawn_procs({"n": 2}) as procs:
        workers = procs.spawn("trainers", Worker)
        victim, pid = workers.slice(n=1), workers.pid.call().get(LONG).item(n=1)
        victim.run.call_one(print, "last words").get(LONG)
        pending = [victim.hold.call_one(latch), victim.add.call_one(), workers.add.call()]
        os.kill(pid, signal.SIGKILL)

        async def awaited():
            await victim.add.call_one()

        def later():
            return workers.slice(n=1).add.call_one().get(LONG)

        for wait in [*(future.get for future in pending), later, lambda: asyncio.run(awaited())]:
            with pytest.raises(SupervisionError, match=r"trainers \(rank 1\).*SIGKILL") as caught:
                wait()
            error = caught.value
            assert (error.actor, error.rank, error.signal) == ("trainers", 1, signal.SIGKILL)
            assert (error.output, error.exit_code, error.stopped) == (["last words"], None, False)
            assert "| last words" in str(error)
        failure = faults.get(timeout=LONG)
        assert (failure.mesh_name, failure.rank, failure.error.signal) == ("trainers", 1, 9)

        assert [workers.add.choose().get(LONG) for _ in range(3)] == [2, 3, 4]
        alive, dead = procs.status().get(LONG)
        assert (alive.state, dead.state, dead.pid, dead.signal) == ("running", "failed", pid, 9)
        assert procs.logs(rank=1).get(LONG) == "last words\n"
        workers.add.broadcast()
        assert "broadcast of add was not delivered" in faults.get(timeout=LONG).report()
        with pytest.raises(SupervisionError, match="SIGKILL"):
            procs.spawn("late", Worker).initialized.get(LONG)


@pytest.mark.parametrize("leave", [os._exit, sys.exit])
def test_a_proc_that_exits_gives_its_status(host, leave):
    with host.spawn_procs() as proc:
        with pytest.raises(SupervisionError, match="exited with status 3") as caught:
            proc.spawn("worker", Worker).run.call_one(leave, 3).get(LONG)
        assert (caught.value.exit_code, caught.value.signal) == (3, None)
        proc.ended().get(LONG)


def test_exit_in_a_local_proc_ends_that_proc_alone():
    with LocalAllocator().allocate() as hosts:
        workers = hosts.spawn_procs({"n": 2}).spawn("workers", Worker)
        with pytest.raises(SupervisionError, match="exited with status 3"):
            workers.slice(n=0).run.call_one(sys.exit, 3).get(LONG)
        assert workers.slice(n=1).add.call_one().get(LONG) == 1


def test_send_tells_a_port_of_the_death_of_its_holder(host):
    def work(port):
        port.send("begun")
        os._exit(3)

    port, receiver = Channel.open()
    with host.spawn_procs() as proc:
        send(proc.spawn("worker", Worker).run, (work, port), {}, port)
        # They come from two processes, so in either order.
        got = [receiver.recv() for _ in range(2)]
        errors = [future.exception(LONG) for future in got]
    assert [error.exit_code for error in errors if error] == [3]
    assert got[errors.index(None)].get() == "begun"


def test_a_forked_child_does_not_hide_a_death(host):
    def fork_and_die():
        import time

        if os.fork() == 0:
            os.setsid()
            time.sleep(10 * LONG)
        os._exit(7)

    with host.spawn_procs() as proc, pytest.raises(SupervisionError, match="status 7"):
        proc.spawn("worker", Worker).run.call_one(fork_and_die).get(LONG)


def test_the_death_of_a_proc_without_actors_is_reported(host, faults):
    with host.spawn_procs(name="bare") as proc:
        worker = proc.spawn("worker", Worker)
        pid = worker.pid.call_one().get(LONG)
        worker.stop().get(LONG)
        until(lambda: not proc._controls()[0].supervised)
        os.kill(pid, signal.SIGTERM)
        assert "bare (rank 0) is gone" in faults.get(timeout=LONG).report()


@pytest.mark.parametrize("style", ["def", "async def", "declines", "raises"])
def test_the_owner_supervises(proc, spawn, faults, style):
    class Owner(Actor):
        def __init__(self, port):
            self.port = port
            self.child = this_host().spawn_procs().spawn("child", Worker)

        @endpoint
        def crash_child(self):
            self.child.run.broadcast(os._exit, 5)

        @endpoint
        def replace_child(self):
            self.child = this_host().spawn_procs().spawn("child", Worker, 10)
            return self.child.add.call_one().get()

        def react(self, failure):
            self.port.send((failure.mesh_name, failure.rank, failure.error.exit_code))
            if style == "raises":
                raise LookupError("in the hook")
            return style != "declines"

        async def react_async(self, failure):
            await asyncio.sleep(0)
            return self.react(failure)

        __supervise__ = react_async if style == "async def" else react

    port, heard = Channel.open()
    owner = spawn(proc, Owner, port)
    owner.crash_child.call_one().get(LONG)
    assert heard.recv().get(LONG) == ("child", 0, 5)
    if style == "raises":
        assert "in the hook" in faults.get(timeout=LONG).report()
    if style in ("declines", "raises"):
        assert "status 5" in faults.get(timeout=LONG).report()
    else:
        assert owner.replace_child.call_one().get(LONG) == 11
        assert faults.empty()


def test_procs_end_with_the_actor_or_proc_that_spawned_them(host):
    def spawn_child():
        return this_host().spawn_procs().spawn("child", Worker).pid.call_one().get()

    with host.spawn_procs() as proc:
        first, second = proc.spawn("first", Worker), proc.spawn("second", Worker)
        children = [f.get(LONG) for f in [a.run.call_one(spawn_child) for a in (first, second)]]
        first.stop().get(LONG)
        assert [is_running(pid) for pid in children] == [False, True]
        os.kill(second.pid.call_one().get(LONG), signal.SIGKILL)
        until(lambda: not is_running(children[1]))


def test_a_failed_broadcast_is_reported(any_procs, spawn, faults):
    worker = spawn(any_procs).slice(dp=0, tp=1)
    for text in ("once", "twice"):
        worker.fail.broadcast(text)
        failure = faults.get(timeout=LONG)
        assert (failure.mesh_name, failure.rank) == ("worker", 1)
        assert failure.error.exception.args == (text,)
    assert worker.add.call_one().get(LONG) == 1


def test_a_failed_broadcast_shows_though_the_client_exits_at_once(programs):
    program = "this_host().spawn_procs().spawn('w', Worker).fail.broadcast('lost?')"
    # The proc has yet to start, which on a busy emulator takes longer than the default.
    _, err = programs.run(program, env={"FERRULE_STOP_TIMEOUT": str(LONG)})
    assert "KeyError: 'lost?'" in err


def test_a_timeout_leaves_the_actor_usable_and_status_says_why(any_procs, spawn, latch):
    workers = spawn(any_procs)
    workers.initialized.get(LONG)
    held = workers.slice(dp=1, tp=1).hold.call_one(latch)
    with pytest.raises(TimeoutError, match=r"hold from worker \(rank 3\).*status\(\)") as caught:
        held.get(0.01)
    assert isinstance(caught.value, FerruleError)
    behind = workers.add.call()
    with pytest.raises(TimeoutError, match=r"worker \(rank 3\) after"):
        behind.get(0.01)

    def busy():
        actors = any_procs.status().get(LONG)[3].actors
        return next((a for a in actors if any("in until" in line for line in a.stack)), None)

    actor = until(busy)
    assert (actor.name, actor.state, actor.endpoint) == ("worker", "busy", "hold")
    assert not held.done()
    latch.touch()
    assert (held.get(LONG), behind.get(LONG).values()) == ("released", [1] * 4)


def test_status_shows_other_reasons_for_a_wait(host, latch):
    class Stuck(Actor):
        @endpoint(explicit_response_port=True)
        def later(self, port):
            self.port = port

        @endpoint
        async def wait(self, path):
            while not path.exists():
                await asyncio.sleep(0.01)

    def shown(words):
        return until(lambda: words in str(proc.status().get(LONG)))

    booted = latch.with_name("booted")
    with host.spawn_procs(bootstrap=lambda: until(booted.exists)) as proc:
        stuck, sender = proc.spawn("stuck", Stuck), proc.spawn("sender", Worker)
        shown("its bootstrap is running")
        booted.touch()
        stuck.later.call_one()
        shown("unanswered calls of later: 1")
        stuck.wait.broadcast(latch)
        shown("stuck: busy in wait")
        port, _receiver = Channel.open()
        sender.run.call_one(lambda port: port.send(bytes(4 << 20)), port).get(LONG)
        shown("bytes wait for The port")
        _receiver.close()
        latch.touch()


@pytest.mark.slow
def test_status_answers_while_a_proc_and_its_agent_are_suspended():
    from ferrule.alloc import ProcessAllocator

    with ProcessAllocator().allocate() as hosts:
        procs = hosts.spawn_procs({"n": 2})
        workers = procs.spawn("workers", Worker)
        pid = workers.pid.call().get(LONG).item(n=0)
        agent = workers.run.choose(os.getppid).get(LONG)
        with suspended(pid), suspended(agent):
            assert [p.state for p in procs.status().get(LONG)] == ["unresponsive", "running"]


def test_stopping_finishes_messages_then_cleans_up(any_procs, tmp_path):
    class Tidy(Worker):
        async def __cleanup__(self, exc):
            (tmp_path / "state").write_text(f"{self.total} {exc}")

    tidy = any_procs.slice(dp=0, tp=0).spawn("tidy", Tidy)
    for _ in range(100):
        tidy.add.broadcast()
    tidy.stop().get(LONG)
    assert (tmp_path / "state").read_text() == "100 None"
    with pytest.raises(SupervisionError, match="was stopped") as caught:
        tidy.add.call_one().get(LONG)
    assert caught.value.stopped
    assert tidy.stop().get(LONG) is None


def test_a_failure_in_cleanup_reaches_whoever_stops_the_actor(proc):
    class Messy(Actor):
        def __cleanup__(self, exc):
            raise OSError("disk full")

    with pytest.raises(ActorError, match="disk full"):
        proc.spawn("messy", Messy).stop().get(LONG)


@pytest.mark.parametrize("base", ["def", "async def", "__init__"])
def test_an_actor_can_abort_itself(proc, faults, base):
    class Quitter(Worker):
        def __init__(self, port):
            super().__init__()
            self.port = port
            if base == "__init__":
                context().actor_instance.abort("bad loss")

        def quit(self):
            context().actor_instance.abort("bad loss")

        async def quit_async(self):
            context().actor_instance.abort("bad loss")

        go = endpoint(quit_async if base == "async def" else quit)

        def __cleanup__(self, exc):
            self.port.send(str(exc))

    port, cleaned = Channel.open()
    quitter = proc.spawn("quitter", Quitter, port)
    quitter.go.call_one()
    with pytest.raises(SupervisionError, match="it aborted: bad loss") as caught:
        quitter.add.call_one().get(LONG)
    assert not caught.value.stopped
    assert cleaned.recv().get(LONG) == str(caught.value)
    assert faults.get(timeout=LONG).report() == str(caught.value)


def test_an_actor_can_stop_itself(proc, faults):
    worker = proc.spawn("worker", Worker)
    worker.run.call_one(lambda: context().actor_instance.stop()).get(LONG)
    assert until(lambda: worker.add.call_one().exception(LONG)).stopped
    assert faults.empty()
    with pytest.raises(ValueError, match="Only an actor"):
        context().actor_instance.stop()


def test_a_fault_hook_that_raises_interrupts_the_client(programs):
    source = """
        import ferrule.actor
        signal.signal(signal.SIGINT, signal.default_int_handler)
        ferrule.actor.unhandled_fault_hook = lambda failure: sys.exit(1)
        this_host().spawn_procs().spawn("worker", Worker).run.broadcast(os._exit, 4)
        until(lambda: False)
    """
    _, err = programs.run(source, status=-signal.SIGINT)
    assert "exited with status 4" in err
    assert "unhandled_fault_hook raised SystemExit(1)" in err
