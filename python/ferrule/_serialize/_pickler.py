"""cloudpickle, with Ferrule's handling of tensors, source lines and the identity of classes."""

from __future__ import annotations

import copyreg
import pickle
import sys
from io import BytesIO
from pickle import PickleBuffer
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from ferrule._serialize._code import reduce_class, reduce_code
from ferrule._serialize._tensors import Tensors

# cloudpickle chains its own table to copyreg's, and looking through both in Python would take a
# fifth of a call. So its own is consulted in `reducer_override`, and copyreg's by the C pickler.
_BY_TYPE = cloudpickle.CloudPickler.dispatch_table.maps[0]


def _is_importable(code: type | FunctionType) -> bool:
    """The usual case of cloudpickle's own test: a name at the top of an imported module."""
    module = code.__module__
    return (
        module != "__main__"
        and getattr(sys.modules.get(module), code.__qualname__, None) is code
        and not cloudpickle.list_registry_pickle_by_value()
    )


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    dispatch_table = copyreg.dispatch_table
    tensors: Tensors

    def reducer_override(self, value: Any) -> Any:
        """Runs for every object that is not a builtin scalar or container, so it must be quick."""
        kind = type(value)
        if kind is FunctionType or issubclass(kind, type):
            if _is_importable(value):
                return NotImplemented
            reduced = super().reducer_override(value)
            if isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) == 6:
                make, args, state, _, _, fill = reduced
                return reduce_class(value, make, args, fill, state)
            return reduced
        if kind is CodeType:
            return reduce_code(value)
        if kind in _BY_TYPE:
            return _BY_TYPE[kind](value)
        return self.tensors.reduce(value)


def dump(value: object, buffers: list[PickleBuffer] | None) -> bytes:
    """Appends the value's large memory to `buffers`, or without them copies it into the pickle."""
    file = BytesIO()
    pickler = _Pickler(file, 5, None if buffers is None else buffers.append)
    pickler.tensors = Tensors()
    # Past cloudpickle's own `dump`, which only rewords a RecursionError.
    pickle.Pickler.dump(pickler, value)
    return file.getvalue()
