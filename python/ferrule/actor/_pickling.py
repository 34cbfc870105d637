"""Values to a pickle and its out-of-band buffers.

There are three tiers, since cloudpickle takes 30 ms to import: builtin values are pickled
directly, importable ones and a script's plain code by `_Light`, and only the rest by cloudpickle.
"""

from __future__ import annotations

import sys
from _pickle import PickleBuffer, Pickler, loads
from io import BytesIO
from types import CodeType, FunctionType, ModuleType

from ferrule._errors import MessageTooLargeError, SerializationError
from ferrule._native import tensor as bridge
from ferrule._native.channel import dump_plain
from ferrule.actor._settings import MAX_MESSAGE_SIZE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, TypeAlias

    Buffers: TypeAlias = list[memoryview] | None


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


class _Light(Pickler):
    """Raises on what it is not sure of."""

    _namespaces: dict[int, dict[str, Any]] | None = None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (type, FunctionType)):
            if value.__module__ not in sys.modules:
                raise LookupError("this needs cloudpickle")
            if value.__module__ != "__main__":
                return NotImplemented
        elif type(value).__module__ in ("typing", "dataclasses"):
            raise LookupError("pickle would look a TypeVar up by name, and copy a sentinel")
        elif not isinstance(value, (CodeType, ModuleType)):
            return reduce_memory(value)
        from ferrule.actor._script import reduce_from_script

        if self._namespaces is None:
            self._namespaces = {}
        return reduce_from_script(value, self._namespaces)


def _dump(value: object, buffers: list[PickleBuffer] | None) -> bytes:
    callback = None if buffers is None else buffers.append
    if "cloudpickle" not in sys.modules:
        file = BytesIO()
        try:
            _Light(file, 5, buffer_callback=callback).dump(value)
            return file.getvalue()
        except Exception:
            if buffers:
                buffers.clear()
    from ferrule.actor._by_value import FullPickler

    file = BytesIO()
    FullPickler(file, 5, buffer_callback=callback).dump(value)
    return file.getvalue()


def dumps_whole(value: object) -> bytes:
    """One pickle with everything in it."""
    return _dump(value, None)


def size_of(payload: bytes, buffers: Buffers) -> int:
    return len(payload) + sum(buffer.nbytes for buffer in buffers or ())


def pack(value: object, what: str, limited: bool = True) -> tuple[bytes, Buffers]:
    """The buffers are the value's own memory: send them before the caller gets control back."""
    buffers = None
    payload = dump_plain(value)
    if payload is not None:
        size = len(payload)
    else:
        found: list[PickleBuffer] = []
        try:
            payload = _dump(value, found)
        except Exception as error:
            raise SerializationError(
                f"Cannot pickle {what}: {type(error).__name__}: {error}"
            ) from error
        buffers = [buffer.raw() for buffer in found] or None
        size = size_of(payload, buffers)
    if size > MAX_MESSAGE_SIZE.get() and limited:
        raise MessageTooLargeError(
            f"The message with {what} has {size} bytes, and the limit is "
            f"{MAX_MESSAGE_SIZE.get()}. Raise the setting max_message_size, or move the data "
            "with ferrule.buffer."
        )
    return payload, buffers


class Packed:
    """A value that stays pickled inside a message, for its receiver to open when and where it
    wants. Opening runs imports, which may be slow or fail."""

    def __init__(self, payload: bytes, buffers: Buffers) -> None:
        self._payload, self._buffers = payload, buffers

    def __reduce__(self) -> tuple[Any, ...]:
        return Packed, (self._payload, [PickleBuffer(buffer) for buffer in self._buffers or ()])

    def open(self) -> Any:
        return loads(self._payload, buffers=self._buffers)
