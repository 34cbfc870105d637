"""Procs' output and exit statuses, from an agent's events to the text that the client shows."""

from ferrule._hosts.logs._events import LogEvent, LogOptions, ProcExited, ProcOutput, ProcStarted
from ferrule._hosts.logs._files import LogFile
from ferrule._hosts.logs._lines import Lines
from ferrule._hosts.logs._retention import AT_LEAST, Retention
from ferrule._hosts.logs._state import LogQuery, StateActor

__all__ = [
    "AT_LEAST",
    "Lines",
    "LogEvent",
    "LogFile",
    "LogOptions",
    "LogQuery",
    "ProcExited",
    "ProcOutput",
    "ProcStarted",
    "Retention",
    "StateActor",
]
