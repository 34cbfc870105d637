"""A value to a pickle and its out-of-band buffers.

A value made only of builtin scalars and containers is pickled directly. Everything else goes
through cloudpickle, which is imported on first use.
"""

from __future__ import annotations

from pickle import PickleBuffer, dumps, loads
from typing import TYPE_CHECKING, Any, TypeAlias

from ferrule._errors import MessageTooLargeError, SerializationError
from ferrule._native.channel import dump_plain
from ferrule._public import LazyModule
from ferrule._serialize._settings import MAX_MESSAGE_SIZE

if TYPE_CHECKING:
    from ferrule._serialize import _pickler
else:
    _pickler = LazyModule("ferrule._serialize._pickler")

#: The memory of tensors and arrays, which travels beside the pickle without being copied into it.
Buffers: TypeAlias = list[memoryview] | None


def load_pickler() -> None:
    """Imports cloudpickle now, while there are still descriptors to do it with."""
    _pickler.dump(None, None)


def dumps_whole(value: object) -> bytes:
    """One pickle with everything in it, for a value that is stored rather than sent."""
    return _pickler.dump(value, None)


def size_of(payload: bytes, buffers: Buffers) -> int:
    return len(payload) + sum(buffer.nbytes for buffer in buffers or ())


def _cannot_pickle(what: str, error: Exception) -> SerializationError:
    return SerializationError(f"Cannot pickle {what}: {type(error).__name__}: {error}")


def pack(value: object, what: str) -> tuple[bytes, Buffers]:
    """Pickles a message's body.

    The buffers are the value's own memory, so send them before the caller gets control back.
    `what` names the value in errors.
    """
    buffers = None
    payload = dump_plain(value)
    if payload is not None:
        size = len(payload)
    else:
        found: list[PickleBuffer] = []
        try:
            payload = _pickler.dump(value, found)
        except Exception as error:
            raise _cannot_pickle(what, error) from error
        buffers = [buffer.raw() for buffer in found] or None
        size = size_of(payload, buffers)
    if size > MAX_MESSAGE_SIZE.get():
        raise MessageTooLargeError(
            f"The message with {what} has {size} bytes, and the limit is "
            f"{MAX_MESSAGE_SIZE.get()}. Raise the setting max_message_size, or move the data "
            "with ferrule.buffer."
        )
    return payload, buffers


def pack_internal(value: object, what: str) -> tuple[bytes, Buffers]:
    """Like `pack`, for the runtime's own records, which hold no code and have no size limit.

    They are plain pickles, so an agent needs no cloudpickle. Wrap a user's value in `Packed` or
    `UserValue`.
    """
    found: list[PickleBuffer] = []
    try:
        payload = dumps(value, 5, buffer_callback=found.append)
    except Exception as error:
        raise _cannot_pickle(what, error) from error
    return payload, [buffer.raw() for buffer in found] or None


class UserValue:
    """Carries a user's value inside one of the runtime's own records. It arrives as the value."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return loads, (dumps_whole(self._value),)


class Packed:
    """A value that stays pickled inside a message, until its receiver calls `open`.

    Unpickling runs imports, which may be slow or fail, so the receiver chooses the thread.
    """

    def __init__(self, payload: bytes, buffers: Buffers) -> None:
        self._payload, self._buffers = payload, buffers

    def __reduce__(self) -> tuple[Any, ...]:
        return Packed, (self._payload, [PickleBuffer(buffer) for buffer in self._buffers or ()])

    def parts(self) -> tuple[bytes, Buffers]:
        return self._payload, self._buffers

    def copy(self) -> Packed:
        """One that shares no memory with the value that was packed."""
        return Packed(self._payload, [memoryview(bytearray(b)) for b in self._buffers or ()])

    def open(self) -> Any:
        return loads(self._payload, buffers=self._buffers)
