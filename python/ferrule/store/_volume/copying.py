"""A volume's copy of another's slots, by which a lost copy is made again."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ferrule._messaging import is_remote, peer_host
from ferrule._native import segment, tensor
from ferrule.buffer import RDMAAction, host_id
from ferrule.store._protocol import Location
from ferrule.store._settings import SHARED_MEMORY, TIMEOUT
from ferrule.store._volume.sharing import SegmentMapping, fetch_mappings


def copy_slots(
    source: Any, copies: Sequence[tuple[Location, Location, int]], own: Mapping[int, SegmentMapping]
) -> None:
    """Copies each count of bytes from its first location, in the volume whose `VolumeInfo` is
    `source`, to its second, in one of the segments `own`. It blocks."""
    timeout = TIMEOUT.get()
    sizes = {old.segment: old.segment_size for old, _, _ in copies}
    steps = [
        (memoryview(own[new.segment])[new.offset : new.offset + nbytes], old)
        for old, new, nbytes in copies
        if nbytes
    ]
    if source.host == host_id() and source.user == os.geteuid() and SHARED_MEMORY.get():
        mappings = fetch_mappings(source.socket, sizes, False, timeout)
        views = {id: tensor.describe(mapping) for id, mapping in mappings.items()}
        blocks = [
            (tensor.describe(into, writable=True), views[old.segment], old.offset, None)
            for into, old in steps
        ]
        segment.copy(blocks, False, True)
        return
    address = peer_host(source.job_host).wait() if is_remote(source.job_host) else None
    buffers = source.actor.expose.call_one(list(sizes), address).get(timeout)
    if buffers is None:
        raise LookupError(f"{source.name} no longer has those segments.")
    by_id, action = dict(zip(sizes, buffers, strict=True)), RDMAAction()
    for into, old in steps:
        action.read_remote(into, by_id[old.segment], old.offset)
    action.submit(timeout).get()
