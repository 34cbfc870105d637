"""A storage volume: an actor that owns memory, and knows nothing of keys or tensors.

`actor` makes and frees segments, `sharing` passes them to clients on the same host,
and `copying` fills them from another volume.
"""

from ferrule.store._volume.actor import Volume, VolumeInfo
from ferrule.store._volume.sharing import (
    SegmentMapping,
    SegmentServer,
    fetch_descriptors,
    fetch_mappings,
)

__all__ = [
    "SegmentMapping",
    "SegmentServer",
    "Volume",
    "VolumeInfo",
    "fetch_descriptors",
    "fetch_mappings",
]
