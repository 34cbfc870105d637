"""What is stored, and the floors."""

import ctypes
import mmap
import os
from collections.abc import Callable
from typing import Any

import torch

from ferrule._native import segment

MIB = 1 << 20
LARGE = 256 * MIB


def matrix() -> Any:
    return torch.ones(8192, LARGE // 4 // 8192)


def small() -> Any:
    return torch.ones(1024)


def model() -> dict[str, Any]:
    width = 768
    layer: list[tuple[int, ...]] = [*[(width,)] * 6, (3 * width,), (4 * width,)]
    layer += [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    shapes = [(50257, width), (1024, width), (width,), (width,), *layer * 12]
    halves = (half.clone() for shape in shapes for half in torch.ones(shape).chunk(2))
    return {f"weight.{number}": half for number, half in enumerate(halves)}


def many(count: int) -> dict[str, Any]:
    return {f"weight.{number}": torch.ones(256) for number in range(count)}


def memcpy(nbytes: int) -> Callable[[], object]:
    source, target = (torch.ones(nbytes, dtype=torch.uint8) for _ in range(2))
    return lambda: ctypes.memmove(target.data_ptr(), source.data_ptr(), nbytes)


def first_touch(source: Any) -> mmap.mmap:
    """The caller closes the result, so that freeing it is not timed."""
    fd = segment.create(LARGE)  # Not every Python has os.memfd_create.
    memory = mmap.mmap(fd, LARGE)
    os.close(fd)
    ctypes.memmove(ctypes.addressof(ctypes.c_char.from_buffer(memory)), source.data_ptr(), LARGE)
    return memory
