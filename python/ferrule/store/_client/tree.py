"""Nested state dicts as flat tables. A path is a tuple, so a key may hold dots or be a number."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from functools import partial
from typing import Any, TypeAlias

from ferrule._native.tensor import is_tensor
from ferrule.store._client.arrays import is_array

Path: TypeAlias = tuple[Any, ...]

_SCALARS = frozenset({int, float, str, bool, bytes, type(None)})
#: A container that appears twice in a value is searched twice, so nested sharing takes exponential
#: time. After this many repeated items the search gives up, and the value is pickled whole.
_MOST_REVISITED = 100_000


class Placeholder:
    """The class itself stands for each array in the pickle of a state dict's other contents.

    Saved folders name it, so it must stay importable from this module.
    """


class NotATree(Exception):
    """The value contains itself, or shares its containers too often. Only pickle can hold it."""


def _is_container(node: Any) -> bool:
    kind = type(node)
    if kind is list or kind is tuple or isinstance(node, dict):
        return True
    return isinstance(node, tuple) and hasattr(node, "_make")


def _children(node: Any) -> Iterable[tuple[Any, Any]]:
    return node.items() if isinstance(node, dict) else enumerate(node)


class _ArraySearch:
    def __init__(self) -> None:
        self.found: dict[Path, Any] = {}
        #: By each container's id: whether it holds arrays, or `None` while it is being searched.
        self._holds: dict[int, bool | None] = {}
        self._revisited = 0

    def visit(self, node: Any, path: Path) -> None:
        if id(node) in self._holds:
            holds = self._holds[id(node)]
            if holds is False:
                return
            self._revisited += len(node)
            if holds is None or self._revisited > _MOST_REVISITED:
                raise NotATree
        self._holds[id(node)], before = None, len(self.found)
        for key, child in _children(node):
            if type(child) in _SCALARS:
                continue
            if child is Placeholder or is_array(child):
                self.found[(*path, key)] = child
            elif _is_container(child):
                self.visit(child, (*path, key))
        self._holds[id(node)] = len(self.found) > before


def find_arrays(tree: Any) -> dict[Path, Any]:
    """The arrays and placeholders in nested containers, in the order in which they are numbered."""
    search = _ArraySearch()
    if _is_container(tree):
        try:
            search.visit(tree, ())
        except RecursionError:
            raise NotATree from None
    return search.found


def _holds_tensors(node: Any, known: dict[int, bool]) -> bool:
    if type(node) in _SCALARS:
        return False
    if not _is_container(node):
        return node is Placeholder or is_tensor(node) or is_array(node)
    if id(node) not in known:
        known[id(node)] = False
        known[id(node)] = any(_holds_tensors(child, known) for _, child in _children(node))
    return known[id(node)]


def flatten(tree: Any) -> dict[Path, Any]:
    """Every entry of a state dict, as two of them are matched.

    A list with no tensor in it, such as an optimiser's `param_groups`, is one entry.
    """
    leaves: dict[Path, Any] = {}
    if isinstance(tree, dict) or (_is_container(tree) and _holds_tensors(tree, {})):
        _collect(tree, (), leaves, {})
    else:
        leaves[()] = tree
    return leaves


def _collect(node: Any, path: Path, leaves: dict[Path, Any], known: dict[int, bool]) -> None:
    for key, child in _children(node):
        if _is_container(child) and (
            child if isinstance(child, dict) else _holds_tensors(child, known)
        ):
            _collect(child, (*path, key), leaves, known)
        else:
            leaves[(*path, key)] = child


def along(tree: Any, path: Path) -> Iterator[Any]:
    """Each node from the root to the end of `path`."""
    yield tree
    for key in path:
        tree = tree[key]
        yield tree


def _by_first_key(leaves: dict[Path, Any]) -> tuple[dict[Any, Any], dict[Any, dict[Path, Any]]]:
    """The leaves that are children of the root, and the rest by the child that they are under."""
    children: dict[Any, Any] = {}
    deeper: dict[Any, dict[Path, Any]] = {}
    for path, leaf in leaves.items():
        if len(path) == 1:
            children[path[0]] = leaf
        else:
            deeper.setdefault(path[0], {})[path[1:]] = leaf
    return children, deeper


def _tuple_with(node: tuple[Any, ...], children: dict[Any, Any]) -> Any:
    make = getattr(node, "_make", tuple)
    return make(children.get(index, child) for index, child in enumerate(node))


def assign(node: Any, leaves: dict[Path, Any]) -> Any:
    """Puts these leaves into the tree, and returns it. Only tuples are made anew."""
    if () in leaves:
        return leaves[()]
    children, deeper = _by_first_key(leaves)
    for key, below in deeper.items():
        children[key] = assign(node[key], below)
    if isinstance(node, tuple):
        return _tuple_with(node, children)
    for key, child in children.items():
        if node[key] is not child:
            node[key] = child
    return node


def substitute(node: Any, leaves: dict[Path, Any], copies: dict[int, Any]) -> Any:
    """What pickles as the tree would with these leaves in it. The tree is left as it is.

    `copies` starts empty, and keeps containers that were shared shared.
    """
    if id(node) not in copies:
        children, deeper = _by_first_key(leaves)
        for key, below in deeper.items():
            children[key] = substitute(node[key], below, copies)
        copies[id(node)] = _copy_with(node, children)
    return copies[id(node)]


def _copy_with(node: Any, children: dict[Any, Any]) -> Any:
    if isinstance(node, tuple):
        return _tuple_with(node, children)
    if type(node).__setitem__ not in (dict.__setitem__, OrderedDict.__setitem__, list.__setitem__):
        # A copy shares the original's attributes, which this `__setitem__` may write to.
        make, arguments, *rest = node.__reduce_ex__(5)
        state, _, items = [*rest, None, None, None][:3]
        if items is not None:
            items = [(key, children.get(key, child)) for key, child in items]
            return _Reduced(partial(make, *arguments), state, items)
    result = copy(node)
    for key, child in children.items():
        result[key] = child
    return result


class _Reduced:
    """Pickles as a dict of some subclass does, with other items."""

    def __init__(self, make: Callable[[], Any], state: Any, items: list[tuple[Any, Any]]) -> None:
        self._make, self._state, self._items = make, state, items

    def __reduce__(self) -> tuple[Any, ...]:
        return self._make, (), self._state, None, iter(self._items)


def format_path(path: Path) -> str:
    return repr(path[0]) + "".join(f"[{key!r}]" for key in path[1:])
