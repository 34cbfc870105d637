"""The limits and settings of the host that this process runs on."""

from __future__ import annotations

import os
import resource
import socket
from contextlib import suppress
from difflib import get_close_matches

from ferrule import FerruleValueError, _info
from ferrule._check._report import Host
from ferrule._messaging import advertised_ip
from ferrule._settings import all_settings
from ferrule.buffer import nccl_variables

_PREFIX = "FERRULE_"
#: The runtime reads these, though they are no settings.
_OTHERS = ("FERRULE_KEY_FILE", "FERRULE_PROC")


def number_in(path: str) -> int | None:
    with suppress(OSError, ValueError), open(path) as file:
        return int(file.read())
    return None


def _strays(known: list[str]) -> list[str]:
    """A value is not shown, since a misspelt variable may hold a key."""
    notes, bare = [], [name.removeprefix(_PREFIX) for name in known]
    for name in sorted(os.environ):
        if name.startswith(_PREFIX) and name not in known:
            close = get_close_matches(name.removeprefix(_PREFIX), bare, 1)
            hint = f" Did you mean {_PREFIX}{close[0]}?" if close else ""
            notes.append(f"{name} is set, but the runtime has no such setting.{hint}")
    return notes


def describe_host() -> Host:
    info, settings = _info.gather(), list(all_settings().values())
    names = [setting.variable for setting in settings]
    variables = {name: os.environ[name] for name in names if name in os.environ}
    address = variables.get("FERRULE_BUFFER_ADDRESS") or advertised_ip()
    if address == advertised_ip():
        # The agent sets it for its procs.
        variables.pop("FERRULE_BUFFER_ADDRESS", None)
    problems = []
    for setting in settings:
        try:
            setting.get()
        except FerruleValueError as error:
            problems.append(str(error))
    memlock = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return Host(
        socket.gethostname(),
        os.uname().release,
        None if memlock == resource.RLIM_INFINITY else memlock,
        number_in("/proc/sys/kernel/yama/ptrace_scope"),
        variables | nccl_variables(),
        info,
        address,
        _strays([*names, *_OTHERS]),
        problems,
    )
