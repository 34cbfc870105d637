"""Stopping delivers what was accepted, or says what it lost."""

import asyncio
import os
import signal
import subprocess
import threading
import time
import warnings

import pytest
from actor_kit import LONG, Worker, is_running, until

from ci.suspending import suspended
from ferrule._messaging._link import Link
from ferrule._runtime import _stopping
from ferrule.actor import (
    Actor,
    Channel,
    StopWarning,
    SupervisionError,
    UnreachableError,
    concurrent_endpoint,
    context,
    this_proc,
)


class SlowToClean(Worker):
    def __cleanup__(self, exc):
        time.sleep(LONG)


def test_a_cleanup_that_is_killed_is_named_with_its_line(host):
    proc = host.spawn_procs(name="trainers")
    proc.spawn("earlier", SlowToClean)
    proc.spawn("saver", SlowToClean).initialized.get(LONG)
    with pytest.warns(StopWarning) as caught:
        proc.stop(timeout=1.5).get(LONG)
    [told] = [str(warning.message) for warning in caught]
    assert "trainers (rank 0): killed after" in told
    assert "saver: busy in __cleanup__" in told and "in __cleanup__\n" in told
    assert "earlier did not get to run __cleanup__" in told


def test_a_stop_that_loses_nothing_says_nothing(host):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        proc = host.spawn_procs()
        worker = proc.spawn("worker", Worker)
        for number in range(100):
            worker.note.broadcast(number)
        assert proc.stop(timeout=LONG).get(LONG) is None


def test_a_bad_timeout_is_refused(proc, spawn):
    for mesh in proc, spawn(proc):
        with pytest.raises(ValueError, match="timeout must be"):
            mesh.stop(timeout=-1)


@pytest.mark.parametrize("to", ["port", "actor"])
def test_what_a_proc_has_sent_outlives_its_stop(host, proc, spawn, latch, to):
    port, receiver = Channel.open()
    sink = spawn(proc)
    held = sink.hold.call_one(latch)

    def flood():
        for number in range(300):
            (port.send if to == "port" else sink.note.broadcast)((number, bytes(10_000)))

    with host.spawn_procs() as sender:
        sender.spawn("sender", Worker).run.call_one(flood).get(LONG)
    latch.touch()
    held.get(LONG)
    if to == "port":
        got = [receiver.recv().get(LONG) for _ in range(300)]
    else:
        got = until(lambda: len(notes := sink.notes.call_one().get(LONG)) == 300 and notes)
    assert [number for number, _ in got] == list(range(300))


def test_what_cannot_be_delivered_is_reported(host):
    with host.spawn_procs() as frozen:
        sink = frozen.spawn("sink", Worker)
        pid = sink.pid.call_one().get(LONG)
        with suspended(pid):
            sender = host.spawn_procs()
            worker = sender.spawn("sender", Worker)
            worker.run.call_one(lambda: sink.note.broadcast(bytes(4 << 20))).get(LONG)
            with pytest.warns(StopWarning, match=r"bytes for sink \(rank 0\) were not delivered"):
                sender.stop(timeout=1.5).get(LONG)


def test_broadcasts_behind_a_stop_are_reported(proc, tmp_path):
    worker = proc.spawn("worker", Worker)
    worker.hold.broadcast(tmp_path / "latch")
    with pytest.warns(StopWarning, match="did not run 3 broadcasts"):
        stopping = worker.stop()
        for number in range(3):
            worker.note.broadcast(number)
        (tmp_path / "latch").touch()
        stopping.get(LONG)


def test_stopping_an_actor_that_never_starts_ends(host, configure, monkeypatch):
    class Stuck(Actor):
        def __init__(self, port):
            port.send(None)
            threading.Event().wait()

    port, started = Channel.open()
    proc = host.spawn_procs()
    stuck = proc.spawn("stuck", Stuck, port)
    started.recv().get(LONG)
    with pytest.raises(TimeoutError, match=r"stuck: starting in __init__(?s:.*)in __init__"):
        stuck.stop(timeout=0.1).get(LONG)
    configure(stop_timeout=0.1)
    monkeypatch.setattr(_stopping, "_INIT_PATIENCE", 0.1)
    with pytest.warns(StopWarning, match="starting in __init__"):
        stuck.stop().get(LONG)
        proc.stop().get(LONG)


@pytest.mark.parametrize("end", ["stops", "is killed"])
def test_actors_end_with_their_owner(host, proc, end):
    with host.spawn_procs() as home:
        owner = home.spawn("owner", Worker)
        helper = owner.run.call_one(lambda: proc.spawn("helper", Worker)).get(LONG)
        assert helper.add.call_one().get(LONG) == 1
        if end == "stops":
            owner.stop().get(LONG)
        else:
            os.kill(owner.pid.call_one().get(LONG), signal.SIGKILL)
            until(lambda: helper.add.call_one().exception(LONG))
        with pytest.raises(SupervisionError, match="it was stopped"):
            helper.add.call_one().get(LONG)


