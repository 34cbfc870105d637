"""The errors that several layers raise. Each is also the builtin that a user would catch."""

from __future__ import annotations

from collections.abc import Sequence
from pickle import PicklingError
from typing import Any


class FerruleError(Exception):
    """The base of every error that Ferrule raises."""


class FerruleTimeoutError(FerruleError, TimeoutError):
    """A wait ran out."""


class FerruleValueError(FerruleError, ValueError):
    """An argument or a setting has a value that cannot be used."""


class FerruleTypeError(FerruleError, TypeError):
    """An argument is of a kind that cannot be used."""


class UnavailableError(FerruleError, RuntimeError):
    """A driver, library or device that the call needs is missing."""


class ResourceLimitError(FerruleError, RuntimeError):
    """A process has run out of threads, descriptors or memory. The message names the limit."""


class StopWarning(RuntimeWarning):
    """Stopping cut something short: a running method, a `__cleanup__` or undelivered messages."""


class NoSuchDimensionError(FerruleError, KeyError, ValueError):
    """A mesh has no dimension of that name, or a coordinate is missing."""

    def __str__(self) -> str:
        return str(self.args[0])


class OutOfRangeError(FerruleError, IndexError, ValueError):
    """An index or a slice lies outside a mesh's dimension."""


class AllocationError(FerruleError, RuntimeError):
    """Hosts or procs could not be had. Whatever had been taken is released."""


def rebuild_exception(
    cls: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]
) -> Any:
    """An exception from its parts, whatever its `__init__` takes."""
    error = cls.__new__(cls)
    error.args = args
    error.__dict__.update(state)
    return error


class ActorError(FerruleError, RuntimeError):
    """An endpoint raised. The message has the remote traceback; the actor lives on.

    Args:
        exception: What the endpoint raised. It is kept as the attribute `exception`.
        message: The error's text.
    """

    actor: str | None = None
    rank: int | None = None
    #: The process that the actor ran in.
    proc_id: str | None = None

    def __init__(self, exception: BaseException, message: str = "An actor's call failed.") -> None:
        super().__init__(message)
        self.exception = exception

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuild_exception, (type(self), self.args, self.__dict__)


class SupervisionError(FerruleError, RuntimeError):
    """The actor cannot answer: it was stopped, its proc died, or its host is lost."""

    actor: str | None = None
    rank: int | None = None
    #: The process that the actor ran in.
    proc_id: str | None = None
    #: The signal that killed the proc, or else its exit status. Both are `None` if unknown.
    signal: int | None = None
    exit_code: int | None = None
    #: The proc's last lines of output.
    output: Sequence[str] = ()
    #: Whether the end was asked for, by `stop()` or `shutdown()`.
    stopped = False


class ActorStartError(ActorError, SupervisionError):
    """The actor never started: its `__init__`, its import or the proc's bootstrap raised."""


class UnreachableError(SupervisionError):
    """The actor or agent may still be running, but this connection to it failed.

    The call may or may not have run. The next one connects again.
    """


class SerializationError(FerruleError, PicklingError, TypeError):
    """A value cannot be pickled here, or unpickled there. Only that call fails."""


class MessageTooLargeError(FerruleError, ValueError):
    """A message is larger than the setting `max_message_size`."""


class SendQueueFullError(FerruleError, BufferError):
    """An endpoint has queued more than `send_queue_limit` for a receiver that is not reading."""
