"""A reader's tensors, kept up to date with one key.

Each pull runs on a `store-pull` thread, after the subscriber's earlier pulls. So only one thread
at a time uses a subscriber's state, and Ctrl-C in the caller cannot leave it half changed.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from hashlib import sha256
from threading import Lock
from typing import Any, NamedTuple

from ferrule._errors import FerruleError, FerruleValueError
from ferrule._future import Future, copy_outcome, deadline_after, resolved, time_left, wait_for
from ferrule._messaging import HOST_TIMEOUT
from ferrule._threads import in_thread
from ferrule._torch import tensors
from ferrule.buffer import FallbackWarning
from ferrule.store._checks import (
    DEFAULT_NAME,
    check_name,
    checked_key,
    checked_version,
    checked_wait,
)
from ferrule.store._client import Client, StoreFuture, client_for
from ferrule.store._client.access import Access
from ferrule.store._client.arrays import LocalArray
from ferrule.store._client.table import SKELETON
from ferrule.store._errors import MismatchError, NoStoreError, SegmentGoneError, StoreTimeoutError
from ferrule.store._protocol import OpenedVersion, OpenVersion
from ferrule.store._sync.boxes import Box
from ferrule.store._sync.contents import Contents, read_contents
from ferrule.store._sync.destination import Destination
from ferrule.store._sync.layout import HeldVersion, Layout
from ferrule.store._sync.messages import Fetch
from ferrule.store._sync.names import Routing, StoredEntry, Write
from ferrule.store._sync.places import Names
from ferrule.store._sync.reading import Reading, copy_from_volumes
from ferrule.store._sync.relay_link import RelayLink
from ferrule.store._tracker import Trace, active

_MOST_ATTEMPTS = 3


class PullResult(NamedTuple):
    """What a pull did.

    Attributes:
        version: The version that the tensors now hold.
        bytes_moved: The data that came over the network for this pull. What another reader on
            this host had fetched, or a volume on this host holds, does not count.
    """

    version: int
    bytes_moved: int


class _Opening(NamedTuple):
    client: Client
    ticket: int
    known: list[Layout]
    reply: Future[OpenedVersion]


class _Copies(NamedTuple):
    purpose: str
    writes: list[Write]
    #: Each write's.
    memory: list[LocalArray]
    streams: tensors.Streams
    #: Called once all that can be is fetched and checked, before the first write.
    begin_writing: Callable[[], None]


class Subscriber:
    """Fills a reader's own tensors from a stored state dict, fetching only what has changed.

    As a context manager, it closes at the end.

    Args:
        key: The state dict's name in the store.
        state_dict: A module, or a dict of tensors, DTensors, `LocalShard`s and arrays. Each pull
            fills in place those that it has then, and replaces any other value by the stored one.
        names: A dict or a function that gives, for a stored entry's name, where it goes: another
            name, a `Place`, a list of those, or `None` for nowhere. An entry that a dict lacks
            keeps its name. The keys of a nested entry are joined by dots.
        strict: With `False`, stored entries may be unused, and tensors partly or not filled.
        cast: Lets a floating tensor take any floating dtype. By default it must have the stored
            dtype, or the one that the writer's `transfer_dtype` replaced.
        store_name: The store, if the job has several.

    Attributes:
        version: The version that the last pull left in the tensors. It is `None` before the first,
            while one writes, and after one that failed while it wrote.

    Raises:
        TypeError, ValueError: An argument is wrong, or a tensor is no plain block of memory.

    Example:
        weights = store.Subscriber("policy", model)
        print(weights.pull(wait=600).get().version)
    """

    def __init__(
        self,
        key: str,
        state_dict: Any,
        names: Names = None,
        *,
        strict: bool = True,
        cast: bool = False,
        store_name: str = DEFAULT_NAME,
    ) -> None:
        check_name(store_name)
        self._key, self._store_name = checked_key(key), store_name
        self._target, self._routing = state_dict, Routing(self._key, names, strict, cast)
        Destination(self._key, state_dict)  # So that a bad one raises here.
        self.version: int | None = None
        self._layout: Layout | None = None
        self._skeleton = bytearray()
        #: By purpose.
        self._readings: dict[str, Reading] = {}
        self._relay: RelayLink | None = None
        #: Of the pull that is running.
        self._trace: Trace | None = None
        self._last_pull: Future[Any] = resolved(None)
        #: Guards `_last_pull` and `_closed`.
        self._lock, self._closed = Lock(), False

    def pull(self, version: int | None = None, wait: float | None = None) -> Future[PullResult]:
        """Brings the tensors to one whole version. Leave them alone until the future is done.

        Args:
            version: The version to get. By default, the newest.
            wait: Seconds to wait if the key or version is missing. By default it fails at once.

        Returns:
            A future of the version's number and the bytes that came over the network.

        Raises:
            TypeError, ValueError: At the call, for a bad argument or a closed subscriber.
            MissingKeyError: The key or version is not there; `WaitTimeoutError` after `wait`.
            StateDictMismatchError: Entries are missing, unused or covered twice. Nothing changed.
            MismatchError: A tensor has another dtype or shape. Nothing was changed.
            VolumeLostError: A volume that held the value has died.
            NoStoreError, StoreTimeoutError: The store is not running, or does not answer.
        """
        version, wait = checked_version(version), checked_wait(wait)
        trace = Trace("pull", [self._key]) if active else None
        destination = Destination(self._key, self._target)
        if trace:
            trace.end("planning")
        deadline = deadline_after(wait)

        def run() -> PullResult:
            wait_for(earlier)
            self._trace, opening, attempts = trace, first, 1
            while True:
                try:
                    return self._pull(opening, destination)
                except (NoStoreError, SegmentGoneError) as error:
                    # The other job, or the controller, may have been restarted.
                    may_mend = opening.client.is_guest or isinstance(error, SegmentGoneError)
                    if attempts == _MOST_ATTEMPTS or not may_mend:
                        raise
                finally:
                    opening.client.release(opening.ticket)
                opening, attempts = self._open(version, time_left(deadline), trace), attempts + 1

        with self._lock:
            if self._closed:
                raise FerruleValueError("This Subscriber is closed. Make a new one.")
            earlier, first = self._last_pull, self._open(version, wait, trace)
            pulling = self._last_pull = in_thread("store-pull", run)
        future: StoreFuture[PullResult] = StoreFuture()
        pulling.add_done_callback(lambda done: copy_outcome(done, future))
        return future

    def close(self) -> None:
        """Lets go of this host's copy of the key, once the pulls that are under way have ended."""
        with self._lock:
            self._closed, last = True, self._last_pull
        last.add_done_callback(lambda _: self._leave_relay())

    def __enter__(self) -> Subscriber:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _end_phase(self, phase: str, nbytes: int = 0, backend: str = "") -> None:
        if self._trace:
            self._trace.end(phase, nbytes, backend)

    def _open(self, version: int | None, wait: float | None, trace: Trace | None) -> _Opening:
        client, known = client_for(self._store_name), [self._layout] if self._layout else []
        digests = [layout.digest for layout in known]
        request = OpenVersion(client.new_ticket(), self._key, version, wait, digests)
        reply = client.start(client.ask(request, trace, wait or 0.0), [self._key])
        return _Opening(client, request.ticket, known, reply)

    def _pull(self, opening: _Opening, destination: Destination) -> PullResult:
        def begin_writing() -> None:
            self.version = None
            destination.mark_written()

        client, version = opening.client, HeldVersion.of(opening.reply.get(), opening.known)
        self._end_phase("metadata")
        self._layout = version.layout
        contents, moved = self._read_contents(client, version)
        writes = self._routing.writes(_entries(contents, version.layout), destination.arrays)
        self._routing.check_values(destination.others, contents.values)
        memory = [write.memory(destination.arrays) for write in writes]
        copies = _Copies("arrays", writes, memory, destination.streams, begin_writing)
        moved += self._read(client, version, copies)
        destination.finish(contents.values)
        self.version = version.number
        self._end_phase("commit")
        return PullResult(version.number, moved)

    def _read_contents(self, client: Client, version: HeldVersion) -> tuple[Contents, int]:
        """The skeleton is read as one more array, so it too crosses the network as changes."""
        if skeleton := version.layout.arrays.get(SKELETON):
            moved = 0
            if sha256(self._skeleton).digest() != skeleton.format.digest:
                self._skeleton = bytearray(*skeleton.shape)
                writes = [Write(SKELETON, Box((0,), skeleton.shape), "")]
                memory = [LocalArray(self._skeleton, writable=True)]
                copies = _Copies("names", writes, memory, tensors.Streams(()), lambda: None)
                moved = self._read(client, version, copies)
            contents = read_contents(self._key, skeleton, self._skeleton)
            if contents.is_dict:
                return contents, moved
        raise MismatchError(f"{self._key!r} is not a state dict. Fetch it with get().")

    def _read(self, client: Client, version: HeldVersion, copies: _Copies) -> int:
        """Returns the bytes that came over the network."""
        purpose, writes, memory, streams, begin_writing = copies
        access, reading = Access(client, None), self._readings.get(purpose)
        near = [access.can_map(location.volume) for location in version.locations]
        if reading is None or not reading.fits(writes, version, near):
            reading = self._readings[purpose] = Reading(writes, version, near)
        moved, trouble = 0, ""
        self._end_phase("planning")
        if reading.far:
            moved, trouble = self._fetch(client, version, purpose, reading)
            self._end_phase("transfer", moved, "relay")
        leased = bool(reading.far and not trouble)
        try:
            begin_writing()
            if leased:
                reading.copy_from_relay(memory, streams)
        finally:
            if leased:
                trouble = self._release()
        reads = reading.near + reading.far if trouble else reading.near
        nbytes = copy_from_volumes(client, self._key, version, reads, memory, streams)
        nbytes += 0 if trouble else reading.far_bytes
        self._end_phase("transfer", nbytes, "volumes" if trouble else "shm")
        with client.lock:
            client.bytes_read += nbytes
        if trouble:
            moved += reading.far_bytes
            warnings.warn(
                f"The {purpose} of {self._key!r} came whole from the volumes, and not through this "
                f"host's relay: {trouble}",
                FallbackWarning,
                stacklevel=1,
            )
        return moved

    def _fetch(
        self, client: Client, version: HeldVersion, purpose: str, reading: Reading
    ) -> tuple[int, str]:
        """Has the relay bring its copy to `version`. Gives the bytes moved, or why it did not."""
        if self._relay and not self._relay.serves(client):
            self._leave_relay()
        # A relay may have been killed, or be ending because its last subscriber has just left.
        for _ in range(_MOST_ATTEMPTS):
            try:
                self._relay = self._relay or RelayLink(client)
                request = Fetch(self._key, version.id, purpose, reading.wants, reading.plan)
                ready = self._relay.fetch(request)
                reading.map_relay(ready, HOST_TIMEOUT.get())
            except StoreTimeoutError:
                raise
            except FerruleError as error:
                return 0, str(error)
            except OSError as error:
                self._leave_relay()
                trouble = f"it failed or gave no answer ({error})."
                if not isinstance(error, ConnectionError):
                    break
            else:
                return ready.bytes_moved, ""
        return 0, trouble

    def _release(self) -> str:
        """Says why the copy out of the relay cannot be trusted, if it cannot."""
        assert self._relay is not None
        try:
            intact = self._relay.release()
        except OSError as error:
            self._leave_relay()
            return f"it failed or gave no answer ({error})."
        late = "this reader took more than store_peer_timeout, and another wanted a new version."
        return "" if intact else late

    def _leave_relay(self) -> None:
        if self._relay is not None:
            self._relay.close()
        self._relay = None
        for reading in self._readings.values():
            reading.forget_relay()


def _entries(contents: Contents, layout: Layout) -> dict[str, StoredEntry]:
    entries: dict[str, StoredEntry] = {}
    firsts: dict[object, int] = {}
    for name, number in contents.arrays.items():
        array = layout.arrays[number]
        first = firsts.setdefault((array.shape, array.format, array.pieces()), number)
        entries[name] = StoredEntry(first, array.shape, array.format)
    return entries
