"""A new process takes a proc's place, and the handles to its actors work again."""

import os
import signal
import time

import pytest
from actor_kit import LONG, Worker, is_running, until

from ferrule._future import Future, set_result
from ferrule._hosts import _place
from ferrule._messaging._link import Link
from ferrule._runtime._respawn import spawned_meshes
from ferrule.actor import (
    Actor,
    ActorStartError,
    SupervisionError,
    context,
    endpoint,
    setup_torch_elastic_env,
    this_host,
)
from ferrule.alloc import LocalAllocator


def kill(actor):
    """Returns once a call has failed, so the death is known here."""
    error = actor.run.call_one(lambda: os.kill(os.getpid(), signal.SIGKILL)).exception(LONG)
    assert isinstance(error, SupervisionError) and error.signal == signal.SIGKILL


def restarts():
    return context().actor_instance.restarts


def add(actor):
    return actor.add.call_one().get(LONG)


class Holder(Actor):
    @endpoint
    def hold(self, actor):
        self.actor = actor

    @endpoint
    def add(self):
        return add(self.actor)


def test_every_handle_leads_to_the_new_actors(host, proc, spawn, faults, tmp_path):
    def bootstrap():
        with open(tmp_path / "boots", "a") as file:
            file.write(os.environ["COLOUR"])

    with host.spawn_procs({"gpus": 2}, bootstrap, env={"COLOUR": "red "}) as procs:
        workers, others = procs.spawn("workers", Worker, 10), procs.spawn("others", Worker, 20)
        victim, used, unused = workers.slice(gpus=1), spawn(proc, Holder), spawn(proc, Holder)
        own = victim.run.call_one(lambda: context().actor_instance.mesh).get(LONG)
        used.hold.call_one(victim).get(LONG)
        unused.hold.call_one(others.slice(gpus=1)).get(LONG)
        assert used.add.call_one().get(LONG) == 11
        victim.run.call_one(print, "first life").get(LONG)
        kill(victim)
        assert isinstance(used.add.call_one().exception(LONG).exception, SupervisionError)
        assert {faults.get(timeout=LONG).mesh_name for _ in "12"} == {"workers", "others"}

        procs.restart(1).get(LONG)
        assert list(workers.add.call().get(LONG).values()) == [11, 11]
        assert (used.add.call_one().get(LONG), add(own)) == (12, 13)
        assert unused.add.call_one().get(LONG) == 21
        assert list(workers.run.call(restarts).get(LONG).values()) == [0, 1]
        assert (tmp_path / "boots").read_text() == "red " * 3
        assert add(procs.slice(gpus=1).spawn("late", Worker)) == 1
        victim.run.call_one(print, "second life").get(LONG)
        assert procs.logs(1).get(LONG) == "first life\nsecond life\n"
        status = procs.status().get(LONG)[1]
        assert (status.state, status.restarts, len(status.actors)) == ("running", 1, 3)

        # Supervision goes on.
        kill(victim)
        assert {faults.get(timeout=LONG).mesh_name for _ in "123"} == {"workers", "others", "late"}
        procs.restart(1).get(LONG)
        pid = victim.pid.call_one().get(LONG)
    assert not is_running(pid) and faults.empty()
    assert victim.add.call_one().exception(LONG).stopped
    with pytest.raises(ValueError, match="it was stopped"):
        procs.restart(1).get(LONG)


def test_calls_under_way_fail_and_never_run_again(host, faults, tmp_path):
    def work():
        with open(tmp_path / "runs", "a") as file:
            file.write("x")
        time.sleep(LONG)

    with host.spawn_procs() as procs:
        worker = procs.spawn("worker", Worker)
        running, queued, ended = worker.run.call_one(work), worker.add.call_one(), procs.ended()
        until((tmp_path / "runs").exists)
        procs.restart().get(LONG)
        for call in (running, queued):
            with pytest.raises(SupervisionError, match=r"killed by restart\(\)"):
                call.get(LONG)
        assert add(worker) == 1
        ended.get(LONG)
        assert not procs.ended().done()
    assert (tmp_path / "runs").read_text() in ("x", "") and faults.empty()


