"""The environment that `torch.distributed.init_process_group()` reads."""

from __future__ import annotations

import os

from ferrule._errors import FerruleValueError
from ferrule._future import Future, resolved, wait_for
from ferrule._messaging import advertised_ip, current_rank, free_port, interface_of
from ferrule._runtime import Actor, endpoint
from ferrule._threads import in_thread
from ferrule.actor._meshes import ProcMesh


class _Setup(Actor):
    @endpoint
    def find_port(self) -> tuple[str, int]:
        return advertised_ip(), free_port()

    @endpoint
    def apply(self, host_ids: list[str], address: str, port: int) -> None:
        rank, hosts = current_rank().rank, list(dict.fromkeys(host_ids))
        values = {
            "MASTER_ADDR": address,
            "MASTER_PORT": port,
            "RANK": rank,
            "WORLD_SIZE": len(host_ids),
            "LOCAL_RANK": host_ids[:rank].count(host_ids[rank]),
            "LOCAL_WORLD_SIZE": host_ids.count(host_ids[rank]),
            "GROUP_RANK": hosts.index(host_ids[rank]),
            "GROUP_WORLD_SIZE": len(hosts),
            "ROLE_NAME": "rank",
            "ROLE_RANK": rank,
            "ROLE_WORLD_SIZE": len(host_ids),
        }
        os.environ.update({name: str(value) for name, value in values.items()})
        # Inherited from a torchrun above the client, this would make rank 0 host no store.
        os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
        # gloo listens on whatever the host name resolves to, which is often loopback.
        if len(hosts) > 1 and (interface := interface_of(advertised_ip())):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def setup_torch_elastic_env(
    procs: ProcMesh, master_addr: str | None = None, master_port: int | None = None
) -> Future[None]:
    """Sets `RANK`, `LOCAL_RANK`, `WORLD_SIZE`, `MASTER_ADDR` and the rest, as torchrun does.

    Args:
        procs: The ranks, in order.
        master_addr: By default the address of rank 0.
        master_port: By default a free port there.

    Returns:
        A future that is already done, for programs that `await` this call.

    Raises:
        ValueError: The procs are threads, which share one environment.
        SupervisionError: A proc is gone.
    """
    if any(proc.node != proc.id for proc in procs._addresses()):
        raise FerruleValueError(
            "These procs are threads and share one environment. Use this_host().spawn_procs()."
        )
    setup = procs.flatten("rank").spawn("distributed-setup", _Setup)
    try:
        address, port = setup.slice(rank=0).find_port.call_one().get()
        host_ids = [proc.host_id for proc in procs._addresses()]
        setup.apply.call(host_ids, master_addr or address, master_port or port).get()
    finally:
        wait_for(setup.stop())
    return resolved(None)


def setup_torch_elastic_env_async(
    procs: ProcMesh, master_addr: str | None = None, master_port: int | None = None
) -> Future[None]:
    """Like `setup_torch_elastic_env`, but returns at once.

    Args:
        procs: The ranks, in order.
        master_addr: By default the address of rank 0.
        master_port: By default a free port there.

    Returns:
        A future that is done when the variables are set, or fails with the errors of that function.
    """
    return in_thread(
        "setup", lambda: setup_torch_elastic_env(procs, master_addr, master_port).get()
    )
