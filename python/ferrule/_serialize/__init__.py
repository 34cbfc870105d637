"""Values, code and exceptions to bytes, and back. Nothing here knows of jobs or sockets."""

from ferrule._serialize._by_value import host_script_in
from ferrule._serialize._exceptions import RaisedException, capture, to_error
from ferrule._serialize._values import (
    Buffers,
    Packed,
    UserValue,
    dumps_whole,
    load_pickler,
    pack,
    pack_internal,
    size_of,
)

__all__ = [
    "Buffers",
    "Packed",
    "RaisedException",
    "UserValue",
    "capture",
    "dumps_whole",
    "host_script_in",
    "load_pickler",
    "pack",
    "pack_internal",
    "size_of",
    "to_error",
]
