"""The settings of the rdma backend. A process fixes them when it first finds a usable port.

Sites describe their fabric in NCCL's variables, so those give the defaults.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import NamedTuple, TypeVar

from ferrule._settings import Setting, count, flag, seconds

T = TypeVar("T")
Ports = tuple[tuple[str, int | None], ...]


class PortFilter(NamedTuple):
    """Which ports may be used. With no entries, all may."""

    entries: Ports
    #: Whether an entry matches every name that starts with it.
    by_prefix: bool = False
    #: Whether the entries are the ports to leave out.
    excludes: bool = False
    source: str = "FERRULE_RDMA_DEVICES"


class Overrides(NamedTuple):
    """The settings in force. The extension module reads the fields by name."""

    ports: PortFilter = PortFilter(())
    gid_index: int | None = None
    #: NCCL's choice, which applies to RoCE only and yields to `gid_index`.
    roce_gid_index: int | None = None
    pkey_index: int | None = None
    traffic_class: int = 0
    service_level: int = 0
    relaxed_ordering: bool = True
    gpudirect: str = "switch"
    timeout: float = 30.0
    retry_after: float = 30.0
    max_ports: int = 16


def _between(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise ValueError(f"use a whole number from {least} to {most}")
        return int(text)

    return parse


def _ports(text: str) -> Ports:
    entries = [entry.strip().partition(":") for entry in text.split(",")]
    try:
        if all(name for name, _, _ in entries):
            port = _between(1, 255)
            return tuple((name, port(number) if colon else None) for name, colon, number in entries)
    except ValueError:
        pass
    raise ValueError("use names with an optional port, such as mlx5_0,mlx5_1:2")


def _gpudirect(text: str) -> str:
    if text not in ("switch", "always", "never"):
        raise ValueError("use switch, always or never")
    return text


DEVICES: Setting[Ports] = Setting(
    "rdma_devices",
    (),
    _ports,
    "The devices that the rdma backend may use, such as `mlx5_0,mlx5_1:2`. By default those of "
    "`NCCL_IB_HCA`, or all.",
)
GID_INDEX: Setting[int | None] = Setting(
    "rdma_gid_index",
    None,
    _between(0, 255),
    "The entry of each port's GID table to use. By default 0 on InfiniBand, and on Ethernet "
    "`NCCL_IB_GID_INDEX` or the first RoCE v2 one with a routable address.",
)
PKEY_INDEX: Setting[int | None] = Setting(
    "rdma_pkey_index",
    None,
    _between(0, 65535),
    "The entry of each InfiniBand port's table of partition keys to use. By default "
    "`NCCL_IB_PKEY`, or the first with full membership.",
)
TRAFFIC_CLASS = Setting(
    "rdma_traffic_class",
    0,
    _between(0, 255),
    "The traffic class of RoCE packets: the DSCP times 4. `NCCL_IB_TC` replaces the default.",
)
SERVICE_LEVEL = Setting(
    "rdma_service_level",
    0,
    _between(0, 15),
    "The InfiniBand service level, or VLAN priority. `NCCL_IB_SL` replaces the default.",
)
RELAXED_ORDERING = Setting(
    "rdma_relaxed_ordering",
    True,
    flag,
    "Let the NIC reorder its writes on the PCI bus, which some CPUs need for full speed. "
    "`NCCL_IB_PCI_RELAXED_ORDERING` replaces the default.",
)
GPUDIRECT = Setting(
    "rdma_gpudirect",
    "switch",
    _gpudirect,
    "Which NICs reach a GPU's memory directly: those behind its own PCI `switch`, `always` or "
    "`never`. `NCCL_NET_GDR_LEVEL` replaces the default.",
)
TIMEOUT = Setting(
    "rdma_timeout",
    30.0,
    seconds,
    "Seconds for which a peer's NIC may be silent before a connection fails, rounded up by at "
    "most a factor of two. `NCCL_IB_TIMEOUT` replaces the default.",
)
RETRY_AFTER = Setting(
    "rdma_retry_after",
    30.0,
    seconds,
    "Seconds until a port that failed, or rdma after a fallback to tcp, is tried again. The wait "
    "doubles with each failure, up to 32 times this.",
)
MAX_PORTS = Setting(
    "rdma_max_ports", 16, count, "The most ports that one large transfer uses at once."
)


@cache
def nccl_variables() -> dict[str, str]:
    """Those of the environment, then of the user's file, then of the system's, as NCCL has it."""
    found = {name: text for name, text in os.environ.items() if name.startswith("NCCL_")}
    users = found.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    for path in (users, "/etc/nccl.conf"):
        with suppress(OSError), open(path, encoding="utf-8-sig", errors="replace") as file:
            for line in file:
                name, _, text = line.strip().partition("=")
                if name.startswith("NCCL_"):
                    found.setdefault(name, text)
    return found


def _hca_filter(text: str) -> PortFilter:
    """`^` excludes, and `=` asks for whole names. Any fields after a port are NCCL's own."""
    names = text.removeprefix("^")
    entries = [entry.strip().split(":") for entry in names.removeprefix("=").split(",")]
    plain = ",".join(":".join(filter(None, entry[:2])) for entry in entries if entry[0])
    return PortFilter(_ports(plain), not names.startswith("="), names != text, "NCCL_IB_HCA")


