"""The settings of the rdma backend. A process fixes them when it first finds a usable port."""

from __future__ import annotations

from collections.abc import Callable

from ferrule._settings import Setting

Ports = tuple[tuple[str, int | None], ...]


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


DEVICES: Setting[Ports] = Setting(
    "rdma_devices",
    (),
    _ports,
    "The devices that the rdma backend may use, such as `mlx5_0,mlx5_1:2`. By default, all.",
)
GID_INDEX: Setting[int | None] = Setting(
    "rdma_gid_index",
    None,
    _between(0, 255),
    "The entry of each port's GID table to use. By default 0 on InfiniBand, and on Ethernet the "
    "first RoCE v2 one with a routable address.",
)
TRAFFIC_CLASS = Setting(
    "rdma_traffic_class",
    0,
    _between(0, 255),
    "The traffic class of RoCE packets: the DSCP times 4.",
)
SERVICE_LEVEL = Setting(
    "rdma_service_level", 0, _between(0, 15), "The InfiniBand service level, or VLAN priority."
)


def rdma_overrides() -> tuple[Ports, int | None, int, int]:
    return DEVICES.get(), GID_INDEX.get(), TRAFFIC_CLASS.get(), SERVICE_LEVEL.get()
