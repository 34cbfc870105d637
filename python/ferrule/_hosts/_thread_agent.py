"""Procs that are threads of this process, for tests and debuggers."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ferrule._errors import ResourceLimitError
from ferrule._hosts._agent import Agent
from ferrule._hosts._allocation import Placement
from ferrule._hosts._environment import ProcOverrides, SpawnEnvironment
from ferrule._hosts._record import ProcRecord
from ferrule._hosts._requests import Host
from ferrule._messaging import STOPPED, ExitInfo, job, new_id
from ferrule._runtime import STOP, ActorRunner, Proc, current_runner, main_proc, start_control
from ferrule._shape import NO_DIMENSIONS
from ferrule._threads import call_later, start_thread

_running: dict[object, tuple[_ThreadAgent, ProcRecord]] = {}


class _Router:
    """Stands in for `sys.stdout` or `sys.stderr`: threads share their file descriptors."""

    def __init__(self, file: Any, stream: int) -> None:
        self.file, self._stream = file, stream

    def write(self, text: str) -> int:
        runner = current_runner()
        found = _running.get(runner.proc) if runner else None
        if found is None:
            return int(self.file.write(text) or 0)
        agent, record = found
        with agent.lock:
            agent.note_output(record, self._stream, text.encode("utf-8", "backslashreplace"))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.file, name)


def _route_output() -> None:
    """Routes while any proc is running, and not otherwise."""
    for stream, name in ((1, "stdout"), (2, "stderr")):
        file = getattr(sys, name)
        if _running and file is not None and not isinstance(file, _Router):
            setattr(sys, name, _Router(file, stream))
        elif not _running and isinstance(file, _Router):
            setattr(sys, name, file.file)


class _ThreadAgent(Agent):
    def __init__(self, inbox: str) -> None:
        super().__init__(inbox, job().address.id)
        #: Each running proc, with its control service.
        self._procs: dict[str, tuple[Proc, ActorRunner]] = {}

    def node_of(self, id: str) -> str:
        return job().address.node

    def launch(self, record: ProcRecord, environment: SpawnEnvironment, own: ProcOverrides) -> None:
        proc = Proc(record.address, record.point)
        control = start_control(proc)
        self._procs[record.id] = proc, control
        proc.die = lambda code: self._finish(
            record, ExitInfo(f"its proc exited with status {code}"), code
        )
        _running[proc] = self, record
        _route_output()

        def serve() -> None:
            control.enter()
            proc.serve()
            self._finish(record, STOPPED, 0)

        start_thread(record.name, serve)

    def end(self, record: ProcRecord, grace: float) -> None:
        # A thread cannot be killed. One that will not stop is cut off from all messages.
        self.later(grace, lambda: self._finish(record, STOPPED, None))

    def later(self, seconds: float, action: Callable[[], object]) -> None:
        def run() -> None:
            with self.lock:
                action()

        # Python 3.12 starts no thread at exit, where the wait has a limit of its own.
        with suppress(ResourceLimitError):
            call_later(seconds, run)

    def _finish(self, record: ProcRecord, why: ExitInfo, code: int | None) -> None:
        with self.lock:
            if record.id not in self._procs:
                return
            proc, control = self._procs.pop(record.id)
            del _running[proc]
            _route_output()
            proc.exit_info = why
            for runner in [*proc.runners.values(), control]:
                runner.close_inbox(why)
            proc.quit(0.0)
            self.note_exit(record, why.reason, None, code)
            self.note_gone([record])


class ThreadHost(Placement):
    """This process as a host, whose procs are threads."""

    def __init__(self) -> None:
        inbox = new_id()
        main_proc().start_service(inbox, "agent", lambda: _ThreadAgent(inbox))
        super().__init__(NO_DIMENSIONS, [Host(job().address, inbox, threads=True)])

    def release(self) -> None:
        self.hosts[0].link().tell(STOP)
