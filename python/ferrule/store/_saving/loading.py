"""One version, from its files to the volumes. It is committed only if its checksums are right."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from hashlib import sha256
from io import BytesIO
from typing import NamedTuple

from ferrule.store._client.access import Access
from ferrule.store._client.arrays import LocalArray
from ferrule.store._client.connection import Client
from ferrule.store._client.table import SKELETON, TableWriter
from ferrule.store._errors import StoreFullError, amount
from ferrule.store._protocol import (
    ALIGNMENT,
    RELOAD,
    SPREAD,
    Commit,
    Location,
    NoteReloaded,
    Offer,
    PutItem,
    Reserve,
    round_up,
)
from ferrule.store._saving.folder import FileReader, Folder
from ferrule.store._saving.manifest import SavedVersion
from ferrule.store._saving.tensor_file import LENGTH, SavedTensor, decode_header
from ferrule.store._saving.writing import RAW
from ferrule.store._settings import TIMEOUT

#: A part is closed at this size, so that a large value spreads over the volumes.
_PART_BYTES = 256 << 20


class _Stretch(NamedTuple):
    """The next bytes of a file, and where they go."""

    read_into: Callable[[memoryview], object]
    part: int
    offset: int
    nbytes: int


class _Layout:
    def __init__(self, names: dict[int, str]) -> None:
        self._names = [names[number] for number in range(len(names))]
        self._tables: list[TableWriter] = []
        self._sizes: list[int] = []
        self.stretches: list[_Stretch] = []

    def add(self, read_into: Callable[[memoryview], object], tensor: SavedTensor) -> None:
        if not self._sizes or self._sizes[-1] >= _PART_BYTES:
            self._tables.append(TableWriter())
            self._tables[-1].names = self._names
            self._sizes.append(0)
        offset = round_up(self._sizes[-1], ALIGNMENT)
        for number, format in tensor.formats.items():
            self._tables[-1].add(number, format, tensor.shape, offset, None)
        if tensor.nbytes:
            self.stretches.append(_Stretch(read_into, len(self._sizes) - 1, offset, tensor.nbytes))
            self._sizes[-1] = offset + tensor.nbytes

    def offers(self) -> list[Offer]:
        pairs = zip(self._sizes, self._tables, strict=True)
        return [Offer(nbytes, table.encode(), None) for nbytes, table in pairs]


async def load_version(
    client: Client,
    folder: Folder,
    key: str,
    saved: SavedVersion,
    ticket: int,
    buffer: bytearray,
    again: bool,
) -> None:
    """Puts the version under `ticket`. `buffer` is for the copies.

    With `again`, the store has had it, and has lost it with a volume.

    Raises:
        DamagedFileError, StoreFullError: Nothing was committed.
    """
    with ExitStack() as stack:
        tensors, structure = (
            entry and stack.enter_context(FileReader(folder, entry))
            for entry in (saved.tensors, saved.structure)
        )
        listed, names = _read_header(tensors) if tensors else ([], {})
        layout = _Layout(names)
        if structure:
            pickled = structure.read(structure.left)
            format = RAW._replace(digest=sha256(pickled).digest())
            layout.add(BytesIO(pickled).readinto, SavedTensor({SKELETON: format}, (len(pickled),)))
        for tensor in listed:
            assert tensors
            layout.add(tensors.read_into, tensor)
        item = PutItem(key, RELOAD if again else saved.version, None, layout.offers())
        try:
            reserved = await client.ask(Reserve(ticket, SPREAD, [item], TIMEOUT.get()), wait=1.0)
        except StoreFullError as error:
            advice = "Delete keys, or call add_volumes()" if again else "Lower keep= or replicas="
            raise StoreFullError(
                f"Version {saved.version} of {key!r} in {folder.path} has "
                f"{amount(sum(offer.nbytes for offer in item.offers))}, and does not fit. The "
                f"limit: {error._limit}. {advice}, or give the store more capacity= or memory."
            ) from None
        locations = [location for location in reserved.locations[0] if location]
        await _copy(Access(client, None), key, layout.stretches, locations, memoryview(buffer))
        for file in tensors, structure:
            if file:
                file.check()
    if again:
        await client.ask(NoteReloaded(ticket, key, saved.version, saved.id, "", False))
    else:
        await client.ask(Commit(ticket, SPREAD))


def _read_header(file: FileReader) -> tuple[list[SavedTensor], dict[int, str]]:
    text = file.read(LENGTH.unpack(file.read(LENGTH.size))[0])
    try:
        tensors, names = decode_header(text)
    except ValueError as error:
        raise file.damaged(f"its header cannot be read ({error})") from None
    if not tensors or sum(tensor.nbytes for tensor in tensors) != file.left:
        raise file.damaged("its header does not describe its content")
    return tensors, names


async def _copy(
    access: Access,
    key: str,
    stretches: list[_Stretch],
    locations: list[Location],
    buffer: memoryview,
) -> None:
    await access.reach([(key, copy) for location in locations for copy in location.every_copy()])
    used = 0
    for read_into, part, offset, nbytes in stretches:
        while nbytes:
            chunk = buffer[used : used + nbytes]
            read_into(chunk)
            for copy in locations[part].every_copy():
                access.write(LocalArray(chunk), copy, offset, RAW)
            used, offset, nbytes = used + len(chunk), offset + len(chunk), nbytes - len(chunk)
            if used == len(buffer):
                await access.run(writes=True, fresh=False, streams=None)
                used = 0
    await access.run(writes=True, fresh=False, streams=None)
