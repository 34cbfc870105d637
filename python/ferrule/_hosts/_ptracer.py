"""Letting the procs of an allocation copy each other's memory under Yama.

With `kernel.yama.ptrace_scope=1`, Ubuntu's default, only a process's ancestors may copy its memory,
which is how the `local` backend works. A process can name one other, and so admit that one and its
descendants. Naming the agent admits the allocation's procs, and no other process of the user.
"""

from __future__ import annotations

import os
from contextlib import suppress

from ferrule._hosts._settings import ADMIT_PROCS
from ferrule._native import transfer

#: The living agents that this process would admit. Only the first can be.
_agents: list[int] = []
os.register_at_fork(after_in_child=_agents.clear)


def _name_first() -> None:
    # Where this fails, a reader falls back to the next backend and says why.
    with suppress(OSError), open("/proc/sys/kernel/yama/ptrace_scope") as scope:
        if scope.read().strip() == "1" and ADMIT_PROCS.get():
            transfer.admit(_agents[0])


def admit_agent(pid: int) -> None:
    """Admits an agent and its descendants, now or once the agents before it have ended."""
    _agents.append(pid)
    if _agents[0] == pid:
        _name_first()


def forget_agent(pid: int) -> None:
    """For an agent that has ended. The kernel has already withdrawn what it was granted."""
    was_first = _agents[:1] == [pid]
    with suppress(ValueError):
        _agents.remove(pid)
    if was_first and _agents:
        _name_first()
