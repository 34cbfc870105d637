"""Destinations that are no block of elements: tensor subclasses, and sparse or quantised tensors.

`module.state_dict()` gives detached aliases of a module's tensors. A write reaches the module only
if it goes into memory that the two share. That holds for a subclass's inner tensors and for a
sparse tensor's values. It does not for a new sparsity pattern, for a quantised tensor's scale, or
for `_extra_state`, which only `load_state_dict` can hand over.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Mapping
from typing import Any

from ferrule._native.tensor import is_tensor
from ferrule._torch import tensors
from ferrule.store._client.arrays import is_array
from ferrule.store._client.tree import Path
from ferrule.store._errors import StoreError

PASS_THE_MODULE = "Pass the module itself in place of its state_dict(), or call load_state_dict()."


def is_module(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def holds_own_state(value: object) -> bool:
    """Whether it is a module or the like, or has arrays as its attributes or items.

    The store fills only dicts, lists and tuples, so it can only replace such an object.
    """
    if hasattr(type(value), "load_state_dict"):
        return True
    if isinstance(value, (deque, Mapping)):
        inside = value.values() if isinstance(value, Mapping) else value
    else:
        inside = getattr(value, "__dict__", {}).values()
    return any(is_tensor(item) or is_array(item) for item in inside)


def extra_state_root(path: Path) -> Path | None:
    """The start of `path` that names a module's `_extra_state`, if it leads through one."""
    for depth, key in enumerate(path, 1):
        if type(key) is str and (key.endswith("._extra_state") or key == "_extra_state"):
            return path[:depth]
    return None


def summary(tensor: Any) -> tuple[str, tuple[int, ...] | None, str]:
    """A tensor's dtype, shape and layout, which a destination must share with its source."""
    dtype, layout = (str(each).removeprefix("torch.") for each in (tensor.dtype, tensor.layout))
    return dtype, None if tensor.is_nested else tuple(tensor.shape), layout


def reaches_aliases(destination: Any, source: Any) -> bool:
    """Whether `fill` would write only to memory that the destination's aliases share."""
    if tensors.is_wrapper(destination):
        return True
    if destination.is_quantized:
        return False
    if destination.is_sparse:
        return bool(sys.modules["torch"].equal(*_indices(destination, source)))
    if "sparse" in str(destination.layout):
        return bool(destination._nnz() == source._nnz())
    return True


def _indices(destination: Any, source: Any) -> tuple[Any, Any]:
    return destination._indices(), source._indices().to(destination.device)


def fill(name: str, destination: Any, source: Any) -> None:
    """Does what `load_state_dict` would for this one entry."""
    try:
        same_pattern = not tensors.is_wrapper(destination) and destination.is_sparse
        if same_pattern and reaches_aliases(destination, source):
            tensors.load(destination._values(), source._values())
        else:
            tensors.load(destination, source)
    except Exception as error:
        raise StoreError(
            f"{name} is a {type(source).__name__}, and copying it into the destination, a "
            f"{type(destination).__name__}, failed: {error!r}. Other entries may have been "
            "filled. Prepare or quantise the model in the same way on both sides."
        ) from error
    tensors.mark_written([destination])


def load_into(key: str, module: Any, state_dict: Any) -> None:
    """The keys have been checked already."""
    try:
        module.load_state_dict(state_dict, strict=False)
    except RuntimeError as error:
        raise StoreError(
            f"The module's load_state_dict() refused {key!r}, and may have loaded a part of it. "
            f"Prepare or quantise the model in the same way on both sides. {error}"
        ) from error
