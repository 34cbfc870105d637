"""Hosts that run `ferrule worker`, and the faults of a network."""

import json
import os
import signal
import sys
import time

import lab_actors
import lab_client as lab
import lab_store
import pytest
from engine_suite import Engine, EngineSuite, buffers_go_straight_from_holder_to_reader

from ci.labs.network import Network, wait_until
from ci.labs.workers import PORT, make_key, start_workers
from ci.suspending import suspend
from ferrule import store
from ferrule.actor import ActorError
from ferrule.buffer import OwnerLostError, RDMABuffer

WORKERS = [f"{name}:{PORT}" for name in "abc"]


@pytest.fixture(scope="module")
def network():
    with Network(["a", "b", "c"], hidden=[lab.HERE]) as network:
        network.client.environ.update(make_key(network))
        start_workers(network)
        yield network


@pytest.fixture(scope="module")
def engine():
    return Engine("Static", (WORKERS[:2],), {}, {})


class TestStatic(EngineSuite):
    pass


@pytest.fixture
def client(network):
    """A client with a proc on each of three hosts, which count as lost after 2 s."""
    with lab.client_of(network, {"FERRULE_HOST_TIMEOUT": "2"}) as client:
        assert client.call(lab.start, "Static", WORKERS) == ["a", "b", "c"]
        yield client
        for host in (network.client, *network.hosts):
            host.mend()
    lab.wait_until_clear(network)


def procs_on(host):
    return [argv for argv in host.processes().values() if "proc" in argv]


def begin_long_call(host):
    lab.held.call = lab.probe(host).run.call_one(time.sleep, 600)


def wait_for_its_failure():
    with pytest.raises(lab.SupervisionError, match="is lost"):
        lab.held.call.get(60)
    return time.monotonic()


def test_a_lost_host_fails_its_calls_in_ten_seconds_by_default(network):
    with lab.client_of(network) as client:
        client.call(lab.start, "Static", WORKERS[:2])
        client.call(begin_long_call, 1)
        host = network.hosts[1]
        host.cut()
        cut_at = time.monotonic()
        try:
            # The last heartbeat came up to an eighth of that time before the cut.
            assert 6 < client.call(wait_for_its_failure) - cut_at < 12
            wait_until(lambda: not procs_on(host), "the host to end its procs")
        finally:
            host.mend()
        assert "rank 1 " in client.call(lab.status).partition("failed")[0]


def spawn_beside_a_spare():
    lab.allocate("Static", WORKERS)
    lab.held.procs = lab.held.hosts.slice(hosts=slice(0, 2)).spawn_procs(
        {"gpus": 1}, max_restarts=1
    )
    lab.held.probes = lab.held.procs.spawn("probes", lab_actors.Probe)
    return host_of_rank_0_as_rank_1_sees_it()


def host_of_rank_0_as_rank_1_sees_it():
    return lab.probe(1).ask.call_one(lab.probe(0)).get(120)


def test_a_cut_off_hosts_rank_moves_to_the_spare_and_status_shows_that_on_any_host(network):
    def status_on(host):
        report = json.loads(host.run(sys.executable, "-m", "ferrule", "status", "--json"))
        return [(proc["host"], proc["restarts"], proc["state"]) for proc in report["procs"]]

    a, _, c = network.hosts
    with lab.client_of(network, {"FERRULE_HOST_TIMEOUT": "3"}) as client:
        assert client.call(spawn_beside_a_spare) == "a"
        client.call(begin_long_call, 0)
        a.cut()
        try:
            client.call(wait_for_its_failure)
            assert client.call(lab.on_all, lab_actors.host) == ["c", "b"]
            assert client.call(host_of_rank_0_as_rank_1_sees_it) == "c"
            wait_until(lambda: not procs_on(a), "the lost host to end its procs")
            for host in (network.client, c):
                assert status_on(host)[1:] == [("c", 1, "running"), ("b", 0, "running")]
        finally:
            a.mend()
    lab.wait_until_clear(network)


def error_of_the_call():
    with pytest.raises(lab.SupervisionError) as raised:
        lab.held.call.get(40)
    return str(raised.value)


