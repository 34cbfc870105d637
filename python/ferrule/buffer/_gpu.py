"""Tensors that are not in the host's memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from ferrule import _torch
from ferrule._errors import FerruleValueError
from ferrule._native import devices
from ferrule._native.tensor import View, describe, empty, plain
from ferrule._native.transfer import Device
from ferrule._torch.tensors import Streams

Role = Literal["buffer", "src", "dst"]
Prepared = tuple[Any, Device | None, Callable[[], object] | None]


def prepare(tensor: Any, role: Role) -> Prepared:
    """The tensor to move, what reaches its memory, and what to call once a stand-in is full.

    Transfers run on streams of their own, in a NIC or in another process, none of which can wait
    for the caller's stream. So this does.
    """
    view = describe(tensor, lazy=True)
    if view.device != "cuda" or _torch.is_rocm():
        return _through_torch(view, role)
    devices.cuda_count()  # Names a missing driver, before torch trips over it.
    finish = None
    if role == "buffer":
        devices.cuda_serve()
    elif role == "src":
        tensor = plain(tensor)
    elif view.conj or view.neg or not view.contiguous:
        # One kernel places the elements far sooner than one copy for each run would.
        tensor = empty(view.shape, view.dtype, f"cuda:{view.device_index}")
        finish = _deferred_copy(view.obj, tensor)
    stream = _torch.current_stream(view.device_index)
    return tensor, devices.cuda_after(view.device_index, stream), finish


def _through_torch(view: View, role: Role) -> Prepared:
    if role == "buffer":
        kind = "ROCm" if view.device == "cuda" else view.device
        raise FerruleValueError(
            f"A tensor on a {kind} device cannot be a buffer, since Ferrule reaches device memory "
            "only through NVIDIA's driver. Register tensor.cpu(); the tensor itself does work as "
            "the dst or src of a transfer."
        )
    if role == "src":
        return plain(view.obj.detach().cpu()), None, None
    staged = empty(view.shape, view.dtype)
    return staged, None, _deferred_copy(view.obj, staged)


def _deferred_copy(dst: Any, src: Any) -> Callable[[], None]:
    """A copy to be made later, on any thread, but in the order of this thread's current stream."""
    streams = Streams([dst])
    return lambda: streams.assign([(dst, src)])
