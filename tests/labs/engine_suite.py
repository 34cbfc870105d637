"""What must hold on every engine. Each engine's tests subclass `EngineSuite`, and give it the
fixtures `network`, with two hosts, and `engine`.

A test's first part runs here, and calls the rest in the client, which is on a host of the lab.
"""

import os
import signal
from pathlib import Path
from typing import NamedTuple

import lab_actors
import lab_client as lab
import lab_store
import pytest
from lab_client import held

from ci.labs.network import wait_until
from ferrule import store
from ferrule.actor import ActorError, Channel, SupervisionError, get_or_spawn_controller
from ferrule.buffer import RDMABuffer


class Engine(NamedTuple):
    name: str
    args: tuple
    options: dict
    env: dict

    def allocate(self, client):
        client.call(lab.allocate, self.name, *self.args, **self.options)


def calls_reach_every_proc_in_order():
    assert held.probes.sizes == {"hosts": 2, "gpus": 2}
    for number in range(300):
        held.probes.note.broadcast(number)
    assert list(held.probes.notes.call().get(60).values()) == [list(range(300))] * 4


def a_large_message_arrives_whole():
    data = os.urandom(8 << 20)
    assert lab.on_host(1, bytes, data) == data


def an_exception_comes_back_and_the_actor_lives():
    with pytest.raises(ActorError, match="invalid literal") as raised:
        lab.on_host(1, int, "x")
    assert isinstance(raised.value.exception, ValueError)
    assert lab.on_host(1, int, "3") == 3


def actors_call_each_other_and_the_client():
    first, second = lab.probe(0), lab.probe(1)
    assert first.ask.call_one(second).get(60) == second.host.call_one().get(60)
    controller = get_or_spawn_controller("controller", lab_actors.Probe).get(60)
    assert second.ask.call_one(controller).get(60) == "client"
    port, receiver = Channel.open()
    held.probes.report_to.broadcast(port)
    assert sorted(receiver.recv().get(60) for _ in range(4)) == [0, 1, 2, 3]


def an_actor_spawns_procs_on_its_own_host():
    assert lab.probe(1).spawn_helper.call_one().get(60) == lab.probe(1).host.call_one().get(60)


def buffers_go_straight_from_holder_to_reader():
    data = os.urandom(4 << 20)
    buffer = lab.probe(0).offer.call_one(data).get(60)
    before, size = lab_actors.bytes_received(), len(data)
    digest = lab.on_host(1, lab_actors.digest_of, buffer)
    assert digest == ("tcp", lab_actors.digest(data))
    assert lab_actors.bytes_received() - before < size / 20
    neighbour = held.probes.slice(hosts=0, gpus=1)
    assert neighbour.run.call_one(lab_actors.digest_of, buffer).get(60) == ("local", digest[1])
    with RDMABuffer(bytearray(data)) as ours:
        assert lab.on_host(1, lab_actors.digest_of, ours) == digest


def a_killed_proc_is_explained():
    with held.hosts.spawn_procs() as procs:
        probes = procs.spawn("doomed", lab_actors.Probe)
        with pytest.raises(SupervisionError, match=r"(?s)SIGKILL.*last words") as raised:
            probes.slice(hosts=1).run.call_one(lab_actors.die).get(60)
        assert raised.value.signal == signal.SIGKILL
        assert [proc.state for proc in procs.status().get(60)] == ["running", "failed"]


def a_failed_start_leaves_its_logs():
    procs = held.hosts.spawn_procs(bootstrap=lab_actors.fail_to_start)
    with procs, pytest.raises(ActorError, match="the dataset"):
        procs.initialized.get(60)
    assert f"no dataset on {lab.probe(1).host.call_one().get(60)}" in procs.logs(rank=1).get(60)


