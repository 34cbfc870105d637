"""The environment that `torch.distributed.init_process_group()` reads."""

from __future__ import annotations

import os

from ferrule._errors import FerruleValueError
from ferrule._future import resolved
from ferrule.actor._actor import Actor, endpoint
from ferrule.actor._context import current_rank
from ferrule.actor._job import in_thread, job

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ferrule._future import Future
    from ferrule.actor._proc_mesh import ProcMesh


class _Setup(Actor):
    @endpoint
    def find_port(self) -> tuple[str, int]:
        import socket

        with socket.socket() as probe:
            probe.bind(("", 0))
            return job().advertised, probe.getsockname()[1]

    @endpoint
    def apply(self, sites: list[str], address: str, port: int) -> None:
        rank, hosts = current_rank().rank, list(dict.fromkeys(sites))
        values = {
            "MASTER_ADDR": address,
            "MASTER_PORT": port,
            "RANK": rank,
            "WORLD_SIZE": len(sites),
            "LOCAL_RANK": sites[:rank].count(sites[rank]),
            "LOCAL_WORLD_SIZE": sites.count(sites[rank]),
            "GROUP_RANK": hosts.index(sites[rank]),
            "GROUP_WORLD_SIZE": len(hosts),
            "ROLE_NAME": "rank",
            "ROLE_RANK": rank,
            "ROLE_WORLD_SIZE": len(sites),
        }
        os.environ.update({name: str(value) for name, value in values.items()})
        # Inherited from a torchrun above the client, this would make rank 0 host no store.
        os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
        if len(hosts) > 1:
            from ferrule.alloc._network import interface_of

            # gloo listens on whatever the host name resolves to, which is often loopback.
            if interface := interface_of(job().advertised):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def setup_torch_elastic_env(
    procs: ProcMesh, master_addr: str | None = None, master_port: int | None = None
) -> Future[None]:
    """Sets `RANK`, `LOCAL_RANK`, `WORLD_SIZE`, `MASTER_ADDR` and the rest, as torchrun does.

    By default the master is rank 0, on a free port. The variables are set when this returns;
    the future, which is there for `await`, is done by then.
    """
    if any(proc.node != proc.id for proc, _ in procs._members):
        raise FerruleValueError(
            "These procs are threads and share one environment. Use this_host().spawn_procs()."
        )
    setup = procs.flatten("rank").spawn("distributed-setup", _Setup)
    try:
        address, port = setup.slice(rank=0).find_port.call_one().get()
        sites = [proc.site for proc, _ in procs._members]
        setup.apply.call(sites, master_addr or address, master_port or port).get()
    finally:
        setup.stop()._wait(None)
    return resolved(None)


def setup_torch_elastic_env_async(
    procs: ProcMesh, master_addr: str | None = None, master_port: int | None = None
) -> Future[None]:
    """Like `setup_torch_elastic_env`, but returns at once: wait for the future."""
    return in_thread(
        "setup", lambda: setup_torch_elastic_env(procs, master_addr, master_port).get()
    )
