"""What `status()` shows: the state actor's record of each proc, and the proc's own account."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from time import monotonic
from types import FrameType
from typing import Any

from ferrule._errors import SupervisionError, UnreachableError
from ferrule._future import Future, error_of, is_settled
from ferrule._messaging import label, open_links
from ferrule._runtime._debugger import sessions
from ferrule._runtime._runner import ActorRunner
from ferrule._runtime._shared_arguments import Claim
from ferrule._runtime._stacks import (
    describe_stack,
    is_plumbing,
    task_frames,
    thread_frames,
    waits_in,
)
from ferrule._text import plain

#: How long `status()` waits for a proc's own account before calling it unresponsive.
ACTIVITY_TIMEOUT = 2.0
_MAX_WAITS = 8
#: Of an actor's concurrent calls, the waits of the oldest so many are looked for.
_MAX_TASKS = 64


class ActorStatus:
    """One actor in `status()`. `state` is "starting", "idle", "busy", "paused" or "failed".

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
        #: The calls that it waits for, each with the callee's `name`, `rank` and `endpoint`.
        self.waits_for: list[dict[str, Any]] = fields.get("waits_for", [])

    def __repr__(self) -> str:
        running = f" in {self.endpoint} for {self.seconds:.1f} s" if self.endpoint else ""
        first = f"{plain(self.name)}: {self.state}{running}" + (
            f": {self.reason}" if self.reason else ""
        )
        owed = (f"  unanswered calls of {name}: {n}" for name, n in self.unanswered.items())
        waiting = [f"  messages waiting: {self.waiting}"] if self.waiting else []
        calls = [f"{label(w['name'], w['rank'])}: {w['endpoint']}" for w in self.waits_for]
        calls[_MAX_WAITS:] = [f"{len(calls) - _MAX_WAITS} more"] if calls[_MAX_WAITS:] else []
        waits = (f"  waits for {call}" for call in calls)
        return "\n".join(
            [first, *(f"  at {frame}" for frame in self.stack), *waits, *owed, *waiting]
        )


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
        return "\n".join(plain(line) for proc in self for line in repr(proc).split("\n"))


def _runs_a_callback(frame: FrameType) -> bool:
    return (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("asyncio.events", "_run")


def describe_actor(runner: ActorRunner, innermost: Mapping[int, FrameType]) -> dict[str, Any]:
    """The fields of an `ActorStatus`. `innermost` is `sys._current_frames()`."""
    fields: dict[str, Any] = {"name": runner.name, "rank": runner.point.rank}
    fields["id"] = f"{runner.proc.address.id}/{runner.inbox_name}"
    if runner.start_failure is not None:
        return {**fields, "state": "failed", "reason": runner.start_failure.summary}
    fields["unanswered"] = dict(Counter(list(runner.responder.unanswered.values())))
    running, since, tasks = runner.running, runner.since, list(runner.tasks.items())
    frames, scheduler = thread_frames(innermost.get(runner.thread)), runner.scheduler
    users = [frame for frame in frames if not is_plumbing(frame)]
    # Whether it takes no other message until the calls that it waits for are answered.
    blocked, waits = True, waits_in(frames)
    awaited = runner.shared_calls.awaited
    if running == "__init__" and any(frame.f_code is Claim.take.__code__ for frame in frames):
        awaited = running
    if awaited is not None:
        fields["reason"] = f"{awaited} waits for its arguments to reach this host"
    if awaited is not None and (running is not None or not (users or tasks)):
        # No method has begun, and the call to the agent is not the user's.
        state = "starting" if running == "__init__" else "busy"
        seconds, waiting = monotonic() - since, runner.count_waiting()
        return {**fields, "state": state, "since": since, "seconds": seconds, "waiting": waiting}
    if running is None and scheduler is not None and users:
        # A task or a callback is running on the loop, and nothing else can until it yields.
        running, since = users[-1].f_code.co_name, monotonic() - scheduler.blocked_for()
        for task, (name, started) in tasks:
            if task.get_coro().cr_running:
                running, since = name, started
        fields["reason"] = "it holds the event loop"
    elif running is None and scheduler is not None and frames and _runs_a_callback(frames[0]):
        running, since = "a callback", monotonic() - scheduler.blocked_for()
        fields["reason"] = "native code holds the event loop"
    elif running is None and tasks:
        task, (running, since) = tasks[0]
        frames = task_frames(task)
        holding = [each for each, (name, _) in tasks if _holds_back_messages(runner, name)]
        blocked = bool(holding)
        awaiting = holding or [each for each, _ in tasks[:_MAX_TASKS]]
        waits = [wait for each in awaiting for wait in waits_in(task_frames(each), each)]
    elif running is None:
        return {**fields, "state": "idle"}
    state = "starting" if running == "__init__" else "busy"
    if (session := sessions.get(runner.thread)) is not None and session.where:
        state, fields["reason"] = "paused", "it waits in breakpoint()"
        frames = frames[next((at for at, f in enumerate(frames) if f is session.frame), 0) :]
    return {
        **fields,
        "state": state,
        "blocked": blocked,
        "waits_for": waits,
        "since": runner.since,
        "endpoint": running,
        "seconds": monotonic() - since,
        "stack": describe_stack(frames),
        "waiting": runner.count_waiting(),
    }


def _holds_back_messages(runner: ActorRunner, endpoint: str) -> bool:
    declared = runner.endpoints.get(endpoint)
    return declared is not None and not declared.concurrent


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
        stack = describe_stack(thread_frames(innermost.get(main_thread)))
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
