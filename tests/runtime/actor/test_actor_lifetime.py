"""No orphans and no litter, however things end."""

import ctypes
import errno
import gc
import os
import signal
import sys
import threading

import pytest
from actor_kit import LONG, Worker, is_running, read_proc, until

from ferrule._messaging._link import _FromAgent
from ferrule._runtime import current_runner
from ferrule.actor import Actor, SupervisionError, endpoint, this_host
from ferrule.alloc import AllocationError, ProcessAllocator

#: Two procs, each with a daemon in a session of its own, and each busy for good.
BUSY_JOB = """
    def daemon():
        import subprocess
        subprocess.Popen(["sleep", "1000"], start_new_session=True)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    procs = this_host().spawn_procs({"n": 2})
    workers = procs.spawn("workers", Worker)
    workers.run.call(daemon).get()
    call = workers.run.call(time.sleep, 1000)
    print(this_proc().id, *(procs.slice(n=n).id for n in range(2)), flush=True)
"""


def test_ctrl_c_during_a_call(programs):
    environ = {"FERRULE_STOP_TIMEOUT": str(10 * LONG)}
    source = "    signal.signal(signal.SIGINT, signal.default_int_handler)" + BUSY_JOB
    client = programs.start(source + "    call.get()", env=environ, start_new_session=True)
    assert client.stdout.readline()
    os.killpg(client.pid, signal.SIGINT)
    _, err = client.communicate(timeout=LONG)
    assert client.returncode == -signal.SIGINT
    assert (err.count("KeyboardInterrupt"), err.count("Traceback")) == (1, 1)
    assert err.partition("ferrule:0: StopWarning")[0].endswith("KeyboardInterrupt\n")
    assert programs.alive() == []


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["SIGKILL", "SIGTERM"])
def test_a_killed_client_leaves_nothing(programs, tmp_path, how):
    environ = dict.fromkeys(["TMPDIR", "HOME", "XDG_RUNTIME_DIR"], str(tmp_path))
    client = programs.start(BUSY_JOB + "    call.get()", env=environ)
    names = client.stdout.readline().split()
    assert len(programs.alive()) == 6
    assert all(name.encode() in read_proc("net", "unix") for name in names)
    for pid in programs.alive():
        maps = read_proc(pid, "maps")
        assert b"/dev/shm" not in maps and b"/SYSV" not in maps
    client.send_signal(how)
    client.communicate(timeout=LONG)
    until(lambda: not programs.alive())
    until(lambda: not any(name.encode() in read_proc("net", "unix") for name in names))
    assert list(tmp_path.iterdir()) == []


