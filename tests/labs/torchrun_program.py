"""Four ranks on two hosts put rows of a DTensor, and each gets its columns."""

import os

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

from ferrule import store
from ferrule._messaging import job
from ferrule.actor import current_rank

store.initialize_spmd().get()
dist.init_process_group("gloo")
mesh, rank = init_device_mesh("cpu", (4,)), dist.get_rank()
whole = torch.arange(512 * 512.0).reshape(512, 512)
store.put("weights", DTensor.from_local(whole.chunk(4)[rank], mesh, [Shard(0)]), version=1).get()
columns = DTensor.from_local(torch.empty(512, 128), mesh, [Shard(1)])
store.get("weights", columns, version=1, wait=60).get()
assert columns.to_local().equal(whole.chunk(4, 1)[rank])

if rank == 3:
    published = next(dist.rendezvous("env://"))[0].get("ferrule/root/0")
    with open(os.environ["FERRULE_KEY_FILE"]) as file:
        keys = job().secret[:32], job().secret[32:], bytes.fromhex(file.read())
    assert not any(form in published for key in keys for form in (key, key.hex().encode()))
os.write(1, f"{rank} is {dict(current_rank())} on {os.uname().nodename}\n".encode())
store.shutdown().get()
dist.destroy_process_group()
