"""A process's account of itself for `ferrule status`: more than `status()` gives, in plain data."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from ferrule._messaging import JobLocal, known_members
from ferrule._runtime._debugger import sessions
from ferrule._runtime._proc import Proc
from ferrule._runtime._stacks import all_frames, describe_stack, task_frames, tasks_of, waits_in
from ferrule._runtime._status import describe_proc

_MAX_TASKS = 16

#: By name: what a higher layer adds to the account. Each runs on the control thread, so it must not
#: block, and returns plain data.
status_sections: JobLocal[dict[str, Callable[[], object]]] = JobLocal(lambda _: {})


def resident_bytes(pid: int) -> int | None:
    try:
        with open(f"/proc/{pid}/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE")
    except OSError:
        return None


def _main_program() -> list[dict[str, Any]]:
    """The main thread, or the tasks of its event loop, in the form of actors."""
    frames = all_frames(sys._current_frames().get(threading.main_thread().ident or 0))
    places = [("main thread", frames, None)]
    places += [(f"task {t.get_name()}", task_frames(t), t) for t in tasks_of(frames)[:_MAX_TASKS]]
    return [
        {"name": name, "state": "busy", "stack": stack, "waits_for": waits_in(frames, task)}
        for name, frames, task in places
        if (stack := describe_stack(frames))
    ]


def inspect_proc(proc: Proc) -> dict[str, Any]:
    account = describe_proc(list(proc.runners.values()), proc.booted, proc.main_thread)
    account.update(rank=proc.point.rank, is_meshed=bool(proc.point.extent))
    if proc.address.node == proc.address.id:
        if proc.address.agent is None:
            account["actors"][:0] = _main_program()
        account.update(
            memory=resident_bytes(os.getpid()),
            members=known_members(),
            sections={name: report() for name, report in status_sections.get().copy().items()},
            breakpoints=[
                {"thread": session.thread, "name": session.name, "where": where}
                for session in sessions.copy().values()
                if (where := session.where)
            ],
        )
    return account
