"""Relays serving relays.

A host asks the controller for a peer: a relay that began earlier to fetch the same boxes of the
same version. Since a relay waits only for earlier ones, no wait goes round in a circle.
"""

from __future__ import annotations

from collections import deque
from pickle import dumps, loads
from threading import Lock
from typing import NamedTuple

from ferrule._errors import FerruleTimeoutError
from ferrule._future import wait_for
from ferrule._messaging import job, link_to
from ferrule._runtime import Actor, Port, endpoint
from ferrule._threads import start_thread
from ferrule.buffer import RDMABuffer
from ferrule.store._client import Client
from ferrule.store._protocol import FindPeer, Peer
from ferrule.store._settings import PEER_TIMEOUT
from ferrule.store._sync.mirror import Chunk, ChunkName, Mirror

PEER_INBOX = "relay"
#: The bytes of deltas that a relay keeps for other hosts. One that lags further asks the volumes.
_MOST_KEPT = 96 << 20


class Offers(NamedTuple):
    """A peer's answer."""

    #: For each chunk: `None` if the peer cannot help. Or else its checksum, and either its delta or
    #: the arena and the offset at which it lies whole.
    chunks: list[tuple[int, bytes | tuple[int, int]] | None]
    arenas: dict[int, RDMABuffer]


class KeptDeltas:
    """Forgets the oldest deltas of all mirrors. Its lock is a leaf."""

    def __init__(self) -> None:
        self._kept: deque[tuple[Chunk, int | None, int]] = deque()
        self._nbytes, self._lock = 0, Lock()

    def add(self, chunk: Chunk) -> None:
        with self._lock:
            # The record itself takes memory too.
            size = len(chunk.delta or b"") + 256
            self._kept.append((chunk, chunk.version, size))
            self._nbytes += size
            while self._nbytes > _MOST_KEPT:
                oldest, version, size = self._kept.popleft()
                self._nbytes -= size
                if oldest.version == version:
                    oldest.base = oldest.delta = None


class PeerService(Actor):
    def __init__(self, mirrors: dict[str, Mirror]) -> None:
        self._mirrors = mirrors

    @endpoint(explicit_response_port=True)
    def offer(
        self,
        port: Port[Offers | None],
        key: str,
        version: int,
        wanted: list[tuple[ChunkName, int | None]],
        patience: float,
    ) -> None:
        """`wanted` pairs each chunk with the version of it that the caller has.

        The answer is `None` if some are still on their way after `patience` seconds.
        """
        mirror = self._mirrors.get(key) or Mirror()

        def answer() -> None:
            try:
                port.send(_offers(mirror, version, wanted, patience))
            except Exception as error:
                port.exception(error)

        start_thread("relay-peer", answer)


def _offers(
    mirror: Mirror, version: int, wanted: list[tuple[ChunkName, int | None]], patience: float
) -> Offers | None:
    def have_come() -> bool:
        chunks = (mirror.chunks.get(name) for name, _ in wanted)
        return all(chunk is None or chunk.coming != version for chunk in chunks)

    offers = Offers([], {})
    with mirror.changed:
        if not mirror.changed.wait_for(have_come, patience):
            return None
        for name, base in wanted:
            chunk = mirror.chunks.get(name)
            if chunk is None or chunk.version != version or base not in (None, chunk.base):
                offers.chunks.append(None)
            elif base is not None and (delta := chunk.delta) is not None:
                offers.chunks.append((chunk.checksum, delta))
            else:
                arena = chunk.block.arena
                offers.arenas[arena.id] = arena.buffer()
                offers.chunks.append((chunk.checksum, (arena.id, chunk.offset)))
    return offers


class Upstream:
    """The peer that one update fetches from. The update's threads share it."""

    def __init__(
        self, client: Client, key: str, version: int, signature: bytes, base: int | None
    ) -> None:
        self._client, self._lock = client, Lock()
        self._request = FindPeer(key, version, signature, base, dumps(job().address, 5), None)
        #: `None` for the volumes.
        self.peer = client.start(client.ask(self._request), ()).get()

    def give_up(self, peer: Peer) -> None:
        with self._lock:
            if self.peer is peer:
                self._request.failed = peer.session
                self.peer = self._client.start(self._client.ask(self._request), ()).get()

    def ask(self, peer: Peer, wanted: list[tuple[ChunkName, int | None]]) -> Offers:
        """Waits for as long as the peer keeps saying that the chunks are on their way."""
        link, timeout = link_to(loads(peer.address), PEER_INBOX, "A relay"), PEER_TIMEOUT.get()
        while True:
            request = self._request
            reply = link.ask("offer", request.key, request.version_id, wanted, timeout / 4)
            if not wait_for(reply, timeout):
                raise FerruleTimeoutError(f"A relay gave no answer in {timeout:g} s.")
            if (offers := reply.get()) is not None:
                assert isinstance(offers, Offers)
                return offers
