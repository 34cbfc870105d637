"""Restarts across hosts, all of which are this one."""

import os
import queue
import signal

import pytest
import remote_kit
from remote_kit import LONG, Here, Runner

import ferrule.actor
from ferrule.actor import SupervisionError, endpoint
from ferrule.alloc import AllocationError, RemoteAllocator


def test_a_lost_hosts_ranks_move_to_the_spare_host(settings, monkeypatch):
    class Caller(Runner):
        @endpoint
        def ask(self, others, cut_off=False):
            if cut_off:
                # As on a host that cannot connect to the client.
                for place, _ in others._members:
                    place.keeper = type(place).of_process("0" * 20)
            return list(others.evaluate.call("os.getppid()").get().values())

    settings(host_timeout=5)
    faults = queue.Queue()
    monkeypatch.setattr(ferrule.actor, "unhandled_fault_hook", faults.put)
    with RemoteAllocator(Here([], [], []), workspace=remote_kit).allocate() as hosts:
        caller = hosts.slice(hosts=1).spawn_procs().spawn("caller", Caller)
        procs = hosts.slice(hosts=0).spawn_procs({"gpus": 2}, max_restarts=2)
        runners = procs.spawn("runners", Runner)
        [first] = set(caller.ask.call_one(runners).get(LONG))
        procs.restart(1).get(LONG)
        assert caller.ask.call_one(runners).get(LONG) == [first, first]

        os.kill(first, signal.SIGKILL)
        assert {faults.get(timeout=LONG).rank for _ in "12"} == {0, 1}
        [spare] = set(runners.evaluate.call("os.getppid()").get(LONG).values())
        assert spare not in (first, caller.evaluate.call_one("os.getppid()").get(LONG))
        assert caller.ask.call_one(runners).get(LONG) == [spare, spare]
        procs.restart().get(LONG)
        assert caller.ask.call_one(runners, cut_off=True).get(LONG) == [spare, spare]

        os.kill(spare, signal.SIGKILL)
        reports = [str(faults.get(timeout=LONG)) for _ in range(4)]
        assert sum("could not be restarted" in report for report in reports) == 2
        assert isinstance(runners.evaluate.call("1").exception(LONG), SupervisionError)
        with pytest.raises(AllocationError, match="no spare host"):
            procs.restart(0).get(LONG)
        procs.restart(host=hosts.slice(hosts=1)).get(LONG)
        assert len(set(caller.ask.call_one(runners).get(LONG))) == 1
