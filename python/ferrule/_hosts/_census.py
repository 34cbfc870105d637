"""What an agent tells `ferrule status` of its host. It needs no answer from any proc for that."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from ferrule._messaging import Address, ExitInfo, Member


class ProcSummary(NamedTuple):
    address: Address
    mesh: str
    rank: int
    pid: int
    exit_info: ExitInfo | None
    #: It has ended, and was asked to stop before or after that.
    dismissed: bool
    #: Resident bytes, if it is a running process.
    memory: int | None
    suspended: bool
    #: What it waits for, if it has no process yet. Its `pid` is 0 then.
    pending: str


class Census(NamedTuple):
    host: str
    procs: list[ProcSummary]
    #: The other agents that this one knows of.
    members: list[Member]
    state_actor: tuple[Address, str] | None


def is_suspended(pid: int) -> bool:
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()[:1] in ([b"T"], [b"t"])
    return False
