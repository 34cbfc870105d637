from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    import os
    from collections.abc import Iterable

    from ferrule.actor._host_mesh import HostMesh
    from ferrule.alloc._bundle import Workspace


def attach_to_workers(
    workers: Iterable[str],
    *,
    key: str | bytes | os.PathLike[str] | None = None,
    workspace: Workspace = None,
    name: str | None = None,
    ca: str | None = None,
) -> HostMesh:
    """The hosts that run `ferrule worker` at these addresses, each `HOST:PORT`.

    It is short for `RemoteAllocator(Static(workers, key), workspace).allocate()`. `name` and `ca`
    are for programs written for Monarch, and change nothing: the key is always required.
    """
    from ferrule.alloc import RemoteAllocator, Static

    return RemoteAllocator(Static(workers, key), workspace).allocate()
