"""The owner's side: listening, and registering memory."""

from __future__ import annotations

from typing import Any

from ferrule._errors import FerruleValueError
from ferrule._native import transfer
from ferrule.buffer import _adapters, _process, _settings
from ferrule.buffer._adapters import Adapter
from ferrule.buffer._backend import Exposure, PythonAdapter
from ferrule.buffer._errors import AbsentError, UnavailableError
from ferrule.buffer._peer import OwnerInfo, refusal
from ferrule.buffer._target import RegionInfo, Target


def host_id() -> str:
    """Names this host, for telling whether two processes can share memory.

    Returns:
        A string that is equal in two processes that share a running kernel, a pid namespace and a
        network namespace.
    """
    return transfer.host_id()


def stats() -> dict[str, int]:
    """Counts the buffers that this process owns and has not released.

    Returns:
        A dict with the number of `buffers`, and their `bytes_registered`.
    """
    buffers, size = transfer.totals()
    return {"buffers": buffers, "bytes_registered": size}


def offer(block: transfer.Block, writable: bool, forced: str | None) -> Target:
    """Registers `block` with every backend that may serve it."""
    adapters = [_adapters.named(forced)] if forced else _adapters.automatic
    owner = _serve(adapters, forced)
    writable = writable and block.writable
    added = [adapter for adapter in adapters if isinstance(adapter, PythonAdapter)]
    if added:
        lease, tickets = _expose(block, writable, added, forced)
    else:
        lease, tickets = transfer.Lease(block, writable, None), {}
    if lease.location is not None:
        tickets[_adapters.MAPPED.name] = lease.location
    region = RegionInfo(lease.key, lease.slot, block.nbytes, writable, block.on_device)
    return Target(owner, region, tickets, forced)


def _serve(adapters: list[Adapter], forced: str | None) -> OwnerInfo:
    refusals: dict[str, tuple[str, bool]] = {}
    table = None
    try:
        table = transfer.table_descriptor()
    except UnavailableError as error:
        refusals["local"] = str(error), False
    for adapter in adapters:
        try:
            adapter.serve()
        except UnavailableError as error:
            refusals[adapter.name] = str(error).rstrip("."), isinstance(error, AbsentError)
    if forced in refusals:
        why, _ = refusals[adapters[0].name]
        raise refusal(adapters[0], why)
    identity = transfer.process_id(), transfer.host_id(), _process.current.pid
    unserved = tuple((name, why, absent) for name, (why, absent) in refusals.items())
    return OwnerInfo(*identity, table, *_listener(), unserved)


def _expose(
    block: transfer.Block, writable: bool, adapters: list[PythonAdapter], forced: str | None
) -> tuple[transfer.Lease, dict[str, Any]]:
    exposure, tickets = Exposure(), {}
    try:
        for adapter in adapters:
            try:
                if block.on_device:
                    raise UnavailableError("it serves only host memory")
                tickets[adapter.name] = adapter.backend.expose(
                    block.address, block.nbytes, writable
                )
            except UnavailableError as error:
                if forced:
                    raise refusal(adapter, error) from None
            else:
                exposure.tickets.append((adapter.backend, tickets[adapter.name]))
    except BaseException:
        exposure.revoke()
        raise
    exposure.lease = transfer.Lease(block, writable, _process.current.token_for(exposure.close))
    return exposure.lease, tickets


def _listener() -> tuple[str, str | None]:
    """Buffers made under other settings keep the listener that they had."""
    process = _process.current
    host, ports, encrypt = _settings.ADDRESS.get(), _settings.PORTS.get(), _settings.ENCRYPT.get()
    wanted = host, ports, encrypt
    if wanted not in process.listeners:
        ip = _resolve(host)
        transfer.set_peer_timeout(_settings.PEER_TIMEOUT.get())
        with process.lock:
            if wanted not in process.listeners:
                process.listeners[wanted] = transfer.listen(ip, encrypt, ports or (0, 0))
        # The callback thread also frees the objects of buffers that a peer drops.
        process.start_callbacks()
    return process.listeners[wanted]


def _resolve(host: str) -> str:
    if host == _settings.ADDRESS.default:
        return host
    import socket  # Slow to import, and the default address does not need it.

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
