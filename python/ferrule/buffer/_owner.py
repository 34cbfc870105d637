"""The owner's side: listening, and registering memory."""

from __future__ import annotations

from ferrule._errors import FerruleValueError
from ferrule._native import transfer
from ferrule.buffer import _paths, _process, _settings
from ferrule.buffer._backend import Added, Exposure
from ferrule.buffer._errors import AbsentError, UnavailableError
from ferrule.buffer._route import refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ferrule.buffer._paths import Path
    from ferrule.buffer._route import Contact

    # The arguments of `transfer.Remote` after the owner.
    Grant = tuple[int, int, int, bool, bool]


def host_id() -> str:
    """Equal in two processes that share a running kernel, pid namespace and network namespace."""
    return transfer.host_id()


def stats() -> dict[str, int]:
    """The number of `buffers` whose memory this process holds, and their `bytes_registered`."""
    buffers, size = transfer.totals()
    return {"buffers": buffers, "bytes_registered": size}


def offer(
    block: transfer.Block, writable: bool, forced: str | None
) -> tuple[Contact, Grant, dict[str, Any]]:
    """Registers `block`, and returns what its handle carries."""
    paths = [_paths.named(forced)] if forced else _paths.automatic
    contact = _contact(paths, forced)
    writable = writable and block.writable
    added = [path for path in paths if isinstance(path, Added)]
    if added:
        lease, tickets = _expose(block, writable, added, forced)
    else:
        lease, tickets = transfer.Lease(block, writable, None), {}
    return contact, (lease.key, lease.slot, block.nbytes, writable, block.on_device), tickets


def _contact(paths: list[Path], forced: str | None) -> Contact:
    refusals: dict[str, tuple[str, bool]] = {}
    table = None
    try:
        table = transfer.table_descriptor()
    except UnavailableError as error:
        refusals["local"] = str(error), False
    for path in paths:
        try:
            path.serve()
        except UnavailableError as error:
            refusals[path.name] = str(error).rstrip("."), isinstance(error, AbsentError)
    if forced in refusals:
        raise refusal(paths[0], refusals[paths[0].name][0])
    owner = (transfer.process_id(), transfer.host_id(), _process.current.pid, table, *_listener())
    return owner, tuple(refusals.items())


def _expose(
    block: transfer.Block, writable: bool, paths: list[Added], forced: str | None
) -> tuple[transfer.Lease, dict[str, Any]]:
    exposure, tickets = Exposure(), {}
    try:
        for path in paths:
            try:
                if block.on_device:
                    raise UnavailableError("it serves only host memory")
                tickets[path.name] = path.backend.expose(block.address, block.nbytes, writable)
            except UnavailableError as error:
                if forced:
                    raise refusal(path, error) from None
            else:
                exposure.tickets.append((path.backend, tickets[path.name]))
    except BaseException:
        exposure.revoke()
        raise
    exposure.lease = transfer.Lease(block, writable, _process.current.token_for(exposure.close))
    return exposure.lease, tickets


def _listener() -> tuple[str, str | None]:
    """Buffers made under other settings keep the listener that they had."""
    process = _process.current
    wanted = host, encrypt = _settings.ADDRESS.get(), _settings.ENCRYPT.get()
    if wanted not in process.listeners:
        ip = _resolve(host)
        transfer.set_peer_timeout(_settings.PEER_TIMEOUT.get())
        with process.lock:
            if wanted not in process.listeners:
                process.listeners[wanted] = transfer.listen(ip, encrypt)
        # It also frees the objects of buffers that a peer drops.
        process.start_callbacks()
    return process.listeners[wanted]


def _resolve(host: str) -> str:
    if host == _settings.ADDRESS.default:
        return host
    import socket

    def refuse(why: object) -> FerruleValueError:
        return FerruleValueError(
            f"The setting buffer_address (FERRULE_BUFFER_ADDRESS) cannot be {host!r}: {why}. Name "
            "one address of this host that its peers can reach, with no port."
        )

    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise refuse(error) from None
    ip = str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])
    if ip in ("0.0.0.0", "::") or ip.startswith("fe80:"):
        raise refuse("a handle cannot carry a wildcard or link-local address")
    return ip
