"""The settings of `ferrule.store`."""

from __future__ import annotations

from ferrule._settings import Setting, count, flag, seconds

SHARED_MEMORY = Setting(
    "store_shared_memory",
    True,
    flag,
    "Map the memory of volumes on this host. When off, every byte moves through buffers.",
)
COPY_THREADS: Setting[int | None] = Setting(
    "store_copy_threads",
    None,
    count,
    "The threads that share one copy. By default one for each core, up to 8.",
)
POOL_SECONDS = Setting(
    "store_pool_seconds",
    600.0,
    seconds,
    "Seconds for which a volume keeps freed memory for later puts.",
)
TIMEOUT = Setting(
    "store_timeout",
    600.0,
    seconds,
    "Seconds that one exchange with a living volume or controller may take.",
)
PEER_TIMEOUT = Setting(
    "store_peer_timeout",
    5.0,
    seconds,
    "Seconds for which a subscriber's pull waits for another reader that has stalled.",
)
