"""Values, code and exceptions to bytes, and back. Nothing here knows of jobs or sockets."""

from ferrule._serialize._exceptions import RaisedException, capture, to_error
from ferrule._serialize._values import Packed, UserValue, dumps_whole, pack, pack_internal, size_of

__all__ = [
    "Packed",
    "RaisedException",
    "UserValue",
    "capture",
    "dumps_whole",
    "pack",
    "pack_internal",
    "size_of",
    "to_error",
]
