"""cloudpickle, with Ferrule's handling of tensors, source lines and the identity of classes."""

from __future__ import annotations

from io import BytesIO
from pickle import PickleBuffer
from types import CodeType
from typing import Any

import cloudpickle

from ferrule._serialize._code import reduce_class, reduce_code
from ferrule._serialize._tensors import reduce_memory


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:
            return reduce_code(value)
        reduced = reduce_memory(value)
        if reduced is not NotImplemented:
            return reduced
        reduced = super().reducer_override(value)
        if isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) == 6:
            make, args, state, _, _, fill = reduced
            return reduce_class(value, make, args, fill, state)
        return reduced


def dump(value: object, buffers: list[PickleBuffer] | None) -> bytes:
    """Appends the value's large memory to `buffers`, or without them copies it into the pickle."""
    file = BytesIO()
    _Pickler(file, 5, buffer_callback=None if buffers is None else buffers.append).dump(value)
    return file.getvalue()
