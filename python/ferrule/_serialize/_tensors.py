"""Tensors and arrays, whose memory travels out of band."""

from __future__ import annotations

import sys
from pickle import PickleBuffer
from typing import Any

from ferrule._native import tensor as bridge


def _tensor(memory: Any, dtype: str, shape: Any, device: str, grad: bool, state: Any) -> Any:
    tensor = bridge.from_buffer(memory, dtype, shape)
    if device != "cpu":
        tensor = tensor.to(device)
    if state:
        tensor.__dict__.update(state)
    return tensor.requires_grad_() if grad else tensor


def _reduce_tensor(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    if (
        type(tensor) is not torch.Tensor
        or tensor.layout != torch.strided
        or tensor.is_quantized
        or tensor.is_nested
        or tensor.is_meta
    ):
        # torch reduces these to plain tensors, which come back here.
        return NotImplemented
    view = bridge.describe(bridge.plain(tensor.detach().cpu()))
    fields = view.dtype, view.shape, str(tensor.device), tensor.requires_grad, tensor.__dict__
    return _tensor, (PickleBuffer(view.memory()), *fields)


def _viewed(array: Any, dtype: Any) -> Any:
    return array.view(dtype)


def _reduce_array(array: Any) -> Any:
    """numpy sends a contiguous array of numbers out of band by itself, and copies the others."""
    if array.dtype.kind in "mM":
        return _viewed, (array.view("i8"), array.dtype)
    if array.flags.forc or array.dtype.hasobject:
        return NotImplemented
    return array.copy().__reduce_ex__(5)


def reduce_memory(value: object) -> Any:
    """How a tensor or an array travels out of band. `NotImplemented` for anything else."""
    if bridge.is_tensor(value):
        return _reduce_tensor(value)
    if type(value) is getattr(sys.modules.get("numpy"), "ndarray", None):
        return _reduce_array(value)
    return NotImplemented