def test_max_restarts_backs_off_tells_the_owner_and_runs_out(
    host, proc, spawn, faults, monkeypatch
):
    delays, call_later = [], _place.call_later
    monkeypatch.setattr(_place, "_STABLE_AFTER", LONG)
    monkeypatch.setattr(_place, "call_later", lambda s, f: (delays.append(s), call_later(s, f)))
    with host.spawn_procs(max_restarts=3) as procs:
        worker, holder = procs.spawn("worker", Worker), spawn(proc, Holder)
        holder.hold.call_one(worker).get(LONG)
        for life in range(4):
            # A call waits for the restart that is due.
            assert worker.run.call_one(restarts).get(LONG) == life
            assert holder.add.call_one().get(LONG) == 1
            kill(worker)
            assert faults.get(timeout=LONG).error.signal == signal.SIGKILL
        assert worker.add.call_one().exception(LONG).signal == signal.SIGKILL
        assert delays == [0, 0.1, 0.2]
        procs.restart(0).get(LONG)
        assert add(worker) == 1


def test_stopping_cancels_a_restart_that_is_due(host, monkeypatch):
    monkeypatch.setattr(_place, "call_later", lambda seconds, action: None)
    procs = host.spawn_procs(max_restarts=1)
    worker = procs.spawn("worker", Worker)
    kill(worker)
    waiting = worker.add.call_one()
    assert not waiting.done()
    procs.stop().get(LONG)
    assert isinstance(waiting.exception(LONG), SupervisionError)
    until(lambda: worker._id not in spawned_meshes())


def test_stopped_actors_stay_stopped_and_aborted_ones_return(host):
    with host.spawn_procs() as procs:
        early, itself, late, aborted = (procs.spawn(name, Worker) for name in "abcd")
        early.stop().get(LONG)
        itself.run.call_one(lambda: context().actor_instance.stop()).get(LONG)
        until(lambda: itself._id not in spawned_meshes())
        aborted.run.call_one(lambda: context().actor_instance.abort()).get(LONG)
        assert "aborted" in str(aborted.add.call_one().exception(LONG))
        kill(late)
        late.stop().get(LONG)
        procs.restart().get(LONG)
        for actor in (early, itself, late):
            assert actor.slice().add.call_one().exception(LONG).stopped
        assert add(aborted) == 1


def test_the_constructor_gets_the_arguments_as_they_were(host):
    import pickle

    class Keeps(Worker):
        def __init__(self, memory):
            super().__init__(bytes(memory))
            if restarts() == 2:
                raise KeyError("no checkpoint")

    memory = bytearray(b"a" * (1 << 17))
    with host.spawn_procs() as procs:
        worker = procs.spawn("worker", Keeps, pickle.PickleBuffer(memory))
        memory[0] = 0
        procs.restart().get(LONG)
        assert worker.add.call_one(b"").get(LONG) == b"a" * (1 << 17)
        with pytest.raises(ActorStartError, match="no checkpoint"):
            procs.restart().get(LONG)


def test_choose_and_broadcast_skip_the_dead_and_find_the_restarted(host, faults):
    with host.spawn_procs({"gpus": 2}) as procs:
        workers = procs.spawn("workers", Worker)
        chosen = lambda: {workers.rank.choose().get(LONG) for _ in range(4)}  # noqa: E731
        assert chosen() == {0, 1}
        kill(workers.slice(gpus=0))
        faults.get(timeout=LONG)
        assert chosen() == {1}
        for _ in range(3):
            workers.note.broadcast("lost")
            time.sleep(0.01)
        assert "not delivered" in str(faults.get(timeout=LONG))
        procs.restart(0).get(LONG)
        assert chosen() == {0, 1}
        workers.note.broadcast("kept")
        assert workers.slice(gpus=0).notes.call_one().get(LONG) == ["kept"]
    assert faults.empty()


def test_choose_skips_a_rank_as_soon_as_a_call_has_reported_its_death(host, faults, monkeypatch):
    # As on a busy machine, the callback thread learns of the death after the caller does.
    caught_up, on_end = Future(), Link._on_end
    monkeypatch.setattr(
        Link, "_on_end", lambda link: caught_up.add_done_callback(lambda _: on_end(link))
    )
    with host.spawn_procs({"gpus": 2}) as procs:
        try:
            workers = procs.spawn("workers", Worker)
            assert {workers.rank.choose().get(LONG) for _ in range(4)} == {0, 1}
            kill(workers.slice(gpus=0))
            assert {workers.rank.choose().get(LONG) for _ in range(4)} == {1}
        finally:
            set_result(caught_up, None)
        assert faults.get(timeout=LONG).mesh_name == "workers"


