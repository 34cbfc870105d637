"""What `status()` shows: the state actor's record of each proc, and the proc's own account."""

from __future__ import annotations

import os
import sys
from time import monotonic

from ferrule._errors import SupervisionError
from ferrule.actor._job import job

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ferrule._future import Future
    from ferrule.actor._cell import Cell
    from ferrule.actor._control import Proc

#: How long `status()` waits for a proc's own account before calling it unresponsive.
ACTIVITY_TIMEOUT = 2.0


class ActorStatus:
    """One actor in `status()`. `state` is "starting", "idle", "busy" or "failed"."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.name: str = fields["name"]
        self.state: str = fields["state"]
        #: The endpoint that has been running longest, for how long, and where it is now.
        self.endpoint: str | None = fields.get("endpoint")
        self.seconds: float = fields.get("seconds", 0.0)
        self.stack: list[str] = fields.get("stack", [])
        self.reason: str = fields.get("reason", "")
        #: By endpoint: calls that wait for the actor to use their response port.
        self.unanswered: dict[str, int] = fields.get("unanswered", {})

    def __repr__(self) -> str:
        doing = f" in {self.endpoint} for {self.seconds:.1f} s" if self.endpoint else ""
        first = f"{self.name}: {self.state}{doing}" + (f": {self.reason}" if self.reason else "")
        owed = (f"  unanswered calls of {name}: {n}" for name, n in self.unanswered.items())
        return "\n".join([first, *(f"  at {frame}" for frame in self.stack), *owed])


class ProcStatus:
    """One proc in `status()`.

    `state` is "pending", "starting", "running", "unresponsive", "stopped" or "failed".
    """

    def __init__(self, rank: int, fields: dict[str, Any]) -> None:
        self.rank = rank
        self.state: str = fields["state"]
        self.reason: str = fields.get("reason", "")
        self.host: str | None = fields.get("host")
        self.pid: int | None = fields.get("pid")
        self.signal: int | None = fields.get("signal")
        self.exit_code: int | None = fields.get("exit_code")
        self.actors = [ActorStatus(actor) for actor in fields.get("actors", ())]
        #: Bytes that the proc has sent and their receiver has not taken, by receiver.
        self.unsent: dict[str, int] = fields.get("unsent", {})

    def __repr__(self) -> str:
        where = f" (pid {self.pid} on {self.host})" if self.pid else ""
        lines = [f"rank {self.rank}{where}: {self.state}" + (self.reason and f": {self.reason}")]
        lines += [f"  {line}" for actor in self.actors for line in repr(actor).split("\n")]
        lines += [f"  {size} bytes wait for {who}" for who, size in self.unsent.items()]
        return "\n".join(lines)


class MeshStatus(list[ProcStatus]):
    """One entry for each rank. It prints as a report."""

    def __repr__(self) -> str:
        from ferrule._text import printable

        return "\n".join(printable(line) for proc in self for line in repr(proc).split("\n"))


def _place(frame: Any) -> list[str]:
    if str(frame.f_globals.get("__name__")).startswith(("ferrule.", "threading", "asyncio.")):
        return []
    return [f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"]


def _thread_stack(thread: int) -> list[str]:
    """Innermost first, without the runtime's own frames."""
    frame, stack = sys._current_frames().get(thread), []
    while frame is not None:
        stack += _place(frame)
        frame = frame.f_back
    return stack[:8]


def _task_stack(task: Any) -> list[str]:
    coroutine, stack = task.get_coro(), []
    while getattr(coroutine, "cr_frame", None) is not None:
        stack += _place(coroutine.cr_frame)
        coroutine = coroutine.cr_await
    return stack[::-1][:8]


def _describe_actor(cell: Cell) -> dict[str, Any]:
    if cell.start_failure is not None:
        return {"name": cell.name, "state": "failed", "reason": cell.start_failure[0]}
    waiting = list(cell.unanswered.values())
    fields = {"name": cell.name, "unanswered": {name: waiting.count(name) for name in set(waiting)}}
    doing, since, tasks = cell.doing, cell.since, list(cell.tasks.items())
    if doing is not None:
        stack = _thread_stack(cell.thread)
    elif tasks:
        task, (doing, since) = tasks[0]
        stack = _task_stack(task)
    else:
        return {**fields, "state": "idle"}
    return {
        **fields,
        "state": "starting" if doing == "__init__" else "busy",
        "endpoint": doing,
        "seconds": monotonic() - since,
        "stack": stack,
    }


def describe_proc(proc: Proc) -> dict[str, Any]:
    links = list(job().links.values())
    fields: dict[str, Any] = {
        "state": "running",
        "pid": os.getpid(),
        "host": os.uname().nodename,
        "actors": [_describe_actor(cell) for cell in list(proc.cells.values())],
        "unsent": {str(link): link.conn.queued for link in links if link.conn.queued},
    }
    if not proc.booted._done:
        at = "".join(f" at {frame}" for frame in _thread_stack(proc.main_thread)[:1])
        fields.update(state="starting", reason=f"its bootstrap is running{at}")
    elif proc.booted._error is not None:
        fields.update(state="failed", reason=f"its bootstrap raised {proc.booted._error!r}")
    return fields


def interpret(account: Future[dict[str, Any]]) -> dict[str, Any]:
    """What a call of `describe_proc` shows, whether or not it was answered."""
    if not account.done():
        return {
            "state": "unresponsive",
            "reason": f"no answer in {ACTIVITY_TIMEOUT:g} s: it is suspended, or still starting, "
            "or native code in it holds the GIL",
        }
    error = account._error
    if error is None:
        return account._value
    if not isinstance(error, SupervisionError):
        return {"state": "failed", "reason": str(error)}
    return {
        "state": "stopped" if error.stopped else "failed",
        "reason": str(error),
        "signal": error.signal,
        "exit_code": error.exit_code,
    }
