"""Procs that are threads of this process, for tests and debuggers."""

from __future__ import annotations

import sys

from ferrule.actor._context import NOWHERE, current_cell
from ferrule.actor._control import Proc
from ferrule.actor._host_mesh import Host
from ferrule.actor._job import job, new_id, start_thread
from ferrule.actor._link import STOPPED
from ferrule.actor._stopping import STOP
from ferrule.alloc._agent import Agent, Record
from ferrule.alloc._allocator import Allocator, Placement, state_actor_here

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

    from ferrule.actor._job import Address
    from ferrule.actor._link import Link

_running: dict[Proc, tuple[_ThreadAgent, Record]] = {}


class _Router:
    """Stands in for `sys.stdout` or `sys.stderr`: threads share their file descriptors."""

    def __init__(self, file: Any, stream: int) -> None:
        self.file, self._stream = file, stream

    def write(self, text: str) -> int:
        cell = current_cell()
        found = _running.get(cell.proc) if cell else None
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
        self._procs: dict[str, Proc] = {}

    def node_of(self, id: str) -> str:
        return job().address.node

    def launch(self, record: Record, surroundings: dict[str, Any]) -> None:
        proc = self._procs[record.id] = Proc(record.address, record.point)
        proc.die = lambda code: self._finish(record, f"its proc exited with status {code}", code)
        _running[proc] = self, record
        _route_output()

        def serve() -> None:
            proc.control.enter()
            proc.serve()
            self._finish(record, STOPPED, 0)

        start_thread(record.name, serve)

    def end(self, record: Record, grace: float) -> None:
        # A thread cannot be killed. One that will not stop is cut off from all messages.
        self.later(grace, lambda: self._finish(record, STOPPED, None))

    def later(self, seconds: float, action: Callable[[], object]) -> None:
        from time import sleep

        def run() -> None:
            sleep(seconds)
            with self.lock:
                action()

        try:  # noqa: SIM105 - Python 3.12 starts no thread at exit, where the wait has its own limit
            start_thread("timer", run)
        except RuntimeError:
            pass

    def _finish(self, record: Record, reason: str, code: int | None) -> None:
        with self.lock:
            proc = self._procs.pop(record.id, None)
            if proc is None:
                return
            del _running[proc]
            _route_output()
            proc.end_reason = reason
            for cell in [*proc.cells.values(), proc.control]:
                job().node.close_inbox(cell.inbox_name, reason, True)
            for signal in (proc.bootstrap, proc.stop_requested):
                if not signal._done:
                    signal._resolve(None)
            self.note_end(record, reason, None, code)
            self.note_gone([record])


class _Threads(Placement):
    def release(self) -> None:
        self.hosts[0].link().tell(STOP)


class LocalAllocator(Allocator):
    """Procs are threads of this process, and the state actor runs here too.

    Messages are still pickled, so a program behaves as it will in processes. The procs share this
    process's modules, environment and GIL, and output from C is not collected.
    """

    def start_hosts(self) -> Placement:
        proc, inbox = job().proc, new_id()
        assert proc is not None
        proc.start_service(inbox, "agent", lambda: _ThreadAgent(inbox))
        return _Threads(NOWHERE, [Host(proc.address, inbox, threads=True)])

    def start_state_actor(self, agents: Sequence[Link]) -> tuple[Address, str]:
        return state_actor_here()
