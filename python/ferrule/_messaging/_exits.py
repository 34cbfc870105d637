"""Why an actor, a proc or a host can no longer be reached."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ferrule._errors import ActorStartError, ResourceLimitError, SupervisionError, UnreachableError
from ferrule._text import plain, with_output

#: One of these may begin the payload of a BYE frame, before the reason.
_STOPPED_FLAG, _NO_RESOURCES_FLAG = "\x01", "\x02"
_NO_PATH = "_no_path"


class ExitInfo(NamedTuple):
    #: Completes the sentence "<actor> is gone: ...".
    reason: str
    #: Whether the end was asked for, by `stop()` or `shutdown()`.
    stopped: bool = False
    signal: int | None = None
    exit_code: int | None = None
    #: The proc's last lines.
    output: Sequence[str] = ()
    #: Whether only the connection is known to have failed, so that it is worth dialing again.
    unreachable: bool = False
    #: Whether the actor never started, for lack of a thread or a descriptor.
    no_resources: bool = False
    #: Whether `restart()` killed the proc, which its owner need not be told.
    replaced: bool = False
    #: Whether its host never answered this process, so that nothing is known of the receiver.
    no_path: bool = False

    def to_goodbye(self) -> str:
        """What `Node.close_inbox` tells the inbox's callers."""
        return _STOPPED_FLAG * self.stopped + _NO_RESOURCES_FLAG * self.no_resources + self.reason

    @classmethod
    def from_goodbye(cls, payload: bytes) -> ExitInfo:
        text = str(payload, "utf-8", "replace")
        reason = text.lstrip(_STOPPED_FLAG + _NO_RESOURCES_FLAG)
        return cls(reason, text[:1] == _STOPPED_FLAG, no_resources=text[:1] == _NO_RESOURCES_FLAG)

    def to_error(self, name: str, rank: int, proc_id: str | None = None) -> SupervisionError:
        """The error for a call to this actor. `rank` is -1 for one that is in no mesh."""
        who, reason = label(name, rank), f"{self.reason.rstrip('.')}."
        error: SupervisionError
        if self.no_resources:
            error = ActorStartError(ResourceLimitError(reason), f"{who} failed to start: {reason}")
        elif self.unreachable:
            error = UnreachableError(f"{who} cannot be reached: {reason}")
        elif self.no_path:
            error = SupervisionError(
                f"{who} did not answer: {reason} Either that host is down, or a firewall blocks "
                "that port. `ferrule check` tries every path that a job needs."
            )
            vars(error)[_NO_PATH] = reason
        else:
            output = () if self.stopped else self.output
            error = SupervisionError(with_output(f"{who} is gone: {reason}", output))
        error.actor, error.rank, error.stopped = name, None if rank < 0 else rank, self.stopped
        error.signal, error.exit_code, error.output = self.signal, self.exit_code, self.output
        error.proc_id = proc_id
        return error


STOPPED = ExitInfo("it was stopped", stopped=True)
SHUT_DOWN = ExitInfo("its hosts were shut down", stopped=True)


def why_no_path(error: BaseException) -> str:
    """If a call failed because the callee's host never answered the caller: what was tried."""
    return str(vars(error).get(_NO_PATH, ""))


def label(name: str, rank: int) -> str:
    return plain(name) if rank < 0 else f"{plain(name)} (rank {rank})"