def test_a_death_during_a_short_cut_still_fails_the_call(network):
    """A socket with unread data ends with one reset, which TCP does not send again."""
    with lab.client_of(network, {"FERRULE_HOST_TIMEOUT": "60"}) as client:
        client.call(lab.start, "Static", WORKERS[:2])
        host = network.hosts[1]
        (pid,) = (pid for pid, argv in host.processes().items() if "proc" in argv)
        suspend(pid)
        client.call(begin_long_call, 1)
        # Long enough for the call to be acknowledged, so that it is not sent again either.
        time.sleep(1)
        host.cut()
        try:
            os.kill(pid, signal.SIGKILL)
            wait_until(lambda: not procs_on(host), "the proc to end")
            time.sleep(0.5)
        finally:
            host.mend()
        assert "SIGKILL" in client.call(error_of_the_call)
    lab.wait_until_clear(network)


def test_a_vanished_client_is_noticed_by_every_host(network, client):
    client.call(lab.on_all, lab_actors.start_daemon)
    network.client.cut()
    lab.wait_until_clear(network)


def test_a_busy_actor_is_not_taken_for_dead(client):
    assert client.call(lab.on_all, lab_actors.hold_the_gil, 5) == ["done"] * 3
    assert client.call(lab_actors.hold_the_gil, 3) == "done"
    assert client.call(lab.on_all, lab_actors.host) == ["a", "b", "c"]


def logs(rank):
    return lab.held.procs.logs(rank=rank).get(60)


def error_of_killing(host):
    with pytest.raises(lab.SupervisionError) as raised:
        lab.on_host(host, lab_actors.die)
    return str(raised.value)


def test_losing_the_state_actors_host_loses_only_the_kept_logs(network, client):
    client.call(lab.on_all, lab_actors.say, "before")
    assert client.call(logs, 1) == "before\n"
    network.hosts[0].cut()
    client.call(lab.on_host, 1, lab_actors.say, "during")
    error = client.call(error_of_killing, 2)
    assert "SIGKILL" in error and "last words" in error
    assert "is lost" in client.call(lab.loss_of, 0)
    client.call(lab.on_host, 1, lab_actors.say, "after")
    assert client.call(logs, 1) == "during\nafter\n"
    wait_until(lambda: "[lab 1] after" in client.output(), "the output")
    states = [
        line.split(": ")[1] for line in client.call(lab.status).split("\n") if line[:4] == "rank"
    ]
    assert states == ["failed", "running", "failed"]


def fill_store():
    store.initialize(mesh=lab.held.procs).get(120)
    for host in range(3):
        lab.on_host(host, lab_store.put_bytes, f"key{host}")


def read_what_is_left():
    with pytest.raises(store.VolumeLostError):
        store.get("key1").get(60)
    assert store.get("key2").get(60) == lab_store.BYTES
    store.put("key1", b"again").get(60)
    assert lab.on_host(2, lab_store.get, "key1") == b"again"


def test_a_lost_host_loses_only_its_own_volume(network, client):
    client.call(fill_store)
    network.hosts[1].cut()
    client.call(lab.loss_of, 1)
    client.call(read_what_is_left)


def hold_a_buffer():
    def offer():
        sys.kept = RDMABuffer(bytearray(b"12345678"))
        return sys.kept

    lab.start("Static", WORKERS[:1])
    lab.held.buffer = lab.on_host(0, offer)
    return read_the_buffer()


def read_the_buffer():
    memory = bytearray(8)
    lab.held.buffer.read_into(memory).get(60)
    return memory


def errors_of_a_queue(kind):
    """Four at a time, and a second for each to fail, the last would outlast its timeout."""
    buffer = lab.held.buffer
    futures = [
        buffer.drop(timeout=10) if kind == "drops" else buffer.read_into(bytearray(8), timeout=10)
        for _ in range(80)
    ]
    return [future.exception(60) for future in futures]


@pytest.mark.parametrize("kind", ["reads", "drops"])
def test_what_is_queued_for_an_owner_that_is_cut_off_fails_together(network, kind):
    with lab.client_of(network, {"FERRULE_TCP_PEER_TIMEOUT": "1"}) as client:
        assert client.call(hold_a_buffer) == b"12345678"
        network.hosts[0].cut()
        try:
            errors = client.call(errors_of_a_queue, kind)
            assert {type(error) for error in errors} == {OwnerLostError}
            assert any("its host is down" in str(error) for error in errors)
        finally:
            network.hosts[0].mend()
        if kind == "reads":
            assert client.call(read_the_buffer) == b"12345678"
    lab.wait_until_clear(network)


def use_a_store_on_the_clients_host():
    store.initialize(store_name="before").get(120)
    store.put("key", lab_store.BYTES, store_name="before").get(60)
    lab.start("Static", WORKERS[:1])
    assert lab.on_host(0, lab_store.get, "key", "before") == lab_store.BYTES
    store.initialize().get(120)
    lab.on_host(0, lab_store.put_bytes, "key")
    assert store.get("key").get(60) == lab_store.BYTES


