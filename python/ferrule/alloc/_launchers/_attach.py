"""Monarch's way to use hosts that already run workers."""

from __future__ import annotations

import os
from collections.abc import Iterable

from ferrule.actor import HostMesh
from ferrule.alloc._launchers._static import Static
from ferrule.alloc._remote import RemoteAllocator, Workspace


def attach_to_workers(
    workers: Iterable[str],
    *,
    key: str | bytes | os.PathLike[str] | None = None,
    workspace: Workspace = None,
    name: str | None = None,
    ca: str | None = None,
) -> HostMesh:
    """The hosts that run `ferrule worker` at these addresses.

    It is short for `RemoteAllocator(Static(workers, key), workspace).allocate()`.

    Args:
        workers: Each worker's `HOST:PORT`.
        key: As for `Static`.
        workspace: As for `RemoteAllocator`.
        name: Accepted for programs written for Monarch, and not used.
        ca: The same. The key is always required.

    Returns:
        The hosts, whose `initialized` is done when they are ready.

    Raises:
        ValueError: An address lacks its host or port.
        AllocationError: The key is missing, malformed or open to other users.
    """
    return RemoteAllocator(Static(workers, key), workspace).allocate()
