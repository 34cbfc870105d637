"""`join_ranks` on one host. The labs have torchrun itself, on two."""

import os
import socket
import subprocess
import sys

import pytest
from remote_kit import LONG

pytestmark = [pytest.mark.torch, pytest.mark.slow]

PROGRAM = """
import sys
import torch.distributed as dist
from ferrule.actor import current_rank
from ferrule._messaging import job, route_to
from ferrule.alloc import join_ranks
from remote_kit import Runner

early = sys.argv[1] == "early"
if early:
    dist.init_process_group("gloo")
ranks = join_ranks(float(sys.argv[2]))
assert join_ranks() is ranks
if not early:
    dist.init_process_group("gloo")
if dist.get_rank() == 0:
    print(*ranks.spawn("runner", Runner).evaluate.call("os.environ['RANK']").get().values())
listens = route_to(job().address.host_id)
print(ranks.sizes, current_rank().rank, "listens" if listens else "is closed")
dist.barrier()
"""


def run_ranks(hosts, *args, **extra):
    """Starts a rank for each entry, which is the number of its host."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    path = list(filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")]))
    ranks = []
    for rank, host in enumerate(hosts):
        values = {
            "RANK": rank,
            "WORLD_SIZE": len(hosts),
            "GROUP_RANK": host,
            "LOCAL_RANK": hosts[:rank].count(host),
            "LOCAL_WORLD_SIZE": hosts.count(host),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            "GLOO_SOCKET_IFNAME": "lo",
            "PYTHONPATH": os.pathsep.join(path),
            **extra,
        }
        environ = {**os.environ, **{name: str(value) for name, value in values.items()}}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        ranks.append(subprocess.Popen([sys.executable, "-c", PROGRAM, *args], env=environ, **pipes))
    try:
        return [(*rank.communicate(timeout=LONG), rank.returncode) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def test_ranks_of_one_host_need_no_key_and_open_no_port():
    results = run_ranks([0, 0], "late", str(LONG))
    assert [status for *_, status in results] == [0, 0], results
    assert results[0][0] == "0 1\n{'hosts': 1, 'gpus': 2} 0 is closed\n"
    assert results[1][0] == "{'hosts': 1, 'gpus': 2} 1 is closed\n"


def test_uneven_hosts_join_after_the_process_group(key_file):
    results = run_ranks([0, 1, 1], "early", str(LONG), FERRULE_KEY_FILE=key_file)
    assert [status for *_, status in results] == [0, 0, 0], results
    assert results[0][0] == "0 1 2\n{'ranks': 3} 0 listens\n"
