"""Ranks that a real torchrun started on two hosts."""

import subprocess
import sys

import pytest
from lab_client import HERE
from lab_torchrun import launch

from ci.labs.network import Network
from ci.labs.pythons import client_environ
from ci.labs.workers import make_key
from ci.manual import block

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


@pytest.fixture(scope="module")
def network():
    with Network(["a", "b"]) as network:
        yield network


def test_hosts_do_not_share_the_files_that_openmp_names_by_pid(network):
    first, second = network.hosts
    first.run("touch", "/dev/shm/mark")
    assert "mark" in first.run("ls", "/dev/shm")
    assert "mark" not in second.run("ls", "/dev/shm")


def test_the_ranks_share_a_store(network):
    environ = {**client_environ(), **make_key(network), "GLOO_SOCKET_IFNAME": "eth0"}
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    # On a itself, this name resolves to loopback.
    command += ["--master-addr=a", "--master-port=29500"]
    program = HERE / "torchrun_program.py"
    out, err = launch(
        {host: [*command, f"--node-rank={n}", program] for n, host in enumerate(network.hosts)},
        environ,
    )
    assert sorted(out.splitlines()) == [
        f"{rank} is {{'hosts': {rank // 2}, 'gpus': {rank % 2}}} on {'aabb'[rank]}"
        for rank in range(4)
    ]
    assert "ferrule:" not in err


def test_a_rank_with_another_key_is_refused_and_rank_0_names_it(network):
    other = network.folder / "other-key"
    other.touch(0o600)
    other.write_text("ab" * 32)
    program = "from ferrule.alloc import join_ranks; join_ranks(TIMEOUT)"
    # The process group first, so that the short wait does not include importing torch.
    program = f"import torch.distributed as d; d.init_process_group('gloo'); {program}"
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "a", "MASTER_PORT": "29501"}
    shared.update(client_environ(), GLOO_SOCKET_IFNAME="eth0")
    keys = [make_key(network), {"FERRULE_KEY_FILE": str(other)}]
    ranks = [
        host.start(
            *(sys.executable, "-c", program.replace("TIMEOUT", ["4", "60"][rank])),
            env={**shared, **keys[rank], "RANK": str(rank)},
            **PIPES,
        )
        for rank, host in enumerate(network.hosts)
    ]
    first, second = (rank.communicate(timeout=240)[1] for rank in ranks)
    assert "1 of 2 ranks have not joined: 1." in first
    assert "Rank 1 cannot join rank 0" in second and "it holds another key" in second


def test_the_docs_program_runs_on_one_host_with_no_key(network):
    script = network.folder / "train.py"
    script.write_text(block("torchrun.md", "initialize_spmd").text)
    command = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", script
    assert network.client.run(*command, env=client_environ()).count("[0, 0, 0, 0]") == 2
