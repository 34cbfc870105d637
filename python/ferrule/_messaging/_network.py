"""This host's own addresses, and listening on them.

They come from its interfaces, since a host's name often resolves to loopback. The peer finds out
which of them works.
"""

from __future__ import annotations

import os
from fcntl import ioctl
from threading import RLock
from typing import TYPE_CHECKING

from ferrule._errors import AllocationError, FerruleValueError
from ferrule._messaging._address import Route, route_to, set_route
from ferrule._messaging._job import Job, JobLocal, job
from ferrule._messaging._settings import ADDRESS, PORT
from ferrule._native.channel import Node
from ferrule._public import LazyModule
from ferrule._settings import set_unchecked

if TYPE_CHECKING:
    import socket
else:
    # A job on one host never needs it.
    socket = LazyModule("socket")

_GET_FLAGS, _GET_ADDRESS, _UP = 0x8913, 0x8915, 0x1


class _OwnAddress:
    def __init__(self, _: Job) -> None:
        #: The IP address at which the other hosts of the job reach this one.
        self.advertised = "127.0.0.1"
        #: Held while this host's route is extended.
        self.lock = RLock()


_own = JobLocal(_OwnAddress)


def _family(ip: str) -> int:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def is_loopback(ip: str) -> bool:
    return ip.startswith("127.") or ip == "::1"


def interfaces() -> list[tuple[str, str]]:
    """The name and address of each interface that is up, IPv4 first."""
    found = []
    probe = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    for _, name in socket.if_nameindex():
        request = os.fsencode(name).ljust(40, b"\0")
        try:
            if int.from_bytes(ioctl(probe, _GET_FLAGS, request)[16:18], "little") & _UP:
                found.append((name, socket.inet_ntoa(ioctl(probe, _GET_ADDRESS, request)[20:24])))
        except OSError:
            continue
    probe.close()
    if os.path.exists("/proc/net/if_inet6"):
        with open("/proc/net/if_inet6") as table:
            for digits, _, _, scope, _, name in map(str.split, table):
                if scope == "00":
                    found.append((name, socket.inet_ntop(socket.AF_INET6, bytes.fromhex(digits))))
    return found


def interface_of(ip: str) -> str | None:
    return next((name for name, address in interfaces() if address == ip), None)


def address_of_interface(name: str) -> str:
    found = interfaces()
    for interface, ip in found:
        if interface == name:
            return ip
    names = ", ".join(dict(found))
    raise AllocationError(f"it has no interface {name!r} that is up. It has {names}.")


def format_address(address: tuple[str, int]) -> str:
    ip, port = address
    return f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"


def parse_address(text: str) -> tuple[str, int]:
    """`HOST:PORT`, `[IPV6]:PORT` or `tcp://HOST:PORT`. The host may be empty."""
    host, colon, port = text.removeprefix("tcp://").rpartition(":")
    bare = host[1:-1] if host[:1] + host[-1:] == "[]" else host
    is_host = all(c.isalnum() or c in "._-*" or (c == ":" and bare != host) for c in bare)
    if not (colon and is_host and port.isdecimal() and len(port) < 6 and int(port) < 65536):
        raise FerruleValueError(f"{text!r} is not an address. Use HOST:PORT or [IPV6]:PORT.")
    return bare, int(port)


def resolve(host: str) -> list[str]:
    try:
        found = socket.getaddrinfo(host, None, 0, socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise AllocationError(f"Cannot find the address of {host!r}: {error}.") from None
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


def chosen_address() -> str | None:
    """What the setting `address` names, by interface, host name or number."""
    chosen = ADDRESS.get()
    if not chosen:
        return None
    return next((ip for name, ip in interfaces() if name == chosen), None) or resolve(chosen)[0]


def own_addresses() -> list[str]:
    addresses = [ip for _, ip in interfaces()]
    return [ip for ip in addresses if not is_loopback(ip)] or ["127.0.0.1"]


def address_toward(ip: str) -> str:
    """The address that this host's packets to `ip` come from. Nothing is sent."""
    probe = socket.socket(_family(ip), socket.SOCK_DGRAM)
    try:
        probe.connect((ip, 9))
        return str(probe.getsockname()[0])
    finally:
        probe.close()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def _bound(ip: str, port: int) -> socket.socket:
    listener = socket.socket(_family(ip), socket.SOCK_STREAM)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if ip == "::":
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        listener.bind((ip, port))
        listener.listen(4096)
    except OSError:
        listener.close()
        raise
    return listener


def listen(ip: str | None, port: int, node: Node | None = None) -> int:
    """Has a node, by default the job's, accept other hosts on `ip` or on all. Gives the port."""
    try:
        try:
            listener = _bound(ip or "::", port)
        except OSError:
            if ip:
                raise
            listener = _bound("0.0.0.0", port)
    except OSError as error:
        raise AllocationError(f"Cannot listen on {ip or '*'} port {port}: {error}.") from None
    port = int(listener.getsockname()[1])
    (node or job().node).listen(listener.detach())
    return port


def listen_for_job(chosen: str | None) -> Route:
    """On a host that others must find: listens, and returns every address worth trying."""
    chosen = chosen or chosen_address()
    port = listen(chosen, PORT.get())
    return tuple((ip, port) for ip in ([chosen] if chosen else own_addresses()))


def open_toward(peer: str) -> None:
    """Makes this process, and the procs on its host, reachable from the network of `peer`."""
    host_id, ip = job().address.host_id, chosen_address() or address_toward(peer)
    with _own.get().lock:
        route = route_to(host_id)
        if all(ip != known for known, _ in route):
            set_route(host_id, (*route, (ip, listen(ip, 0))))
        advertise(ip)


def advertised_ip() -> str:
    """The IP address at which the other hosts of the job reach this one."""
    return _own.get().advertised


def set_advertised_ip(ip: str) -> None:
    """For a new process, which is told the address of its host."""
    _own.get().advertised = ip


def advertise(ip: str) -> None:
    """Makes `ip` the address in this process's buffer handles, unless it has one already."""
    if is_loopback(advertised_ip()):
        set_advertised_ip(ip)
        if not is_loopback(ip) and "FERRULE_BUFFER_ADDRESS" not in os.environ:
            set_unchecked("buffer_address", ip)
