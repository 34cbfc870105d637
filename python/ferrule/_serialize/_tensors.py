"""Tensors and arrays, whose memory travels out of band."""

from __future__ import annotations

import sys
from pickle import PickleBuffer
from typing import Any

from ferrule._native import segment
from ferrule._native import tensor as bridge
from ferrule._torch.tensors import is_wrapper, waited

_HUGE_PAGES_FROM = 4 << 20


def _tensor(memory: Any, dtype: str, shape: Any, device: str, grad: bool) -> Any:
    if device == "cpu":
        # A tensor over the message's own memory would save this copy. But torch could never
        # resize its storage, as `resize_` and FSDP do.
        tensor = bridge.empty(shape, dtype)
        view = bridge.describe(tensor)
        if view.nbytes >= _HUGE_PAGES_FROM:
            segment.prefer_huge_pages(view)
        segment.copy([(view, bridge.describe(memory), 0, None)], False, True)
    else:
        tensor = bridge.from_buffer(memory, dtype, shape).to(device)
    return tensor.requires_grad_() if grad else tensor


def _tied_to(first: Any, grad: bool) -> Any:
    return first.detach().requires_grad_(grad)


def _same(tensor: Any) -> Any:
    return tensor


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _reduce_subclass(tensor: Any) -> Any:
    """torch would send the whole storage in the pickle, however little of it the tensor shows."""
    torch, kind = sys.modules["torch"], type(tensor)
    if is_wrapper(tensor):
        # It is pickled as its inner tensors, which must first be filled if a collective made them.
        result = waited(tensor)
        return NotImplemented if result is tensor else (_same, (result,))
    if kind.__reduce_ex__ is not torch.Tensor.__reduce_ex__:
        return NotImplemented  # As a Parameter does, it has its own way.
    # The arguments are a function that makes a plain tensor, the class, that function's
    # arguments, and the instance's state.
    rebuild, (_, _, _, state) = tensor.__reduce_ex__(5)
    plain = tensor.as_subclass(torch.Tensor).detach().requires_grad_(tensor.requires_grad)
    return rebuild, (_same, kind, (plain,), state)


def _viewed(array: Any, dtype: Any) -> Any:
    return array.view(dtype)


def _reduce_array(array: Any) -> Any:
    """numpy sends a contiguous array of numbers out of band by itself, and copies the others."""
    if array.dtype.kind in "mM":
        return _viewed, (array.view("i8"), array.dtype)
    if array.flags.forc or array.dtype.hasobject:
        return NotImplemented
    return array.copy().__reduce_ex__(5)


class Tensors:
    """Reduces the tensors and arrays of one pickle. Tied tensors are sent once, and stay tied."""

    __slots__ = ("_sent",)

    def __init__(self) -> None:
        #: The first tensor that showed each block of memory.
        self._sent: dict[tuple[Any, ...], Any] = {}

    def reduce(self, value: object) -> Any:
        """How a tensor or an array travels out of band. `NotImplemented` for anything else."""
        if bridge.is_tensor(value):
            return self._reduce_tensor(value)
        if type(value) is getattr(sys.modules.get("numpy"), "ndarray", None):
            return _reduce_array(value)
        return NotImplemented

    def _reduce_tensor(self, tensor: Any) -> Any:
        torch = sys.modules["torch"]
        if (
            tensor.layout != torch.strided
            or tensor.is_quantized
            or tensor.is_nested
            or tensor.is_meta
        ):
            return NotImplemented
        if type(tensor) is not torch.Tensor:
            return _reduce_subclass(tensor)
        view = bridge.describe(tensor, lazy=True)
        place = view.address, view.device_index, view.shape, view.strides
        first = self._sent.setdefault((*place, view.dtype, view.conj, view.neg), tensor)
        # Attributes come after the tensor itself, since they may refer to it.
        attributes = vars(tensor) or None, None, None, _set_attributes
        if first is not tensor and view.nbytes:
            return _tied_to, (first, tensor.requires_grad), *attributes
        device = "cpu" if view.device == "cpu" else str(tensor.device)
        if device != "cpu" or view.conj or view.neg or not view.contiguous:
            view = bridge.describe(bridge.plain(tensor.detach().cpu()))
        fields = view.dtype, view.shape, device, tensor.requires_grad
        return _tensor, (PickleBuffer(view.memory()), *fields), *attributes
