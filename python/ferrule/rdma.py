"""The names of `ferrule.buffer`, where a program ported from Monarch looks for them."""

from ferrule.buffer import *  # noqa: F403
from ferrule.buffer import __all__ as __all__
