"""A reader's module or state dict, as it is when a pull is called."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ferrule._errors import FerruleTypeError, FerruleValueError
from ferrule._native.tensor import is_tensor
from ferrule._torch import tensors
from ferrule.store._client import is_module
from ferrule.store._client.arrays import LocalArray, is_array
from ferrule.store._client.packing import describe
from ferrule.store._client.tree import Path, assign, flatten, format_path
from ferrule.store._sync.contents import by_name


class Destination:
    def __init__(self, key: str, target: Any) -> None:
        """A module's hooks run here. FSDP2's, for one, drop the weights that it has gathered."""
        self._module = target if is_module(target) else None
        state = target if self._module is None else target.state_dict()
        if not isinstance(state, Mapping):
            raise FerruleTypeError(f"state_dict is a dict or a module, not {type(state).__name__}.")
        self._state = state if isinstance(state, dict) else dict(state)
        arrays, others = {}, {}
        meshes: dict[int, Any] = {}
        for path, leaf in flatten(self._state).items():
            local = describe(key, path, leaf, True, meshes) if is_array(leaf) else None
            if local is not None and local.wrapper is None:
                arrays[path] = local
            elif local is not None or is_tensor(leaf):
                raise FerruleValueError(
                    f"{format_path(path)} is no plain block of memory, so a Subscriber cannot fill "
                    "it. Leave it out of the state dict, or use get_state_dict(), which can."
                )
            else:
                others[path] = path
        self.arrays: dict[str, LocalArray] = by_name(arrays)
        self.others: dict[str, Path] = by_name(others)
        self.streams = tensors.Streams(local.data for local in arrays.values() if not local.direct)

    def mark_written(self) -> None:
        written = []
        for local in self.arrays.values():
            if local.view.is_tensor:
                written += [local.data] if local.outer is None else [local.data, local.outer]
        if written:
            tensors.mark_written(written)

    def finish(self, values: dict[str, Any]) -> None:
        """Once the arrays are filled: takes the stored values that are none."""
        assign(self._state, {path: values[n] for n, path in self.others.items() if n in values})
        if self._module is not None:
            # For extra state, and for entries that a hook has copied. torch skips the others.
            with self.streams.current():
                tensors.load_module(self._module, self._state)
            self.streams.synchronize()
