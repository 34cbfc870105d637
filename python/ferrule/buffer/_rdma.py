"""The rdma backend's two ends. Each raises `UnavailableError` if no port can be used."""

from __future__ import annotations

import os
from time import monotonic
from typing import NamedTuple

from ferrule._native import devices
from ferrule._native.transfer import Transport
from ferrule.buffer._errors import AbsentError, UnavailableError
from ferrule.buffer._rdma_settings import rdma_overrides


class _NoPort(NamedTuple):
    why: str
    #: When to look again, since a port may come up.
    expires: float


# What looking for ports gave, by the settings. Looking opens every device, so it is done seldom.
_found: dict[object, Transport | _NoPort] = {}
_reported: set[str] = set()


def _after_fork() -> None:
    if not all(isinstance(found, _NoPort) for found in _found.values()):
        devices.rdma_forget_inherited()
    _found.clear()


os.register_at_fork(after_in_child=_after_fork)


def transport() -> Transport:
    settings = rdma_overrides()
    found = _found.get(settings)
    if found is None or (isinstance(found, _NoPort) and found.expires < monotonic()):
        try:
            found = devices.rdma_transport(settings)
        except UnavailableError as error:
            found = _NoPort(str(error), monotonic() + settings.retry_after)
        _found[settings] = found
    if isinstance(found, _NoPort):
        raise UnavailableError(found.why)
    return found


def _has_no_device() -> bool:
    try:
        return not os.listdir(os.environ.get("SYSFS_PATH", "/sys") + "/class/infiniband")
    except OSError:
        return True


def serve() -> None:
    try:
        transport()
    except UnavailableError as error:
        if _has_no_device():
            raise AbsentError(str(error)) from None
        raise
    devices.rdma_serve(rdma_overrides())


def connect() -> None:
    """Having no device deserves no warning. Having one that is of no use deserves one."""
    try:
        transport()
    except UnavailableError as error:
        why, known = str(error), str(error) in _reported
        _reported.add(why)
        if known or _has_no_device():
            raise AbsentError(why) from None
        raise
