"""Actor meshes, one-sided buffers and a tensor store, on any torch or none."""

from ferrule import _interpreter

_interpreter.check()

from ferrule._errors import FerruleError  # noqa: E402
from ferrule._future import Future  # noqa: E402
from ferrule._native import VERSION as __version__  # noqa: E402
from ferrule._settings import configure  # noqa: E402

__all__ = ["FerruleError", "Future", "__version__", "configure"]
