"""Bringing a mirror's chunks to one version.

Each chunk comes from a peer if that can help, and else from its volume; as a delta if there is one,
and else whole. Wherever it comes from, it holds the version only once its bytes have the checksum
that the volume worked out (invariant 6). One that fails the check is fetched again, whole.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

from ferrule._errors import FerruleError
from ferrule._future import wait_all, wait_for
from ferrule._native import delta
from ferrule._threads import in_thread
from ferrule.buffer import RDMAAction, RDMABuffer
from ferrule.store._client import Client
from ferrule.store._client.access import Access
from ferrule.store._errors import StoreError, no_answer
from ferrule.store._protocol import HoldVersion, Location
from ferrule.store._settings import PEER_TIMEOUT, TIMEOUT
from ferrule.store._sync.boxes import minus, offset_of
from ferrule.store._sync.layout import HeldVersion
from ferrule.store._sync.messages import Fetch
from ferrule.store._sync.mirror import Chunk, Mirror, Plan
from ferrule.store._sync.peers import KeptDeltas, Upstream
from ferrule.store._volume.changes import Comparison, Extent

#: The bytes of chunks that are asked for at once, and how many such batches are under way.
_BATCH, _THREADS = 16 << 20, 4
#: Less than this is not worth a peer.
_PEERS_FROM = 256 << 10
_MOST_LAYOUTS = 3

_kept_deltas = KeptDeltas()


class _Answer(NamedTuple):
    """How to make a chunk: apply a delta, or read an extent of a buffer."""

    chunk: Chunk
    checksum: int
    source: bytes | tuple[RDMABuffer, Extent]


class Update:
    """Use it under the mirror's `turn`."""

    def __init__(self, client: Client, mirror: Mirror, request: Fetch) -> None:
        self._client, self._mirror, self._request = client, mirror, request
        self._version: HeldVersion
        self._base: HeldVersion | None = None
        self._upstream: Upstream | None = None
        #: Guarded by the mirror's `changed`.
        self.bytes_moved = 0

    def run(self, subscriber: object) -> Plan:
        request, mirror = self._request, self._mirror
        with ExitStack() as held:
            version = self._hold(held, request.version_id, is_next_base=True)
            if version is None:
                raise StoreError("the controller no longer holds that version.")
            self._version = version
            plan = mirror.plan(subscriber, request.purpose, request.wants, version.layout)
            if stale := [chunk for chunk in plan.chunks if chunk.version != version.id]:
                bases: Counter[int | None] = Counter()
                for chunk in stale:
                    bases[chunk.version] += chunk.nbytes * (chunk.version is not None)
                if base := bases.most_common(1)[0][0]:
                    self._base = self._hold(held, base, is_next_base=False)
                mirror.end_leases({chunk.block.arena for chunk in stale})
                self._set_coming(stale, version.id)
                held.callback(self._set_coming, stale, None)
                self._fetch_all(stale, plan.signature)
        return plan

    def _hold(self, held: ExitStack, id: int, is_next_base: bool) -> HeldVersion | None:
        client, layouts = self._client, self._mirror.layouts
        digests = [layout.digest for layout in layouts]
        request = HoldVersion(client.new_ticket(), self._request.key, id, is_next_base, digests)
        held.callback(client.release, request.ticket)
        opened = client.start(client.ask(request), ()).get()
        if opened is None:
            return None
        version = HeldVersion.of(opened, layouts)
        if version.layout not in layouts:
            layouts[:] = [*layouts, version.layout][-_MOST_LAYOUTS:]
        return version

    def _set_coming(self, chunks: list[Chunk], version: int | None) -> None:
        with self._mirror.changed:
            for chunk in chunks:
                chunk.coming = version
            self._mirror.changed.notify_all()

    def _fetch_all(self, stale: list[Chunk], signature: bytes) -> None:
        if sum(chunk.nbytes for chunk in stale) >= _PEERS_FROM:
            base = self._base.id if self._base else None
            key = self._request.key
            self._upstream = Upstream(self._client, key, self._version.id, signature, base)
        batches = deque(_batches(stale))

        def work() -> None:
            while True:
                try:
                    batch = batches.popleft()
                except IndexError:
                    return
                try:
                    self._fetch(batch)
                except BaseException:
                    batches.clear()
                    raise

        threads = [in_thread("relay-fetch", work) for _ in range(min(_THREADS, len(batches)))]
        wait_all(threads)
        for thread in threads:
            thread.get()

    def _fetch(self, chunks: list[Chunk]) -> None:
        while self._upstream and (peer := self._upstream.peer):
            try:
                offers = self._upstream.ask(peer, [(c.name, self._base_of(c)) for c in chunks])
                answers = []
                for chunk, offer in zip(chunks, offers.chunks, strict=True):
                    if offer is not None:
                        checksum, source = offer
                        if isinstance(source, bytes):
                            answers.append(_Answer(chunk, checksum, source))
                        else:
                            whole = offers.arenas[source[0]], Extent(*source, chunk.nbytes, ())
                            answers.append(_Answer(chunk, checksum, whole))
                self._apply(answers, PEER_TIMEOUT.get())
                break
            except FerruleError:
                self._upstream.give_up(peer)
                chunks = self._lacking(chunks)
        # A delta that fails its check leaves no base, so the second answer is the whole.
        for _ in range(2):
            if chunks := self._lacking(chunks):
                self._apply(self._ask_volumes(chunks), TIMEOUT.get())
        if self._lacking(chunks):
            raise StoreError("bytes from a volume did not have the checksum that it gave.")

    def _lacking(self, chunks: list[Chunk]) -> list[Chunk]:
        return [chunk for chunk in chunks if chunk.version != self._version.id]

    def _base_of(self, chunk: Chunk) -> int | None:
        """The version that the chunk holds, if the store can still compare with that."""
        return chunk.version if self._base and chunk.version == self._base.id else None

    def _buffers(self, locations: list[Location]) -> dict[int, RDMABuffer]:
        async def reach() -> dict[int, Any]:
            access = Access(self._client, None)
            await access.reach([(self._request.key, location) for location in locations])
            return {location.segment: access.memory_of(location) for location in locations}

        return self._client.start(reach(), ()).get() if locations else {}

    def _ask_volumes(self, chunks: list[Chunk]) -> list[_Answer]:
        questions: dict[int, list[tuple[Chunk, Location, Comparison]]] = {}
        #: By volume: the bases that it must read from other volumes.
        elsewhere: dict[int, list[Location]] = {}
        for chunk in chunks:
            new = _locate(chunk, self._version)
            assert new is not None, "the mirror has checked its blocks against this layout"
            (location, extent), old = new, None
            comparable = self._base if self._base_of(chunk) else None
            if comparable and (base := _locate(chunk, comparable, location.volume)):
                old = base[1]
                if base[0].volume != location.volume:
                    elsewhere.setdefault(location.volume, []).append(base[0])
            comparison = old and tuple(old), tuple(extent), chunk.block.itemsize
            questions.setdefault(location.volume, []).append((chunk, location, comparison))
        volumes = self._client.store.volumes
        replies = {
            volume: volumes[volume].actor.changes.call_one(
                [comparison for _, _, comparison in asked], self._buffers(elsewhere.get(volume, []))
            )
            for volume, asked in questions.items()
        }
        answers = []
        for volume, reply in replies.items():
            if not wait_for(reply, TIMEOUT.get()):
                raise no_answer(volumes[volume].name, TIMEOUT.get(), "The pull was given up.")
            found = list(zip(questions[volume], reply.get(), strict=True))
            buffers = self._buffers([at for (_, at, _), (_, changes) in found if changes is None])
            for (chunk, at, (_, new_extent, _)), (checksum, changes) in found:
                source = (buffers[at.segment], Extent(*new_extent)) if changes is None else changes
                answers.append(_Answer(chunk, checksum, source))
        return answers

    def _apply(self, answers: list[_Answer], timeout: float) -> None:
        mirror, action, patches = self._mirror, RDMAAction(), []
        bases = [self._base_of(answer.chunk) for answer in answers]
        with mirror.changed:
            for chunk, _, _ in answers:
                chunk.version = chunk.base = chunk.delta = None
        for chunk, _, source in answers:
            arena, changes = chunk.block.arena, source if isinstance(source, bytes) else b""
            patches.append((arena.view, chunk.offset, chunk.nbytes, chunk.block.itemsize, changes))
            if not isinstance(source, bytes):
                into = memoryview(arena.mapping)[chunk.offset : chunk.offset + chunk.nbytes]
                source[1].add_read(action, into, source[0])
        if len(action):
            action.submit(timeout).get()
        checksums = delta.apply(patches)
        with mirror.changed:
            self.bytes_moved += action.nbytes + sum(len(patch[-1]) for patch in patches)
            for (chunk, expected, source), base, checksum in zip(
                answers, bases, checksums, strict=True
            ):
                if checksum == expected:
                    chunk.version, chunk.checksum, chunk.coming = self._version.id, checksum, None
                    chunk.base, chunk.delta = base, source if isinstance(source, bytes) else None
                    _kept_deltas.add(chunk)
            mirror.changed.notify_all()


def _batches(chunks: list[Chunk]) -> Iterator[list[Chunk]]:
    batch: list[Chunk] = []
    nbytes = 0
    for chunk in chunks:
        if batch and nbytes + chunk.nbytes > _BATCH:
            yield batch
            batch, nbytes = [], 0
        batch.append(chunk)
        nbytes += chunk.nbytes
    yield batch


def _locate(
    chunk: Chunk, version: HeldVersion, volume: int | None = None
) -> tuple[Location, Extent] | None:
    """In the copy on `volume`, if there is one, and else in the first."""
    block = chunk.block
    stored = version.layout.find(block.number, block.itemsize, block.box)
    if stored is None:
        return None
    copies = version.locations[stored.part].every_copy()
    location = next((copy for copy in copies if copy.volume == volume), copies[0])
    within = offset_of(minus(chunk.box.start, block.box.start), stored.strides)
    dims = zip(chunk.box.shape, stored.strides, strict=True)
    run, outer = block.itemsize, [dim for dim in dims if dim[0] > 1]
    while outer and outer[-1][1] == run:
        run *= outer.pop()[0]
    offset = location.offset + stored.offset + within
    return location, Extent(location.segment, offset, run, tuple(outer))
