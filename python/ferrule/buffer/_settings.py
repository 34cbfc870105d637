"""The settings of `ferrule.buffer`."""

from __future__ import annotations

from ferrule._settings import Setting, count, flag, seconds
from ferrule.buffer import _rdma_settings as _rdma_settings

ADDRESS = Setting(
    "buffer_address",
    "127.0.0.1",
    lambda text: text.removeprefix("[").removesuffix("]"),
    "The IPv4 address, IPv6 address or host name on which buffers are served, and which their "
    "handles carry.",
)
BACKEND: Setting[str | None] = Setting(
    "buffer_backend",
    None,
    lambda text: None if text == "auto" else text,
    "The backend for each RDMABuffer that names none, in an owner or a reader. By default, the "
    "fastest that works.",
)
ENCRYPT = Setting(
    "tcp_encrypt",
    False,
    flag,
    "Encrypt the tcp backend with CURVE, and refuse to use it with an owner that does not.",
)
STREAMS: Setting[int | None] = Setting(
    "tcp_streams",
    None,
    count,
    "The most connections for one large transfer. By default one for every two cores, up to 4.",
)
PEER_TIMEOUT = Setting(
    "tcp_peer_timeout",
    10.0,
    seconds,
    "Seconds for which a peer's host may be silent, or accept no data, before it counts as lost.",
)
