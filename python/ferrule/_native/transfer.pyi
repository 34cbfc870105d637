from collections.abc import Callable, Sequence
from typing import Final, final

from .tensor import View

@final
class Device:
    """Stages a device's memory through the host."""

@final
class Block:
    """Strided memory of this process, pinned while this lives."""

    address: Final[int]
    nbytes: Final[int]
    writable: Final[bool]
    contiguous: Final[bool]
    on_device: Final[bool]
    def __new__(cls, view: View, writable: bool, device: Device | None = None) -> Block: ...
    @staticmethod
    def raw(
        address: int,
        nbytes: int,
        keep: object,
        writable: bool,
        shape: Sequence[int],
        strides: Sequence[int],
        itemsize: int,
    ) -> Block: ...
    def load(self) -> bytes: ...
    def store(self, bytes: bytes) -> None: ...

@final
class Owner:
    """A process that owns buffers."""

    host: Final[str]
    pid: Final[int]
    address: Final[str]
    encrypted: Final[bool]
    def __new__(
        cls, id: int, host: str, pid: int, table: int | None, address: str, server_key: str | None
    ) -> Owner: ...
    def connect_local(self, mapped: bool) -> None: ...

@final
class Remote:
    """A buffer, as its handle describes it."""

    def __new__(
        cls,
        owner: Owner,
        key: int,
        slot: int,
        len: int,
        writable: bool,
        on_device: bool,
        location: tuple[int, int, int] | None,
    ) -> Remote: ...
    def check_storage(self) -> None: ...
    def copy_small(self, memory: object, write: bool, offset: int) -> bool:
        """Makes a small, contiguous `local` transfer at once. It gives False for any other."""

    def drop(self, timeout: float | None) -> Operation | None: ...

@final
class Lease:
    """Registers memory. The drop posts `on_close`, and waits for this to be released."""

    key: Final[int]
    slot: Final[int]
    #: How a peer finds the allocation that holds the memory, if one does.
    location: Final[tuple[int, int, int] | None]
    def __new__(cls, block: Block, writable: bool, on_close: int | None) -> Lease: ...
    def release(self) -> None: ...

@final
class Item:
    """A block paired with a range of a buffer, checked. `start` counts in row-major order."""

    write: Final[bool]
    nbytes: Final[int]
    def __new__(
        cls,
        remote: Remote,
        local: Block,
        write: bool,
        offset: int,
        strided: tuple[Sequence[int], Sequence[int], int] | None = None,
    ) -> Item: ...
    def check_storage(self) -> None: ...
    def runs(self, start: int, len: int) -> list[tuple[int, int]]: ...
    def gather(self, start: int, len: int) -> bytes: ...
    def scatter(self, start: int, packed: bytearray) -> None: ...

@final
class Operation:
    def wait(self, timeout: float | None) -> bool: ...
    def conclude(self) -> BaseException | None:
        """Once the work has ended: lets go of its memory, and gives its error."""

    def watch(self, token: int) -> None: ...

@final
class Transport:
    @staticmethod
    def local() -> Transport: ...
    @staticmethod
    def tcp(streams: int | None) -> Transport: ...
    def submit(self, items: Sequence[Item], timeout: float | None) -> Operation | None:
        """Starts a transfer with one owner. None means that it has already succeeded."""

def allocate(nbytes: int, check_room: Callable[[int], object]) -> memoryview:
    """Calls `check_room` with the bytes still to be taken, before each step. That may raise."""

def listen(ip: str, encrypt: bool, ports: tuple[int, int] = ...) -> tuple[str, str | None]: ...
def set_peer_timeout(seconds: float) -> None: ...
def close_inherited(parent: int) -> None: ...
def table_descriptor() -> int: ...
def admit(pid: int) -> None: ...
def process_id() -> int: ...
def host_id() -> str: ...
def totals() -> tuple[int, int]: ...
def take_events() -> list[int]: ...
