"""Frequent calls on one host go through shared memory, and lose nothing that a socket gave."""

import asyncio
import ctypes
import os
import random
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from actor_kit import LONG, Worker, until
from ring_kit import (
    AsyncGated,
    Gated,
    burst,
    hold_with_ring_open,
    prove_both_rings,
    rings_of,
    sent_by_ring,
    wait_until_asleep,
    warm_up,
)

from ferrule.actor import (
    ActorError,
    Channel,
    SendQueueFullError,
    SupervisionError,
    UnreachableError,
)

either_kind = pytest.mark.parametrize("kind", [Gated, AsyncGated])


@pytest.fixture
def own_proc(host):
    with host.spawn_procs() as procs:
        yield procs


@either_kind
def test_calls_and_replies_take_the_ring(proc, spawn, tmp_path, kind):
    prove_both_rings(spawn(proc, kind), tmp_path)


@either_kind
def test_order_holds_between_ring_socket_and_queue(proc, spawn, tmp_path, kind):
    actor = spawn(proc, kind)
    gate, before = hold_with_ring_open(actor, tmp_path), sent_by_ring(actor)
    values = [bytes([number % 256]) * number for number in range(1500)]
    for value in values:
        actor.note.broadcast(value)
    carried, queued = sent_by_ring(actor) - before, actor.echo._conns[0].queued
    gate.touch()
    assert 100 < carried < 500 and queued > 0
    sizes = random.Random(0).choices([0, 9, 3000, 60_000, 300_000], [200, 200, 20, 2, 1], k=3000)
    for number, size in enumerate(sizes):
        values.append((number, bytes(size)))
        actor.note.broadcast(values[-1])
        if number % 50 == 0:
            assert actor.echo.call_one(values[-1]).get(LONG) == values[-1]
    assert actor.notes.call_one().get(LONG) == values


def flood(actor, folder):
    gate, before, count = hold_with_ring_open(actor, folder), sent_by_ring(actor), 0
    with pytest.raises(SendQueueFullError):
        for count in range(10_000):
            actor.note.broadcast((count, bytes(1000)))
    assert sent_by_ring(actor) > before
    gate.touch()
    return count


def test_a_full_ring_ends_in_backpressure(host, proc, spawn, tmp_path):
    actor = spawn(proc, Gated)
    with host.spawn_procs(env={"FERRULE_SEND_QUEUE_LIMIT": "256KiB"}) as senders:
        count = senders.spawn("sender", Worker).run.call_one(flood, actor, tmp_path).get(LONG)
        until(lambda: len(actor.notes.call_one().get(LONG)) == count)
    assert [number for number, _ in actor.notes.call_one().get(LONG)] == list(range(count))


@either_kind
def test_no_wake_up_is_lost_around_the_end_of_a_spin(proc, spawn, kind):
    actor = spawn(proc, kind)
    warm_up(actor)

    def dawdle(seconds):
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            pass

    async def call(seed):
        pauses = random.Random(seed)
        for number in range(150):
            dawdle(pauses.choice([0, pauses.uniform(0, 2e-4)]))
            slow = actor.run.call_one(dawdle, pauses.uniform(0, 2e-4))
            assert await actor.echo.call_one(number) == number
            assert slow.get(LONG) is None

    def in_loop(seed):
        asyncio.run(asyncio.wait_for(call(seed), LONG))

    in_loop(0)
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(in_loop, [1, 2, 3]))


def test_a_reply_that_nobody_reads_still_runs_its_callback(proc, spawn):
    actor, got = spawn(proc, Gated), []
    warm_up(actor)
    for number in range(200):
        actor.echo.call_one(number).add_done_callback(lambda reply: got.append(reply.get()))
        burst(actor, number % 3)
    until(lambda: len(got) == 200)


def test_awaiting_in_a_tight_loop_starves_no_task(proc, spawn):
    actor, turns = spawn(proc, AsyncGated), []
    warm_up(actor)

    async def main():
        for number in range(300):
            asyncio.get_running_loop().call_soon(turns.append, number)
            await actor.echo.call_one(number)
            assert turns[-1] == number

    asyncio.run(main())


