"""One buffer as this process reaches it: the state behind a handle."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ferrule._errors import FerruleTypeError, FerruleValueError
from ferrule._native.transfer import Block, Item, Remote
from ferrule.buffer import _process
from ferrule.buffer._adapters import MAPPED, Adapter
from ferrule.buffer._errors import ForkError, RangeError
from ferrule.buffer._peer import OwnerInfo, peer_for


class RegionInfo(NamedTuple):
    """What a handle says of its memory. The owner trusts only the key."""

    #: The capability: whoever has it may use the buffer.
    key: int
    #: The buffer's index in its owner's lease table.
    slot: int
    nbytes: int
    writable: bool
    on_device: bool


class Target:
    __slots__ = (
        "_process",
        "forced",
        "local_under",
        "peer",
        "refused",
        "region",
        "remote",
        "tickets",
    )

    def __init__(
        self, owner: OwnerInfo, region: RegionInfo, tickets: dict[str, Any], forced: str | None
    ) -> None:
        """`tickets` has what each Python backend's `expose` returned, by the backend's name. For
        memory from `allocate`, it has the place of that under the name of `local`."""
        self._process = _process.current
        self.peer = peer_for(owner, region.on_device)
        self.remote = Remote(self.peer.owner, *region, tickets.get(MAPPED.name))
        self.region, self.tickets, self.forced = region, tickets, forced
        #: The reason of each backend that has refused this one buffer.
        self.refused: dict[str, str] = {}
        #: If the last single read or write chose `local`, what the choice depended on: the setting
        #: `buffer_backend`, and the number of backends.
        self.local_under: tuple[str | None, int] | None = None

    def check(self) -> None:
        """Raises in a forked child, and in the owner if the tensor's storage was resized."""
        if self._process is not _process.current:
            raise ForkError
        if self.peer.is_own:
            try:
                self.remote.check_storage()
            except FerruleValueError:
                # The memory is already gone; this at least keeps further transfers off it.
                self.remote.drop(None)
                raise

    def adapter(self) -> Adapter:
        return self.peer.choose(self.forced, self.tickets, self.refused)

    def item(
        self,
        block: Block,
        write: bool,
        offset: int,
        strided: tuple[Sequence[int], Sequence[int], int] | None = None,
    ) -> Item:
        """Pairs local memory with a range of the buffer, and checks both."""
        try:
            return Item(self.remote, block, write, offset, strided)
        except OverflowError:
            what = f"offset {offset}" + (f" with shape {strided[0]}" if strided else "")
            raise RangeError(
                f"The {what} is outside the buffer, which has {self.region.nbytes} bytes. Offsets "
                "count bytes from its start, and cannot be negative."
            ) from None
        except TypeError as error:
            raise FerruleTypeError(
                f"Offsets, shapes and strides are whole numbers: {error}"
            ) from None
