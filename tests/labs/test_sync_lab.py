"""Jobs on other hosts subscribe to one store. Bytes are counted at the network interfaces."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from ci.labs import readers as on_host
from ci.labs.client import Client
from ci.labs.network import Network, wait_until
from ci.labs.readers import limit_rate, on_each, traffic
from ci.labs.workers import make_key

MEBIBYTES, HOSTS = 16, 5
SIZE = MEBIBYTES << 20
CHANGES = int(SIZE / 2 * 0.02)


class Lab:
    def __init__(self, network, stack):
        self.network, self.hosts, self._stack = network, network.hosts, stack
        self._environ = make_key(network) | {"FERRULE_STORE_PEER_TIMEOUT": "4"}
        self.trainer = self.start(network.client)
        self.address = self.trainer.call(on_host.serve)
        self.trainer.call(on_host.make_weights, MEBIBYTES)
        self.digest = self.trainer.call(on_host.step, 0)
        # The first host has two readers.
        self.readers = [self.start(host) for host in (*self.hosts, self.hosts[0])]
        on_each(self.readers, on_host.subscribe, self.address)

    def start(self, host):
        return self._stack.enter_context(Client(host, env=self._environ))

    def step(self, share):
        self.digest = self.trainer.call(on_host.step, share)

    def pull(self, readers):
        """What the store's host sent, and what each other host received and sent."""
        everyone = self.network.client, *self.hosts
        before = [traffic(host) for host in everyone]
        on_each(readers, on_host.pull)
        after = [traffic(host) for host in everyone]
        assert on_each(readers, on_host.held_digest) == [self.digest] * len(readers)
        moved = [(b[0] - a[0], b[1] - a[1]) for a, b in zip(before, after, strict=True)]
        return moved[0][1], [each[0] for each in moved[1:]], [each[1] for each in moved[1:]]


@pytest.fixture(scope="module")
def lab():
    with Network([f"r{n}" for n in range(HOSTS)]) as network, ExitStack() as stack:
        yield Lab(network, stack)


def test_the_source_sends_one_copy_and_each_host_takes_one(lab):
    source, received, sent = lab.pull(lab.readers)
    assert source < 2.1 * SIZE and max(sent) < 3.1 * SIZE
    assert all(SIZE < count < 1.1 * SIZE for count in received)
    lab.step(0.02)
    source, received, sent = lab.pull(lab.readers)
    assert max(received) < 2 * CHANGES
    assert source < 2 * max(received) and max(sent) < 3 * max(received)


@pytest.mark.parametrize("fault", ["cut", "kill"])
def test_a_host_that_fails_while_others_fetch_from_it_delays_none_for_long(lab, fault):
    first = 1 if fault == "cut" else 2
    victim, others = lab.hosts[first], [r for n, r in enumerate(lab.readers) if n not in (1, first)]
    lab.step(1)
    limit_rate(victim, "8mbit")
    lab.readers[first].call(on_host.pull)
    before = traffic(victim)[1]
    with ThreadPoolExecutor(1) as thread:
        pulling = thread.submit(on_each, others, on_host.pull)
        wait_until(lambda: traffic(victim)[1] > before + (1 << 19), "the host to serve another")
        if fault == "cut":
            victim.cut()
        else:
            victim.close()
        pulling.result(60)
    assert on_each(others, on_host.held_digest) == [lab.digest] * len(others)
    lab.readers[first].kill(signal.SIGKILL)


def test_a_late_host_catches_up_from_the_others(lab):
    lab.step(0.02)
    on_each(lab.readers[3:5], on_host.pull)
    lab.hosts[1].mend()
    wait_until(lambda: "relay" not in str(lab.hosts[1].processes()), "the old relay to end")
    late = lab.start(lab.hosts[1])
    late.call(on_host.subscribe, lab.address)
    before = traffic(lab.network.client)[1]
    assert late.call(on_host.pull)[1] >= SIZE and late.call(on_host.held_digest) == lab.digest
    assert traffic(lab.network.client)[1] - before < SIZE / 10