def test_a_daemon_with_no_environment_lives_as_long_as_its_own_proc(host):
    def start_daemon():
        line = "/bin/sleep 600 </dev/null >/dev/null 2>&1 & echo $!"
        return int(subprocess.check_output(line, shell=True, env={}, start_new_session=True))

    with host.spawn_procs() as proc:
        pid = proc.spawn("server", Worker).run.call_one(start_daemon).get(LONG)
        with host.spawn_procs() as other:
            other.initialized.get(LONG)
        assert is_running(pid)
    assert not is_running(pid)


@pytest.mark.parametrize("first", ["pass", "import ferrule.store as s; s.initialize().get()"])
def test_sigterm_to_the_client_stops_the_job_in_order(programs, first):
    client = programs.start(f"""
        {first}
        class Saver(Worker):
            def __cleanup__(self, exc):
                print("saved", self.total)
        saver = this_host().spawn_procs().spawn("saver", Saver)
        saver.add.call_one(5).get()
        print("ready", flush=True)
        Channel.open()[1].recv().get()
    """)
    assert client.stdout.readline() == "ready\n"
    client.terminate()
    assert client.communicate(timeout=LONG) == ("[procs 0] saved 5\n", "")
    assert client.returncode == -signal.SIGTERM
    assert programs.alive() == []


@pytest.mark.parametrize("where", ["in_print", "in_logging", "in_ferrule"])
def test_sigterm_inside_a_lock_still_stops_the_job_in_order(programs, where):
    client = programs.start(
        f"""
        from ferrule._messaging import _link, _safe_point
        class Saver(Worker):
            def __cleanup__(self, exc):
                print("saved", self.total)
        saver = this_host().spawn_procs().spawn("saver", Saver)
        saver.add.call_one(5).get()
        def in_print():
            # More than the pipe holds, so the signal interrupts the write.
            print("." * (1 << 20))
        def in_logging():
            import logging
            logging.basicConfig(stream=sys.stdout, format="%(message)s")
            while True:
                logging.error(".")
        def in_ferrule():
            code = "with _table.get().lock: signal.raise_signal(signal.SIGTERM)"
            exec(code, dict(vars(_link), signal=signal))
        # However slow the test is to read, that is not taken for a wait.
        _safe_point._PATIENCE = LONG
        {where}()
        print("went on", flush=True)
        """,
        env={"PYTHONUNBUFFERED": ""},
    )
    if where != "in_ferrule":
        assert os.read(client.stdout.fileno(), 1) == b"."
        client.terminate()
    out, err = client.communicate(timeout=LONG)
    assert (out.lstrip(".\n"), err) == ("[procs 0] saved 5\n", "")
    assert client.returncode == -signal.SIGTERM
    assert programs.alive() == []


def test_a_programs_own_handler_of_sigterm_is_kept(programs):
    out, _ = programs.run("""
        signal.signal(signal.SIGTERM, lambda *_: print("mine"))
        this_host()
        signal.raise_signal(signal.SIGTERM)
    """)
    assert out == "mine\n"


def test_every_wait_on_a_suspended_agent_ends(programs):
    out, _ = programs.run("""
        import ferrule
        hosts = this_host()
        procs = hosts.spawn_procs()
        worker = procs.spawn("worker", Worker)
        agent = worker.run.call_one(os.getppid).get()
        os.kill(agent, signal.SIGSTOP)
        os.waitid(os.P_PID, agent, os.WSTOPPED)
        ferrule.configure(host_timeout=1)
        for wait in procs.logs, procs.stop, lambda: hosts.spawn_procs().initialized:
            error = wait().exception()
            print(isinstance(error, SupervisionError), "host_timeout" in str(error))
        os.kill(agent, signal.SIGCONT)
        ferrule.configure(host_timeout=LONG)
        print(hosts.spawn_procs().spawn("later", Worker).add.call_one(2).get())
    """)
    assert out == "True True\n" * 3 + "2\n"


def test_every_handle_dials_a_broken_connection_again(proc, spawn, tmp_path):
    worker = spawn(proc)
    add = worker.add
    assert add.call_one().get(LONG) == 1
    [link] = worker._links()
    waiting = worker.hold.call_one(tmp_path / "go")
    link.give_up("a test broke it")
    with pytest.raises(UnreachableError, match="cannot be reached: a test broke it"):
        waiting.get(LONG)
    (tmp_path / "go").touch()
    assert add.call_one().get(LONG) == 2
    assert add.call().get(LONG).values() == [3]


