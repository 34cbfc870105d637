"""The plainest functions and classes of `__main__`, by value and without cloudpickle.

Importing cloudpickle in the client and again in each proc would be over a third of the time from a
script's start to its first reply. Whatever is less than plain raises, and goes to cloudpickle.
"""

from __future__ import annotations

import builtins
import sys
from functools import lru_cache
from opcode import EXTENDED_ARG, opmap
from types import CellType, CodeType, FunctionType, ModuleType

from ferrule.actor._code import nested, reduce_class, reduce_code

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

#: The instructions that name a global, and the flag bits below the name's index in each.
_FLAG_BITS = {
    opmap["LOAD_GLOBAL"]: int(sys.version_info >= (3, 11)),
    opmap["STORE_GLOBAL"]: 0,
    opmap["DELETE_GLOBAL"]: 0,
}
#: The newest bytecode that `global_names` has been checked against.
NEWEST = (3, 15)
_ABOUT: tuple[str, ...] = ("__name__", "__package__", "__file__")
_FIELDS = ("__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")


@lru_cache(maxsize=1024)
def global_names(code: CodeType) -> list[str]:
    names = []
    for part in nested(code):
        argument = 0
        for operation, low in zip(part.co_code[::2], part.co_code[1::2], strict=True):
            argument |= low
            if operation in _FLAG_BITS:
                names.append(part.co_names[argument >> _FLAG_BITS[operation]])
            argument = argument << 8 if operation == EXTENDED_ARG else 0
    return names


def reduce_from_script(value: Any, namespaces: dict[int, dict[str, Any]]) -> Any:
    """Functions that share their globals share them again through `namespaces`."""
    kind = type(value)
    if sys.version_info[:2] <= NEWEST:
        if kind is CodeType:
            return reduce_code(value)
        if kind is ModuleType and value == sys.modules.get(value.__name__):
            return _import, (value.__name__,)
        if kind is FunctionType and not getattr(value, "__type_params__", None):
            return _reduce_function(value, namespaces)
        if kind is type and not any(map(vars(value).get, ("__annotate_func__", "__annotate__"))):
            return _reduce_plain_class(value)
    raise LookupError("this needs cloudpickle")


def _import(name: str) -> ModuleType:
    __import__(name)
    return sys.modules[name]


def _reduce_function(function: FunctionType, namespaces: dict[int, dict[str, Any]]) -> Any:
    code, whole = function.__code__, function.__globals__
    about = {name: whole[name] for name in _ABOUT if name in whole}
    used = {name: whole[name] for name in global_names(code) if name in whole}
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    fields = {name: getattr(function, name) for name in (*_FIELDS, "__annotations__", "__dict__")}
    state = used, cells, fields, _submodules(code, [*used.values(), *cells])
    args = code, namespaces.setdefault(id(whole), about), function.__name__
    return _make_function, args, state, None, None, _fill_function


def _submodules(code: CodeType, values: list[object]) -> list[ModuleType]:
    """After `import a.b` the global is `a`, and importing that alone may not bring `a.b`."""
    modules = [value for value in values if isinstance(value, ModuleType)]
    attributes = {name for part in nested(code) for name in part.co_names}
    for module in modules:
        below = (sys.modules.get(f"{module.__name__}.{name}") for name in attributes)
        modules += [found for found in below if found is not None and found not in modules]
    return modules


def _make_function(code: CodeType, namespace: dict[str, Any], name: str) -> FunctionType:
    namespace["__builtins__"] = vars(builtins)
    return FunctionType(code, namespace, name, None, tuple(CellType() for _ in code.co_freevars))


def _fill_function(function: FunctionType, state: tuple[Any, ...]) -> None:
    used, cells, fields, _ = state
    function.__globals__.update(used)
    for cell, value in zip(function.__closure__ or (), cells, strict=True):
        cell.cell_contents = value
    _set_all(function, fields)


def _reduce_plain_class(cls: type) -> Any:
    if "__slots__" in vars(cls):
        raise LookupError("this needs cloudpickle")
    members = {k: v for k, v in vars(cls).items() if k not in ("__dict__", "__weakref__")}
    about = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return reduce_class(cls, type, (cls.__name__, cls.__bases__, about), _set_all, members)


def _set_all(target: object, values: dict[str, Any]) -> None:
    for name, value in values.items():
        setattr(target, name, value)
