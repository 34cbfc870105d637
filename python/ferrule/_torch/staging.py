"""Copies between a GPU and pageable host memory, through page-locked memory.

A copy from pageable memory blocks, and torch would cast on the CPU, or make a whole temporary on
the GPU. Here a tensor goes in pieces. While the GPU copies one, the CPU copies another to or from
its page-locked slot. Casts and strides are left to the GPU, which needs one piece of memory.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import Any

from ferrule._torch import is_rocm

#: The bytes in each page-locked slot, and in the scratch memory on each GPU.
PIECE = 16 << 20
_SLOTS = 3


def crosses(destination: Any, source: Any) -> bool:
    """Whether one is on an NVIDIA GPU and the other on the host."""
    return {destination.device.type, source.device.type} == {"cuda", "cpu"} and not is_rocm()


def _pieces(gpu: Any, host: Any) -> Iterator[tuple[Any, Any]]:
    nbytes = host.numel() * host.element_size()
    if nbytes <= PIECE:
        yield gpu, host
    elif rows := PIECE // (nbytes // len(host)):
        for at in range(0, len(host), rows):
            yield gpu[at : at + rows], host[at : at + rows]
    else:
        for row in range(len(host)):
            yield from _pieces(gpu[row], host[row])


def _shaped(memory: Any, like: Any) -> Any:
    return memory[: like.numel() * like.element_size()].view(like.dtype).view(like.shape)


class _Slot:
    def __init__(self, nbytes: int) -> None:
        torch = sys.modules["torch"]
        # torch keeps freed page-locked memory for the next call.
        self.memory = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        #: Marks the end of the GPU's copy to or from the slot.
        self.event: Any = None
        #: Where the slot's bytes go once they have come.
        self.destination: Any = None

    def finish(self) -> None:
        event, destination, self.event, self.destination = self.event, self.destination, None, None
        if event is not None:
            event.synchronize()
        if destination is not None:
            destination.copy_(_shaped(self.memory, destination))


def copy(pairs: Sequence[tuple[Any, Any]]) -> None:
    """Copies the second of each pair into the first, on each GPU's current stream, and waits.

    Each pair `crosses`. The bytes pass between the two in the host's dtype.
    """
    torch = sys.modules["torch"]
    pieces = []
    for destination, source in pairs:
        upload = source.device.type == "cpu"
        if source.numel():
            sides = (destination, source) if upload else (source, destination)
            pieces += [(upload, *piece) for piece in _pieces(*sides)]
    size = max((host.numel() * host.element_size() for _, _, host in pieces), default=0)
    slots = [_Slot(size) for _ in pieces[:_SLOTS]]
    # By device. Work on one stream runs in order, so each piece may use the same memory.
    scratch: dict[Any, Any] = {}
    try:
        for index, (upload, gpu, host) in enumerate(pieces):
            slot = slots[index % _SLOTS]
            slot.finish()
            pinned, packed = _shaped(slot.memory, host), gpu
            if gpu.dtype != host.dtype or not gpu.is_contiguous():
                if gpu.device not in scratch:
                    scratch[gpu.device] = torch.empty(size, dtype=torch.uint8, device=gpu.device)
                packed = _shaped(scratch[gpu.device], host)
            if upload:
                packed.copy_(pinned.copy_(host), non_blocking=True)
                if packed is not gpu:
                    gpu.copy_(packed)
            else:
                if packed is not gpu:
                    packed.copy_(gpu)
                pinned.copy_(packed, non_blocking=True)
            slot.event = torch.cuda.current_stream(gpu.device).record_event()
            slot.destination = None if upload else host
    finally:
        for slot in slots:
            slot.finish()