def test_the_call_after_a_broken_connection_dials_again_at_once(proc, spawn, latch, monkeypatch):
    # As on a busy machine, the callback thread hears from the agent first, and then loses its core.
    heard, note = threading.Event(), Link._note_if_broken

    def note_late(link, exit_info):
        if not heard.is_set():
            heard.set()
            time.sleep(0.2)
        note(link, exit_info)

    # A link to this_proc() follows no restart, so only the agent's answer has it dialed again.
    worker = spawn(proc).run.call_one(lambda: this_proc().spawn("inner", Worker)).get(LONG)
    add = worker.add
    assert add.call_one().get(LONG) == 1
    monkeypatch.setattr(Link, "_note_if_broken", note_late)
    waiting = worker.hold.call_one(latch)
    waiting.add_done_callback(lambda _: None)
    worker._links()[0].conn.abort("a test broke it")
    assert heard.wait(LONG)
    with pytest.raises(UnreachableError):
        waiting.get(LONG)
    latch.touch()
    assert add.call_one().get(LONG) == 2


@pytest.mark.parametrize("stopped", ["actor", "proc"])
def test_a_first_broadcast_to_what_has_stopped_is_reported(host, faults, stopped):
    with host.spawn_procs() as proc:
        worker = proc.spawn("worker", Worker)
        worker.initialized.get(LONG)
        [link] = worker._links()
        (worker if stopped == "actor" else proc).stop().get(LONG)
        link.ended.get(LONG)
        worker.note.broadcast(1)
        assert "broadcast of note was not delivered" in faults.get(timeout=LONG).report()


def test_broadcasts_on_a_connection_that_breaks_are_reported(proc, spawn, faults):
    worker = spawn(proc)
    worker.note.broadcast(1)
    worker._links()[0].give_up("a test broke it")
    assert "such as of note, may have been lost" in faults.get(timeout=LONG).report()


def test_a_broken_connection_is_not_the_end_of_a_proc(host):
    with host.spawn_procs() as proc:
        proc.initialized.get(LONG)
        ended, [link] = proc.ended(), proc._controls()
        link.give_up("a test broke it")
        until(lambda: link.broken)
        assert proc.spawn("worker", Worker).add.call_one().get(LONG) == 1
        assert not ended.done()
    ended.get(LONG)


def test_a_proc_exits_only_after_its_actors_threads(host):
    def keep_thread_local():
        import atexit

        class Held:
            def __del__(self):
                time.sleep(0.02)
                print("freed")

        os.local = threading.local()
        os.local.held = Held()
        atexit.register(print, "exiting")

    with host.spawn_procs() as proc:
        proc.spawn("worker", Worker).run.call_one(keep_thread_local).get(LONG)
    assert proc.logs(rank=0).get(LONG) == "freed\nexiting\n"


@pytest.mark.parametrize("stopped", ["actor", "proc"])
def test_concurrent_broadcasts_that_a_stop_cancels_are_reported(host, stopped):
    class Generator(Actor):
        @concurrent_endpoint
        async def rollout(self):
            await asyncio.sleep(LONG)

    with host.spawn_procs() as proc:
        generator = proc.spawn("generator", Generator)
        for _ in range(3):
            generator.rollout.broadcast()
        with pytest.warns(StopWarning, match="generator.* cancelled 3 broadcasts of rollout"):
            (generator if stopped == "actor" else proc).stop(timeout=LONG).get(LONG)


def test_a_proc_that_dies_in_its_cleanup_is_reported(host):
    class OutOfMemory(Worker):
        def __cleanup__(self, exc):
            os.kill(os.getpid(), signal.SIGKILL)

    proc = host.spawn_procs()
    proc.spawn("saver", OutOfMemory).initialized.get(LONG)
    with pytest.warns(StopWarning, match="died while it was stopping: .* SIGKILL"):
        proc.stop(timeout=LONG).get(LONG)


def test_the_failed_cleanup_of_an_actors_child_reaches_whoever_stopped_that_actor(proc):
    class Saver(Worker):
        def __cleanup__(self, exc):
            raise OSError("disk full")

    owner = proc.spawn("owner", Worker)
    owner.run.call_one(lambda: proc.spawn("saver", Saver).initialized.get()).get(LONG)
    with pytest.warns(StopWarning, match="(?s)stopped what it had spawned.*disk full"):
        owner.stop().get(LONG)


def test_an_actor_that_stops_itself_says_what_it_dropped(host):
    def stop_and_send():
        me = context().actor_instance
        me.stop()
        me.mesh.note.broadcast("late")

    with host.spawn_procs() as proc:
        proc.spawn("worker", Worker).run.call_one(stop_and_send).get(LONG)
        until(lambda: "in stopping, worker did not run 1 broadcasts" in proc.logs().get(LONG))