def test_a_busy_port_keeps_its_order(proc, spawn):
    port, receiver = Channel.open()
    spawn(proc).run.broadcast(lambda: [port.send(number) for number in range(3000)])
    assert [receiver.recv().get(LONG) for _ in range(3000)] == list(range(3000))


def test_more_senders_than_an_inbox_polls(proc, spawn):
    actor = spawn(proc, Gated)
    warm_up(actor)
    endpoint, link = actor.add, actor.add._links[0]
    conns = [link.job.node.connection() for _ in range(40)]
    for conn in conns:
        link.job.node.dial(conn, link.address.node, link.inbox, link.job.secret)
    payload, _ = endpoint._pack(((), {}), "nothing")
    totals = []

    def all_have_used_rings():
        tickets = [
            c.call(endpoint._head, 0, payload, None, 1 << 30) for c in conns for _ in range(40)
        ]
        totals.extend(ticket.wait(LONG)[1] for ticket in tickets)
        return sum(conn.sent_by_ring > 0 for conn in conns) > 16

    until(all_have_used_rings)
    assert len(set(totals)) == len(totals) == endpoint.call_one(0).get(LONG)
    for conn in conns:
        conn.abort("the test is over")


def send_and_die(actor, folder):
    gate, before = hold_with_ring_open(actor, folder), sent_by_ring(actor)
    for number in range(100):
        actor.note.broadcast(number)
    assert sent_by_ring(actor) == before + 100
    (folder / "gate").symlink_to(gate)
    os.kill(os.getpid(), signal.SIGKILL)


@either_kind
def test_what_a_killed_sender_left_in_its_ring_arrives(own_proc, proc, spawn, tmp_path, kind):
    actor, sender = spawn(proc, kind), own_proc.spawn("sender", Worker)
    pid = actor.pid.call_one().get(LONG)
    before = rings_of(pid)
    with pytest.raises(SupervisionError, match="SIGKILL"):
        sender.run.call_one(send_and_die, actor, tmp_path).get(LONG)
    (tmp_path / "gate").resolve().touch()
    until(lambda: rings_of(pid).keys() <= before.keys())
    assert actor.notes.call_one().get(LONG) == list(range(100))


@pytest.mark.parametrize("awaits", [False, True])
def test_replies_before_a_death_arrive_and_then_its_news(own_proc, awaits):
    actor = own_proc.spawn("doomed", Gated)
    pid = actor.pid.call_one().get(LONG)
    warm_up(actor)
    replies = [actor.add.call_one() for _ in range(100)]
    last = actor.run.call_one(os.kill, pid, signal.SIGKILL)
    with pytest.raises(SupervisionError, match="SIGKILL"):
        asyncio.run(asyncio.wait_for(last, LONG)) if awaits else last.get(LONG)
    assert [reply.get(0) for reply in replies] == list(range(1, 101))


def scribble(inodes):
    rings = rings_of(os.getpid())
    for inode in inodes:
        start, end = (int(address, 16) for address in rings[inode].split("-"))
        ctypes.memset(start, 0x7F, end - start)


def call_through_corrupt_rings(actor, neighbour, folder):
    gate = hold_with_ring_open(actor, folder)
    unread = actor.echo.call_one(1)
    # Only in the held actor's proc do they stay mapped: this one may see the damage at any time.
    neighbour.run.call_one(scribble, list(rings_of(os.getpid()))).get(LONG)
    gate.touch()
    with pytest.raises(UnreachableError):
        unread.get(LONG)
    return actor.echo.call_one(2).get(LONG)


def test_a_corrupt_ring_costs_only_its_connection(own_proc, proc, spawn, tmp_path):
    actor, sender = spawn(proc, Gated), own_proc.spawn("sender", Worker)
    retried = sender.run.call_one(call_through_corrupt_rings, actor, spawn(proc), tmp_path)
    assert retried.get(LONG) == 2
    prove_both_rings(actor, tmp_path)


