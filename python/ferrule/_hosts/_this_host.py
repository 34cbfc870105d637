"""An agent that is a child of this process, for procs on this host."""

from __future__ import annotations

import os
import signal
from threading import Lock
from typing import Any

from ferrule._errors import AllocationError
from ferrule._hosts._allocation import Placement
from ferrule._hosts._environment import child_environ
from ferrule._hosts._launch import AGENT_INBOX, command, describe_status, job_config, launch
from ferrule._hosts._ptracer import admit_agent, forget_agent
from ferrule._hosts._requests import Host
from ferrule._messaging import Address, host_table, job, new_id
from ferrule._shape import NO_DIMENSIONS
from ferrule._text import with_output

#: This process's ends of its agents' lifelines. Closing one tells that agent to end.
_lifelines: dict[object, int] = {}


def _cut_lifeline(agent: object) -> None:
    if (lifeline := _lifelines.pop(agent, None)) is not None:
        os.close(lifeline)


def _cut_all_lifelines() -> None:
    """A forked child that kept them open would keep the agents alive after its parent."""
    for agent in list(_lifelines):
        _cut_lifeline(agent)


os.register_at_fork(after_in_child=_cut_all_lifelines)


class _AgentProcess:
    """An agent that is a child of this process."""

    def __init__(self, python: str, name: str, config: dict[str, Any]) -> None:
        self._python, self._lock = python, Lock()
        self.reaped = False
        self._exit_reason = ""
        # Non-blocking at both ends: it is read only if the agent dies, and must never hold it up.
        self._output, writer = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        try:
            # -S: an agent needs no site-packages, whose .pth files can take longer than the rest.
            argv = command(python, "agent", "-S")
            config = {**config, "python": python}
            self._pid, _lifelines[self] = launch(
                argv, child_environ(), name, config, (writer, writer)
            )
        except OSError as error:
            os.close(self._output)
            raise AllocationError(f"Cannot start {python}: {error}.") from error
        finally:
            os.close(writer)
        admit_agent(self._pid)

    def end(self) -> None:
        """Returns when the agent, and so all that it started, has gone."""
        with self._lock:
            if not self.reaped:
                self.reaped = True
                self._reap()

    def _reap(self) -> None:
        _cut_lifeline(self)
        forget_agent(self._pid)
        try:
            # A suspended agent would never notice that its lifeline has closed.
            os.kill(self._pid, signal.SIGCONT)
            how = describe_status(os.waitpid(self._pid, 0)[1])[0]
        except (ChildProcessError, ProcessLookupError):
            how = "ended"
        try:
            output = os.read(self._output, 1 << 16).decode(errors="replace").splitlines()
        except BlockingIOError:
            output = []
        os.close(self._output)
        self._exit_reason = with_output(f"its process (run by {self._python}) {how}.", output[-20:])

    def exit_reason(self) -> str:
        self.end()
        return self._exit_reason


class ThisHost(Placement):
    def __init__(self, python: str) -> None:
        name = new_id()
        address = Address.of_process(name, job().address.host_id)
        super().__init__(NO_DIMENSIONS, [Host(address, AGENT_INBOX)])
        self._agent = _AgentProcess(python, name, job_config(address))
        host_table().add_child(name, self._agent.exit_reason)

    def release(self) -> None:
        self._agent.end()

    def is_lost(self) -> bool:
        return self._agent.reaped
