from collections.abc import Sequence
from typing import Any, Final, final

@final
class View:
    """Memory that stays pinned while this object lives. Strides are in bytes."""

    obj: Final[Any]
    is_tensor: Final[bool]
    device: Final[str]
    device_index: Final[int]
    dtype: Final[str]
    shape: Final[tuple[int, ...]]
    strides: Final[tuple[int, ...]]
    itemsize: Final[int]
    address: Final[int]
    nbytes: Final[int]
    contiguous: Final[bool]
    readonly: Final[bool]
    conj: Final[bool]
    neg: Final[bool]
    def check(self) -> None: ...
    def memory(self) -> memoryview: ...

def is_tensor(obj: object) -> bool: ...
def describe(obj: object, *, writable: bool = False, lazy: bool = False) -> View: ...
def empty(shape: Sequence[int], dtype: str, device: str = "cpu") -> Any: ...
def from_buffer(buffer: object, dtype: str, shape: Sequence[int], offset: int = 0) -> Any: ...
def copy(dst: Any, src: Any) -> None: ...
def plain(tensor: Any) -> Any: ...
