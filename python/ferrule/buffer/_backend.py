"""The protocol for a backend written in Python, and its adapter."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from time import monotonic, sleep
from typing import Any

from ferrule._errors import FerruleError, FerruleTypeError, FerruleValueError
from ferrule._future import Future, deadline_after, set_exception, set_result, time_left
from ferrule._native.transfer import Item, Lease, Owner
from ferrule._text import report_error
from ferrule._threads import start_thread
from ferrule.buffer import _adapters
from ferrule.buffer._errors import TransferError, TransferTimeoutError

_CHUNK = 1 << 20


class Backend:
    """The base of a backend written in Python. Subclass it, and call `register_backend`.

    A backend moves contiguous bytes. Ferrule supplies strides, batches, range checks, threads and
    futures.

    Attributes:
        name: What `backend=` and `explain()` call it.
    """

    name: str

    def expose(self, address: int, size: int, writable: bool) -> Any:
        """In the owner: opens host memory to peers.

        Args:
            address: Where the memory starts. It stays valid until `revoke` returns true.
            size: Its length in bytes.
            writable: Whether peers may write to it.

        Returns:
            A ticket that can be pickled. It travels in the handle, and the other methods get it.

        Raises:
            UnavailableError: With the reason, to have another backend used.
        """
        raise NotImplementedError

    def revoke(self, ticket: Any) -> bool:
        """In the owner: refuses new transfers. A drop repeats this until it returns true.

        Args:
            ticket: What `expose` returned.

        Returns:
            Whether the last transfer has ended, so that the memory can be released.
        """
        raise NotImplementedError

    def connect(self, owner: Owner) -> None:
        """In a reader: prepares to use an owner. By default it does nothing.

        Args:
            owner: It has a `host`, a `pid` and an `address`.

        Raises:
            UnavailableError: With the reason, to have another backend used.
        """

    def read(self, ticket: Any, offset: int, into: memoryview, timeout: float | None) -> None:
        """In a reader: copies from the owner's memory, and blocks until that is done.

        Args:
            ticket: What `expose` returned.
            offset: Where to start in the buffer, in bytes.
            into: The memory to fill. It may be empty, to check that the buffer still exists.
            timeout: The most seconds to block, or `None` for no limit.

        Raises:
            BufferDroppedError: The ticket has been revoked.
            OwnerLostError: The owner is gone.
            TimeoutError: The time ran out.
        """
        raise NotImplementedError

    def write(self, ticket: Any, offset: int, data: memoryview, timeout: float | None) -> None:
        """In a reader: copies into the owner's memory, and blocks until the bytes are there.

        Args:
            ticket: What `expose` returned.
            offset: Where to start in the buffer, in bytes.
            data: The bytes to write.
            timeout: The most seconds to block, or `None` for no limit.

        Raises:
            BufferDroppedError: The ticket has been revoked.
            OwnerLostError: The owner is gone.
            TimeoutError: The time ran out.
        """
        raise NotImplementedError


def register_backend(backend: Backend | type[Backend], *, before: str | None = None) -> None:
    """Adds a backend, for `RDMABuffer(..., backend=name)`. Call it in owner and reader alike.

    Args:
        backend: A `Backend`, or a subclass that takes no arguments.
        before: Another backend's name. The new one is then also chosen automatically, ahead of it.

    Raises:
        TypeError: It is not a `Backend`, or lacks a name or a method.
        ValueError: Its name is taken, or `before` names no automatic backend.
    """
    instance = backend() if isinstance(backend, type) else backend
    if not isinstance(instance, Backend) or not isinstance(getattr(instance, "name", None), str):
        raise FerruleTypeError(f"{backend!r} is not a ferrule.buffer.Backend with a `name`.")
    methods = ("expose", "revoke", "read", "write")
    if missing := [m for m in methods if getattr(type(instance), m) is getattr(Backend, m)]:
        raise FerruleTypeError(f"The backend {instance.name!r} must define {', '.join(missing)}.")
    if instance.name in _adapters.by_name or instance.name == "auto":
        raise FerruleValueError(f"The backend name {instance.name!r} is taken. Choose another.")
    adapter = PythonAdapter(instance)
    if before is not None:
        names = [other.name for other in _adapters.automatic]
        if before not in names:
            raise FerruleValueError(f"before={before!r} must be one of {', '.join(names)}.")
        _adapters.automatic.insert(names.index(before), adapter)
    _adapters.by_name[adapter.name] = adapter


class PythonAdapter(_adapters.Adapter):
    """The backend sees only staging memory, so it cannot touch the caller's memory after the
    transfer has ended (invariant 3)."""

    reason = "it is the first in the order of registration that works"
    ticketed = True

    def __init__(self, backend: Backend) -> None:
        self.name = backend.name
        self.backend = backend

    def connect(self, owner: Owner) -> None:
        self.backend.connect(owner)

    def submit(
        self,
        owner: Owner,
        on_device: bool,
        items: Sequence[Item],
        tickets: Sequence[Any],
        timeout: float | None,
    ) -> Future[None]:
        future: Future[None] = Future()
        work = list(zip(tickets, items, strict=True))
        start_thread("backend", partial(self._run, work, timeout, future))
        return future

    def _run(
        self, work: list[tuple[Any, Item]], timeout: float | None, future: Future[None]
    ) -> None:
        failure: BaseException | None = None
        try:
            self._move_all(work, deadline_after(timeout))
        except FerruleError as error:
            failure = error.with_traceback(None)
        except BaseException as error:
            kind = TransferTimeoutError if isinstance(error, TimeoutError) else TransferError
            failure = kind(f"The backend {self.name} failed: {error!r}")
            failure.__cause__ = error
        work.clear()
        if failure is None:
            set_result(future, None)
        else:
            set_exception(future, failure)

    def _move_all(self, work: list[tuple[Any, Item]], deadline: float | None) -> None:
        # An empty read finds a dropped buffer before any other has been changed.
        for ticket in {id(ticket): ticket for ticket, _ in work}.values():
            self.backend.read(ticket, 0, memoryview(bytearray()), _check(deadline))
        for ticket, item in work:
            for start in range(0, item.nbytes, _CHUNK):
                size = min(_CHUNK, item.nbytes - start)
                if item.write:
                    self._move(ticket, item, start, memoryview(item.gather(start, size)), deadline)
                else:
                    packed = bytearray(size)
                    self._move(ticket, item, start, memoryview(packed), deadline)
                    item.scatter(start, packed)

    def _move(
        self, ticket: Any, item: Item, start: int, packed: memoryview, deadline: float | None
    ) -> None:
        move = self.backend.write if item.write else self.backend.read
        done = 0
        for offset, size in item.runs(start, len(packed)):
            move(ticket, offset, packed[done : done + size], _check(deadline))
            done += size


def _check(deadline: float | None) -> float | None:
    if deadline is not None and monotonic() >= deadline:
        raise TransferTimeoutError(
            "The transfer timed out and was given up. Its target range may be partly written."
        )
    return time_left(deadline)


class Exposure:
    """The tickets of one buffer. Its lease keeps the memory until each is revoked (invariant 4)."""

    def __init__(self) -> None:
        self.tickets: list[tuple[Backend, Any]] = []
        self.lease: Lease | None = None

    def close(self) -> None:
        start_thread("revoke", self.revoke)

    def revoke(self) -> None:
        try:
            while self.tickets:
                self.tickets = [(b, ticket) for b, ticket in self.tickets if not b.revoke(ticket)]
                sleep(0.002 if self.tickets else 0)
        except Exception as error:
            # Peers may still have access, so the memory stays held and drop() times out.
            _unrevoked.append(self)
            report_error("a backend's revoke", error)
            return
        if self.lease is not None:
            self.lease.release()


_unrevoked: list[Exposure] = []
