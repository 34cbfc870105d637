"""Passing a segment's descriptor to another process of this user on this host.

It goes over an abstract Unix socket, so it needs no ptrace permission and leaves no file.
"""

from __future__ import annotations

import errno
import mmap
import os
import socket
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from time import sleep

from ferrule._native import segment, tensor
from ferrule._text import report_error
from ferrule._threads import start_thread

_ID = struct.Struct("Q")
_GRANTED, _UNKNOWN = b".", b"?"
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


def is_own_user(peer: socket.socket) -> bool:
    raw = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(raw)[1] == os.geteuid())


class SegmentServer:
    """Hands out descriptors. The `store-volume` thread accepts, and `store-share` threads serve.

    A client sends a segment's id. The reply has its descriptor, or else text that says why not.
    """

    def __init__(self, duplicate: Callable[[int], int]) -> None:
        """`duplicate` gives a new descriptor of a segment, from any thread."""
        self.name = f"\0ferrule-store-{os.urandom(12).hex()}"
        self._duplicate, self._stopped = duplicate, False
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.settimeout(None)
        self._listener.bind(self.name)
        self._listener.listen(4096)
        #: Closed when no descriptor is left, so that a client can be accepted and told that.
        self._reserve: socket.socket | None = self._listener.dup()
        start_thread("store-volume", self._run)

    def stop(self) -> None:
        self._stopped = True
        self._listener.shutdown(socket.SHUT_RDWR)

    def _run(self) -> None:
        with self._listener:
            while not self._stopped:
                try:
                    self._accept()
                except OSError:
                    self._close_reserve()
                    sleep(0.01)
                except Exception as error:
                    # Clients would take a closed socket for the death of the volume.
                    report_error("accepting a client of the volume", error)
                    sleep(0.1)
        self._close_reserve()

    def _close_reserve(self) -> None:
        if self._reserve is not None:
            self._reserve.close()
            self._reserve = None

    def _accept(self) -> None:
        peer, _ = self._listener.accept()
        if not is_own_user(peer):
            peer.close()
            return
        try:
            self._reserve = self._reserve or self._listener.dup()
            start_thread("store-share", partial(self._serve, peer))
        except (OSError, RuntimeError) as error:
            with peer, suppress(OSError):
                peer.settimeout(1)
                peer.recv(_ID.size)
                peer.send(_refusal(error))

    def _serve(self, peer: socket.socket) -> None:
        # After these errors the client sees the connection close, and reports it.
        with peer, suppress(OSError, struct.error):
            peer.settimeout(_REQUEST_TIMEOUT)
            while request := peer.recv(_ID.size):
                try:
                    fd = self._duplicate(_ID.unpack(request)[0])
                except (LookupError, OSError) as error:
                    peer.send(_UNKNOWN if isinstance(error, LookupError) else _refusal(error))
                    return
                try:
                    socket.send_fds(peer, [_GRANTED], [fd])
                finally:
                    os.close(fd)


def _refusal(error: Exception) -> bytes:
    limit = "ulimit -n" if getattr(error, "errno", None) == errno.EMFILE else "ulimit -u"
    return f"its process has reached a limit ({error}); check `{limit}` there".encode()


def fetch_mappings(
    name: str, segments: Mapping[int, int], private: bool, timeout: float
) -> dict[int, SegmentMapping]:
    """Maps segments of the volume that listens at `name`. `segments` has their sizes, by id."""
    mappings = {}
    descriptors = fetch_descriptors(name, segments, timeout)
    for fd, (id, size) in zip(descriptors, segments.items(), strict=True):
        try:
            mappings[id] = map_segment(fd, size, private)
        finally:
            os.close(fd)
    return mappings


def fetch_descriptors(name: str, ids: Iterable[int], timeout: float) -> Iterator[int]:
    """Each segment's descriptor, which the caller must close. `LookupError` if one is not there."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as peer:
        peer.settimeout(timeout)
        peer.connect(name)
        if not is_own_user(peer):
            raise ConnectionError("another user's process has taken its socket")
        for id in ids:
            peer.send(_ID.pack(id))
            # socket.recv_fds ignores its flags before Python 3.14.
            data, extra, _, _ = peer.recvmsg(1024, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC)
            if not data:
                raise ConnectionError("it closed the connection")
            if data == _UNKNOWN:
                raise LookupError("it no longer has that memory")
            if data != _GRANTED:
                raise OSError(data.decode(errors="replace"))
            if not extra or len(extra[0][2]) < 4:
                raise OSError("this process has too many open files; check `ulimit -n`")
            yield struct.unpack("i", extra[0][2][:4])[0]
