"""What can go wrong with a buffer. The extension module raises these by name."""

import re

from ferrule._errors import FerruleError, FerruleTimeoutError, FerruleValueError
from ferrule._errors import UnavailableError as UnavailableError

#: The extension module's words for any lost owner, here one that is not on loopback.
_ELSEWHERE = re.compile(r"(.* at (?!127\.|\[::1\]).*\) is lost: (.*)\.) A buffer lasts only .*")
#: The endings that a network can cause as well as the owner's death.
_OTHER_CAUSES = {
    "no connection could be made": "a firewall blocks that port. The setting buffer_ports "
    "(FERRULE_BUFFER_PORTS) fixes the ports to open",
    "the connection was closed": "the network cut the connection, as a link that is down, a "
    "firewall or unequal MTUs can",
}


class TransferError(FerruleError, RuntimeError):
    """A transfer or a drop failed."""


class BufferDroppedError(TransferError, FerruleValueError):
    """The buffer has been dropped. Like a closed file, it is also a `ValueError`."""


class OwnerLostError(TransferError, ConnectionError):
    """The buffer's owner has ended, or cannot be reached.

    Args:
        *args: As for `ConnectionError`.
    """

    def __init__(self, *args: object) -> None:
        found = _ELSEWHERE.fullmatch(str(args[0])) if len(args) == 1 else None
        if found and found[2] in _OTHER_CAUSES:
            args = (
                f"{found[1].replace(' is lost: ', ' cannot be reached: ')} Either its process has "
                f"ended, and the buffer with it, or {_OTHER_CAUSES[found[2]]}.",
            )
        super().__init__(*args)


class TransferTimeoutError(TransferError, FerruleTimeoutError):
    """The operation's own `timeout` ran out, and it was given up."""


class RangeError(TransferError, FerruleValueError):
    """A range leaves the buffer, or the two sides differ in size."""


class ReadOnlyError(TransferError, FerruleValueError):
    """The memory to be written is read-only."""


class ForkError(TransferError):
    """A handle or a future was inherited through `fork`.

    Args:
        message: Replaces the usual explanation.
    """

    def __init__(self, message: str = "") -> None:
        super().__init__(
            message
            or "This buffer handle or future was inherited through fork(), and works only in the "
            "parent. Send the handle to the child by pickle, through a Queue or a Pipe, or use "
            "the spawn start method."
        )


class AbsentError(UnavailableError):
    """A backend does not apply here, as is usual, so it is skipped with no `FallbackWarning`."""


class BufferRefusedError(UnavailableError):
    """A backend cannot serve one buffer, but may serve the owner's others."""


class FallbackWarning(RuntimeWarning):
    """A backend that should have worked did not, and a slower one is used."""
