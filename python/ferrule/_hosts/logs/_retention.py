"""How long the record of a proc outlives it."""

from __future__ import annotations

from typing import Any

#: The fewest ended procs that are kept. A record takes about 3 KiB, besides its lines.
AT_LEAST = 128


class Retention:
    """Drops the oldest ended procs from `records`.

    It keeps as many as ever ran at once, so a mesh that fails as a whole keeps its first failure.
    """

    def __init__(self, records: dict[str, Any]) -> None:
        self._records = records
        self._ids: dict[str, None] = {}
        self._most = AT_LEAST

    def add(self, id: str) -> None:
        self._most = max(self._most, len(self._records) - len(self._ids))
        self._ids[id] = None
        if len(self._ids) > self._most:
            oldest = next(iter(self._ids))
            del self._ids[oldest], self._records[oldest]
