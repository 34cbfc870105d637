"""Nested state dicts as flat tables. A path is a tuple, so a key may hold dots or be a number."""

from __future__ import annotations

from collections.abc import Iterable
from copy import copy
from typing import Any, TypeAlias

from ferrule.store._client.arrays import is_array

Path: TypeAlias = tuple[Any, ...]

_SCALARS = frozenset({int, float, str, bool, bytes, type(None)})


class Placeholder:
    """The class itself stands for each array in the pickle of a state dict's other contents."""


def _is_sequence(node: Any) -> bool:
    return type(node) in (list, tuple) or (isinstance(node, tuple) and hasattr(node, "_make"))


def holds_arrays(node: Any) -> bool:
    if type(node) in _SCALARS:
        return False
    if isinstance(node, dict):
        return any(map(holds_arrays, node.values()))
    if _is_sequence(node):
        return any(map(holds_arrays, node))
    return node is Placeholder or is_array(node)


def _branches(node: Any) -> Iterable[tuple[Any, Any]] | None:
    """A list with no array in it, such as an optimiser's `param_groups`, is one value."""
    if isinstance(node, dict):
        return node.items() if node else None
    return enumerate(node) if _is_sequence(node) and holds_arrays(node) else None


def flatten(tree: Any) -> dict[Path, Any]:
    leaves: dict[Path, Any] = {}
    _collect(tree, (), leaves)
    return leaves


def _collect(node: Any, path: Path, leaves: dict[Path, Any]) -> None:
    branches = _branches(node)
    if branches is not None:
        for key, child in branches:
            _collect(child, (*path, key), leaves)
    elif path or not isinstance(node, dict):
        leaves[path] = node


def replace(node: Any, leaves: dict[Path, Any], in_place: bool, path: Path = ()) -> Any:
    """The tree with these leaves in place of its own. A tuple is always made anew."""
    if path in leaves:
        return leaves[path]
    branches = _branches(node)
    if branches is None:
        return node
    children = [(key, replace(child, leaves, in_place, (*path, key))) for key, child in branches]
    if isinstance(node, tuple):
        return getattr(node, "_make", tuple)(child for _, child in children)
    result = node if in_place else copy(node)
    for key, child in children:
        if result[key] is not child:
            result[key] = child
    return result


def format_path(path: Path) -> str:
    return repr(path[0]) + "".join(f"[{key!r}]" for key in path[1:])
