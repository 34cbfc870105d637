"""cloudpickle, with Ferrule's handling of tensors, source lines and the identity of classes."""

from __future__ import annotations

import copyreg
import pickle
import sys
from functools import cached_property, lru_cache
from io import BytesIO
from itertools import count
from pickle import PickleBuffer
from types import CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import cloudpickle

from ferrule._serialize._by_value import SCRIPT_NAMES, reduce_class, reduce_function
from ferrule._serialize._code import reduce_code
from ferrule._serialize._tensors import Tensors

# cloudpickle chains its own table to copyreg's, and looking through both in Python would take a
# fifth of a call. So its own is consulted in `reducer_override`, and copyreg's by the C pickler.
_BY_TYPE = cloudpickle.CloudPickler.dispatch_table.maps[0]
_CACHED_FUNCTION: type = type(lru_cache(len))


def _is_made_at_run_time(function: Any) -> bool:
    """Whether no import gives it. pickle would send only its name even so."""
    return function.__module__ in SCRIPT_NAMES or "<locals>" in function.__qualname__


def _cached_function(function: FunctionType, parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def _is_importable(code: type | FunctionType) -> bool:
    """The usual case of cloudpickle's own test: a name at the top of an imported module."""
    module = code.__module__
    return (
        module not in SCRIPT_NAMES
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
            return self._reduce_definition(value)
        if kind is CodeType:
            return reduce_code(value)
        if kind in _BY_TYPE:
            return _BY_TYPE[kind](value)
        if kind is _CACHED_FUNCTION and _is_made_at_run_time(value):
            return _cached_function, (value.__wrapped__, value.cache_parameters())
        if kind is cached_property:
            # Before Python 3.12 it holds a lock.
            return cached_property, (value.func,), {"attrname": value.attrname}
        return self.tensors.reduce(value)

    def _reduce_definition(self, value: Any) -> Any:
        if value.__module__ == "__mp_main__" and "__mp_main__" in sys.modules:
            # No other process can import the script under that name.
            cloudpickle.register_pickle_by_value(sys.modules["__mp_main__"])
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or len(reduced) != 6:
            return reduced
        reduce = reduce_class if isinstance(value, type) else reduce_function
        return reduce(value, reduced, _fingerprint)


class _Fingerprinter(_Pickler):
    """Stops at functions and classes, whose state has versions of its own."""

    def _reduce_definition(self, value: Any) -> Any:
        # Not by `id`, which a redefinition may be given again.
        return NotImplemented if value is str else (str, (_serial(value),))


_serials: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
_next_serial = count()


def _serial(definition: Any) -> int:
    return _serials.setdefault(definition, next(_next_serial))


def _fingerprint(value: Any) -> object:
    kind = type(value)
    if kind in (type(None), bool, int, str, bytes):
        return kind, value if kind in (bool, int) else hash(value)
    if kind is ModuleType:
        return value.__name__
    if issubclass(kind, type):
        return _serial(value)
    if kind is FunctionType:
        state = value.__closure__, value.__defaults__, value.__kwdefaults__, value.__dict__
        if not any(state):
            return _serial(value)
        value = _serial(value), state
    return hash(_dump_with(_Fingerprinter, value, None))


def dump(value: object, buffers: list[PickleBuffer] | None) -> bytes:
    """Appends the value's large memory to `buffers`, or without them copies it into the pickle."""
    return _dump_with(_Pickler, value, buffers)


def _dump_with(kind: type[_Pickler], value: object, buffers: list[PickleBuffer] | None) -> bytes:
    file = BytesIO()
    pickler = kind(file, 5, None if buffers is None else buffers.append)
    pickler.tensors = Tensors()
    # Past cloudpickle's own `dump`, which only rewords a RecursionError.
    pickle.Pickler.dump(pickler, value)
    return file.getvalue()
