"""What an agent keeps of each proc."""

from __future__ import annotations

import os

from ferrule._errors import AllocationError
from ferrule._hosts._census import ProcSummary, is_suspended
from ferrule._hosts.logs import (
    Lines,
    LogEvent,
    LogFile,
    LogOptions,
    ProcStarted,
)
from ferrule._messaging import (
    Address,
    ExitInfo,
    label,
)
from ferrule._runtime import Port, resident_bytes
from ferrule._shape import Point

TAIL_BYTES = 24 << 10
_TAIL_LINES = 20
#: How `faulthandler` begins its report of a crash. The innermost frames follow.
_CRASH_HEADING = "Fatal Python error:"


class ProcRecord:
    """What the agent knows of one proc. `owner` is the id of the proc that spawned it."""

    def __init__(self, address: Address, name: str, point: Point, owner: str) -> None:
        self.id, self.address, self.name = address.id, address, name
        self.point, self.owner = point, owner
        #: 0 until the proc has a process. `pending` then says what it waits for.
        self.pid = os.getpid()
        self.pending = ""
        self.log_tail = 0
        self.tail = b""
        self.log_file: LogFile | None = None
        self.options = LogOptions(self.id)
        self.stopping = False
        #: Seconds that whoever stops it had waited for earlier messages, before asking the agent.
        self.waited = 0.0
        #: It is being killed to make way for a restart.
        self.replaced = False
        #: It was asked to stop after it had ended.
        self.dismissed = False
        self.exit_info: ExitInfo | None = None
        #: The proc and everything that it started have ended.
        self.gone = False
        self.exit_waiters: list[Port[ExitInfo]] = []
        #: What stopping it has cut short, until whoever stopped it is told.
        self.losses: list[str] = []
        #: Whether the agent has signalled it, after its time to stop.
        self.signalled = False
        #: Says so if it had to be killed, or died while it was stopping.
        self.killed: list[str] = []
        #: The requests to stop that wait for it.
        self.stops: list[StopRequest] = []

    def last_lines(self, crashed: bool = False) -> list[str]:
        lines = Lines().feed(self.tail, final=True)
        headings = [at for at, line in enumerate(lines) if line.startswith(_CRASH_HEADING)]
        if crashed and headings:
            return lines[max(0, headings[-1] - _TAIL_LINES) : headings[-1] + 2 * _TAIL_LINES]
        return lines[-_TAIL_LINES:]

    def open_log_file(self, folder: str) -> None:
        try:
            self.log_file = LogFile(folder, self.name, self.point.rank)
        except OSError as error:
            raise AllocationError(
                f"{os.uname().nodename} cannot make a log file: {error}. Change the setting "
                "log_dir."
            ) from None

    def summary(self) -> ProcSummary:
        end = self.exit_info
        is_process = end is None and self.address.node == self.id and not self.pending
        return ProcSummary(
            *(self.address, self.name, self.point.rank, self.pid),
            exit_info=end and end._replace(output=()),
            dismissed=end is not None and (end.stopped or self.dismissed),
            memory=resident_bytes(self.pid) if is_process else None,
            suspended=is_process and is_suspended(self.pid),
            pending=self.pending,
        )

    def events(self) -> list[LogEvent]:
        host = os.uname().nodename
        started = ProcStarted(
            self.id, self.name, self.point.rank, self.pid, host, self.log_tail, self.pending
        )
        return [started, self.options]


class StopRequest:
    def __init__(self, port: Port[list[str]], records: list[ProcRecord]) -> None:
        self._port, self._records = port, records
        waiting = [record for record in records if not record.gone]
        for record in waiting:
            record.stops.append(self)
        self._left = len(waiting) + 1
        self.count_down()

    def count_down(self) -> None:
        """Answers with the losses once the last proc is gone."""
        self._left -= 1
        if not self._left:
            losses: list[str] = []
            for record in self._records:
                who = label(record.name, record.point.rank)
                losses += [f"{who}: {loss}" for loss in record.killed + record.losses]
                record.killed, record.losses = [], []
            self._port.send(losses)