def _gdr_level(text: str) -> str:
    levels = ("LOC", "PIX", "PXB", "PHB", "SYS")
    level = int(text) if text.isdecimal() else levels.index(text)
    return "never" if level == 0 else "switch" if level <= 2 else "always"


def _from_nccl(variable: str, parse: Callable[[str], T], default: T) -> T:
    """NCCL passes over a value that it cannot read, and so does this. -1 is its word for none."""
    try:
        return parse(nccl_variables()[variable].strip())
    except (KeyError, ValueError):
        return default


def _ack_seconds(exponent: str) -> float:
    """A request is tried seven times, each for 4.096 µs times 2 to that power."""
    return float(7 * 4.096e-6 * 2 ** _between(1, 31)(exponent))


@cache
def _defaults() -> Overrides:
    plain = Overrides()
    return plain._replace(
        ports=_from_nccl("NCCL_IB_HCA", _hca_filter, plain.ports),
        roce_gid_index=_from_nccl("NCCL_IB_GID_INDEX", _between(0, 255), None),
        pkey_index=_from_nccl("NCCL_IB_PKEY", _between(0, 65535), None),
        traffic_class=_from_nccl("NCCL_IB_TC", _between(0, 255), 0),
        service_level=_from_nccl("NCCL_IB_SL", _between(0, 15), 0),
        relaxed_ordering=_from_nccl("NCCL_IB_PCI_RELAXED_ORDERING", int, 1) != 0,
        gpudirect=_from_nccl("NCCL_NET_GDR_LEVEL", _gdr_level, plain.gpudirect),
        timeout=_from_nccl("NCCL_IB_TIMEOUT", _ack_seconds, plain.timeout),
    )


def rdma_overrides() -> Overrides:
    """Ferrule's own settings where they are given, and else NCCL's."""
    nccls, devices = _defaults(), DEVICES.get()
    return Overrides(
        PortFilter(devices) if devices else nccls.ports,
        GID_INDEX.get(),
        nccls.roce_gid_index,
        PKEY_INDEX.get_or(nccls.pkey_index),
        TRAFFIC_CLASS.get_or(nccls.traffic_class),
        SERVICE_LEVEL.get_or(nccls.service_level),
        RELAXED_ORDERING.get_or(nccls.relaxed_ordering),
        GPUDIRECT.get_or(nccls.gpudirect),
        TIMEOUT.get_or(nccls.timeout),
        RETRY_AFTER.get(),
        min(MAX_PORTS.get(), 255),
    )
