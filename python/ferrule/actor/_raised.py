"""An exception on its way from an actor to whoever must hear of it."""

from __future__ import annotations

from _pickle import loads

from ferrule._errors import ActorError, ActorStartError, rebuild_exception
from ferrule._text import with_output
from ferrule.actor._pickling import dumps_whole, pack
from ferrule.actor._settings import MAX_MESSAGE_SIZE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypeAlias

    from ferrule._native.channel import Conn

    # A summary, the traceback, the pickled exception if it can be pickled, and, for an actor
    # that failed to start, its proc's last output. All plain, so that it always arrives.
    Raised: TypeAlias = tuple[str, str, bytes | None, list[str] | None]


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
        except Exception:
            continue
    return None


def capture(error: BaseException, output: list[str] | None = None) -> Raised:
    import traceback

    frames = error.__traceback__
    while frames and str(frames.tb_frame.f_globals.get("__name__")).startswith("ferrule.actor."):
        frames = frames.tb_next
    summary = "".join(traceback.format_exception_only(type(error), error)).strip()
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    return summary, text, _pickled(error), output


def reply_with(conn: Conn, id: int, raised: Raised) -> None:
    conn.reply(id, True, *pack(raised, "an error", limited=False))


def to_error(raised: Raised, actor: str, rank: int, endpoint: str) -> ActorError:
    summary, text, pickled, output = raised
    exception: BaseException = RuntimeError(summary)
    if pickled is not None:
        try:
            exception = loads(pickled)
        except Exception as problem:
            text += f"\n(The exception cannot be unpickled here: {problem})"
    error: ActorError
    if output is None:
        error = ActorError(exception, f"{actor}.{endpoint} failed on rank {rank}:\n{text}")
    else:
        message = with_output(f"{actor} failed to start on rank {rank}:\n{text}", output)
        error = ActorStartError(exception, message)
        error.output = output
    error.actor, error.rank, error.__cause__ = actor, rank, exception
    return error
