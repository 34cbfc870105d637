"""Passing a segment's descriptor to another process of this user on this host.

It goes over an abstract Unix socket, so it needs no ptrace permission and leaves no file.
"""

from __future__ import annotations

import mmap
import os
import socket
import struct
from collections.abc import Callable, Mapping

from ferrule._native import segment, tensor

_ID = struct.Struct("Q")
_CREDENTIALS = struct.Struct("iII")
#: Seconds for a client that has connected to say what it wants.
_REQUEST_TIMEOUT = 60


class SegmentMapping(mmap.mmap):
    """A whole segment. It keeps no descriptor open."""

    #: What must live as long as the mapping does.
    lease: object = None


def map_segment(fd: int, size: int, private: bool) -> SegmentMapping:
    mapping = SegmentMapping(-1, size, flags=mmap.MAP_PRIVATE)
    segment.map_over(tensor.describe(mapping), fd, private)
    return mapping


def _is_own_user(peer: socket.socket) -> bool:
    raw = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(raw)[1] == os.geteuid())


def listen() -> tuple[socket.socket, str]:
    name = f"\0ferrule-store-{os.urandom(12).hex()}"
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.settimeout(None)
    listener.bind(name)
    listener.listen(4096)
    return listener, name


def accept(listener: socket.socket) -> socket.socket | None:
    peer, _ = listener.accept()
    if _is_own_user(peer):
        return peer
    peer.close()
    return None


def serve(peer: socket.socket, duplicate: Callable[[int], int]) -> None:
    with peer:
        peer.settimeout(_REQUEST_TIMEOUT)
        try:
            while request := peer.recv(_ID.size):
                fd = duplicate(_ID.unpack(request)[0])
                try:
                    socket.send_fds(peer, [b"."], [fd])
                finally:
                    os.close(fd)
        except (OSError, KeyError, struct.error):
            pass  # The client sees the connection close, and reports it.


def fetch_mappings(
    name: str, segments: Mapping[int, int], private: bool, timeout: float
) -> dict[int, SegmentMapping]:
    """Maps segments of the volume that listens at `name`. `segments` has their sizes, by id."""
    mappings = {}
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as peer:
        peer.settimeout(timeout)
        peer.connect(name)
        if not _is_own_user(peer):
            raise ConnectionError("another user's process has taken its socket")
        for id, size in segments.items():
            peer.send(_ID.pack(id))
            # socket.recv_fds ignores its flags before Python 3.14.
            data, extra, _, _ = peer.recvmsg(1, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC)
            if not data:
                raise ConnectionError("it closed the connection")
            if not extra or len(extra[0][2]) < 4:
                raise OSError("this process has too many open files")
            (fd,) = struct.unpack("i", extra[0][2][:4])
            try:
                mappings[id] = map_segment(fd, size, private)
            finally:
                os.close(fd)
    return mappings
