"""What a subscriber and its host's relay send each other, over a Unix socket.

| The subscriber sends | The relay answers |
|---|---|
| `Fetch` | `None` every so often while it works; then `Ready`, or an exception |
| `None`, once it has copied | Whether the memory stayed as it was since `Ready` |
"""

from __future__ import annotations

import socket
from pickle import dumps, loads
from typing import Any, NamedTuple

from ferrule.store._regions import Copy, Shape
from ferrule.store._sync.boxes import Box


class Want(NamedTuple):
    """A box of an array. It lies within one stored piece."""

    number: int
    itemsize: int
    box: Box


class Fetch(NamedTuple):
    key: str
    version_id: int
    #: The relay keeps a subscriber's last wants for each purpose.
    purpose: str
    #: A list of `Want`, pickled. Equal bytes let hosts find each other.
    wants: bytes
    #: The plan whose placements the subscriber has, or 0.
    plan: int


class Placement(NamedTuple):
    """Some of a want, as a copy out of a packed block in the relay's memory."""

    arena: int
    offset: int
    held: Shape
    copy: Copy


class Ready(NamedTuple):
    plan: int
    #: For each want. `None` if the subscriber has them.
    placements: list[list[Placement]] | None
    #: The size of each arena, and where to fetch their descriptors.
    arenas: dict[int, int]
    socket: str
    bytes_moved: int


def send(peer: socket.socket, message: object) -> None:
    data = dumps(message, 5)
    peer.sendall(len(data).to_bytes(8, "little") + data, socket.MSG_NOSIGNAL)


def receive(peer: socket.socket) -> Any:
    def read(count: int) -> bytearray:
        data = bytearray(count)
        rest = memoryview(data)
        while rest:
            got = peer.recv_into(rest)
            if not got:
                raise ConnectionResetError("it closed the connection")
            rest = rest[got:]
        return data

    return loads(read(int.from_bytes(read(8), "little")))
