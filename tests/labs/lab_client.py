"""What the labs' clients have in common. These functions run on the client's host."""

from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import lab_actors
import pytest

import ferrule.alloc
from ci.labs.client import Client
from ci.labs.network import Network, wait_until
from ci.labs.pythons import client_packages
from ferrule.actor import SupervisionError
from ferrule.alloc import AllocationError, RemoteAllocator

HERE = Path(__file__).parent
#: The hosts, procs and actors that this client holds between calls.
held = SimpleNamespace()


@contextmanager
def bare_network(names):
    """Hosts that see neither the client's Ferrule nor the tests."""
    with Network(names, hidden=[*client_packages(), HERE]) as network:
        yield network


def client_of(network, env=(), **options):
    return Client(network.client, [HERE], dict(env), **options)


def allocate(engine, *args, allocator=(), **options):
    initializer = getattr(ferrule.alloc, engine)(*args, **options)
    workspace = [HERE / "lab_actors.py", HERE / "lab_store.py"]
    held.hosts = RemoteAllocator(initializer, workspace, **dict(allocator)).allocate()


def spawn(each=1):
    """Returns the host of each proc."""
    held.procs = held.hosts.spawn_procs({"gpus": each}, name="lab")
    held.probes = held.procs.spawn("probes", lab_actors.Probe)
    return list(held.probes.host.call().get(120).values())


def start(engine, *args, **options):
    allocate(engine, *args, **options)
    return spawn()


def failure_of(engine, *args, **options):
    allocate(engine, *args, **options)
    with pytest.raises(AllocationError) as raised:
        held.hosts.initialized.get(120)
    return str(raised.value)


def probe(host):
    return held.probes.slice(hosts=host, gpus=0)


def on_all(function, *args):
    return list(held.probes.run.call(function, *args).get(120).values())


def on_host(host, function, *args):
    return probe(host).run.call_one(function, *args).get(120)


def loss_of(host):
    with pytest.raises(SupervisionError) as raised:
        probe(host).host.call_one().get(60)
    return str(raised.value)


def status():
    return repr(held.procs.status().get(60))


def shutdown():
    held.hosts.shutdown().get(60)


def job_processes(network):
    """Agents, procs and what the tests had them start. This runs outside the lab."""
    signs = ("r.readline()", "_boot.py", "86400")
    lines = [" ".join(argv) for host in network.hosts for argv in host.processes().values()]
    return [line for line in lines if any(sign in line for sign in signs)]


def wait_until_clear(network):
    wait_until(lambda: not job_processes(network), "the job's processes to end")
