"""Pausing Python's cycle collector while a state dict is planned.

Planning makes a few objects for each tensor, and no cycles. With 30,000 tensors they set off
several collections of the whole heap, which took longer than the call itself.
"""

from __future__ import annotations

import gc


class CollectorPaused:
    __slots__ = ("_was_on",)

    def __enter__(self) -> None:
        self._was_on = gc.isenabled()
        if self._was_on:
            gc.disable()

    def __exit__(self, *exception: object) -> None:
        if self._was_on:
            gc.enable()
