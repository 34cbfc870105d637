"""Turns the caller's objects into blocks of memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

from ferrule._errors import FerruleValueError
from ferrule._native import devices, tensor
from ferrule._native.transfer import Block
from ferrule.buffer import _gpu

Finish = Callable[[], object]


class RawMemory:
    """Host memory known only by its address, for use as a buffer, a `dst` or a `src`.

    Ferrule cannot check the address: you promise that the memory stays mapped while `keep` lives.

    Args:
        address: Where the memory starts.
        nbytes: Its length.
        keep: An object that is kept alive for as long as the memory is in use.
        writable: Whether it may be written.
        shape: With `strides`, makes it a strided block that starts at `address`.
        strides: In bytes, one for each dimension.
        itemsize: The bytes in each element of the strided block.

    Raises:
        ValueError: A number is negative, or only one of `shape` and `strides` is given.
        RangeError: The block leaves the `nbytes`.
    """

    __slots__ = ("_block",)

    def __init__(
        self,
        address: int,
        nbytes: int,
        keep: object = None,
        writable: bool = True,
        shape: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        itemsize: int = 1,
    ) -> None:
        try:
            block = strided(shape, strides, itemsize) or ((nbytes,), (1,), 1)
            self._block = Block.raw(address, nbytes, keep, bool(writable), *block)
        except OverflowError:
            raise FerruleValueError(
                "An address, a size and a shape cannot be negative, or need more than 64 bits."
            ) from None


class GpuMemory(RawMemory):
    """New memory on a GPU, with any contents. It lets `ferrule check` do without torch."""

    __slots__ = ()

    def __init__(self, gpu: int, nbytes: int) -> None:
        self._block = devices.cuda_allocate(gpu, nbytes)
        devices.cuda_serve()

    def load(self) -> bytes:
        return self._block.load()

    def store(self, data: bytes) -> None:
        self._block.store(data)


def strided(
    shape: Sequence[int] | None, strides: Sequence[int] | None, itemsize: int
) -> tuple[Sequence[int], Sequence[int], int] | None:
    if shape is None and strides is None:
        return None
    if shape is None or strides is None:
        raise FerruleValueError("A strided block needs both its shape and its strides, in bytes.")
    return shape, strides, itemsize


def for_buffer(data: object, writable: bool) -> Block:
    if isinstance(data, RawMemory):
        block = data._block
    else:
        view = tensor.describe(data)
        if not view.contiguous:
            fix = "tensor.contiguous()" if view.is_tensor else "a contiguous copy"
            raise FerruleValueError(
                f"A buffer is one contiguous block, but this has shape {view.shape} and strides "
                f"{view.strides} in bytes. Register {fix}, or register the memory that it is a "
                "view of and move a strided block of that with RDMAAction."
            )
        on_host = view.device == "cpu"
        block = Block(view, writable) if on_host else _on_device(data, "buffer", writable)[0]
    if not block.contiguous:
        raise FerruleValueError("A buffer is one contiguous block. Leave out shape and strides.")
    return block


def for_source(src: Any) -> Block:
    if isinstance(src, RawMemory):
        return src._block
    view = tensor.describe(src, lazy=True)
    if view.device != "cpu":
        return _on_device(src, "src", False)[0]
    return Block(tensor.describe(tensor.plain(src)) if view.conj or view.neg else view, False)


def for_destination(dst: Any) -> tuple[Block, Finish | None]:
    """The block to fill, and what to call once it is full, if it stands in for `dst`."""
    if isinstance(dst, RawMemory):
        return dst._block, None
    view = tensor.describe(dst, writable=True, lazy=True)
    if view.device != "cpu":
        return _on_device(dst, "dst", True)
    return _stand_in(view) if view.conj or view.neg else (Block(view, True), None)


def _stand_in(view: tensor.View) -> tuple[Block, Finish | None]:
    """A conj or neg view stores other bits than it shows, so torch must do the last copy."""
    if not (block := Block(view, True)).writable:
        return block, None
    staged = tensor.empty(view.shape, view.dtype)
    return Block(tensor.describe(staged), True), lambda: tensor.copy(view.obj, staged)


def _on_device(
    data: object, role: Literal["buffer", "src", "dst"], writable: bool
) -> tuple[Block, Finish | None]:
    usable, device, finish = _gpu.prepare(data, role)
    return Block(tensor.describe(usable), writable, device), finish