@either_kind
def test_an_actor_sleeps_once_the_calls_stop(own_proc, tmp_path, kind):
    actor = own_proc.spawn("idle", kind)
    pid = actor.pid.call_one().get(LONG)
    prove_both_rings(actor, tmp_path)
    burst(actor)
    wait_until_asleep(pid)
    assert actor.echo.call_one(1).get(LONG) == 1


def test_a_wait_on_a_ring_ends_with_its_timeout_or_a_signal(programs):
    programs.run("""
        from ring_kit import *
        actor = this_host().spawn_procs().spawn("actor", Gated)
        gate = hold_with_ring_open(actor, Path.cwd())
        reply = actor.echo.call_one(1)
        for timeout in (0, 1e-5, 0.01):
            try: reply.get(timeout)
            except TimeoutError: pass
            else: sys.exit("no timeout")
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 5e-5)
            reply.get()
        except KeyboardInterrupt:
            gate.touch()
        assert reply.get() == 1
    """)


def test_only_a_busy_link_has_rings_and_they_take_no_descriptor(own_proc):
    actor = own_proc.spawn("actor", Gated)
    pid = actor.pid.call_one().get(LONG)
    for number in range(40):
        time.sleep(0.004)
        actor.echo.call_one(number).get(LONG)
    assert rings_of(pid) == {}
    descriptors = len(os.listdir(f"/proc/{pid}/fd"))
    warm_up(actor)
    rings = rings_of(pid).keys()
    assert len(rings) == 2 and rings <= rings_of(os.getpid()).keys()
    # Before its first spin, the proc opens its cgroup's files for a moment, to count its cores.
    until(lambda: len(os.listdir(f"/proc/{pid}/fd")) <= descriptors)


@pytest.mark.parametrize("where", ["caller", "actor"])
def test_the_setting_at_either_end_keeps_calls_on_the_socket(programs, where):
    env = {"FERRULE_SHARED_MEMORY_CALLS": "0" if where == "caller" else "1"}
    programs.run(
        f"""
        from ring_kit import *
        env = {{"FERRULE_SHARED_MEMORY_CALLS": "{int(where == "caller")}"}}
        actor = this_host().spawn_procs(env=env).spawn("actor", Gated)
        pid = actor.pid.call_one().get()
        on, off = (pid, os.getpid()) if "{where}" == "caller" else (os.getpid(), pid)
        until(lambda: burst(actor) or rings_of(on))
        burst(actor, 2000)
        assert sent_by_ring(actor) == actor.replies_by_ring.call_one().get() == 0
        assert rings_of(off) == {{}}
        """,
        env=env,
    )


def test_an_actor_with_no_descriptor_to_spare_stays_on_the_socket(own_proc):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    actor = own_proc.spawn("actor", Gated)
    pid, before = actor.pid.call_one().get(LONG), rings_of(os.getpid())
    actor.run.call_one(resource.setrlimit, resource.RLIMIT_NOFILE, (3, hard)).get(LONG)
    with pytest.raises(ActorError, match="Too many open files"):
        actor.run.call_one(open, os.devnull).get(LONG)
    until(lambda: burst(actor) or rings_of(os.getpid()).keys() - before.keys())
    burst(actor)
    assert sent_by_ring(actor) == 0 and rings_of(pid) == {}
    actor.run.call_one(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard)).get(LONG)


@pytest.mark.usefixtures("threads_after_fork")
def test_a_forked_child_has_rings_of_its_own_and_leaves_the_parents_alone(programs):
    programs.run("""
        from ring_kit import *
        actor = this_host().spawn_procs().spawn("actor", Gated)
        prove_both_rings(actor, Path.cwd())
        link = actor.echo._links[0]
        if not (child := os.fork()):
            assert rings_of(os.getpid()) == {} and not link.has_ended()
            prove_both_rings(actor, Path.cwd())
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        prove_both_rings(actor, Path.cwd())
    """)
