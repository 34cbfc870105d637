"""What an agent reports to the state actor. Each event names its proc."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from ferrule._messaging import ExitInfo


class ProcStarted(NamedTuple):
    proc_id: str
    name: str
    rank: int
    pid: int
    host: str
    #: How many lines `logs()` keeps.
    log_tail: int
    #: What it waits for, if it has no process yet. The event is sent again once it has.
    pending: str


class ProcOutput(NamedTuple):
    proc_id: str
    #: 1 for standard output, 2 for standard error.
    stream: int
    data: bytes


class LogOptions(NamedTuple):
    proc_id: str
    #: Whether the client shows the output.
    shown: bool = True
    #: The seconds over which equal lines are folded, if they are.
    window: float | None = None


class ProcExited(NamedTuple):
    proc_id: str
    exit_info: ExitInfo


LogEvent: TypeAlias = ProcStarted | ProcOutput | LogOptions | ProcExited
