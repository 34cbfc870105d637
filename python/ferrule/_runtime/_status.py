"""What `status()` shows: the state actor's record of each proc, and the proc's own account."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import groupby
from time import monotonic
from types import FrameType
from typing import Any

from ferrule._errors import SupervisionError, UnreachableError
from ferrule._future import Future, error_of, is_settled
from ferrule._messaging import open_links
from ferrule._runtime._runner import ActorRunner

#: How long `status()` waits for a proc's own account before calling it unresponsive.
ACTIVITY_TIMEOUT = 2.0
_INNER_FRAMES, _OUTER_FRAMES = 8, 3
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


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
        #: At least this many messages wait for their turn.
        self.waiting: int = fields.get("waiting", 0)
        #: By endpoint: calls that wait for the actor to use their response port.
        self.unanswered: dict[str, int] = fields.get("unanswered", {})

    def __repr__(self) -> str:
        running = f" in {self.endpoint} for {self.seconds:.1f} s" if self.endpoint else ""
        first = f"{self.name}: {self.state}{running}" + (f": {self.reason}" if self.reason else "")
        owed = (f"  unanswered calls of {name}: {n}" for name, n in self.unanswered.items())
        waiting = [f"  messages waiting: {self.waiting}"] if self.waiting else []
        return "\n".join([first, *(f"  at {frame}" for frame in self.stack), *owed, *waiting])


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
        #: How many processes came before this one in its place.
        self.restarts: int = fields.get("restarts", 0)
        self.signal: int | None = fields.get("signal")
        self.exit_code: int | None = fields.get("exit_code")
        self.actors = [ActorStatus(actor) for actor in fields.get("actors", ())]
        #: Bytes that the proc has sent and their receiver has not taken, by receiver.
        self.unsent: dict[str, int] = fields.get("unsent", {})

    def __repr__(self) -> str:
        where = f" (pid {self.pid} on {self.host})" if self.pid else ""
        where += f", restart {self.restarts}" if self.restarts else ""
        lines = [f"rank {self.rank}{where}: {self.state}" + (self.reason and f": {self.reason}")]
        lines += [f"  {line}" for actor in self.actors for line in repr(actor).split("\n")]
        lines += [f"  {size} bytes wait for {who}" for who, size in self.unsent.items()]
        return "\n".join(lines)


class MeshStatus(list[ProcStatus]):
    """One entry for each rank. It prints as a report."""

    def __repr__(self) -> str:
        from ferrule._text import printable

        return "\n".join(printable(line) for proc in self for line in repr(proc).split("\n"))


def _is_plumbing(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return module.partition(".")[0] in ("ferrule", "threading", "asyncio", "selectors")


def _is_library(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    return path.startswith((_STANDARD_LIBRARY, "<frozen")) or "-packages/" in path


def _describe_stack(frames: list[FrameType]) -> list[str]:
    """Of a deep stack: both ends, and the innermost frames of the user's own files."""
    frames = [frame for frame in frames if not _is_plumbing(frame)]
    own = [index for index, frame in enumerate(frames) if not _is_library(frame)]
    kept = {*range(_INNER_FRAMES), *own[:_OUTER_FRAMES]}
    kept.update(range(len(frames) - _OUTER_FRAMES, len(frames)))
    lines = []
    for is_kept, run in groupby(enumerate(frames), lambda pair: pair[0] in kept):
        if is_kept:
            lines += [f"{f.f_code.co_filename}:{f.f_lineno} in {f.f_code.co_name}" for _, f in run]
        else:
            lines.append(f"... {len(list(run))} more frames")
    return lines


def _thread_frames(frame: FrameType | None) -> list[FrameType]:
    """Innermost first, up to the runtime's entry point."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    # The outermost ones are the thread's own start, or the script that a proc boots from.
    while frames and not str(frames[-1].f_globals.get("__name__")).startswith("ferrule."):
        frames.pop()
    return frames


def _task_frames(task: Any) -> list[FrameType]:
    coroutine, frames = task.get_coro(), []
    while getattr(coroutine, "cr_frame", None) is not None:
        frames.append(coroutine.cr_frame)
        coroutine = coroutine.cr_await
    return frames[::-1]


def describe_actor(runner: ActorRunner, innermost: Mapping[int, FrameType]) -> dict[str, Any]:
    """The fields of an `ActorStatus`. `innermost` is `sys._current_frames()`."""
    if runner.start_failure is not None:
        return {"name": runner.name, "state": "failed", "reason": runner.start_failure.summary}
    unanswered = dict(Counter(list(runner.responder.unanswered.values())))
    fields = {"name": runner.name, "unanswered": unanswered}
    running, since, tasks = runner.running, runner.since, list(runner.tasks.items())
    frames, scheduler = _thread_frames(innermost.get(runner.thread)), runner.scheduler
    users = [frame for frame in frames if not _is_plumbing(frame)]
    if running is None and scheduler is not None and users:
        # A task or a callback is running on the loop, and nothing else can until it yields.
        running, since = users[-1].f_code.co_name, monotonic() - scheduler.blocked_for()
        for task, (name, started) in tasks:
            if task.get_coro().cr_running:
                running, since = name, started
        fields["reason"] = "it holds the event loop"
    elif running is None and tasks:
        task, (running, since) = tasks[0]
        frames = _task_frames(task)
    elif running is None:
        return {**fields, "state": "idle"}
    return {
        **fields,
        "state": "starting" if running == "__init__" else "busy",
        "endpoint": running,
        "seconds": monotonic() - since,
        "stack": _describe_stack(frames),
        "waiting": runner.count_waiting(),
    }


def actor_report(runner: ActorRunner) -> str:
    """One actor, as `status()` prints it."""
    return repr(ActorStatus(describe_actor(runner, sys._current_frames())))


def describe_proc(
    runners: Iterable[ActorRunner], booted: Future[None], main_thread: int
) -> dict[str, Any]:
    """The fields of a `ProcStatus`, as the proc itself sees them."""
    links, innermost = open_links(), sys._current_frames()
    fields: dict[str, Any] = {
        "state": "running",
        "pid": os.getpid(),
        "host": os.uname().nodename,
        "actors": [describe_actor(runner, innermost) for runner in runners],
        "unsent": {str(link): link.conn.queued for link in links if link.conn.queued},
    }
    if not is_settled(booted):
        stack = _describe_stack(_thread_frames(innermost.get(main_thread)))
        at = "".join(f" at {frame}" for frame in stack[:1])
        fields.update(state="starting", reason=f"its bootstrap is running{at}")
    elif error_of(booted) is not None:
        fields.update(state="failed", reason=f"its bootstrap raised {error_of(booted)!r}")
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
    if isinstance(error, UnreachableError):
        return {"state": "unresponsive", "reason": str(error)}
    if not isinstance(error, SupervisionError):
        return {"state": "failed", "reason": str(error)}
    return {
        "state": "stopped" if error.stopped else "failed",
        "reason": str(error),
        "signal": error.signal,
        "exit_code": error.exit_code,
    }
