"""Which way this process's bytes have gone, for `ferrule check`."""

from __future__ import annotations

from typing import NamedTuple

from ferrule._native import devices
from ferrule.buffer._adapters import is_rdma_available
from ferrule.buffer._handle import RDMABuffer
from ferrule.buffer._rdma_settings import rdma_overrides


class Route(NamedTuple):
    """A port of this process and one of the owner's."""

    port: str
    owner_address: str
    #: The rate of the slower.
    gigabits: int
    bytes: int
    #: Why it failed, if it did when it was last used.
    problem: str | None


class Traffic(NamedTuple):
    #: Where the owner listens.
    owner_address: str
    routes: list[Route]
    #: With any owner: the bytes that a NIC moved with no copy.
    direct: int
    #: With any owner: the bytes of its GPU that it staged, in place of CUDA IPC.
    staged_by_owners: int


def traffic_with(handle: RDMABuffer) -> Traffic:
    """The totals so far between this process and the owner of `handle`."""
    owner = handle._target.peer.owner
    routes = devices.rdma_traffic(rdma_overrides(), owner) if is_rdma_available() else []
    return Traffic(
        owner.address,
        [Route(**route) for route in routes],
        devices.rdma_counters()["bytes_direct"],
        devices.cuda_bytes_staged_by_owners(),
    )
