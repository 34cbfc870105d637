"""A version's entries, by name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pickle import loads
from typing import Any, NamedTuple, TypeVar

from ferrule._errors import FerruleValueError, UnavailableError
from ferrule._future import Future
from ferrule.store._checks import DEFAULT_NAME, checked_key, checked_version, checked_wait
from ferrule.store._client import client_for
from ferrule.store._client.access import Access
from ferrule.store._client.arrays import TENSOR, Format, empty
from ferrule.store._client.runner import long_work
from ferrule.store._client.table import SKELETON, StoredArray, read_tables
from ferrule.store._client.tree import Path, Placeholder, flatten, format_path
from ferrule.store._client.unpacking import unpickle
from ferrule.store._protocol import Open, stored_parts

T = TypeVar("T")


@dataclass(frozen=True)
class Entry:
    """A stored tensor or array, as `describe` gives it.

    Args:
        shape: Of the whole, however it was sharded.
        dtype_name: As it is stored, such as `"bfloat16"`. Reading it needs no torch.
        _format: All that the store knows of the elements.
    """

    shape: tuple[int, ...]
    dtype_name: str
    _format: Format = field(repr=False)

    @property
    def dtype(self) -> Any:
        """The stored dtype: torch's for a tensor, and else numpy's. It imports that library."""
        library = "torch" if self._format.kind == TENSOR else "numpy"
        try:
            module = import_module(library)
        except ImportError as error:
            raise UnavailableError(
                f"This dtype needs {library} ({error}). Use dtype_name."
            ) from None
        if self._format.pickled_dtype is not None:
            return loads(self._format.pickled_dtype)
        name = self.dtype_name
        return getattr(module, name) if library == "torch" else module.dtype(name)


class Contents(NamedTuple):
    #: Each array's number.
    arrays: dict[str, int]
    #: What was pickled.
    values: dict[str, Any]
    is_dict: bool


def by_name(leaves: Mapping[Path, T]) -> dict[str, T]:
    """Joins the keys of each nested entry by dots."""
    paths: dict[str, Path] = {}
    for path in leaves:
        name = ".".join(map(str, path))
        if paths.setdefault(name, path) != path:
            both = f"{format_path(paths[name])} and {format_path(path)}"
            raise FerruleValueError(f"The entries {both} would both be {name!r}. Rename one.")
    return {name: leaves[path] for name, path in paths.items()}


def read_contents(key: str, skeleton: StoredArray, pickled: bytearray) -> Contents:
    tree = unpickle(key, skeleton, pickled)
    leaves = by_name(flatten(tree))
    arrays = [name for name, leaf in leaves.items() if leaf is Placeholder]
    values = {name: leaf for name, leaf in leaves.items() if leaf is not Placeholder}
    return Contents({name: n for n, name in enumerate(arrays)}, values, isinstance(tree, dict))


def describe(
    key: str,
    version: int | None = None,
    wait: float | None = None,
    *,
    store_name: str = DEFAULT_NAME,
) -> Future[dict[str, Entry]]:
    """Lists the tensors and arrays of a value, and moves none of their data.

    Args:
        key: The value's name.
        version: The version to describe. By default, the newest.
        wait: Seconds to wait if the key or version is missing. By default it fails at once.
        store_name: The store, if the job has several.

    Returns:
        A future of each one's `Entry`, by name and in the stored order. The keys of a nested entry
        are joined by dots. A value that is one tensor has `key` as its name.

    Raises:
        TypeError, ValueError: At the call, for a bad argument.
        MissingKeyError: The key or version is not there; `WaitTimeoutError` once `wait` runs out.
        VolumeLostError: A volume that held the value has died.
        NoStoreError, StoreTimeoutError: The store is not running, or does not answer.

    Example:
        entries = store.describe("policy").get()
        state = {name: torch.empty(e.shape, dtype=e.dtype) for name, e in entries.items()}
    """
    key, version, wait = checked_key(key), checked_version(version), checked_wait(wait)
    client = client_for(store_name)
    request = Open(client.new_ticket(), [key], version, wait)

    async def run() -> dict[str, Entry]:
        [held] = await client.ask(request, None, wait or 0.0)
        await long_work()
        parts = stored_parts(held)
        arrays, numbers = read_tables(parts), {key: 0}
        if skeleton := arrays.get(SKELETON):
            [(part, offset, shape, _)] = skeleton.reads(None)
            access, pickled = Access(client, None), empty(skeleton.format, shape)
            await access.reach([(key, parts[part].location)])
            access.read(pickled, parts[part].location, offset, skeleton.format, shape, None)
            await access.run(writes=False, fresh=True, streams=None)
            await long_work()
            numbers = read_contents(key, skeleton, pickled.data).arrays
        client.release(request.ticket)
        named = {name: arrays[number] for name, number in numbers.items()}
        return {name: Entry(a.shape, a.format.dtype, a.format) for name, a in named.items()}

    return client.start(run(), [key], tickets=[request.ticket])
