"""Objects that two of a script's globals share, as a model and its optimiser share parameters.

One pickle keeps such an object one. But a proc may get the two globals in different messages, and
would then have a copy in each. So the script describes a shared object by its path from each
global, and the proc replaces one copy with the other.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from itertools import islice
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any, TypeAlias

from ferrule._native.tensor import is_tensor

#: The steps from a global to an object in it. A step is a key or an index, or else an attribute's
#: name in a tuple.
Path: TypeAlias = tuple[Any, ...]

#: The most items and attributes of one global that are looked at, nearest first.
_MOST_SEARCHED = 100_000
_SCALARS = frozenset({int, float, str, bool, bytes, type(None)})
_CONTAINERS = (dict, list, deque, set, bytearray)


def _is_searched(value: Any) -> bool:
    """Code has one copy in each proc as it is, and Ferrule's handles hold no state of the user."""
    kind = type(value)
    if kind in _SCALARS or issubclass(kind, (type, FunctionType, ModuleType, Enum)):
        return False
    return str(kind.__module__).partition(".")[0] != "ferrule"


def _attributes(value: Any) -> dict[str, Any]:
    kind = type(value)
    found = dict(getattr(value, "__dict__", ())) if kind.__dictoffset__ else {}
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            for name, slot in vars(base).items():
                if type(slot) is MemberDescriptorType:
                    with suppress(AttributeError):  # The slot is empty.
                        found[name] = slot.__get__(value)
    return found


def _is_mutable(value: Any) -> bool:
    """Copies of anything else cannot be told apart."""
    kind: Any = type(value)
    if issubclass(kind, _CONTAINERS) or kind.__hash__ is None or is_tensor(value):
        return True
    return kind.__hash__ is object.__hash__ and bool(kind.__dictoffset__ or _attributes(value))


def _children(value: Any) -> Iterator[tuple[Any, Any]]:
    if issubclass(type(value), dict):
        yield from (item for item in list(dict.items(value)) if type(item[0]) in (str, int))
    elif issubclass(type(value), (list, tuple, deque)):
        yield from enumerate(list(value))
    yield from (((name,), child) for name, child in _attributes(value).items())


def mutable_parts(root: Any) -> dict[int, Path]:
    """The path of each mutable object in `root`, by its `id`."""
    paths: dict[int, Path] = {id(root): ()}
    found, left = [root] if _is_searched(root) else [], _MOST_SEARCHED
    for value in found:
        for step, child in islice(_children(value), left):
            left -= 1
            if id(child) not in paths and _is_searched(child):
                paths[id(child)] = (*paths[id(value)], step)
                found.append(child)
    return {id(value): paths[id(value)] for value in found if _is_mutable(value)}


def follow(value: Any, path: Path) -> Any:
    """The object at the end of `path`, or `None` if there is none any more."""
    for step in path:
        if type(step) is tuple:
            value = _attributes(value).get(step[0])
        elif issubclass(type(value), dict):
            value = dict.get(value, step)
        elif issubclass(type(value), (list, tuple, deque)) and type(step) is int:
            value = value[step] if step < len(value) else None
        else:
            return None
    return value


def replace(root: Any, pairs: Iterable[tuple[Any, Any]]) -> Any:
    """Wherever `root` holds the first of a pair, puts the second. Only tuples are made anew."""
    # Each entry keeps its object alive, so that no `id` is used again.
    outcomes = {id(old): (old, new) for old, new in pairs}
    unsearched: list[Any] = []

    def outcome(value: Any) -> Any:
        if id(value) not in outcomes:
            if not _is_searched(value):
                return value
            new = value
            if not issubclass(type(value), tuple):
                unsearched.append(value)
            elif _differ(items := list(map(outcome, value)), value):
                new = tuple.__new__(type(value), items)
            outcomes[id(value)] = value, new
        return outcomes[id(value)][1]

    result = outcome(root)
    while unsearched:
        _replace_in(unsearched.pop(), outcome)
    return result


def _differ(new: Iterable[Any], old: Iterable[Any]) -> bool:
    return any(one is not other for one, other in zip(new, old, strict=True))


def _replace_in(value: Any, outcome: Callable[[Any], Any]) -> None:
    if issubclass(type(value), dict):
        old = [each for item in list(value.items()) for each in item]
        if _differ(new := list(map(outcome, old)), old):
            value.clear()
            value.update(zip(new[::2], new[1::2], strict=True))
    elif issubclass(type(value), (list, deque, set)):
        old = list(value)
        if _differ(new := list(map(outcome, old)), old):
            value.clear()
            (value.update if isinstance(value, set) else value.extend)(new)
    for name, child in _attributes(value).items():
        if (other := outcome(child)) is not child:
            object.__setattr__(value, name, other)
