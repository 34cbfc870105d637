"""Which volume takes a process's puts."""

from __future__ import annotations

import os
from binascii import crc32
from collections.abc import Sequence

from ferrule._messaging import current_proc


class Strategy:
    """The base of placement strategies. A put whose volume has died goes to a living one.

    Example:
        class Last(Strategy):
            def choose(self, rank, host, volume_hosts):
                return len(volume_hosts) - 1
    """

    def choose(self, rank: int, host: str, volume_hosts: Sequence[str]) -> int:
        """Picks the volume for a writer. Each process asks once for each rank that it writes as.

        Args:
            rank: The writer's rank in the mesh that its proc was spawned in.
            host: The writer's `ferrule.buffer.host_id()`.
            volume_hosts: The same for each volume.

        Returns:
            An index into `volume_hosts`.
        """
        raise NotImplementedError


class LocalRankStrategy(Strategy):
    """Rank n writes to volume n, and around again if there are more ranks than volumes."""

    def choose(self, rank: int, host: str, volume_hosts: Sequence[str]) -> int:
        return rank % len(volume_hosts)


class HostStrategy(Strategy):
    """A writer uses its own host's volumes, by rank. A host that has none uses another's."""

    def choose(self, rank: int, host: str, volume_hosts: Sequence[str]) -> int:
        near = [volume for volume, place in enumerate(volume_hosts) if place == host]
        if near:
            return near[rank % len(near)]
        return (crc32(host.encode()) + rank) % len(volume_hosts)


def own_rank() -> int:
    """The proc's rank in the mesh that it was spawned in, or else what its launcher said."""
    point = current_proc().point
    if point.extent.labels:
        return point.rank
    rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK", "")
    return int(rank) if rank.isdecimal() else 0
