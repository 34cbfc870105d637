"""The settings of `ferrule.buffer`."""

from __future__ import annotations

from ferrule._settings import Setting, count, flag, seconds
from ferrule.buffer import _rdma_settings as _rdma_settings


def _port_range(text: str) -> tuple[int, int]:
    first, dash, last = (part.strip() for part in text.partition("-"))
    last = last if dash else first
    if not (first.isdecimal() and last.isdecimal() and 1 <= int(first) <= int(last) <= 65535):
        raise ValueError("use a range of TCP ports, such as 20000-20099")
    return int(first), int(last)


ADDRESS = Setting(
    "buffer_address",
    "127.0.0.1",
    lambda text: text.removeprefix("[").removesuffix("]"),
    "The IPv4 address, IPv6 address or host name on which buffers are served, and which their "
    "handles carry.",
)
PORTS: Setting[tuple[int, int] | None] = Setting(
    "buffer_ports",
    None,
    _port_range,
    "The TCP ports on which buffers are served, such as `20000-20099`. Each process that owns "
    "buffers takes one. By default, any free port.",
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
CUDA_IPC_CACHE = Setting(
    "cuda_ipc_cache",
    True,
    flag,
    "Keep another process's GPU buffer mapped between transfers, until a second after its drop.",
)
PEER_TIMEOUT = Setting(
    "tcp_peer_timeout",
    10.0,
    seconds,
    "Seconds for which a peer's host may be silent, or accept no data, before it counts as lost.",
)
