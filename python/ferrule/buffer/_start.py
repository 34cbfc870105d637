"""Starts transfers, and falls back to the next backend when one proves unusable."""

from __future__ import annotations

from ferrule._errors import FerruleError, FerruleTypeError, FerruleValueError
from ferrule._future import failed, resolved
from ferrule._native.transfer import Item
from ferrule.buffer import _paths, _process, _settings
from ferrule.buffer._errors import BufferRefusedError, RangeError, UnavailableError
from ferrule.buffer._futures import Joined, deadline_after, time_left
from ferrule.buffer._route import refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from ferrule._future import Future
    from ferrule._native.transfer import Block
    from ferrule.buffer._handle import RDMABuffer
    from ferrule.buffer._memory import Finish
    from ferrule.buffer._paths import Path, Step
    from ferrule.buffer._route import Route


def check_timeout(timeout: object) -> None:
    if timeout is not None and not (isinstance(timeout, (int, float)) and timeout >= 0):
        raise FerruleValueError(f"timeout must be seconds from 0 up, or None, not {timeout!r}.")


def make_step(
    handle: RDMABuffer,
    block: Block,
    write: bool,
    offset: int,
    strided: tuple[Sequence[int], Sequence[int], int] | None = None,
) -> Step:
    try:
        return handle, Item(handle._remote, block, write, offset, strided)
    except OverflowError:
        what = f"offset {offset}" + (f" with shape {strided[0]}" if strided else "")
        raise RangeError(
            f"The {what} is outside the buffer, which has {handle.size()} bytes. Offsets count "
            "bytes from its start, and cannot be negative."
        ) from None
    except TypeError as error:
        raise FerruleTypeError(f"Offsets, shapes and strides are whole numbers: {error}") from None


def start_one(step: Step, timeout: float | None, write: bool) -> Future[None]:
    """`start` without the grouping, which is a good part of a small transfer's time."""
    handle = step[0]
    try:
        path = handle._route.choose(handle._forced, handle._tickets, handle._refused)
    except FerruleError as error:
        return failed(error.with_traceback(None))
    future = _attempt(handle._route, path, [step], timeout, None, ())
    if write and not future._done:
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

        future = Joined([future], finish)
    if writes and not future._done:
        _process.current.finish_before_exit(future)
    return future


def _dispatch(
    steps: Sequence[Step], timeout: float | None, used: set[str] | None, tried: tuple[str, ...]
) -> Future[None]:
    """`tried` names the backends that have refused these steps."""
    groups: dict[tuple[Route, Path], list[Step]] = {}
    last = None
    try:
        for step in steps:
            if step[0] is not last:
                last = step[0]
                route = last._route
                path = route.choose(last._forced, last._tickets, (*last._refused, *tried))
                group = groups.setdefault((route, path), [])
            group.append(step)
    except FerruleError as error:
        return failed(error.with_traceback(None))
    parts = [_attempt(*way, some, timeout, used, tried) for way, some in groups.items()]
    if len(parts) == 1:
        return parts[0]
    return Joined(parts) if parts else resolved(None)


def _attempt(
    route: Route,
    path: Path,
    steps: list[Step],
    timeout: float | None,
    used: set[str] | None,
    tried: tuple[str, ...],
) -> Future[None]:
    try:
        future = path.submit(route, steps, timeout)
    except FerruleError as error:
        # Its traceback would keep the caller's memory pinned.
        future = failed(error.with_traceback(None))
    if path is _paths.TCP or (future._done and future._error is None):
        if used is not None:
            used.add(path.name)
        return future
    return _or_next(future, route, path, steps, timeout, used, tried)


def _or_next(
    future: Future[None],
    route: Route,
    path: Path,
    steps: list[Step],
    timeout: float | None,
    used: set[str] | None,
    tried: tuple[str, ...],
) -> Future[None]:
    deadline = deadline_after(timeout)
    forced = _settings.BACKEND.get() or any(handle._forced for handle, _ in steps)

    def sequel(error: BaseException | None) -> Future[None] | None:
        try:
            if isinstance(error, UnavailableError):
                if forced:
                    raise refusal(path, error)
                route.pass_over(path, error)
                # A batch moves on as a whole, and leaves open which of its buffers is at fault.
                if isinstance(error, BufferRefusedError) and len({step[0] for step in steps}) == 1:
                    for handle, _ in steps:
                        handle._refused[path.name] = str(error).rstrip(".")
                return _dispatch(steps, time_left(deadline), used, (*tried, path.name))
            if used is not None:
                used.add(path.name)
            return None if error is None else failed(error)
        finally:
            steps.clear()

    return Joined([future], sequel)
