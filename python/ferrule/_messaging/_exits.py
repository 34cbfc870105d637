"""Why an actor, a proc or a host can no longer be reached."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ferrule._errors import SupervisionError
from ferrule._text import with_output

#: Begins the payload of a BYE frame whose inbox was closed on request. The reason follows.
_STOPPED_FLAG = "\x01"


class ExitInfo(NamedTuple):
    #: Completes the sentence "<actor> is gone: ...".
    reason: str
    #: Whether the end was asked for, by `stop()` or `shutdown()`.
    stopped: bool = False
    signal: int | None = None
    exit_code: int | None = None
    #: The proc's last lines.
    output: Sequence[str] = ()

    def to_goodbye(self) -> str:
        """What `Node.close_inbox` tells the inbox's callers."""
        return _STOPPED_FLAG * self.stopped + self.reason

    @classmethod
    def from_goodbye(cls, payload: bytes) -> ExitInfo:
        text = str(payload, "utf-8", "replace")
        return cls(text.removeprefix(_STOPPED_FLAG), text.startswith(_STOPPED_FLAG))

    def to_error(self, name: str, rank: int) -> SupervisionError:
        """The error for a call to this actor. `rank` is -1 for one that is in no mesh."""
        message = f"{label(name, rank)} is gone: {self.reason.rstrip('.')}."
        error = SupervisionError(with_output(message, () if self.stopped else self.output))
        error.actor, error.rank, error.stopped = name, None if rank < 0 else rank, self.stopped
        error.signal, error.exit_code, error.output = self.signal, self.exit_code, self.output
        return error


STOPPED = ExitInfo("it was stopped", stopped=True)
SHUT_DOWN = ExitInfo("its hosts were shut down", stopped=True)


def label(name: str, rank: int) -> str:
    return name if rank < 0 else f"{name} (rank {rank})"
