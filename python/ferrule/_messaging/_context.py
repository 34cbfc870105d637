"""Which actor, and which of its messages, the running code belongs to."""

from __future__ import annotations

import os
from contextvars import ContextVar
from typing import Protocol

from ferrule._messaging._address import Address
from ferrule._messaging._job import job, job_if_started
from ferrule._shape import NO_DIMENSIONS, Extent, Point


class ProcPlace(Protocol):
    address: Address
    point: Point


class RunningActor(Protocol):
    """What this layer needs to know of `_runtime.ActorRunner`."""

    name: str

    @property
    def proc(self) -> ProcPlace: ...


#: The actor, the extent that was called, the rank in it, and the sender. It is set for every
#: message, where a named tuple would cost 2% of a call; the functions below name its fields.
handling: ContextVar[tuple[RunningActor, Extent, int, Address | None] | None] = ContextVar(
    "ferrule.handling", default=None
)
os.register_at_fork(after_in_child=lambda: handling.set(None))


def current_actor() -> RunningActor | None:
    now = handling.get()
    return now[0] if now else None


def current_sender() -> Address | None:
    """The process that sent the message being handled."""
    now = handling.get()
    return now[3] if now else None


def current_proc() -> ProcPlace:
    """The proc of the running actor, which may be a thread. Outside an actor, this process."""
    actor = current_actor()
    return actor.proc if actor else job()


def current_rank() -> Point:
    """The actor's place in the mesh or slice that was called. Outside an actor, the proc's.

    Returns:
        A point: `.rank` counts through all dimensions, and `["gpus"]` along one.
    """
    if now := handling.get():
        _, extent, rank, _ = now
        return Point(rank, extent)
    started = job_if_started()
    return started.point if started else Point(0, NO_DIMENSIONS)