def test_hosts_use_volumes_on_the_clients_host_whenever_those_started(network):
    with lab.client_of(network) as client:
        client.call(use_a_store_on_the_clients_host)


def test_the_clients_tcp_encrypt_reaches_every_proc_and_the_store_works_with_it(network):
    with lab.client_of(network, {"FERRULE_TCP_ENCRYPT": "1"}) as client:
        client.call(lab.start, "Static", WORKERS)
        assert client.call(lab.on_all, lab_actors.environment, "FERRULE_TCP_ENCRYPT") == ["1"] * 3
        client.call(fill_store)
        assert client.call(lab.on_host, 0, lab_store.get, "key2") == lab_store.BYTES


def error_of_asking(caller, callee):
    with pytest.raises(ActorError) as raised:
        lab.probe(caller).ask.call_one(lab.probe(callee)).get(60)
    return raised.value.exception


def test_hosts_cut_off_only_from_each_other_both_carry_on(network, client):
    network.hosts[1].cut(network.hosts[0])
    assert isinstance(client.call(error_of_asking, 1, 0), lab.SupervisionError)
    # More than an agent holds for a state actor that does not answer.
    client.call(lab.on_host, 1, lab_actors.say, ("x" * 999 + "\n") * 5000 + "the end")
    assert client.call(logs, 1).endswith("the end\n")
    wait_until(lambda: "[lab 1] the end" in client.output(), "the output")
    assert client.call(lab.on_all, lab_actors.host) == ["a", "b", "c"]


def test_hosts_that_cannot_reach_each_other_fail_the_allocation(network):
    network.hosts[1].cut(network.hosts[0])
    try:
        with lab.client_of(network, {"FERRULE_HOST_TIMEOUT": "2"}) as client:
            error = client.call(lab.failure_of, "Static", WORKERS)
    finally:
        network.hosts[1].mend()
    assert f"b:{PORT} cannot connect to a:{PORT}" in error
    lab.wait_until_clear(network)


def send_many():
    probe = lab.probe(1)
    replies = [probe.note.call_one((number, bytes(2000))) for number in range(500)]
    assert [reply.get(120) for reply in replies] == [None] * 500
    assert [number for number, _ in probe.notes.call_one().get(120)] == list(range(500))


def test_packet_loss_loses_no_message_and_no_host(network):
    with lab.client_of(network) as client:
        client.call(lab.start, "Static", WORKERS[:2])
        try:
            for host in (network.client, network.hosts[1]):
                host.lose(5)
            while not network.hosts[1].dropped() > 5:
                client.call(lab.spawn)
                client.call(send_many)
        finally:
            for host in (network.client, network.hosts[1]):
                host.mend()


def test_hosts_with_several_interfaces_advertise_one_that_works():
    with Network(["a", "b", "c"], hidden=[lab.HERE]) as network:
        a, b, c = network.hosts
        # Ahead of the one that works: a network that leads nowhere, and one that c is not on.
        for host in network.hosts:
            host.ip_commands("link del eth0")
        network.client.ip_commands("link del eth0")
        network.link("idle0", {a: "10.78.0.2"})
        network.link("idle0", {b: "10.78.0.3"})
        network.link("part0", {network.client: "10.79.0.1", a: "10.79.0.2", b: "10.79.0.3"})
        network.link("eth0", {host: host.ip for host in (network.client, a, b, c)})
        assert a.run("getent", "hosts", "a").startswith("127.0.1.1")
        with lab.client_of(network, make_key(network)) as client:
            client.call(lab.allocate, "Static", start_workers(network))
            client.call(lab.spawn, 2)
            found = client.call(lab.on_all, lab_actors.environment, "FERRULE_BUFFER_ADDRESS")
            assert found[::2] == [a.ip, b.ip, c.ip]
            client.call(buffers_go_straight_from_holder_to_reader)
            chosen = {"interface": "part0"}
            client.call(lab.start, "Static", WORKERS[:2], allocator=chosen)
            found = client.call(lab.on_all, lab_actors.environment, "FERRULE_BUFFER_ADDRESS")
            assert found == ["10.79.0.2", "10.79.0.3"]
            error = client.call(lab.failure_of, "Static", WORKERS, allocator=chosen)
            assert f"c:{PORT}: it has no interface 'part0' that is up. It has lo, eth0." in error
