"""Memory that peers on this host can map."""

from __future__ import annotations

import errno
import operator
import sys
from typing import SupportsIndex

from ferrule._errors import (
    FerruleError,
    FerruleTypeError,
    FerruleValueError,
    ResourceLimitError,
    UnavailableError,
)
from ferrule._host_memory import headroom
from ferrule._native import transfer
from ferrule._text import amount

_ADVICE = {
    errno.EMFILE: "Each allocation keeps a descriptor open. Raise `ulimit -n`, or allocate once "
    "and use slices.",
    errno.ENFILE: "The host is out of descriptors: see fs.file-max.",
    errno.EFBIG: "It counts as a file, so raise `ulimit -f`.",
    errno.ENOMEM: "The limits are `ulimit -v`, vm.max_map_count and vm.overcommit_memory.",
    errno.ENOSPC: "The kernel will promise no more memory: see vm.overcommit_memory.",
}


def allocate(nbytes: SupportsIndex) -> memoryview:
    """Makes memory that peers on this host map, so that their transfers are one plain copy.

    Register it, or any contiguous part of it, with `RDMABuffer`. It is freed once no view, array,
    tensor or buffer uses it. A forked child shares it with its parent, and gets no copy.

    Args:
        nbytes: Its size. All of it is taken from the system at once.

    Returns:
        A writable view of that many zero bytes, which starts on a page.

    Raises:
        TypeError: `nbytes` is not a whole number.
        ValueError: It is negative, or more than an address can count.
        ResourceLimitError: There is too little memory, or no descriptor is left.
        UnavailableError: The system does not allow shared memory.

    Example:
        weights = torch.frombuffer(allocate(4 * count), dtype=torch.float32)
        handle = RDMABuffer(weights)
    """
    size = _size(nbytes)

    def check_room(left: int) -> None:
        free, limit = headroom()
        if free < left:
            raise ResourceLimitError(
                f"{amount(size)} cannot be allocated: {limit} has {amount(free + size - left)} to "
                "spare. Ask for less, or free other memory first."
            )

    try:
        return transfer.allocate(size, check_room)
    except OSError as error:
        advice = _ADVICE.get(error.errno or 0)
        kind: type[FerruleError] = ResourceLimitError if advice else UnavailableError
        advice = advice or "It needs memfd_create and /proc. Register ordinary memory instead."
        why = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
        raise kind(f"{amount(size)} cannot be allocated: {why}. {advice}") from None


def _size(nbytes: SupportsIndex) -> int:
    try:
        size = None if isinstance(nbytes, bool) else operator.index(nbytes)
    except TypeError:
        size = None
    if size is None:
        raise FerruleTypeError(
            f"nbytes must be a whole number of bytes, not {type(nbytes).__name__}."
        )
    if not 0 <= size <= sys.maxsize:
        raise FerruleValueError(f"nbytes must be from 0 to {sys.maxsize}, not {size}.")
    return size
