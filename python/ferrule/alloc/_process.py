"""Procs that are processes on this host."""

from __future__ import annotations

import os

from ferrule._errors import AllocationError
from ferrule._text import with_output
from ferrule.actor._context import NOWHERE
from ferrule.actor._host_mesh import Host, child_environ
from ferrule.actor._job import Address, job, new_id
from ferrule.alloc._allocator import Allocator, Placement, state_actor_beside
from ferrule.alloc._launch import AGENT_INBOX, command, describe_status, job_config, launch
from ferrule.alloc._python import find_python

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from ferrule.actor._link import Link


class AgentProcess:
    """An agent that is a child of this process."""

    def __init__(self, python: str, name: str, config: dict[str, Any]) -> None:
        self._job, self._python = job(), python
        self.reaped = False
        self._obituary = ""
        # Non-blocking at both ends: it is read only if the agent dies, and must never hold it up.
        self._output, writer = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        try:
            # -S: an agent needs no site-packages, whose .pth files can take longer than the rest.
            argv = command(python, "agent", "-S")
            config = {**config, "python": python}
            self._pid, self._lifeline = launch(
                argv, child_environ(), name, config, (writer, writer)
            )
        except OSError as error:
            os.close(self._output)
            raise AllocationError(f"Cannot start {python}: {error}.") from error
        finally:
            os.close(writer)
        self._job.lifelines.add(self._lifeline)

    def end(self) -> None:
        """Returns when the agent, and so all that it started, has gone."""
        with self._job.lock:
            reaped, self.reaped = self.reaped, True
        if reaped:
            return
        self._job.cut(self._lifeline)
        try:
            os.kill(self._pid, 18)  # SIGCONT: a suspended agent would never see the cut.
            how = describe_status(os.waitpid(self._pid, 0)[1])[0]
        except (ChildProcessError, ProcessLookupError):
            how = "ended"
        try:
            output = os.read(self._output, 1 << 16).decode(errors="replace").splitlines()
        except BlockingIOError:
            output = []
        os.close(self._output)
        self._obituary = with_output(f"its process (run by {self._python}) {how}.", output[-20:])

    def obituary(self) -> str:
        self.end()
        return self._obituary


class _OneHost(Placement):
    def __init__(self, python: str) -> None:
        name = new_id()
        address = Address(name, name, job().address.site, None)
        super().__init__(NOWHERE, [Host(address, AGENT_INBOX)])
        self._agent = AgentProcess(python, name, job_config(address))
        job().obituaries[name] = self._agent.obituary

    def release(self) -> None:
        self._agent.end()

    def is_lost(self) -> bool:
        return self._agent.reaped


class ProcessAllocator(Allocator):
    """Procs are processes on this host. The state actor runs beside the client, in the agent's
    process, and starts before the first proc.

    `python` is their interpreter, by default this one. It needs no Ferrule of its own.
    """

    def __init__(self, python: str | os.PathLike[str] | None = None) -> None:
        self._python = python

    def start_hosts(self) -> Placement:
        return _OneHost(find_python(self._python))

    def start_state_actor(self, agents: Sequence[Link]) -> tuple[Address, str]:
        return state_actor_beside(agents[0])