def volumes_on_the_hosts_reshard_between_them():
    store.initialize(mesh=held.procs).get(120)
    before = lab_actors.bytes_received()
    lab.on_all(lab_store.put_rows, "weights")
    reads = lab.on_all(lab_store.get_columns, "weights")
    size = lab_store.whole().nbytes
    # Each reads its quarter and no more, and none of it passes through the client.
    assert reads == [size // 4] * 4
    assert lab_actors.bytes_received() - before < size / 20
    assert (store.get("weights").get(60) == lab_store.whole()).all()
    store.put_state_dict({"step": 7, "bias": lab_store.whole()[0]}, "model").get(60)
    assert lab.on_all(lab_store.step_and_sum, "model") == [(7, lab_store.whole()[0].sum())] * 4
    store.shutdown().get(60)


def logs_and_status():
    lab.on_all(lab_actors.say, "a line of output")
    assert held.procs.logs(tail=1).get(60).count("a line of output") == 4
    state_actor = held.hosts._allocation._state.address
    assert state_actor.node == held.hosts._members[0].address.node
    return [(proc.host, proc.state) for proc in held.procs.status().get(60)]


def job_key():
    from ferrule._messaging import job

    return job().secret


def places_of(key, network):
    """The command lines, environments and files of the lab that hold half of the key."""
    forms = [form for half in (key[:32], key[32:]) for form in (half, half.hex().encode())]
    pids = [pid for host in (network.client, *network.hosts) for pid in host.processes()]
    paths = [Path(f"/proc/{pid}/{name}") for pid in pids for name in ("cmdline", "environ")]
    for folder, folders, files in os.walk(network.folder):
        folders[:] = [name for name in folders if name != "site-packages"]
        paths += [Path(folder, name) for name in files]
    found = []
    for path in paths:
        try:
            content = path.read_bytes() if path.is_file() else b""
        except OSError:
            continue
        found += [path for form in forms if form in content]
    assert len(paths) > 20
    return found


SCENARIOS = [
    calls_reach_every_proc_in_order,
    a_large_message_arrives_whole,
    an_exception_comes_back_and_the_actor_lives,
    actors_call_each_other_and_the_client,
    an_actor_spawns_procs_on_its_own_host,
    buffers_go_straight_from_holder_to_reader,
    a_killed_proc_is_explained,
    a_failed_start_leaves_its_logs,
    volumes_on_the_hosts_reshard_between_them,
]


class EngineSuite:
    @pytest.fixture(scope="class")
    @classmethod
    def client(cls, network, engine):
        """A client with two procs on each host. It leaves them for its exit to stop."""
        with lab.client_of(network, engine.env) as client:
            engine.allocate(client)
            assert sorted(client.call(lab.spawn, 2)) == ["a", "a", "b", "b"]
            yield client

    @pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
    def test_actors_and_store(self, client, scenario):
        client.call(scenario)

    def test_logs_and_status_work_as_on_one_host(self, client):
        states = client.call(logs_and_status)
        assert sorted(states) == [(name, "running") for name in "aabb"]
        wait_until(lambda: "[lab 3] a line of output" in client.output(), "the output")

    def test_what_the_hosts_run_was_sent(self, client, network, engine):
        cache = f"{network.client.environ['HOME']}/.cache/ferrule/hosts"
        for runtime, dependency, module, _ in client.call(lab.on_all, lab_actors.origins):
            assert module.startswith(f"{cache}/workspace-")
            if engine.name != "Static":
                assert runtime.startswith(f"{cache}/runtime-")
                assert dependency.startswith(f"{cache}/runtime-")

    def test_the_key_is_in_no_command_line_environment_or_file(self, client, network):
        assert places_of(client.call(job_key), network) == []

    def test_exit_stops_the_actors_in_order_and_leaves_nothing(self, client, network):
        client.call(lab.on_all, lab_actors.start_daemon)
        assert len(lab.job_processes(network)) >= 10
        assert client.close() == 0
        assert all(f"[lab {rank}] cleaned up" in client.output() for rank in range(4))
        assert lab.job_processes(network) == []
        self.check_released(network)

    def test_a_killed_client_leaves_nothing(self, network, engine):
        with lab.client_of(network, {**engine.env, "FERRULE_HOST_TIMEOUT": "600"}) as client:
            engine.allocate(client)
            client.call(lab.spawn)
            client.call(lab.on_all, lab_actors.start_daemon)
            client.kill()
        lab.wait_until_clear(network)
        self.check_released(network)

    def test_a_partitioned_host_is_lost_and_the_other_carries_on(self, network, engine):
        with lab.client_of(network, {**engine.env, "FERRULE_HOST_TIMEOUT": "3"}) as client:
            engine.allocate(client)
            kept, lost = client.call(lab.spawn)
            (host,) = (host for host in network.hosts if host.name == lost)
            host.cut()
            try:
                error = client.call(lab.loss_of, 1)
                assert f"({host.ip}:" in error and "nothing was heard from it for 3 s" in error
                assert client.call(lab.on_host, 0, lab_actors.host) == kept
            finally:
                host.mend()
            client.call(lab.shutdown)
        lab.wait_until_clear(network)
        self.check_released(network)

    def check_released(self, network):
        """Waits until the engine has its hosts back."""
