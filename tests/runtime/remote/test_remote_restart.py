"""Restarts, commands and the timeline across hosts, all of which are this one."""

import json
import os
import signal
import subprocess
import sys

import pytest
import remote_kit
from remote_kit import LONG, Here, Runner

from ferrule.actor import SupervisionError, endpoint
from ferrule.alloc import AllocationError, RemoteAllocator


def test_a_lost_hosts_ranks_move_to_the_spare_host(settings, faults):
    class Caller(Runner):
        @endpoint
        def ask(self, others, cut_off=False):
            if cut_off:
                # As on a host that cannot connect to the client.
                for place, _ in others._members:
                    place.keeper = type(place).of_process("0" * 20)
            return list(others.evaluate.call("os.getppid()").get().values())

    settings(host_timeout=5)
    with RemoteAllocator(Here([], [], []), workspace=remote_kit).allocate() as hosts:
        caller = hosts.slice(hosts=1).spawn_procs().spawn("caller", Caller)
        procs = hosts.slice(hosts=0).spawn_procs({"gpus": 2}, max_restarts=2)
        runners = procs.spawn("runners", Runner)
        other = hosts.slice(hosts=0).spawn_procs(max_restarts=1).spawn("other", Runner)
        other.initialized.get(LONG)
        [first] = set(caller.ask.call_one(runners).get(LONG))
        procs.restart(1).get(LONG)
        assert caller.ask.call_one(runners).get(LONG) == [first, first]

        os.kill(first, signal.SIGKILL)
        lost = [faults.get(timeout=LONG) for _ in "123"]
        told = sorted((failure.mesh_name, failure.rank) for failure in lost)
        assert told == [("other", 0), ("runners", 0), ("runners", 1)], list(map(str, lost))
        [spare] = set(runners.evaluate.call("os.getppid()").get(LONG).values())
        assert other.evaluate.call_one("os.getppid()").get(LONG) == spare
        assert spare not in (first, caller.evaluate.call_one("os.getppid()").get(LONG))
        assert caller.ask.call_one(runners).get(LONG) == [spare, spare]
        procs.restart().get(LONG)
        assert caller.ask.call_one(runners, cut_off=True).get(LONG) == [spare, spare]

        os.kill(spare, signal.SIGKILL)
        reports = iter(lambda: faults.get(timeout=LONG), None)
        given_up = (report for report in reports if "could not be restarted" in str(report))
        assert {next(given_up).rank for _ in "12"} == {0, 1}
        assert isinstance(runners.evaluate.call("1").exception(LONG), SupervisionError)
        with pytest.raises(AllocationError, match="no spare host"):
            procs.restart(0).get(LONG)
        procs.restart(host=hosts.slice(hosts=1)).get(LONG)
        assert len(set(caller.ask.call_one(runners).get(LONG))) == 1


def test_commands_and_the_timeline_cover_every_host(tmp_path):
    """The command sees only the last host's agent, as if it ran on that host."""
    source = """if True:
        import os, sys, remote_kit
        from ferrule.alloc import RemoteAllocator

        hosts = RemoteAllocator(remote_kit.Here([], [], []), workspace=remote_kit).allocate()
        runners = hosts.spawn_procs(name="far").spawn("runners", remote_kit.Runner)
        agents = runners.evaluate.call("os.getppid()").get().values()
        paused = runners.slice(hosts=0).evaluate.call_one("breakpoint() or 7")
        print(agents[2], flush=True)
        input()
        assert paused.get() == 7
    """
    beside_one_agent = """if True:
        import sys
        from ferrule.__main__ import main
        from ferrule._commands import _jobs

        found = _jobs._process
        _jobs._process = lambda pid, net: found(pid, net) if str(pid) == sys.argv[2] else None
        sys.exit(main())
    """

    def command(name, *args, typed=""):
        argv = [sys.executable, "-c", beside_one_agent, name, agent, *args]
        return subprocess.check_output(argv, input=typed, text=True, timeout=LONG)

    environ = {**os.environ, "FERRULE_TRACE": str(tmp_path / "trace.json")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    folder = os.path.dirname(remote_kit.__file__)
    with subprocess.Popen(
        [sys.executable, "-c", source], cwd=folder, env=environ, **pipes
    ) as client:
        agent = client.stdout.readline().strip()
        remote_kit.wait_until(lambda: "is paused at" in command("logs"))
        procs = json.loads(command("status", "--json"))["procs"]
        assert [proc["actors"][0]["state"] for proc in procs] == ["busy", "paused", "idle", "idle"]
        assert "resumed" in command("debug", typed="c\n")
        client.communicate("\n", timeout=LONG)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert client.returncode == 0 and len({e["pid"] for e in events if e["ph"] == "f"}) == 3
