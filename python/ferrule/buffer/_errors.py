"""What can go wrong with a buffer. The extension module raises these by name."""

from ferrule._errors import FerruleError, FerruleTimeoutError, FerruleValueError
from ferrule._errors import UnavailableError as UnavailableError


class TransferError(FerruleError, RuntimeError):
    """A transfer or a drop failed."""


class BufferDroppedError(TransferError, FerruleValueError):
    """The buffer has been dropped. Like a closed file, it is also a `ValueError`."""


class OwnerLostError(TransferError, ConnectionError):
    """The buffer's owner has ended, or cannot be reached."""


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
