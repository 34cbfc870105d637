"""A mesh's large arguments, counted at each host's network interface."""

import os
from pathlib import Path

import lab_actors
import lab_client as lab
import pytest

from ci.labs.network import Network, wait_until
from ci.labs.workers import PORT, make_key, start_workers

SIZE, PROCS = 4 << 20, 3
WORKERS = [f"{name}:{PORT}" for name in "abc"]


@pytest.fixture(scope="module")
def network():
    with Network(["a", "b", "c"], hidden=[lab.HERE]) as network:
        network.client.environ.update(make_key(network))
        start_workers(network)
        yield network


@pytest.fixture(scope="module")
def client(network):
    with lab.client_of(network) as client:
        client.call(lab.allocate, "Static", WORKERS)
        client.call(lab.spawn, PROCS)
        yield client


def received(network):
    def of(host):
        lines = Path(f"/proc/{host.pid}/net/dev").read_text().splitlines()
        return next(int(line.split(":")[1].split()[0]) for line in lines if "eth0:" in line)

    return [of(host) for host in network.hosts]


def send_by(way):
    data, probes = os.urandom(SIZE), lab.held.probes
    expected = lab_actors.digest(data)
    if way == "call":
        found = probes.run.call(lab_actors.digest, data).get(120).values()
    elif way == "stream":
        found = [reply.get(120) for reply in probes.run.stream(lab_actors.digest, data)]
    elif way == "broadcast":
        probes.note.broadcast(data)
        found = probes.digest.call().get(120).values()
    elif way == "spawn":
        found = lab.held.procs.spawn("more", lab_actors.Probe, data).digest.call().get(120).values()
    elif way == "a call on a":
        sender = lab.held.procs.slice(hosts=0, gpus=0).spawn("sender", lab_actors.Probe)
        *found, expected = sender.run.call_one(lab_actors.send_random, probes, SIZE).get(120)
    else:
        singles = [probes.slice(hosts=h, gpus=g) for h in range(3) for g in range(PROCS)]
        found = [one.run.call_one(lab_actors.digest, data).get(120) for one in singles]
    assert list(found) == [expected] * 3 * PROCS


@pytest.mark.parametrize(
    ("way", "copies"),
    [
        ("call", [1, 1, 1]),
        ("stream", [1, 1, 1]),
        ("broadcast", [1, 1, 1]),
        ("spawn", [1, 1, 1]),
        ("a call on a", [0, 1, 1]),
        ("call_one to each", [PROCS] * 3),
    ],
)
def test_they_cross_the_network_once_for_each_host(network, client, way, copies):
    rounds = []
    for _ in range(3):
        before = received(network)
        client.call(send_by, way)
        rounds.append([now - then for now, then in zip(received(network), before, strict=True)])
    # The least, since on a busy machine TCP now and then sends a whole window again.
    seen = [min(counts) / SIZE for counts in zip(*rounds, strict=True)]
    assert seen == pytest.approx(copies, rel=0.2, abs=0.2)


def shared_files(host):
    folders = [Path(f"/proc/{pid}/fd") for pid in host.processes()]
    links = [os.path.realpath(path) for folder in folders for path in folder.glob("*")]
    return [link for link in links if "ferrule-arguments" in link]


def call_and_do_not_wait():
    lab.held.call = lab.held.probes.run.call(len, bytes(SIZE))


def result_of_the_call():
    return set(lab.held.call.get(120).values())


def test_a_short_cut_only_delays_them(network, client):
    host = network.hosts[1]
    host.cut()
    try:
        client.call(call_and_do_not_wait)
    finally:
        host.mend()
    assert client.call(result_of_the_call) == {SIZE}
    wait_until(lambda: not any(map(shared_files, network.hosts)), "the memory to be freed")
