"""Hosts behind a real sshd."""

import os
import shutil
import sys

import lab_actors
import lab_client as lab
import lab_store
import pytest
from engine_suite import Engine, EngineSuite
from lab_docs import run_program

from ci.labs.pythons import client_packages, conda_python, host_python
from ci.labs.sshd import start_sshd
from ci.manual import block
from ferrule import store
from ferrule.actor import ActorError


@pytest.fixture(scope="module")
def network():
    with lab.bare_network(["a", "b"]) as network:
        start_sshd(network)
        yield network


@pytest.fixture(scope="module")
def python(network):
    return str(host_python(network.folder / "python"))


@pytest.fixture(scope="module")
def engine(python):
    return Engine("SSH", (["a", "root@b"],), {"python": python}, {})


@pytest.fixture(scope="module")
def client(network):
    with lab.client_of(network) as client:
        yield client


def test_the_hosts_have_no_ferrule_and_cannot_see_the_clients(network, python):
    for host in network.hosts:
        for package in client_packages():
            assert host.run("ls", "-A", package) == ""
            with pytest.raises(RuntimeError, match="ModuleNotFoundError"):
                host.run(python, "-c", f"import {package.name}")


class TestSSH(EngineSuite):
    pass


def tensors_cross_hosts():
    import torch

    store.initialize(mesh=lab.held.procs).get(120)
    origin, _ = lab.on_all(lab_store.put_tensor, "tensor")
    assert lab.on_host(1, lab_store.get_tensor, "tensor.0").equal(torch.arange(6.0).bfloat16())
    store.shutdown().get(60)
    return origin


def test_the_hosts_own_torch_is_used(network, client, python):
    client.call(lab.start, "SSH", ["a", "b"], python)
    assert client.call(tensors_cross_hosts).startswith(f"{network.folder}/python/")
    client.call(lab.shutdown)


def test_the_runtime_is_sent_once(network, client, python):
    host, received = network.hosts[0], []
    shutil.rmtree(host.home / ".cache", ignore_errors=True)
    for _ in range(2):
        before = int(host.run("awk", "/eth0/ {print $2}", "/proc/net/dev"))
        client.call(lab.start, "SSH", ["a"], python)
        received.append(client.call(lab.on_host, 0, lab_actors.bytes_received) - before)
        client.call(lab.shutdown)
    assert received[0] > 1_000_000 and received[1] < 200_000
    assert (host.home / ".cache/ferrule/hosts").stat().st_mode & 0o777 == 0o700


def code_by_value_is_refused():
    with pytest.raises(ActorError, match=r"Python 3\.10 .* workspace="):
        lab.on_host(0, lambda: 1)


def test_classes_reach_another_minor_version_through_the_workspace(client):
    assert sys.version_info[:2] != (3, 10)
    python = conda_python("python-3.10", "python=3.10")
    assert client.call(lab.start, "SSH", ["a", "b"], python) == ["a", "b"]
    assert [found[3] for found in client.call(lab.on_all, lab_actors.origins)] == [(3, 10)] * 2
    client.call(code_by_value_is_refused)
    client.call(lab.shutdown)


def test_a_python_that_is_too_old_is_named(client):
    error = client.call(lab.failure_of, "SSH", ["a"], conda_python("python-3.9", "python=3.9"))
    assert "a: " in error and "is Python 3.9." in error and "3.10 or later" in error


def test_a_free_threaded_python_is_named(client):
    python = conda_python("free-threaded", "python-freethreading=3.14")
    error = client.call(lab.failure_of, "SSH", ["b"], python)
    assert "b: its free-threaded Python 3.14" in error


def test_a_partly_failed_allocation_names_the_host_and_releases_the_rest(network, client, python):
    only_on_a = network.hosts[0].home / "my python"
    only_on_a.write_text(f'#!/bin/sh\necho a noisy login\nexec {python} "$@"\n')
    only_on_a.chmod(0o755)
    error = client.call(lab.failure_of, "SSH", ["a", "b"], "~/my python")
    assert "1 of 2 hosts" in error and "b: ssh exited with status 127" in error
    assert "my python: not found" in error
    lab.wait_until_clear(network)
    assert not [argv for argv in network.client.processes().values() if argv[0] == "ssh"]
    assert client.call(lab.start, "SSH", ["a"], "~/my python") == ["a"]
    client.call(lab.shutdown)


def test_ssh_args_reach_ssh_and_its_complaint_comes_back(client):
    error = client.call(lab.failure_of, "SSH", ["a"], ssh_args=["-p", "2222"])
    assert "a: ssh exited with status 255" in error and "port 2222: Connection refused" in error


def the_second_of_two_allocations_goes_on(python, ssh_args):
    lab.start("SSH", ["a"], python, ssh_args)
    first = lab.held.hosts
    lab.start("SSH", ["a"], python, ssh_args)
    first.shutdown().get(60)
    assert lab.on_all(lab_actors.environment, "USER") == ["root"]
    lab.shutdown()


def test_no_session_depends_on_another_where_connections_are_shared(network, client, python):
    config = network.client.home / "sharing"
    config.write_text(f"ControlMaster auto\nControlPath {network.folder}/master\n")
    client.call(the_second_of_two_allocations_goes_on, python, ["-F", str(config)])


@pytest.mark.parametrize(
    "python", ["x; touch made", "$(touch made)", "'`touch made`'", "~/x;touch made"]
)
def test_text_that_a_shell_would_run_stays_text(network, client, python):
    assert "not found" in client.call(lab.failure_of, "SSH", ["a"], python)
    assert not list(network.folder.glob("hosts/*/home/made"))


def test_a_firewall_is_named_and_the_setting_port_passes_it(network, python):
    rules = """
        add table inet wall
        add chain inet wall input { type filter hook input priority 0; }
        add rule inet wall input tcp flags syn tcp dport != { 22, 7000 } reject with tcp reset
    """
    host = network.hosts[0]
    host.run("nft", "-f", "-", input=rules)
    try:
        with lab.client_of(network) as client:
            assert "the setting port" in client.call(lab.failure_of, "SSH", ["a"], python)
        with lab.client_of(network, {"FERRULE_PORT": "7000"}) as client:
            assert client.call(lab.start, "SSH", ["a"], python) == ["a"]
    finally:
        host.mend()


def test_the_docs_programs_run(network, python):
    (network.client.home / "src").mkdir()
    (network.client.home / "src/mine.py").touch()
    for host in network.hosts:
        (host.home / "venv").symlink_to(network.folder / "python")
        # So that python3 is the client's version, which a class in the script needs.
        (host.home / ".ssh").mkdir()
        (host.home / ".ssh/environment").write_text(f"PATH={os.path.dirname(python)}:/usr/bin\n")
    assert run_program(network, block("hosts.md", "class Greeter")) == "a a b b\n"
    assert run_program(network, block("ssh.md", "launcher = SSH")) == ""
    assert any(network.hosts[1].home.glob(".cache/ferrule/hosts/workspace-*/mine.py"))