def test_a_client_killed_while_its_procs_start_leaves_nothing(programs):
    client = programs.start("""
        this_host().spawn_procs({"n": 3})
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    client.communicate(timeout=LONG)
    assert client.returncode == -signal.SIGKILL
    until(lambda: not programs.alive())


@pytest.mark.usefixtures("threads_after_fork")
def test_a_forked_child_of_the_client_can_call_and_keeps_no_proc_alive(programs):
    client = programs.start("""
        worker = this_host().spawn_procs().spawn("worker", Worker)
        pid, pending = worker.pid.call_one().get(), worker.add.call_one()
        if os.fork() == 0:
            try:
                pending.get()
            except ValueError as error:
                print(worker.add.call_one().get(), pid, error, flush=True)
            os.kill(os.getppid(), signal.SIGKILL)
            sys.stdin.read()
        time.sleep(1000)
    """)
    total, pid, error = client.stdout.readline().split(maxsplit=2)
    assert total == "2"
    assert "forked" in error
    until(lambda: not is_running(int(pid)))
    for left in programs.alive():
        os.kill(left, signal.SIGKILL)
    client.communicate(timeout=LONG)


def test_a_forked_child_takes_no_value_from_its_parents_channel(programs):
    out, _ = programs.run("""
        port, receiver = Channel.open()
        port.send("the parent's")
        if os.fork() == 0:
            try:
                receiver.recv().get(LONG)
            except ValueError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        print(receiver.recv().get(LONG))
    """)
    assert "forked" in out
    assert out.endswith("\nthe parent's\n")


def test_an_uncaught_exception_stops_the_procs(programs):
    environ = {"FERRULE_STOP_TIMEOUT": "0.05"}
    _, err = programs.run(BUSY_JOB + "    raise OSError('mine')", status=1, env=environ)
    assert "OSError: mine" in err


def test_stop_ends_an_actor_that_ignores_sigterm_and_its_children(host, configure, faults):
    def start_children():
        import subprocess

        command = ["sleep", "1000"]
        daemon = subprocess.Popen(command, start_new_session=True, env=environ)
        return os.getpid(), subprocess.Popen(command).pid, daemon.pid

    # PR_GET_CHILD_SUBREAPER. Without it, a daemon is known only by its environment.
    can_adopt = ctypes.CDLL(None).prctl(37, ctypes.byref(ctypes.c_int()), 0, 0, 0) == 0
    environ = {"PATH": os.defpath} if can_adopt else None
    configure(stop_timeout=0.1)
    proc = host.spawn_procs(bootstrap=lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN))
    worker = proc.spawn("worker", Worker)
    pids = worker.run.call_one(start_children).get(LONG)
    held = worker.hold.call_one("/no/such/file")
    proc.stop().get(LONG)
    assert [pid for pid in pids if is_running(pid)] == []
    with pytest.raises(SupervisionError, match="stopped"):
        held.get(LONG)
    proc.stop().get(LONG)
    assert faults.empty()


REFUSING_PYTHON = f"""#!/bin/sh
[ "$3" = agent ] || exec "{sys.executable}" "$@"
exec "{sys.executable}" -c '
import os, runpy, sys
from ferrule._native import channel
channel.adopt_orphans = lambda: os.close(-1)
sys.argv = sys.argv[2:]
runpy.run_path(sys.argv[0], run_name="__main__")' "$@"
"""


@pytest.mark.parametrize("adoption", ["allowed", "refused"])
def test_stopping_a_slice_leaves_the_rest_and_its_daemons(tmp_path, adoption):
    def start_daemon():
        import subprocess

        script = "sleep 1000 >/dev/null 2>&1 & echo $!"
        return int(subprocess.check_output(["sh", "-c", script], start_new_session=True))

    python = tmp_path / "python"
    python.write_text(REFUSING_PYTHON)
    python.chmod(0o755)
    with ProcessAllocator(python if adoption == "refused" else None).allocate() as hosts:
        procs = hosts.spawn_procs({"n": 2})
        workers = procs.spawn("workers", Worker)
        daemons = workers.run.call(start_daemon).get(LONG).values()
        procs.slice(n=0).stop().get(LONG)
        assert [is_running(pid) for pid in daemons] == [False, True]
        assert workers.slice(n=1).add.call_one().get(LONG) == 1
    assert not is_running(daemons[1])


def test_procs_die_with_their_agent_and_the_client_can_start_again(programs):
    out, _ = programs.run("""
        worker = this_host().spawn_procs().spawn("worker", Worker)
        pid, agent = worker.run.call_one(lambda: (os.getpid(), os.getppid())).get()
        os.kill(agent, signal.SIGKILL)
        until(lambda: not is_running(pid))
        try:
            worker.add.call_one().get()
        except SupervisionError as error:
            print(error)
        print(this_host().spawn_procs().spawn("worker", Worker).add.call_one().get())
    """)
    assert "ended with its agent" in out
    assert "SIGKILL" in out
    assert out.endswith("\n1\n")


def test_shutdown_ends_the_agent_and_every_proc(faults):
    hosts = ProcessAllocator().allocate()
    worker = hosts.spawn_procs().spawn("worker", Worker)
    pids = worker.run.call_one(lambda: (os.getpid(), os.getppid())).get(LONG)
    hosts.shutdown().get(LONG)
    assert [pid for pid in pids if os.path.exists(f"/proc/{pid}")] == []
    with pytest.raises(SupervisionError) as caught:
        worker.add.call_one().get(LONG)
    assert caught.value.stopped
    assert faults.empty()
    with pytest.raises(SupervisionError, match="shut down"):
        hosts.spawn_procs().initialized.get(LONG)


def test_a_proc_whose_agent_is_shut_down_before_it_answers_has_not_failed():
    hosts = ProcessAllocator().allocate()
    [agent] = hosts._allocation._agents
    hosts.shutdown().get(LONG)
    exit_info = _FromAgent(agent.ask("exit_info", "a proc", ""), lambda _: None).get(LONG)
    assert (exit_info.reason, exit_info.stopped) == ("its hosts were shut down", True)


def test_async_with_and_shutdown_context(programs):
    out, err = programs.run("""
        import asyncio
        from ferrule.alloc import ProcessAllocator
        async def main():
            first = this_host().spawn_procs()
            async with first.host_mesh.spawn_procs() as second:
                inner = await second.spawn("worker", Worker).pid.call_one()
            async with ProcessAllocator().allocate() as hosts:
                other = await hosts.spawn_procs().spawn("worker", Worker).pid.call_one()
            pids = inner, other, await first.spawn("worker", Worker).pid.call_one()
            print(*map(is_running, pids))
            await shutdown_context()
            print(*map(is_running, pids))
        asyncio.run(main())
    """)
    assert (out, err) == ("False False True\nFalse False False\n", "")


def test_an_interpreter_that_cannot_run_is_named(tmp_path):
    with pytest.raises(AllocationError, match="no such program"):
        ProcessAllocator(python=tmp_path / "absent").allocate()
    broken = tmp_path / "python"
    broken.write_text("#!/bin/sh\necho cannot find libpython >&2\nexit 127\n")
    broken.chmod(0o755)
    with ProcessAllocator(python=broken).allocate() as hosts:
        worker = hosts.spawn_procs().spawn("worker", Worker)
        with pytest.raises(SupervisionError, match=r"(?s)status 127.*cannot find libpython"):
            worker.add.call_one().get(LONG)


def test_descriptors_and_threads_return_to_where_they_began(host, proc):
    def count():
        gc.collect()
        return len(os.listdir("/proc/self/fd")), threading.active_count()

    def cycle():
        with host.spawn_procs() as other:
            other.spawn("worker", Worker).add.call_one().get(LONG)
        for _ in range(10):
            worker = proc.spawn("worker", Worker)
            worker.add.call_one().get(LONG)
            worker.stop().get(LONG)

    def within(now, before):
        return now[0] <= before[0] and now[1] <= before[1]

    watcher = proc.spawn("watcher", Worker)
    host.spawn_procs().stop().get(LONG)
    there, here = watcher.run.call_one(count).get(LONG), count()
    cycle()
    until(lambda: within(count(), here))
    until(lambda: within(watcher.run.call_one(count).get(LONG), there))
    watcher.stop().get(LONG)


def test_an_actor_forgets_the_procs_that_it_spawned_and_the_callers_that_have_gone(proc, spawn):
    def churn():
        runner = current_runner()
        kept, gone = this_host().spawn_procs(), this_host().spawn_procs({"n": 2})
        gone.stop().get()
        until(lambda: runner._child_stops == {kept.stop})
        return len(runner._dispatch_table)

    worker = spawn(proc)
    # Each head gets a dispatch entry, and a new extent changes the head as a new sender does.
    for number in range(400):
        worker.flatten(f"dimension{number}").note.broadcast(number)
    assert worker.run.call_one(churn).get(LONG) < 200


@pytest.mark.parametrize("end", ["answered", "stopped"])
def test_a_response_port_that_was_passed_on_in_vain_keeps_no_thread(host, end):
    class Desk(Actor):
        @endpoint(explicit_response_port=True)
        def ask(self, port, other):
            other.note.call_one([port, lambda: port]).get()
            if end == "answered":
                port.send(None)

    def relays():
        return [thread.name for thread in threading.enumerate()].count("ferrule-port")

    with host.spawn_procs() as proc:
        desk, other = proc.spawn("desk", Desk), proc.spawn("other", Worker)
        asked = desk.ask.call_one(other)
        if end == "stopped":
            desk.stop().get(LONG)
        assert isinstance(asked.exception(LONG), SupervisionError) == (end == "stopped")
        until(lambda: other.run.call_one(relays).get(LONG) == 0)


def test_a_proc_that_reads_the_clients_terminal_is_not_suspended(programs):
    source = """
        os.close(os.open(os.ttyname(0), os.O_RDWR))
        os.close(os.open("/dev/tty", os.O_RDWR))
        worker = this_host().spawn_procs().spawn("worker", Worker)
        print(repr(worker.run.call_one(lambda: open("/dev/tty").read(1)).exception().exception))
    """
    ours, theirs = os.openpty()
    try:
        out, _ = programs.run(source, stdin=theirs, start_new_session=True)
    finally:
        os.close(ours)
        os.close(theirs)
    assert out.startswith(f"OSError({errno.ENXIO},")
