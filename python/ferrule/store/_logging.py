"""Logging set-up, for programs that were written for TorchStore."""

from __future__ import annotations

import os
import sys

from ferrule._errors import FerruleValueError


def init_logging(level: int | str | None = None) -> None:
    """Sends this process's log records to standard output, as TorchStore's function does.

    It configures the root logger, and may be called again. The store itself logs nothing: use
    `LatencyTracker` for its timings.

    Args:
        level: A level of `logging`, by number or name. By default `TORCHSTORE_LOG_LEVEL`, or
            else "INFO".

    Raises:
        ValueError: There is no such level.
    """
    import logging  # Slow to import, and no other call needs it.

    if level is None:
        level = os.environ.get("TORCHSTORE_LOG_LEVEL") or "INFO"
    root = logging.getLogger()
    try:
        root.setLevel(level.strip().upper() if isinstance(level, str) else level)
    except (TypeError, ValueError):
        raise FerruleValueError(
            f"{level!r} is not a log level. Use DEBUG, INFO, WARNING, ERROR or CRITICAL."
        ) from None
    if all(getattr(handler, "stream", None) is not sys.stdout for handler in root.handlers):
        root.addHandler(logging.StreamHandler(sys.stdout))