def test_any_process_can_spawn_and_restart(host, proc, spawn):
    helper = spawn(proc)
    with host.spawn_procs() as procs:
        guest = helper.run.call_one(lambda: procs.spawn("guest", Worker, 5)).get(LONG)
        assert add(guest) == 6
        helper.run.call_one(lambda: procs.restart(0).get()).get(LONG)
        assert add(guest) == 6
        assert helper.run.call_one(lambda: procs.status().get()[0].restarts).get(LONG) == 1
        pid = guest.pid.call_one().get(LONG)
        helper.run.call_one(lambda: procs.stop().get()).get(LONG)
        assert not is_running(pid)


def test_an_actor_whose_spawner_is_gone_fails_its_calls(host):
    with host.spawn_procs() as procs, host.spawn_procs() as other:
        helper = other.spawn("helper", Worker)
        guest = helper.run.call_one(lambda: procs.spawn("guest", Worker)).get(LONG)
        kill(guest)
        kill(helper)
        procs.restart().get(LONG)
        assert guest.add.call_one().exception(LONG).stopped


def test_a_supervisor_restarts_its_rank(proc, spawn):
    class Supervisor(Actor):
        def __init__(self):
            self.procs, self.seen = this_host().spawn_procs(), 0
            self.worker = self.procs.spawn("worker", Worker)

        def __supervise__(self, failure):
            self.procs.restart(failure).get()
            self.seen += 1
            return True

        @endpoint
        def state(self):
            return self.worker, self.seen

    supervisor = spawn(proc, Supervisor)
    worker, _ = supervisor.state.call_one().get(LONG)
    for deaths in (1, 2):
        kill(worker)
        until(lambda: supervisor.state.call_one().get(LONG)[1] == deaths)  # noqa: B023
        assert worker.run.call_one(restarts).get(LONG) == deaths


def test_a_failure_names_its_own_process_and_restarts_it_once(host, procs, faults):
    with host.spawn_procs({"gpus": 2}) as pair:
        first, _ = (pair.slice(gpus=1).spawn(name, Worker) for name in "ab")
        raised = first.fail.call_one("no").exception(LONG)
        kill(first)
        failures = [faults.get(timeout=LONG) for _ in "ab"]
        assert [failure.rank for failure in failures] == [0, 0]
        for failure in (*failures, raised):
            pair.restart(failure).get(LONG)
        assert [proc.restarts for proc in pair.status().get(LONG)] == [0, 1]
        pair.restart(first.fail.call_one("no").exception(LONG)).get(LONG)
        assert first.run.call_one(restarts).get(LONG) == 2
        raised = first.fail.call_one("no").exception(LONG)
        for _ in range(2):
            pair.restart(raised, all_ranks=True).get(LONG)
        assert [proc.restarts for proc in pair.status().get(LONG)] == [1, 3]
        with pytest.raises(ValueError, match="did not happen in a proc of"):
            procs.restart(raised)


def test_a_restart_waits_for_constructors_and_not_for_calls(host, latch):
    class CallsItself(Worker):
        def __init__(self):
            if restarts():
                context().actor_instance.mesh.hold.call_one(latch)

    with host.spawn_procs() as procs:
        procs.spawn("worker", CallsItself).initialized.get(LONG)
        procs.restart().get(LONG)
        latch.touch()


def test_a_new_process_has_its_ranks_settings(host):
    import logging

    def settings():
        return os.environ["RANK"], os.environ["MASTER_PORT"], logging.getLogger().level

    with host.spawn_procs() as procs:
        setup_torch_elastic_env(procs, master_port=1234)
        procs.logging_option(level=logging.ERROR).get(LONG)
        worker = procs.spawn("worker", Worker)
        procs.restart().get(LONG)
        assert worker.run.call_one(settings).get(LONG) == ("0", "1234", logging.ERROR)


def test_what_cannot_be_restarted_is_refused(host, procs):
    for wrong in (-1, 1.5, "2", None):
        with pytest.raises(ValueError, match="max_restarts must be a count"):
            host.spawn_procs(max_restarts=wrong)
    for wrong in (-1, 4, "0", True, [0, 1]):
        with pytest.raises(ValueError, match="There is no rank"):
            procs.restart(wrong)
    with pytest.raises(ValueError, match="host must be a mesh of one host"):
        procs.restart(0, host="node7")
    with LocalAllocator().allocate() as threads:
        with pytest.raises(ValueError, match="threads"):
            threads.spawn_procs(max_restarts=1)
        with pytest.raises(ValueError, match="threads"):
            threads.spawn_procs().restart()
