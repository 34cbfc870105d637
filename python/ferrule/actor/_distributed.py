"""The environment that `torch.distributed.init_process_group()` reads, and scripts that use it."""

from __future__ import annotations

import os
import runpy
import sys
from collections.abc import Sequence

from ferrule._errors import FerruleValueError
from ferrule._future import Future, resolved, wait_for
from ferrule._messaging import (
    advertised_ip,
    current_rank,
    free_port,
    interface_of,
    keeper_of,
    latest_processes,
)
from ferrule._runtime import Actor, endpoint
from ferrule._threads import in_thread
from ferrule.actor._meshes import ProcMesh


def _set_variables(
    rank: int, host_ids: Sequence[object], address: str, port: int
) -> dict[str, str]:
    """`host_ids` has each rank's host. Returns the variables that torchrun would set."""
    hosts = list(dict.fromkeys(host_ids))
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
    variables = {name: str(value) for name, value in values.items()}
    os.environ.update(variables)
    # Inherited from a torchrun above the client, this would make rank 0 host no store.
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    # gloo listens on whatever the host name resolves to, which is often loopback.
    if len(hosts) > 1 and (interface := interface_of(advertised_ip())):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    return variables


class _Setup(Actor):
    @endpoint
    def find_port(self) -> tuple[str, int]:
        return advertised_ip(), free_port()

    @endpoint
    def apply(self, host_ids: list[str], address: str, port: int) -> dict[str, str]:
        return _set_variables(current_rank().rank, host_ids, address, port)


class SPMDActor(Actor):
    """Runs a script that was written for torchrun, with one rank in each proc.

    The mesh's last dimension counts the ranks of one host. Its endpoints are
    `get_host_port(use_ipaddr=None)`, `setup_env(master_addr, master_port)` and
    `main(master_addr, master_port, script_args)`.

    Example:
        ranks = procs.spawn("ranks", SPMDActor)
        master = ranks.flatten("rank").slice(rank=0).get_host_port.call_one().get()
        ranks.main.call(*master, ["-m", "train", "--lr", "0.001"]).get()
    """

    def __init__(self) -> None:
        point = current_rank()
        each = point.extent.sizes[-1] if point.extent else 1
        self._rank = point.rank
        self._host_ids = [rank // each for rank in range(point.extent.nelements)]

    @endpoint
    def get_host_port(self, use_ipaddr: object = None) -> tuple[str, int]:
        """This host's IP address, and a free port. `use_ipaddr` is Monarch's, and not used."""
        return advertised_ip(), free_port()

    @endpoint
    def setup_env(self, master_addr: str, master_port: int) -> None:
        """Sets `RANK`, `WORLD_SIZE` and the other variables of torchrun."""
        _set_variables(self._rank, self._host_ids, master_addr, master_port)

    @endpoint
    def main(self, master_addr: str, master_port: int, script_args: Sequence[str]) -> bool:
        """Sets those variables and runs `python *script_args`: a file, or `-m` and a module."""
        is_module = list(script_args[:1]) == ["-m"]
        if isinstance(script_args, str) or len(script_args) <= is_module:
            raise FerruleValueError(
                f'script_args must be like ["train.py"] or ["-m", "train"], not {script_args!r}.'
            )
        _set_variables(self._rank, self._host_ids, master_addr, master_port)
        sys.argv = list(script_args[is_module:])
        try:
            if is_module:
                runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
            else:
                sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
                runpy.run_path(sys.argv[0], run_name="__main__")
        except SystemExit as end:
            if end.code:
                raise RuntimeError(f"The script called sys.exit({end.code!r}).") from end
        return True


def setup_torch_elastic_env(
    procs: ProcMesh, master_addr: str | None = None, master_port: int | None = None
) -> Future[None]:
    """Sets `RANK`, `LOCAL_RANK`, `WORLD_SIZE`, `MASTER_ADDR` and the rest, as torchrun does.

    A proc that is restarted starts with the same values.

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
        latest = latest_processes(procs._addresses())
        host_ids = [proc.host_id for proc in latest]
        applied = setup.apply.call(host_ids, master_addr or address, master_port or port).get()
        if (first := procs._addresses()[0]).keeper is not None:
            ids = [proc.place_id for proc in latest]
            keeper_of(first).tell("add_variables", dict(zip(ids, applied.values(), strict=True)))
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
