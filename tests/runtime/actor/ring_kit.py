"""Ways to make calls go through shared memory, and to see that they did, on any machine."""

import os
import time
from pathlib import Path

from actor_kit import LONG, Worker, read_proc, until

from ferrule.actor import endpoint


class Gated(Worker):
    @endpoint
    def wait_at(self, gate):
        Path(f"{gate}.reached").touch()
        until(gate.exists)

    @endpoint(explicit_response_port=True)
    def replies_by_ring(self, port):
        port.send(port._conn.sent_by_ring)


class AsyncGated(Gated):
    @endpoint
    async def echo(self, value):
        return value


def sent_by_ring(actor):
    return actor.echo._conns[0].sent_by_ring


def rings_of(pid):
    """The address range of each ring that a process maps, by its inode."""
    lines = [line.split() for line in read_proc(pid, "maps").decode().splitlines()]
    return {line[4]: line[0] for line in lines if "/memfd:ferrule-ring" in line}


def burst(actor, count=200):
    futures = [actor.echo.call_one(number) for number in range(count)]
    assert [future.get(LONG) for future in futures] == list(range(count))


def warm_up(actor):
    """Calls until the connection has a ring for each direction."""

    def was_busy():
        # Any 63 messages include one whole run of the 32 that are counted together.
        start = time.monotonic()
        burst(actor, 63)
        return time.monotonic() - start < 0.1

    # Messages that queue while the connection is being made are not counted.
    burst(actor, 1)
    until(was_busy)


def hold_with_ring_open(actor, folder):
    """Returns a file that the actor is waiting for, while its ring from this process is open."""

    def attempt():
        first, second = folder / os.urandom(8).hex(), folder / os.urandom(8).hex()
        warm_up(actor)
        actor.wait_at.broadcast(first)
        until(Path(f"{first}.reached").exists)
        # An actor that reads two messages at once opens their ring, even if it never spins.
        actor.echo.broadcast(None)
        actor.wait_at.broadcast(second)
        first.touch()
        until(Path(f"{second}.reached").exists)
        before = sent_by_ring(actor)
        actor.echo.broadcast(None)
        return second if sent_by_ring(actor) > before else second.touch()

    return until(attempt)


def prove_both_rings(actor, folder):
    """Returns once a call and a reply have each gone through shared memory."""
    gate, before = hold_with_ring_open(actor, folder), sent_by_ring(actor)
    replies = actor.replies_by_ring.call_one()
    assert sent_by_ring(actor) == before + 1
    gate.touch()

    def reply_took_ring():
        # A caller that does not sleep on its socket leaves its ring open for some milliseconds.
        reply = actor.replies_by_ring.call_one()
        until(reply.done)
        return reply.get() > replies.get(LONG)

    until(reply_took_ring)


def wait_until_asleep(pid):
    """Until no thread of the process has run for a while."""

    def activity():
        threads = os.listdir(f"/proc/{pid}/task")
        stats = [read_proc(pid, f"task/{thread}/stat") for thread in threads]
        states = [stat.rpartition(b")")[2].split()[:1] for stat in stats]
        return states, [read_proc(pid, f"task/{thread}/schedstat") for thread in threads]

    def is_still():
        before = activity()
        time.sleep(0.2)
        return [b"R"] not in before[0] and activity() == before

    until(is_still)
