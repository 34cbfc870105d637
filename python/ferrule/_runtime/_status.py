"""What `status()` shows: the state actor's record of each proc, and the proc's own account."""

from __future__ import annotations

import os
import sys
from time import monotonic
from typing import Any

from ferrule._errors import SupervisionError
from ferrule._future import Future, error_of, is_settled
from ferrule._messaging import open_links
from ferrule._runtime._proc import Proc
from ferrule._runtime._runner import ActorRunner

#: How long `status()` waits for a proc's own account before calling it unresponsive.
ACTIVITY_TIMEOUT = 2.0


class ActorStatus:
    """One actor in `status()`. `state` is "starting", "idle", "busy" or "failed".

    Args:
        fields: The attributes, by name. `name` and `state` are required.
    """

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
        running = f" in {self.endpoint} for {self.seconds:.1f} s" if self.endpoint else ""
        first = f"{self.name}: {self.state}{running}" + (f": {self.reason}" if self.reason else "")
        owed = (f"  unanswered calls of {name}: {n}" for name, n in self.unanswered.items())
        return "\n".join([first, *(f"  at {frame}" for frame in self.stack), *owed])


class ProcStatus:
    """One proc in `status()`.

    `state` is "pending", "starting", "running", "unresponsive", "stopped" or "failed".

    Args:
        rank: Its place in the mesh that was asked.
        fields: The other attributes, by name. `state` is required.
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


def _describe_frame(frame: Any) -> list[str]:
    if str(frame.f_globals.get("__name__")).startswith(("ferrule.", "threading", "asyncio.")):
        return []
    return [f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"]


def _thread_stack(thread: int) -> list[str]:
    """Innermost first, without the runtime's own frames."""
    frame, stack = sys._current_frames().get(thread), []
    while frame is not None:
        stack += _describe_frame(frame)
        frame = frame.f_back
    return stack[:8]


def _task_stack(task: Any) -> list[str]:
    coroutine, stack = task.get_coro(), []
    while getattr(coroutine, "cr_frame", None) is not None:
        stack += _describe_frame(coroutine.cr_frame)
        coroutine = coroutine.cr_await
    return stack[::-1][:8]


def _describe_actor(runner: ActorRunner) -> dict[str, Any]:
    if runner.start_failure is not None:
        return {"name": runner.name, "state": "failed", "reason": runner.start_failure.summary}
    waiting = list(runner.responder.unanswered.values())
    fields = {
        "name": runner.name,
        "unanswered": {name: waiting.count(name) for name in set(waiting)},
    }
    running, since, tasks = runner.running, runner.since, list(runner.tasks.items())
    if running is not None:
        stack = _thread_stack(runner.thread)
    elif tasks:
        task, (running, since) = tasks[0]
        stack = _task_stack(task)
    else:
        return {**fields, "state": "idle"}
    return {
        **fields,
        "state": "starting" if running == "__init__" else "busy",
        "endpoint": running,
        "seconds": monotonic() - since,
        "stack": stack,
    }


def describe_proc(proc: Proc) -> dict[str, Any]:
    links = open_links()
    fields: dict[str, Any] = {
        "state": "running",
        "pid": os.getpid(),
        "host": os.uname().nodename,
        "actors": [_describe_actor(runner) for runner in list(proc.runners.values())],
        "unsent": {str(link): link.conn.queued for link in links if link.conn.queued},
    }
    if not is_settled(proc.booted):
        at = "".join(f" at {frame}" for frame in _thread_stack(proc.main_thread)[:1])
        fields.update(state="starting", reason=f"its bootstrap is running{at}")
    elif error_of(proc.booted) is not None:
        fields.update(state="failed", reason=f"its bootstrap raised {error_of(proc.booted)!r}")
    return fields


def interpret_activity(activity: Future[dict[str, Any]]) -> dict[str, Any]:
    """The fields of a `ProcStatus`, from a call of `describe_proc` that may have no answer."""
    if not activity.done():
        return {
            "state": "unresponsive",
            "reason": f"no answer in {ACTIVITY_TIMEOUT:g} s: it is suspended, or still starting, "
            "or native code in it holds the GIL",
        }
    error = error_of(activity)
    if error is None:
        return activity.get()
    if not isinstance(error, SupervisionError):
        return {"state": "failed", "reason": str(error)}
    return {
        "state": "stopped" if error.stopped else "failed",
        "reason": str(error),
        "signal": error.signal,
        "exit_code": error.exit_code,
    }
