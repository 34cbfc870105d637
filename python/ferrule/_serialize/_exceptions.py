"""An endpoint's exception, on its way from the actor to the caller or the owner."""

from __future__ import annotations

from contextlib import suppress
from pickle import dumps, loads
from types import FrameType
from typing import TYPE_CHECKING, NamedTuple

from ferrule._errors import ActorError, ActorStartError, rebuild_exception
from ferrule._public import LazyModule
from ferrule._serialize._settings import MAX_MESSAGE_SIZE
from ferrule._serialize._values import dumps_whole
from ferrule._text import plain, with_output

if TYPE_CHECKING:
    import traceback
else:
    traceback = LazyModule("traceback")


class RaisedException(NamedTuple):
    """An exception as plain data, which arrives even where the exception cannot be unpickled."""

    summary: str
    traceback: str
    pickled: bytes | None
    #: For an actor that failed to start, its proc's last output. Otherwise `None`.
    output: list[str] | None

    def to_bytes(self) -> bytes:
        return dumps(tuple(self), 5)

    @classmethod
    def from_bytes(cls, data: bytes) -> RaisedException:
        return cls(*loads(data))


class _Parts:
    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __reduce__(self) -> tuple[object, ...]:
        return rebuild_exception, (type(self.error), self.error.args, self.error.__dict__)


def _pickled(error: BaseException) -> bytes | None:
    # An exception whose __init__ takes other arguments than it passes on unpickles wrongly.
    for form in (error, _Parts(error)):
        try:
            pickled = dumps_whole(form)
            if len(pickled) <= MAX_MESSAGE_SIZE.get() and (
                form is not error or repr(loads(pickled).args) == repr(error.args)
            ):
                return pickled
        except BaseException:
            continue
    return None


def _is_plumbing(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return module.startswith(("ferrule._runtime.", "ferrule._serialize.", "ferrule._future"))


def capture(error: BaseException, output: list[str] | None = None) -> RaisedException:
    """Describes `error`, without the runtime's frames above the user's code. It never raises."""
    frames = error.__traceback__
    while frames and _is_plumbing(frames.tb_frame):
        frames = frames.tb_next
    try:
        summary = "".join(traceback.format_exception_only(type(error), error)).strip()
        text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    except Exception as problem:
        # With no descriptor or memory left, even importing `traceback` fails.
        summary = f"{type(error).__name__} (describing it raised {type(problem).__name__})"
        with suppress(Exception):
            summary = f"{type(error).__name__}: {error}"
        text = summary
    return RaisedException(summary, text, _pickled(error), output)


def to_error(raised: RaisedException, actor: str, rank: int, endpoint: str) -> ActorError:
    """The error that the caller of `endpoint` gets."""
    summary, text, pickled, output = raised
    exception: BaseException = RuntimeError(summary)
    if pickled is not None:
        try:
            exception = loads(pickled)
        except Exception as problem:
            text += f"\n(The exception cannot be unpickled here: {problem})"
    error: ActorError
    if output is None:
        where = f" on rank {rank}" if rank >= 0 else ""
        error = ActorError(exception, f"{plain(actor)}.{endpoint} failed{where}:\n{text}")
    else:
        message = with_output(f"{plain(actor)} failed to start on rank {rank}:\n{text}", output)
        error = ActorStartError(exception, message)
        error.output = output
    error.actor, error.rank, error.__cause__ = actor, rank, exception
    return error
