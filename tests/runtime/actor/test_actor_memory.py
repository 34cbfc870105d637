"""What a long-lived process keeps of the procs, actors and hosts that have ended."""

import gc
import os
import signal
from collections import Counter

import pytest
from actor_kit import LONG, Worker, until

from ferrule._messaging import _peers, host_table, job, open_links
from ferrule._runtime import current_runner
from ferrule.actor import Channel, SupervisionError
from ferrule.alloc import ProcessAllocator

ROUNDS = 8


def test_procs_that_were_killed_leave_no_object_behind(programs):
    """In a client of its own, so that other tests' objects do not come and go meanwhile."""
    programs.run("import test_actor_memory; test_actor_memory.churn()")


def churn():
    from ferrule import actor

    def count_objects():
        gc.collect()
        kinds = (type(thing) for thing in gc.get_objects())
        found = Counter(kind.__name__ for kind in kinds if "ferrule" in str(kind.__module__))
        return found + Counter(links=len(open_links()), watched=len(job().callbacks._callbacks))

    def call_the_dead(victim):
        assert isinstance(victim.add.call_one().exception(LONG), SupervisionError)

    def one_life():
        procs = actor.this_host().spawn_procs()
        victim, guest = procs.spawn("victim", Worker), home.spawn("guest", Worker)
        port, receiver = Channel.open()
        victim.run.call_one(lambda: (steady.add.call_one().get(), port.send(None))).get(LONG)
        receiver.recv().get(LONG)
        pid = guest.run.call_one(lambda: victim.pid.call_one().get()).get(LONG)
        os.kill(pid, signal.SIGKILL)
        procs.ended().get(LONG)
        call_the_dead(victim)
        steady.run.call_one(call_the_dead, victim).get(LONG)
        guest.stop().get(LONG)
        procs.stop().get(LONG)

    def counts():
        # Dispatch entries are dropped all at once, when there are too many.
        forget = lambda: current_runner()._dispatch_table.clear()  # noqa: E731
        steady.run.call_one(forget).get(LONG)
        return count_objects(), steady.run.call_one(count_objects).get(LONG)

    actor.unhandled_fault_hook = lambda failure: None
    home = actor.this_host().spawn_procs()
    steady = home.spawn("steady", Worker)
    one_life()
    before = counts()
    for _ in range(ROUNDS):
        one_life()

    def growth():
        return sum((now - then for then, now in zip(before, counts(), strict=True)), Counter())

    # The last life may linger in a thread's variables. What each life leaves grows by `ROUNDS`.
    until(lambda: max(growth().values(), default=0) < ROUNDS - 2)


def test_only_the_last_ended_hosts_are_remembered(monkeypatch):
    monkeypatch.setattr(_peers, "_MAX_ENDED_HOSTS", 2)
    workers, agents = [], []
    for _ in range(3):
        with ProcessAllocator().allocate() as hosts:
            workers.append(hosts.spawn_procs().spawn("worker", Worker))
            agents.append(hosts._members[0].address.node)
    table = host_table()
    assert table._ended.keys() == table._exit_reasons.keys() & agents == set(agents[1:])
    for worker, stopped in zip(workers, (False, True, True), strict=True):
        with pytest.raises(SupervisionError) as caught:
            worker.add.call_one().get(LONG)
        assert caught.value.stopped == stopped
