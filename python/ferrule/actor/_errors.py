"""The errors of calls."""

from __future__ import annotations

from _pickle import PicklingError

from ferrule._errors import FerruleError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any


def rebuild(cls: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]) -> Any:
    """An exception from its parts, whatever its `__init__` takes."""
    error = cls.__new__(cls)
    error.args = args
    error.__dict__.update(state)
    return error


class ActorError(FerruleError, RuntimeError):
    """An endpoint raised. The message has the remote traceback; the actor lives on."""

    actor: str | None = None
    rank: int | None = None

    def __init__(self, exception: BaseException, message: str = "An actor's call failed.") -> None:
        super().__init__(message)
        self.exception = exception

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuild, (type(self), self.args, self.__dict__)


class SupervisionError(FerruleError, RuntimeError):
    """The actor cannot answer: it was stopped, its proc died, or its host is lost."""

    actor: str | None = None
    rank: int | None = None
    #: The signal that killed the proc, or else its exit status. Both are `None` if unknown.
    signal: int | None = None
    exit_code: int | None = None
    #: The proc's last lines of output.
    output: Sequence[str] = ()
    #: Whether the end was asked for, by `stop()` or `shutdown()`.
    stopped = False


class ActorStartError(ActorError, SupervisionError):
    """The actor never started: its `__init__`, its import or the proc's bootstrap raised."""


class SerializationError(FerruleError, PicklingError, TypeError):
    """A value cannot be pickled here, or unpickled there. Only that call fails."""


class MessageTooLargeError(FerruleError, ValueError):
    """A message is larger than the setting `max_message_size`."""


class SendQueueFullError(FerruleError, BufferError):
    """An endpoint has queued more than `send_queue_limit` for a receiver that is not reading."""


def with_output(message: str, output: Sequence[str]) -> str:
    if not output:
        return message
    return "\n".join([message, "Its last output:", *(f"  | {line}" for line in output)])
