"""Pickling of any code that the receiver cannot import, through cloudpickle."""

from __future__ import annotations

from types import CodeType
from typing import Any

import cloudpickle

from ferrule.actor._code import reduce_class, reduce_code
from ferrule.actor._pickling import reduce_memory


class FullPickler(cloudpickle.CloudPickler):  # type: ignore[misc]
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
