"""Where threads and tasks are, and which calls they wait for. It all comes from their frames, so
a call pays nothing for it."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from itertools import groupby
from types import FrameType
from typing import Any

from ferrule._messaging import MeshReply, Reply, apply_backpressure

_INNER_FRAMES, _OUTER_FRAMES = 8, 3
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
#: How deep the tasks that a task waits for are followed.
_MAX_DEPTH = 4


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_plumbing(frame: FrameType) -> bool:
    return _package(frame) in ("ferrule", "threading", "asyncio", "selectors")


def _is_library(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    return path.startswith((_STANDARD_LIBRARY, "<frozen")) or "-packages/" in path


def describe_stack(frames: list[FrameType]) -> list[str]:
    """Of a deep stack: both ends, and the innermost frames of the user's own files."""
    frames = [frame for frame in frames if not is_plumbing(frame)]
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


def all_frames(frame: FrameType | None) -> list[FrameType]:
    """Innermost first."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def thread_frames(frame: FrameType | None) -> list[FrameType]:
    """Innermost first, up to the runtime's entry point."""
    frames = all_frames(frame)
    # The outermost ones are the thread's own start, or the script that a proc boots from.
    while frames and not str(frames[-1].f_globals.get("__name__")).startswith("ferrule."):
        frames.pop()
    return frames


def task_frames(task: Any) -> list[FrameType]:
    """Innermost first. An `__await__` is a generator, and the rest are coroutines."""
    step, frames = task.get_coro(), []
    while frame := getattr(step, "cr_frame", None) or getattr(step, "gi_frame", None):
        frames.append(frame)
        step = getattr(step, "cr_await", None) or getattr(step, "gi_yieldfrom", None)
    return frames[::-1]


def tasks_of(frames: Iterable[FrameType]) -> list[Any]:
    """The tasks of the event loop that a thread with these frames is running, if it is."""
    for frame in frames:
        if _package(frame) == "asyncio" and frame.f_code.co_name == "run_forever":
            return list(sys.modules["asyncio"].all_tasks(frame.f_locals["self"]))
    return []


def waits_in(frames: Iterable[FrameType], task: Any = None, depth: int = 0) -> list[dict[str, Any]]:
    """The calls that these frames, of a thread or of `task`, cannot go on without."""
    waits: dict[tuple[int, str], dict[str, Any]] = {}
    for frame in frames:
        if _package(frame) == "ferrule":
            for wait in _waits_of_frame(frame):
                waits[wait["call"], wait["id"]] = wait
    if task is not None and depth < _MAX_DEPTH:
        for child in _awaited_tasks(task):
            for wait in waits_in(task_frames(child), child, depth + 1):
                waits[wait["call"], wait["id"]] = wait
    return list(waits.values())


def _waits_of_frame(frame: FrameType) -> Iterator[dict[str, Any]]:
    found: list[tuple[Any, str, object]] = []
    if frame.f_code is apply_backpressure.__code__:
        found = [
            (link, "<room in its queue>", link) for link in [frame.f_locals.get("link")] if link
        ]
    elif frame.f_code.co_name in ("_wait", "awaited", "__await__"):
        names = frame.f_locals
        future = names.get("self") or names.get("future")
        if isinstance(future, (Reply, MeshReply)):
            found = [(link, endpoint, future) for link, endpoint in future.unanswered()]
    for link, endpoint, call in found:
        yield {
            "id": f"{link.address.id}/{link.inbox}",
            "name": link.name,
            "rank": link.rank,
            "endpoint": endpoint,
            # The same in two looks only if the wait has lasted between them.
            "call": id(call),
        }


def _awaited_tasks(task: Any) -> list[Any]:
    """Those that a task awaits, directly or through `gather`, `wait_for` or a `TaskGroup`.

    asyncio has no public way to ask before Python 3.14, so a missing attribute means none.
    """
    waiter = getattr(task, "_fut_waiter", None)
    found = [waiter, *getattr(waiter, "_children", ())]
    for frame in task_frames(task):
        if _package(frame) == "asyncio":
            names = frame.f_locals
            found += [names.get("fut"), *list(getattr(names.get("self"), "_tasks", ()))]
    return [each for each in found if hasattr(each, "get_coro")]
