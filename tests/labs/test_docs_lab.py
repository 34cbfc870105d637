"""The manual's commands for several hosts, typed as it gives them."""

import base64
import json
import os
import re
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
import yaml
from lab_torchrun import launch

from ci.labs import PATH
from ci.labs.network import Network, wait_until
from ci.labs.pythons import client_environ
from ci.labs.workers import PORT, make_key, start_workers
from ci.manual import PAGES, block
from ferrule_tools.conda import conda_environment

ENVIRON = {**client_environ(), "PATH": f"{os.path.dirname(sys.executable)}:{PATH}"}


@pytest.fixture
def network():
    with Network(["a", "b"]) as network:
        yield network


def share_key(network, keygen):
    network.client.run("sh", "-ec", keygen, env=ENVIRON)
    for host in network.hosts:
        shutil.copy(network.client.home / "job.key", host.home)


def wait_for_workers(network):
    for host in network.hosts:
        wait_until(partial(host.is_listening, PORT), f"the worker on {host.name}")


def test_attaching_to_workers(network):
    keygen, export, worker = block("workers.md", "ferrule worker --listen").lines
    share_key(network, keygen)
    for host in network.hosts:
        host.serve("worker", "sh", "-ec", f"{export}\n{worker}", env=ENVIRON)
    wait_for_workers(network)
    program = block("workers.md", "attach_to_workers").text
    network.client.run("sh", "-ec", f"{export}\npython -", env=ENVIRON, input=program)


def test_torchrun_on_two_hosts(network):
    keygen, export, first = block("torchrun.md", "--node-rank 0").lines
    share_key(network, keygen)
    # torch's scripts are in the environment that this one is made from.
    script = f'torchrun() {{ python -m torch.distributed.run "$@"; }}\n{export}\n{first}'
    commands = {}
    for number, host in enumerate(network.hosts):
        (host.home / "train.py").write_text(block("torchrun.md", "initialize_spmd").text)
        commands[host] = "sh", "-ec", script.replace("--node-rank 0", f"--node-rank {number}")
    out, _ = launch(commands, ENVIRON)
    # The ranks write unbuffered, so the words of their lines may mix.
    assert sorted("".join(out.replace("[0, 0, 0, 0]", "x").split())) == list("0123xxxx")


def test_the_kubernetes_manifest_with_namespaces_for_its_pods():
    service, pods = yaml.safe_load_all(block("workers.md", "StatefulSet").text)
    template, name = pods["spec"]["template"], pods["metadata"]["name"]
    assert service["spec"]["selector"] == template["metadata"]["labels"]
    assert service["metadata"]["name"] == pods["spec"]["serviceName"]
    (container,), (volume,) = template["spec"]["containers"], template["spec"]["volumes"]
    (mount,), (variable,) = container["volumeMounts"], container["env"]
    assert (mount["name"], container["readinessProbe"]["tcpSocket"]["port"]) == (
        volume["name"],
        PORT,
    )

    kubectl = conda_environment("kubectl", ["kubernetes-client"]) / "bin/kubectl"
    script = f'kubectl() {{ "{kubectl}" "$@" --dry-run=client -o json >secret.json; }}\n'
    names = [f"{name}-{n}.{service['metadata']['name']}" for n in range(pods["spec"]["replicas"])]
    with Network(names) as network:
        network.client.run("sh", "-ec", script + block("workers.md", "kubectl").text, env=ENVIRON)
        secret = json.loads((network.client.home / "secret.json").read_text())
        assert secret["metadata"]["name"] == volume["secret"]["secretName"]
        file = Path(variable["value"]).relative_to(mount["mountPath"])
        key = network.folder / file
        key.write_bytes(base64.b64decode(secret["data"][str(file)]))
        key.chmod(volume["secret"]["defaultMode"])

        env = {**ENVIRON, variable["name"]: str(key)}
        for host in network.hosts:
            host.serve("worker", *container["command"], env=env)
        (engine,) = re.findall(r"`(Static\(\[.*\))`", PAGES["workers.md"].read_text())
        program = (
            "from ferrule.alloc import RemoteAllocator, Static\n"
            f"with RemoteAllocator({engine}).allocate() as hosts:\n"
            "    print(hosts.spawn_procs().status().get())"
        )
        status = network.client.run("python", "-c", program, env=env)
        assert re.findall(r"on (\S+)\)", status) == names


EXPLAIN = """
import sys
from ferrule.actor import Actor, attach_to_workers, endpoint
from ferrule.buffer import RDMABuffer

class Owner(Actor):
    @endpoint
    def share(self):
        return RDMABuffer(b"bytes")

with attach_to_workers(sys.argv[1:]) as hosts:
    print(hosts.spawn_procs().spawn("owner", Owner).share.call_one().get().explain())
"""


def test_what_a_buffer_on_another_host_explains(network):
    workers = start_workers(network, network.hosts[:1])
    printed = network.client.run(
        "python", "-c", EXPLAIN, *workers, env={**ENVIRON, **make_key(network)}
    )
    assert block("buffers.md", "not local:").shows(printed), printed
