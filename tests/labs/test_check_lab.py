"""`ferrule check` between hosts, and what it and a job say of a firewall."""

import json
import subprocess
import sys
from functools import partial

import lab_client as lab
import pytest

from ci.labs import require
from ci.labs.network import Network, wait_until
from ci.labs.pythons import client_environ
from ci.labs.workers import PORT, make_key
from ferrule import store
from ferrule.actor import ActorError
from ferrule.buffer import OwnerLostError, RDMABuffer

WORKERS = [f"{name}:{PORT}" for name in "ab"]
NEW = 'iifname "eth0" tcp flags syn / syn,ack'
REJECT = "reject with tcp reset"


@pytest.fixture(scope="module")
def hosts():
    with Network(["a", "b"]) as network:
        network.client.environ.update(make_key(network))
        # It spares each check the seconds that the real one takes to import.
        (network.folder / "torch.py").write_text("raise OSError('not here')")
        command = sys.executable, "-m", "ferrule", "worker", "--listen", f":{PORT}"
        for host in network.hosts:
            host.serve("worker", *command, env=client_environ(network.folder) | make_key(network))
        for host in network.hosts:
            wait_until(partial(host.is_listening, PORT), f"the worker on {host.name}")
        yield network


@pytest.fixture
def network(hosts):
    yield hosts
    for host in (hosts.client, *hosts.hosts):
        host.mend()


def firewall(host, rule):
    chain = "add chain inet wall input { type filter hook input priority 0; }"
    rules = f"add table inet wall\n{chain}\nadd rule inet wall input {rule}\n"
    host.run(require("nft", "nftables"), "-f", "-", input=rules)


def check(network, *options, workers=WORKERS, **variables):
    command = "-m", "ferrule", "check", "--size=1000", f"--workers={','.join(workers)}", *options
    env = {**client_environ(network.folder), **variables}
    process = network.client.start(sys.executable, *command, env=env, stdout=subprocess.PIPE)
    printed = process.communicate()[0].decode()
    return process.returncode, json.loads(printed) if "--json" in options else printed


def blocked(report):
    return {(p["kind"], p["source"], p["target"]): p["reason"] for p in report["blocked"]}


def measured(report):
    return [pair["reader"] + pair["owner"] for pair in report["pairs"] if pair["chosen"]]


def test_an_open_network_passes_in_both_directions(network):
    status, report = check(network, "--json")
    assert (status, report["paths"], report["blocked"], report["store"]) == (0, 12, [], "ok")
    assert measured(report) == ["aa", "bb", "ab", "ba"]
    found = [(host["address"], host["variables"]) for host in report["hosts"]]
    assert found == [(host.ip, {}) for host in network.hosts]


def test_each_blocked_path_is_named_and_no_other(network):
    a, b = network.hosts
    firewall(a, f"{NEW} ip saddr {b.ip} tcp dport != {PORT} {REJECT}")
    firewall(b, f"{NEW} ip saddr {a.ip} tcp dport {PORT} {REJECT}")
    firewall(network.client, f"{NEW} ip saddr {a.ip} {REJECT}")
    status, report = check(network, "--json")
    reasons = blocked(report)
    assert (status, report["ok"], measured(report)) == (1, False, ["aa", "bb", "ab"])
    assert set(reasons) == {
        ("buffers", "b", "a"),
        ("messages", "a", "b"),
        ("messages", "a", "the client"),
        ("buffers", "a", "the client"),
    }
    for reason in reasons.values():
        assert "Connection refused" in reason and "firewall" in reason and "gone" not in reason
    assert "FERRULE_BUFFER_PORTS" in reasons["buffers", "b", "a"]
    assert f"{b.ip}:{PORT}" in reasons["messages", "a", "b"]


def test_silence_and_lost_large_packets_are_told_apart(network):
    a, b = network.hosts
    firewall(a, f"{NEW} ip saddr {b.ip} tcp dport 20000-20009 drop")
    firewall(a, f"ip saddr {b.ip} tcp sport 20000-20009 meta length gt 1400 drop")
    status, printed = check(network, "--timeout=3", FERRULE_BUFFER_PORTS="20000-20009")
    lines = printed.splitlines()
    [silent] = [line for line in lines if line.startswith("FAILED: buffers from b to a: ")]
    [large] = [line for line in lines if line.startswith("FAILED: buffers from a to b: ")]
    assert "(no answer in 3 s)" in silent and "takes connections" in large and "MTU" in large
    assert (status, lines[-1]) == (1, "FAILED: 2 of 12 paths")


def test_the_good_host_is_reported_beside_one_that_does_not_start(network):
    status, report = check(network, "--json", workers=[WORKERS[0], "b:1"], FERRULE_HOST_TIMEOUT="3")
    [error] = report["errors"]
    assert (status, report["ok"], report["client"]["name"]) == (1, False, "client")
    assert "b:1: " in error and "Is `ferrule worker` running there?" in error
    assert ([host["name"] for host in report["hosts"]], measured(report)) == (["a"], ["aa"])


def errors_of_a_job():
    def offer():
        sys.kept = RDMABuffer(bytearray(8))
        return sys.kept

    lab.start("Static", WORKERS[:1])
    with pytest.raises(OwnerLostError) as read:
        lab.on_host(0, offer).read_into(bytearray(8)).get(60)
    with pytest.raises(ActorError) as put:
        lab.on_host(0, lambda: store.put("key", 1).get())
    return str(read.value), str(put.value.exception)


def test_a_job_does_not_take_a_blocked_port_for_a_dead_process(network):
    firewall(network.hosts[0], f"{NEW} tcp dport != {PORT} {REJECT}")
    firewall(network.client, f"{NEW} {REJECT}")
    with lab.client_of(network) as client:
        read, put = client.call(errors_of_a_job)
    assert "cannot be reached: no connection could be made. Either its process has ended" in read
    assert "a firewall blocks that port" in read and "FERRULE_BUFFER_PORTS" in read
    assert "The client did not answer" in put and "a firewall blocks that port" in put
    assert "is gone" not in put and "shutdown()" not in put
