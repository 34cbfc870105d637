"""One version, from the volumes to its files. Shards are joined, so a file has whole tensors."""

from __future__ import annotations

from collections.abc import Iterator
from hashlib import sha256
from math import prod

from ferrule._native import segment
from ferrule._native import tensor as bridge
from ferrule.store._client.access import Access
from ferrule.store._client.arrays import Format, LocalArray
from ferrule.store._client.connection import Client, Mapped
from ferrule.store._client.runner import long_work
from ferrule.store._client.table import SKELETON, Read, StoredArray, read_names, read_tables
from ferrule.store._errors import StoreError
from ferrule.store._protocol import StoredPart, VersionToSave
from ferrule.store._regions import Copy, box, packed_strides
from ferrule.store._saving.folder import FileWriter, Folder
from ferrule.store._saving.manifest import STRUCTURE, TENSORS, SavedVersion
from ferrule.store._saving.tensor_file import SavedTensor, encode_header, in_file_order

RAW = Format("bytes", "uint8", 1)
#: The bytes that are fetched and written at a time, unless one row of a sharded tensor is more.
CHUNK = 8 << 20
#: From this many bytes on, a stretch that is mapped is written from there, with no copy.
_DIRECT_FROM = 1 << 20


async def write_version(
    client: Client, folder: Folder, key: str, version: VersionToSave, buffer: bytearray
) -> SavedVersion:
    """`buffer` has `CHUNK` bytes, for the copies."""
    await long_work()
    parts = version.parts or []
    arrays, tensors, structure = read_tables(parts), None, None
    if skeleton := arrays.pop(SKELETON, None):
        with folder.create(key, version.number, STRUCTURE) as file:
            pickled = await _Copier(client, key, parts, file, buffer).fetch(skeleton)
            if sha256(pickled).digest() != skeleton.format.digest:
                raise StoreError(f"the pickled part of {key!r} is not what its writer stored")
            file.write(pickled)
            structure = file.finish()
    if arrays:
        saved = in_file_order(_untied(arrays))
        with folder.create(key, version.number, TENSORS) as file:
            file.write(encode_header(saved, read_names(parts)))
            copier = _Copier(client, key, parts, file, buffer)
            await copier.copy([arrays[min(tensor.formats)] for tensor in saved])
            tensors = file.finish()
    return SavedVersion(version.number, version.id, tensors, structure)


def _untied(arrays: dict[int, StoredArray]) -> list[SavedTensor]:
    """One tensor for each set of arrays that are the same bytes."""
    tensors: dict[object, SavedTensor] = {}
    for number, array in sorted(arrays.items()):
        identity = array.format.dtype, array.shape, array.reads(None) or number
        tensors.setdefault(identity, SavedTensor({}, array.shape)).formats[number] = array.format
    return list(tensors.values())


class _Copier:
    """Fills a buffer from any number of arrays, and then writes it."""

    def __init__(
        self, client: Client, key: str, parts: list[StoredPart], file: FileWriter, buffer: bytearray
    ) -> None:
        self._access, self._key, self._parts, self._file = Access(client, None), key, parts, file
        self._client = client
        self._buffer, self._used = memoryview(buffer), 0
        #: Where each range of the buffer comes from: a part's index, and an offset in that part.
        self._ranges: list[tuple[memoryview, int, int]] = []

    async def fetch(self, skeleton: StoredArray) -> memoryview:
        [(part, offset, (nbytes,), _)] = skeleton.reads(None)
        pickled = memoryview(bytearray(nbytes))
        await self._fetch([(pickled, part, offset)])
        return pickled

    async def copy(self, arrays: list[StoredArray]) -> None:
        for array in arrays:
            runs = _runs(array)
            if runs is None:
                await self._drain()
                await self._copy_by_rows(array)
            for part, offset, nbytes in runs or ():
                await self._copy_stretch(part, offset, nbytes)
        await self._drain()

    async def _copy_stretch(self, part: int, offset: int, nbytes: int) -> None:
        place = self._parts[part].location
        if nbytes >= _DIRECT_FROM and self._access.can_map(place.volume):
            await Access(self._client, None).reach([(self._key, place)])
            if isinstance(memory := self._client.memory.get(place.segment), Mapped):
                await self._drain()
                self._file.write(memoryview(memory.mapping)[place.offset + offset :][:nbytes])
                return
        while nbytes:
            step = min(nbytes, len(self._buffer) - self._used)
            self._ranges.append((self._buffer[self._used :][:step], part, offset))
            self._used, offset, nbytes = self._used + step, offset + step, nbytes - step
            if self._used == len(self._buffer):
                await self._drain()

    async def _drain(self) -> None:
        if self._ranges:
            await self._fetch(self._ranges)
            self._file.write(self._buffer[: self._used])
            self._ranges, self._used = [], 0

    async def _fetch(self, ranges: list[tuple[memoryview, int, int]]) -> None:
        access, parts = self._access, self._parts
        await access.reach([(self._key, parts[part].location) for part in {r[1] for r in ranges}])
        for into, part, offset in ranges:
            access.read(LocalArray(into), parts[part].location, offset, RAW, (len(into),), None)
        await access.run(writes=False, fresh=True, streams=None)

    async def _copy_by_rows(self, array: StoredArray) -> None:
        """For shards that interleave: fetches the same rows of each, and puts them together."""
        itemsize, (rows, *inner) = array.format.itemsize, array.shape
        row = prod(inner) * itemsize
        step = max(len(self._buffer) // row, 1)
        joined = self._buffer if row <= len(self._buffer) else memoryview(bytearray(row))
        for first in range(0, rows, step):
            shape = (min(step, rows - first), *inner)
            into = joined[: shape[0] * row]
            view = bridge.describe(into.cast("B", (*shape, itemsize)), writable=True)
            ranges, blocks = [], []
            for part, offset, held, copy in array.reads(box((first, *[0] * len(inner)), shape)):
                assert copy is not None
                strides = packed_strides((*held, itemsize), 1)
                rows_of_shard = memoryview(bytearray(copy.shape[0] * strides[0]))
                ranges.append((rows_of_shard, part, offset + copy.source[0] * strides[0]))
                start = sum(map(int.__mul__, copy.source[1:], strides[1:]))
                window = (*copy.target, 0), (*copy.shape, itemsize), strides
                blocks.append((view, bridge.describe(rows_of_shard), start, window))
            await self._fetch(ranges)
            segment.copy(blocks, False, True)
            self._file.write(into)


def _runs(array: StoredArray) -> Iterator[tuple[int, int, int]] | None:
    """The part, offset and size of each stretch of the array, in order, if its shards are whole
    rows. Otherwise `None`."""
    shape, reads = array.shape, array.reads(None)
    if any((copy.shape if copy else held)[1:] != shape[1:] for *_, held, copy in reads):
        return None
    row = prod(shape[1:]) * array.format.itemsize

    def rows_of(read: Read) -> Copy:
        return read[3] if read[3] and shape else Copy((0,), (0,), shape[:1] or (1,))

    return (
        (read[0], read[1] + rows_of(read).source[0] * row, rows_of(read).shape[0] * row)
        for read in sorted(reads, key=lambda read: rows_of(read).target)
    )
