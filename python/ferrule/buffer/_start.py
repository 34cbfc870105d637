"""Starts transfers, and falls back to the next backend when one proves unusable."""

from __future__ import annotations

from collections.abc import Sequence
from time import time_ns
from typing import TypeAlias

from ferrule._errors import FerruleError, FerruleValueError
from ferrule._future import (
    Future,
    deadline_after,
    error_of,
    failed,
    is_settled,
    resolved,
    succeeded,
    time_left,
)
from ferrule._native.transfer import Item
from ferrule._timeline import TRACE, record_span
from ferrule.buffer import _adapters, _process, _settings
from ferrule.buffer._adapters import Adapter, Local
from ferrule.buffer._errors import BufferRefusedError, UnavailableError
from ferrule.buffer._futures import JoinedFuture
from ferrule.buffer._memory import Finish
from ferrule.buffer._peer import Peer, refusal
from ferrule.buffer._target import Target

#: One read or write, and its buffer.
Step: TypeAlias = tuple[Target, Item]


def check_timeout(timeout: object) -> None:
    if timeout is not None and not (isinstance(timeout, (int, float)) and timeout >= 0):
        raise FerruleValueError(f"timeout must be seconds from 0 up, or None, not {timeout!r}.")


def copy_small(target: Target, memory: object, write: bool, offset: int) -> bool:
    """The shortcut for a small `local` transfer. After False, take the general path."""
    return (
        target.local_under == (_settings.BACKEND.get(), len(_adapters.automatic))
        and not TRACE.get()
        and target.remote.copy_small(memory, write, offset)
    )


def start_one(target: Target, item: Item, timeout: float | None, write: bool) -> Future[None]:
    """`start` without the grouping, which is a good part of a small transfer's time."""
    try:
        adapter = target.peer.choose(target.forced, target.tickets, target.refused)
    except FerruleError as error:
        return failed(error.with_traceback(None))
    is_local = isinstance(adapter, Local) and not target.peer.on_device
    target.local_under = (_settings.BACKEND.get(), len(_adapters.automatic)) if is_local else None
    future = _attempt(target.peer, adapter, [(target, item)], timeout, None, ())
    if write and not is_settled(future):
        _process.current.finish_before_exit(future)
    return future


def start(
    steps: Sequence[Step],
    timeout: float | None,
    writes: bool,
    finishes: Sequence[Finish] = (),
    used: set[str] | None = None,
) -> Future[None]:
    """`finishes` run after success, and `used` gains the name of each backend that served."""
    future = _dispatch(steps, timeout, used, ())
    if finishes:

        def finish(error: BaseException | None) -> None:
            if error is not None:
                raise error
            for call in finishes:
                call()

        future = JoinedFuture([future], finish)
    if writes and not is_settled(future):
        _process.current.finish_before_exit(future)
    return future


def _dispatch(
    steps: Sequence[Step], timeout: float | None, used: set[str] | None, tried: tuple[str, ...]
) -> Future[None]:
    """`tried` names the backends that have refused these steps."""
    groups: dict[tuple[Peer, Adapter], list[Step]] = {}
    last = None
    try:
        for step in steps:
            target, _ = step
            if target is not last:
                last = target
                adapter = target.peer.choose(
                    target.forced, target.tickets, (*target.refused, *tried)
                )
                group = groups.setdefault((target.peer, adapter), [])
            group.append(step)
    except FerruleError as error:
        return failed(error.with_traceback(None))
    # One owner's buffers on `local` are checked together, before any of their bytes move.
    for peer, adapter in list(groups):
        if adapter is _adapters.MAPPED and (peer, _adapters.LOCAL) in groups:
            groups[peer, _adapters.LOCAL] += groups.pop((peer, adapter))
    parts = [_attempt(*way, some, timeout, used, tried) for way, some in groups.items()]
    if len(parts) == 1:
        return parts[0]
    return JoinedFuture(parts) if parts else resolved(None)


def _attempt(
    peer: Peer,
    adapter: Adapter,
    steps: list[Step],
    timeout: float | None,
    used: set[str] | None,
    tried: tuple[str, ...],
) -> Future[None]:
    items = [item for _, item in steps]
    tickets = [target.tickets[adapter.name] for target, _ in steps] if adapter.ticketed else ()
    started = time_ns() if TRACE.get() else 0
    try:
        future = adapter.submit(peer.owner, peer.on_device, items, tickets, timeout)
    except FerruleError as error:
        # Its traceback would keep the caller's memory pinned.
        future = failed(error.with_traceback(None))
    if started:
        _record(future, adapter.name, items, started)
    if adapter is _adapters.TCP or succeeded(future):
        if used is not None:
            used.add(adapter.name)
        return future
    return _with_fallback(future, peer, adapter, steps, timeout, used, tried)


def _record(future: Future[None], backend: str, items: Sequence[Item], started: int) -> None:
    """Adds a transfer to the timeline when it ends."""
    ways = "+".join(sorted({"write" if item.write else "read" for item in items}))
    details: dict[str, object] = {"bytes": sum(item.nbytes for item in items), "backend": backend}

    def ended(_: object) -> None:
        if (error := error_of(future)) is not None:
            details["error"] = type(error).__name__
        record_span(f"{ways} over {backend}", "transfers", started, time_ns(), details)

    future.add_done_callback(ended)


def _with_fallback(
    future: Future[None],
    peer: Peer,
    adapter: Adapter,
    steps: list[Step],
    timeout: float | None,
    used: set[str] | None,
    tried: tuple[str, ...],
) -> Future[None]:
    deadline = deadline_after(timeout)
    forced = _settings.BACKEND.get() or any(target.forced for target, _ in steps)

    def continuation(error: BaseException | None) -> Future[None] | None:
        try:
            if isinstance(error, UnavailableError):
                if forced:
                    raise refusal(adapter, error)
                peer.pass_over(adapter, error)
                # The error does not say which buffer was refused, so a batch of several marks none.
                if isinstance(error, BufferRefusedError) and len({t.region for t, _ in steps}) == 1:
                    for target, _ in steps:
                        target.refused[adapter.name] = str(error).rstrip(".")
                return _dispatch(steps, time_left(deadline), used, (*tried, adapter.name))
            if used is not None:
                used.add(adapter.name)
            return None if error is None else failed(error)
        finally:
            steps.clear()

    return JoinedFuture([future], continuation)
